"""Writing to a caller's `out`: which memory it may share."""

import functools

import torch

from dispatch.runtime.internals import read_address
from dispatch.runtime.view import has_one_batch_stride


def deliver(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def overlap(A: torch.Tensor, out: torch.Tensor, *, may_coincide: bool = True) -> bool:
    """Whether two tensors may share memory, other than as the same view of it if they `may_coincide`.

    By their addresses, because DLPack and NumPy make other storages of the same memory. That of `out` is taken first:
    if it is a lazy clone, that gives it memory of its own, and moves A too if they are views of one tensor.
    """
    distance = out.data_ptr() - read_address(A)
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
