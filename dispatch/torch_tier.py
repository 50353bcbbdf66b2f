"""The "torch" tier: `torch.linalg`, held to this library's rules for pivots and for the result's layout."""

import torch


def torch_factor(A: torch.Tensor, upper: bool) -> tuple[torch.Tensor, torch.Tensor]:
    factor, stopped_at = torch.linalg.cholesky_ex(A, upper=upper)
    if A.numel() == 0:
        return factor.contiguous(), torch.zeros_like(stopped_at)

    # LAPACK lets infinite and subnormal pivots pass, and some builds let NaN pass too.
    roots = factor.diagonal(dim1=-2, dim2=-1).real
    orders = torch.ones_like(roots, dtype=torch.int32).cumsum(-1)
    fails = ~(roots.isfinite() & (roots >= torch.finfo(roots.dtype).tiny ** 0.5)) | (orders == stopped_at[..., None])
    return factor.contiguous(), torch.where(fails.any(-1), fails.int().argmax(-1) + 1, 0).int()
