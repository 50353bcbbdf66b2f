"""`sizes=`: member b is its leading `sizes[b]` rows and columns. Nothing here reads a size on the host."""

import torch

Sizes = torch.Tensor | None
BAD_SIZE = -1  # the `info` of a member whose size is outside 0 to n


def is_bad(sizes: torch.Tensor, n: int) -> torch.Tensor:
    return (sizes < 0) | (sizes > n)


def within(sizes: torch.Tensor, n: int) -> torch.Tensor:
    """Which entries, of shape (..., n, n), belong to their member. None do if its size is bad."""
    rows = torch.arange(n, device=sizes.device) < sizes.masked_fill(is_bad(sizes, n), 0)[..., None]
    return rows[..., :, None] & rows[..., None, :]
