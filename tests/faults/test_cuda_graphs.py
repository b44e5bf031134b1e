"""What a replay must not overwrite, keep stale or let leak, in each way of capturing."""

import gc
import types

import pytest
import torch
from torch import nn

import opir
from opir import CUDAGraphRunner
from opir.dispatch.arguments import tensors_in
from opir.ir import ops
from opir.ir.ops.backward import apply_rotary_backward
from tests.faults.calls import assert_all_agree, caller, mapped, table
from tests.helpers import DEVICE, assert_identical
from tests.runtime.graphs import WAYS, captured, captures, every_way, graphs_or_stand_in  # noqa: F401
from tests.runtime.models import Block, Lambda, eager, fresh, make, rows

pytestmark = pytest.mark.usefixtures("graphs_or_stand_in")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def dense_table(tokens=3):
    """The runner does not capture arguments that share memory."""
    return mapped(lambda tensor: tensor.clone(memory_format=torch.contiguous_format), table(tokens))


def graphs_in(way):
    """For one call of a `Block`."""
    return 2 if way in ("pieces", "partition") else 1


# Output overwritten


@every_way
def test_output_overwritten(way):
    (_, run), reference = captured(way, Block), eager(Block)
    inputs = [rows(tokens) for tokens in (2, 4, 2, 3, 4, 2)]
    with captures(2 * graphs_in(way)):
        results = [run(x) for x in inputs]
        twice = run(run(inputs[0]))
    torch.testing.assert_close((results, twice), ([reference(x) for x in inputs], reference(reference(inputs[0]))))


def views_and_repeats(x):
    y = fresh(x)[0]
    return x, x[:, 1:], y, y, y.t(), y.sum()


@every_way
def test_output_overwritten_where_it_is_an_input_or_a_view(way):
    _, run = captured(way, Lambda, views_and_repeats)
    inputs = [rows(2, fill=fill) for fill in (1, 2, 3)]
    assert_identical([run(x) for x in inputs], [views_and_repeats(x) for x in inputs])


@pytest.mark.parametrize("way", ["full", "plain"])
def test_output_overwritten_only_when_borrowed(way):
    _, run = captured(way, Lambda, torch.neg, borrow=True)
    first, second = run(rows(2, fill=1)), run(rows(2, fill=2))
    assert first.data_ptr() == second.data_ptr()
    del run, _
    gc.collect()
    torch.cuda.empty_cache()
    assert first.unique() == -2


@pytest.mark.slow
def test_output_overwritten_or_address_changed_in_any_op(provider):
    first, second, third = dense_table(), dense_table(), dense_table()
    function = caller(first)
    run = CUDAGraphRunner(function)
    with captures(1):
        results = [run(*calls.values()) for calls in (first, second, third)]
    for calls, result in zip((first, second, third), results, strict=True):
        assert_all_agree(calls, result, function(*calls.values()))


# Address changed


def rebind(model):
    model.after.weight = nn.Parameter(model.after.weight * 2)


def swap_data(model):
    model.weight.data = model.weight.data * 3


def replace_layer(model):
    model.before = nn.Linear(32, 64, bias=False, device=DEVICE)
    model.before.weight.copy_(torch.arange(64 * 32, device=DEVICE).view(64, 32).sin())


@every_way
def test_address_changed(way):
    (module, run), reference, kept = captured(way, Block), eager(Block), []
    run(rows(2))
    for change in (lambda model: model.before.weight.neg_(), rebind, swap_data, replace_layer):
        kept += [parameter.data for parameter in module.parameters()]  # so that no address is used again
        change(module), change(reference)
        with captures(graphs_in(way) * (change in (rebind, swap_data, replace_layer))):
            for x in (rows(2), rows(2)):
                torch.testing.assert_close(run(x), reference(x))


def around_fresh(x):
    a, b = fresh(fresh(x.sin())[0])
    c = fresh(a * b)[1]
    return c, (c + a).t()


@every_way
def test_address_changed_by_a_splitting_op(way):
    _, run = captured(way, Lambda, around_fresh)
    inputs = [rows(tokens) for tokens in (2, 2, 4, 2, 4)]
    torch.testing.assert_close([run(x) for x in inputs], [around_fresh(x) for x in inputs])


@pytest.mark.slow
def test_address_changed_for_any_ops_weights(provider):
    calls, x = dense_table(), rows(1)
    function = caller(calls)
    run = CUDAGraphRunner(lambda _: function(*calls.values()))
    run(x)
    for old, new in zip(*(tensors_in(list(held.values())) for held in (calls, dense_table())), strict=True):
        old.copy_(new)
    with captures(0):
        assert_all_agree(calls, run(x), function(*calls.values()))
    kept = dict(calls)  # noqa: F841  (so that no address is used again)
    calls.update(dense_table())
    with captures(1):
        assert_all_agree(calls, run(x), function(*calls.values()))


WEIGHT, WEIGHTS, HOLDER = None, (), types.SimpleNamespace()


def times_weight(x):
    return x * WEIGHT


class Hiding(nn.Module):
    def forward(self, x):
        return x * self._weights[0]


class UsingGlobal(nn.Module):
    def forward(self, x):
        return x * WEIGHT


@pytest.mark.parametrize(
    "function",
    [
        times_weight,
        lambda x: times_weight(x),
        lambda x: (lambda: x * WEIGHT)(),
        lambda x: x * WEIGHTS[0],
        lambda x: x * HOLDER.weight,
        Hiding(),
        UsingGlobal(),
    ],
    ids=["global", "helper", "nested", "tuple", "object", "private_list", "module"],
)
def test_address_changed_wherever_a_callable_keeps_its_weight(function, monkeypatch):
    run, x, weights = CUDAGraphRunner(function), rows(2, fill=1), [rows(1, fill=fill) for fill in (2, 3)]
    for weight in weights:
        monkeypatch.setitem(globals(), "WEIGHT", weight)
        monkeypatch.setitem(globals(), "WEIGHTS", (weight,))
        monkeypatch.setitem(vars(HOLDER), "weight", weight)
        if isinstance(function, Hiding):
            function._weights = [weight]
        assert_identical([run(x), run(x)], [x * weight] * 2)


# Padding leaks


def per_tensor(x):
    q, scale = ops.scaled_fp8_quant(fresh(x)[0] / 2)
    return q.float() * scale, scale


@every_way
def test_padding_leaks(way):
    _, run = captured(way, Lambda, per_tensor, padding=True)
    for last in (1e4, float("nan")):
        x = rows(4)
        x[3] = last
        run(x)
        with captures(0):
            result, scale = run(rows(3, fill=0.01))
            calls = opir.reports(run)[-1].fallbacks if way != "plain" else []
        torch.testing.assert_close((result, scale.shape, calls), (rows(3, fill=0.01), (1,), []))


@pytest.mark.slow
def test_padding_leaks_through_any_op(provider):
    """Three tokens are padded to five, which is the size of no other dimension."""

    def tokens_first(calls):
        # The runner pads the first dimension with zeros. These have their heads first, or need other padding.
        others = ops.apply_rotary, apply_rotary_backward, ops.paged_attention, ops.write_paged_cache
        return {op: args for op, args in calls.items() if op not in others}

    def padded(tensor):
        return torch.cat([tensor.float(), tensor[:2].float()]).to(tensor.dtype) if len(tensor) == 3 else tensor

    def poisoned(tensor):
        return tensor.float().fill_(float("nan")).to(tensor.dtype) if tensor.is_floating_point() else tensor

    calls = tokens_first(dense_table(3))
    function = caller(calls)
    run = CUDAGraphRunner(function, [5], padding=True)
    run(*mapped(poisoned, tokens_first(dense_table(5))).values())
    # On five clean rows, since the order of a product's sums depends on the size.
    clean = function(*mapped(padded, calls).values())
    with captures(0):
        assert_all_agree(calls, run(*calls.values()), mapped(lambda tensor: tensor[:3], clean))


def test_padding_leaks_no_write(provider):
    run = CUDAGraphRunner(lambda x: ops.rms_norm.inplace(x, None, 1.0), [4], padding=True)
    for x in (rows(3), rows(1)[0].as_strided((1, 32), (0, 1))):
        expected = ops.rms_norm(x, None, 1.0)
        torch.testing.assert_close((run(x), x), (expected, expected))


def test_padding_hides_no_overlap_of_arguments():
    run, x = CUDAGraphRunner(lambda a, b: (a.add_(1), b + 0)[1], [4], padding=True), rows(3, fill=0)
    with pytest.warns(UserWarning, match="share memory"):
        assert run(x, x[:]).unique() == 1


# Hidden state


HIDDEN = {}


def hidden_length():
    return (opir.get_forward_context().metadata or HIDDEN)["length"]


@torch.library.custom_op("tests::times_hidden", mutates_args=())
def times_hidden(x: torch.Tensor) -> torch.Tensor:
    return x * hidden_length()


@torch.library.custom_op("tests::advance_hidden", mutates_args=())
def advance_hidden(x: torch.Tensor) -> torch.Tensor:
    hidden_length().add_(1)
    return x.clone()


for _op in (times_hidden, advance_hidden):
    _op.register_fake(lambda x: torch.empty_like(x))


def op_reads(x, length):
    length.add_(1)
    return times_hidden(x + 0) + 1


def op_writes(x, length):
    return advance_hidden(x + 0) * length + 1


@pytest.mark.parametrize("function", [op_reads, op_writes])
@pytest.mark.parametrize(("way", "through"), [("pieces", "context"), ("pieces", "global"), ("full", "context")])
def test_hidden_state_is_not_parted_from_an_argument(way, through, function, monkeypatch):
    if (DEVICE, way, function) == ("cpu", "full", op_writes):
        pytest.skip("the stand-in for a capture cannot undo a write that no schema declares")
    settings = WAYS[way] | {"splitting_ops": [times_hidden, advance_hidden]}
    run, x, length = make(Lambda, function, **settings), rows(2, fill=1), rows(2, fill=0)
    monkeypatch.setitem(HIDDEN, "length", length if through == "global" else None)
    with opir.set_forward_context({"length": length} if through == "context" else None):
        run(x, rows(2, fill=0))  # another tensor, which is copied as usual
        length.zero_()
        results = [run(x, length).unique().item() for _ in range(3)]
    assert (results, length.unique().item(), opir.reports(run)[-1].fallbacks) == ([2, 3, 4], 3, [])


def test_hidden_state_of_a_plain_callable_is_not_parted_from_an_argument():
    length = rows(2, fill=0)
    run = CUDAGraphRunner(lambda given: given.add_(1) * length)
    assert [run(length).unique().item() for _ in range(3)] == [1, 4, 9]
