"""Dynamo's guards as expressions that another process can evaluate. Dynamo's own take too long to build again."""

import enum
import functools
import json
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir._torch.saving import CannotSave

_BY_IDENTITY = frozenset(
    ("ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "CLOSURE_MATCH", "BOOL_MATCH")
)
_BY_VALUE = frozenset(("CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH", "CONSTANT_SUBCLASS_MATCH"))
_OF_THE_PROCESS = frozenset(
    ("GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "SHAPE_ENV")
)
_QUESTIONS = {
    "SEQUENCE_LENGTH": "len({0})",
    "EMPTY_NN_MODULE_HOOKS_DICT": "len({0})",
    "DICT_KEYS_MATCH": "[*{0}.keys()]",
    "MAPPING_KEYS_CHECK": "[*{0}.keys()]",
    "DICT_VERSION": "[*{0}.items()]",
    "DICT_CONTAINS": "___dict_contains({key!r}, {0})",
    "DICT_NOT_CONTAINS": "___dict_contains({key!r}, {0})",
    "SET_CONTAINS": "{key!r} in {0}",
    "SET_NOT_CONTAINS": "{key!r} in {0}",
    "NOT_PRESENT_IN_GENERIC_DICT": "{attr!r} in {0}.__dict__",
    "NOT_NONE_MATCH": "{0} is None",
    "WEAKREF_ALIVE": "{0} is None",
    "TUPLE_ITERATOR_LEN": "___tuple_iterator_len({0})",
    "RANGE_ITERATOR_MATCH": "___normalize_range_iter({0})",
    "DISPATCH_KEY_SET_MATCH": "{0}.raw_repr()",
}
_IMMUTABLE = (int, float, str, bytes, types.NoneType, types.CodeType, enum.Enum, type, torch.dtype, torch.device)
Sizes = tuple[int | None, ...]


@attrs.define
class Questions:
    """Expressions over `L`, the arguments, and `G`, the globals. Each `v<n>` in one stands for `values[n]`."""

    values: list[str] = attrs.Factory(list)
    same: dict[str, None] = attrs.Factory(dict)
    """Those that should give the same object as in the trace."""
    equal: dict[str, None] = attrs.Factory(dict)
    tensors: dict[str, tuple[Sizes, Sizes]] = attrs.Factory(dict)
    """With their sizes and strides, where None is any."""
    scope: dict[str, Any] = attrs.Factory(dict)
    size_guards: Callable[[], list[str]] = list
    """Expressions that must be true. Dynamo has them only after the compile."""
    traced: frozenset[types.CodeType] = frozenset()
    modes: dict[str, Any] = attrs.Factory(dict)
    """`modes_in_force` as of the call. Dynamo changes some while it makes its guards."""


def on_guards(take: Callable[[Callable[[], Questions], dict[str, Any]], None]) -> None:
    """Call `take` with the questions and `L`, when the compile in progress makes its guards. Nothing has run then."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    guards, traced = TracingContext.get().guards_context, frozenset(TracingContext.get().traced_code)

    def opir_saving_guard(builder: Any, _guard: Any) -> None:
        take(lambda: _questions(builder, guards, traced), builder.scope["L"])

    install_guard(GlobalStateSource().make_guard(opir_saving_guard))


def _questions(builder: Any, guards: Any, traced: frozenset[types.CodeType]) -> Questions:
    from torch._dynamo.guards import convert_to_concrete_values
    from torch._dynamo.source import DictGetItemSource

    if guards.aotautograd_guards:
        raise CannotSave("its inputs share memory")
    asked, output = Questions(traced=traced), builder.check_fn_manager.output_graph
    asked.modes = _modes(output.global_state_guard, output.torch_function_mode_stack)
    variables: dict[str, str] = {}
    followed: set[Any] = set()

    def variable(source: Any) -> str:
        if source.name not in variables:
            base, expression = getattr(source, "base", None), source.name
            if base is not None and expression.count(base.name) == 1:
                # Asking a `defaultdict` for a key would add it.
                fills = isinstance(source, DictGetItemSource) and hasattr(type(builder.get(base)), "__missing__")
                expression = expression.replace(base.name, f"{{**{variable(base)}}}" if fills else variable(base))
            variables[source.name] = name = f"v{len(asked.values)}"
            asked.values.append(expression)
            # The code of each class, function and module on the way is checked too.
            if isinstance(held := builder.get(source), type | types.FunctionType | types.ModuleType):
                asked.same[name] = None
            elif type(held) not in followed:
                followed.add(type(held))
                asked.same[f"type({name})"] = None
            if re.search(r"\._global_\w+_hooks$", expression):  # Dynamo has no guard on those of all modules
                asked.equal[f"len({name})"] = None
        return variables[source.name]

    for guard in guards.dynamo_guards:
        kind, source = guard.create_fn_name(), guard.originating_source
        options = guard.create_fn.keywords if isinstance(guard.create_fn, functools.partial) else {}
        if kind in _OF_THE_PROCESS or (kind.startswith("opir_") and not options):
            continue
        if kind == "AUTOGRAD_SAVED_TENSORS_HOOKS":  # they matter only to a backward
            continue
        if kind == "HASATTR":
            owner, member = (source, options["attr"]) if options.get("attr") else (source.base, source.member)
            asked.equal[f"hasattr({variable(owner)}, {member!r})"] = None
            continue
        if not guard.name:
            raise CannotSave(f"opir cannot check Dynamo's guard {kind} in another process")
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and "_global_" not in guard.name:
            # Most guards are these, so each gets one short question.
            owner, member = source.base, source.name.rpartition(".")[2]
            while owner.name == source.name:
                owner = owner.base
            if source.name == f"{owner.name}.{member}":
                asked.equal[f"len({variable(owner)}.{member})"] = None
                continue
        name, held = variable(source), builder.get(source)
        if kind == "TENSOR_MATCH" and type(held) in (Tensor, torch.nn.Parameter):
            known = output.input_source_to_sizes_strides[source]
            asked.tensors[name] = (*(tuple(convert_to_concrete_values(known[k])) for k in ("size", "stride")),)  # type: ignore[assignment]
        elif kind in ("DUPLICATE_INPUT", "opir_shared_object"):
            asked.equal[f"{name} is {variable(options['source_b'])}"] = None
        elif kind in _BY_VALUE and _may_change(held):
            asked.same[f"[{name}]"] = None  # a new object, so that its contents are compared at each call
        elif kind in _BY_IDENTITY | _BY_VALUE and not isinstance(held, Tensor):
            asked.same[name] = None
        elif kind in _QUESTIONS or kind == "TYPE_MATCH":
            asked.same[f"type({name})"] = None
            asked.equal.update({_QUESTIONS[kind].format(name, **options): None} if kind in _QUESTIONS else {})
        else:
            raise CannotSave(f"opir cannot check {guard.name}, a {type(held).__name__}, in another process ({kind})")
    for source in output.guard_on_key_order:
        asked.equal[f"[*{variable(source)}]"] = None
    of_sizes = [guard for guard in guards.dynamo_guards if guard.create_fn_name() == "SHAPE_ENV"]
    asked.size_guards = lambda: list(dict.fromkeys(code for guard in of_sizes for code in guard.code_list or ()))
    asked.scope = builder.scope["G"]
    return asked


def _may_change(held: Any) -> bool:
    if isinstance(held, tuple | frozenset):
        return any(map(_may_change, held))
    return not isinstance(held, _IMMUTABLE) and not isinstance(held, Tensor) and not callable(held)


def registered_names(held: Any) -> list[str]:
    """The names of a module's children, parameters and buffers."""
    return [*held._modules, *held._parameters, *held._buffers] if isinstance(held, torch.nn.Module) else []


def globals_named(expressions: Sequence[str]) -> set[str]:
    return set(re.findall(r"\bG\['(\w+)'\]", "\n".join(expressions)))


def guard_helpers() -> dict[str, Any]:
    """The names that the expressions use."""
    from torch._dynamo.guards import _get_closure_vars
    from torch._dynamo.mutation_guard import install_generation_tagging_init
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    # `torch.compile` replaces two methods of `nn.Module`, and a trace may have read them.
    install_generation_tagging_init()
    return {**SYMPY_INTERP, **_get_closure_vars()}


def modes_in_force() -> dict[str, Any]:
    """What Dynamo guards of the thread's state. The number of threads matters only to code for the CPU."""
    return _modes(torch._C._dynamo.guards.GlobalStateGuard(), _function_modes())


def _modes(guard: Any, function_modes: Sequence[Any]) -> dict[str, Any]:
    state = json.loads(guard.__getstate__())
    state.pop("num_threads", None)
    return state | {"torch function modes": repr(_other_modes(function_modes))}


def modes_guard() -> Callable[[], bool]:
    """A quick check that `modes_in_force` is as it is now."""
    check, others = torch._C._dynamo.guards.GlobalStateGuard().check, _other_modes(_function_modes())
    return lambda: check() and _other_modes(_function_modes()) == others


def _function_modes() -> Sequence[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(place) for place in range(count)] if count else ()


def _other_modes(modes: Sequence[Any]) -> tuple[Any, ...]:
    in_stack = [(type(mode), getattr(mode, "device", None)) for mode in modes]
    return in_stack, torch._C._len_torch_dispatch_stack(), torch._C._are_functorch_transforms_active()


def tensor_kind(tensor: Any, sizes: Sizes, strides: Sizes) -> str:
    """What Dynamo guards of a tensor, without the sizes and strides that may be any."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.dim() != len(sizes):
        return f"a {type(tensor).__name__} of shape {list(getattr(tensor, 'shape', ()))}"
    shape, steps = (
        [None if wanted is None else found for wanted, found in zip(*pair, strict=True)]
        for pair in ((sizes, tensor.shape), (strides, tensor.stride()))
    )
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    seen = (keys - torch._C._dispatch_tls_local_exclude_set()).raw_repr()
    gradient = " that requires a gradient" * tensor.requires_grad
    return f"a {tensor.dtype} {type(tensor).__name__}{shape} on {tensor.device}{gradient} (strides {steps}, {seen:x})"


def tensors_guard(tensors: Sequence[Tensor], layouts: Sequence[tuple[Sizes, Sizes]]) -> Callable[..., bool]:
    """A quick check that the `tensor_kind` of its arguments is that of these."""
    sizes, strides = ([list(layout[part]) for layout in layouts] for part in (0, 1))
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]
