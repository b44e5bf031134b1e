"""Compiling a graph outside Dynamo, for sizes that Dynamo had left open."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opir._torch.inductor import _STATIC


def size_code(size: Any) -> Any:
    """A symbolic size as Python code over its symbols' names. A plain number stays one."""
    from torch.utils._sympy.printers import PythonPrinter

    if not isinstance(size, torch.SymInt):
        return size
    return int(term) if (term := size.node.expr).is_Integer else str(PythonPrinter().doprint(term))


def size_helpers() -> dict[str, Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return dict(SYMPY_INTERP)


def module_paths(node: fx.Node) -> list[str]:
    """The paths of the modules that were running when the node was traced, outermost first."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def plain_meta(node: fx.Node) -> dict[str, Any]:
    """What passes and Inductor read of a node's `meta` beside its value, as plain data."""
    meta: dict[str, Any] = {key: node.meta[key] for key in ("stack_trace", "custom") if key in node.meta}
    if paths := module_paths(node):
        meta["nn_module_stack"] = {path: (path, "") for path in paths}
    if mark := node.meta.get("tensor_dict", {}).get(_STATIC):
        meta["tensor_dict"] = {_STATIC: mark}
    return meta


def lazy_module(graph: fx.Graph) -> fx.GraphModule:
    """Like Dynamo's, it writes its code only when that is asked for, and not after each pass."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(torch.nn.Module(), graph)


class Sizing:
    """Makes the fake inputs of one compile. All sizes that it is told to leave open are one symbol."""

    def __init__(self) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=False)
        self._sources = map(torch._dynamo.source.ConstantSource, map("input{}".format, range(1 << 30)))

    def size(self, now: int) -> torch.SymInt:
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        shape_env, source = self._mode.shape_env, next(self._sources)
        symbol = shape_env.create_symbol(now, source, DimDynamic.DUCK)  # type: ignore[union-attr]
        return shape_env.create_symintnode(symbol, hint=now, source=source)  # type: ignore[union-attr,return-value]

    def tensor(self, real: Tensor, open_dims: Sequence[int]) -> Tensor:
        from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

        if not open_dims:
            return self._mode.from_tensor(real, static_shapes=True)
        dims = [DimDynamic.DUCK if dim in open_dims else DimDynamic.STATIC for dim in range(real.dim())]
        context: Any = StatelessSymbolicContext(dynamic_sizes=dims)
        return self._mode.from_tensor(real, source=next(self._sources), symbolic_context=context)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """The state in which Dynamo calls a backend."""
        from torch._dynamo import convert_frame, utils
        from torch._guards import TracingContext, tracing

        modes = utils.get_torch_function_mode_stack()
        with convert_frame.compile_lock, utils.preserve_rng_state(), tracing(TracingContext(self._mode)):
            try:
                utils.clear_torch_function_mode_stack()
                yield
            finally:
                utils.set_torch_function_mode_stack(modes)

    def guard_on(self, size: torch.SymInt) -> str:
        """What the compile has assumed of the open size, for `size_allows`."""
        return self._mode.shape_env.produce_guards_expression([size]) or "True"  # type: ignore[union-attr]


def size_allows(guard: str, size: int) -> bool:
    return bool(eval(guard, size_helpers() | {"L": {"t0": size}}))


def is_size_check(target: Any) -> bool:
    """Does the function only raise if its first argument is false?"""
    return target in (torch._check, torch.ops.aten._assert_scalar.default)
