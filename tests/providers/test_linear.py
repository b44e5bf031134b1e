"""The matrix-vector kernel, against float64."""

import pytest
import torch

from opir import OpirError, ir
from opir.ir import ops
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, assert_agrees, assert_identical, outputs, randn
from tests.providers.launches import (
    DIRECT,
    FP8_DIRECT,
    FP8_STAGED,
    K_OUTER,
    STAGED,
    assert_as_exact_as_native,
    fp8_call,
    linear_call,
)

gpu = pytest.mark.gpu


def on_cuda(op, *args, **options):
    with ir.set_priority(["cuda"], strict=True):
        assert op.dispatch(*args, **options).provider == "cuda"
        result = op(*args, **options)
        # From their second use on, parameters are loaded before the kernel waits.
        held = [torch.nn.Parameter(arg, requires_grad=False) if torch.is_tensor(arg) else arg for arg in args]
        assert_identical([op(*held, **options) for _ in range(2)], [result] * 2)
        return result


@gpu
@pytest.mark.parametrize("name", DIRECT + STAGED + K_OUTER)
@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype"),
    [
        ((1, 1), 2048, 512, torch.bfloat16),
        ((4,), 576, 46, torch.float16),
        ((2, 1), 3432, 769, torch.bfloat16),
        ((), 8, 1, torch.float16),
        ((1,), 6912, 1152, torch.bfloat16),
        ((3,), 1152, 2056, torch.float16),
    ],
)
def test_few_rows(name, rows, depth, width, dtype):
    op, args, options = linear_call(name, rows, depth, width, dtype, "cuda")
    assert_as_exact_as_native(op, on_cuda(op, *args, **options), args, options)


@gpu
@pytest.mark.parametrize("name", DIRECT + K_OUTER[:-1])
@pytest.mark.parametrize(("rows", "depth"), [(8, 14336), (9, 1000), (16, 4096)])
def test_up_to_sixteen_rows(name, rows, depth):
    op, args, options = linear_call(name, (rows, 1), depth, 200, torch.bfloat16, "cuda")
    assert_as_exact_as_native(op, on_cuda(op, *args, **options), args, options)


@gpu
@pytest.mark.parametrize("name", STAGED)
def test_a_joined_launch_rounds_as_its_members_do(name):
    # Sums of a few small integers are exact in any order, so only the roundings are left to differ.
    op, args, _ = linear_call(name, (2,), 1024, 64, torch.bfloat16, "cuda")
    for weight in (arg for arg in args if torch.is_tensor(arg) and arg.shape[0] > 2 and arg.dim() == 2):
        weight.copy_(torch.eye(1024, device="cuda")[torch.randint(1024, weight.shape[:1])] * 2)
    with ir.set_priority(["cuda"], strict=True):
        apart = op.evaluate(op.signature.bind(*args), lambda member, given: member.signature.call(member, given))
    assert_identical(on_cuda(op, *args), apart)


@gpu
@pytest.mark.parametrize(("depth", "width"), [(1600, 4800), (6400, 1600), (72, 20000), (2056, 8)])
def test_every_element_of_a_weight_with_k_outermost_counts_once(depth, width):
    # Small integers, whose sums are exact in any order.
    x, weight = (torch.randint(-1, 2, shape, device="cuda").half() for shape in ((3, depth), (depth + 8, width + 16)))
    for view in (weight[:depth, :width], weight[8:, 8:-8], weight[:depth, 1 : width + 1]):
        assert_identical(on_cuda(ops.matmul, x, view), (x.float() @ view.float()).half())


@gpu
@pytest.mark.parametrize("weight", [lambda: randn(64, 12), lambda: randn(8, 64).t()])
def test_native_serves_a_weight_whose_rows_are_not_whole_runs(weight):
    x, weight = randn(1, 64), weight()
    assert "contiguous, and a multiple of 8" in ops.matmul.impls["cuda"].accepts((x, weight, None)).reason
    assert_identical(ops.matmul(x, weight), x @ weight)


@gpu
def test_rows_in_any_arrangement():
    x, weight = randn(3, 2, 5, 64)[:, :, ::4].transpose(0, 1), randn(24, 64)
    assert_identical(on_cuda(ops.linear, x, weight), on_cuda(ops.linear, x.contiguous(), weight))


@gpu
def test_a_weight_that_the_kernel_before_writes_is_read_afterwards():
    source, weight, x = randn(8192, 4096), torch.nn.Parameter(randn(8192, 4096), requires_grad=False), randn(1, 4096)
    expected = on_cuda(ops.linear, x, on_cuda(ops.rms_norm, source, None, 1e-6))
    for _ in range(5):
        weight.copy_(source)
        torch.cuda._sleep(1 << 22)  # so that both launches are queued before the first starts
        ops.rms_norm.inplace(weight, None, 1e-6)
        assert_identical([ops.linear(x, weight) for _ in range(3)], [expected] * 3)


@gpu
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: (randn(17, 64), randn(8, 64)), "cuBLAS is faster"),
        (lambda: (randn(1, 60), randn(8, 60)), "multiple of 8"),
        (lambda: (randn(1, 64), randn(64, 8).t()), "contiguous"),
        (lambda: (randn(1, 128)[:, ::2], randn(8, 64)), "contiguous"),
        (lambda: (randn(1, 64).float(), randn(8, 64).float()), "float16 and bfloat16"),
    ],
)
def test_native_serves_what_the_kernel_declines(make, reason):
    args = make()
    assert reason in ops.linear.impls["cuda"].accepts((*args, None)).reason
    assert_identical(ops.linear(*args), torch.nn.functional.linear(*args))


def test_in_place_over_its_own_rows():
    x, weight = randn(2, 4096), randn(4096, 4096) / 64
    exact = x.double() @ weight.double().t()
    assert outputs(ops.linear.inplace(x, weight))[0] is x
    assert relative_error(x, exact) < 2**-8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (randn(2, 16), randn(8, 32)), "outputs, inputs"),
        (lambda: (randn(2, 16), randn(8, 16).float()), "one dtype"),
        (lambda: (randn(2, 16), randn(8, 16), randn(7)), "bias has shape"),
        (lambda: (randn(2, 16), randn(8, 16).to("meta")), "different devices"),
    ],
)
def test_impossible_arguments(make, message):
    with pytest.raises(OpirError, match=message):
        ops.linear(*make())


def exactly(op, args, options):
    """The op with its products in float64, and its other members as they are."""

    def member(part, given):
        if part is not ops.scaled_linear:
            return part.signature.call(part, given)
        x, x_scale, weight, weight_scale, bias, dtype = given
        scaled = (x.double() * x_scale) @ (weight.double() * weight_scale).t()
        return (scaled if bias is None else scaled + bias).to(dtype)

    return op.evaluate(op.signature.bind(*args, **options), member)


@gpu
@pytest.mark.parametrize("name", FP8_DIRECT + FP8_STAGED)
@pytest.mark.parametrize(("rows", "depth", "width"), [((1, 1), 4096, 2048), ((3,), 592, 46), ((), 16, 2)])
def test_fp8_weights(name, rows, depth, width):
    op, args, options = fp8_call(name, rows, depth, width, "cuda")
    assert_agrees(ops.scaled_linear, on_cuda(op, *args, **options), exactly(op, args, options))


@gpu
@pytest.mark.parametrize("name", FP8_DIRECT)
def test_sixteen_misaligned_fp8_rows(name):
    def moved(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    op, args, options = fp8_call(name, (16,), 14336, 80, "cuda")
    result = on_cuda(op, *args, **options)
    assert_agrees(ops.scaled_linear, result, exactly(op, args, options))
    assert_identical(on_cuda(op, *map(moved, args), **options), result)


@pytest.mark.parametrize("name", ["per_token", "per_tensor"])
@pytest.mark.parametrize(("depth", "width"), [(512, 64), (46, 7)])
def test_native_fp8_products(native, name, depth, width):
    op, args, options = fp8_call(name, (2, 20), depth, width, DEVICE)
    actual, exact = op(*args, **options), exactly(op, args, options)
    assert actual.dtype == exact.dtype
    assert relative_error(actual, exact) < 2**-9
    shifted = [torch.cat([scale, scale])[len(scale) :] for scale in args[1::2]]
    assert_identical(op(args[0], shifted[0], args[2], shifted[1], **options), actual)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, by, weight, scale: (x.half(), by, weight, scale), "Quantise it"),
        (lambda x, by, weight, scale: (x, by[:2], weight, scale), "x_scale is"),
        (lambda x, by, weight, scale: (x, by, weight, scale.half()), "weight_scale is"),
        (lambda x, by, weight, scale: (x, by, weight, scale, scale[:, 0]), "bias in that dtype"),
    ],
)
def test_impossible_fp8_arguments(change, message):
    with pytest.raises(OpirError, match=message):
        ops.scaled_linear(*change(*fp8_call("per_token", (3,), 32, 16, DEVICE)[1]))
