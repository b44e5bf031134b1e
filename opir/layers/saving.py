"""Making a converted transformers model save itself as a standard checkpoint."""

import functools
import inspect
from typing import Any

from torch import nn

writer: Any = None
"""Gives the function that does the saving. That needs transformers, so the top of the package sets this."""


def watch(model: nn.Module) -> None:
    """For each transformers model in `model`.

    Each gets a subclass of its class. A method in the instance would hold the model, which `del` would then not free.
    """
    module: Any
    for module in model.modules():
        kinds = {(kind.__module__, kind.__name__) for kind in type(module).__mro__}
        if ("transformers.modeling_utils", "PreTrainedModel") in kinds and (__name__, _Saves.__name__) not in kinds:
            module.__class__ = _saving_class(module.__class__)


class _Saves(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _saving_class(kind: Any) -> Any:
    """It has the names of `kind`, by which transformers looks a model up, and which it writes into the config."""

    @functools.wraps(kind.save_pretrained)
    def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = kind.save_pretrained.__get__(self)
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        return writer()(self, stock, arguments)

    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind, _Saves), names | {"save_pretrained": save_pretrained})


def _blank(kind: Any) -> Any:
    return object.__new__(_saving_class(kind))
