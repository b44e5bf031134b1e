"""An op that opir does not know may read or write any tensor that outlives the call."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import opir
from opir import ir
from opir.ir import ops
from opir.ir.ops.attention import cached_attention
from opir.lowering import LoweringPass, WriteForwardingPass
from opir.lowering.effects import is_unknown
from tests.helpers import DEVICE, assert_identical, randn, run_passes
from tests.lowering import hidden
from tests.lowering.test_launches import all_passes
from tests.test_models import step, tiny_model

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def unknown_nodes(function):
    found = []

    def backend(module, _):
        found.extend(filter(is_unknown, module.graph.nodes))
        return module.forward

    return torch.compile(function, backend=backend, fullgraph=True), found


@torch.compiler.allow_in_graph
@functools.wraps(torch.nn.functional.silu)
def disguised(x):
    return x + 1


@torch.compiler.allow_in_graph
class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x + 1


@pytest.mark.parametrize(
    ("function", "unknown"),
    [
        (lambda x: hidden.peek(x), True),
        (lambda x: hidden.disturb_in_graph(x), True),
        (lambda x: disguised(x), True),
        (lambda x: Opaque.apply(x), True),
        (lambda x: checkpoint(hidden.peek, x, use_reentrant=False), True),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, hidden.peek, (x,)), True),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), False),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), False),
        (lambda x: F.max_pool1d(ops.rms_norm(x, None, 0.1)[None], 2).T ** 2, False),
    ],
)
def test_what_is_unknown(function, unknown):
    compiled, found = unknown_nodes(function)
    with hidden.reaching([]):
        compiled(randn(4))
    assert len(found) == unknown


@pytest.mark.parametrize("decode", [False, True])
def test_nothing_in_a_llama_is_unknown(decode):
    model = tiny_model("llama", num_hidden_layers=1)
    compiled, found = unknown_nodes(model)
    step(model, compiled, torch.ones(1, 3, dtype=torch.long, device=DEVICE), decode)
    assert found == []


def norm(between, x, weight, *_):
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01)
    return between(), weight * scaled.to(x.dtype)


def sibling_linears(between, x, weight, matrix, *_):
    return F.linear(x, matrix), between(), F.linear(x, matrix)


def counters(between, x, weight, matrix, first, second, *_):
    first.add_(1)
    second.add_(1)
    return between()


def counter_as_index(between, x, weight, matrix, first, second, cache):
    at, seen = torch.arange(1, device=DEVICE) + first, between()
    cache.index_copy_(2, at, x.view(1, 4, 1, 16))
    first.add_(1)
    second.add_(1)
    return seen


def tables(between, x, weight, *_):
    return ops.apply_rotary(x, weight * 2, weight), between(), ops.apply_rotary(x, weight * 2, weight)


def cache_writes(between, x, weight, matrix, first, second, cache):
    heads, at, (keys, values) = x.view(1, 4, 1, 16) * 2, first.view(1) + 1, cache.view(2, 1, 2, 8, 16)
    keys.index_copy_(2, at, heads[:, :2])
    values.index_copy_(2, at, heads[:, 2:])
    return between(), F.scaled_dot_product_attention(heads, keys, values, enable_gqa=True)


def same_with_hidden_state(model, passes, *args):
    copies = [arg.clone() for arg in args]
    with hidden.reaching(args):
        actual, backend = run_passes(model, passes, *args)
    with hidden.reaching(copies):
        torch.testing.assert_close((actual, list(args)), (model(*copies), copies), atol=2**-6, rtol=2**-6)
    return backend


@pytest.mark.parametrize("op", [hidden.peek, hidden.disturb])
@pytest.mark.parametrize("body", [norm, sibling_linears, counters, counter_as_index, tables, cache_writes])
def test_no_pass_moves_work_on_an_input_across_it(body, op):
    def model(*args):
        return body(lambda: op(torch.ones(1, device=DEVICE)), *args)

    lengths = torch.tensor(0, device=DEVICE), torch.tensor(2, device=DEVICE)
    same_with_hidden_state(model, all_passes(), randn(1, 64), randn(64), randn(8, 64) / 8, *lengths, randn(1, 4, 8, 16))


def test_work_on_temporaries_still_moves_across_it():
    def model(x, weight):
        return norm(lambda: hidden.disturb(torch.ones(1, device=DEVICE)), x * 2, weight * 2)

    backend = same_with_hidden_state(model, all_passes(), randn(1, 64), randn(64))
    assert "rms_norm" in backend.report.selected_impls


def test_a_write_to_a_tensor_that_it_may_have_kept_is_not_dropped():
    def model(x):
        y = x * 8
        hidden.keep(y)
        return ops.rms_norm.inplace(y, None, 0.01) + 1, hidden.peek(torch.ones(1, device=DEVICE))

    assert same_with_hidden_state(model, [WriteForwardingPass()], randn(2, 64)).report.rewrites == []


def test_a_mask_that_it_may_have_kept_is_not_taken_for_causal():
    def model(q):
        mask = torch.full((4, 4), -torch.inf, dtype=q.dtype, device=DEVICE).triu(1)
        return hidden.keep(mask), F.scaled_dot_product_attention(q, q, q, mask)

    assert "drop_causal_mask" not in str(same_with_hidden_state(model, all_passes(), randn(1, 2, 4, 16)).report)


def test_a_provider_does_not_write_a_cache_before_the_model_does():
    def model(q, keys, values, at):
        attended, new_keys, new_values = cached_attention(q, q * 64, q, keys, values, at)
        seen = hidden.peek(torch.ones(1, device=DEVICE))
        keys.copy_(new_keys)
        values.copy_(new_values)
        return attended, seen

    caches = randn(1, 2, 4, 16), randn(1, 2, 4, 16)
    with ir.set_priority(["cuda"], strict=True):
        same_with_hidden_state(model, [LoweringPass()], randn(1, 2, 1, 16), *caches, torch.tensor([1], device=DEVICE))


def test_a_backward_does_not_read_an_input_that_it_may_have_overwritten():
    def model(x, weight):
        return norm(lambda: None, x, weight)[1].sum() + hidden.disturb(torch.ones(1, device=DEVICE))

    def gradient(run):
        x, weight = rows.clone(), torch.ones_like(rows[0], requires_grad=True)
        with torch.enable_grad(), hidden.reaching([x]):
            return torch.autograd.grad(run(x, weight), weight)

    rows = randn(2, 64)
    assert_identical(gradient(lambda *args: run_passes(model, all_passes(), *args)[0]), gradient(model))


def test_the_chains_between_splitting_ops_fuse_as_they_do_alone():
    def layer(x, residual, norm, gate, up):
        x, residual = ops.fused_add_rms_norm.inplace(F.linear(x, gate), residual, norm, 0.01)
        return F.silu(F.linear(x, gate)) * F.linear(x, up), residual

    def model(between, x, *weights):
        residual = x * 2
        for _ in range(3):
            x, residual = layer(between(x), residual, *weights)
        return x

    def selected(between):
        with hidden.reaching([]):
            report = opir.explain(model, between, randn(1, 64), randn(64), randn(64, 64), randn(64, 64))
        return [selection.op for selection in report.selections]

    assert selected(hidden.keep) == selected(torch.sin)
    assert sum("rms_norm__linear__linear__silu_and_mul" in name for name in selected(hidden.keep)) == 3
