import pytest
import torch

from opir.ir import ops
from opir.lowering import WriteForwardingPass
from tests.helpers import DEVICE, assert_identical, randn, run_passes


def copy_then_write(whole, q, k, early):
    copy = q.contiguous()
    copy.add_(1)
    return copy + q


@pytest.mark.parametrize(
    ("after", "dropped"),
    [
        (lambda whole, q, k, early: q.view(3, 2, 4).transpose(0, 1).reshape(-1) + k.reshape(-1), True),
        (lambda whole, q, k, early: (q + 1, k), True),
        (lambda whole, q, k, early: whole + 1, False),
        (lambda whole, q, k, early: early + 1, False),
        (lambda whole, q, k, early: q[1:], False),
        (lambda whole, q, k, early: q.as_strided((2, 2), (16, 9)) + 1, False),
        (copy_then_write, False),
        (lambda whole, q, k, early: torch.nn.functional.dropout(q, training=False), False),
        (lambda whole, q, k, early: (q.ravel().view(3, 8).mul_(2), q + 0), False),
    ],
    ids=[
        "views_and_sibling",
        "sibling_returned",
        "whole",
        "older_view",
        "returned",
        "as_strided",
        "copy_written",
        "returned_through_dropout",
        "raveled",
    ],
)
def test_the_write_of_an_inplace_op_goes_only_if_nothing_can_tell(native, after, dropped):
    def model(x):
        whole = x * 2
        q, k = whole.chunk(2, -1)
        early = q[0]
        ops.rms_norm.inplace(q, None, 1e-6)
        return after(whole, q, k, early)

    x = randn(3, 16)
    result, backend = run_passes(model, [WriteForwardingPass()], x)
    assert ("copy_" in str(backend.graph_pre_pass), "copy_" in str(backend.graph_post_pass)) == (True, not dropped)
    assert_identical(result, model(x))


def test_a_write_to_a_view_of_an_input_stays(native):
    def model(x):
        return ops.rms_norm.inplace(x.view(-1, 8), None, 1e-6) + 1

    x = randn(3, 16)
    copy = x.clone()
    assert_identical((run_passes(model, [WriteForwardingPass()], x)[0], x), (model(copy), copy))


def parts_of_an_expanded_tensor(x):
    first, second = (x * 2).expand(2, -1, -1).unbind()
    ops.rms_norm.inplace(first, None, 1e-6)
    return second + 1


def addressed_past_its_end(x):
    first, _ = (x * 2).chunk(2)
    return ops.rms_norm.inplace(first, None, 1e-6).as_strided((4, 16), (16, 1)) + 1


def addressed_from_a_sibling(x):
    first, second = (x * 2).chunk(2)
    ops.rms_norm.inplace(first, None, 1e-6)
    return second.as_strided((2, 16), (16, 1), 0) + 1


def reshaped_afterwards(x):
    y = ops.rms_norm.inplace(x[:, :4] * 2, None, 1e-6)
    before = y + 1
    return before, y.t_() + 1


@pytest.mark.parametrize(
    "model", [parts_of_an_expanded_tensor, addressed_past_its_end, addressed_from_a_sibling, reshaped_afterwards]
)
def test_a_write_stays_where_its_memory_is_reached_in_another_way(native, model):
    x = randn(4, 16)
    result, backend = run_passes(model, [WriteForwardingPass()], x)
    assert_identical(result, model(x))
    assert "copy_" in str(backend.graph_post_pass)


def test_a_copy_to_another_device_stays(native):
    def model(x):
        elsewhere = torch.empty_like(x, device="meta" if DEVICE == "cpu" else "cpu")
        elsewhere.copy_(ops.rms_norm(x, None, 1e-6))
        return elsewhere

    x = randn(4, 16)
    assert run_passes(model, [WriteForwardingPass()], x)[0].device == model(x).device != x.device
