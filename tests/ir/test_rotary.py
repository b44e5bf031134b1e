import pytest
import torch

from opir import OpirError
from opir.ir import ops
from opir.layers import RotaryEmbedding
from tests.helpers import DEVICE, DTYPES, assert_agrees, assert_identical, randn


def table(rows, size, dtype=torch.float32):
    return RotaryEmbedding(size, size, rows, 10000, True, dtype).cos_sin_cache.to(DEVICE)


def positions(*shape, rows=64):
    return torch.randint(rows, shape, device=DEVICE)


@pytest.mark.parametrize("neox", [True, False], ids=["neox", "gptj"])
@pytest.mark.parametrize(
    ("head", "size"), [(64, 64), (80, 80), (80, 32), (112, 112), (120, 120), (256, 256), (256, 32), (10, 6)]
)
def test_kernels_have_natives_bits_for_any_head_and_layout(kernel, head, size, neox):
    dtype = DTYPES[(head + size + neox) % 3]
    padded, flat = randn(5, 11, 17, head + 64, dtype=dtype)[..., :head], randn(5, 11, 5 * head, dtype=dtype)[..., head:]
    args = positions(5, 11), padded, flat, head, table(64, size, dtype), neox
    assert_identical(ops.rotary_embedding(*args), ops.rotary_embedding.native(*args))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_many_tokens_with_int32_positions_and_an_fp32_table(kernel, dtype):
    query, key, _ = randn(700, 16 * 128, dtype=dtype).split([1024, 512, 512], -1)
    args = positions(1400).int()[::2], query, key, 128, table(64, 128), True
    assert_identical(ops.rotary_embedding(*args), ops.rotary_embedding.native(*args))


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_apply_rotary_has_the_bits_of_the_usual_formula(provider, dtype):
    x = randn(2, 7, 3, 64, dtype=dtype).transpose(1, 2)
    cos, sin = randn(2, 2, 1, 7, 64, dtype=dtype)
    assert ops.apply_rotary.dispatch(x, cos, sin).provider == provider
    assert_identical(ops.apply_rotary(x, cos, sin), x * cos + rotate_half(x) * sin)


@pytest.mark.parametrize("neox", [True, False])
def test_apply_rotary_on_part_of_a_head_with_wider_angles(kernel, neox):
    args = randn(2, 7, 3, 80), randn(7, 1, 24, dtype=torch.float32), randn(7, 1, 24, dtype=torch.float32), neox
    assert_identical(ops.apply_rotary(*args), ops.apply_rotary.native(*args))


def test_no_kernel_takes_heads_of_thousands():
    assert (
        ops.apply_rotary.dispatch(*ops.apply_rotary.generate_inputs(2, 4100, torch.half, DEVICE)).provider == "native"
    )


def test_heads_too_wide_for_a_warp_go_to_the_next_provider():
    args = randn(3, 2, 512), randn(3, 1, 512), randn(3, 1, 512)
    assert ops.apply_rotary.dispatch(*args).provider == "triton"
    assert_identical(ops.apply_rotary(*args), ops.apply_rotary.native(*args))


@pytest.mark.parametrize("op", [ops.rotary_embedding, ops.apply_rotary], ids=lambda op: op.name)
def test_gradients(provider, op):
    args = op.generate_inputs(5, 16, torch.float32, DEVICE)
    x = args[op.signature.names.index(op.rowwise.inputs[0])].requires_grad_()
    actual, expected = (torch.autograd.grad(run(*args)[0].sin().sum(), x) for run in (op, op.native))
    assert_agrees(op, actual, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.rotary_embedding(positions(1), randn(2, 8), None, 8, table(64, 8), True),
            "a position for each token",
        ),
        (lambda: ops.rotary_embedding(positions(2), randn(2, 8), randn(2, 12), 8, table(64, 8), True), "key has shape"),
        (lambda: ops.rotary_embedding(positions(2), randn(2, 8), None, 8, randn(64, 5), True), "must be even"),
        (
            lambda: ops.rotary_embedding(positions(2), randn(2, 8), None, 8, randn(64, 10), True),
            "no larger than a head",
        ),
        (lambda: ops.rotary_embedding(randn(2), randn(2, 8), None, 8, table(64, 8), True), "int64 or int32"),
        (lambda: ops.apply_rotary(randn(2, 3, 8), randn(2, 8), randn(2, 8)), "does not broadcast"),
        (lambda: ops.apply_rotary(randn(2, 8), randn(2, 8), randn(1, 8)), "one shape and dtype"),
    ],
)
def test_impossible_arguments(provider, call, message):
    with pytest.raises(OpirError, match=message):
        call()
