import math

import pytest
import torch
import torch.nn.functional as F

import opir
from opir import _torch
from opir.ir import ops
from opir.lowering import LiftPass
from opir.lowering.nodes import Call, value
from tests.helpers import DEVICE, DTYPES, PassesOnly, assert_agrees, assert_identical, randn, run_passes

pytestmark = pytest.mark.usefixtures("native")


def calls_of(backend, op):
    return [call for call in map(Call.of, backend.graph_post_pass.nodes) if call and call.op is op]


def run_without_new_guards(model, *args, **kwargs):
    class Checked(LiftPass):
        def run(self, graphs, report):
            guards = _torch.fake_mode_of([value(node) for node in graphs[0].nodes]).shape_env.guards
            before = len(guards)
            super().run(graphs, report)
            assert [guard for guard in guards[before:] if any(s.is_integer for s in guard.expr.free_symbols)] == []

    return run_passes(model, [Checked()], *args, **kwargs)


def normalise(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def llama(x, w):
    return w * normalise(x.to(torch.float32)).to(x.dtype)


def t5(x, w):
    h = x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * (h.to(w.dtype) if w.dtype != torch.float32 else h)


def by_hand(x, w):
    f = x.float()
    return ((1e-8 + torch.mean(f * f, dim=[x.dim() - 1], keepdim=True)).rsqrt() * f).type_as(x) * w


# Lifting these changes no bit.
EXACT = {
    "llama": llama,
    "olmo2": lambda x, w: (w * normalise(x.float())).to(x.dtype),
    "gemma": lambda x, w: (normalise(x.float()) * (1.0 + w.float())).type_as(x),
    "t5": t5,
    "by_hand": by_hand,
    "no_weight": lambda x, w: normalise(x.float()).to(x.dtype),
    "offset_after_rounding": lambda x, w: normalise(x.float()).to(x.dtype) * (w + 1),
    "offset_before_widening": lambda x, w: (normalise(x.float()) * (w + 1).float()).to(x.dtype),
    "fp32_weight": lambda x, w: llama(x, w.float() / 3),
    "left_in_fp32": lambda x, w: normalise(x.float()) * w,
    "another_output_dtype": lambda x, w: (normalise(x.float()) * w).half(),
    "weight_for_each_row": lambda x, w: normalise(x.float()).to(x.dtype) * x,
    "read_before_the_weight": lambda x, w: (lambda n: n * w + n)(normalise(x.float()).to(x.dtype)),
    "transposed": lambda x, w: llama(x.transpose(0, 1), w).transpose(0, 1).view(-1),
}
CLOSE = {
    "functional": lambda x, w: F.rms_norm(x, (32,), w, 1e-5),
    "default_epsilon": lambda x, w: F.rms_norm(x * 3e-4, (32,)),
    "divided": lambda x, w: (x.float() / torch.sqrt(x.float().square().mean(-1, True) + 1e-6)).to(x.dtype) * w,
    "power": lambda x, w: (x.float() * torch.pow((x.float() ** 2).mean(-1, keepdim=True) + 1e-6, -0.5) * w).to(x.dtype),
    "sum": lambda x, w: (x * (1 / (x.float().pow(2).sum(-1, keepdim=True) / x.shape[-1]).sqrt())).to(x.dtype),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_each_spelling_of_the_norm_is_lifted(name, dtype):
    norm, x, w = (EXACT | CLOSE)[name], randn(3, 5, 32, dtype=dtype), randn(32, dtype=dtype)
    result, backend = run_passes(norm, [LiftPass()], x, w)
    assert backend.op_count(ops.rms_norm) == 1
    assert not any(word in str(backend.graph_post_pass) for word in ("sqrt", "mean", "pow"))
    if name in EXACT:
        assert_identical(result, norm(x, w))
    else:
        assert_agrees(ops.rms_norm, result, norm(x, w))


@pytest.mark.parametrize("name", ["llama", "olmo2", "gemma", "t5", "by_hand"])
def test_the_op_takes_the_models_own_weight_and_leaves_nothing_behind(name):
    _, backend = run_passes(EXACT[name], [LiftPass()], randn(4, 32), randn(32))
    assert [node.target for node in backend.graph_post_pass.nodes if "call" in node.op] == [ops.rms_norm.torch_op]


@pytest.mark.parametrize(
    ("shape", "taken"), [((1, 32), True), ((1, 1, 32), True), ((5, 32), False), ((1,) * 3 + (32,), False)]
)
@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_a_weight_may_have_leading_dimensions_of_one(name, shape, taken):
    x, w = randn(3, 5, 32), randn(*shape)
    result, backend = run_passes(EXACT[name], [LiftPass()], x, w)
    assert [call["weight"] is not None for call in calls_of(backend, ops.rms_norm)] == [taken]
    assert_identical(result, EXACT[name](x, w))


def test_epsilon_may_be_symbolic_and_is_never_stale():
    x, backend = randn(4, 32, dtype=torch.float32), opir.Backend()

    class Norm(torch.nn.Module):
        def __init__(self, eps):
            super().__init__()
            self.eps = eps

        def forward(self, x):
            return normalise(x, self.eps)

    for model in (Norm(1e-6), Norm(0.5), torch.nn.RMSNorm(32, eps=2.0, device=DEVICE)):
        torch.testing.assert_close(torch.compile(model, backend=backend, dynamic=True)(x), model(x))
        assert backend.selected_impls == {"rms_norm": {"rms_norm": "native"}}
    assert len(backend.reports) == 3


def inverse_root(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def written_between(write):
    def model(x):
        x = x.clone()
        factor = inverse_root(x)
        write(x)
        return x * factor

    return model


def grad_mode_between(x):
    with torch.no_grad():
        factor = inverse_root(x)
    return x * factor


def reshaped_later(x):
    x = x.clone()
    y = normalise(x)
    x.unsqueeze_(0)
    return y, x


def assign(x):
    x[0] = 3


NEAR_MISSES = {
    "axis": (lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6), "last dimension"),
    "no_keepdim": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6), "keepdim"),
    "exponent": (lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6), "exponent is 4"),
    "count": (lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / 7 + 1e-6), "not divided by the width"),
    "tensor_epsilon": (lambda x: normalise(x, x.abs()[:, :1]), "epsilon is not a number"),
    "half": (lambda x: normalise(x.half()), "computed in torch.float16"),
    "double": (lambda x: normalise(x.double()), "computed in torch.float64"),
    "statistics_returned": (lambda x: (lambda r: (x * r, r))(inverse_root(x)), "also read elsewhere"),
    "method_write": (written_between(lambda x: x.add_(1)), "part-way"),
    "write_through_a_view": (written_between(lambda x: x.view(-1)[:3].zero_()), "part-way"),
    "assignment": (written_between(assign), "part-way"),
    "out": (written_between(lambda x: torch.cos(x + 1, out=x)), "part-way"),
    "inplace_flag": (written_between(lambda x: F.relu(x, True)), "part-way"),
    "max_norm": (written_between(lambda x: F.embedding(x[0].long() * 0, x, max_norm=0.1)), "part-way"),
    "aten_write": (written_between(lambda x: torch.ops.aten.mul_.Tensor(x, 2)), "part-way"),
    "grad_mode": (grad_mode_between, "grad mode"),
    "reshaped_later": (reshaped_later, "reshaped in place"),
    "two_dimensions": (lambda x: F.rms_norm(x, (8, 8)), "more than the last dimension"),
    "broadcast_gate": (lambda x: F.silu(x) * x[:1], "but up is"),
    "activation_returned": (lambda x: (lambda a: (a * x, a))(F.silu(x)), "also read elsewhere"),
    "other_rows": (lambda x: x * inverse_root(x + 1), None),
    "rounded_rows": (lambda x: x.half().float() * inverse_root(x), None),
    "scaled_epsilon": (lambda x: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 1.0, alpha=3)), None),
    "inplace_silu": (lambda x: F.silu(x.clone(), inplace=True) * x, "in place"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is_and_says_why(name):
    (model, reason), x = NEAR_MISSES[name], randn(8, 8, dtype=torch.float32)
    result, backend = run_passes(model, [LiftPass()], x)
    assert backend.report.rewrites == []
    assert reason is None or reason in str(backend.report)
    assert_identical(result, model(x))


def test_an_input_overwritten_later_keeps_its_gradient():
    def model(leaf, w):
        x = leaf * 2
        x += llama(x, w)
        return x.float().sum()

    leaf, w = randn(4, 32, requires_grad=True), randn(32)
    actual = torch.autograd.grad(torch.compile(model, backend=PassesOnly(LiftPass()))(leaf, w), leaf)
    assert_identical(actual, torch.autograd.grad(model(leaf, w), leaf))


@pytest.mark.parametrize(
    ("model", "fused"),
    [
        (lambda x, r, w: llama(x + r, w), 1),
        (lambda x, r, w: (lambda s: (llama(s, w), s))(torch.add(r, x)), 1),
        (lambda x, r, w: (lambda s: (s * 2, llama(s, w)))(r + x), 1),
        (lambda x, r, w: (lambda s: (llama(s, w), llama(s, None if w is None else w * 2)))(r + x), 1),
        (lambda x, r, w: (lambda s: (s * 2, llama(s, w * 2)))(r + x), 0),
        (lambda x, r, w: llama(x + r[0], w), 0),
        (lambda x, r, w: llama((x * 2).add_(r), w), 0),
        (lambda x, r, w: llama(x + r.float(), w), 0),
        (lambda x, r, w: (lambda s: (s[0].zero_(), llama(s, w)))(r + x), 0),
    ],
    ids=[
        "plain",
        "sum_returned",
        "sum_read_first",
        "two_norms",
        "weight_made_late",
        "broadcast",
        "inplace",
        "promoted",
        "written",
    ],
)
def test_the_residual_add_joins_the_norm(model, fused):
    args = randn(4, 32), randn(4, 32), randn(32)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert backend.op_count(ops.fused_add_rms_norm) == fused
    assert fused or backend.report.near_misses
    assert_identical(result, model(*args))


def new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    ("model", "op"),
    [
        (lambda g, u: F.silu(g) * u, ops.silu_and_mul),
        (lambda g, u: torch.mul(u, torch.nn.SiLU()(g)), ops.silu_and_mul),
        (lambda g, u: (lambda a, b: b * F.silu(a))(*g.chunk(2, dim=-1)), ops.silu_and_mul),
        (lambda g, u: g * torch.sigmoid(g) * u, ops.silu_and_mul),
        (lambda g, u: F.gelu(g) * u, ops.gelu_and_mul),
        (lambda g, u: F.gelu(g, approximate="tanh") * u, ops.gelu_and_mul),
        (lambda g, u: new_gelu(g) * u, ops.gelu_and_mul),
    ],
)
def test_gated_activations_are_lifted(model, op):
    args = randn(4, 32, dtype=torch.float32), randn(4, 32, dtype=torch.float32)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert backend.op_count(op) == 1
    assert_agrees(op, result, model(*args))
