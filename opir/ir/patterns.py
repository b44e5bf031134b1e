"""Patterns: plain PyTorch functions that compute an op, and that lifting looks for in a model's graph."""

import functools
import inspect
import itertools
import operator
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, fx

from opir.errors import RegistrationError, choices
from opir.ir.schemas import options_of
from opir.ir.signature import Parameter, Signature

Where = Literal["anywhere", "after_product", "in_launch"]
Evaluate = Callable[[Any, Any, Any], Any]
"""Gives the value of a node from its target, arguments and keywords."""

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_STAND_INS = (*((rank, torch.float32) for rank in (2, 3, 4, 1)), (2, torch.bfloat16), (2, torch.float16))
"""The ranks and dtypes that an outline is traced with, until the pattern takes one."""
_MOST_OUTLINES = 256
_ANY_TENSOR = object()
_PROPERTIES = {"shape", "size", "ndim", "dim", "numel", "stride", "dtype", "device", "itemsize", "element_size"}
_PROPERTIES |= {"is_cuda", "is_cpu", "is_contiguous", "is_floating_point", "requires_grad"}


@attrs.frozen(slots=False)
class Trace:
    """The graph of one call of a pattern. Its placeholders are named after the op's parameters."""

    inputs: dict[str, fx.Node]
    outputs: tuple[fx.Node | None, ...]

    @functools.cached_property
    def root(self) -> fx.Node:
        """The output that takes the most steps. The others are among those, or are other parts of one."""
        return max(filter(None, self.outputs), key=lambda output: len(list(_ancestors(output))))


@attrs.frozen
class Outline:
    """A pattern traced without knowing shapes, dtypes or numbers. It shows where in a graph the arguments are."""

    trace: Trace
    markers: dict[Any, str]
    """The made-up numbers and strings that stood for parameters."""
    fixed: dict[str, Any]
    """The values of the other parameters: None, bools and defaults."""


@attrs.frozen
class Hints:
    """What a built-in pattern says about itself. It is a decorator of the pattern's function."""

    needs: Collection[Any] = ()
    """Kinds of call. For a graph that lacks one, the pattern is not even traced.

    A kind is a function's canonical name or an op. `(kind, "cast")` is such a call with a cast as an operand.
    """
    fitted: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """For `opir.check`: gives generated arguments the shapes that their options call for."""
    gives_way_to: Collection[Any] = ()
    """Kinds of call. While a user's pattern has them all, this one is left out, as it would take the same steps."""

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        vars(function)["opir_hints"] = self
        return function


_NO_HINTS = Hints()


@attrs.frozen(eq=False, slots=False)
class Pattern:
    """A PyTorch function that spells an op, and that lifting looks for in models."""

    signature: Signature
    function: Callable[..., Any]
    where: Where
    fixed: Mapping[str, Any]
    """Values of parameters that the function does not take, where those are not the op's defaults."""
    is_users: bool
    becomes: Callable[..., Any] | None = None
    """For code whose op needs arguments that the graph does not hold: what replaces it, in ops and plain PyTorch.

    `signature` is then this function's.
    """

    def __attrs_post_init__(self) -> None:
        if self.where not in typing.get_args(Where):
            raise RegistrationError(f"where is {self.where!r}. {choices(self.where, typing.get_args(Where))}")
        if sorted([*self.names, *self.implied]) != sorted(self.signature.names):
            raise RegistrationError(
                f"{self} takes ({', '.join(self.names)}). Give it the op's parameters, "
                f"({', '.join(self.signature.names)}); it leaves out those in `fixed`, and may those with defaults."
            )

    def __str__(self) -> str:
        return f"the pattern {getattr(self.function, '__name__', self.function)!r} of {self.signature.name}"

    @property
    def hints(self) -> Hints:
        return _NO_HINTS if self.is_users else getattr(self.function, "opir_hints", _NO_HINTS)

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters that it takes."""
        return tuple(self._parameters)

    @functools.cached_property
    def _parameters(self) -> Mapping[str, Parameter]:
        if not callable(self.function):
            raise RegistrationError(f"A pattern of {self.signature.name} is a function, and not {self.function!r}.")
        return inspect.signature(self.function).parameters

    @property
    def implied(self) -> dict[str, Any]:
        """It computes the op where the other parameters have these values."""
        others = (p for p in self.signature.parameters if p.name not in self.names and p.default is not Parameter.empty)
        return {parameter.name: parameter.default for parameter in others} | dict(self.fixed)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Its result for the op's arguments, by name. None says that it is not meant for them."""
        by_position = [arguments[p.name] for p in self._parameters.values() if p.kind == Parameter.POSITIONAL_ONLY]
        return self.function(*by_position, **{name: arguments[name] for name in self.names[len(by_position) :]})

    def trace(self, arguments: Mapping[str, Any], evaluate: Evaluate) -> Trace | None:
        tracer = _Tracer(evaluate)
        inputs = {name: tracer.input(name, given) for name, given in arguments.items() if isinstance(given, Tensor)}
        result = self({**arguments, **{name: tracer.proxy(node) for name, node in inputs.items()}})
        if result is None:
            return None
        outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(outputs) != len(self.signature.outputs) or not all(isinstance(o, fx.Proxy | None) for o in outputs):
            raise ValueError(f"it does not return {self.signature.python.return_annotation}, computed from its inputs")
        return Trace(inputs, tuple(None if output is None else output.node for output in outputs))

    @functools.cached_property
    def outlines(self) -> list[Outline]:
        """One for each way in which None, bools and defaults can steer the function."""
        return list(self.trace_outlines())

    def trace_outlines(self) -> Iterator[Outline]:
        """The first has every tensor argument that it can have."""
        options = {p.name: self._options(place, p) for place, p in enumerate(self.signature.parameters)}
        found, errors = False, []
        for values in itertools.islice(itertools.product(*options.values()), _MOST_OUTLINES):
            for rank, dtype in _STAND_INS:
                try:
                    outline = self._outline(dict(zip(options, values, strict=True)), rank, dtype)
                except Exception as error:  # a user's function may fail in any way
                    errors.append(error)
                    continue
                if outline is not None:
                    found = True
                    yield outline
                    break
        if not found:
            cause = errors[0] if errors else ValueError("it returns None for every kind of argument")
            raise RegistrationError(
                f"Cannot trace {self}: {cause}. A pattern is PyTorch calls on its arguments, none of them in place. "
                "It may branch on shapes, dtypes and None, but not on the values in a tensor."
            ) from cause

    def _options(self, place: int, parameter: Parameter) -> list[Any]:
        if parameter.name not in self.names:
            return [self.implied[parameter.name]]
        kinds = options_of(parameter.annotation)
        # A traced tensor does not pass `isinstance`, so a `Tensor | float` is traced as a number alone.
        known: dict[Any, tuple[Any, ...]] = {
            Tensor: () if place in self.signature.number_or_tensor else (_ANY_TENSOR,),
            float: (_Marker(0.8125 + place / 1021),),
            int: (_Marker(37 + 2 * place),),
            str: (_Marker(f"<{parameter.name}>"),),
            bool: (False, True),
            torch.dtype: (torch.float32, torch.bfloat16, torch.float16),
            types.NoneType: (None,),
        }
        literals = [v for kind in kinds if typing.get_origin(kind) is Literal for v in typing.get_args(kind)]
        found = [*literals, *(value for kind in kinds for value in known.get(kind, ()))]
        # No built-in pattern branches on a number or a string, and each such default would double its outlines.
        may_steer = self.is_users or not any(isinstance(option, _Marker) for option in found)
        if may_steer and parameter.default is not Parameter.empty and parameter.default not in found:
            found.append(parameter.default)
        if not found:
            raise RegistrationError(
                f"Cannot trace {self}: the value of {parameter.name}, a {parameter.annotation}, cannot be read from "
                "a graph. Give it a default, for which the op is then lifted."
            )
        return found

    def _outline(self, chosen: dict[str, Any], rank: int, dtype: torch.dtype) -> Outline | None:
        stand_in = torch.empty((48,) * rank, dtype=dtype, device="meta")
        markers = {given.value: name for name, given in chosen.items() if isinstance(given, _Marker)}
        tensors = {name: stand_in for name, given in chosen.items() if given is _ANY_TENSOR}
        fixed = {name: given for name, given in chosen.items() if name not in tensors and name not in markers.values()}
        trace = self.trace(fixed | tensors | {name: value for value, name in markers.items()}, lambda *_: stand_in)
        if trace is None:
            return None
        steps, constants = set(_ancestors(trace.root)), list[Any]()
        for step in steps:
            fx.node.map_aggregate((step.args, step.kwargs), constants.append)
        unused = [name for name, node in trace.inputs.items() if node not in steps]
        unused += [name for value, name in markers.items() if value not in constants]
        if unused:
            raise ValueError(f"no call in it takes {unused[0]} as it is, so that cannot be read from a graph")
        if trace.root.op == "placeholder":
            raise ValueError("it computes nothing")
        parts = {user for step in steps if step.op != "placeholder" for user in step.users if _picks_a_part(user)}
        if not all(out is None or (out in steps | parts and out.op != "placeholder") for out in trace.outputs):
            raise ValueError("each of its outputs must be a step towards the last one, or a part of such a step")
        return Outline(trace, markers, fixed)


@attrs.frozen
class _Marker:
    value: Any


def _picks_a_part(node: fx.Node) -> bool:
    return node.target is operator.getitem and not node.all_input_nodes[1:]


def _ancestors(root: fx.Node) -> Iterator[fx.Node]:
    needed = {root}
    for node in reversed(root.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
            yield node


class _Traced(fx.Proxy):
    """A tensor in a pattern. It answers questions about its shape and dtype, and records all else."""

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return getattr(self.node.meta["val"], name)
        if name in ("values", "indices"):  # of `topk` or `max`
            return self.tracer.create_proxy("call_function", operator.getitem, (self, int(name == "indices")), {})
        if name in ("T", "mT"):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return super().__getattr__(name)

    def __len__(self) -> int:
        return len(self.node.meta["val"])

    def __bool__(self) -> bool:
        raise ValueError("it reads the value of a tensor")

    __float__ = __int__ = __index__ = item = tolist = numpy = __bool__

    def __setitem__(self, *_: Any) -> Any:
        raise ValueError("it changes a tensor in place")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __setitem__


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Records calls as Dynamo does, so that one canonical form serves the pattern and the model."""

    def __init__(self, evaluate: Evaluate) -> None:
        super().__init__(fx.Graph())
        self._evaluate = evaluate

    def input(self, name: str, value: Tensor) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = value
        return node

    def proxy(self, node: fx.Node) -> _Traced:
        return _Traced(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            raise ValueError("it uses a tensor that is not made from its arguments, such as a global or `torch.arange`")
        return a.node if isinstance(a, fx.Proxy) else a

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> _Traced:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self.create_arg)
        name = getattr(target, "__name__", target)
        in_place = name.endswith("_") and not name.endswith("__") and target not in (operator.and_, operator.or_)
        if in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
            raise ValueError(f"it calls {name} in place")
        if target in _ARITHMETIC and any(arg is None for arg in args):
            raise ValueError(f"it gives None to {name}")
        node = self.graph.create_node(kind, target, name="step")
        node.args, node.kwargs = args, kwargs  # set afterwards, since `create_node` warns of a symbolic size
        node.meta["val"] = self._evaluate(target, args, kwargs)
        return self.proxy(node)
