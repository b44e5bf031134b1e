"""Compiling while a function of PyTorch's is replaced, as by `F.silu = wrapper`.

Dynamo has traced through the replacement, so nothing in the graph may call it a second time.
"""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import fx

from opir import _torch
from opir.ir import Op, ops
from opir.lowering.nodes import graph_modules


def replaced_in_ops() -> list[str]:
    """The replaced functions that opir's own ops call. A lifted op would not compute what the model's code did."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(ops.__name__)]
    return _torch.replaced_functions(
        held for module in modules for held in map(_native, vars(module).values()) if inspect.isfunction(held)
    )


def _native(held: Any) -> Any:
    return held.native if isinstance(held, Op) else held


def keep_originals(module: fx.GraphModule) -> None:
    """A graph's code calls PyTorch's functions by name, which would lead to their replacements."""
    for part in graph_modules(module):
        if calls := [node for node in part.graph.nodes if node.op == "call_function" and _is_replaced(node.target)]:
            for node in calls:
                node.target = _calling(node.target)
            part.recompile()


def _is_replaced(function: Any) -> bool:
    home, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if home not in ("torch", "torch.nn.functional"):
        return False
    found = vars(sys.modules[home]).get(name, function)
    return found is not function and _torch.is_stand_in(found, name)


def _calling(function: Any) -> Callable[..., Any]:
    if inspect.isfunction(function):
        # Under a torch function mode, as in Inductor's tracing, it calls itself again by its global name.
        scope, keywords = dict(function.__globals__), function.__kwdefaults__
        name, defaults = function.__name__, function.__defaults__
        function = scope[name] = types.FunctionType(function.__code__, scope, name, defaults, function.__closure__)
        function.__kwdefaults__ = keywords

    def original(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return original
