"""A mixture's layer becomes three launches."""

import pytest
import torch

import opir
from opir import ir
from opir.ir import ops
from tests.helpers import assert_agrees, without_inductor
from tests.mixtures import LAYOUTS, experts_call, layer, layer_call

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")


def compiled(function, args, options):
    backend = opir.Backend()
    with without_inductor(), torch.no_grad():
        result = torch.compile(function, backend=backend, fullgraph=True)(*args, **options)
    names = [[part for part in each.op.split("__") if hasattr(ops, part)] for each in backend.reports[-1].selections]
    return result, list(zip(names, (each.provider for each in backend.reports[-1].selections), strict=True))


@pytest.mark.parametrize("layout", ["usual", "clamped", "ungated"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_the_norm_the_router_and_the_residual_add_have_no_launch_of_their_own(layout, tokens):
    args, options = layer_call(tokens, torch.bfloat16, **LAYOUTS[layout])
    result, launches = compiled(layer, args, options)
    assert launches == [
        (["fused_add_rms_norm", "linear"], "cuda"),
        (["route", "experts_up", options.get("activation", "silu_and_mul")], "cuda"),
        (["experts_down", "residual_add"], "cuda"),
    ]
    torch.testing.assert_close(result, layer(*args, **options), atol=0, rtol=0)


def test_a_shared_expert_starts_in_the_routers_launch():
    def shared(x, residual, norm, router, gate_up, down, gate, up, out):
        normed, total = ops.fused_add_rms_norm(x, residual, norm, 1e-6)
        rows = normed.view(-1, normed.shape[-1])
        shares, indices = ops.route(ops.widened_linear(rows, router), 2)
        routed = ops.experts(rows, indices, shares, gate_up, down).view(x.shape)
        return routed + ops.linear(ops.silu_and_mul(ops.linear(normed, gate), ops.linear(normed, up)), out), total

    args, _ = layer_call(2, torch.bfloat16)
    args += tuple(matrix.clone() for matrix in (*args[4][0].chunk(2), args[5][0]))
    result, launches = compiled(shared, args, {})
    assert [names for names, _ in launches] == [
        ["fused_add_rms_norm", "widened_linear", "linear", "linear", "silu_and_mul"],
        ["route", "experts_up", "silu_and_mul"],
        ["linear"],
        ["experts_down", "residual_add"],
    ]
    assert_agrees(ops.experts, result, shared(*args))


def test_a_priority_for_the_whole_op_keeps_it_whole():
    args, options = layer_call(1, torch.bfloat16)
    with ir.set_priority(experts=["native"]):
        _, launches = compiled(layer, args, options)
    assert launches[1:] == [(["route"], "cuda"), (["experts"], "native")]


def test_a_priority_for_a_part_does_not_take_the_whole_from_its_provider():
    args, options = experts_call(1, torch.bfloat16)
    with ir.set_priority(experts_down=["native"]):
        assert compiled(ops.experts, args, options)[1] == [(["experts"], "cuda")]


def test_indices_that_are_changed_or_returned_keep_their_values():
    def shifted(x, logits, *weights):
        shares, indices = ops.route(logits, 2)
        kept = indices.clone()
        return ops.experts(x, indices.add_(1), shares, *weights), kept, indices

    (x, _, _, *weights), _ = experts_call(2, torch.bfloat16)
    args = x, ops.route.generate_inputs(2, 6, torch.bfloat16, x.device)[0], *weights
    torch.testing.assert_close(compiled(shifted, args, {})[0], shifted(*args), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["usual", "clamped"])
@pytest.mark.parametrize("routed", [True, False])
def test_overlapping_launches_never_use_a_stale_index(layout, routed):
    """Each layer's indices land in memory that held another layer's, while its products have already started."""

    def layers(x, residual, norm, router, *weights):
        for _ in range(6):
            if routed:
                x = layer(x, residual, norm, router, *weights, k=4, **options) / 2
            else:
                shares, indices = ops.route(ops.linear(x[0], router), 4, dtype=x.dtype)
                x = ops.experts_up(x[0], indices, weights[0], None, transposed)[None, :, 0, :512] * shares[:, :1] * 8
        return x

    args, options = layer_call(1, torch.bfloat16, count=32, hidden=512, inner=256, **LAYOUTS[layout])
    transposed = options.get("transposed", False)
    with torch.no_grad():
        function = torch.compile(layers, backend=opir.Backend(), mode="reduce-overhead", fullgraph=True)
        first = [(x := torch.randn_like(args[0]), function(x, *args[1:]).clone()) for _ in range(5)]
        for _ in range(200):
            for x, expected in first:
                assert torch.equal(function(x, *args[1:]), expected)
