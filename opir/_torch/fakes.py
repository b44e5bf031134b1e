"""Fake tensors and symbolic sizes."""

import contextlib
import functools
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opir._torch.distributed import local_part
from opir._torch.eager import dynamo_tracing, tree_leaves, unobserved


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses import fake_tensor

    return fake_tensor.is_fake(tensor)


def is_plain_fake(tensor: Tensor) -> bool:
    """Is this the fake of an ordinary strided tensor?"""
    return type(tensor) is torch._subclasses.FakeTensor and tensor.layout == torch.strided


def hint(size: Any) -> int:
    """The value that a size has in this trace. Adds no guard; a size that depends on data counts as large."""
    if not isinstance(size, torch.SymInt):
        return size
    node = size.node
    return node.hint if node.hint is not None else int(node.expr.subs(dict.fromkeys(node.expr.free_symbols, 8191)))


def grown(size: Any, factor: int) -> Any:
    """A size's value if each symbol above 2 in this trace were `factor` times larger. Adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    term, traced = size.node.expr, size.node.shape_env.backed_var_to_val
    values = {symbol: traced.get(symbol, 1) for symbol in term.free_symbols}
    return int(term.subs({symbol: n * factor if n > 2 else n for symbol, n in values.items()}))


def float_hint(number: torch.SymFloat) -> float:
    """The value that a symbolic float has in this trace. It must be one that `has_value`."""
    return float(number.node.hint)


def values_of(constant: Tensor) -> Any:
    """The numbers in a traced graph's constant, even while a fake mode is active."""
    with unobserved():
        return getattr(constant, "constant", constant).tolist()


def known_values(fake: Tensor) -> Any:
    """The numbers in a fake that was made from a small constant, which code can read while tracing; else None."""
    return None if getattr(fake, "constant", None) is None else values_of(fake)


def expression(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """What a symbolic number stands for, as a value that can be hashed and compared without a guard."""
    return number.node.expr


def fake_mode_of(values: Any) -> Any:
    """The mode of the fake tensors among `values`. A backend's own mode is not that of its graph's values."""
    from torch._subclasses.fake_tensor import FakeTensorMode, maybe_get_fake_mode

    modes = (maybe_get_fake_mode(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return next(filter(None, modes), None) or FakeTensorMode()


@contextlib.contextmanager
def faking(values: Any) -> Iterator[None]:
    """Compute on the fake `values` as Dynamo does, symbolic sizes included."""
    from torch._dispatch.python import enable_python_dispatcher

    with fake_mode_of(values), enable_python_dispatcher():
        yield


@contextlib.contextmanager
def separate_fake_mode() -> Iterator[None]:
    """Within the block, new tensors are fakes of fixed sizes that have nothing to do with the compile in progress."""
    from torch._guards import tracing
    from torch._subclasses.fake_tensor import FakeTensorMode

    with tracing(None), FakeTensorMode(), torch.no_grad():
        yield


@contextlib.contextmanager
def quiet_fakes() -> Iterator[None]:
    """Keep the fake mode from logging the failures of this thread's calls, each with its traceback."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


def certainly(condition: Any) -> bool:
    """Does `condition` hold for every value of the symbolic sizes in it? Adds no guard."""
    # An eager call is spared the import of SymPy. Dynamo gives a symbolic condition the type `bool` too.
    if not dynamo_tracing() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_contiguous(fake: Tensor) -> bool:
    """Is the fake contiguous for every value of its symbolic sizes? Adds no guard."""
    from torch._prims_common import is_contiguous_or_false

    return is_contiguous_or_false(fake)


def specialise(value: Any) -> Any:
    """The current value of a symbolic number, guarded so that another value recompiles."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def specialise_symbols(size: Any) -> None:
    """Guard on the current value of each symbol in `size`, which makes it a constant."""
    for symbol in symbols(size):
        size.node.shape_env.evaluate_expr(symbol)


def has_value(number: Any) -> bool:
    """Is this a plain number, or a symbolic one that does not depend on a tensor's data?"""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return not free_unbacked_symbols(number)


def symbols(size: Any) -> set[Any]:
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def guards_allow(size: Any, number: int) -> bool:
    """Would what has been compiled so far be right with `number` for this symbol, whatever the others are?"""
    symbol, shape_env = size.node.expr, size.node.shape_env
    if not symbol.is_Symbol or number not in shape_env.var_to_range[symbol]:
        return False
    guards = (shape_env.replace(guard.expr) for guard in shape_env.guards)
    return all(guard.subs(symbol, number) == True for guard in guards if symbol in guard.free_symbols)  # noqa: E712


def sizes_are_oblivious() -> bool:
    """Is the compile in progress taking its dynamic sizes not to be 0 or 1, without a guard?"""
    from torch.fx.experimental import _config

    return _config.backed_size_oblivious


def backend_inputs(values: Sequence[Any]) -> list[Any]:
    """Stand-ins for a Dynamo graph's example values, in the fake mode that Inductor compiles under."""
    from torch._guards import TracingContext

    def stand_in(tensor: Tensor) -> Tensor:
        with TracingContext.get().fake_mode, torch.inference_mode(False), torch.enable_grad():  # type: ignore[union-attr]
            new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            if tensor.requires_grad and not tensor.is_leaf:
                return new.copy_(torch.empty_like(new, requires_grad=True))
            return new.requires_grad_(tensor.requires_grad)

    def current(size: Any) -> Any:
        """Inductor binds an input to the symbol that it first had, even if a guard has since replaced that symbol."""
        node = size.node if isinstance(size, torch.SymInt) else None
        if node is None or not node.expr.is_Symbol or node.expr == node._expr:
            return size
        return node.shape_env.create_symintnode(node.expr, hint=node.hint)

    return [stand_in(value) if isinstance(value, Tensor) else current(value) for value in values]


def rebuild_size(size: torch.SymInt, known: Sequence[tuple[torch.SymInt, Any]], call: Callable[..., Any]) -> Any:
    """`size` as sums and products of what stands for the `known` sizes, made by `call(function, a, b)`; or None."""
    table = {symbol.node.expr: stand_in for symbol, stand_in in known}

    def build(term: Any) -> Any:
        if term.is_Integer or term in table:
            return table.get(term) or int(term)
        parts = [build(part) for part in term.args] if term.is_Mul or term.is_Add else [None]
        function = operator.mul if term.is_Mul else operator.add
        return None if None in parts else functools.reduce(functools.partial(call, function), parts)

    return build(size.node.expr)


def storage_id(tensor: Tensor) -> int:
    """A number that is equal for tensors that are views of one another. It works on fake tensors too."""
    if type(tensor) is not torch._subclasses.FakeTensor:
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        tensor = local_part(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def trace(function: Callable[..., Any], tensors: Sequence[Tensor]) -> fx.GraphModule:
    """The ATen graph of `function` on fake `tensors`."""
    from torch._guards import tracing
    from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
    from torch.fx.experimental.proxy_tensor import make_fx

    # AOTAutograd may be tracing the caller.
    tensors = [mb_unwrap_functional_tensor(tensor) for tensor in tensors]
    with tracing(None), unobserved(), faking(tensors):
        return make_fx(function)(*tensors)


def empty_beside(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`. For a fake of fixed shape that no tracer is watching, it skips the fake mode, which is slow."""
    if not _is_lone_fake(like) or any(type(size) is not int for size in shape):
        return like.new_empty(shape, dtype=dtype)
    with unobserved():
        memory = torch.empty(shape, dtype=dtype or like.dtype, device="meta")
    return type(like)(like.fake_mode, memory, like.device)  # type: ignore[attr-defined]


def _is_lone_fake(tensor: Tensor) -> bool:
    modes = torch._C._TorchDispatchModeKey
    traced = any(torch._C._get_dispatch_mode(key) for key in (modes.PROXY, modes.FUNCTIONAL))
    return is_plain_fake(tensor) and not traced


def fake_like(fake: Any) -> Tensor:
    """A new fake with this one's shape, strides and dtype. It is many times faster than asking the fake mode."""
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

    mode = fake.fake_mode
    is_symbolic = any(type(size) is not int for size in (*fake.shape, *fake.stride()))
    unguarded = mode.shape_env.suppress_guards() if is_symbolic else contextlib.nullcontext()
    with in_kernel_invocation_manager(mode), unguarded:
        memory = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
    return FakeTensor(mode, memory, fake.device)
