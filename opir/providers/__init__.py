"""How ops run. Importing this registers the built-in providers; their libraries load on first use."""

from opir.providers import cuda, triton

__all__ = ["cuda", "triton"]
