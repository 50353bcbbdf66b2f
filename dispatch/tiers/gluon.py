"""The same primitives on the Gluon kernels. The portable ones keep the steps in which they are as fast."""

from collections.abc import Iterator

from torch import Tensor

from dispatch.runtime.program import Launch
from dispatch.tiers import tuning
from dispatch.tiers.blocked import Triangle
from dispatch.tiers.configs import LARGEST_TINY, Setup
from dispatch.tiers.gluon_factor import LARGEST_WARP_LOCAL, Factorization, Table, first_fit, otherwise
from dispatch.tiers.portable import Portable
from dispatch.tiers.precision import arithmetic_for
from gluon_kernels.hopper.hopper_product import launch_hopper_product
from gluon_kernels.solve.chains import Flags
from gluon_kernels.solve.tile_product import Product, launch_tile_product
from gluon_kernels.solve.tile_solve import launch_tile_solve
from gluon_kernels.solve.vector_solve import launch_vector_solve
from gluon_kernels.solve.warp_solve import launch_warp_solve
from gluon_kernels.tile.strided import Operands


class Gluon(Portable):
    def __init__(self, setup: Setup, batch: int, matrix: Tensor) -> None:
        super().__init__(setup, batch, matrix)
        self.flags, self.pdl = Flags(matrix), self.device.has_dependent_launch

    def factor(self, A: Tensor, L: Tensor, info: Tensor, sizes: Tensor | None, precision: str) -> Iterator[Launch]:
        config = tuning.config_for("gluon", *self.size, self.setup)
        arithmetic = arithmetic_for("gluon", precision, A.shape[0], A.shape[1], self.setup)
        self.numbers |= vars(config)
        yield from Factorization(Operands(A, L, info, sizes), arithmetic, self.device, config).launches()

    def there_and_back(self, L: Tensor, B: Tensor, X: Tensor) -> list[Launch]:
        _, n, columns = X.shape
        if LARGEST_TINY < n <= LARGEST_WARP_LOCAL[X.dtype] and columns <= self.config.warp_columns:
            self.numbers |= vars(self.config)
            return [launch_warp_solve(L, B, X, None, self.pdl)]
        return super().there_and_back(L, B, X)

    def product(self, A: Tensor, B: Tensor, C: Tensor, scale: float, part: str, upper: bool) -> Launch:
        # A triangle leaves large tiles of very unequal depth, so it has to be much larger to gain from them.
        if not self._is_large(C, A.shape[-1] // (2 * C.element_size() if upper else 1)):
            return super().product(A, B, C, scale, part, upper)
        product = Product(None, C, A, B, scale, part, upper_a=upper)
        return first_fit(PRODUCTS, self, product)(self, product)

    def prologue(self) -> list[Launch]:
        return self.flags.launch_clear(self.pdl)

    def _in_lanes(self, X: Tensor) -> bool:
        return X.shape[1] <= self.config.lane_order

    def _in_vectors(self, X: Tensor) -> bool:
        columns = X.shape[2]
        return columns <= self.config.vector_columns or (columns <= 32 and X.numel() <= self.config.vector_entries)

    def _is_panel(self, X: Tensor) -> bool:
        return self._in_vectors(X) or X.shape[1] <= self.config.panel_rows or X.numel() <= self.config.panel_entries

    def _is_large(self, C: Tensor, depth: int) -> bool:
        return min(C.shape[1:]) > 96 and C.numel() >= self.config.large_entries and depth >= self.config.large_depth

    def _suits_hopper(self, product: Product) -> bool:
        return self.device.has_warpgroup_mma(product.C.dtype) and product.A.shape[-1] >= self.config.product_depth

    def _by_vectors(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        return launch_vector_solve(T, B, X, self.flags, self.pdl, upper=form.upper, unit=form.unit)

    def _by_tiles(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        return launch_tile_solve(T, B, X, self.flags, self.config.cohort_chains, self.pdl, **form._asdict())

    def _panel(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        return first_fit(TRIANGLES, self, X)(self, T, B, X, form)

    def _fused(self, A: Tensor, B: Tensor | None, X: Tensor, info: Tensor) -> Launch:
        return launch_warp_solve(A, B, X, info, self.pdl)

    def _update(self, B2: Tensor, X2: Tensor, T21: Tensor, X1: Tensor, form: Triangle) -> Launch:
        if not self._is_large(X2, T21.shape[-1]):
            return super()._update(B2, X2, T21, X1, form)
        product = Product(B2, X2, T21, X1, -1.0, upper_b=form.upper_b)
        return first_fit(PRODUCTS, self, product)(self, product)


TRIANGLES: Table = [
    (Gluon._in_lanes, Gluon._by_lanes),
    (Gluon._in_vectors, Gluon._by_vectors),
    (otherwise, Gluon._by_tiles),
]
PRODUCTS: Table = [
    (Gluon._suits_hopper, lambda tier, product: launch_hopper_product(product)),
    (otherwise, lambda tier, product: launch_tile_product(product, tier.pdl)),
]
