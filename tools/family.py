"""The benchmark's pivoted factorizations and updates, and one row of their report.

torch has neither. So each is timed beside what a torch user does today, which is the row's "baseline".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dispatch
from tools.matrices import minus_product, promised_error
from tools.steps import what_ran
from tools.timing import microseconds, timing_inputs


class Pivoted(NamedTuple):
    batch: int
    n: int
    rank: int


class Update(NamedTuple):
    batch: int
    n: int
    k: int


PIVOTED = [
    Pivoted(1, 7372, 15),
    Pivoted(1, 7372, 100),
    Pivoted(64, 512, 32),
    Pivoted(4096, 32, 32),
    Pivoted(256, 128, 128),
    Pivoted(1, 4096, 4096),
]
UPDATES = [
    Update(262144, 6, 3),
    Update(16384, 12, 12),
    Update(1024, 64, 4),
    Update(1, 512, 1),
    Update(1, 4096, 1),
    Update(1, 4096, 16),
]
FAMILY_SUITES: dict[str, Sequence[Pivoted | Update]] = {"pivoted": PIVOTED, "updates": UPDATES}


def by_qr(L: Tensor, V: Tensor) -> Tensor:
    """The update of a square-root Kalman filter. The signs of its columns are arbitrary."""
    return torch.linalg.qr(torch.cat([L, V], -1).mT, mode="r").R.mT


def update_errors(L: Tensor, V: Tensor, M: Tensor, downdate: bool = False) -> Tensor:
    """E of each member of M for L Lᵀ ± V Vᵀ, which is never rounded. A downdate's units are those of L Lᵀ."""
    L, V = L.expand_as(M), V.expand(*M.shape[:-1], -1)
    left, right = torch.cat([L, -V if downdate else V, -M], -1), torch.cat([L, V, M], -1)
    unit = (L if downdate else torch.cat([L, V], -1)).double().norm(dim=-1, keepdim=True)
    missed = minus_product(torch.zeros_like(M), left, right.mT) / unit / unit.mT
    return missed.abs().amax((-2, -1)) / torch.finfo(M.dtype).eps


def update_error(L: Tensor, V: Tensor, M: Tensor, downdate: bool = False) -> float:
    return update_errors(L, V, M, downdate).max().item()


def pivoted_errors(A: Tensor, L: Tensor, pivots: Tensor) -> Tensor:
    """E of each member over the chosen rows, which L Lᵀ reproduces at any rank."""
    rows, unit = pivots.where(pivots >= 0, pivots[..., :1])[..., None], A.diagonal(0, -2, -1).double().sqrt()[..., None]
    missed = minus_product(A.take_along_dim(rows, -2), L.take_along_dim(rows, -2), L.mT)
    return (missed / unit.take_along_dim(rows, -2) / unit.mT).abs().amax((-2, -1)) / torch.finfo(A.dtype).eps


def pivoted_error(A: Tensor, L: Tensor, pivots: Tensor) -> float:
    return pivoted_errors(A, L, pivots).max().item()


def measure_pivoted(case: Pivoted, dtype: torch.dtype, device: torch.device, tier: str | None) -> dict[str, Any]:
    """Below full rank the baseline is linear_operator's loop. At full rank it is torch's factor without pivoting."""
    batch, n, rank = case
    inputs = timing_inputs(batch, n, dtype, device)
    A, order = inputs[0], torch.arange(n, device=device).expand(batch, n)

    def theirs(A: Tensor) -> tuple[Tensor, Tensor]:
        if rank == n:
            return torch.linalg.cholesky_ex(A).L, order
        import linear_operator

        L, pivots = linear_operator.pivoted_cholesky(A, rank, error_tol=0, return_pivots=True)
        return L, pivots[..., :rank]

    with dispatch.use_tier(tier), dispatch.recording() as records:
        us = microseconds(lambda A: dispatch.pivoted_cholesky(A, max_rank=rank), inputs)
        error = pivoted_error(A, *dispatch.pivoted_cholesky(A, max_rank=rank)[:2])
    row = dict(
        step="pivoted", batch=batch, n=n, columns=rank, baseline="cholesky_ex" if rank == n else "linear_operator"
    )
    times = dict(us=us, torch_us=microseconds(theirs, inputs[: None if rank == n else 1], 3))
    return finished(row | times | dict(error=error, torch_error=pivoted_error(A, *theirs(A))), inputs, records, tier)


def measure_update(case: Update, dtype: torch.dtype, device: torch.device, tier: str | None) -> dict[str, Any]:
    batch, n, k = case
    matrices = timing_inputs(batch, n, dtype, device)
    inputs = [torch.linalg.cholesky_ex(A).L.contiguous() for A in matrices]
    L, generator = inputs[0], torch.Generator(device).manual_seed(0)
    V = torch.randn(batch, n, k, dtype=dtype, device=device, generator=generator)
    with dispatch.use_tier(tier), dispatch.recording() as records:
        us = microseconds(lambda L: dispatch.cholesky_update_ex(L, V), inputs)
        error = update_error(L, V, dispatch.cholesky_update_ex(L, V).L)
    row = dict(step="update", batch=batch, n=n, columns=k, baseline="qr")
    times = dict(us=us, torch_us=microseconds(lambda L: by_qr(L, V), inputs[:2], 3))
    return finished(
        row | times | dict(error=error, torch_error=update_error(L, V, by_qr(L, V))), matrices, records, tier
    )


def finished(
    row: dict[str, Any], matrices: list[Tensor], records: list[dispatch.Record], tier: str | None
) -> dict[str, Any]:
    """Adds our own `cholesky_ex` of that shape as the peer, and the promises that the row broke."""
    expected, bound = dispatch.explain(matrices[0], tier=tier).tier, promised_error(matrices[0], row["torch_error"])
    row |= what_ran(records) | dict(speedup=row["torch_us"] / row["us"], peer="dispatch.cholesky_ex")
    row["peer_us"] = microseconds(lambda A: dispatch.cholesky_ex(A, tier=tier), matrices)
    kept = {
        f"E is {row['error']:.1f}, above the promised {bound:.1f}": row["error"] <= bound,
        f"a call did not run on the {expected} tier": row["tier"] == expected,
    }
    return row | {"faults": [fault for fault, holds in kept.items() if not holds]}
