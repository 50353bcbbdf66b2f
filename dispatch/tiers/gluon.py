"""The same primitives on the Gluon kernels. The portable ones keep the steps in which they are as fast.

The tables at the end choose the kernels, so another architecture is one more row.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
import triton
from torch import Tensor

from dispatch.runtime.capabilities import SHARED_MEMORY
from dispatch.runtime.program import Launch, reserving
from dispatch.tiers import tuning
from dispatch.tiers.blocked import Triangle, factor_blocked, width
from dispatch.tiers.configs import LARGEST_TINY, Batches, GluonConfig, PivotConfig, Setup, arithmetic_for
from dispatch.tiers.portable import Portable
from gluon_kernels.factor.cta_local import launch_cta_local
from gluon_kernels.factor.lane_local import launch_lane_local
from gluon_kernels.factor.pivoted_columns import MOST_CTAS, ROWS, launch_pivoted_columns
from gluon_kernels.factor.prepare import Scratch, launch_prepare, scratch_for
from gluon_kernels.factor.ryuko_panel import launch_panel
from gluon_kernels.factor.split_update import launch_split_update
from gluon_kernels.factor.warp_local import launch_warp_local
from gluon_kernels.factor.warp_tiled import launch_warp_tiled, triangle_bytes
from gluon_kernels.hopper.hopper_panel import launch_hopper_panel
from gluon_kernels.hopper.hopper_product import launch_hopper_product
from gluon_kernels.hopper.hopper_sheet_product import launch_hopper_sheet_product
from gluon_kernels.hopper.hopper_update import launch_hopper_update
from gluon_kernels.solve.chains import Flags
from gluon_kernels.solve.tile_gradient import launch_tile_gradient
from gluon_kernels.solve.tile_product import Product, launch_tile_product
from gluon_kernels.solve.tile_solve import launch_tile_solve
from gluon_kernels.solve.vector_solve import launch_vector_solve
from gluon_kernels.solve.warp_gaussian import launch_warp_gaussian
from gluon_kernels.solve.warp_solve import launch_warp_solve
from gluon_kernels.sync.schedule import COUNTER_STRIDE
from gluon_kernels.tile.strided import Operands
from triton_kernels.cholesky.packed import Packed
from triton_kernels.cholesky.packed_update import launch_packed_update
from triton_kernels.cholesky.pivoted import Pivoting
from triton_kernels.cholesky.sheet_product import SheetProduct

LARGEST_LANE_LOCAL = {torch.float32: 8, torch.float64: 4}
LARGEST_WARP_LOCAL = {torch.float32: 64, torch.float64: 32}
OPERAND_BYTES = {"full": 4, "fast": 2, "coarse": 1}  # that a float32 update reads for an entry of L
# Shared memory that a CTA reserves to keep others off an SM of 228 KiB. Neighbours slow the pivots, on which all wait.
ONE_A_SM = 120 << 10
FOUR_A_SM = 48 << 10  # a warp for each scheduler
# Six, five or four CTAs of these sizes fit an SM, and take at most 196 KiB. That doubles what is left as L1, through
# which asynchronous copies of less than 16 bytes must pass.
ROOM_FOR_L1 = (32_384, 38 << 10, 47 << 10)

Table = list[tuple[Callable[..., bool], Callable[..., Any]]]  # each row is a requirement and a launcher


def first_fit(table: Table, *arguments: Any) -> Callable[..., Any]:
    return next(launcher for requirement, launcher in table if requirement(*arguments))


def otherwise(*_: Any) -> bool:
    return True


class Gluon(Portable):
    solves_in_one_launch = True

    def __init__(self, setup: Setup, batch: int, matrix: Tensor) -> None:
        super().__init__(setup, batch, matrix)
        self.flags, self.pdl, self.lane_order = Flags(matrix), self.device.has_dependent_launch, self.config.lane_order

    def factor(self, A: Tensor, L: Tensor, info: Tensor, sizes: Tensor | None, precision: str) -> Iterator[Launch]:
        config = tuning.config_for("gluon", *self.size, self.setup)
        arithmetic = arithmetic_for("gluon", precision, A.shape[0], A.shape[1], self.setup)
        self.numbers |= vars(config)
        job = Factorization(Operands(A, L, info, sizes), arithmetic, self, config)
        yield from first_fit(METHODS, job)(job)

    def there_and_back(self, L: Tensor, B: Tensor, X: Tensor) -> list[Launch]:
        _, n, columns = X.shape
        if LARGEST_TINY < n <= LARGEST_WARP_LOCAL[X.dtype] and columns <= self.config.warp_columns:
            self.numbers |= vars(self.config)
            return [launch_warp_solve(L, B, X, None, self.pdl, self.is_bulky(L, X))]
        return super().there_and_back(L, B, X)

    def product(self, A: Tensor, B: Tensor, C: Tensor, scale: float, part: str, upper: bool) -> Launch:
        # A triangle leaves float32's large tiles of very unequal depth, so it has to be much larger to gain from them.
        if not self._is_large(C, A.shape[-1] // (8 if upper and C.dtype == torch.float32 else 1)):
            return super().product(A, B, C, scale, part, upper)
        product = Product(None, C, A, B, scale, part, upper_a=upper)
        return first_fit(PRODUCTS, self, product)(self, product)

    def fused(self, A: Tensor, B: Tensor | None, X: Tensor, info: Tensor) -> Launch:
        if A.shape[-1] <= LARGEST_TINY:
            return super().fused(A, B, X, info)
        return launch_warp_solve(A, B, X, info, self.pdl, self.is_bulky(A, X))

    def gaussian(self, A: Tensor, x: Tensor, sizes: Tensor | None, g: Tensor | None, *results: Tensor) -> Launch:
        return launch_warp_gaussian(A, x, sizes, g, *results, pdl=self.pdl)

    def fused_gradient(self, U: Tensor, G: Tensor, gA: Tensor) -> Launch | None:
        batch, n, _ = U.shape
        wastes_lanes = n <= self.lane_order and batch > self.config.gradient_batch
        return launch_tile_gradient(U, G, gA, self.pdl) if LARGEST_TINY < n <= 32 and not wastes_lanes else None

    def pivoted_panels(self, config: PivotConfig) -> tuple[int, Callable[[Pivoting, slice], Launch]]:
        """Few large matrices share out the SMs. One CTA on each is sure to fit."""
        batch, n, _ = self.size
        ctas = min(self.device.multiprocessors // batch, triton.cdiv(n, ROWS.value), MOST_CTAS.value)
        if n < config.team_order or ctas < config.least_team:
            return super().pivoted_panels(config)
        candidates = self.flags.words.new_empty(batch, 4, MOST_CTAS.value, dtype=torch.float64)

        def panel(job: Pivoting, columns: slice) -> Launch:
            arrivals = self.flags.take(batch * COUNTER_STRIDE.value)
            return launch_pivoted_columns(job.arguments(), columns, candidates, arrivals, ctas)

        return config.team_width, panel

    def sheet_product(self, product: SheetProduct) -> Launch:
        return first_fit(SHEET_PRODUCTS, self, product)(self, product)

    def prologue(self) -> list[Launch]:
        return self.flags.launch_clear(self.pdl)

    def _in_vectors(self, X: Tensor) -> bool:
        return self.config.in_vectors(X)

    def _is_panel(self, X: Tensor) -> bool:
        return self._in_vectors(X) or X.shape[1] <= self.config.panel_rows or X.numel() <= self.config.panel_entries

    def _is_large(self, C: Tensor, depth: int) -> bool:
        return min(C.shape[1:]) > 96 and C.numel() >= self.config.large_entries and depth >= self.config.large_depth

    def _suits_hopper(self, product: Product) -> bool:
        return self.device.has_warpgroup_mma(product.C.dtype) and product.A.shape[-1] >= self.config.product_depth

    def _suits_hopper_sheets(self, product: SheetProduct) -> bool:
        depth = product.C.shape[1]  # at most
        return self.device.has_warpgroup_mma(product.C.dtype) and depth >= self.config.product_depth

    def _suits_tall_sheets(self, product: SheetProduct) -> bool:
        tiles = product.C.shape[0] * product.block.down * product.block.across
        tiles //= 1 if product.part == "subtracted" else 2  # the others are a triangle
        return self._suits_hopper_sheets(product) and tiles >= self.config.tall_tiles

    def _by_vectors(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        options = dict(upper=form.upper, unit=form.unit, vectors=self.is_bulky(T, X))
        return launch_vector_solve(T, B, X, self.flags, self.pdl, **options)

    def _by_tiles(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        options = dict(form._asdict(), vectors=self.is_bulky(T, X))
        return launch_tile_solve(T, B, X, self.flags, self.config.cohort_chains, self.pdl, **options)

    def _panel(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        return first_fit(TRIANGLES, self, X)(self, T, B, X, form)

    def _update(self, B2: Tensor, X2: Tensor, T21: Tensor, X1: Tensor, form: Triangle) -> Launch:
        if not self._is_large(X2, T21.shape[-1]):
            return super()._update(B2, X2, T21, X1, form)
        product = Product(B2, X2, T21, X1, -1.0, upper_b=form.upper_b)
        return first_fit(PRODUCTS, self, product)(self, product)


class Factorization:
    def __init__(self, operands: Operands, precision: str, tier: Gluon, config: GluonConfig) -> None:
        self.operands, self.precision, self.config = operands, precision, config
        (self.batch, self.n, _), self.dtype = operands.source.shape, operands.source.dtype
        self.device, self.pdl, self.vectors = tier.device, tier.pdl, tier.is_bulky(operands.source)
        self.batches = tier.setup.given(Batches) or Batches()

    @cached_property
    def scratch(self) -> Scratch:
        return scratch_for(self.operands.source, self.precision)

    @property
    def interleaved(self) -> int:
        """How many matrices a panel works on together. Ragged members count as half."""
        return max(1, self.config.cohort_rows // (self.n if self.operands.sizes is None else self.n // 2))

    def reading(self, source: Tensor) -> Operands:
        return self.operands._replace(source=source)

    def blocked(self, is_panel: Callable[..., bool], panel: Callable[..., Any], mailed: bool) -> Iterator[Launch]:
        def update(source: Tensor, finished: slice, columns: slice) -> Launch:
            return first_fit(UPDATES, self, width(finished))(self, self.reading(source), finished, columns)

        yield launch_prepare(self.operands, self.scratch, self.pdl, mailed=mailed)
        yield from factor_blocked(self.operands.source, self.operands.factor, is_panel, panel, update)

    def in_ryuko_panels(self) -> Iterator[Launch]:
        config, batch, n = self.config, self.batch, self.n

        def is_panel(columns: slice) -> bool:
            area = batch * width(columns) * (n - columns.start)
            return width(columns) <= config.panel_width or area <= config.panel_area

        def panel(source: Tensor, columns: slice) -> list[Launch]:
            launch = launch_panel(self.reading(source), self.scratch, columns, self.interleaved, self.pdl)
            spaced = self.device.sm // 10 in (9, 10) and batch * n <= config.spaced_rows
            return [reserving(launch, FOUR_A_SM) if spaced else launch]

        return self.blocked(is_panel, panel, mailed=True)

    def fits_a_warp(self) -> bool:
        return self.n <= 32 or (self.n <= LARGEST_WARP_LOCAL[self.dtype] and self.batch > self.batches.a_warp_each)

    def suits_warp_tiles(self) -> bool:
        """An SM must hold four float32 matrices or two float64 ones. On an H100 both end at n = 144."""
        words = self.dtype.itemsize // 4
        if self.n > 144 or self.batch * words <= self.batches.a_cta_each or self.precision != "full":
            return False
        return 4 // words * triangle_bytes(self.n, self.dtype) <= SHARED_MEMORY.get(self.device.arch, 99) << 10

    def in_warp_tiles(self) -> list[Launch]:
        launch, needed = launch_warp_tiled(self.operands, self.pdl, self.vectors), triangle_bytes(self.n, self.dtype)
        source = launch[2]["source"]
        through_l1 = source.lines_are_columns.value or source.vector.value == 1
        if through_l1 and self.device.sm // 10 in (9, 10) and 24 << 10 <= needed <= 40 << 10:
            launch = reserving(launch, next(size for size in ROOM_FOR_L1 if size > needed))
        return [launch]

    def suits_hopper_panel(self) -> bool:
        area = self.batch * self.n**2 * OPERAND_BYTES[self.precision] // OPERAND_BYTES["full"]
        least_order, least_area = self.config.block_order, self.config.block_area
        return self.device.has_warpgroup_mma(self.dtype) and self.n >= least_order and area >= least_area

    def in_hopper_panels(self) -> Iterator[Launch]:
        config, n, size = self.config, self.n, OPERAND_BYTES[self.precision]

        def is_panel(columns: slice) -> bool:
            area = width(columns) * (n - columns.start)
            return width(columns) <= config.block_width or area * size <= config.block_bytes

        def panel(source: Tensor, columns: slice) -> list[Launch]:
            alone = self.batch * (n - columns.start) <= config.alone_rows
            square = 1 if alone else config.block_group
            launch = launch_hopper_panel(self.reading(source), self.scratch, columns, self.interleaved, square)
            return [reserving(launch, ONE_A_SM) if alone else launch]

        return self.blocked(is_panel, panel, mailed=False)

    def suits_hopper_update(self, depth: int) -> bool:
        return self.device.has_warpgroup_mma(self.dtype) and depth >= self.config.hopper_depth

    def by_hopper_update(self, operands: Operands, finished: slice, columns: slice) -> Launch:
        height = 256 if width(finished) >= self.config.tall_depth else 128
        return launch_hopper_update(operands, self.scratch, finished, columns, height=height)

    def by_split_update(self, operands: Operands, finished: slice, columns: slice) -> Launch:
        tall = width(finished) >= self.config.tall_depth
        return launch_split_update(operands, self.scratch, finished, columns, self.pdl, tall)

    def suits_portable_update(self, depth: int) -> bool:
        is_split = self.dtype == torch.float32 and self.precision == "full"
        return is_split and self.pdl and depth >= self.config.portable_depth and not self.device.wastes_tensor_memory

    def by_portable_update(self, operands: Operands, finished: slice, columns: slice) -> Launch:
        """Both tiers' packed copies have one form."""
        assert self.scratch.SCALES is not None
        source, factor, _, sizes = operands
        packed = Packed(self.scratch.PACKED, self.scratch.SCALES)
        return launch_packed_update(source, factor, sizes, packed, finished, columns, 128, "full", self.pdl)


# A small matrix stays in one lane, warp or CTA. A larger one is cut into panels.
METHODS: Table = [
    (lambda job: job.n <= LARGEST_LANE_LOCAL[job.dtype], lambda job: [launch_lane_local(job.operands, job.pdl)]),
    (Factorization.fits_a_warp, lambda job: [launch_warp_local(job.operands, job.pdl, job.vectors)]),
    (Factorization.suits_warp_tiles, Factorization.in_warp_tiles),
    (lambda job: job.n <= 128, lambda job: [launch_cta_local(job.operands, job.pdl, job.vectors)]),
    (Factorization.suits_hopper_panel, Factorization.in_hopper_panels),
    (otherwise, Factorization.in_ryuko_panels),
]
# Between the panels, by the number of columns that are subtracted.
UPDATES: Table = [
    (Factorization.suits_portable_update, Factorization.by_portable_update),
    (Factorization.suits_hopper_update, Factorization.by_hopper_update),
    (otherwise, Factorization.by_split_update),
]
TRIANGLES: Table = [
    (Gluon._in_lanes, Gluon._by_lanes),
    (Gluon._in_vectors, Gluon._by_vectors),
    (otherwise, Gluon._by_tiles),
]
PRODUCTS: Table = [
    (Gluon._suits_hopper, lambda tier, product: launch_hopper_product(product)),
    (otherwise, lambda tier, product: launch_tile_product(product, tier.pdl)),
]
SHEET_PRODUCTS: Table = [
    (Gluon._suits_tall_sheets, lambda tier, product: launch_hopper_sheet_product(product.arguments(), height=256)),
    (Gluon._suits_hopper_sheets, lambda tier, product: launch_hopper_sheet_product(product.arguments(), height=128)),
    (otherwise, Portable.sheet_product),
]
