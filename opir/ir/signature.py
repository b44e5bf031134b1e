"""An op's parameters and outputs, read once from its function's annotations."""

import functools
import inspect
import keyword
import numbers
import types
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.arguments import Args, option_set, tensors_in, without_keywords
from opir.errors import ArgumentError, RegistrationError
from opir.ir.schemas import Schemas, Variant, is_tuple, options_of

Parameter = inspect.Parameter
_PLAIN = (Tensor, torch.nn.Parameter)
_SCALAR_TYPES: dict[Any, tuple[type, ...]] = {
    float: (numbers.Real, torch.SymFloat, torch.SymInt),
    int: (numbers.Integral, torch.SymInt),
    bool: (numbers.Integral, torch.SymBool),
    str: (str,),
    torch.dtype: (torch.dtype,),
    Tensor: (Tensor,),
    types.NoneType: (types.NoneType,),
}


def is_keyword(name: str) -> bool:
    """Does Python or the parser of torch schemas reserve it?"""
    return keyword.iskeyword(name) or name in ("NoneType", "Ellipsis", "__debug__")


def is_number(value: Any) -> bool:
    """A graph pass gives a proxy, whose node knows its value."""
    if isinstance(value, torch.fx.Proxy):
        value = value.node.meta.get("example_value", value.node.meta.get("val"))
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _by_position(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, *kwargs.values())


def _typed_signature(function: Callable[..., Any], owner: str) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except (NameError, TypeError, ValueError) as error:
        raise RegistrationError(
            f"Cannot read the signature of {owner}: {error}. Give a Python function, and import the types that its "
            "annotations name at the top of its module."
        ) from error


class Signature:
    """Binds calls to `Args`, and writes the torch schema."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.python = _typed_signature(function, name)
        self.parameters = tuple(self.python.parameters.values())
        self.names = tuple(self.python.parameters)
        for parameter in self.parameters:
            if not parameter.name.isascii() or is_keyword(parameter.name):
                raise RegistrationError(
                    f"{parameter.name!r} cannot name a parameter of {name}: a torch schema does not take it. "
                    "Rename it, in ASCII letters, digits and '_'."
                )
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                raise RegistrationError(f"{name} takes {parameter}. An op needs a fixed list of named parameters.")
            if parameter.annotation is Parameter.empty:
                raise RegistrationError(
                    f"Parameter {parameter.name!r} of {name} has no type. Annotate it, as in `x: Tensor`."
                )
        self.tensor_names = tuple(p.name for p in self.parameters if Tensor in options_of(p.annotation))
        kinds = [set(options_of(p.annotation)) for p in self.parameters]
        self.number_or_tensor = tuple(n for n, kind in enumerate(kinds) if Tensor in kind and kind & {int, float})
        self._tuples = frozenset(place for place, parameter in enumerate(self.parameters) if is_tuple(parameter))
        self.positional = sum(p.kind != Parameter.KEYWORD_ONLY for p in self.parameters)
        returned = self.python.return_annotation
        self.returns_tuple = typing.get_origin(returned) is tuple
        self.outputs: tuple[Any, ...] = typing.get_args(returned) if self.returns_tuple else (returned,)
        if len(self.outputs) < 1 + self.returns_tuple or any(o not in (Tensor, Tensor | None) for o in self.outputs):
            raise RegistrationError(
                f"{name} must be annotated to return `Tensor`, `Tensor | None`, or a tuple of two or more of them."
            )
        self.schemas = Schemas(name, self.parameters, self.number_or_tensor, self.outputs)
        self.schema = self.schemas.whole(None)
        self.bind, self.describe = self._generate_binders()

    def call(self, function: Callable[..., Any], args: Args) -> Any:
        """Call a function that has the op's own signature."""
        count = self.positional
        if self._tuples:  # a torch op turns them into lists
            args = tuple(tuple(v) if n in self._tuples and isinstance(v, list) else v for n, v in enumerate(args))
        try:
            if count == len(args):
                return function(*args)
            return function(*args[:count], **dict(zip(self.names[count:], args[count:], strict=True)))
        except (AttributeError, TypeError):
            # The function may treat its `Tensor | float` as a tensor in every case.
            if (converted := self.numbers_as_tensors(args)) is args:
                raise
        return self.call(function, converted)

    def complete(self, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Args:
        """`Args` from a call of the torch op, where any argument may come by position and defaults may be missing."""
        if len(args) < len(self.names):
            given = kwargs or {}
            args = (*args, *(given.get(p.name, p.default) for p in self.parameters[len(args) :]))
        for place in self.schemas.dtypes:
            if type(args[place]) is str:
                args = (*args[:place], getattr(torch, args[place].removeprefix("torch.")), *args[place + 1 :])
        return tuple(args)

    def describe_all(self, *given: Any) -> tuple[Args, Any, bool]:
        """`describe` for a call of the torch op."""
        return self.call(self.describe, self.complete(given))

    def unpack(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.returns_tuple else (result,)

    def pack(self, outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if self.returns_tuple else outputs[0]

    def numbers_as_tensors(self, args: Args) -> Args:
        """Native and the fake get the number given for a `Tensor | float` parameter. All else gets it as a tensor."""
        for place in self.number_or_tensor:
            if is_number(number := args[place]):
                tensors = list(tensors_in(args))
                dtype = torch.float64 if any(t.dtype.to_real() == torch.float64 for t in tensors) else torch.float32
                if isinstance(number, int | torch.SymInt) and not any(t.is_floating_point() for t in tensors):
                    dtype = torch.int64
                args = (*args[:place], tensors[0].new_full((), number, dtype=dtype), *args[place + 1 :])
        return args

    def variant(self, args: Args) -> Variant:
        """Which of the op's schemas passes these arguments on unchanged."""
        numbers = tuple(place for place in self.number_or_tensor if is_number(args[place]))
        return numbers if numbers or self.schemas.loses_a_sign(args) else None

    def check_types(self, args: Args) -> None:
        for parameter, value in zip(self.parameters, args, strict=True):
            allowed = [_SCALAR_TYPES.get(option, (object,)) for option in options_of(parameter.annotation)]
            if not any(isinstance(value, kinds) for kinds in allowed):
                wanted = inspect.formatannotation(parameter.annotation)
                raise ArgumentError(f"{self.name}: {parameter.name} is a {type(value).__name__}. Pass a {wanted}.")

    def check_same(self, function: Callable[..., Any], role: str) -> dict[str, Any]:
        """Raise unless `function` has the op's signature, with or without annotations.

        It may leave options out. Those are returned, with their defaults.
        """
        theirs = _typed_signature(function, role)
        left_out = self._options_not_in(theirs)
        ours = [parameter for parameter in self.parameters if parameter.name not in left_out]

        def same(mine: Parameter, other: Parameter) -> bool:
            typed_alike = other.annotation in (Parameter.empty, mine.annotation)
            return typed_alike and other.replace(annotation=mine.annotation) == mine

        parameters = tuple(theirs.parameters.values())
        returned = theirs.return_annotation
        outputs = typing.get_args(returned) if typing.get_origin(returned) is tuple else (returned,)
        if (
            len(parameters) != len(ours)
            or not all(map(same, ours, parameters))
            or outputs not in ((Parameter.empty,), self.outputs)
        ):
            raise RegistrationError(
                f"The signature of {role} does not match the op's.\n  op:    {self.python}\n  given: {theirs}\n"
                "Use the same names, order, types and defaults."
            )
        return left_out

    def _options_not_in(self, other: inspect.Signature) -> dict[str, Any]:
        """An option is a keyword-only parameter with a default. An op can gain one without breaking its providers."""
        options = (p for p in self.parameters[self.positional :] if p.default is not Parameter.empty)
        return {option.name: option.default for option in options if option.name not in other.parameters}

    def adapt(
        self, function: Callable[..., Any], role: str, numbers: bool = False, left_out: Collection[str] = ()
    ) -> Callable[[Args], Any]:
        """`function` as a function of `Args`. It takes the op's arguments as the op does, or all by position.

        It does not get the options in `left_out`. A call that sets another option that it has no room for is an error.
        Unless `numbers` is set, it gets a tensor for each `Tensor | float` parameter.
        """
        accepted, cause = inspect.signature(function), None

        def passing(to: Callable[..., Any], dropped: Collection[str], by_position: bool) -> Callable[..., Any]:
            return without_keywords(functools.partial(_by_position, to) if by_position else to, dropped)

        defaults = self._options_not_in(inspect.Signature())
        options = list(defaults)
        ways = [(left_out, False), (left_out, True), (self._options_not_in(accepted), False)]
        for way in (*ways, *((options[count:], True) for count in reversed(range(len(options))))):
            try:
                self.call(passing(accepted.bind, *way), self.names)
            except TypeError as error:
                cause = error
                continue
            call = passing(function, *way)
            break
        else:
            raise RegistrationError(
                f"The signature of {role}, {accepted}, cannot take the op's arguments: {cause}. "
                f"Give it the parameters {self.python}, or `*args, **kwargs`."
            )
        unseen = {name: defaults[name] for name in way[0] if name not in left_out}

        def adapted(args: Args) -> Any:
            if unseen and (option := option_set(unseen, self.names, args)):
                raise RegistrationError(f"The call sets {option}, which {role} does not take. Add that parameter.")
            return self.call(call, args if numbers else self.numbers_as_tensors(args))

        return adapted

    def _generate_binders(self) -> tuple[Callable[..., Args], Callable[..., tuple[Args, Any, bool]]]:
        """Write two functions with the op's own parameters: `inspect` would cost more than a kernel launch.

        `bind` returns `Args`. `describe` returns them with a key that holds all that is known of the call but the
        tensors' addresses and values, and whether any tensor requires a gradient. The key is None unless every
        tensor is an ordinary one.
        """
        plain, key, grad = [], [], []
        own = "_" * max(map(len, self.names))  # so that no parameter can hide the globals
        for place, parameter in enumerate(self.parameters):
            name, options = parameter.name, options_of(parameter.annotation)
            if Tensor in options:
                absent = f"{name} is None or " if types.NoneType in options else ""
                if place in self.number_or_tensor:
                    absent += f"{own}type({name}) in {own}numbers or "
                    key.append(f"{name} is None")
                plain.append(f"({absent}{own}type({name}) in {own}plain)")
                key += [f"{absent}{name}.{fact}" for fact in ("shape", "stride()", "dtype", "device")]
                grad.append(f"not ({absent}False) and {name}.requires_grad")
            elif all(option in _SCALAR_TYPES for option in options):
                # Python calls 0.0 equal to -0.0, and 1 to 1.0 and True.
                key.append(f"{name} or {own}repr({name})" if float in options else name)
                key += [f"{own}type({name})"] * (len({int, float, bool}.intersection(options)) > 1)
            else:
                plain.append("False")
        bare = inspect.Signature(
            [p.replace(annotation=Parameter.empty, default=Parameter.empty) for p in self.parameters]
        )
        args = f"({', '.join(self.names)},)"
        source = (
            f"def bind{bare}: return {args}\n"
            f"def describe{bare}:\n"
            f"    if {' and '.join(plain)}:\n"
            f"        {own}grad = {' or '.join(grad) or False}\n"
            f"        return {args}, ({', '.join([*key, f'{own}grad'])},), {own}grad\n"
            f"    return {args}, None, False\n"
        )
        scope: dict[str, Any] = {"__name__": __name__, f"{own}type": type, f"{own}repr": repr}
        scope |= {f"{own}plain": _PLAIN, f"{own}numbers": (int, float)}
        exec(source, scope)
        defaults = [p for p in self.parameters if p.default is not Parameter.empty]
        for binder in (scope["bind"], scope["describe"]):
            binder.__qualname__ = self.name  # so that Python's own TypeError names the op
            binder.__defaults__ = tuple(p.default for p in defaults if p.kind != Parameter.KEYWORD_ONLY)
            binder.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == Parameter.KEYWORD_ONLY}
        return scope["bind"], scope["describe"]
