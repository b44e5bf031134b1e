"""examples/engine.py gives each request the tokens that `generate` gives it alone."""

import attrs
import pytest
import torch
import transformers

import opir
from examples import engine as example
from tests.helpers import DEVICE, ROOT, TINY_SHAPE, run_python, without_inductor

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EAGER = opir.CompilationConfig(opir.CompilationMode.NONE)


@pytest.fixture
def source():
    config = transformers.LlamaConfig(**TINY_SHAPE, initializer_range=0.3, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).to(DEVICE).eval()


@pytest.fixture
def kernels_on_a_gpu():
    """Triton's interpreter is too slow for whole replies."""
    with opir.ir.set_priority(["native"] if DEVICE == "cpu" else ["cuda", "triton"]):
        yield


def greedy(source, prompt, count):
    tokens = torch.tensor([prompt], device=DEVICE)
    reply = source.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
    return reply[0, len(prompt) :].tolist()


def serve(engine, source, arrivals):
    """`arrivals` has each request's step, prompt and most new tokens. Returns the most that ran, and that waited."""
    requests, running, waiting, step = [], 0, 0, 0
    while len(requests) < len(arrivals) or engine.running or engine.waiting:
        requests += [engine.add(prompt, count) for at, prompt, count in arrivals if at == step]
        engine.step()
        running, waiting, step = max(running, len(engine.running)), max(waiting, len(engine.waiting)), step + 1
    assert [request.reply for request in requests] == [greedy(source, *request[1:]) for request in arrivals]
    assert sorted(engine.free_pages) == list(range(engine.model.pages))
    return running, waiting


def random_arrivals():
    sizes = [(0, 5, 9), (0, 37, 4), (2, 1, 14), (3, 20, 3), (3, 40, 6), (12, 3, 2)]
    return [(step, torch.randint(1, 100, (length,)).tolist(), count) for step, length, count in sizes]


def poisoned(model):
    for layer in model.layers:
        layer.key_cache.fill_(torch.nan), layer.value_cache.fill_(torch.nan)
    return model


def test_requests_come_and_go_and_wait_for_pages(source, native):
    engine = example.Engine(poisoned(example.convert(source, 6, EAGER)), step_sizes=(1, 4, 16))
    assert serve(engine, source, random_arrivals()) == (3, 2)


def test_compiled_it_needs_one_graph(source, kernels_on_a_gpu):
    model = poisoned(example.convert(source, 6, example.compilation_config(DEVICE)))
    # Where native writes the cache, PyTorch's `index_put` needs a graph of its own for one token.
    counts = {"num_graphs_seen": 1 + (DEVICE == "cpu"), "num_cudagraph_captured": 3 * (DEVICE == "cuda")}
    with without_inductor(), opir.compilation_counter.expect(**counts):
        serve(example.Engine(model, step_sizes=(1, 4, 16)), source, random_arrivals())
    assert not any(report.fallbacks for report in opir.reports(model))


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [False, True])
def test_in_fp16_each_size_of_step_agrees_with_eager(source, splits):
    config = example.compilation_config(DEVICE)
    if splits:
        cuts = [opir.ir.ops.paged_attention.torch_op]
        config = attrs.evolve(config, splitting_ops=cuts, cudagraph_mode=opir.CUDAGraphMode.PIECEWISE)
    model, eager = (poisoned(example.convert(source.half(), 16, each)) for each in (config, EAGER))
    engine, errors = example.Engine(model, max_requests=4, step_sizes=(1, 4, 16, 64)), []

    def compare(_, args, logits):
        with opir.ir.set_priority(["native"]):
            expected = eager(*args).float()
        errors.append(((logits - expected).norm() / expected.norm()).item())

    model.register_forward_hook(compare)
    for _, prompt, count in random_arrivals():
        engine.add(prompt, count)
    assert len(list(engine.run())) == 6
    assert torch.tensor(errors).max() < 0.02
    for report in opir.reports(model):
        assert set(report.selected_impls["rotary_embedding__write_paged_cache__from0_1_to1_key"].values()) == {"cuda"}


@pytest.mark.slow
def test_split_at_attention_under_inductor(source, kernels_on_a_gpu):
    """The last piece takes `query_start_loc`, whose size a guard has tied to that of other arguments."""
    model = example.convert(source, 6, opir.CompilationConfig(splitting_ops=[opir.ir.ops.paged_attention.torch_op]))
    serve(example.Engine(model, max_requests=3, step_sizes=(16,)), source, random_arrivals()[:2])
    assert [report.fallbacks for report in opir.reports(model)] == [[]]


def test_what_can_never_run_is_refused(source):
    engine = example.Engine(example.convert(source, 2, EAGER))
    for prompt, count, message in (([1] * 30, 3, "32 tokens in all"), ([], 1, "needs a prompt"), ([100], 1, "tokens")):
        with pytest.raises(ValueError, match=message):
            engine.add(prompt, count)
    assert (engine.step(), list(engine.run())) == ([], [])
    biased = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_SHAPE, mlp_bias=True))
    with pytest.raises(ValueError, match=r"no place for model\.layers\.0\.mlp\.gate_proj\.bias"):
        example.convert(biased, 2, EAGER)
    scaled = transformers.GraniteForCausalLM(transformers.GraniteConfig(**TINY_SHAPE, residual_multiplier=0.5))
    with pytest.raises(ValueError, match="compute something else"):
        example.convert(scaled, 2, EAGER)


def test_it_is_short():
    assert len((ROOT / "examples/engine.py").read_text().splitlines()) < 300


@pytest.mark.download
def test_the_real_model_in_fp32(kernels_on_a_gpu):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    source = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(DEVICE)
    chat = [{"role": "user", "content": "What is 2 + 2? Answer with one number."}]
    texts = "The capital of France is", tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    texts += "Once upon a time, " * 9, "def fibonacci(n):"
    arrivals = list(zip((0, 1, 1, 9), map(tokenizer.encode, texts), (12, 24, 7, 10), strict=True))
    model = example.convert(source, 8, example.compilation_config(DEVICE))
    running, waiting = serve(example.Engine(model, [tokenizer.eos_token_id], step_sizes=(2, 4, 32)), source, arrivals)
    assert running > 1
    assert waiting > 0


@pytest.mark.download
def test_the_program():
    printed = run_python(ROOT / "examples/engine.py", TRITON_INTERPRET=None)
    assert "The capital of France is Paris" in printed
