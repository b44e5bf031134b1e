"""Ops on DTensors. Each `case_` function runs on both ranks."""

import functools

import pytest
import torch
from torch import Tensor, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import opir
from opir import ir
from opir.errors import ArgumentError
from opir.ir import ops
from tests.helpers import outputs

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
SEEN = []


@ir.register_op(rowwise=ir.Rowwise("x", span=1))
def scale_rows(x: Tensor, scale: Tensor) -> Tensor:
    return x * scale[:, None]


@ir.register_op(rowwise=ir.Rowwise("x", span=1))
def scale_columns(x: Tensor, scale: Tensor) -> Tensor:
    return x * scale


@ir.register_op(rowwise=ir.Rowwise("x"))
def project(x: Tensor, matrix: Tensor) -> Tensor:
    return x @ matrix


@ir.register_op
def centre(x: Tensor) -> Tensor:
    return x - x.mean(0)


@ir.register_op(rowwise=ir.Rowwise(("x", "y")))
def add_broadcast(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@ir.register_op(rowwise=ir.Rowwise("x"))
def times_value(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor.item()


for _op in (add_broadcast, times_value):
    _op.register_fake(lambda x, _: torch.empty_like(x))


def _own_backward(grads, x, scale):
    SEEN.append("backward")
    return grads * scale, (grads * x).sum(0)


@scale_columns.register_impl("short", supports_args=lambda x, scale: x.shape[0] <= 3, backward=_own_backward)
def _(x, scale):
    SEEN.append(tuple(x.shape))
    return x * scale


def place(tensor, mesh, at):
    if at is None:
        return tensor.clone()
    if at == P:
        return DTensor.from_local(tensor * (1.25, -0.25)[mesh.get_local_rank()], mesh, [P])
    return distribute_tensor(tensor.clone(), mesh, at if isinstance(at, list) else [at], src_data_rank=None)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.itemsize == 1:  # gloo has no fp8
        local = tensor.to_local().float()
        tensor = DTensor.from_local(
            local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )
    return tensor.full_tensor()


def check(mesh, function, given, placed, via=lambda function: function, gradients=True):
    """`given` holds `(tensor, placement)` pairs and other arguments. The results must be `placed` so."""
    alone = [arg[0].clone() if isinstance(arg, tuple) else arg for arg in given]
    spread = [place(arg[0], mesh, arg[1]) if isinstance(arg, tuple) else arg for arg in given]
    leaves = [pair for pair in zip(spread, alone, strict=True) if gradients and _is_float(pair[1])]
    for pair in leaves:
        for tensor in pair:
            tensor.requires_grad_()
    results = zip(outputs(via(function)(*spread)), outputs(function(*alone)), strict=True)
    results = [(got, wanted) for got, wanted in results if got is not None or wanted is not None]
    for got, wanted in results:
        assert list(got.placements) == (placed if isinstance(placed, list) else [placed]), got.placements
        torch.testing.assert_close(whole(got).float(), wanted.float())
    if leaves:
        weights = [randn(wanted.shape) for _, wanted in results]
        for side in zip(*results, strict=True):
            sum((whole(output) * weight).sum() for output, weight in zip(side, weights, strict=True)).backward()
        for got, wanted in leaves:
            torch.testing.assert_close(whole(got.grad), wanted.grad, atol=1e-4, rtol=1e-4)
    return spread


def _is_float(value):
    return isinstance(value, Tensor) and value.is_floating_point()


def case_rows_stay_sharded_with_no_communication(mesh):
    x, weight = place(randn(8, 8), mesh, S0), place(randn(8), mesh, R)
    with CommDebugMode() as communication:
        y = ops.rms_norm(x, weight, 1e-6)
    assert (communication.get_total_counts(), y.placements) == (0, (S0,))
    with torch.inference_mode():
        torch.testing.assert_close(ops.rms_norm(x, weight, 1e-6).to_local(), y.to_local())


def case_norms(mesh):
    for shape, at, placed in [
        ((8, 8, 8), S1, S1),
        ((5, 3, 8), S0, S0),
        ((1, 3, 8), S0, R),
        ((2, 3, 8), S2, R),
        ((2, 3, 8), P, R),
    ]:
        for weight_at in (R, S0, None):
            check(mesh, ops.rms_norm, [(randn(shape), at), (randn(8), weight_at), 1e-6], placed)
    _, weight, _ = check(mesh, ops.rms_norm.torch_op, [(randn(4, 8), S0), (randn(8), R), 1e-6], S0)
    assert weight.grad.placements == (P,)
    for at, other, placed in [(P, S0, S0), (S0, R, S0), (S1, S0, S0), (P, P, R)]:
        check(mesh, ops.fused_add_rms_norm, [(randn(5, 8), at), (randn(5, 8), other), (randn(8), R), 1e-6], placed)


def case_layer_norm_and_activations(mesh):
    for at, placed in [(S0, S0), (S1, R)]:
        check(mesh, ops.layer_norm, [(randn(8, 8), at), (randn(8), S0), (randn(8), R), 1e-5], placed)
        for op in (ops.gelu, ops.silu, ops.relu, ops.squared_relu):
            check(mesh, op, [(randn(3, 7), at)], at)
    check(mesh, ops.matmul, [(randn(3, 8), R), (randn(8, 6), S1), (randn(6), S0)], S1)


def case_a_mixture_keeps_its_tokens_sharded(mesh):
    x, indices, *floats = ops.experts.generate_inputs(6, 8, torch.float32)  # as many tokens as experts
    for at, placed in [(S0, S0), (S1, R)]:
        check(mesh, ops.experts, [(x, at), (indices, R), *((tensor, S0) for tensor in floats)], placed)
        check(mesh, ops.experts_up, [(x, at), (indices, R), (floats[1], R)], placed)
        check(mesh, ops.route, [(randn(6, 8), at), 2], placed, gradients=False)


def case_gated_activations(mesh):
    check(mesh, ops.silu_and_mul, [(randn(3, 7), S1), (randn(3, 7), S1)], S1)
    check(mesh, ops.gelu_and_mul, [(randn(3, 8), P), (randn(3, 8), S1)], S1)
    # One rank would hold all of the gate, and the other all of the factor.
    check(mesh, ops.silu_and_mul, [(randn(3, 8), S1)], R)
    check(mesh, ops.silu_and_mul, [(randn(3, 8), S0)], S0)


def case_quantisation(mesh):
    quantise = functools.partial(check, mesh, gradients=False)
    quantise(ops.static_quant, [(randn(3, 7), S1), (torch.tensor([0.01]), None)], S1)
    quantise(ops.dynamic_quant, [(randn(3, 8), S0), torch.int8, None, 0.5], S0)
    quantise(ops.dynamic_quant, [(randn(3, 8), S1)], R)
    quantise(ops.dynamic_quant, [(randn(3, 16), S1), torch.int8, 4], S1)
    quantise(ops.dynamic_quant, [(randn(3, 12), S1), torch.int8, 4], R)


def case_rotary(mesh):
    # As many rows in the table as there are tokens.
    positions, table = (torch.randperm(6), None), (randn(6, 4), None)
    for query, key, at, placed in [
        ((6, 16), (6, 8), S0, S0),
        ((6, 16), (6, 8), S1, S1),
        ((6, 24), (6, 12), S1, R),
        ((6, 4, 4), (6, 2, 4), S1, S1),
        ((6, 4, 4), (6, 1, 4), S1, R),
        ((6, 4, 4), (6, 2, 4), S2, R),
    ]:
        check(mesh, ops.rotary_embedding, [positions, (randn(query), at), (randn(key), at), 4, table, True], placed)
    check(mesh, ops.rotary_embedding, [positions, (randn(6, 8), S1), None, 4, table, False], S1)
    given = [positions, (randn(6, 16), S1), (randn(6, 8), R), 4, table, True]
    check(mesh, lambda *args: ops.rotary_embedding.inplace(*args)[0], given, S1, gradients=False)
    for at, placed in [(S0, S0), (S1, S1), (S2, R)]:
        check(mesh, ops.apply_rotary, [(randn(4, 4, 4), at), (randn(4, 4), R), (randn(4, 4), R)], placed)


def case_users_ops_where_every_size_is_the_same(mesh):
    for at in (S0, S1):
        for op in (scale_rows, scale_columns):
            check(mesh, op, [(randn(5, 5), at), (randn(5), R)], at)
        check(mesh, project, [(randn(5, 5), at), (randn(5, 5), R)], S0 if at == S0 else R)
        check(mesh, centre, [(randn(5, 5), at)], R)


def case_users_ops_with_fakes(mesh):
    check(mesh, add_broadcast, [(randn(4, 4, 4), S0), (randn(4, 4), R)], S0)
    check(mesh, add_broadcast, [(randn(4, 4, 4), S1), (randn(4, 4), R)], S1)
    check(mesh, times_value, [(randn(4, 4), S0), (randn(1), R)], S0, gradients=False)


def case_composed_ops(mesh):
    gated, scale = ir.compose(ops.silu_and_mul, ops.static_quant), (torch.tensor([0.01]), R)
    check(mesh, lambda x, s, up: gated(x, s, up=up), [(randn(3, 8), S1), scale, (randn(3, 8), S1)], S1, gradients=False)
    check(mesh, gated, [(randn(3, 8), S1), scale], R, gradients=False)
    for at, placed in [(S0, S0), (S1, R)]:
        given = [(randn(4, 4), at), (randn(4), R), 1e-6, (randn(4), R)]
        check(mesh, ir.compose(ops.rms_norm, scale_rows), given, placed)


def case_linear_and_attention(mesh):
    check(mesh, ops.linear, [(randn(3, 8), R), (randn(6, 8), S0), (randn(6), S0)], S1)
    check(mesh, ops.linear, [(randn(3, 8), S1), (randn(6, 8), S1)], P)
    for heads, at, placed in [(2, S0, S0), (2, S1, S1), (1, S1, S1), (3, S1, R), (2, S2, R)]:
        query, key, value = ((randn(2, count, 4, 8), at) for count in (6, heads, heads))
        check(mesh, ops.attention, [query, key, value, (randn(2, 1, 4, 4), None)], placed)


def case_recurrent_ops(mesh):
    for at in (S0, S1):
        check(mesh, ops.gated_rms_norm, [(randn(4, 4, 8), at), (randn(4, 4, 8), R), (randn(8), S0), 1e-6], at)
        for op in (ops.causal_conv1d_update, ops.gated_delta_rule):
            args = op.generate_inputs(4, 8, torch.float32)
            check(mesh, op, [(arg, at if arg.dim() > 1 else R) if torch.is_tensor(arg) else arg for arg in args], R)


def case_a_mesh_of_two_dimensions(_):
    mesh = init_device_mesh("cpu", (1, 2))
    for at in ([S0, S1], [S1, S1], [S1, S0], [R, S1]):
        check(mesh, scale_rows, [(randn(5, 5), at), (randn(5), [R, R])], at)


def case_mistakes_raise_on_every_rank(mesh):
    x = place(randn(4, 8), mesh, S1)
    with pytest.raises(ArgumentError, match="rows of x are 8 wide"):
        ops.rms_norm(x, randn(4), 1e-6)
    with pytest.raises(ArgumentError, match="from_local"):
        ops.silu_and_mul(x, randn(4, 8))
    with pytest.raises(ArgumentError, match="different meshes"):
        ops.silu_and_mul(x, place(randn(4, 8), init_device_mesh("cpu", (1, 2)), [R, R]))


def case_the_provider_is_chosen_for_the_shard_and_brings_its_backward(mesh):
    backend = opir.Backend()
    for via in (lambda op: op, functools.partial(torch.compile, backend=backend, fullgraph=True)):
        SEEN.clear()
        with scale_columns.set_priority(["short"]):
            check(mesh, lambda *args: scale_columns(*args), [(randn(5, 4), S0), (randn(4), R)], S0, via)
        assert [((3, 4), (2, 4))[mesh.get_local_rank()], "backward"] == SEEN
    assert backend.selected_impls == {"scale_columns": {"scale_columns": "short"}}


def case_stock_compile_and_dynamic_sizes(mesh):
    def function(x, weight):
        return ops.silu_and_mul(ops.rms_norm(x, weight, 1e-6))

    stock = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    check(mesh, function, [(randn(5, 8), S0), (randn(8), R)], S0, stock)
    with ir.enable_torch_wrap(False):
        check(mesh, function, [(randn(5, 8), S0), (randn(8), R)], S0, stock)
    compiled = torch.compile(function, backend="opir", fullgraph=True)
    for tokens in (4, 6, 10, 7):
        check(mesh, function, [(randn(tokens, 8), S0), (randn(8), R)], S0, lambda _: compiled, gradients=False)


def case_ops_on_dtensors_fuse_into_a_kernel(mesh):
    def function(x, residual, weight, scale):
        return ops.static_quant(ops.rms_norm(x + residual, weight, 1e-6), scale, torch.int8)

    backend = opir.Backend(opir.CompilationConfig(priority=["triton"]))
    given = [(randn(4, 16), S0), (randn(4, 16), S0), (randn(16), R), (torch.tensor([0.05]), R)]
    check(mesh, function, given, S0, functools.partial(torch.compile, backend=backend, fullgraph=True), False)
    (selection,) = backend.reports[-1].selections
    assert (selection.op, selection.provider) == ("fused_add_rms_norm__static_quant", "triton")
    assert selection.shapes[0] == "float32[2, 16]"
