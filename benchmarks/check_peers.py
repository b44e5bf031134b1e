"""`opir check` on the real kernels of Liger and vLLM.

`python benchmarks/check_peers.py FOLDER`, where `peers.py` has filled FOLDER. Each op of each library gets a process,
since a kernel that faults spoils the GPU for the rest of its own.
"""

import argparse
import lzma
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import opir
from opir.dispatch.arguments import tensors_in
from opir.errors import ArgumentError
from opir.ir import Op, registry
from opir.tools.check.cases import Case, option_sets

PROVIDERS = ("liger", "vllm")


def print_rounding(op: Op, provider: str) -> None:
    """The tolerances allow another order of rounding. That would move a quarter of the values; the right one, few."""
    device, impl = torch.device("cuda"), op.impls[provider]
    for options in option_sets(op, Case(torch.bfloat16).build(op, device)):
        case = Case(torch.bfloat16, options, "dense", tokens=256, width=128)
        try:
            args = case.build(op, device)
        except ArgumentError:  # the op has no such call
            continue
        if impl.accepts(args):
            got, wanted = (next(tensors_in([op.signature.call(function, args)])) for function in (impl, op.native))
            print(f"  {case.name}: {(got != wanted).float().mean():.2%} of the values differ from native's")


def check_one(folder: Path, library: Path, provider: str, name: str) -> bool:
    if provider == "vllm":
        torch.ops.load_library(str(library))
    sys.path.insert(0, str(folder))
    result = opir.check(name, provider, device="cuda")
    print(result)
    for reason, case in {reason: case for case, reason in result.cells[0].skipped}.items():
        print(f"  skipped, as {case}: {reason}")
    if result.cells[0].passed:
        print_rounding(registry.find(name), provider)
    return result.ok


def check_all(folder: Path) -> bool:
    registry.load_plugins()
    pairs = [(provider, op.name) for provider in PROVIDERS for op in registry.all_ops() if provider in op.impls]
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "vllm_C.so")
        library.write_bytes(lzma.decompress((folder / "vllm_C.so.xz").read_bytes()))

        def run(pair: tuple[str, str]) -> bool:
            command = [sys.executable, "-u", "-X", "faulthandler", __file__, folder, "--one", library, *pair]
            try:
                done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=180)
                status, output = done.returncode, done.stdout
            except subprocess.TimeoutExpired as expired:
                status, output = "timeout", expired.stdout or b""
            print(f"=== {' '.join(pair)}: exit {status}\n{output.decode(errors='replace')}", flush=True)
            return status == 0

        with ThreadPoolExecutor(len(pairs)) as pool:
            verdicts = list(pool.map(run, pairs))
    for pair, ok in zip(pairs, verdicts, strict=True):
        print("ok    " if ok else "FAILED", *pair)
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        sys.exit(not check_one(options.folder.resolve(), *options.one))
    if not (options.folder / "vllm_C.so.xz").exists():
        sys.exit(f"{options.folder} does not hold the peers. Run: python benchmarks/peers.py {options.folder}")
    sys.exit(not check_all(options.folder.resolve()))
