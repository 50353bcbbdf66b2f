"""Search the hard families for the input that comes nearest to breaking an accuracy promise. Exits 1 if one does."""

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import dispatch
from dispatch.tiers import TIERS
from tools.bench import parse_shape
from tools.family import pivoted_errors, update_errors
from tools.hard_matrices import HARD_FAMILIES, hard_batch
from tools.matrices import errors, normwise_residuals, promised_error, promised_residual, residuals
from tools.measure import Shape
from tools.timing import default_device

# Each kernel at the largest order that it takes, and where the promise leaves least room.
SHAPES = [
    (256, 8), (256, 16), (256, 32), (2048, 40), (256, 64), (2048, 64), (256, 128), (300, 144), (64, 256), (48, 512),
    (96, 512), (64, 640), (12, 1024), (48, 1024), (3, 2048), (12, 2048), (4, 4096), (2, 8192),
]  # fmt: skip
COLUMNS = (2, 64)  # for the kernels that take few, and many
RANKS = (1, 4, 16, 100)  # of updates
# If A or its factor has entries that vanish beside their row, R is bounded only for a triangle. These families do.
NORMWISE_ONLY = ("decay", "integers")
TINY = 2.0**-28  # of its row's norm. A complex member with such an entry is let off too; a real one is not


class Finding(NamedTuple):
    measure: str
    value: float
    bound: float
    family: str
    n: int
    parameters: dict[str, object]

    @property
    def share(self) -> float:
        """Of the bound. NaN is the worst of all."""
        return math.inf if math.isnan(self.value) else self.value / self.bound


def right_hand_sides(A: torch.Tensor, columns: int, seed: int) -> torch.Tensor:
    """Every other column is constant, so that its updates have one sign too."""
    generator = torch.Generator(A.device).manual_seed(seed)
    B = torch.randn((*A.shape[:-1], columns), dtype=A.dtype, device=A.device, generator=generator)
    B[..., ::2] = 1 + B[..., :1, ::2].abs() / 64
    return B


def has_tiny_entries(A: torch.Tensor, L: torch.Tensor) -> torch.Tensor:
    """For each member. Zeros count too, but for those above L's diagonal."""
    in_A, in_L = (each.abs() < TINY * each.norm(dim=-1, keepdim=True) for each in (A, L))
    return (in_A | in_L.tril()).flatten(-2).any(-1)


def measures(A: torch.Tensor, family: str, seed: int) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each measure's name, and its value for each member: ours, and torch's. Ours is 0 where nothing is promised."""
    ours, record = dispatch.cholesky(A), dispatch.last_record()
    theirs = torch.linalg.cholesky_ex(A).L
    yield "E", errors(A, ours), errors(A, theirs)
    if not A.is_complex():
        yield from family_measures(A, ours, errors(A, theirs))
    # The manual's limit on long sums.
    if (family, A.dtype, record and record.tier) != ("spike", torch.float64, "gluon"):
        yield from solve_measures(A, ours, theirs, family, seed)


def solve_measures(
    A: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor, family: str, seed: int
) -> Iterator[tuple]:
    """From A and the two factors of it."""
    exempt = (has_tiny_entries(A, theirs) & A.is_complex()) | (family in NORMWISE_ONLY)

    def of_A(name: str, X: torch.Tensor, Y: torch.Tensor, B: torch.Tensor) -> Iterator[tuple]:
        yield f"N of {name}", normwise_residuals(A, X, B), normwise_residuals(A, Y, B)
        yield f"R of {name}", residuals(A, X, B).masked_fill(exempt, 0), residuals(A, Y, B)

    for columns in COLUMNS:
        B = right_hand_sides(A, columns, seed)
        yield from of_A("solve", dispatch.solve(A, B), torch.cholesky_solve(B, theirs), B)
        for T, upper in ((ours, False), (ours.mT, True)):
            solvers: tuple[Callable[..., torch.Tensor], ...] = dispatch.solve_triangular, torch.linalg.solve_triangular
            X, Y = (solver(T, B, upper=upper) for solver in solvers)
            yield "R of solve_triangular", residuals(T, X, B), residuals(T, Y, B)
        B = A[..., -columns:].contiguous()  # so X is nearly all zeros, and only N is promised
        X, Y = dispatch.solve(A, B), torch.cholesky_solve(B, theirs)
        yield "N of solve", normwise_residuals(A, X, B), normwise_residuals(A, Y, B)
    identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
    yield from of_A("the inverse", dispatch.cholesky_inverse(ours), torch.cholesky_inverse(theirs), identity)


def family_measures(A: torch.Tensor, L: torch.Tensor, torchs: torch.Tensor) -> Iterator[tuple]:
    """These have the factor's promise. An update puts L's first columns back into the factor of the rest."""
    yield "E of pivoted_cholesky", pivoted_errors(A, *dispatch.pivoted_cholesky(A)[:2]), torchs
    for k in (k for k in RANKS if k < A.shape[-1]):
        rest, V = L[:, k:, k:], L[:, k:, :k]
        whole = dispatch.cholesky_update(rest, V)
        yield "E of an update", update_errors(rest, V, whole), torchs
        yield (
            "E of a downdate",
            update_errors(whole, V, dispatch.cholesky_update(whole, V, downdate=True), True),
            torchs,
        )


def findings(
    shape: Shape, dtype: torch.dtype, device: torch.device, seed: int, families: Iterable[str]
) -> Iterator[Finding]:
    for family in families:
        A, drawn = hard_batch(family, *shape, dtype, device, seed)
        for measure, ours, theirs in measures(A, family, seed):
            for value, torchs, parameters in zip(ours.tolist(), theirs.tolist(), drawn, strict=True):
                bound = promised_error(A, torchs) if measure.startswith("E") else promised_residual(torchs)
                yield Finding(measure, value, bound, family, shape[1], parameters)


def search(
    shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, seed: int = 0,
    families: Iterable[str] = HARD_FAMILIES,
) -> list[Finding]:  # fmt: skip
    """The worst finding for each measure and order, on the tier in use."""
    worst: dict[tuple[str, int], Finding] = {}
    for shape in shapes:
        for found in findings(shape, dtype, device, seed, families):
            key = found.measure, found.n
            worst[key] = max(worst.get(key, found), found, key=lambda each: each.share)
    return [worst[key] for key in sorted(worst)]


def show(worst: list[Finding]) -> None:
    table = Table("Measure", "n", "Worst", "Bound", "Family", "Parameters", box=box.SIMPLE)
    for found in worst:
        drawn = ", ".join(f"{name}={value:.6g}" for name, value in found.parameters.items())
        cells = found.measure, str(found.n), f"{found.value:.1f}", f"{found.bound:.1f}", found.family, drawn
        table.add_row(*cells, style="red" if found.share > 1 else None)
    Console(width=140).print(table)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=parse_shape, action="append", help="draws x n, like 64x256; repeatable")
    parser.add_argument("--tier", choices=TIERS, help="pin a tier")
    parser.add_argument("--dtype", choices=("float32", "float64", "complex64", "complex128"), default="float32")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if not options.shape and not torch.cuda.is_available():
        parser.error("the search is sized for a GPU, and there is none. Name a small shape, like --shape 8x64.")
    try:
        with dispatch.use_tier(options.tier):
            worst = search(options.shape or SHAPES, getattr(torch, options.dtype), default_device(), options.seed)
    except dispatch.TierUnavailable as error:
        parser.error(str(error))
    show(worst)
    return 1 if any(found.share > 1 for found in worst) else 0


if __name__ == "__main__":
    raise SystemExit(main())
