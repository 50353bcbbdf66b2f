"""Writing to a caller's `out`: which memory it may share, and telling torch of the write."""

import functools

import torch

increment_version = torch._C._increment_version
shares_storage = vars(torch._C)["_is_alias_of"]  # comparing storages would first make a Python object of each


def deliver(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def overlap(A: torch.Tensor, out: torch.Tensor, *, may_coincide: bool = True) -> bool:
    """Whether two tensors may share memory, other than as the same view of it if they `may_coincide`.

    By their addresses, because DLPack and NumPy make other storages of the same memory.
    """
    distance = out.data_ptr() - A.data_ptr()
    if distance == 0 and may_coincide and A.stride() == out.stride() and A.shape == out.shape:
        return False
    earlier = A if distance >= 0 else out
    return abs(distance) < extent(earlier.shape, earlier.stride()) * earlier.element_size()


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
