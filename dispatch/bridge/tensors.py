"""Whether a kernel may simply read and write a tensor's memory, or torch's dispatcher has to see the call."""

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from dispatch.runtime.internals import (
    DUAL_LEVEL,
    dispatch_modes,
    has_storage,
    in_dispatch_mode,
    is_tracing,
    is_zero_tensor,
    transforms_active,
    unpack_dual,
)

ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_plain(tensor: torch.Tensor) -> bool:
    """Its memory holds its values, and no tracer, mode or `torch.func` transform would miss a raw launch."""
    return (
        not is_dynamo_compiling()
        and type(tensor) in ORDINARY
        and not (dispatch_modes() or in_dispatch_mode() or is_tracing() or transforms_active())
        and has_storage(tensor)
        and not (tensor.is_neg() or is_zero_tensor(tensor))
    )


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether backward mode, forward mode or a `torch.func` transform would notice a kernel's raw writes."""
    if transforms_active() or (tensor.requires_grad and torch.is_grad_enabled()):
        return True
    return getattr(forward_ad, DUAL_LEVEL, 0) >= 0 and has_tangent(tensor)


def has_tangent(tensor: torch.Tensor) -> bool:
    """Slower than `is_tracked`, but right in a captured graph too, which enters the one dual level unannounced."""
    return unpack_dual(tensor, 0)[1] is not None


def are_final(*tensors: torch.Tensor) -> bool:
    """Whether they are plain, and nothing computed from them will be differentiated."""
    return all(is_plain(tensor) and not is_tracked(tensor) for tensor in tensors)
