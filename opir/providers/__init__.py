"""How ops run. Importing this registers the built-in providers; their libraries load on first use."""

from opir.providers import adapters, cuda, triton

__all__ = ["adapters", "cuda", "triton"]
