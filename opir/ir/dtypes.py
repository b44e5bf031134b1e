"""The groups of dtypes that ops, passes and kernels tell apart."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
"""Those that kernels take."""
ALL_FLOATS = (*FLOATS, torch.float64)
"""Those that ops take, so that each can be its own reference in float64."""


def has_fp8(device: torch.device) -> bool:
    """Is it a GPU that multiplies fp8 numbers?"""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)
