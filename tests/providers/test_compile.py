"""Every kernel builds for sm_80 and sm_90, with or without a GPU."""

import pytest
import torch

from opir import OpirError, ir
from opir.ir import ops
from opir.providers.cuda import attention, compiler, launch, matvec, rows
from tests.helpers import assert_identical, run_python
from tests.mixtures import experts_call
from tests.providers.build_kernels import cuda_source, plans, skeleton_source
from tests.providers.cases import CASES, MORE_CASES, build
from tests.providers.launches import (
    ATTENTIONS,
    DIRECT,
    FP8_DIRECT,
    FP8_STAGED,
    K_OUTER,
    STAGED,
    assert_as_exact_as_native,
    attention_call,
    fp8_call,
    joined,
    linear_call,
)

TINY = 'extern "C" __global__ void tiny() {}'


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_cuda_kernels_build_and_wait_before_they_touch_memory(arch):
    for number, plan in enumerate(plans("cuda")):
        ptx = compiler.compile_source(cuda_source(plan, aligned=number % 4 > 0), arch, ptx=True).decode()
        assert "ld.global.nc" not in ptx
        if arch == 90:
            assert 0 < ptx.index("griddepcontrol.wait") < min(ptx.index("ld.global"), ptx.index("st.global"))
        else:
            assert "griddepcontrol" not in ptx


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.slow
def test_triton_kernels_build_and_wait_before_they_touch_memory(arch):
    code = f"""
        from tests.providers.build_kernels import plans, triton_ptx
        for plan in plans("triton"):
            ptx = triton_ptx(plan, {arch})
            print(0 < ptx.find("griddepcontrol.wait") < ptx.index("ld.global"))
    """
    assert run_python(code, TRITON_INTERPRET=None).split() == [str(arch == 90)] * 3 * len(CASES | MORE_CASES)


def decode_step_calls(device):
    shapes = [((1, 1), 2048, 512, torch.bfloat16), ((3,), 576, 46, torch.float16)]
    yield from (linear_call(name, *shapes[number % 2], device) for number, name in enumerate(DIRECT + STAGED))
    shapes = [(1, 8, 2, 64, 1024, torch.bfloat16), (2, 3, 1, 96, 5000, torch.float16)]
    yield from (attention_call(name, *shapes[number % 2], device) for number, name in enumerate(ATTENTIONS))
    yield attention_call("cached", 1, 4, 1, 576, 300, torch.bfloat16, device)


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_the_kernels_of_a_decode_step_build_and_wait_before_they_write(arch):
    fp8 = [fp8_call(name, (2,), 592, 46, "cpu") for name in FP8_DIRECT + FP8_STAGED if arch == 90]
    k_outer = [linear_call(name, (2,), 1600, 200, torch.bfloat16, "cpu") for name in K_OUTER if arch == 90]
    for number, (op, args, options) in enumerate([*decode_step_calls("cpu"), *fp8, *k_outer]):
        plan = op.impls["cuda"].kernels.plan(op.signature.bind(*args, **options))
        ptx = compiler.compile_source(skeleton_source(plan, arch, aligned=number % 3 > 0), arch, ptx=True).decode()
        assert "ld.global.nc" not in ptx
        assert (0 < ptx.find("griddepcontrol.wait") < ptx.index("st.global")) == (arch == 90)


def mixture_calls():
    routed = joined([ops.route, ops.experts_up, ops.silu_and_mul], [((1, "indices"), (0, 1)), ((2, "gate"), (1, 0))])
    for transposed in (False, True):
        (x, indices, shares, gate_up, down, *biases), _ = experts_call(
            2, torch.bfloat16, "cpu", biased=True, transposed=transposed
        )
        layout = {"transposed": transposed, "interleaved": True, "experts_up_bias": biases[0]}
        yield routed, (x[:, :6], 2, x, gate_up), layout | {"groups": 1 + transposed}
        yield ops.experts_down, (x.new_empty(2, 2, 24), indices, shares, down, biases[1], transposed), {}
    yield ops.head_linear, ops.head_linear.generate_inputs(2, 64, torch.float16), {}
    yield ops.route, (torch.empty(3, 300), 8, torch.empty(300)), {"dtype": torch.float16}


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_the_kernels_of_a_mixture_build_and_wait_before_they_write(arch):
    for number, (op, args, options) in enumerate(mixture_calls()):
        plan = op.impls["cuda"].kernels.plan(op.signature.bind(*args, **options))
        if arch == 90 or not getattr(plan.program, "k_outer", False):
            source = cuda_source(plan) if op is ops.route else skeleton_source(plan, arch, aligned=number != 1)
            ptx = compiler.compile_source(source, arch, ptx=True).decode()
            assert "ld.global.nc" not in ptx
            assert (0 < ptx.find("griddepcontrol.wait") < ptx.index("st.global")) == (arch == 90)


@pytest.mark.gpu
def test_the_sm_80_kernels_of_a_decode_step_are_right(monkeypatch):
    for skeleton in (matvec, attention):
        monkeypatch.setattr(skeleton, "architecture", lambda device: 80)
    monkeypatch.setattr(compiler, "build", lambda source, arch: compiler.compile_source(source, arch, ptx=True))
    for op, args, options in decode_step_calls("cuda"):
        loaded = launch.load.cache_info().misses
        assert_as_exact_as_native(op, op.impls["cuda"](*args, **options), args, options)
        assert launch.load.cache_info().misses > loaded


@pytest.mark.gpu
def test_the_sm_80_kernels_are_right(monkeypatch):
    """The driver translates their PTX for the GPU at hand."""
    calls = [build(name, (11, 1152), torch.bfloat16, "cuda") for name in CASES | MORE_CASES]
    with ir.set_priority(["cuda"], strict=True):
        expected = [op(*args, **options) for op, args, options in calls]
    monkeypatch.setattr(rows, "architecture", lambda device: 80)
    monkeypatch.setattr(compiler, "build", lambda source, arch: compiler.compile_source(source, arch, ptx=True))
    loaded = launch.load.cache_info().misses
    assert_identical([op.impls["cuda"](*args, **options) for op, args, options in calls], expected)
    assert launch.load.cache_info().misses > loaded


def test_a_kernel_is_compiled_once_and_a_damaged_one_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPIR_CACHE_DIR", str(tmp_path))
    image = compiler.build(TINY, 90)
    (stored,) = (tmp_path / "cuda").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_source", lambda *_: pytest.fail("compiled again"))
        assert compiler.build(TINY, 90) == image
    stored.write_bytes(stored.read_bytes()[: len(image) // 2])
    assert compiler.build(TINY, 90) == image
    assert "damaged" in caplog.text
    assert compiler.build(TINY, 80) != image != compiler.build(TINY.replace("tiny", "other"), 90)


def test_an_unwritable_cache_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPIR_CACHE_DIR", str(tmp_path / "file"))
    assert compiler.build(TINY, 90).startswith(b"\x7fELF")
    assert "OPIR_CACHE_DIR" in caplog.text


def test_a_compile_error_shows_the_compilers_message():
    with pytest.raises(OpirError, match='"nonsense" is undefined'):
        compiler.compile_source("__global__ void broken() { nonsense(); }", 90)


@pytest.mark.slow
def test_without_a_gpu_each_provider_says_why_and_native_serves():
    code = """
        import torch, opir
        print(opir.explain(opir.ir.ops.silu_and_mul, torch.ones(2, 8)).selections[0])
    """
    printed = run_python(code, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert "provider='native'" in printed
    assert "'cuda': 'PyTorch sees no NVIDIA GPU'" in printed
    assert "TRITON_INTERPRET is not 1" in printed
