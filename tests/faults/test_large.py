"""Offsets and sizes past 2^31."""

import pytest
import torch
from filelock import FileLock

from opir import ir
from opir.ir import ops
from tests.faults.forms import (
    BLOCK_FORMS,
    FORMS,
    GROUPED_FORMS,
    PAGED_FORMS,
    RECURRENT_FORMS,
    ROW_FORMS,
    WRITE_FORMS,
    make,
)
from tests.helpers import assert_identical, outputs

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def turn(request, tmp_path_factory):
    """Test workers share one GPU, so only one provider at a time runs a test."""
    with FileLock(tmp_path_factory.getbasetemp().parent / f"{request.node.originalname}.lock"):
        yield
        torch.cuda.empty_cache()


def test_rows_far_into_a_buffer(provider):
    buffer = torch.empty(2**32 + 8, dtype=torch.float16, device="cuda")
    rows = buffer.as_strided((3, 8), (2**30, 1), 2**31)
    rows.copy_(torch.tensor([[1], [2], [3]]))
    buffer[:8] = -7
    assert ops.rms_norm(rows, None, 0.0).unique().tolist() == [1]


def test_each_dimension_of_each_form_reaching_past_2_to_the_31(kernel):
    memory, tried = torch.empty(7 << 30, dtype=torch.uint8, device="cuda"), 0

    def spread(tensor, number, which):
        dims = [dim for dim, size in enumerate(tensor.shape[:-1]) if size > 1]
        if which >= len(dims) or tensor.itemsize > 2:
            return tensor
        strides = list(tensor.stride())
        strides[dims[which]] = (3 << 30) // (tensor.shape[dims[which]] - 1) >> 21 << 21
        return memory[number << 16 :].view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    for form in FORMS:
        call = make(form).dense()
        if kernel not in call.op.impls or call.op.impls[kernel].accepts(call.args) is not True:
            continue
        for which in range(max(tensor.dim() for tensor in call.tensors.values()) - 1):
            own = call.dense().tensors  # a state that is not spread must not be the one that `call` reads
            far = call.replace(**{name: spread(t, n, which) for n, (name, t) in enumerate(own.items())})
            assert_identical(far.inplace() if call.op.updates else far(), call())
        tried += 1
    in_triton = [*ROW_FORMS, *GROUPED_FORMS, *BLOCK_FORMS, *PAGED_FORMS, *WRITE_FORMS, "plain", "capped"]
    assert tried == (len(FORMS) - len(BLOCK_FORMS) if kernel == "cuda" else len(in_triton))


def test_each_dimension_of_a_recurrent_state_reaching_past_2_to_the_31():
    memory, call = torch.empty(9 << 28, device="cuda"), make(RECURRENT_FORMS[-1]).dense()
    state = call.tensors["gated_delta_rule_state"]
    with ir.set_priority(["cuda"], strict=True):
        for dim in range(3):
            strides = list(state.stride())
            strides[dim] = (2**31 // (state.shape[dim] - 1) + 2**20) >> 16 << 16
            far = call.dense().replace(gated_delta_rule_state=memory.as_strided(state.shape, strides).copy_(state))
            assert_identical(far.inplace(), call())


def assert_repeats(form, period, width, along):
    """A call that repeats a small one to over 2^31 elements repeats its result."""
    small = make(form, period, width).dense()
    times = 2**31 // max(tensor.numel() for tensor in small.tensors.values()) + 2

    def repeated(tensor):
        return tensor.repeat([times if size == along else 1 for size in tensor.shape])

    large = small.map(repeated)
    assert max(tensor.numel() for tensor in large.tensors.values()) > 2**31
    for output, expected in zip(outputs(large()), outputs(small.assert_right()), strict=True):
        dim = expected.shape.index(along)
        parts = output.unflatten(dim, (times, along)).movedim(dim, 0).view(torch.uint8)
        assert all(bool((part == expected.view(torch.uint8)).all()) for part in parts.chunk(8)), form


def test_a_dense_tensor_of_over_2_to_the_31_elements_through_each_row_kernel(kernel):
    for form in ROW_FORMS:
        assert_repeats(form, 1021, 128 if "rotary" in form else 4096, along=1021)
    assert_repeats("norm", 1021, 1, along=1021)
    assert_repeats("silu", 1, 8168, along=8168)


def test_a_dense_weight_of_over_2_to_the_31_elements():
    call = make("linear:plain", 2, 4096, other=1021)
    with ir.set_priority(["cuda"], strict=True):
        products = call.replace(weight=call.tensors["weight"].repeat(515, 1))().view(2, 515, 1021)
    assert_identical(products, products[:, :1].expand_as(products))
    torch.testing.assert_close(products[:, 0], call.assert_right(), atol=2**-7, rtol=2**-7)
