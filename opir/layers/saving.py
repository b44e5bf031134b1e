"""Making a converted transformers model save itself as a standard checkpoint."""

import functools
import inspect
from typing import Any

from torch import nn

writer: Any = None
"""Gives the function that does the saving. That needs transformers, so the top of the package sets this."""


def watch(model: nn.Module) -> None:
    """Make each transformers model within `model` save itself as a standard checkpoint.

    Each gets a subclass of its class. A method in the instance would hold the model, which `del` would then not free.
    """
    module: Any
    for module in model.modules():
        kinds = {(kind.__module__, kind.__name__) for kind in type(module).__mro__}
        if ("transformers.modeling_utils", "PreTrainedModel") in kinds and (__name__, _Saves.__name__) not in kinds:
            module.__class__ = _saving_class(module.__class__)


class _Saves(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> Any:
        if _Saves not in type(self).__bases__:  # other code has derived a class from this one
            return super().__reduce_ex__(protocol)
        return _blank, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _saving_class(kind: Any) -> Any:
    """It has the names of `kind`, by which transformers looks a model up, and which it writes into the config."""

    @functools.wraps(kind.save_pretrained)
    def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = kind.save_pretrained.__get__(self)
        arguments = _by_name(kind, self, args, kwargs)
        return writer()(self, lambda save_directory, **rest: stock(save_directory, **rest), arguments)

    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind, _Saves), names | {"save_pretrained": save_pretrained})


def _by_name(kind: type, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A model's own method may give the folder another name, or pass `*args` on to that of a base class."""
    methods = (vars(base)["save_pretrained"] for base in kind.__mro__ if "save_pretrained" in vars(base))
    signatures = (inspect.signature(method.__get__(model)) for method in methods)
    signature = next(own for own in signatures if _names_its_arguments(own))
    arguments = dict(signature.bind(*args, **kwargs).arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name, {})
    return {"save_directory": arguments.pop(next(iter(signature.parameters)))} | arguments


def _names_its_arguments(signature: inspect.Signature) -> bool:
    return all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in signature.parameters.values())


def _blank(kind: Any) -> Any:
    return object.__new__(_saving_class(kind))
