"""Modules: their conversions, their hooks and their state."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opir._torch.ops import intercepting, named_arguments, written_tensors


class ModuleWithFixedDtypes(torch.nn.Module):
    """A module whose parameters in `fixed_dtypes` follow a move to a device, but no cast such as `.half()`."""

    fixed_dtypes: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        fixed = {id(getattr(self, name)) for name in self.fixed_dtypes}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (trial := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(trial.device)
            return fn(tensor)

        return super()._apply(convert, recurse)


class ModuleThatSeesConversions(torch.nn.Module):
    """A module that is told when it has been cast or moved."""

    def after_conversion(self, before: Mapping[str, Any]) -> None:
        """Called after `.to(...)`, `.half()`, `.to_empty(...)` and the like, with the buffers that they replaced."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        self.after_conversion(before)
        return self


def before_writes(note: Callable[[Tensor], None]) -> contextlib.AbstractContextManager[Any]:
    """Within the block, `note` is given each tensor that an op is about to write."""

    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in written_tensors(op, named_arguments(op, args, kwargs)):
            note(tensor)
        return op(*args, **kwargs)

    return intercepting(run)


def attribute_tables(root: torch.nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which `root` and its submodules keep their attributes, weights and buffers."""
    tables = (table for module in root.modules() for table in (vars(module), module._parameters, module._buffers))
    return [table for table in tables if isinstance(table, dict)]


def has_hooks(module: torch.nn.Module) -> bool:
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, table) for table in tables)


def hooks(root: torch.nn.Module) -> Iterator[Callable[..., Any]]:
    """The hooks that run before or after the `forward` of `root` and its submodules."""
    yield from torch.nn.modules.module._global_forward_pre_hooks.values()
    yield from torch.nn.modules.module._global_forward_hooks.values()
    for module in _modules(root):
        if module._forward_pre_hooks or module._forward_hooks:
            yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())


def devices(root: torch.nn.Module) -> set[torch.device]:
    """The devices that the parameters of `root` and its submodules lie on."""
    return {held.device for module in _modules(root) for held in module._parameters.values() if held is not None}


def _modules(root: torch.nn.Module) -> list[torch.nn.Module]:
    """This may run at each token, and `root.modules()` takes several times as long."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        child: Any
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def is_compilers_mark(attribute: str) -> bool:
    """Dynamo leaves such attributes on the weights and buffers that it traces."""
    return attribute.startswith("_dynamo_")
