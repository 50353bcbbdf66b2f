"""Each GPU tier's launches for the operations that follow a factorization, from a triangular solve and a product.

A public method takes the operation's tensors, each with one batch dimension, then its results and its options.
The kernel packages are imported on first use.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from dispatch.blocked import Triangle, solve_blocked
from dispatch.capabilities import Capabilities
from dispatch.configs import SolveConfig, TritonConfig
from dispatch.launches import LARGEST_WARP_LOCAL, dot_arithmetic, update_tile
from dispatch.program import Launch

if TYPE_CHECKING:
    from gluon_kernels.solve.tile_product import Product

LOWER, UPPER = Triangle(upper=False), Triangle(upper=True)
LARGEST_TINY = 8
FEW_COLUMNS = 8
LARGEST_FUSED = 64  # `solve` and `logdet` are one launch up to this order

Tensor = torch.Tensor


class PortableSolver:
    def __init__(self, device: Capabilities, config: SolveConfig, tiles: TritonConfig) -> None:
        self.device, self.config, self.tiles = device, config, tiles

    def solve_triangular(self, T: Tensor, B: Tensor, X: Tensor, upper: bool, left: bool, unit: bool) -> list[Launch]:
        if not left:  # X T = B is Tᵀ Xᵀ = Bᵀ
            T, B, X, upper = T.mT, B.mT, X.mT, not upper
        return [*self._triangular(T, B, X, Triangle(upper, unit))]

    def cholesky_solve(self, L: Tensor, B: Tensor, X: Tensor, upper: bool) -> list[Launch]:
        """L Y = B,  Lᵀ X = Y"""
        return self._there_and_back(L.mT if upper else L, B, X)

    def cholesky_inverse(self, L: Tensor, Z: Tensor, upper: bool) -> list[Launch]:
        """Lᵀ V = I,  Z := V Vᵀ.  Solving  L W = I  instead would leave the residual A Z - I far larger."""
        from triton_kernels.cholesky.product import launch_identity

        V = Z.new_empty(Z.shape)
        solve = self._triangular(L if upper else L.mT, V, V, Triangle(upper=True, staircase=True))
        return [launch_identity(V), *solve, *self.product(V, V.mT, Z, 1.0, "mirrored", upper=True)]

    def product(self, A: Tensor, B: Tensor, C: Tensor, scale: float, part: str, upper: bool) -> list[Launch]:
        from triton_kernels.cholesky.product import launch_product

        return [launch_product(C, A, B, scale, part, upper, *self._tiling(C))]

    def cholesky_backward(self, L: Tensor, G: Tensor, gA: Tensor, upper: bool) -> list[Launch]:
        """`Factor.pull_back`, as one plan."""
        L, G, S = L.mT if upper else L, G.mT if upper else G, gA.new_empty(gA.shape)
        launches = self.product(L.mT, G, S, 0.5, "mirrored", upper=True)
        return [*launches, *self._triangular(L.mT, S, S, UPPER), *self._triangular(L.mT, S.mT, gA, UPPER)]

    def cholesky_solve_backward(
        self, L: Tensor, G: Tensor, X: Tensor, gB: Tensor, gL: Tensor, upper: bool
    ) -> list[Launch]:
        """`CholeskySolve.pull_back` for at most FEW_COLUMNS, as one plan."""
        from triton_kernels.cholesky.gradient import launch_solve_gradient

        L, gL, arithmetic = L.mT if upper else L, gL.mT if upper else gL, dot_arithmetic(L.dtype, self.device)
        return [*self._there_and_back(L, G, gB), launch_solve_gradient(L, X, gB, gL, arithmetic)]

    def residual(self, A: Tensor, B: Tensor, X: Tensor, R: Tensor, ratios: Tensor) -> list[Launch]:
        from triton_kernels.cholesky.residual import launch_residual

        return [launch_residual(A, B, X, R, ratios)]

    def fused(self, A: Tensor, B: Tensor | None, X: Tensor, info: Tensor) -> list[Launch]:
        """`solve`, or with no B `logdet`."""
        from triton_kernels.cholesky.tiny import launch_tiny_solve

        return [launch_tiny_solve(A, B, X, info) if A.shape[-1] <= LARGEST_TINY else self._fused(A, B, X, info)]

    def prologue(self) -> list[Launch]:
        """What has to run before the launches that were asked for so far."""
        return []

    def _there_and_back(self, L: Tensor, B: Tensor, X: Tensor) -> list[Launch]:
        if self._in_lanes(X):
            return [self._by_lanes(L, B, X, LOWER, and_back=True)]
        return [*self._triangular(L, B, X, LOWER), *self._triangular(L.mT, X, X, UPPER)]

    def _triangular(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Iterator[Launch]:
        return solve_blocked(T, B, X, form, self._is_panel, self._panel, self._update)

    def _in_lanes(self, X: Tensor) -> bool:
        return X.shape[1] <= 32

    def _is_panel(self, X: Tensor) -> bool:
        return self._in_lanes(X)

    def _panel(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        return self._by_lanes(T, B, X, form, and_back=False)

    def _by_lanes(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle, *, and_back: bool) -> Launch:
        from triton_kernels.cholesky.substitution import launch_substitute
        from triton_kernels.cholesky.tiny import launch_tiny_solve

        if T.shape[-1] <= LARGEST_TINY:
            return launch_tiny_solve(T, B, X, None, upper=form.upper, unit=form.unit, and_back=and_back)
        return launch_substitute(T, B, X, upper=form.upper, unit=form.unit, and_back=and_back)

    def _fused(self, A: Tensor, B: Tensor | None, X: Tensor, info: Tensor) -> Launch:
        from triton_kernels.cholesky.elimination import launch_eliminate

        return launch_eliminate(A, B, X, info)

    def _update(self, B2: Tensor, X2: Tensor, T21: Tensor, X1: Tensor, form: Triangle) -> Launch:
        from triton_kernels.cholesky.update import launch_update

        return launch_update(B2, X2, T21, X1, *self._tiling(X2), "below B" if form.staircase else "")

    def _tiling(self, C: Tensor) -> tuple[int, str]:
        size = 16 if max(C.shape[1:]) <= 16 else update_tile(C.numel(), min(C.shape[1:]), self.tiles)
        return size, dot_arithmetic(C.dtype, self.device)


class GluonSolver(PortableSolver):
    """Keeps the portable kernels for the steps in which they are as fast."""

    def __init__(self, device: Capabilities, config: SolveConfig, tiles: TritonConfig) -> None:
        from gluon_kernels.solve.chains import Flags

        super().__init__(device, config, tiles)
        self.flags, self.chained = Flags(), device.chains_launches

    def product(self, A: Tensor, B: Tensor, C: Tensor, scale: float, part: str, upper: bool) -> list[Launch]:
        from gluon_kernels.solve.tile_product import Product

        # A triangle leaves large tiles of very unequal depth, so it has to be much larger to gain from them.
        if not self._is_large(C, A.shape[-1] // (2 * C.element_size() if upper else 1)):
            return super().product(A, B, C, scale, part, upper)
        return [self._in_tiles(Product(None, C, A, B, scale, part, upper_a=upper))]

    def prologue(self) -> list[Launch]:
        return self.flags.launch_clear(self.chained)

    def _there_and_back(self, L: Tensor, B: Tensor, X: Tensor) -> list[Launch]:
        from gluon_kernels.solve.warp_solve import launch_warp_solve

        _, n, columns = X.shape
        if LARGEST_TINY < n <= LARGEST_WARP_LOCAL[X.dtype] and columns <= self.config.warp_columns:
            return [launch_warp_solve(L, B, X, None, self.chained)]
        return super()._there_and_back(L, B, X)

    def _in_lanes(self, X: Tensor) -> bool:
        return X.shape[1] <= self.config.lane_order

    def _in_vectors(self, X: Tensor) -> bool:
        columns = X.shape[2]
        return columns <= self.config.vector_columns or (columns <= 32 and X.numel() <= self.config.vector_entries)

    def _is_panel(self, X: Tensor) -> bool:
        return self._in_vectors(X) or X.shape[1] <= self.config.panel_rows or X.numel() <= self.config.panel_entries

    def _is_large(self, C: Tensor, depth: int) -> bool:
        return min(C.shape[1:]) > 96 and C.numel() >= self.config.large_entries and depth >= self.config.large_depth

    def _in_tiles(self, product: "Product") -> Launch:
        from gluon_kernels.hopper.hopper_product import launch_hopper_product
        from gluon_kernels.solve.tile_product import launch_tile_product

        if self.device.has_warpgroup_mma(product.C.dtype) and product.A.shape[-1] >= self.config.product_depth:
            return launch_hopper_product(product)
        return launch_tile_product(product, self.chained)

    def _panel(self, T: Tensor, B: Tensor, X: Tensor, form: Triangle) -> Launch:
        from gluon_kernels.solve.tile_solve import launch_tile_solve
        from gluon_kernels.solve.vector_solve import launch_vector_solve

        if self._in_lanes(X):
            return super()._panel(T, B, X, form)
        if self._in_vectors(X):
            return launch_vector_solve(T, B, X, self.flags, self.chained, upper=form.upper, unit=form.unit)
        shape = dict(upper=form.upper, unit=form.unit, upper_b=form.staircase)
        return launch_tile_solve(T, B, X, self.flags, self.config.cohort_chains, self.chained, **shape)

    def _fused(self, A: Tensor, B: Tensor | None, X: Tensor, info: Tensor) -> Launch:
        from gluon_kernels.solve.warp_solve import launch_warp_solve

        return launch_warp_solve(A, B, X, info, self.chained)

    def _update(self, B2: Tensor, X2: Tensor, T21: Tensor, X1: Tensor, form: Triangle) -> Launch:
        from gluon_kernels.solve.tile_product import Product

        if not self._is_large(X2, T21.shape[-1]):
            return super()._update(B2, X2, T21, X1, form)
        return self._in_tiles(Product(B2, X2, T21, X1, -1.0, upper_b=form.staircase))
