"""A kernel that cannot be built, loaded or launched declines, with the driver's and NVRTC's answers substituted."""

from unittest import mock

import pytest
import torch
import triton
from cuda.bindings import driver, nvrtc

import opir
from opir import OpirError, _torch, ir, providers
from opir.dispatch import selection, table
from opir.errors import KernelError, NoProviderError
from opir.ir import ops, registry
from opir.providers import cuda
from opir.providers.cuda import compiler, launch
from opir.providers.skeletons.provider import RowProvider
from tests.helpers import DEVICE, assert_agrees, assert_matches_native, randn, unique
from tests.providers.launches import assert_as_exact_as_native, attention_call

STATUS = driver.CUresult
OK = STATUS.CUDA_SUCCESS


def forget():
    for provider in (providers.cuda.PROVIDER, providers.triton.PROVIDER):
        provider.failures.clear()
    launch.load.cache_clear(), launch._context.cache_clear(), selection._warn_once.cache_clear()
    table.forget_orders()
    for order in ir.library._ORDERS.values():
        order.routes.clear()
    for op in registry.all_ops():
        vars(op.impls.get("cuda", op)).pop("availability", None)


@pytest.fixture
def answers(monkeypatch):
    """`answers(module, name=result)` substitutes. Without a GPU, all other answers are those of a working H100."""

    def substitute(module, **results):
        for name, result in results.items():
            monkeypatch.setattr(module, name, mock.Mock(return_value=result))

    if DEVICE == "cpu":
        substitute(cuda, gpu_availability=True)
        substitute(RowProvider, runs_on=True)
        substitute(torch.cuda, get_device_capability=(9, 0))
        substitute(_torch, current_stream=0)
        substitute(launch, _launch_kernel=lambda *_: pytest.fail("launched"))
        handles = "DeviceGet", "DevicePrimaryCtxRetain", "CtxGetCurrent", "ModuleLoadData", "ModuleGetFunction"
        substitute(driver, **{f"cu{name}": (OK, 1) for name in (*handles, "CtxPushCurrent", "CtxPopCurrent")})
        substitute(driver, cuDriverGetVersion=(OK, 1000 * compiler.version()[0]))
    forget()
    yield substitute
    monkeypatch.undo()
    forget()


def refusing_launches(answers, status):
    answers(launch, _launch_kernel=lambda *_: int(status))


FAULTS = {
    "does not know sm_": lambda answers: answers(nvrtc, nvrtcGetSupportedArchs=(0, [75])),
    "CUDA 11 driver": lambda answers: answers(driver, cuDriverGetVersion=(OK, 11080)),
    "does not compile": lambda answers: answers(nvrtc, nvrtcCompileProgram=(nvrtc.nvrtcResult(5),)),
    "INVALID_IMAGE": lambda answers: answers(driver, cuModuleLoadData=(STATUS.CUDA_ERROR_INVALID_IMAGE, None)),
    "OUT_OF_RESOURCES": lambda answers: refusing_launches(answers, STATUS.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES),
}


@pytest.fixture(params=FAULTS)
def reason(request, answers, monkeypatch, tmp_path):
    if request.param == "does not compile":
        monkeypatch.setenv("OPIR_CACHE_DIR", str(tmp_path))
    FAULTS[request.param](answers)
    return request.param


def test_the_next_provider_serves(reason):
    x, y = randn(3, 64), randn(3, 64)
    expected = ops.residual_add.native(x, y)
    assert_matches_native(ops.rms_norm, x, None, 1e-6)
    assert ops.rms_norm.dispatch(randn(9, 64), None, 1e-6).provider == "triton"
    assert ops.residual_add.inplace(x, y) is x
    assert_agrees(ops.residual_add, x, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_report_has_the_reason(reason, dynamic):
    x, backend = randn(3, 128), opir.Backend()
    actual = torch.compile(lambda x: ops.silu_and_mul(x), backend=backend, dynamic=dynamic)(x)
    assert_agrees(ops.silu_and_mul, actual, ops.silu_and_mul.native(x))
    for report in (backend.reports[0], opir.explain(ops.silu_and_mul, x)):
        (selection,) = report.selections
        assert selection.provider in ("triton", "runtime") and "cuda" not in selection.candidates
        assert reason in selection.passed_over["cuda"]


def test_under_a_strict_priority_it_is_an_error_with_the_reason(reason):
    with ir.set_priority(["cuda"], strict=True):
        for _ in range(2):
            with pytest.raises(NoProviderError, match=reason):
                ops.rms_norm(randn(3, 64), None, 1e-6)


def test_a_fused_launch_that_has_no_room_for_its_cluster_runs_as_its_members(answers, caplog):
    refusing_launches(answers, STATUS.CUDA_ERROR_INVALID_CLUSTER_SIZE)
    op, args, options = attention_call("rotary_cached", 1, 8, 2, 64, 64, torch.bfloat16, DEVICE)
    assert_as_exact_as_native(op, op(*args, **options), args, options)
    assert "INVALID_CLUSTER_SIZE" in caplog.text


def test_a_lack_of_memory_is_not_held_against_the_kernel(answers):
    answers(driver, cuModuleLoadData=(STATUS.CUDA_ERROR_OUT_OF_MEMORY, None))
    x = randn(3, 64)
    with pytest.raises(KernelError, match="OUT_OF_MEMORY"):
        ops.rms_norm(x, None, 1e-6)
    assert ops.rms_norm.dispatch(randn(4, 64), None, 1e-6).provider == "cuda"


def test_triton_declines_too(answers, monkeypatch):
    from opir.providers.triton import rows

    broken = mock.MagicMock()
    broken[0].side_effect = triton.OutOfResources(300_000, 227_000, "shared memory")
    monkeypatch.setattr(rows, "kernel", lambda *_: broken)
    with ir.set_priority(["triton"]):
        assert_matches_native(ops.silu_and_mul, x := randn(3, 128))
        assert "shared memory" in opir.explain(ops.silu_and_mul, x).selections[0].passed_over["triton"]


def test_a_stage_that_does_not_compile_fails_every_check(answers):
    @ir.register_op(name=unique("typo"), rowwise=ir.Rowwise("x", span=1))
    def typo(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    typo.register_input_generator(lambda tokens, width, dtype, device: (randn(tokens, width, dtype=dtype),))
    providers.cuda.register_stage(typo, f"auto {typo.name}(auto x) {{ return nonsense; }}")
    with ir.set_priority(["cuda"], strict=True), pytest.raises(KernelError, match="nonsense"):
        typo(randn(2, 8))
    for _ in range(2):
        assert "nonsense" in opir.check(typo, "cuda").failures[0].message
    with pytest.raises(OpirError, match="nonsense"):
        typo.impls["cuda"](randn(2, 8))


@pytest.mark.parametrize("current", [0, 7])
def test_a_context_is_set_only_if_there_is_none(answers, current):
    answers(driver, cuCtxGetCurrent=(OK, current), cuCtxSetCurrent=(OK,))
    refusing_launches(answers, STATUS.CUDA_ERROR_INVALID_CONTEXT)
    ops.rms_norm(randn(3, 64), None, 1e-6)
    assert driver.cuCtxSetCurrent.call_count == (current == 0)


@pytest.mark.gpu
def test_a_first_launch_inside_a_green_context(answers):
    x, expected = randn(3, 72), None
    green = torch.cuda.GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    green.set_context()
    try:
        context = int(driver.cuCtxGetCurrent()[1])
        expected = ops.rms_norm.impls["cuda"](x, None, 1e-6)
        assert int(driver.cuCtxGetCurrent()[1]) == context
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert int(driver.cuCtxGetCurrent()[1]) != context
    assert torch.equal(ops.rms_norm.impls["cuda"](x, None, 1e-6), expected)
    assert_agrees(ops.rms_norm, expected, ops.rms_norm.native(x, None, 1e-6))
