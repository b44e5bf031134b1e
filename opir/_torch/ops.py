"""Torch ops: their schemas and names, and the graph nodes that call them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from opir._torch.dynamo import import_compiler
from opir._torch.eager import tree_leaves

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
below_autograd = torch._C._AutoDispatchBelowAutograd
_TORCHSCRIPT_NAMESPACES = ("prim", "cuda", "onnx", "profiler")


def redispatch(op: OpOverload, keys: Any, args: Sequence[Any]) -> Any:
    """From an autograd kernel, go on to the op's next one."""
    return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


class _Intercepting(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {}) if isinstance(func, OpOverload) else func(*args, **(kwargs or {}))


def intercepting(run: Callable[[OpOverload, Any, dict[str, Any]], Any]) -> contextlib.AbstractContextManager[Any]:
    """Within the block, `run(op, args, kwargs)` stands in for each torch op, below autograd."""
    import_compiler()  # a mode imports Dynamo, and another thread may be importing Inductor
    return _Intercepting(run)


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    formal = op._schema.arguments
    return {a.name: a.default_value for a in formal} | dict(zip((a.name for a in formal), args, strict=False)) | kwargs


@functools.lru_cache(1024)
def written_arguments(op: OpOverload | OpOverloadPacket) -> list[tuple[int, torch.Argument]]:
    """The arguments that the op's schema, or any of the packet's, declares as written, each with its position."""
    schemas = [op._schema] if isinstance(op, OpOverload) else op._schemas.values()
    return [
        (n, a) for schema in schemas for n, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write
    ]


def written_tensors(op: OpOverload, named: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that a call writes. The schemas of the batch norms do not declare their running statistics."""
    declared = [argument.name for _, argument in written_arguments(op)]
    names = [*declared, "running_mean", "running_var"] if named.get("training") else declared
    return [given for given in tree_leaves([named.get(name) for name in names]) if isinstance(given, torch.Tensor)]


def draws_random_numbers(op: OpOverload, named: dict[str, Any]) -> bool:
    """Attention and dropout have the tag even where their arguments turn the randomness off."""
    switches = (named.get(name, True) for name in ("dropout_p", "dropout", "train", "training"))
    return torch.Tag.nondeterministic_seeded in op.tags and all(switch is None or switch for switch in switches)


def aten_parameters(name: str, required: Any) -> dict[str, Any] | None:
    """The parameters after the first, with their defaults or `required`, of the ATen op's main overload."""
    schema = getattr(getattr(getattr(torch.ops.aten, name, None), "default", None), "_schema", None)
    if schema is None:
        return None
    return {each.name: each.default_value if each.has_default_value() else required for each in schema.arguments[1:]}


def op_name(op: Any) -> str | None:
    """`namespace::name` of an overload, a packet or a `torch.library.custom_op`; None for anything else."""
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else None


def torch_op_named(name: str, overload: str | None) -> Any:
    namespace, _, own = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), own)
    return getattr(packet, overload) if overload else packet


def is_defined(name: str) -> bool:
    """Is there such an op? One goes when its `Library` does."""
    return bool(torch._C._jit_get_schemas_for_operator(name))


def is_dispatched(name: str) -> bool:
    """Does the dispatcher know this op? C++ can register one with TorchScript alone."""
    schemas = torch._C._jit_get_schemas_for_operator(name)
    return any(torch._C._dispatch_has_kernel(f"{each.name}.{each.overload_name}".rstrip(".")) for each in schemas)


def is_torchscript_builtin(name: str) -> bool:
    """Is it one that PyTorch has for TorchScript alone, such as `cuda::device_count`? ATen's do not count."""
    return name.partition("::")[0] in _TORCHSCRIPT_NAMESPACES and not is_dispatched(name)


def overloads_of(name: str) -> list[OpOverload]:
    return [torch_op_named(name, overload) for overload in torch_op_named(name, None).overloads()]


def is_traced_through(overload: OpOverload) -> bool:
    """Might the compiler put other ops in the place of this one, even where no gradient is needed?"""
    from torch._inductor.decomposition import decompositions
    from torch._library.custom_ops import OPDEFS
    from torch._library.simple_registry import singleton

    name = overload.name()
    # A `triton_op` is traced by such a rule.
    if singleton.find(name).torch_dispatch_rules._data or overload in decompositions or overload.py_kernels:
        return True
    keys = ["CompositeImplicitAutograd", "Functionalize", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"]
    if name not in OPDEFS:  # these kernels of a `custom_op` only pass the call on
        keys += "Autograd", "ADInplaceOrView"
    return any(
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        and not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, getattr(torch.DispatchKey, key))
        for key in keys
    )


def implementations(op: Any) -> list[Callable[..., Any]]:
    """The Python functions behind an op that `torch.library.custom_op` made. Those of other ops cannot be found."""
    from torch._library.custom_ops import OPDEFS

    definition = OPDEFS.get(op)
    return [definition._init_fn, *definition._backend_fns.values()] if definition else []


def runs_a_subgraph(target: Any) -> bool:
    """Is it a higher-order op, such as `cond`, a checkpoint, an autograd function or a user's Triton kernel?"""
    return isinstance(target, torch._ops.HigherOrderOperator)


def all_op_names() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def argument(node: fx.Node, name: str) -> Any:
    """An argument of an ATen node, whether it came by position, by keyword or by default."""
    place, formal = next((n, a) for n, a in enumerate(node.target._schema.arguments) if a.name == name)  # type: ignore[union-attr]
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, formal.default_value)


def called_op(node: fx.Node) -> Any:
    """The node's target; or, for the wrapper that makes a mutating op functional, that op."""
    return node.args[0] if getattr(node.target, "__name__", "").startswith("auto_functionalized") else node.target


def calls(node: fx.Node, op: Any) -> bool:
    """Does the node call this overload or packet?"""
    target = called_op(node)
    if isinstance(target, OpOverload) and isinstance(op, OpOverload):
        return target is op
    return node.op == "call_function" and getattr(target, "overloadpacket", target) is getattr(op, "overloadpacket", op)
