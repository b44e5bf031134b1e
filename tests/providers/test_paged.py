"""Paged attention and the write into its caches, on every provider."""

import pytest
import torch

from opir import OpirError, ir
from opir.ir import ops
from opir.providers.cuda import compiler, paged
from tests.faults.forms import Call
from tests.helpers import DEVICE, assert_agrees, assert_identical, randn, run_python
from tests.providers.build_kernels import cuda_source
from tests.providers.paged_calls import paged_batch, write_call

MIXED = [(1, 70), (5, 37), (0, 9), (20, 20), (1, 1), (3, 130)]
LONG = 6000 if DEVICE == "cuda" else 600


def call_of(batch, heads=(4, 2), sizes=(32, 32), dtype=torch.float16, device=DEVICE, layout=None, **options):
    args = paged_batch(batch, heads, sizes, dtype, device, window=options.get("window"), **layout or {})
    return Call(ops.paged_attention, ops.paged_attention.signature.bind(*args, **options))


def assert_served_right(call, provider):
    assert call.provider == provider
    return call.assert_right()


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def test_by_hand(provider):
    """With equal scores, a token gets the mean of the values that it sees."""
    values = torch.arange(48.0, device=DEVICE).view(3, 16, 1, 1).expand(3, 16, 1, 8).half().contiguous()
    query = torch.zeros(4, 1, 8, dtype=torch.float16, device=DEVICE)
    args = query, values, values, integers([2, 0], [2, 7]), integers(18, 3), integers(0, 2, 3)
    assert ops.paged_attention.dispatch(*args).provider == provider
    assert ops.paged_attention(*args)[:, 0, 0].tolist() == pytest.approx([632 / 17, 633 / 18, 33, 0], rel=1e-3)
    assert ops.paged_attention(*args, window=2)[:, 0, 0].tolist() == [23.5, 0.5, 33.5, 0]


@pytest.mark.parametrize("heads", [(2, 2), (8, 2), (9, 3), (20, 1)], ids=str)
def test_decoding_drafts_and_a_chunk_in_one_batch(provider, heads):
    assert_served_right(call_of(MIXED, heads, layout={"padding": (2, 3)}), provider)


@pytest.mark.parametrize("page_size", [16, 17, 24, 48, 256])
@pytest.mark.parametrize("size", [64, 128])
def test_pages_of_any_size(provider, page_size, size):
    batch = [(1, 300), (4, 50)]
    assert_served_right(call_of(batch, (2, 1), (size, size), layout={"page_size": page_size}, window=200), provider)


@pytest.mark.parametrize("window", [1, 16, 33, 1 << 40])
def test_a_window_with_a_cap_and_sinks(provider, window):
    options = {"window": window, "softcap": 2.0, "sinks": randn(4, dtype=torch.float32), "scale": 0.7}
    assert_served_right(call_of(MIXED, sizes=(48, 24), **options), provider)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_scale(provider, scale):
    assert_served_right(call_of(MIXED, scale=scale), provider)


@pytest.mark.parametrize("new", [1, 3])
def test_one_long_sequence_among_short_ones_is_split(provider, new):
    batch = [(1, 40), (new, LONG), (1, 1), (0, LONG), (new, LONG // 3)] if DEVICE == "cuda" else [(new, LONG)]
    sinks = randn(2, dtype=torch.float32) + 8
    assert_served_right(call_of(batch, (2, 1), layout={"padding": (0, 1)}, scale=1.0, sinks=sinks), provider)


def test_many_sequences_of_which_most_are_idle(provider):
    batch = [(1, 20 + number) if number % 43 == 0 else (0, 0) for number in range(131)]
    assert_served_right(call_of(batch, (1, 1), layout={"capacity": LONG if DEVICE == "cuda" else 0}), provider)


def test_tokens_that_see_no_key_give_zeros(provider):
    call = call_of([(1, 0), (4, 2), (1, 5)], sinks=randn(4))
    assert assert_served_right(call, provider).flatten(1).any(1).tolist() == [False] * 3 + [True] * 3
    assert not call_of([], layout={"padding": (0, 3)})().any()


def test_sequences_share_pages(provider):
    call = call_of([(1, 40), (1, 48)])
    tables = call.tensors["block_tables"].clone()
    tables[0, :2] = tables[1, :2]
    assert_served_right(call.replace(block_tables=tables), provider)


def test_a_long_chunk_is_left_to_triton(cuda_or_stand_in):
    call = call_of([(150, 200), (1, 30)])
    with ir.set_priority(["cuda", "triton"]):
        assert "up to 8 new tokens" in call.op.impls["cuda"].accepts(call.args).reason
        assert_served_right(call, "triton")


WRONG_INDICES = {
    "context_lens": ((20, 33), "sequence 1 has 33 tokens, and a row of block_tables holds 32"),
    "block_tables": (([0, 1], [2, 5]), "one of block_tables is outside key_cache"),
    "query_start_loc": ((0, 2, 1), r"query_start_loc is \[0, 2, 1\]"),
}


@pytest.mark.parametrize("name", WRONG_INDICES)
def test_wrong_indices_are_an_error_on_the_cpu_and_nan_on_a_gpu(provider, name):
    caches = randn(5, 16, 2, 32), randn(5, 16, 2, 32)
    args = randn(2, 4, 32), *caches, integers([0, 1], [2, 3]), integers(20, 20), integers(0, 1, 2)
    right = Call(ops.paged_attention, ops.paged_attention.signature.bind(*args))
    values, message = WRONG_INDICES[name]
    wrong = right.replace(**{name: integers(*values)})
    if DEVICE == "cpu":
        with pytest.raises(OpirError, match=message):
            wrong()
    elif name != "query_start_loc":
        assert wrong()[1].isnan().all()
        assert_identical(wrong()[0], right()[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, "window is 0"),
        ({"context_lens": torch.ones(6, dtype=torch.int64, device=DEVICE)}, "context_lens is torch.int64"),
        ({"query_start_loc": integers(0, 1)}, r"\(sequences \+ 1,\)"),
        ({"query": randn(30, 3, 32, dtype=torch.float16)}, "a multiple of 2"),
        ({"sinks": randn(2)}, "a float for each query head"),
    ],
)
def test_impossible_arguments(provider, change, message):
    with pytest.raises(OpirError, match=message):
        call_of(MIXED).replace(**change)()


@pytest.mark.gpu
def test_one_cuda_graph_serves_all_lengths(provider):
    batches = [(1, 5000), (1, 3), (2, 700)], [(1, 17), (3, 4000), (0, 0)], [(0, 0), (0, 0), (4, 5000)]
    calls = [call_of(batch, layout={"capacity": 8192}, scale=1.0) for batch in batches]
    room = {name: randn(400, 16, 2, 32, dtype=torch.float16) for name in ("key_cache", "value_cache")}
    held, graph = calls[0].dense().replace(**room), torch.cuda.CUDAGraph()
    assert_served_right(calls[0], provider), held()
    with torch.cuda.graph(graph):
        result = held()
    for call in calls:
        for name, tensor in call.tensors.items():
            held.tensors[name][: len(tensor)] = tensor
        graph.replay()
        assert_agrees(call.op, result, call.assert_right())


@pytest.mark.parametrize("slots", [[17, -1, 0], [-1, -1, -1], [-1, 47, -5]], ids=str)
@pytest.mark.parametrize("sizes", [(8, 8), (48, 32)], ids=str)
def test_a_write_changes_its_slots_and_nothing_else(provider, slots, sizes):
    # Each page holds its keys and then its values, head by head.
    memory = randn(3, 2, 2, 16, max(sizes))
    expected, rows = memory.clone(), [randn(3, 2, size) for size in sizes]
    caches = [memory[:, number, ..., :size].transpose(1, 2) for number, size in enumerate(sizes)]
    for number, size in enumerate(sizes):
        for token, slot in enumerate(slots):
            if slot >= 0:
                expected[slot // 16, number, :, slot % 16, :size] = rows[number][token]
    args = rows[0].flatten(1), rows[1], *caches, integers(*slots)
    assert ops.write_paged_cache.dispatch(*args).provider == provider
    before, new = memory.clone(), ops.write_paged_cache(*args)
    assert_identical(memory, before)
    written = ops.write_paged_cache.inplace(*args)
    assert all(cache is result for cache, result in zip(caches, written, strict=True))
    assert_identical((memory, *new), (expected, *caches))


def test_a_slot_past_the_end(provider):
    caches = randn(2, 16, 1, 8), randn(2, 16, 1, 8)
    before, args = [cache.clone() for cache in caches], (randn(2, 8), randn(2, 8), *caches, integers(32, 1 << 30))
    if DEVICE == "cpu":
        with pytest.raises(OpirError, match="one of slot_mapping is outside key_cache"):
            ops.write_paged_cache.inplace(*args)
    else:
        ops.write_paged_cache.inplace(*args)
    assert_identical(list(caches), before)


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_the_cuda_kernels_build_and_wait_before_they_write(arch):
    short = call_of([(1, 40)], (8, 2), (64, 64), device="cpu")
    options = {"layout": {"page_size": 24, "capacity": 1 << 16}, "softcap": 2.0, "sinks": torch.ones(3)}
    sources = []
    for call, aligned in ((short, True), (call_of(MIXED, (3, 1), (576, 512), device="cpu", **options), False)):
        plan = call.op.impls["cuda"].kernels.plan(call.args)
        sources.append(paged.source(plan.program, paged.choose_tiling(plan, arch)[0], aligned))
    op, args = write_call("rotary", 3, 64, torch.bfloat16, "cpu")
    for source in (*sources, cuda_source(op.impls["cuda"].kernels.plan(args))):
        ptx = compiler.compile_source(source, arch, ptx=True).decode()
        assert "ld.global.nc" not in ptx
        assert (0 < ptx.find("griddepcontrol.wait") < ptx.index("st.global")) == (arch == 90)


@pytest.mark.parametrize(("arch", "shared_bytes"), [(86, 99 << 10), (90, 227 << 10)])
@pytest.mark.slow
def test_the_triton_kernels_build_within_shared_memory_and_wait_before_they_read(arch, shared_bytes):
    code = f"""
        import torch, triton
        from triton.backends.compiler import GPUTarget
        from unittest.mock import Mock
        from opir.ir import ops
        from opir.providers.triton import launch
        from tests.providers.paged_calls import paged_batch

        target, run = GPUTarget("cuda", {arch}, 32), triton.JITFunction.run
        triton.runtime.driver.set_active(Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
        launch.architecture = lambda device: {arch}
        torch.cuda.get_device_properties = lambda device: Mock(multi_processor_count=132)

        def build(function, *args, warmup, **options):
            kernel = run(function, *args, warmup=True, **options)
            waits = 0 < kernel.asm["ptx"].find("griddepcontrol.wait") < kernel.asm["ptx"].index("ld.global")
            print(kernel.metadata.shared <= {shared_bytes} and waits == ({arch} == 90))

        triton.JITFunction.run = build
        for new, size, dtype in ((1, 256, torch.bfloat16), (40, 128, torch.float16), (1, 256, torch.float32)):
            args = paged_batch([(new, 600)], (8, 2), (size, size), dtype, "cpu")
            args = ops.paged_attention.signature.bind(*args, softcap=9.0, sinks=torch.ones(8))
            ops.paged_attention.impls["triton"].kernels.prepare(args, None)(args)
    """
    assert run_python(code, TRITON_INTERPRET=None).split() == ["True"] * 6
