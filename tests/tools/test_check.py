import functools
import shlex

import pytest
import torch
from torch import Tensor

import opir
from opir import OpirError, ir
from opir.ir import Impl, ops
from opir.tools.check import Status
from opir.tools.check.run import pairs
from opir.tools.cli import main
from tests.helpers import DEVICE, scale_op, unique


def norm(x: Tensor, weight: Tensor, gain: float = 1.0) -> Tensor:
    wide = x if x.dtype == torch.float64 else x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight * gain).to(x.dtype)


def rows(tokens, width, dtype, device):
    return torch.randn(tokens, width, dtype=dtype, device=device), torch.randn(width, dtype=dtype, device=device)


def with_provider(function, **options):
    op = ir.register_op(name=unique("checked"), rowwise=ir.Rowwise("x"))(norm)
    op.register_input_generator(rows)
    op.register_impl("mine", **options)(lambda x, weight, gain=1.0: function(x, weight, gain))
    return op


def as_if_dense(x):
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage(), x.storage_offset(), x.shape)


def from_the_start(x):
    return x.as_strided(x.shape, x.stride(), 0)


def scribbles(x, weight, gain):
    if weight.storage_offset():
        weight.as_strided((1,), (1,), 0).zero_()
    return norm(x, weight, gain)


def squares_in_half(x, weight, gain):
    return norm(torch.where((x * x).isinf().any(-1, keepdim=True), 0, x), weight, gain)


def reusing():
    buffers = {}
    return lambda x, w, g: buffers.setdefault((x.shape, x.dtype), x.new_empty(x.shape)).copy_(norm(x, w, g))


def remembering():
    weights = {}
    return lambda x, w, g: norm(x, weights.setdefault((w.shape, w.dtype), w.clone()), g)


BROKEN = {
    # The provider, the kind of failure, and a part of the name of a case that shows it.
    "slightly_off": (lambda x, w, g: norm(x, w, g * 1.001), "values", "float32"),
    "ignores_an_option": (lambda x, w, g: norm(x, w), "values", "gain=0.25"),
    "ignores_strides": (lambda x, w, g: norm(x, as_if_dense(w), g), "values", "strided:weight"),
    "ignores_gaps": (lambda x, w, g: norm(as_if_dense(x) if x.stride(0) else x, w, g), "values", "padded:x"),
    "ignores_the_offset": (lambda x, w, g: norm(from_the_start(x), w, g), "values", "offset:x"),
    "drops_a_tail": (lambda x, w, g: norm(x, w * (w.cumsum(0) != w.sum() if len(w) % 2 else 1), g), "values", "x45"),
    "needs_a_row": (lambda x, w, g: norm(x, w + 0 * x.max(), g), "error", "0x64"),
    "overflows": (squares_in_half, "values", "large:x"),
    "destroys_its_input": (lambda x, w, g: x.copy_(norm(x, w, g)), "inputs", "4x64"),
    "writes_outside": (scribbles, "inputs", "offset:weight"),
    "wrong_dtype": (lambda x, w, g: norm(x, w, g).float(), "outputs", "bfloat16"),
    "wrong_shape": (lambda x, w, g: norm(x, w, g).flatten(0, -2), "outputs", "batched:x"),
    "reuses_its_output": (reusing(), "repeat", "4x64"),
    "remembers_a_weight": (remembering(), "repeat", "4x64"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_each_kind_of_fault_is_found(name):
    function, kind, case = BROKEN[name]
    result = opir.check(with_provider(function), "mine")
    assert not result and not result.ok
    assert any(failure.kind == kind and case in failure.case for failure in result.failures), str(result)


def test_an_ignored_whole_number_is_found():
    @ir.register_op(name=unique("rolled"))
    def op(x: Tensor, by: int = 1) -> Tensor:
        return x.roll(by, -1)

    op.register_input_generator(lambda *sizes: rows(*sizes)[:1])
    op.register_impl("mine")(lambda x, by=1: x.roll(1, -1))
    assert opir.check(op, "mine", case="bfloat16,4x64,by=2").failures[0].kind == "values"


@pytest.mark.parametrize(
    ("changed", "case"),
    [
        (lambda scale, zero: (scale, zero), None),
        (lambda scale, zero: (scale, None), "bfloat16,4x64"),
        (lambda scale, zero: (scale[:, :1].expand_as(scale), zero), "bfloat16,4x64"),
        (lambda scale, zero: (scale[:, torch.arange(scale.shape[1]) % 128], zero), "bfloat16,2x4128"),
    ],
    ids=["right", "no zero points", "one group", "128 groups"],
)
def test_a_packed_product_is_tried_with_zero_points_and_many_groups(changed, case):
    int4 = ir.formats.find("int4")
    own = ir.register_format(name=unique("checked"), bits=4, zero_dtypes=[torch.uint8], quantise=int4.quantise)
    op = own(int4.dequantise).ops["linear"]

    @op.register_impl("mine", supports_args=lambda x, *_, **__: x.shape[-1] % 32 == 0)
    def mine(x, weight, scale, zero=None, bias=None, group_size=128, group_rows=1):
        return op.native(x, weight, *changed(scale, zero), bias, group_size, group_rows)

    result = opir.check(op, "mine", case=case)
    assert [failure.kind for failure in result.failures] == ["values"] * bool(case)
    assert case or "bfloat16,2x4128" in result.cells[0].passed


def test_a_right_provider_passes_and_nothing_around_it_changes():
    op = with_provider(lambda x, w, g: x.copy_(norm(x, w, g)), overwrites="x")
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE), ir.set_priority(["native"], strict=True):
        result = opir.check(op.name)
    assert result and result.ok and not result.failures, str(result)
    assert [(cell.provider, cell.status) for cell in result.cells] == [(n, Status.PASSED) for n in ("native", "mine")]
    assert str(result).split()[:4] == ["op", "native", "mine", op.name]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_failure_reads_well_and_its_line_reproduces_it():
    result = opir.check(with_provider(BROKEN["ignores_the_offset"][0]), "mine")
    (failure,) = result.failures
    assert failure.reproduction in str(result) and failure.reproduction in repr(result)
    assert "elements are off" in repr(result)
    again = eval(failure.reproduction)
    assert again.failures == [failure] and not again.cells[0].passed


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda grad, x, weight, gain: (grad * weight, None), "The gradient of x"),
        (lambda grad, x, weight, gain: (grad.mul_(weight), None), "changed the gradient"),
    ],
)
def test_a_wrong_backward_is_found(backward, message):
    failure = opir.check(with_provider(norm, backward=backward), "mine", case="bfloat16,4x64").failures[0]
    assert failure.kind == "gradients" and message in failure.message


def test_a_right_backward_in_another_precision_passes():
    def backward(grad, x, weight, gain):
        g, x, weight = grad.float(), x.float(), weight.float()
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        normed, pulled = x * scale, g * weight * gain
        by_x = scale * (pulled - normed * (pulled * normed).mean(-1, keepdim=True))
        return by_x, (g * normed * gain).flatten(0, -2).sum(0)

    result = opir.check(with_provider(norm, backward=backward), "mine")
    assert result, str(result)


class Kernels:
    """As the built-in providers are written: nothing lays their outputs out for them."""

    def __init__(self, run, run_inplace=None):
        self.run, self.run_inplace = run, run_inplace

    def accepts(self, args):
        return True

    def outputs(self, args):
        return [args[0]]

    def prepare(self, args, targets):
        return self.run_inplace if targets else self.run


@pytest.mark.parametrize(
    ("kernels", "kind"),
    [
        (Kernels(lambda args: norm(*args).t().contiguous().t()), "outputs"),
        (Kernels(lambda args: norm(*args), lambda args: args[0].mul_(args[1])), "inplace"),
    ],
)
def test_wrong_strides_and_a_wrong_in_place_form_are_found(kernels, kind):
    op = with_provider(norm)
    op.add_impl(Impl(op.signature, "raw", kernels=kernels))
    assert opir.check(op, "raw", case="bfloat16,4x64").failures[0].kind == kind


def test_a_fake_that_cannot_take_symbolic_sizes_fails_opcheck():
    op, size = with_provider(norm), functools.cache(int)
    op.register_fake(lambda x, *_: x.new_empty([size(n) for n in x.shape]))
    assert [failure.kind for failure in opir.check(op, "mine").failures] == ["opcheck"]


@pytest.mark.gpu
def test_a_provider_that_waits_for_the_gpu_fails_capture():
    result = opir.check(with_provider(lambda x, w, g: norm(x, w, g + 0 * w[0].item())), "mine")
    assert [failure.kind for failure in result.failures] == ["capture"], str(result)
    assert opir.check(with_provider(norm), "mine")


def test_declining_is_a_skip_and_declining_everything_is_a_failure():
    picky = opir.check(
        with_provider(norm, supports_args=lambda x, w, g: x.is_contiguous() or ir.Reject("gaps")), "mine"
    )
    assert picky and ("bfloat16,4x64,padded:x", "gaps") in picky.cells[0].skipped
    assert "bfloat16,4x64,padded:x" not in picky.cells[0].passed

    result = opir.check(with_provider(norm, supports_args=lambda *_: ir.Reject("never")))
    assert not result and "declined every call" in str(result) and "never" in repr(result)


def test_a_provider_of_one_dtype_and_option_gets_the_awkward_cases_in_those():
    op = with_provider(BROKEN["ignores_the_offset"][0], supports_args=lambda x, w, g: x.dtype == torch.half and g != 1)
    assert [failure.case for failure in opir.check(op, "mine").failures] == ["float16,4x64,gain=0.25,offset:x"]


@pytest.mark.parametrize("option", ["supported", "supports_args"])
def test_a_predicate_that_raises_is_a_failure(option):
    failure = opir.check(with_provider(norm, **{option: lambda *_: 1 / 0}), "mine").failures[0]
    assert "ZeroDivisionError" in failure.message and __file__ in failure.message


def test_nothing_checked_is_not_a_pass():
    absent = opir.check(with_provider(norm, supported=ir.Reject("no such chip")), "mine")
    assert not absent and "no such chip" in repr(absent)
    bare = opir.check(scale_op())
    assert not bare and "register_input_generator" in str(bare)
    assert not opir.check(with_provider(norm), "mine", case="none such")


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (("rms_nrom",), {}, "Did you mean 'rms_norm'"),
        (("rms_norm", "trition"), {}, "Did you mean 'triton'"),
        ((norm,), {}, "register_op"),
        (("rms_norm", ["triton"]), {}, "name of a provider"),
        (("rms_norm", "native"), {"device": "gpu"}, "not a device"),
        (("rms_norm", "native"), {"device": "meta"}, "cannot compute on 'meta'"),
    ],
)
def test_wrong_arguments(args, options, message):
    with pytest.raises(OpirError, match=message):
        opir.check(*args, **options)


def test_a_quantisation_that_is_one_step_off_fails(monkeypatch):
    monkeypatch.setattr(ops.static_quant, "impls", dict(ops.static_quant.impls))

    @ops.static_quant.register_impl("truncating", supports_args=lambda x, scale, dtype: dtype == torch.int8)
    def _(x, scale, dtype=torch.float8_e4m3fn):
        return (x.float() / scale).clamp(-128, 127).to(dtype)

    assert opir.check(ops.static_quant, "truncating").failures[0].kind == "values"


BUILT_IN = [
    (op.name, name)
    for provider in ("cuda", "triton")
    for op, name in pairs(None, provider)
    if op.native.__module__.startswith("opir.")
]


@pytest.mark.parametrize(("name", "provider"), [pair for pair in BUILT_IN if pair[1] == "triton" or DEVICE == "cuda"])
def test_the_built_in_providers_pass(name, provider):
    # The interpreter is slow, and tests/providers gives it the layouts.
    result = opir.check(name, provider, case=None if DEVICE == "cuda" else "bfloat16,4x64")
    assert result, str(result)


def test_the_command_fails_with_a_line_that_reproduces_it(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    name = unique("halve")
    (tmp_path / f"{name}.py").write_text(
        "import torch\nfrom opir import ir\n"
        f"@ir.register_op\ndef {name}(x: torch.Tensor) -> torch.Tensor: return x / 2\n"
        f"{name}.register_input_generator(lambda n, w, dtype, device: [torch.randn(n, w).to(device, dtype)])\n"
        f"{name}.register_impl('mine')(lambda x: x / (2 + x.shape[-1] % 2))\n"
    )
    assert main(["check", name, "--import", name]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "opir check" in line]
    assert main(shlex.split(line)[1:]) == 1
    assert "0 passed, 1 failed" in capsys.readouterr().out
    assert main(["check", name, "--provider", "native"]) == 0
    assert main(["check", "--import", str(tmp_path / "absent.py")]) == 1
    assert main(["check", "--import", "./kernels"]) == 1
    assert "names no module" in capsys.readouterr().err
