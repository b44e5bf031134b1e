"""Other libraries' kernels as providers. Each is registered when first named, and imports its library when asked."""

import functools
import importlib

from opir.dispatch import plugins


def _register(name: str) -> None:
    importlib.import_module(f"{__name__}.{name}").register()


for _name in ("liger", "flashinfer", "vllm"):
    plugins.offer_adapter(_name, functools.partial(_register, _name))
