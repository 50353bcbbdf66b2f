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
        return factor_whole(A, upper)
    n = A.shape[-1]
    inside, identity = within(sizes, n), torch.eye(n, dtype=A.dtype, device=A.device)
    factor, info = factor_whole(A.where(inside, identity), upper)
    return factor.where(inside, identity), info.masked_fill(is_bad(sizes, n), BAD_SIZE)


def factor_whole(A: torch.Tensor, upper: bool) -> Results:
    factor, stopped_at = torch.linalg.cholesky_ex(A, upper=upper)
    if A.numel() == 0:
        return factor.contiguous(), torch.zeros_like(stopped_at)

    # LAPACK lets infinite and subnormal pivots pass, and some builds let NaN pass too.
    roots = factor.diagonal(dim1=-2, dim2=-1).real
    orders = torch.ones_like(roots, dtype=torch.int32).cumsum(-1)
    fails = ~(roots.isfinite() & (roots >= torch.finfo(roots.dtype).tiny ** 0.5)) | (orders == stopped_at[..., None])
    return factor.contiguous(), torch.where(fails.any(-1), fails.int().argmax(-1) + 1, 0).int()
