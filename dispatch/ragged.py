"""`sizes=`: member b is its leading `sizes[b]` rows and columns. Nothing here reads a size on the host."""

import torch

from dispatch.internals import read_address
from dispatch.problem import ALIGNMENT

BAD_SIZE = -1  # the `info` of a member whose size is outside 0 to n


def is_bad(sizes: torch.Tensor, n: int) -> torch.Tensor:
    return (sizes < 0) | (sizes > n)


def within(sizes: torch.Tensor, n: int) -> torch.Tensor:
    """Which entries, of shape (..., n, n), belong to their member. None do if its size is bad."""
    rows = torch.arange(n, device=sizes.device) < sizes.masked_fill(is_bad(sizes, n), 0)[..., None]
    return rows[..., :, None] & rows[..., None, :]


def as_kernels_take(sizes: torch.Tensor) -> torch.Tensor:
    """Contiguous, aligned int64, so that there is one compiled form. Anything else is copied."""
    if sizes.dtype is torch.int64 and sizes.is_contiguous() and read_address(sizes) % ALIGNMENT == 0:
        return sizes
    return sizes.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
