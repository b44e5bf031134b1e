"""Whatever changes how PyTorch itself behaves."""

import functools
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir._torch.fakes import certainly, has_value, hint, symbols


def let_backend_register_again(name: str) -> None:
    """Each thread that finds an entry point's backend missing loads and registers it, and a second one would raise."""
    from torch._dynamo.backends import registry

    class Backends(dict[str, Any]):
        def __contains__(self, key: object) -> bool:
            return key != name and super().__contains__(key)

    registry._COMPILER_FNS = Backends(registry._COMPILER_FNS)


@functools.cache
def _size_oblivious_helpers() -> list[tuple[Any, str, Any]]:
    """Stand-ins for helpers that go wrong under `backed_size_oblivious`.

    Two guard on size 1 for any slice of columns. The third gives up on a slice that needs a guard, such as `x[:2]`.
    """
    from torch._subclasses import fake_impls

    has_overlap, compute_stride = torch._debug_has_internal_overlap, fake_impls._compute_stride

    slice_index = fake_impls._compute_slice_index

    def guarded_index(size: Any, index: Any) -> Any:
        if not has_value((size, index)):
            return slice_index(size, index)
        return (index + size if -index <= size else 0) if index < 0 else index if index <= size else size

    def overlap(tensor: Tensor) -> int:
        # `copy_` asks only to raise on an expanded target.
        if not any(map(symbols, tensor.shape)):
            return has_overlap(tensor)
        return int(
            any(
                certainly(step == 0) and hint(size) > 1
                for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
        )

    def view_strides(shape: Any, strides: Any, new_shape: Any, size_oblivious: bool = False) -> Any:
        for_all_sizes = compute_stride(shape, strides, new_shape, size_oblivious=True)
        return compute_stride(shape, strides, new_shape, size_oblivious) if for_all_sizes is None else for_all_sizes

    return [
        (torch, "_debug_has_internal_overlap", overlap),
        (fake_impls, "_compute_stride", view_strides),
        (fake_impls, "_compute_slice_index", guarded_index),
    ]


@functools.cache
def shorten_inductor_log() -> None:
    """For a log line, torch 2.11 prints all that an opaque op's arguments came from, in time exponential in the depth.

    The change stays, since a backward is compiled later, and by any backend.
    """
    if torch.__version__ < "2.13":
        from torch._inductor.exc import OperatorIssue

        OperatorIssue.operator_str = staticmethod(lambda target, *_: f"  target: {target}")  # type: ignore[method-assign, assignment]


@functools.cache
def protect_cpp_builds(drop_if_damaged: Callable[[str], None]) -> None:
    """Inductor has the linker write a library in place, and later takes any file of that name for a finished one.

    So build under another name, and show each file to `drop_if_damaged` before Inductor looks for it: a kernel, or
    a probe that must load for the CPU's vector instructions to be used. The change stays, since a backward is
    compiled later.
    """
    from torch._inductor import codecache, cpp_builder, cpu_vec_isa
    from torch.utils._filelock import FileLock

    run, build_missing = cpp_builder.run_compile_cmd, codecache._worker_compile_cpp
    probe = cpu_vec_isa.VecISA.check_build

    def run_then_rename(cmd_line: str, cwd: str) -> None:
        words = shlex.split(cmd_line)
        place = words.index("-o") + 1 if "-o" in words else 0
        if not words[place].endswith((".so", ".o", ".gch")):
            return run(cmd_line, cwd)
        target = os.path.join(cwd, words[place])
        words[place] = f"{target}.{os.urandom(8).hex()}.tmp"
        run(shlex.join(words), cwd)
        return os.replace(words[place], target)

    def check(lock_path: str, names: Sequence[str]) -> None:
        with FileLock(lock_path, timeout=codecache.LOCK_TIMEOUT):  # whoever is still writing one holds this
            for name in names:
                drop_if_damaged(name)

    def check_then_build(lock_path: str, cpp_builders: Sequence[Any]) -> None:
        check(lock_path, [builder.get_target_file_path() for builder in cpp_builders])
        build_missing(lock_path, cpp_builders)

    def check_then_probe(self: Any, code: str) -> bool:
        for flags in {self._arch_flags, self.build_arch_flags()}:  # torch 2.11 names it by the first
            key, source = codecache.write(code, "cpp", cpu_vec_isa._get_isa_dry_compile_fingerprint(flags))
            check(os.path.join(codecache.get_lock_dir(), f"{key}.lock"), [source.removesuffix("cpp") + "so"])
        return probe(self, code)

    if os.name == "posix":
        cpp_builder.run_compile_cmd, codecache._worker_compile_cpp = run_then_rename, check_then_build
        cpu_vec_isa.VecISA.check_build = check_then_probe  # type: ignore[method-assign]
