"""The grouped product of `triton`: its sort, its tiles, and sizes that fill them unevenly."""

import pytest
import torch

from opir import ir
from opir.ir import ops
from opir.ir.ops.experts import experts_down, experts_up
from opir.providers.triton import indexed, sorting
from tests.helpers import run_python
from tests.providers.launches import assert_as_exact_as_native

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GATED = ir.compose(experts_up, ops.silu_and_mul)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def triton_only():
    with ir.set_priority(["triton"], strict=True):
        yield


def new(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def mixture(tokens, count, hidden, inner, dtype=torch.bfloat16, transposed=False, interleaved=False, slots=2):
    """The arguments of `ops.experts`. Later experts get fewer tokens, and some slots choose none."""
    indices = (torch.rand(tokens, slots, device=DEVICE) ** 2 * (count + 1.5) - 0.5).floor().long()
    weights = [new(count, n, k, dtype=dtype, scale=k**-0.5) for n, k in ((2 * inner, hidden), (hidden, inner))]
    weights = [weight.mT.contiguous() if transposed else weight for weight in weights]
    biases = new(count, 2 * inner, dtype=dtype), new(count, hidden, dtype=dtype)
    args = new(tokens, hidden, dtype=dtype), indices, torch.rand(tokens, slots, device=DEVICE), *weights, *biases
    return args, {"transposed": transposed, "interleaved": interleaved}


def assert_right(op, *args, **options):
    assert_as_exact_as_native(op, op(*args, **options), args, options)


@pytest.mark.parametrize(
    ("tokens", "slots", "experts", "height"),
    [
        (1, 1, 1, 16),
        (128, 2, 30, 16),
        (257, 1, 31, 64),
        (90, 8, 1024, 16),
        (1100, 3, 5, 128),
        on_gpu(70001, 8, 1024, 64),
    ],
)
@pytest.mark.parametrize("spread", ["random", "one_expert", "in_turn"])
def test_the_sort_is_stable_and_fills_each_experts_tiles(tokens, slots, experts, height, spread, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(sorting, "_MOST_PROGRAMS", 4)  # so that a program has several chunks
    indices = {
        "random": torch.randint(-1, experts + 2, (slots, tokens)),
        "one_expert": torch.full((slots, tokens), experts - 1),
        "in_turn": torch.arange(slots * tokens).view(slots, tokens) % (experts + 1),
    }[spread].T
    indices[tokens // 2, 0] += (1 << 32) * (spread == "random")
    count = sorting.most_tiles(tokens * slots, experts, height)

    table = sorting.sorter(tokens, slots, experts, height, pdl=False)(indices.to(DEVICE)).cpu().long()

    owners, sizes = table[: 2 * count].view(count, 2).T
    keys, order = torch.where((indices >= 0) & (indices < experts), indices, experts).flatten().sort(stable=True)
    assert torch.equal(table[2 * count :].view(count, height)[torch.arange(height) < sizes[:, None]], order)
    assert torch.equal(owners.repeat_interleave(sizes), keys)
    assert sizes.count_nonzero() == (keys.bincount() / height).ceil().sum()


@pytest.mark.parametrize(
    ("tokens", "count", "hidden", "inner", "dtype", "transposed", "interleaved"),
    [
        (5, 3, 136, 40, torch.bfloat16, False, False),
        (3, 2, 7, 1, torch.float16, True, False),
        (40, 3, 72, 72, torch.float16, True, True),
        (150, 2, 67, 33, torch.bfloat16, False, True),
        (30, 2, 40, 36, torch.float32, False, False),
        *(
            on_gpu(tokens, 32, *sizes)
            for tokens in (20, 300, 3000)
            for sizes in [
                (512, 384, torch.bfloat16, False, False),
                (360, 360, torch.bfloat16, True, True),
                (328, 200, torch.float16, True, False),
                (131, 77, torch.float16, False, True),
                (200, 72, torch.float32, True, True),
            ]
        ),
        on_gpu(4000, 1024, 128, 64, torch.bfloat16, False, False),
    ],
)
def test_sizes_and_layouts(tokens, count, hidden, inner, dtype, transposed, interleaved):
    args, options = mixture(tokens, count, hidden, inner, dtype, transposed, interleaved)
    activation = "clamped_silu_and_mul" if interleaved else "silu_and_mul"
    assert_right(ops.experts, *args, activation=activation, **options)


def test_an_experts_last_tile_may_have_any_number_of_rows():
    counts = torch.tensor([1, 64, 65, 128, 129, 0, 193], device=DEVICE)
    indices = torch.arange(7, device=DEVICE).repeat_interleave(counts)[torch.randperm(580), None].int()
    args = new(580, 64), indices, new(7, 64, 64, scale=0.1)
    plan = experts_up.impls["triton"].kernels.plan(experts_up.signature.bind(*args))
    assert indexed.choose_tiling(plan.program, 580, 90, 1 << 20).heights == (128, 64)
    assert_right(experts_up, *args)


def test_views_are_read_where_they_lie():
    (_, indices, shares, *_), _ = mixture(6, 3, 8, 8)
    weight, bias = new(5, 41, 50, scale=0.2)[::2, 1:, 2::2], new(40, 3).T
    assert_right(GATED, new(24, 7).T[1:], indices.T.contiguous().T, weight, bias=bias)
    assert_right(experts_down, new(2, 6, 25)[..., 1:].transpose(0, 1), indices, shares[:1].expand(6, 2), weight, bias)


def test_stages_after_a_product_round_as_their_ops_do():
    (x, indices, shares, gate_up, down, bias, _), _ = mixture(9, 3, 24, 20)
    hidden, by_slot = ops.silu_and_mul(experts_up(x, indices, gate_up, bias)), new(2, 40)
    assert torch.equal(GATED(x, indices, gate_up, bias=bias), hidden)
    added = ir.compose(experts_up, ops.residual_add)(x, indices, gate_up, by_slot.expand(9, 2, 40))
    assert torch.equal(added, experts_up(x, indices, gate_up) + by_slot)
    summed = experts_down(hidden, indices, shares, down)
    assert torch.equal(ir.compose(experts_down, ops.residual_add)(hidden, indices, shares, down, x), summed + x)
    halved = ir.compose(experts_down, ops.silu_and_mul)(hidden, indices, shares, down)
    assert torch.equal(halved, ops.silu_and_mul(summed))


def test_no_tokens():
    args, options = mixture(0, 3, 16, 8)
    assert ops.experts(*args, **options).shape == (0, 16)


def test_too_many_experts_go_to_the_next_provider(caplog):
    args = new(2, 8), torch.tensor([[0], [4094]], device=DEVICE), new(4095, 8, 8)
    with ir.set_priority(["triton", "native"]):
        assert_right(experts_up, *args)
    assert "among 4094 matrices" in caplog.text


@pytest.mark.gpu
def test_other_token_counts_build_no_kernel(monkeypatch):
    from triton import knobs

    ops.experts(*mixture(1000, 4, 80, 48)[0])
    built = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **details: built.append(details["repr"]))
    for tokens in (1001, 1024, 5000):
        ops.experts(*mixture(tokens, 4, 80, 48)[0])
    assert not built
    ops.experts(*mixture(1000, 4, 80, 56)[0])
    assert built


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [20, 3000])
def test_a_captured_call_follows_new_indices_with_the_bits_of_an_eager_one(tokens):
    args, _ = mixture(tokens, 32, 512, 384)
    ops.experts(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = ops.experts(*args)
    for high in (32, 1, 40, 3):
        args[1].random_(high)
        graph.replay()
        assert torch.equal(captured, ops.experts(*args))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    weight = torch.empty(5, 1 << 16, 1 << 14, dtype=torch.bfloat16, device="cuda")[:, :: 1 << 10, :64].normal_()
    x = torch.empty(200, 1 << 24, dtype=torch.bfloat16, device="cuda")[:, :64].normal_()
    indices = torch.randint(5, (200, 2), device="cuda")
    assert torch.equal(GATED(x, indices, weight), GATED(x.contiguous(), indices, weight.contiguous()))
    x, weight, indices = new(1 << 16, 64), new(1, 20000, 64), indices.new_zeros(1 << 16, 2)
    assert torch.equal(experts_up(x, indices, weight)[-200:], experts_up(x[-200:], indices[-200:], weight))


@pytest.mark.parametrize(("arch", "shared_bytes"), [(80, 163 << 10), (89, 99 << 10), (90, 227 << 10)])
@pytest.mark.slow
def test_the_kernels_build_within_shared_memory_and_wait_before_they_read(arch, shared_bytes):
    code = f"""
        import torch, triton
        from triton.backends.compiler import GPUTarget
        from unittest.mock import Mock
        from opir.ir import ops
        from opir.providers.triton import indexed

        target, run = GPUTarget("cuda", {arch}, 32), triton.JITFunction.run
        triton.runtime.driver.set_active(Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
        indexed._limits = lambda device: ({arch}, {shared_bytes})

        def build(function, *args, warmup, **options):
            kernel = run(function, *args, warmup=True, **options)
            waits = 0 < kernel.asm["ptx"].find("griddepcontrol.wait") < kernel.asm["ptx"].index("ld.global")
            print(kernel.metadata.shared <= {shared_bytes} and waits == ({arch} == 90))

        triton.JITFunction.run = build
        for tokens in (4, 2000):
            shapes = (tokens, 256), (tokens, 2), (4, 512, 256), (4, 256, 256)
            x, shares, *weights = (torch.ones(shape, dtype=torch.float16) for shape in shapes)
            args = ops.experts.signature.bind(x, shares.long(), shares, *weights)
            ops.experts.impls["triton"].kernels.prepare(args, None)(args)
    """
    assert run_python(code, TRITON_INTERPRET=None).split() == ["True"] * 12
