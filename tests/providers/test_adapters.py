"""The adapters, against stand-ins with their libraries' signatures and arithmetic, which refuse what those misread."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import opir
from opir import ir
from opir.dispatch import plugins, table
from opir.ir import ops, registry
from opir.providers.adapters import _common, flashinfer, liger, vllm
from tests.helpers import DEVICE, assert_identical, randn

NORM_ALIGNMENT = flashinfer._NORM_ALIGNMENT


def usable(*tensors, alignment=16):
    assert all(t.numel() and t.is_contiguous() and t.data_ptr() % alignment == 0 for t in tensors)


def normed(x, eps):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def rotate(positions, query, key, head_size, table, is_neox):
    usable(positions, query, table, *([] if key is None else [key]))
    assert positions.dtype == torch.int64 and positions.dim() == 1 and query.dim() == 2
    if DEVICE == "cpu":
        assert positions.min() >= 0 and positions.max() < len(table)
    for x in (query, key) if key is not None else (query,):
        x.copy_(ops.rotary_embedding.native(positions, x, None, head_size, table, is_neox)[0])


class FlashInfer:
    """The signatures of flashinfer-python 0.7.6."""

    def rmsnorm(self, input, weight, eps=1e-6, out=None, enable_pdl=None):
        usable(weight)
        usable(input, alignment=math.gcd(flashinfer._NORM_ALIGNMENT, input.shape[-1] * input.itemsize))
        assert input.dim() in (2, 3) and input.dtype == weight.dtype != torch.float32
        return (normed(input, eps) * weight.float()).to(input.dtype)

    def gemma_rmsnorm(self, input, weight, eps=1e-6, out=None, enable_pdl=None):
        self.rmsnorm(input, weight)
        return (normed(input, eps) * (weight.float() + 1)).to(input.dtype)

    def apply_rope_with_cos_sin_cache_inplace(self, positions, query, key, head_size, cos_sin_cache, is_neox=True):
        assert cos_sin_cache.dtype == torch.float32 != query.dtype and key is not None
        assert is_neox or len(cos_sin_cache) > len(positions)  # it loads past the end of a row
        rotate(positions, query, key, head_size, cos_sin_cache, is_neox)


class Vllm:
    """The schemas of vLLM 0.35.0."""

    def rms_norm(self, result, input, weight, epsilon):
        usable(result, weight, input[0])
        assert input.dtype == weight.dtype and (input.is_contiguous() or input.stride(0) * input.itemsize % 16 == 0)
        result.copy_(normed(input, epsilon) * weight.float())

    def fused_add_rms_norm(self, input, residual, weight, epsilon):
        usable(input, residual)
        self.rms_norm(input, residual.add_(input), weight, epsilon)

    def silu_and_mul(self, result, input, activation=F.silu):
        usable(result, input)
        gate, up = input.chunk(2, -1)
        result.copy_(activation(gate) * up)

    def gelu_and_mul(self, out, input):
        self.silu_and_mul(out, input, F.gelu)

    def gelu_tanh_and_mul(self, out, input):
        self.silu_and_mul(out, input, lambda x: F.gelu(x, approximate="tanh"))

    def rotary_embedding(self, positions, query, key, head_size, cos_sin_cache, is_neox, offset=0, inverse=False):
        rotate(positions, query, key, head_size, cos_sin_cache, is_neox)


class Liger:
    """The signatures of liger-kernel 0.8.7."""

    def rms_norm_forward(self, X, W, eps, offset, casting_mode, row_mode):
        assert X.numel() and X.view(-1, X.shape[-1]).stride(1) == 1 and (W is None or W.is_contiguous())
        y = normed(X, eps).to({"llama": X.dtype, "gemma": torch.float32}[casting_mode])
        return (y if W is None else y * (offset + W.float())).to(X.dtype), X, None, 0, 0, 0

    def fused_add_rms_norm_forward(self, X, R, W, eps, offset, casting_mode):
        assert all(x.view(-1, len(W)).stride(1) == 1 for x in (X, R))
        return self.rms_norm_forward(X + R, W, eps, offset, casting_mode, None)[0], X + R, None, 0, 0, 0, 0

    def swiglu_forward(self, a, b, gate_multiplier=1.0):
        usable(a, b, alignment=1)
        return a, b, F.silu(a) * b

    def geglu_forward(self, a, b):
        usable(a, b, alignment=1)
        return a, b, F.gelu(a, approximate="tanh") * b


@pytest.fixture
def adapters(monkeypatch):
    """All three, on copies of the tables that they enter."""
    for op in registry.all_ops():
        # An earlier test may have loaded the real ones.
        monkeypatch.setattr(op, "impls", {name: op.impls[name] for name in op.impls if name not in plugins._ADAPTED})
    monkeypatch.setattr(plugins, "_ADAPTED", set())
    monkeypatch.setattr(
        plugins, "_ADAPTERS", {m.__name__.split(".")[-1]: m.register for m in (liger, flashinfer, vllm)}
    )
    monkeypatch.setattr(_common, "has_gpu", lambda: True)
    monkeypatch.setattr(_common, "DEVICE_TYPE", DEVICE)
    if DEVICE == "cpu":  # where a new tensor is aligned to 64 bytes, and to 128 by chance
        monkeypatch.setattr(flashinfer, "_NORM_ALIGNMENT", 64)
    monkeypatch.setattr(vllm, "_C", Vllm())
    monkeypatch.setitem(sys.modules, "flashinfer", FlashInfer())
    for name in liger._MODULES:
        monkeypatch.setitem(sys.modules, f"liger_kernel.ops.{name}", Liger())
    table.forget_orders()
    yield
    liger._forward.cache_clear()
    flashinfer._library.cache_clear()
    table.forget_orders()


@pytest.mark.parametrize(("provider", "count"), [("liger", 4), ("flashinfer", 2), ("vllm", 5)])
def test_each_passes_the_check(adapters, provider, count):
    result = opir.check(provider=provider)
    assert result and len(result.cells) == count, str(result)


@pytest.mark.parametrize("provider", ["liger", "flashinfer", "vllm"])
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("once", [False, True])
def test_a_norm_is_served_only_in_the_order_that_the_library_rounds(adapters, provider, offset, once):
    args, options = (randn(8, 64), randn(64), 1e-6), {"weight_offset": offset, "multiply_in_fp32": once}
    serves = {"liger": once or not offset, "flashinfer": once, "vllm": once and not offset}[provider]
    with ir.set_priority([provider]):
        assert ops.rms_norm.dispatch(*args, **options).provider == (provider if serves else "native")
        assert_identical(ops.rms_norm(*args, **options), ops.rms_norm.native(*args, **options))


@pytest.mark.parametrize("provider", ["flashinfer", "vllm"])
@pytest.mark.parametrize("width", [8, 48, 64, 4096])
@pytest.mark.parametrize("start", [0, 1, 8, 16, 32, 64])
def test_a_slice_of_one_token_is_served_only_at_the_librarys_alignment(adapters, monkeypatch, provider, width, start):
    monkeypatch.setattr(flashinfer, "_NORM_ALIGNMENT", NORM_ALIGNMENT)
    y = randn(1, width + 128)
    y = y[:, -y.data_ptr() % 128 // 2 :]
    args, options = (y[:, start : start + width], randn(width), 1e-6), {"multiply_in_fp32": True}
    alignment = {8: 16, 48: 32, 64: 128, 4096: 128}[width] if provider == "flashinfer" else 16
    with ir.set_priority([provider]):
        assert ops.rms_norm.dispatch(*args, **options).provider == ("native" if 2 * start % alignment else provider)
        assert_identical(ops.rms_norm(*args, **options), ops.rms_norm.native(*args, **options))


@pytest.mark.parametrize("provider", ["flashinfer", "vllm"])
@pytest.mark.parametrize("neox", [True, False])
def test_a_rotary_kernel_gets_aligned_copies_of_slices_of_one_token(adapters, provider, neox):
    y, positions = randn(1, 200), torch.ones(1, dtype=torch.int64, device=DEVICE)
    args = positions, y[:, 1:129], y[:, 129:193], 64, randn(5, 65)[:, 1:], neox
    with ir.set_priority([provider], strict=True):
        assert_identical(ops.rotary_embedding(*args), ops.rotary_embedding.native(*args))


@pytest.mark.parametrize("provider", ["flashinfer", "vllm"])
def test_a_position_outside_the_table_gives_nan(adapters, provider):
    positions = torch.tensor([[15, 16], [-1, 0]], dtype=torch.int32, device=DEVICE)
    with ir.set_priority([provider], strict=True):
        query, _ = ops.rotary_embedding(positions, randn(2, 2, 2, 64), randn(2, 2, 64), 64, randn(16, 64), True)
    assert query.flatten(2).isnan().all(-1).tolist() == [[False, True], [True, False]]


def test_one_serves_a_compiled_call(adapters):
    x = randn(4, 128)
    compiled = opir.compile(lambda x: ops.silu_and_mul(x), opir.CompilationConfig(priority=["vllm"]))
    assert_identical(compiled(x), ops.silu_and_mul.native(x))
    assert "vllm" in str(opir.reports(compiled)[0])


def test_vllm_is_imported_only_if_its_kernels_are_not_there(adapters, monkeypatch):
    imported = []

    def imports(module, package):
        imported.append(module)
        vars(vllm._C).update(dict.fromkeys(vllm._KERNELS))
        return True

    monkeypatch.setattr(_common, "imports", imports)
    assert vllm._available() and not imported
    monkeypatch.setattr(vllm, "_C", SimpleNamespace())
    assert vllm._available() and imported == ["vllm._C_stable_libtorch"]


def test_a_missing_library_is_a_reason(adapters, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with ir.set_priority(["flashinfer"]):
        assert ops.rms_norm.dispatch(randn(2, 64), randn(64), 1e-6, multiply_in_fp32=True).provider == "native"
    assert "install flashinfer-python" in str(opir.check(provider="flashinfer"))


@pytest.mark.parametrize("loaded_first", [False, True])
def test_a_users_provider_takes_the_name(adapters, loaded_first):
    if loaded_first:
        registry.load_plugins()
        assert "liger" in ops.rms_norm.impls and "liger" not in ops.rms_norm.get_priority()
    mine = ops.silu_and_mul.register_impl("liger")(lambda gate, up=None: gate)
    registry.load_plugins()
    assert ops.silu_and_mul.impls["liger"] is mine
    assert "liger" not in ops.rms_norm.impls and "vllm" in ops.rms_norm.impls
