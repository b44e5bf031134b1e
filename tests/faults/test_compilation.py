"""What compiling must not freeze, overwrite, drop or miss, over every op and a fused form of each skeleton."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.backends.debugging import aot_eager

import opir
from opir import _torch, ir
from opir.dispatch.arguments import tensors_in
from opir.dispatch.table import forget_orders
from opir.ir import ops
from tests.faults.calls import assert_all_agree, caller, mapped, table
from tests.helpers import DEVICE, add_marked, assert_identical, randn, scale_op
from tests.runtime.models import Lambda, make, rows

GUARDS = pytest.mark.parametrize("check_guards", [True, False], ids=["guarded", "unguarded"])
WAYS = {
    "eager": lambda f: f,
    "stock": lambda f: torch.compile(f, fullgraph=True),
    "opir": lambda f: opir.compile(f, fullgraph=True),
}


def assert_as_eager(function, calls, reference=None):
    assert_all_agree(calls, function(*calls.values()), caller(calls)(*(reference or calls).values()))


def column_major(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


@pytest.fixture
def no_inductor(monkeypatch):
    """Lowered graphs run as they are, which is quick and keeps eager's roundings."""
    monkeypatch.setattr(_torch, "inductor_compile", lambda graph, *_: graph.forward)


# Size 1 frozen


@GUARDS
@pytest.mark.parametrize("sizes", [(1, 4), (8, 1, 0), (0, 3)], ids=str)
@torch.no_grad()
def test_size_1_frozen(check_guards, sizes):
    model = make(Lambda, lambda x: x + torch.arange(x.shape[0], device=x.device)[:, None], check_guards=check_guards)
    for size in sizes * 2:
        assert model(rows(size, fill=1))[:, 0].tolist() == list(range(1, size + 1))
    assert len(opir.reports(model)) == 1 or sizes[0] == 0


@torch.no_grad()
@pytest.mark.slow
def test_size_1_frozen_in_any_op(provider, no_inductor):
    model = make(Lambda, caller(table()))
    for tokens in (1, 4):
        assert_as_eager(model, table(tokens))


# Assumption frozen


@dataclasses.dataclass
class Batch:
    x: Tensor
    factor: int = 1


@GUARDS
@torch.no_grad()
def test_assumption_frozen(check_guards):
    op, x = scale_op(), rows(32)
    add_marked(op, "a", 1)

    def function(x, residual):
        y = op(x) if len(x) > 4 else -x
        return y if residual is None else y + residual

    model = make(Lambda, function, check_guards=check_guards)
    for args in [(x, None), (x, x), (x, rows(32)), (x.half(), None), (x.t(), None), (x[:2], None)] * 2:
        torch.testing.assert_close(model(*args), function(*args))
    with op.set_priority(["a"]):
        torch.testing.assert_close(model(x, None), x * 2 + 1)


@GUARDS
@torch.no_grad()
def test_assumption_frozen_inside_an_argument(check_guards, no_inductor):
    def function(batch, activation):
        return activation(batch.x) * (batch.factor if batch.x.dtype == torch.float32 else -1)

    model, x = make(Lambda, function, check_guards=check_guards), rows(2)
    changes = [(Batch(x), F.silu), (Batch(x.half()), F.silu), (Batch(x, 3), F.silu), (Batch(x), torch.neg)]
    for args in changes * 2:
        assert_identical(model(*args), function(*args))


@GUARDS
@torch.no_grad()
def test_assumption_frozen_about_autocast(check_guards):
    model, x = make(Lambda, lambda x: x @ x.t(), check_guards=check_guards), rows(2, fill=1)
    for dtype in (torch.bfloat16, torch.float16, torch.float32) * 2:
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            assert_identical(model(x), x @ x.t())


@torch.no_grad()
@pytest.mark.slow
def test_assumption_frozen_in_any_op(no_inductor, cuda_or_stand_in):
    def without_options(op, args):
        pairs = zip(op.signature.parameters, args, strict=True)
        needed = ("key", "value") if op is ops.gated_delta_rule else ("up",)  # without these, another's shape changes
        return tuple(None if p.annotation == Tensor | None and p.name not in needed else arg for p, arg in pairs)

    calls = table()
    compiled = opir.compile(caller(calls), fullgraph=True, dynamic=False)
    bare = {op: without_options(op, args) for op, args in calls.items()}
    for changed in (bare, calls, table(dtype=torch.bfloat16), mapped(column_major, calls)):
        assert_as_eager(compiled, changed)
    with ir.set_priority(["native"]):
        assert_as_eager(compiled, calls)
    served = [{selection.provider for selection in report.selections} for report in opir.reports(compiled)]
    assert (len(served), "cuda" in served[1], served[-1]) == (5, True, {"native"})


# Live tensor overwritten


@pytest.fixture
def destructive(monkeypatch):
    """Every op is served by a provider that fills its arguments with ones."""

    def add(op):
        def function(*args, **kwargs):
            result = op.native(*args, **kwargs)
            for tensor in tensors_in([*args, *kwargs.values()]):
                tensor.copy_(torch.ones((), device=DEVICE))
            return result

        function.__signature__ = op.signature.python
        monkeypatch.setattr(op, "impls", dict(op.impls))
        op.register_impl("destructive", overwrites=op.signature.tensor_names)(function)

    for op in table():
        add(op)
    with ir.set_priority(["destructive"], strict=True):
        yield
    monkeypatch.undo()
    forget_orders()


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_live_tensor_overwritten(destructive, way):
    weight = torch.nn.Parameter(randn(4, dtype=torch.float32))

    def model(call, qkv):
        q, k, v = (qkv + 1).split(4, dim=-1)
        view = k.view(2, 2)
        return call(qkv, qkv), call(weight, weight), call(q, k), call(k, v), view + 0, v

    qkv = randn(1, 12, dtype=torch.float32)
    before = qkv.clone(), weight.clone()
    assert_identical(WAYS[way](model)(ops.residual_add, qkv), model(torch.add, qkv))
    assert_identical((qkv, weight.data), before)


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
@pytest.mark.slow
def test_live_tensor_overwritten_by_any_op(destructive, way):
    calls = table(tokens=1)
    before = mapped(torch.clone, calls)
    assert {op.dispatch(*args[: op.signature.positional]).provider for op, args in calls.items()} == {"destructive"}
    assert_as_eager(WAYS[way](caller(calls)), calls, before)
    assert_identical(*([list(tensors_in(args)) for args in kept.values()] for kept in (calls, before)))


# One storage twice


def repeated(args):
    """Each tensor is replaced by the first of its shape and dtype."""
    first = {}
    return tuple(first.setdefault((a.shape, a.dtype), a) if isinstance(a, Tensor) else a for a in args)


@pytest.mark.parametrize("way", WAYS)
def test_one_storage_twice(provider, way):
    h = torch.ones(2, 8, dtype=torch.float16, device=DEVICE)
    results = WAYS[way](lambda a, b: ops.fused_add_rms_norm(a, b, None, 0.0))(h, h)
    assert [tensor.unique().item() for tensor in (*results, h)] == [1, 2, 1]


@torch.no_grad()
@pytest.mark.slow
def test_one_storage_twice_in_any_op(provider, no_inductor):
    calls = {op: repeated(args) for op, args in table().items()}
    calls = {op: args for op, args in calls.items() if len(set(tensors_in(args))) < len(list(tensors_in(args)))}
    assert calls.keys() >= {ops.silu_and_mul, ops.rotary_embedding, ops.attention}
    x, (q, scale) = randn(16, 64, dtype=torch.float16), ops.dynamic_quant.native(randn(16, 64))
    calls |= {ops.linear: (x, x, None), ops.scaled_linear: (q, scale, q, scale, None, torch.bfloat16)}
    apart = mapped(torch.clone, calls)
    for function in (caller(calls), opir.compile(caller(calls), fullgraph=True)):
        assert_as_eager(function, calls, apart)
        assert_identical(*([list(tensors_in(args)) for args in kept.values()] for kept in (calls, apart)))


@pytest.mark.parametrize("op", [ops.silu_and_mul, ops.gelu_and_mul, ops.residual_add, ops.linear], ids=str)
def test_one_storage_twice_in_place(provider, op):
    h = randn(64, 64)[:16, :16].contiguous()
    expected = op(h.clone(), h.clone())
    assert_identical(op.inplace(h, h), expected)


# Fake strides differ


def strides(results):
    return [tensor.stride() for tensor in tensors_in(results)]


@torch.no_grad()
@pytest.mark.slow
def test_fake_strides_differ(provider, no_inductor):
    calls = mapped(column_major, table())
    eager = caller(calls)(*calls.values())
    dense = [torch.empty(tensor.shape, device="meta") for tensor in tensors_in(eager)]
    assert strides(eager) == strides(dense)
    assert strides(opir.compile(caller(calls), fullgraph=True)(*calls.values())) == strides(dense)
    for op, args in calls.items():
        # The check of the schema compares arguments by means that fp8 lacks.
        in_fp8 = any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors_in(args))
        checks = ["test_faketensor", *["test_schema"] * (not in_fp8)]
        assert set(torch.library.opcheck(op.torch_op, args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("way", ["stock", "opir"])
def test_fake_strides_differ_under_inductor(provider, way):
    def model(x):
        return ops.rms_norm(x, None, 1e-6), ops.silu_and_mul(x, x), ops.residual_add(x, x)

    assert strides(WAYS[way](model)(torch.ones(4, 2, device=DEVICE).t())) == [(4, 1)] * 3


# Fusion silently missed


def hand_written_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-8)).to(x.dtype)


PRODUCERS = {
    "keywords": lambda x, r, w: ops.rms_norm(epsilon=1e-8, weight=w, x=x, variance_size=None),
    "no_weight": lambda x, r, w: ops.rms_norm(x, None, 1e-8),
    "x_plus_r": lambda x, r, w: hand_written_norm(x + r, w),
    "r_plus_x": lambda x, r, w: hand_written_norm(r + x, w),
    "silu": lambda x, r, w: r * F.silu(x),
    "gelu": lambda x, r, w: ops.gelu_and_mul(up=r, gate=x, approximate="tanh"),
}
NORMS = ["keywords", "no_weight", "x_plus_r", "r_plus_x"]
EPILOGUES = ["static_quant", "dynamic_quant", "apply_rotary", "rotary_embedding"]
BETWEEN = {
    "nothing": lambda y: (y, None),
    "reshape": lambda y: (y.reshape(-1, 64).view(y.shape), None),
    "second_reader": lambda y: (y, y.sum()),
}


def consumers():
    """For each op: the producers that can share its launch, and how it reads their rows of shape (1, 4, 1, 64)."""
    scale, angles, weight = torch.full((1,), 0.1, device=DEVICE), randn(64), randn(32, 64)
    table, positions = randn(4, 64), torch.arange(4, device=DEVICE)[None]
    weight8, (keys, values) = ops.dynamic_quant.native(weight), randn(2, 1, 2, 16, 64)
    return {
        "static_quant": (PRODUCERS, lambda y: ops.static_quant(scale=scale, x=y)),
        "dynamic_quant": (PRODUCERS, lambda y: ops.dynamic_quant(y, group_size=None, scale_ub=None)),
        "apply_rotary": (NORMS[:2], lambda y: ops.apply_rotary(y, sin=angles, cos=angles)),
        "rotary_embedding": (NORMS[:2], lambda y: ops.rotary_embedding(positions, y, None, 64, table, is_neox=True)),
        "linear": (NORMS, lambda y: F.linear(y, weight=weight, bias=None)),
        "scaled_linear": (NORMS, lambda y: ops.scaled_linear(*ops.dynamic_quant(y), *weight8, bias=None)),
        "attention": (NORMS[:2], lambda y: ops.attention(y, value=values, key=keys, mask=None)),
    }


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("consumer", [*EPILOGUES, "linear", "scaled_linear", "attention"])
@torch.no_grad()
def test_fusion_silently_missed(cuda_or_stand_in, consumer, between):
    producers, consume = consumers()[consumer]
    inputs = {name: (randn(1, 4, 1, 64), randn(1, 4, 1, 64), randn(64)) for name in producers}

    def model(inputs):
        made = [BETWEEN[between](PRODUCERS[name](*args)) for name, args in inputs.items()]
        return [(consume(y), other) for y, other in made]

    report = opir.explain(model, inputs)
    names = [selection.op.split("__") for selection in report.selections]
    fused = sum(consumer in members and members[0].endswith(("norm", "mul")) for members in names)
    if between == "nothing":
        assert fused == len(producers), report
    assert fused + len(report.near_misses) >= len(producers), report


# Gradient lost


def gradients(function, calls):
    """Of a sum in which each argument also appears beside the op, so that a lost gradient raises no error."""
    calls = mapped(lambda t: t.detach().requires_grad_(t.dtype == torch.float32), calls)
    leaves = [tensor for tensor in tensors_in(list(calls.values())) if tensor.requires_grad]
    terms = [*leaves, *(out.float() for out in tensors_in(function(*calls.values())) if out.requires_grad)]
    return torch.autograd.grad(sum((term * term.new_ones(term.shape).cumsum(-1).cos()).sum() for term in terms), leaves)


@pytest.mark.parametrize("way", ["eager", "opir"])
@pytest.mark.slow
def test_gradient_lost_in_any_op(provider, way, monkeypatch):
    monkeypatch.setattr(_torch, "inductor_compile", lambda graph, inputs, _: aot_eager(graph, inputs))
    calls = table(dtype=torch.float32)

    def natives(*arguments):
        return [op.signature.call(op.native, args) for op, args in zip(calls, arguments, strict=True)]

    torch.testing.assert_close(
        gradients(WAYS[way](caller(calls)), calls), gradients(natives, calls), rtol=1e-4, atol=1e-4
    )


def loss(x, w, *, norm=ops.rms_norm, add_norm=ops.fused_add_rms_norm, silu=ops.silu_and_mul, gelu=ops.gelu_and_mul):
    y, total = add_norm(x + norm(x, w, 1e-6), x, w, 1e-6, weight_offset=1.0)
    return (silu(y) * gelu(total, y)[:, :8]).sum() + add_norm(x, x, None, 1e-6)[0].pow(3).sum()


@pytest.mark.parametrize("way", [*WAYS, "unwrapped"])
def test_gradient_lost(provider, way):
    x, w = randn(4, 16, dtype=torch.float32, requires_grad=True), randn(16, dtype=torch.float32, requires_grad=True)
    natives = {name: op.native for name, op in loss.__kwdefaults__.items()}
    expected = torch.autograd.grad(loss(x, w, **natives), (x, w))
    with ir.enable_torch_wrap(way != "unwrapped"):
        actual = torch.autograd.grad(WAYS.get(way, WAYS["eager"])(loss)(x, w), (x, w))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
