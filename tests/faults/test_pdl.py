"""Launches that overlap give the bits of launches that do not."""

import hashlib
import json
from unittest import mock

import pytest
import torch
import transformers

import opir
from opir import OpirError, _torch, ir
from opir.hf import SHAPES, DecodeStep
from opir.ir import ops, read_only
from opir.providers.cuda import launch
from opir.providers.skeletons import pdl
from tests.helpers import DEVICE, finish, randn, start_python

REPLAYS, CONTEXT, ROOM = 10_000, 300, 250


@torch.no_grad()
def replay(batch, fp8):
    """Each step is fed the last one's token, so that one wrong bit changes all that follows."""
    torch.manual_seed(0)
    shape = SHAPES["llama-1b"] | {"num_hidden_layers": 2, "vocab_size": 4096, "tie_word_embeddings": False}
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if fp8:
        opir.quantize_fp8(model)
    step = DecodeStep(model, torch.randint(4096, (batch, CONTEXT + 1), device=DEVICE), room=ROOM)
    compiled, graph = opir.compile(model.forward, fullgraph=True, dynamic=False), torch.cuda.CUDAGraph()
    with mock.patch.object(launch, "bind", wraps=launch.bind) as bind:
        for _ in range(2):
            step(compiled)
    with torch.cuda.graph(graph):
        logits = step(compiled)
        step.inputs["input_ids"].copy_(logits.argmax(-1))
        step.inputs["position_ids"].add_(1)
    factors = torch.randint(1 << 30, logits.shape, device=DEVICE)
    sums = torch.empty(REPLAYS, dtype=torch.int64, device=DEVICE)
    for number in range(REPLAYS):
        if number % ROOM == 0:
            step.rewind()
        graph.replay()
        sums[number] = (logits.view(torch.int16) * factors).sum()
    return {
        "digest": hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest(),
        "distinct": len(sums.unique()),
        "finite": bool(logits.isfinite().all()),
        "overlapping": sorted({call.kwargs["pdl"] for call in bind.call_args_list}),
    }


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "fp8"), [(1, False), (16, False), (2, True)])
def test_ten_thousand_replays_of_a_decode_step(batch, fp8):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("launches overlap from sm_90 on")
    code = f"import json; from {__name__} import replay; print(json.dumps(replay({batch}, {fp8})))"
    started = [start_python(code, OPIR_PDL=setting) for setting in "10"]
    on, off = (json.loads(finish(process)[0].splitlines()[-1]) for process in started)
    assert (on.pop("overlapping"), off.pop("overlapping")) == ([True], [False])
    assert on == off
    assert on["finite"] and on["distinct"] > 0.99 * REPLAYS


def test_the_switch(monkeypatch):
    assert [pdl.enabled(architecture) for architecture in (89, 90)] == [False, True]
    monkeypatch.setenv("OPIR_PDL", "0")
    assert not pdl.enabled(90)
    monkeypatch.setenv("OPIR_PDL", "off")
    with pytest.raises(OpirError, match="Set it to 0"):
        pdl.enabled(90)


def launches_of(function, *args):
    """For each product of one call, whether it would load its weight early. The provider "probe" stands in for it."""
    seen = []
    choose = pdl.early_where_proven(lambda _: seen.append(True), lambda _: seen.append(False), [1], 0)
    product.impls.pop("probe", None)

    @product.register_impl("probe")
    def _(x, weight):
        choose((x, weight))
        return x @ weight.T

    with ir.set_priority(["probe"]), torch.no_grad(), mock.patch.object(_torch, "current_stream", lambda _: 0):
        function(*args)
    return seen


@ir.register_op(name="probed_product")
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


@torch.library.custom_op("pdl_tests::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x + 1


unknown.register_fake(torch.empty_like)


def test_only_inputs_that_the_graph_does_not_write_are_loaded_early_and_never_first():
    def model(x, kept, written):
        written.mul_(2)
        for weight in (kept, kept, written, kept + 1, kept):
            x = product(x, weight)
        return x

    x, kept, written = randn(1, 8), randn(8, 8), randn(8, 8)
    compiled = opir.compile(model)
    assert launches_of(model, x, kept, written) == [False] * 5
    assert launches_of(compiled, x, kept, written) == [False, True, False, False, True]
    # Dynamo has no guard against inputs that come to share their memory.
    run = read_only.Run((x, kept, kept[:4]), written=[2])
    assert run.only_reads([x]) and not run.only_reads([kept])
    assert read_only.CURRENT.run is None


@pytest.mark.parametrize(("splits", "early"), [([], [False] * 4), (["pdl_tests::unknown"], [False, True] * 2)])
def test_an_unknown_op_ends_the_proof(splits, early):
    def model(x, weight):
        return product(product(unknown(product(product(x, weight), weight)), weight), weight)

    compiled = opir.compile(model, config=opir.CompilationConfig(splitting_ops=splits))
    assert launches_of(compiled, randn(1, 8), randn(8, 8)) == early


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["eager", "compiled", "written in the graph"])
@pytest.mark.parametrize("captured", [False, True], ids=["", "captured"])
@torch.no_grad()
def test_a_weight_is_never_read_before_its_write_lands(how, captured):
    """cuBLAS lets the next kernel start early, and `.data` hides its write from the version counter."""
    weight, busy = torch.nn.Parameter(randn(8192, 512)), randn(4096, 4096)
    other, x, left, right = torch.nn.Parameter(randn(512, 512)), randn(1, 512), randn(8192, 16), randn(16, 512)

    def products(x):
        return ops.linear(x, weight), ops.linear(ops.linear(x, other), weight)

    def write():
        weight.data.addmm_(left, right)

    def both(x):
        first = ops.linear(x, other)
        write()
        return ops.linear(x, weight), ops.linear(first, weight)

    run = {"eager": products, "compiled": opir.compile(products), "written in the graph": opir.compile(both)}[how]

    def race():
        busy @ busy
        if how != "written in the graph":
            write()
        return run(x)

    with ir.set_priority(["cuda"], strict=True):
        results = race()
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = race()
        stale = 0
        for _ in range(1000):
            right.neg_()
            results = (graph.replay() or results) if captured else race()
            torch.cuda.synchronize()
            stale += not all(map(torch.equal, results, products(x)))
    assert stale == 0
