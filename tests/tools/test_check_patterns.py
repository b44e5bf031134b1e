import shlex

import pytest
import torch
from torch import Tensor

import opir
from opir import ir
from opir.ir import registry
from opir.tools.check.patterns import check_patterns
from opir.tools.cli import main
from tests.helpers import DEVICE, unique
from tests.ir.fixtures import forget_new_ops, install  # noqa: F401


def dyt(x: Tensor, gain: Tensor, bias: Tensor | None, alpha: float, beta: float, centre: bool = False) -> Tensor:
    x = x - x.mean(-1, keepdim=True) if centre else x
    return shifted(gain * torch.tanh(alpha * x.clamp(max=6) + beta), bias)


def shifted(y, bias):
    return y if bias is None else y + bias


def right(x, gain, bias, alpha, beta, centre):
    x = x.sub(torch.mean(x, x.dim() - 1, True)) if centre else x
    return shifted((2 * torch.sigmoid(2 * (x.clamp_max(6) * alpha + beta)) - 1) * gain, bias)


def with_pattern(pattern):
    """An op with no input generator."""
    op = ir.register_op(name=unique("dyt"), lift=True)(dyt)
    op.register_pattern(pattern)
    return op


def unless(wrong):
    """`right`, on the arguments that `wrong` changes."""

    def spelling(x, gain, bias, alpha, beta, centre):
        given = {"x": x, "gain": gain, "bias": bias, "alpha": alpha, "beta": beta, "centre": centre}
        return right(**given | wrong(**given))

    return spelling


WRONG = {
    # The pattern, and a part of the name of the case that shows it.
    "slightly_off": (unless(lambda gain, **_: {"gain": gain * 1.001}), "float32"),
    "swaps_numbers": (unless(lambda alpha, beta, **_: {"alpha": beta, "beta": alpha}), "float32"),
    "limits_a_number": (unless(lambda alpha, **_: {"alpha": min(alpha, 1.0)}), "alpha=1.9"),
    "ignores_a_bool": (unless(lambda **_: {"centre": False}), "centre=True"),
    "wrong_for_none": (unless(lambda gain, bias, **_: {"bias": gain if bias is None else bias}), "bias=None"),
    "wrong_in_16_bits": (unless(lambda gain, **_: {"gain": gain * 1.1 if gain.itemsize == 2 else gain}), "float16"),
    "wrong_dtype": (unless(lambda gain, **_: {"gain": gain.float()}), "float16"),
    "wrong_shape": (unless(lambda gain, **_: {"gain": gain[None, None, None]}), "float32"),
    "wrong_axis": (lambda x, gain, alpha, beta: dyt(x - x.mean(1, True), gain, None, alpha, beta), "batched"),
    "no_clamp": (lambda x, gain, bias, alpha, beta: shifted(gain * (alpha * x + beta).tanh(), bias), "wide"),
}


@pytest.mark.parametrize("name", WRONG)
def test_each_kind_of_wrong_pattern_is_found(name):
    pattern, case = WRONG[name]
    op = with_pattern(right)
    op.register_pattern(pattern, fixed={"bias": None, "centre": True} if name == "wrong_axis" else None)
    result = opir.check(op)
    (failure,) = result.failures
    assert not result and failure.kind == "pattern" and case in failure.case, str(result)
    assert f"{pattern.__name__!r} at {__file__}:{pattern.__code__.co_firstlineno}" in str(result)
    again = eval(failure.reproduction)
    assert again.failures == [failure] and not again.patterns[0].passed


def test_a_right_pattern_passes_but_not_for_a_provider_that_never_ran():
    op = with_pattern(right)
    result = opir.check(op)
    assert result and "(patterns)" in str(result), str(result)
    op.register_impl("absent", supported=False)(dyt)
    assert opir.check(op) and not opir.check(op, "absent")
    op.register_impl("mine")(dyt)
    assert not opir.check(op) and not opir.check(op, "mine")


def test_a_pattern_that_no_case_reaches_fails():
    op = with_pattern(lambda x, gain, bias, alpha, beta: dyt(x, gain, bias, alpha, beta) if len(x) == 48 else None)
    (failure,) = opir.check(op).failures
    assert failure.kind == "pattern" and "No case reaches" in failure.message and "returns None" in failure.message
    assert eval(failure.reproduction).failures == [failure]


@pytest.mark.parametrize("sign", [1, -1])
def test_inputs_are_made_up_from_the_role(sign):
    @ir.register_op(name=unique("gathered"), role=ir.Product(kinds={"table": ir.Lookup("index")}))
    def op(x: Tensor, weight: Tensor, table: Tensor, index: Tensor) -> Tensor:
        return x @ weight.T + table[index]

    op.register_pattern(lambda x, weight, table, index: sign * table[index] + torch.nn.functional.linear(x, weight))
    result = opir.check(op)
    assert [failure.kind for failure in result.failures] == ["pattern"] * (sign < 0) and result.ok == (sign > 0)


@pytest.mark.parametrize("mixtures", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_built_in_patterns_pass(mixtures):
    spelled = [op for op in registry.all_ops() if registry.is_built_in(op)]
    spelled = [op for op in spelled if (op in (ir.ops.route, ir.ops.experts)) == mixtures]
    spelled = [op for op in spelled if any(p.function is not op.native and not p.becomes for p in op.patterns)]
    cells = [check_patterns(op, torch.empty(0, device=DEVICE).device, None) for op in spelled]
    assert len(cells) >= (2 if mixtures else 8) and all(cell.passed for cell in cells)
    assert [failure for cell in cells for failure in cell.failures] == []


def test_the_command_finds_a_plugins_wrong_pattern_of_a_built_in_op(install, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(ir.ops.relu, "patterns", list(ir.ops.relu.patterns))
    monkeypatch.setattr(ir.ops.relu, "impls", dict(ir.ops.relu.impls))
    body = "op.register_impl(__name__)(op.native)\nop.register_pattern(lambda x: x.abs())"
    assert main(["check", "--provider", install(ir.ops.relu, body)]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "opir check" in line]
    assert main(shlex.split(line)[1:]) == 1
    assert "0 passed, 1 failed" in capsys.readouterr().out
