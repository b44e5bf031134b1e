"""The kernel providers against native: on the GPU if there is one, else Triton's in its interpreter."""

import pytest
import torch

from opir import OpirError
from opir.ir import ops
from tests.helpers import DEVICE, DTYPES, assert_agrees, assert_identical, assert_matches_native, outputs, randn
from tests.providers.cases import CASES, MAIN, MORE_CASES, build


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_native_and_rounds_where_it_does(kernel, case, dtype):
    op, args, options = build(case, (2, 9, 576), dtype, DEVICE)
    actual = assert_matches_native(op, *args, **options)
    if dtype != torch.float32:
        # A rounding left out or added would move about a third of the values.
        assert (outputs(actual)[0] != outputs(op.native(*args, **options))[0]).float().mean() < 0.03


def test_many_narrow_rows(kernel):
    assert_matches_native(ops.rms_norm, randn(1100, 12, 128)[:, :8], randn(128), 1e-6)


def test_very_wide_rows_are_declined_only_by_stages_that_reduce(kernel):
    assert_matches_native(ops.silu_and_mul, randn(2, 65537), randn(2, 65537))
    assert_matches_native(ops.rms_norm, randn(2, 32768), randn(32768), 1e-6)
    with pytest.raises(OpirError, match="up to 32768 columns"):
        ops.rms_norm(randn(2, 65537), None, 1e-6)


LAYOUTS = {
    "one_dimension": lambda: randn(64),
    "one_row": lambda: randn(1, 1, 64),
    "odd_row_stride": lambda: randn(5, 67)[:, :64],
    "transposed": lambda: randn(2, 3, 4, 64).transpose(1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", MAIN[:3])
def test_any_layout_gives_the_bits_of_a_dense_copy(kernel, case, layout):
    op, make = CASES[case]
    args, options = make(LAYOUTS[layout], lambda: randn(64))
    copies = [arg.clone(memory_format=torch.contiguous_format) if torch.is_tensor(arg) else arg for arg in args]
    assert_identical(op(*copies, **options), assert_matches_native(op, *args, **options))
    assert_identical(args, copies)


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (lambda: (randn(8, 4).t(), None, 1e-6), "contiguous last dimension in x"),
        (lambda: (randn(4, 8), randn(16)[::2], 1e-6), "contiguous last dimension in weight"),
        (lambda: (randn(4, 8).double(), None, 1e-6), "x is torch.float64"),
        (lambda: (randn(4, 8), None, 1e-6, 4), "variance_size"),
        (lambda: (torch.ones(4, 8, device="meta"), None, 1e-6), "these are on meta"),
    ],
)
def test_what_it_declines_has_a_reason(kernel, args, reason):
    with pytest.raises(OpirError, match=reason):
        ops.rms_norm(*args())


@pytest.mark.parametrize("case", MAIN)
def test_no_columns(kernel, case):
    op, args, options = build(case, (3, 0), torch.bfloat16, DEVICE)
    assert_matches_native(op, *args, **options)


@pytest.mark.parametrize("case", ["llama_norm", "add_norm", "silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_extreme_values(kernel, case, dtype, without_onednn):
    op, args, options = build(case, (7, 64), dtype, DEVICE)
    args[0].mul_(torch.tensor([0, 1e-4, 30, 1e3, 1, 1, 1], device=DEVICE)[:, None])
    args[0][4, 0], args[0][5, 1] = float("nan"), torch.finfo(dtype).max
    assert_matches_native(op, *args, **options)


@pytest.mark.parametrize("case", CASES | MORE_CASES)
def test_the_fake_gives_natives_shapes_and_dtypes(case):
    op, args, options = build(case, (3, 2, 64), torch.float16, DEVICE)
    fake, real = op.fake(op.signature.bind(*args, **options)), op.native(*args, **options)
    assert [(out.shape, out.dtype) for out in outputs(fake)] == [(out.shape, out.dtype) for out in outputs(real)]


@pytest.mark.parametrize("case", MAIN)
def test_the_torch_op_passes_opcheck(provider, case):
    op, make = CASES[case]
    args, options = make(lambda: randn(3, 2, 8).transpose(0, 1).requires_grad_(), lambda: randn(8))
    assert set(torch.library.opcheck(op.torch_op, args, options).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_captured_chain_of_overlapping_launches_keeps_its_order(kernel):
    def chain(x, weight, synchronize):
        for _ in range(50):
            weight = ops.silu_and_mul(weight, ops.rms_norm(weight, None, 1e-6)) + 0.5
            x, _ = ops.fused_add_rms_norm(x, ops.rms_norm(x, ops.rms_norm(weight, None, 1e-6), 1e-6), None, 1e-6)
            synchronize()
        return x

    x, weight, graph = randn(300, 2056), randn(2056), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the kernels' first call too
        captured = chain(x, weight, lambda: None)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_identical(captured, chain(x, weight, torch.cuda.synchronize))


@pytest.mark.gpu
def test_inplace_is_one_launch_and_no_allocation(kernel):
    x, residual, weight = randn(4, 512), randn(4, 512), randn(512)
    expected = ops.fused_add_rms_norm(x, residual, weight, 1e-6)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    ops.fused_add_rms_norm.inplace(x, residual, weight, 1e-6)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert_agrees(ops.rms_norm, (x, residual), expected)
