"""Plain PyTorch models, made parallel by PyTorch and compiled by opir. Each `case_` function runs on both ranks."""

import copy
import functools

import attrs
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import opir
from opir.lowering import LiftPass, LoweringPass
from tests.distributed.ops import S0, S1, P, R, check, place, whole
from tests.helpers import PassesOnly, without_inductor

WIDTH = 16


def written_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(WIDTH))

    def forward(self, x):
        return written_norm(x, self.weight)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.mlp, self.after = Norm(), MLP(), nn.RMSNorm(WIDTH)

    def forward(self, x):
        return self.after(x + self.mlp(self.before(x)))


def assert_trains_alike(model, alone, run, x):
    """`run` takes the whole batch and returns the whole result."""
    weights, inputs = randn(x.shape), [x.clone().requires_grad_() for _ in range(2)]
    got, wanted = run(inputs[0]), alone(inputs[1])
    torch.testing.assert_close(got + 0, wanted, atol=1e-4, rtol=1e-4)
    (got * weights).sum().backward()
    (wanted * weights).sum().backward()
    for mine, theirs in zip([inputs[0], *model.parameters()], [inputs[1], *alone.parameters()], strict=True):
        torch.testing.assert_close(whole(mine.grad) + 0, theirs.grad, atol=1e-4, rtol=1e-4)


def lifted(backend):
    return sorted(selection.op for report in backend.reports for selection in report.selections)


def tensor_parallel(mesh):
    alone, plan = Block(), {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    model = copy.deepcopy(alone)
    parallelize_module(model.mlp, mesh, plan)
    return model, alone


def case_tensor_parallel(mesh):
    (model, alone), backend = tensor_parallel(mesh), opir.Backend()
    assert_trains_alike(model, alone, torch.compile(model, backend=backend, fullgraph=True), randn(2, 6, WIDTH))
    assert lifted(backend) == ["fused_add_rms_norm", "rms_norm", "silu_and_mul"]


def case_a_graph_takes_the_pending_result_of_a_collective(mesh):
    (model, alone), backend = tensor_parallel(mesh), opir.Backend()
    x = randn(2, 6, WIDTH)
    pending = model.mlp(x)
    assert type(pending).__name__ == "AsyncCollectiveTensor"
    # Forward alone: with any backend, PyTorch's backward fails for such an input.
    got = torch.compile(model.after, backend=backend, fullgraph=True)(pending)
    torch.testing.assert_close(got, alone.after(alone.mlp(x)), atol=1e-4, rtol=1e-4)
    assert lifted(backend) == ["rms_norm"]


@without_inductor()
def case_sequence_parallel(mesh):
    alone, backend = Block(), opir.Backend()
    plan = {
        "before": SequenceParallel(),
        "mlp": PrepareModuleInput(input_layouts=S1, desired_input_layouts=R),
        "mlp.gate": ColwiseParallel(use_local_output=False),
        "mlp.up": ColwiseParallel(use_local_output=False),
        "mlp.down": RowwiseParallel(output_layouts=S1, use_local_output=False),
        "after": SequenceParallel(),
    }
    model = parallelize_module(copy.deepcopy(alone), mesh, plan)
    compiled = torch.compile(model, backend=backend, fullgraph=True)

    def run(x):
        return compiled(DTensor.from_local(x, mesh, [R]).redistribute(placements=[S1])).full_tensor()

    assert_trains_alike(model, alone, run, randn(2, 6, WIDTH))
    assert lifted(backend) == ["fused_add_rms_norm", "rms_norm", "silu_and_mul"]


@without_inductor()
def case_fully_sharded(mesh):
    alone, backend = nn.Sequential(Block(), Block()), opir.Backend()
    model = copy.deepcopy(alone)
    for block in model:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    x, weights = randn(2, 2, 6, WIDTH)
    rank = mesh.get_local_rank()

    got, wanted = model(x[rank]), alone(x)
    (got * weights[rank]).sum().backward()
    (wanted * weights).sum().div(2).backward()

    torch.testing.assert_close(got, wanted[rank], atol=1e-4, rtol=1e-4)
    for mine, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.full_tensor(), theirs.grad, atol=1e-4, rtol=1e-4)
    assert set(lifted(backend)) == {"fused_add_rms_norm", "rms_norm", "silu_and_mul"}


def case_what_is_left_to_pytorch_is_a_near_miss(mesh):
    def report(function, given, placed):
        backend = PassesOnly(LiftPass(), LoweringPass())
        check(mesh, function, given, placed, functools.partial(torch.compile, backend=backend, fullgraph=True), False)
        assert not backend.report.selections
        return str(backend.report)

    # PyTorch sums the squares across ranks, which costs less than gathering the rows.
    assert "PyTorch places it" in report(written_norm, [(randn(3, 8), S1), (randn(8), S0)], S1)
    assert "left to PyTorch" in report(lambda x, w: F.linear(x, w), [(randn(3, 8), S1), (randn(6, 8), S1)], P)


def case_halves_of_a_dtensor_are_not_mistaken_for_one_another(mesh):
    def function(x, cos, sin):
        return x * cos + torch.cat([-x[..., :4], x[..., :4]], -1) * sin, F.silu(x[..., 4:]) * x[..., :4]

    compile = functools.partial(torch.compile, backend=PassesOnly(LiftPass(), LoweringPass()), fullgraph=True)
    check(mesh, function, [(randn(4, 8), S0) for _ in range(3)], S0, compile)


def case_a_graph_of_dtensors_is_cut_at_splitting_ops(mesh):
    def function(x, weight):
        return opir.ir.ops.silu_and_mul(written_norm(x, weight)) + 1

    backend = opir.Backend(opir.CompilationConfig(splitting_ops=["opir::silu_and_mul"]))
    x, weight = randn(4, 8), randn(8)
    got = torch.compile(function, backend=backend, fullgraph=True)(place(x, mesh, S0), place(weight, mesh, R))
    torch.testing.assert_close(got.full_tensor(), function(x, weight))
    assert "use_inductor_graph_partition" in str(backend.reports[-1])

    backend = opir.Backend(attrs.evolve(backend.config, use_inductor_graph_partition=True))
    got = torch.compile(function, backend=backend, fullgraph=True)(place(x, mesh, S0), place(weight, mesh, R))
    torch.testing.assert_close(got.full_tensor(), function(x, weight))
    assert not backend.reports[-1].fallbacks
