"""Whether a kernel may simply read and write a tensor's memory, or torch's dispatcher has to see the call.

Also which memory a caller's `out` may share.
"""

import functools

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from dispatch.runtime import internals
from dispatch.runtime.program import has_one_batch_stride

ORDINARY = (torch.Tensor, torch.nn.Parameter)


def are_plain(*tensors: torch.Tensor | None) -> bool:
    """Their memory holds their values, and no tracer, mode or `torch.func` transform would miss a raw launch.

    Without tensors it asks just the second half, which is about the thread.
    """
    if is_dynamo_compiling() or internals.dispatch_modes() or internals.in_dispatch_mode():
        return False
    if internals.is_tracing() or internals.transforms_active():
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in ORDINARY
            or not internals.has_storage(tensor)
            or tensor.is_neg()
            or internals.is_zero_tensor(tensor)
        ):
            return False
    return True


def any_tracked(*tensors: torch.Tensor | None) -> bool:
    """Whether backward mode, forward mode or a `torch.func` transform would notice a kernel's raw writes."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    if internals.transforms_active():
        return True
    return in_dual_level() and any(tensor is not None and has_tangent(tensor) for tensor in tensors)


def in_dual_level() -> bool:
    return getattr(forward_ad, internals.DUAL_LEVEL, 0) >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    """Slower than `any_tracked`, but right in a captured graph too, which enters the one dual level unannounced."""
    return internals.unpack_dual(tensor, 0)[1] is not None


def are_final(*tensors: torch.Tensor | None) -> bool:
    """Whether they are plain, and nothing computed from them will be differentiated."""
    return are_plain(*tensors) and not any_tracked(*tensors)


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None or out is result:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def overlap(A: torch.Tensor, out: torch.Tensor, *, may_coincide: bool = True) -> bool:
    """Whether two tensors may share memory, other than as the same view of it if they `may_coincide`.

    By their addresses, because DLPack and NumPy make other storages of the same memory. That of `out` is taken first:
    if it is a lazy clone, that gives it memory of its own, and moves A too if they are views of one tensor.
    """
    distance = out.data_ptr() - internals.read_address(A)
    if distance == 0 and may_coincide and A.stride() == out.stride() and A.shape == out.shape:
        return False
    earlier = A if distance >= 0 else out
    return abs(distance) < extent(earlier.shape, earlier.stride()) * earlier.element_size()


def takes_result(inputs: tuple[torch.Tensor, ...], out: torch.Tensor) -> bool:
    """Whether kernels can write straight to `out`. They can replace their last input, but no other."""
    overlaps = overlap(inputs[-1], out) or any(overlap(each, out, may_coincide=False) for each in inputs[:-1])
    return not overlaps and has_one_batch_stride(out)


@functools.lru_cache(maxsize=1024)
def extent(shape: torch.Size, strides: tuple[int, ...]) -> int:
    """In elements, from the first to one past the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has elements, and no gaps between them."""
    return 0 < tensor.numel() == extent(tensor.shape, tensor.stride())


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
