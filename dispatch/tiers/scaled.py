"""Large float32 solves with a factor U = Lᵀ, whose products run in split fp16 at the factorization's rate.

Diagonal blocks are still solved by substitution. Each finished block of the solution is then copied to a sheet (see
`triton_kernels.cholesky.sheets`), from which all later products read it. With D the sizes of L's rows, U D⁻¹ and D X
are in units in which A's diagonal is about 1, and have the same product as U and X.

That makes an inverse the same in any units, but not a gradient, whose G is in whatever units the loss has. Where L's
rows differ widely in size, the entries that are smallest in those units can be the gradient's largest. The host cannot
know that without waiting. So each product of a gradient is launched twice, and one of the two does nothing.
"""

from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from dispatch.runtime.program import Launch
from dispatch.tiers.blocked import Triangle, halves, width
from dispatch.tiers.portable import Portable
from triton_kernels.cholesky.diagonal_tiles import launch_add_diagonal_tiles
from triton_kernels.cholesky.identity import launch_upper_identity
from triton_kernels.cholesky.product import launch_product
from triton_kernels.cholesky.sheet_product import SheetProduct, Terms
from triton_kernels.cholesky.sheets import Sheets, launch_compare_scales, launch_row_scales, launch_split, tiles_of
from triton_kernels.cholesky.update import launch_update

UNSCALED_TILE = 64

Scales = tuple[Tensor, Tensor]  # for a matrix's rows, and for its columns


class ScaledFactor:
    """U lies in the first of `count` sheets, and the other operand in the last."""

    def __init__(self, tier: Portable, U: Tensor, count: int) -> None:
        self.tier, self.U, self.sheets, self.other = tier, U, Sheets.like(U, count), count - 1
        self.batch, self.all = U.shape[0], slice(0, U.shape[1])
        self.unscaled: Tensor | None = None  # nonzero for each member that the products of sheets skip
        self.leaf_rows = tier.config.leaf_rows * (2 if self.batch * U.shape[1] <= tier.config.few_rows else 1)

    def prepare(self) -> Iterator[Launch]:
        yield launch_row_scales(self.U, self.sheets)
        yield self.split_triangle(self.U, (self.sheets.ones, self.sheets.reciprocals), 0)

    def split_triangle(self, M: Tensor, scales: Scales, sheet: int) -> Launch:
        return launch_split(M, scales, self.sheets, sheet, tiles_of(self.all, self.all), upper=True)

    def triangle_product(self, C: Tensor, scales: Scales, part: str) -> Launch:
        """The other sheet times the first one's transpose. Both are upper triangular."""
        block = tiles_of(self.all, self.all)
        terms = Terms(self.other * self.batch, 0, 0, block.across, 0)
        return self.tier.sheet_product(SheetProduct(C, block, self.sheets, terms, scales, part, self.unscaled))

    def update(self, X: Tensor, top: slice, bottom: slice, upper_b: bool) -> Iterator[Launch]:
        """X[top] := X[top] - U[top, bottom] X[bottom]"""
        live, summed = slice(bottom.start if upper_b else 0, self.all.stop), tiles_of(bottom, bottom)
        terms = Terms(0, self.other * self.batch, summed.top, summed.top + summed.down, int(upper_b))
        scales = self.sheets.ones, self.sheets.ones if upper_b else self.sheets.reciprocals
        product = SheetProduct(X, tiles_of(top, live), self.sheets, terms, scales, "subtracted", self.unscaled)
        yield self.tier.sheet_product(product)

    def solve(self, X: Tensor, rows: slice, upper_b: bool) -> Iterator[Launch]:
        """X := U⁻¹ X in these rows, as in `solve_blocked`. With `upper_b` X is upper triangular, and its columns have
        no units. Otherwise column j is in those of 1 / D[j].
        """
        sheets, n = self.sheets, self.all.stop
        if width(rows) <= self.leaf_rows:
            live = slice(rows.start if upper_b else 0, n)
            block, form = X[:, rows, live], Triangle(upper=True, upper_b=upper_b)
            yield from self.tier.triangular(self.U[:, rows, rows], block, block, form)
            if rows.start > 0:
                scales = sheets.ones if upper_b else sheets.sizes, sheets.sizes
                yield launch_split(X.mT, scales, sheets, self.other, tiles_of(live, rows), upper=False)
            return
        top, bottom = halves(rows)
        yield from self.solve(X, bottom, upper_b)
        yield from self.update(X, top, bottom, upper_b)
        yield from self.solve(X, top, upper_b)


class GuardedFactor(ScaledFactor):
    """Members whose rows are not alike in size get the portable tier's unscaled products.

    Those take `unscaled` as the sizes of a ragged batch. It is 0 for all the other members, which they thus skip.
    """

    def __init__(self, tier: Portable, U: Tensor) -> None:
        super().__init__(tier, U, 2)
        self.unscaled: Tensor = U.new_empty(self.batch, dtype=torch.int64)

    def prepare(self) -> Iterator[Launch]:
        yield from super().prepare()
        yield launch_compare_scales(self.sheets, self.unscaled, self.all.stop)

    def update(self, X: Tensor, top: slice, bottom: slice, upper_b: bool) -> Iterator[Launch]:
        yield from super().update(X, top, bottom, upper_b)
        live = slice(bottom.start if upper_b else 0, self.all.stop)
        C, skip, first = X[:, top, live], "below B" if upper_b else "", self.all.stop - width(top)
        operands = self.U[:, top, bottom], X[:, bottom, live]
        yield launch_update(C, C, *operands, UNSCALED_TILE, self.tier.dot_arithmetic, skip, self.unscaled, first)


def scaled_inverse(tier: Portable, U: Tensor, Z: Tensor) -> Generator[Launch, None, Tensor]:
    """U V = I,  Z := V Vᵀ.  Vᵀ is lower triangular, so it fits in U's sheet.

    Returns V, which far below its diagonal is unwritten.
    """
    factor, V = ScaledFactor(tier, U, 1), Z.new_empty(Z.shape).mT
    sheets = factor.sheets
    yield launch_upper_identity(V, factor.leaf_rows)
    yield from factor.prepare()
    yield from factor.solve(V, factor.all, upper_b=True)
    yield factor.split_triangle(V, (sheets.sizes, sheets.ones), 0)
    yield factor.triangle_product(Z, (sheets.reciprocals, sheets.reciprocals), "mirrored")
    yield launch_add_diagonal_tiles(Z, V, tier.dot_arithmetic)
    return V


def scaled_half_gradient(tier: Portable, U: Tensor, G: Tensor, M: Tensor) -> Iterator[Launch]:
    """M := U⁻¹ Φ U⁻ᵀ, where Φ is the lower triangle of U G with its diagonal halved."""
    factor = GuardedFactor(tier, U)
    sheets = factor.sheets
    yield from factor.prepare()
    yield factor.split_triangle(G.mT, (sheets.ones, sheets.sizes), 1)
    yield factor.triangle_product(M.mT, (sheets.ones, sheets.ones), "halved")
    yield launch_product(M, U, G, 1.0, "halved", True, UNSCALED_TILE, tier.dot_arithmetic, factor.unscaled)
    yield from factor.solve(M.mT, factor.all, upper_b=True)
    yield from factor.solve(M, factor.all, upper_b=False)
