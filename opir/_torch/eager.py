"""What an eager call asks of PyTorch: the modes in force, the device, the stream and quick allocation."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


dynamo_tracing = torch.compiler.is_dynamo_compiling
assert_later = torch._assert_async
function_mode_active = torch._C._is_torch_function_mode_enabled
no_function_modes = torch._C.DisableTorchFunction
autocast_active = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast
add_to_all = torch._foreach_add_
scaled_mm = torch._scaled_mm
is_autograd_view = Tensor._is_view
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
_dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing

# CPU builds lack these two, and never call them.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """`(shape, strides, dtype) -> Tensor` on the current device of this type, faster than `torch.empty`."""
    guards = torch._C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu  # type: ignore[attr-defined]


def transformed() -> bool:
    """Is a `torch.func` transform or forward-mode AD active? Only plain PyTorch has rules for those."""
    return _functorch_active() or forward_ad._current_level >= 0


def observed() -> bool:
    """Does a tracer or a transform need to see this call? It would miss a bare kernel launch."""
    return _dispatch_modes() > 0 or _jit_tracing() or _functorch_active() or forward_ad._current_level >= 0


def compiler_tracing() -> bool:
    """Is this thread traced by Dynamo or by `torch.export`? `is_compiling` also holds while another one compiles."""
    return dynamo_tracing() or (torch.compiler.is_compiling() and observed())


def autocast_state() -> Any:
    """False, or the dtype that autocast casts to on each kind of device."""
    return autocast_active() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Hide the block from tracers and fake modes."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def tracing_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def constant_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_while_tracing
def exporting() -> bool:
    """Is `torch.export` tracing? Asked in traced code, torch 2.11 says yes under every compile."""
    return torch.compiler.is_exporting()
