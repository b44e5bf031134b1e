"""The write into a paged cache joins the launch that makes its keys, and then writes in place."""

import pytest
import torch

import opir
from opir import ir
from opir.ir import ops
from opir.lowering.nodes import tensor
from opir.runtime.cudagraphs import layout
from tests.helpers import DEVICE, assert_agrees, assert_identical, randn, without_inductor

JOINED = "rotary_embedding__write_paged_cache"


def flat(positions, qkv, table, caches, slots):
    query, key, value = qkv.split([64, 32, 32], -1)
    query, key = ops.rotary_embedding(positions, query, key, 16, table, True)
    ops.write_paged_cache.inplace(key, value, caches[0], caches[1], slots)
    return query


def viewed(positions, qkv, table, caches, slots):
    """As in vLLM, the query is viewed before the value is."""
    query, key, value = qkv.split([64, 32, 32], -1)
    query, key = ops.rotary_embedding.inplace(positions, query.clone(), key.clone(), 16, table, True)
    query, key, value = (heads.view(len(slots), -1, 16) for heads in (query, key, value))
    ops.write_paged_cache.inplace(key, value, *caches.unbind(), slots)
    return query * 2


def normed(positions, qkv, table, caches, slots):
    query, key, value = qkv.view(len(slots), 8, 16).split([4, 2, 2], 1)
    query, key = (ops.rms_norm(heads, None, 1e-6) for heads in (query, key))
    query, key = ops.rotary_embedding(positions, query, key, 16, table, True)
    ops.write_paged_cache.inplace(key, value, caches[0], caches[1], slots)
    return query


def key_is_kept(positions, qkv, table, caches, slots):
    query, key = ops.rotary_embedding(positions, qkv[:, :64], qkv[:, 64:96], 16, table, True)
    key = key.view(-1, 2, 16)
    ops.write_paged_cache.inplace(key, qkv[:, 96:], caches[0], caches[1], slots)
    return torch.cat([query, key.flatten(1)], 1)


def key_alone(positions, qkv, table, caches, slots):
    key, _ = ops.rotary_embedding(positions, qkv[:, 64:96], None, 16, table, True)
    ops.write_paged_cache.inplace(key, qkv[:, 96:], caches[0], caches[1], slots)
    return qkv + 1


def query_is_read_first(positions, qkv, table, caches, slots):
    query, key = ops.rotary_embedding(positions, qkv[:, :64], qkv[:, 64:96], 16, table, True)
    ops.write_paged_cache.inplace(key, query[:, :32] * 2, caches[0], caches[1], slots)
    return query


def arguments(tokens):
    slots = torch.randperm(48, device=DEVICE)[:tokens].index_fill(0, torch.tensor(1, device=DEVICE), -1)
    return torch.arange(tokens, device=DEVICE), randn(tokens, 128), randn(9, 16), randn(2, 3, 16, 2, 16), slots


def run(model, provider, dynamic=None):
    """The report, once the compiled model has agreed with eager at two sizes."""
    compiled = opir.compile(model, fullgraph=True, dynamic=dynamic)
    for tokens in (5, 7):
        *first, caches, slots = arguments(tokens)
        own = caches.clone()
        with ir.set_priority([provider]), torch.no_grad():
            actual, expected = compiled(*first, own, slots), model(*first, caches, slots)
        assert_agrees(ops.rotary_embedding, (actual, own), (expected, caches))
    return opir.reports(compiled)[-1]


@pytest.mark.parametrize("model", [flat, viewed, normed, key_is_kept, key_alone])
def test_one_launch_that_copies_no_cache(kernel, model, monkeypatch):
    targets, prepare = [], type(ops.write_paged_cache.impls[kernel].kernels).prepare
    monkeypatch.setattr(
        type(ops.write_paged_cache.impls[kernel].kernels),
        "prepare",
        lambda self, args, given: targets.append(given) or prepare(self, args, given),
    )
    with without_inductor():
        (selection,) = run(model, kernel).selections
    assert (JOINED in selection.op, selection.provider) == (True, kernel)
    assert len(targets) >= 4
    assert all(targets)


def test_a_value_that_needs_the_query_keeps_them_apart(kernel):
    with without_inductor():
        report = run(query_is_read_first, kernel)
    assert [selection.op for selection in report.selections] == ["rotary_embedding", "write_paged_cache"]
    assert "read before all inputs are ready" in str(report)


@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.slow
def test_under_inductor_each_view_of_the_caches_gets_its_own_rows(provider, dynamic):
    assert {selection.candidates[0] for selection in run(flat, provider, dynamic).selections} == {provider}


def test_the_old_cache_stays_where_the_write_is_not_in_place(kernel):
    def model(key, caches, slots):
        return ops.write_paged_cache(key, key, caches[0], caches[1], slots)

    *_, caches, slots = arguments(5)
    key, before = randn(5, 32), caches.clone()
    with without_inductor():
        assert_identical(opir.compile(model)(key, caches, slots), model(key, caches, slots))
    assert_identical(caches, before)


def one_tensor_for_both(positions, qkv, table, caches, slots):
    query, key = ops.rotary_embedding(positions, qkv[:, :64], qkv[:, 64:96], 16, table, True)
    keys, values = ops.write_paged_cache(key, qkv[:, 96:], cache := caches[0], cache, slots)
    cache.copy_(keys), cache.copy_(values)
    return query


def both_returned(positions, qkv, table, caches, slots):
    _, key = ops.rotary_embedding(positions, qkv[:, :64], qkv[:, 64:96], 16, table, True)
    return torch.stack(ops.write_paged_cache(key, qkv[:, 96:], cache := caches[0], cache, slots))


def copied_in_the_querys_shape(positions, qkv, table, caches, slots):
    query, key = ops.rotary_embedding(positions, qkv[:, :64], qkv[:, 64:96], 16, table, True)
    other = qkv[:, :64].t().contiguous()
    copy = other.t().reshape(-1, 2, 32).transpose(0, 1).reshape_as(query)
    other.zero_()
    ops.write_paged_cache.inplace(key, qkv[:, 96:] + 1, caches[0], caches[1], slots)
    return copy


def viewed_as_a_tensor_that_is_then_transposed(positions, qkv, table, caches, slots):
    other = qkv[:, :64].reshape(-1, 16) * 2
    query, key = ops.rotary_embedding(positions, qkv[:, :64], qkv[:, 64:96], 16, table, True)
    view = query.view_as(other)
    other.t_()
    ops.write_paged_cache.inplace(key, qkv[:, 96:] + 1, caches[0], caches[1], slots)
    return view


def norm_of_all_heads(positions, qkv, table, caches, slots):
    ops.write_paged_cache.inplace(ops.rms_norm(qkv[:, :32], None, 1e-6), qkv[:, 96:], caches[0], caches[1], slots)
    return qkv + 1


@pytest.mark.parametrize(
    "model",
    [one_tensor_for_both, both_returned, copied_in_the_querys_shape, viewed_as_a_tensor_that_is_then_transposed],
)
def test_unusual_programs(kernel, model):
    with without_inductor():
        assert any("write_paged_cache" in selection.op for selection in run(model, kernel).selections)


def test_a_kernel_that_declines_once_the_caches_sizes_are_fixed(kernel):
    with without_inductor():
        assert run(norm_of_all_heads, kernel, dynamic=True).selections


def test_a_clone_of_a_cache_stays_apart_from_it(kernel):
    def model(key, keys, values, slots):
        ops.write_paged_cache.inplace(key, key, keys, values, slots)
        return keys.clone()

    *_, caches, slots = arguments(5)
    key, (keys, values) = randn(5, 32), (cache.clone() for cache in caches)
    clone = opir.compile(model)(key, keys, values, slots)
    keys.zero_()
    assert_identical(clone, model(key, *caches, slots))


def test_a_graph_that_writes_a_paged_cache_is_not_padded_with_zeros(kernel):
    found = []

    class Looking(opir.Backend):
        def _compile(self, graph, *_):
            tokens = next(n for n, node in enumerate(graph.graph.nodes) if tensor(node) is not None)
            found.append(layout.padding_of(graph.graph, layout.Layout(DEVICE, (), (tokens, 0), None), (8,)))
            return graph.forward

    torch.compile(flat, backend=Looking(), dynamic=True)(*arguments(5))
    assert "pad slot_mapping with -1" in found[0].reason
