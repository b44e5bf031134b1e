"""Making a converted transformers model save itself as a standard checkpoint."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

writer: Any = None
"""Gives the function that does the saving. That needs transformers, so the top of the package sets this."""


def watch(model: nn.Module, origin: dict[str, Any] | None = None) -> None:
    """For each transformers model in `model`. `origin` is the `quantization_config` that it was loaded with."""
    for module in model.modules():
        kinds = {(kind.__module__, kind.__name__) for kind in type(module).__mro__}
        if ("transformers.modeling_utils", "PreTrainedModel") in kinds:
            vars(module).setdefault("save_pretrained", _SavePretrained(module, origin))


class _SavePretrained:
    """Stands in for one instance's `save_pretrained`."""

    def __init__(self, model: Any, origin: dict[str, Any] | None) -> None:
        self.model, self.origin = model, origin

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock method. `inspect.signature` looks for it under this name."""
        return types.MethodType(type(self.model).save_pretrained, self.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        return writer()(self.model, self.origin, arguments)
