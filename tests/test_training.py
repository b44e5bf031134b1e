"""Backward kernels, and a model that trains through them."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import opir
from opir.ir import ops
from opir.lowering import LiftPass
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, outputs, randn, run_passes, without_inductor
from tests.providers.cases import CASES, build
from tests.test_models import tiny_model


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


def gradients(function, args, options, dtype=None, frozen=()):
    args = [arg.detach().to(dtype or arg.dtype) if torch.is_tensor(arg) else arg for arg in args]
    leaves = [arg.requires_grad_() for n, arg in enumerate(args) if torch.is_tensor(arg) and n not in frozen]
    results = outputs(function(*args, **options))
    torch.manual_seed(1)
    given = [torch.randn(result.shape, device=DEVICE).bfloat16().to(result.dtype) for result in results]
    with Seen() as seen:
        return torch.autograd.grad(results, leaves, given), seen.names


def check_gradients(op, args, options, kernel, frozen=()):
    actual, names = gradients(op, args, options, frozen=frozen)
    assert any(f"_backward__{kernel}" in name for name in names)
    native, exact = (gradients(op.native, args, options, dtype, frozen)[0] for dtype in (None, torch.float64))
    for got, theirs, wanted in zip(actual, native, exact, strict=True):
        assert got.dtype == theirs.dtype
        assert relative_error(got, wanted) <= 1.25 * relative_error(theirs, wanted) + 2**-21


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 5, 769), torch.bfloat16), ((9, 64), torch.float32)])
def test_a_kernels_gradients_are_as_exact_as_natives(kernel, name, shape, dtype):
    check_gradients(*build(name, shape, dtype, DEVICE), kernel)


def test_a_frozen_or_fp32_weight(kernel):
    check_gradients(ops.rms_norm, (randn(40, 46), randn(46), 1e-6), {}, kernel, frozen=[1])
    x, weight = randn(40, 46), randn(46, dtype=torch.float32)
    check_gradients(ops.rms_norm, (x, weight, 1e-6), {}, kernel)
    check_gradients(ops.rms_norm, (x[0], weight, 1e-6), {"multiply_in_fp32": True}, kernel)


@pytest.mark.parametrize(("size", "neox", "tables"), [(32, True, torch.half), (20, False, torch.float32)])
def test_rotary_gradients(kernel, size, neox, tables):
    args = randn(2, 5, 3, 32, dtype=torch.half).transpose(1, 2), *randn(2, 5, size, dtype=tables), neox
    check_gradients(ops.apply_rotary, args, {}, kernel, frozen=[1, 2])
    torch.testing.assert_close(*(gradients(f, args, {})[0] for f in (ops.apply_rotary, ops.apply_rotary.native)))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gradients_stay_finite_far_out(kernel, approximate):
    gate = torch.tensor([[-3e38, -1e20, -30, 30, 1e20, 3e38, 0, 1]], device=DEVICE, requires_grad=True)
    (slope,) = torch.autograd.grad(ops.gelu_and_mul(gate, torch.ones_like(gate), approximate).sum(), gate)
    assert slope[0, :7].tolist() == pytest.approx([0, 0, 0, 1, 1, 1, 0.5], abs=1e-6)


def test_a_compiled_backward_keeps_the_sum_and_not_its_terms(kernel):
    def model(x, weight):
        normed, total = ops.fused_add_rms_norm(x @ weight, x @ weight.t(), None, 1e-6)
        return normed + total.mul_(2)

    x, weight, saved = randn(6, 32, requires_grad=True), randn(32, 32) / 6, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        result = opir.compile(model, fullgraph=True)(x, weight)
    assert saved.count((6, 32)) == 1
    (actual,), (eager,) = (torch.autograd.grad(y.square().sum(), x) for y in (result, model(x, weight)))
    assert relative_error(actual, eager) < 2**-6


def causal(tokens, diagonal=0):
    return torch.ones(tokens, tokens, dtype=torch.bool, device=DEVICE).tril(diagonal)


@pytest.mark.parametrize(
    ("mask", "dropped"),
    [
        (lambda q: causal(9), True),
        (lambda q: torch.full((9, 9), -torch.inf, dtype=q.dtype, device=DEVICE).triu(1), True),
        (lambda q: causal(9, 1), False),
        (lambda q: causal(9).to(q.dtype), False),
        (lambda q: causal(9) & (q[0, 0, :, :9] < 100), False),
        (lambda q: (lambda made: (made[0].fill_(True), made)[1])(causal(9)), False),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_a_constant_causal_mask_becomes_is_causal(mask, dropped, training):
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask(q))

    heads = [randn(2, count, 9, 16, requires_grad=training) for count in (4, 2, 2)]
    (actual, backend), expected = run_passes(model, [LiftPass()], *heads), model(*heads)
    torch.testing.assert_close(actual, expected, atol=2**-7, rtol=2**-6)
    assert any(note.rule == "drop_causal_mask" for note in backend.report.rewrites) == dropped
    assert not dropped or "repeat_interleave" not in str(backend.graph_post_pass)
    if training:
        for got, wanted in zip(
            *(torch.autograd.grad(y.square().sum(), heads) for y in (actual, expected)), strict=True
        ):
            assert relative_error(got, wanted) < 2**-6


@pytest.mark.slow
def test_a_deep_backward_compiles(kernel):
    """The first layer's op comes last in it, and work exponential in the depth would never end."""

    def model(x, weight):
        normed = ops.rms_norm(x, None, 1e-6)
        for _ in range(30):
            normed, x = ops.fused_add_rms_norm(normed @ weight, x, None, 1e-6)
        return normed

    x, weight = randn(2, 16, dtype=torch.float32, requires_grad=True), randn(16, 16, dtype=torch.float32) / 8
    torch.testing.assert_close(*(torch.autograd.grad(f(x, weight)[0, 0], x) for f in (opir.compile(model), model)))


@pytest.mark.parametrize(
    ("steps", "compiler"),
    [(8, without_inductor), pytest.param(50, contextlib.nullcontext, marks=pytest.mark.slow)],
    ids=["8_steps", "50_steps_with_inductor"],
)
@pytest.mark.parametrize(("checkpointing", "autocast"), [(False, False), (True, True)])
# transformers 5.27 sets a context variable in each layer, which would leave checkpointed layers uncompiled.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_tiny_llamas_loss_follows_eagers(checkpointing, autocast, steps, compiler):
    eager = tiny_model("llama", num_hidden_layers=1).float().train()
    if checkpointing:
        eager.gradient_checkpointing_enable({"use_reentrant": False})
    ours = copy.deepcopy(eager)
    compiled, ids = opir.compile(ours), torch.randint(100, (4, 16), device=DEVICE)

    def losses(model):
        optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
        for _ in range(50):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = model(ids, labels=ids, use_cache=False).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    expected = list(losses(eager))
    assert expected[-1] < expected[0] / 3 and expected[steps - 1] < 0.9 * expected[0]
    with compiler():
        actual = list(itertools.islice(losses(compiled), steps))
    assert actual == pytest.approx(expected[:steps], rel=2**-6 if autocast else 1e-3)
    served = {(s.op, s.provider == "native") for report in opir.reports(compiled) for s in report.selections}
    assert ("silu_and_mul", False) in served and ("rms_norm", False) in served
