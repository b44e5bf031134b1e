"""`@support_torch_compile`: a module class that compiles itself, once for all token counts."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from opir import _torch
from opir.dispatch.state import STATE, Priorities
from opir.errors import ArgumentError, choices
from opir.lowering.report import Note
from opir.runtime.config import CompilationConfig, CompilationMode
from opir.runtime.context import CONTEXT
from opir.runtime.fingerprint import contents, fingerprint, modes
from opir.runtime.starts.backend import SavingBackend
from opir.runtime.starts.calls import SavedCalls

M = TypeVar("M", bound=type[nn.Module])
Dims = Mapping[str, int | Sequence[int]]
_MOST_SIGNATURES = 4096


@overload
def support_torch_compile(cls: M, /) -> M: ...
@overload
def support_torch_compile(*, dynamic_arg_dims: Dims | None = None) -> Callable[[M], M]: ...
def support_torch_compile(cls: Any = None, /, *, dynamic_arg_dims: Dims | None = None) -> Any:
    """Make the instances of a module class and of its subclasses compile their `forward` at the first call.

    `dynamic_arg_dims` names the arguments and dimensions that vary; by default, the first of each tensor argument.
    The config is that of the `set_current_config` block around the constructor.
    """
    if cls is None:
        return functools.partial(support_torch_compile, dynamic_arg_dims=dynamic_arg_dims)
    _check_class(cls, "support_torch_compile")
    _places(cls, dynamic_arg_dims)
    construct = cls.__init__

    @functools.wraps(construct)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        config = CONTEXT.config or CompilationConfig()
        construct(self, *args, **kwargs)
        if self._opir_compiles and config.mode is CompilationMode.COMPILE and "forward" not in vars(self):
            self.forward = CompiledForward(self, config, CONTEXT.tag or type(self).__name__)

    cls.__init__, cls._opir_compiles, cls._opir_dynamic_dims = __init__, True, dynamic_arg_dims
    return cls


def ignore_torch_compile(cls: M) -> M:
    """Turn off what a base class's `@support_torch_compile` gives this class. Decorated children still compile."""
    _check_class(cls, "ignore_torch_compile")
    cls._opir_compiles = False  # type: ignore[attr-defined]
    return cls


def _check_class(cls: Any, decorator: str) -> None:
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ArgumentError(
            f"@{decorator} goes on a subclass of nn.Module, not on {cls!r}. Use opir.compile for others."
        )


def _places(cls: type[nn.Module], dims: Dims | None) -> dict[int | str, tuple[int, ...]] | None:
    """The dynamic dimensions of each argument, under its position and under its name."""
    if dims is None:
        return None
    _, *parameters = inspect.signature(cls.forward).parameters.values()
    names = [parameter.name for parameter in parameters]
    places: dict[int | str, tuple[int, ...]] = {}
    for name, given in dims.items():
        if name not in names:
            raise ArgumentError(
                f"dynamic_arg_dims names {name!r}, which {cls.__name__}.forward lacks. {choices(name, names)}"
            )
        places[name] = tuple(given) if isinstance(given, list | tuple) else (given,)  # type: ignore[assignment]
        if not all(isinstance(dim, int) for dim in places[name]):
            raise ArgumentError(f"dynamic_arg_dims gives {given!r} for {name!r}. Pass a dimension or a list of them.")
        if parameters[names.index(name)].kind != inspect.Parameter.KEYWORD_ONLY:
            places[names.index(name)] = places[name]
    return places


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs)


class CompiledForward:
    """Stands in for one instance's `forward`. Hooks on the module itself stay outside the graph."""

    def __init__(self, module: nn.Module, config: CompilationConfig, tag: str) -> None:
        self.module = module
        self.backend = SavingBackend(config, tag=tag)
        self._places = _places(type(module), module._opir_dynamic_dims)  # type: ignore[arg-type]
        self._saved = SavedCalls(_forward, self.backend, module, {"dynamic_arg_dims": repr(module._opir_dynamic_dims)})
        self._source = _torch.with_own_code(_forward)
        self._compiled = torch.compile(self._source, backend=self.backend, fullgraph=True)
        self._direct: dict[Any, Callable[..., Any]] = {}
        self._latest: dict[Any, tuple[Callable[..., bool], Callable[..., Any]]] = {}
        self._missed: set[Any] = set()
        self._changes_itself = False
        self._served: set[Priorities] = set()
        self._first_call = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module compiles for itself."""
        return object.__new__, (CompiledForward,), (self.module, self.backend.config, self.backend.tag)

    def __setstate__(self, state: tuple[nn.Module, CompilationConfig, str]) -> None:
        self.__init__(*state)  # type: ignore[misc]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`."""
        return types.MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.compiler_tracing():
            return _forward(self.module, args, kwargs)
        if self.backend.config.check_guards:
            return self._call_guarded(args, kwargs)
        # Most calls pass only tensors, laid out as in an earlier call. That is quick to see.
        tensors = (*args, *kwargs.values()) if kwargs else args
        outline = _outline(tensors, kwargs)
        if (latest := self._latest.get(outline)) and latest[0](*tensors):
            return latest[1](self.module, args, kwargs)
        # The guards are checked until they hold for a kind of call. After that, its rewritten bytecode runs unguarded.
        key = _kind_of_call(args, kwargs)
        if (direct := self._direct.get(key)) is None:
            with self._first_call:
                if (direct := self._find_unguarded(args, kwargs)) is None:
                    return self._compile_kind(key, args, kwargs)
                if len(self._direct) >= _MOST_SIGNATURES:
                    self._direct.clear()
                    self._latest.clear()
                self._direct[key] = direct
        # The check tells a call with one tensor twice from others only by refusing it.
        if outline and (check := _torch.layout_check(tensors))(*tensors):
            self._latest[outline] = check, direct
        return direct(self.module, args, kwargs)

    def _find_unguarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        def find() -> Callable[..., Any] | None:
            inputs = self.module, args, kwargs
            return self._saved.find(inputs) or _torch.compiled_for(self._source, *inputs)

        if (found := find()) or _is_empty_batch(args, kwargs):
            return found
        # Guards can fail while another thread's compile has its marks on a tensor. Compiling would wait for it too.
        with _torch.between_compiles():
            return find()

    def _compile_kind(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A first call may set something up. A second compile shows that guards never hold, as with a call counter."""
        known = _torch.compiled_versions(self._source)
        result, loaded = self._load_or_trace(args, kwargs)
        traced = [
            direct for identity, direct in _torch.compiled_versions(self._source).items() if identity not in known
        ]
        for direct in [loaded] if loaded else traced:
            self._changes_itself |= key in self._missed
            self._missed.add(key)
            if self._changes_itself:
                self._direct[key] = direct
        return result

    def _call_guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = self.module, args, kwargs
        if direct := self._find(inputs):
            return direct(*inputs)
        if _is_empty_batch(args, kwargs) or (not self.backend.saves and STATE.priorities in self._served):
            result = self._call_dynamo(args, kwargs)
            if self.backend.trace is not None:
                with self._first_call:
                    self._saved.save(self._source)  # which only tells the report why not
            return result
        # Threads that miss together would each compile the same graph, and use up Dynamo's limit.
        with self._first_call:
            direct = self._find(inputs)
            result = direct(*inputs) if direct else self._load_or_trace(args, kwargs)[0]
            self._served.add(STATE.priorities)
        return result

    def _find(self, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
        """While starts are saved, Dynamo is called only once it is known to have nothing for the call."""
        if (found := self._saved.find(inputs)) or not self.backend.saves or not _torch.dynamo_is_on():
            return found
        return _torch.compiled_for(self._source, *inputs)

    def _load_or_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Callable[..., Any] | None]:
        """The call's result, and the function that was loaded for it, if one was."""
        inputs = self.module, args, kwargs
        if not _is_empty_batch(args, kwargs) and (loaded := self._saved.load(inputs)):
            return loaded(*inputs), loaded
        try:
            return self._call_dynamo(args, kwargs), None
        finally:
            self._saved.save(self._source)

    def _call_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for place, dims in (self._places or {}).items():
            given = kwargs.get(place) if isinstance(place, str) else next(iter(args[place:]), None)
            if isinstance(given, Tensor) and not all(-given.dim() <= dim < given.dim() for dim in dims):
                raise ArgumentError(
                    f"dynamic_arg_dims names dimensions {list(dims)} of argument {place!r}, which has shape "
                    f"{tuple(given.shape)}. Name dimensions that it has."
                )
        inputs = (self.module, args, kwargs)
        if _is_empty_batch(args, kwargs):
            return _forward(*inputs)
        try:
            return _torch.call_compiled(self._compiled, inputs, lambda: self._varying(args, kwargs, oblivious=True))
        except Exception as error:
            if not _torch.is_compile_error(error):
                raise
            why = str(error).partition("\n")[0]
        # PyTorch cannot trace everything with size 1 left open. A fault of the model's own raises again here.
        result = _torch.call_compiled(self._compiled, inputs, lambda: self._varying(args, kwargs, oblivious=False))
        self.backend.reports[-1].fallbacks.append(Note("trace", f"sizes 0 and 1 get graphs of their own: {why}", ""))
        return result

    @contextlib.contextmanager
    def _varying(self, args: tuple[Any, ...], kwargs: dict[str, Any], oblivious: bool) -> Iterator[None]:
        varying = []
        named: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
        for place, given in named:
            dims = (0,) if self._places is None else self._places.get(place, ())
            tensors = [leaf for leaf in _torch.tree_leaves(given) if isinstance(leaf, Tensor) and leaf.dim()]
            varying += [(tensor, dim % tensor.dim()) for tensor in tensors for dim in dims]
        with _torch.varying(varying, oblivious), _torch.thorough_guards():
            yield


def _is_empty_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Are there tensors, and all of them empty? Such a call is not worth a graph of its own."""
    if any(isinstance(arg, Tensor) and arg.numel() for arg in (*args, *kwargs.values())):
        return False
    tensors = [leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return bool(tensors) and not any(tensor.numel() for tensor in tensors)


def _outline(tensors: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """For a call of plain tensors alone, the part of its kind that `layout_check` does not cover."""
    if (memory := _torch.places_in_memory(tensors)) is None:
        return None
    return modes(), torch.is_grad_enabled(), tensors[0].shape, memory, *kwargs


def _kind_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All that a graph may have assumed of the arguments and of the modes in force."""
    values, arrays = fingerprint(*args, kwargs or None)
    storages: dict[int, int] = {}
    return modes(), torch.is_grad_enabled(), values, *[_layout(array, storages) for array in arrays]


def _layout(array: Any, storages: dict[int, int]) -> tuple[Any, ...]:
    """A graph reads the values of a tensor or a NumPy array at each call, apart from a lone NumPy number's."""
    if not isinstance(array, Tensor):
        return (array.shape, array.strides, array.dtype) if array.shape else contents(array)
    # A graph that writes to an argument is compiled for the way in which it overlaps the others.
    memory = storages.setdefault(_torch.storage_id(array), len(storages)), array.storage_offset()
    return array.shape, array.stride(), array.dtype, array.device, array.requires_grad, array.is_conj(), memory
