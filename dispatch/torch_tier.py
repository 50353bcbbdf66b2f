"""The "torch" tier: `torch.linalg`, held to this library's rule for pivots."""

import torch


def run_torch(source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, upper: bool) -> None:
    result, stopped_at = torch.linalg.cholesky_ex(source, upper=upper)
    factor.copy_(result)

    # LAPACK lets infinite and subnormal pivots pass, and some builds let NaN pass too.
    roots = result.diagonal(dim1=-2, dim2=-1).real
    orders = torch.arange(1, roots.shape[-1] + 1, device=source.device)
    fails = ~(roots.isfinite() & (roots >= torch.finfo(roots.dtype).tiny ** 0.5)) | (orders == stopped_at[..., None])
    info.copy_(torch.where(fails.any(-1), fails.int().argmax(-1) + 1, 0))
