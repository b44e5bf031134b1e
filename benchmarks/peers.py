"""The kernels of vLLM, FlashInfer and Liger, without installing any of them.

`python benchmarks/peers.py FOLDER` fetches them into FOLDER. It needs pip, nvcc and a CUDA build of torch.
"""

import ctypes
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


def fetch(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run([sys.executable, "-m", "pip", "download", "--no-deps", "-d", name, *RELEASES], check=True)
        zipfile.ZipFile(next(scratch.glob("liger*.whl"))).extractall(folder)
        # It is built on PyTorch's stable ABI, so it loads without the rest of vLLM.
        library = zipfile.ZipFile(next(scratch.glob("vllm*.whl"))).read("vllm/_C_stable_libtorch.abi3.so")
        (folder / "vllm_C.so.xz").write_bytes(lzma.compress(library, preset=0))
        zipfile.ZipFile(next(scratch.glob("flashinfer*.whl"))).extractall(scratch)
        for pattern in ("cublas*.h", "curand*.h"):
            for header in Path(torch.__file__).parents[1].glob(f"nvidia/*/include/{pattern}"):
                (scratch / header.name).symlink_to(header)
        includes = [scratch, *(scratch / "flashinfer/data" / part / "include" for part in (".", "cutlass", "spdlog"))]
        command = ["nvcc", "-O3", "-std=c++17", "--use_fast_math", "--expt-relaxed-constexpr", "-arch=sm_90"]
        command += ["-shared", "-Xcompiler", "-fPIC", *(f"-D{flag}" for flag in _FLASHINFER_FLAGS)]
        command += [*(f"-I{path}" for path in includes), str(Path(__file__).with_name("flashinfer_norms.cu"))]
        subprocess.run([*command, "-o", str(folder / "flashinfer_norms.so")], check=True)


def load(folder: Path) -> SimpleNamespace:
    if not (folder / "flashinfer_norms.so").exists():
        raise SystemExit(f"{folder} does not hold the peers. Run: python benchmarks/peers.py {folder}")
    with tempfile.NamedTemporaryFile(suffix=".so") as unpacked:
        unpacked.write(lzma.decompress((folder / "vllm_C.so.xz").read_bytes()))
        unpacked.flush()
        torch.ops.load_library(unpacked.name)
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
