"""The "torch" tier: `torch.linalg`, held to this library's rules for pivots and for the result's layout."""

import torch

from dispatch.ragged import BAD_SIZE, is_bad, within
from dispatch.runners import Results, Sizes


def factor_nothing(A: torch.Tensor, sizes: Sizes) -> Results:
    """For any tier, when A has no elements."""
    info = A.new_zeros(A.shape[:-2], dtype=torch.int32)
    return A.new_empty(A.shape), info if sizes is None else info.masked_fill(is_bad(sizes, A.shape[-1]), BAD_SIZE)


def torch_factor(A: torch.Tensor, sizes: Sizes, upper: bool) -> Results:
    if sizes is None:
        factor, info = factor_whole(A, upper)
        return factor.contiguous(), info
    n = A.shape[-1]
    padded = A.where(within(sizes, n), torch.eye(n, dtype=A.dtype, device=A.device)).contiguous()
    factor, info = factor_whole(padded, upper)
    return padded.copy_(factor), info.masked_fill(is_bad(sizes, n), BAD_SIZE)


def factor_whole(A: torch.Tensor, upper: bool) -> Results:
    factor, stopped_at = torch.linalg.cholesky_ex(A, upper=upper)
    if A.numel() == 0:
        return factor, torch.zeros_like(stopped_at)

    # LAPACK lets infinite and subnormal pivots pass, and some builds let NaN pass too.
    roots = factor.diagonal(dim1=-2, dim2=-1).real
    orders = torch.ones_like(roots, dtype=torch.int32).cumsum(-1)
    fails = ~(roots.isfinite() & (roots >= torch.finfo(roots.dtype).tiny ** 0.5)) | (orders == stopped_at[..., None])
    return factor, torch.where(fails.any(-1), fails.int().argmax(-1) + 1, 0).int()
