"""Unmodified Hugging Face models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import opir
from opir.lowering import FusionPass, LiftPass
from opir.lowering.nodes import Call
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, TINY_SHAPE, PassesOnly, assert_identical, run_passes


def tiny_model(family, **settings):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **TINY_SHAPE | settings)
    )
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model.to(DEVICE, torch.bfloat16).eval()


def counts(selected, kinds=("rms_norm", "_and_mul")):
    """Nodes for each kind of op, be they alone or members of a fused one."""
    return tuple(sum(name.count(kind) * len(nodes) for name, nodes in selected.items()) for kind in kinds)


KINDS = ("rms_norm", "_and_mul", "linear", "apply_rotary", "attention")
# The settings, and the count of each kind in two layers.
FAMILIES = {
    "llama": ({}, (5, 2, 15, 4, 2)),
    "mistral": ({"sliding_window": 12}, (5, 2, 15, 4, 2)),
    "qwen2": ({"num_key_value_heads": 1}, (5, 2, 15, 4, 2)),
    "qwen3": ({}, (9, 2, 15, 4, 2)),
    "gemma2": ({}, (9, 2, 15, 4, 2)),
    "gemma3_text": ({}, (13, 2, 15, 4, 2)),
    "phi3": ({"partial_rotary_factor": 0.75}, (5, 2, 9, 4, 2)),
    "olmo2": ({}, (9, 2, 15, 4, 2)),
    "gpt_neox": ({"num_key_value_heads": 4}, (0, 0, 9, 4, 2)),
    "cohere": ({}, (0, 2, 15, 4, 2)),
    "glm": ({}, (5, 2, 13, 4, 2)),
}


def step(model, run, tokens, decode):
    """The logits of a prefill, or of the step after it with a static cache."""
    if not decode:
        return run(input_ids=tokens, use_cache=False).logits
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    model(tokens, past_key_values=cache, use_cache=True)
    at = torch.full_like(tokens[:, :1], tokens.shape[1])
    return run(input_ids=tokens[:, :1].clone(), position_ids=at, past_key_values=cache, use_cache=True).logits


@torch.no_grad()
def check_family(family, decode, dynamic=False):
    settings, expected_counts = FAMILIES[family]
    model = tiny_model(family, **settings)
    # Later releases of transformers write Gemma 2's attention out, to cap the scores.
    written_out = model.config._attn_implementation == "eager"
    if written_out and not decode:
        expected_counts = (*expected_counts[:-1], 0)
    tokens, backend = torch.randint(100, (2, 7), device=DEVICE), PassesOnly(LiftPass(), FusionPass())
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    actual = step(model, compiled, tokens, decode)

    calls = list(filter(None, map(Call.of, backend.graph_post_pass.nodes)))
    assert tuple(sum(call.op.name.count(kind) for call in calls) for kind in KINDS) == expected_counts
    rotaries, attentions = ([call for call in calls if kind in call.op.name] for kind in KINDS[-2:])
    # In a prefill, a lone key head has another memory order than the queries, and so another view of the table.
    assert len({call["cos"] for call in rotaries}) == (1 if decode or model.config.num_key_value_heads > 1 else 2)
    assert all(("rms_norm" in call.op.name) == (family in ("qwen3", "gemma3_text")) for call in rotaries)
    assert all(call.values()[1].shape[1] == model.config.num_key_value_heads for call in attentions)
    if decode:
        assert all(call["query"] in [rotary.node for rotary in rotaries] for call in attentions)
        assert all(call["key"].op == call["value"].op == "placeholder" for call in attentions)

    assert_same_result(actual, step(model, model, tokens, decode), exactly=not (written_out and decode))


def assert_same_result(actual, expected, exactly=True):
    if DEVICE == "cpu" and exactly:
        assert_identical(actual, expected)
    else:
        # PyTorch may pick another attention kernel for the op than for the model's own call, and the op keeps
        # in fp32 the scores that written-out attention rounds.
        assert relative_error(actual, expected.float()) < 0.02


@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_op_is_lifted_with_the_same_logits(native, family, decode):
    check_family(family, decode)


@pytest.mark.parametrize(("family", "decode"), [("gemma3_text", False), ("phi3", True)])
def test_with_symbolic_sizes(native, family, decode):
    check_family(family, decode, dynamic=True)


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_gradients(native, autocast):
    model, tokens = tiny_model("qwen3", num_hidden_layers=1).float(), torch.randint(100, (2, 7), device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        result, backend = run_passes(model, [LiftPass(), FusionPass()], tokens, use_cache=False)
        logits = result.logits, model(tokens, use_cache=False).logits
    assert backend.report.rewrites
    assert backend.op_count(opir.ir.ops.linear) == backend.op_count(opir.ir.ops.attention) == 0
    actual, expected = (torch.autograd.grad(each.float().square().sum(), [*model.parameters()]) for each in logits)
    assert max(map(relative_error, actual, expected)) < (0.02 if autocast else 1e-4)


class ByHand(torch.nn.Module):
    """A layer of the usual hand-written kind: one projection for all heads, interleaved rotary, its own cache."""

    def __init__(self):
        super().__init__()
        shapes = {"qkv": (128, 64), "out": (64, 64), "gate": (96, 64), "up": (96, 64), "down": (64, 96), "gain": (64,)}
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape) / 4))
        self.register_buffer("angles", torch.randn(12, 8, 2))
        self.register_buffer("cache", torch.randn(2, 2, 2, 12, 16))

    def norm(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)).type_as(x) * self.gain

    def turn(self, x, angles):
        even, odd = x.float().reshape(*x.shape[:-1], -1, 2).unbind(-1)
        cos, sin = angles.view(1, x.size(1), 1, -1, 2).unbind(-1)
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3).type_as(x)

    def forward(self, x, at):
        q, k, v = (part.view(2, x.size(1), -1, 16) for part in (self.norm(x) @ self.qkv.T).split([64, 32, 32], -1))
        angles, (keys, values) = self.angles[at], (self.cache[0], self.cache[1])
        keys[:, :, at], values[:, :, at] = self.turn(k, angles).transpose(1, 2), v.transpose(1, 2)
        mask = torch.arange(12, device=at.device) <= at[:, None]
        repeated = (half.repeat_interleave(2, dim=1) for half in (keys, values))
        heads = F.scaled_dot_product_attention(self.turn(q, angles).transpose(1, 2), *repeated, attn_mask=mask)
        x = x + F.linear(heads.transpose(1, 2).flatten(2), self.out)
        h = self.norm(x)
        return x + F.linear(F.silu(F.linear(h, self.gate)) * F.linear(h, self.up), self.down)


@pytest.mark.parametrize(("tokens", "dynamic"), [(1, False), (5, True)], ids=["decode", "prefill"])
@torch.no_grad()
def test_a_hand_written_layer(native, tokens, dynamic):
    model, lowering = ByHand().to(DEVICE, torch.bfloat16), opir.lowering.LoweringPass()
    args = torch.randn(2, tokens, 64).to(model.gain), torch.arange(tokens, device=DEVICE) + 3
    expected = copy.deepcopy(model)(*args)
    actual, _ = run_passes(model, [LiftPass(), lowering], *args, dynamic=dynamic)
    assert counts(lowering.selected_impls, KINDS) == (2, 1, 5, 2, 1)
    assert_same_result(actual, expected)


@torch.no_grad()
def test_t5(native):
    config = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    model = transformers.T5EncoderModel(config).to(DEVICE).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    tokens = torch.randint(100, (2, 7), device=DEVICE)
    assert counts(opir.explain(model, tokens).selected_impls) == (5, 2)
    lifted, _ = run_passes(model, [LiftPass()], tokens)
    # Its GELU is written out, and rounds in another order than the op's.
    torch.testing.assert_close(lifted.last_hidden_state, model(tokens).last_hidden_state)


@torch.no_grad()
def check_logits(model, tokens):
    """Compile `model`, hold its logits against an fp32 run, and return its providers."""
    exact = copy.deepcopy(model).float()(tokens, use_cache=False).logits
    compiled = torch.compile(model, backend="opir", fullgraph=True)
    error = relative_error(compiled(tokens, use_cache=False).logits, exact)
    assert error <= 1.25 * relative_error(model(tokens, use_cache=False).logits, exact)
    return opir.selected_impls(compiled)


@pytest.mark.download
def test_the_real_smollm2(native):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    text = "The capital of France is Paris, and the river that runs through it is called the Seine."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert counts(check_logits(model, tokens)) == (61, 30)


@pytest.mark.gpu
def test_a_llama_of_the_1b_shape_runs_on_the_kernels(kernel):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    with torch.device("cuda"):
        model = tiny_model("llama", **shape, num_key_value_heads=8, head_dim=64, vocab_size=128256)
    selected = check_logits(model, torch.randint(128256, (2, 64), device="cuda"))
    assert counts(selected, KINDS) == (33, 16, 113, 32, 16)
    row_ops = [nodes for name, nodes in selected.items() if name not in ("linear", "attention")]
    assert {provider for nodes in row_ops for provider in nodes.values()} == {kernel}
