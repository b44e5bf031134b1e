"""The kernels of vLLM, FlashInfer and Liger, without installing any of them.

`python benchmarks/peers.py FOLDER` fetches them into FOLDER. It needs pip, nvcc and a CUDA build of torch.
"""

import ast
import ctypes
import importlib
import json
import lzma
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

RELEASES = ("vllm==0.35.0", "flashinfer-python==0.7.6.post1", "liger-kernel==0.8.7")
_FLASHINFER_FLAGS = (
    "FLASHINFER_ENABLE_BF16",
    "FLASHINFER_ENABLE_F16",
    "FLASHINFER_ENABLE_FP8_E4M3",
    "ENABLE_BF16",
    "ENABLE_FP8",
)
_VLLM_EXPERTS = "vllm/model_executor/layers/fused_moe"
_VLLM_TILES = "E=128,N=768,device_name=NVIDIA_H200.json"  # it has no table for the H100
_VLLM_PREAMBLE = """from typing import Any
import torch, triton, triton.language as tl
def resolve_moe_use_td(): return False
def warn_if_moe_use_td_ineffective(*args, **kwargs): pass
"""
_FLASH_ATTENTION = "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"
_VLLM_ATTENTION = ("triton_attention_helpers", "triton_unified_attention")
_ATTENTION_PREAMBLE = """import enum, logging, math, types
from typing import Any
import torch, triton, triton.language as tl
init_logger, envs = logging.getLogger, types.SimpleNamespace(VLLM_BATCH_INVARIANT=False)
KVQuantMode = enum.IntEnum(
    "KVQuantMode", "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD", start=0
)
current_platform = types.SimpleNamespace(
    fp8_dtype=lambda: torch.float8_e4m3fn, is_rocm=bool, is_xpu=bool, is_device_capability_family=lambda _: False
)
"""


def _fetch_vllm(wheel: zipfile.ZipFile, folder: Path) -> None:
    # They are built on PyTorch's stable ABI, so they load without the rest of vLLM.
    for name in ("C", "moe_C"):
        library = wheel.read(f"vllm/_{name}_stable_libtorch.abi3.so")
        (folder / f"vllm_{name}.so.xz").write_bytes(lzma.compress(library, preset=0))
    # The file imports much of vLLM, and these three functions need none of it.
    wanted = ("write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel")
    module = ast.parse(wheel.read(f"{_VLLM_EXPERTS}/fused_moe.py"))
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in wanted]
    (folder / "vllm_experts.py").write_text(_VLLM_PREAMBLE + ast.unparse(module) + "\n")
    (folder / "vllm_experts.json").write_bytes(wheel.read(f"{_VLLM_EXPERTS}/configs/{_VLLM_TILES}"))
    (folder / "vllm_fa3.so.xz").write_bytes(lzma.compress(wheel.read(_FLASH_ATTENTION), preset=2))
    bodies = (ast.parse(wheel.read(f"vllm/v1/attention/ops/{name}.py")).body for name in _VLLM_ATTENTION)
    kept = [node for body in bodies for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
    (folder / "vllm_attention.py").write_text(_ATTENTION_PREAMBLE + ast.unparse(ast.Module(kept, [])) + "\n")


def fetch(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run([sys.executable, "-m", "pip", "download", "--no-deps", "-d", name, *RELEASES], check=True)
        zipfile.ZipFile(next(scratch.glob("liger*.whl"))).extractall(folder)
        _fetch_vllm(zipfile.ZipFile(next(scratch.glob("vllm*.whl"))), folder)
        zipfile.ZipFile(next(scratch.glob("flashinfer*.whl"))).extractall(scratch)
        for pattern in ("cublas*.h", "curand*.h"):
            for header in Path(torch.__file__).parents[1].glob(f"nvidia/*/include/{pattern}"):
                (scratch / header.name).symlink_to(header)
        includes = [scratch, *(scratch / "flashinfer/data" / part / "include" for part in (".", "cutlass", "spdlog"))]
        command = ["nvcc", "-O3", "-std=c++17", "--use_fast_math", "--expt-relaxed-constexpr", "-arch=sm_90"]
        command += ["-shared", "-Xcompiler", "-fPIC", *(f"-D{flag}" for flag in _FLASHINFER_FLAGS)]
        command += [*(f"-I{path}" for path in includes), str(Path(__file__).with_name("flashinfer_norms.cu"))]
        subprocess.run([*command, "-o", str(folder / "flashinfer_norms.so")], check=True)


def _load_library(folder: Path, name: str) -> None:
    if not (folder / name).exists():
        raise SystemExit(f"{folder} does not hold the peers. Run: python benchmarks/peers.py {folder}")
    with tempfile.NamedTemporaryFile(suffix=".so") as unpacked:
        unpacked.write(lzma.decompress((folder / name).read_bytes()))
        unpacked.flush()
        torch.ops.load_library(unpacked.name)


def load_products(folder: Path) -> Any:
    """vLLM's kernels, among which are Marlin and Machete."""
    _load_library(folder, "vllm_C.so.xz")
    return torch.ops._C


def load_experts(folder: Path) -> SimpleNamespace:
    """vLLM's kernels for a mixture, and its tiles for 128 experts of width 768, by token count."""
    for name in ("vllm_C.so.xz", "vllm_moe_C.so.xz"):
        _load_library(folder, name)
    sys.path.insert(0, str(folder))
    multiply = importlib.import_module("vllm_experts").invoke_fused_moe_triton_kernel
    table = json.loads((folder / "vllm_experts.json").read_text())
    tiles = {int(tokens): tile for tokens, tile in table.items() if tokens.isdigit()}
    return SimpleNamespace(rows=torch.ops._C, routing=torch.ops._moe_C, multiply=multiply, tiles=tiles)


def load_attention(folder: Path) -> SimpleNamespace:
    """FlashAttention 3 as vLLM builds it, and vLLM's Triton kernel."""
    _load_library(folder, "vllm_fa3.so.xz")
    sys.path.insert(0, str(folder))
    unified = importlib.import_module("vllm_attention").unified_attention
    return SimpleNamespace(flash=torch.ops._vllm_fa3_C, unified=unified)


def load(folder: Path) -> SimpleNamespace:
    _load_library(folder, "vllm_C.so.xz")
    norms = ctypes.CDLL(str(folder.resolve() / "flashinfer_norms.so"))

    def flashinfer(name: str, *tensors: torch.Tensor, eps: float) -> None:
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if status := getattr(norms, f"peer_{name}")(*pointers, *tensors[0].shape, ctypes.c_float(eps), stream):
            raise RuntimeError(f"FlashInfer's {name} failed with CUDA error {status}")

    sys.path.insert(0, str(folder))
    liger: Any = __import__("liger_kernel.ops", fromlist=["rms_norm", "fused_add_rms_norm", "swiglu", "geglu"])
    return SimpleNamespace(vllm=torch.ops._C, flashinfer=flashinfer, liger=liger)


if __name__ == "__main__":
    fetch(Path(sys.argv[1]))
