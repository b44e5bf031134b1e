"""CUDA graphs: one memory pool for each device, recordings in it, and the choice among them for each call."""

from opir.runtime.cudagraphs.runner import CUDAGraphRunner

__all__ = ["CUDAGraphRunner"]
