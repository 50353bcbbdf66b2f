"""`solve_triangular`. Only the named triangle is read, so the gradient is zero in the other one."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dispatch.bridge.operator import Operator, Shape, Tangent
from dispatch.call import Call, Capabilities, Launch, Op, Primitives, Results, Sample, Shapes
from dispatch.ops.product import PRODUCT, minus_triangle, times
from dispatch.planning.checks import check_flag, check_system
from dispatch.tiers import Tier, pinned_tier, torch_tier
from dispatch.tiers.blocked import Triangle
from dispatch.tiers.configs import SolveConfig


def solve_triangular(
    T: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Tensor | None = None,
    tier: str | None = None,
) -> Tensor:  # fmt: skip
    """X with T X = B, or if not `left` with X T = B. The batches of T and B broadcast.

    Only the named triangle of T is used, and with `unitriangular` not its diagonal. `out` may be B itself.
    A zero on the diagonal gives infinities or NaN, and no error.
    """
    check_flag("solve_triangular", "upper", upper)
    check_flag("solve_triangular", "left", left)
    check_flag("solve_triangular", "unitriangular", unitriangular)
    return SOLVE_TRIANGULAR.for_user((T, B), (upper, left, unitriangular, pinned_tier(tier)), out)


class SolveTriangular(Operator):
    name, operands = "solve_triangular", ("T", "B")
    schema = "solve_triangular(Tensor T, Tensor B, bool upper, bool left, bool unitriangular, str? tier) -> Tensor"
    substitutes = joins_columns = takes_complex = True
    on_torch = staticmethod(torch_tier.solve_triangular)

    def shapes(self, T: Tensor, B: Tensor, upper: bool, left: bool, *_: object) -> Shapes:
        return [(check_system(self.name, "T", T, B, left=left), T.dtype)]

    def columns_along(self, *options: Any) -> int:
        _, left, _ = options
        return -1 if left else -2

    def launches(
        self, tier: Primitives, T: Tensor, B: Tensor, X: Tensor, upper: bool, left: bool, unit: bool
    ) -> Iterator[Launch]:
        if not left:  # X T = B is Tᵀ Xᵀ = Bᵀ
            T, B, X, upper = T.mT, B.mT, X.mT, not upper
        return tier.triangular(T, B, X, Triangle(upper, unit))

    def keep(self, T: Tensor, B: Tensor, X: Tensor) -> list[Tensor]:
        return [T, X]

    def pull_back(
        self, T: Tensor, X: Tensor, upper: bool, left: bool, unit: bool, tier: Tier, G: Tensor, *wanted: Shape
    ) -> list[Tensor | None]:
        """gB = T⁻ᴴ G,  gT = -gB Xᴴ"""
        for_T, for_B = wanted
        gB, gT = SOLVE_TRIANGULAR(T.mH, G, not upper, left, unit, tier), None
        if for_T is not None:
            P, Q = (gB, X) if left else (X.mH, gB.mH)
            gT = minus_triangle(P, Q, for_T, upper, tier)
            gT = triangle(gT, upper, strict=True) if unit else gT
        return [gT, None if for_B is None else gB.sum_to_size(for_B)]

    def push_forward(
        self, T: Tensor, X: Tensor, upper: bool, left: bool, unit: bool, tier: Tier, dT: Tangent, dB: Tangent
    ) -> Tensor:
        """dX = T⁻¹ (dB - dT X)"""
        change = torch.zeros_like(X) if dB is None else dB
        if dT is not None:
            dT = triangle(dT, upper, unit)
            change = change - (times(dT, X, tier) if left else times(X, dT, tier))
        return SOLVE_TRIANGULAR(T, change, upper, left, unit, tier)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        halved = SolveConfig(panel_rows=128, panel_entries=0, large_entries=0, large_depth=0)
        off_hopper = replace(halved, product_depth=1000)
        for n, columns, config in (96, 1, SolveConfig()), (256, 128, halved), (256, 128, off_hopper):
            yield Sample("gluon", self.plain(5, n, columns, dtype, where, False, True, False), (config,))
        for tier, n, columns in ("gluon", 96, 1), ("gluon", 96, 40), ("triton", 12, 3):
            yield Sample(tier, self.plain(5, n, columns, dtype.to_complex(), where, False, True, False))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        """T and X by rows and by columns, which makes the solves from the right too. B's layout chooses no kernel."""
        for columns, upper in itertools.product((1, 512, 513), (False, True)):
            call = self.plain(8 if n < 4096 else 1, n, columns, dtype, where, upper, True, False)
            transposed = call.installed()
            yield from (call, call.by_columns(), transposed, transposed._replace(out=None))


class SolveBackward(Op):
    """Both gradients under `install()` as one plan, where nothing is broadcast: gBᵀ, and gT, transposed if `upper`."""

    name, operands = "solve_triangular_backward", ("T", "X", "G")
    substitutes, columns_along = True, SolveTriangular.columns_along  # type: ignore[assignment]

    def shapes(self, T: Tensor, X: Tensor, *_: object) -> Shapes:
        return [(X.mT.shape, T.dtype), (T.shape, T.dtype)]

    def on_torch(self, T: Tensor, X: Tensor, G: Tensor, upper: bool, left: bool, unit: bool) -> Results:
        gB = torch_tier.solve_triangular(T, G.mT, upper, not left, unit).mT
        return gB.mT, PRODUCT.on_torch(*self.factors_of_gT(gB, X, upper, left), -1.0, "lower", False)

    def launches(self, tier: Primitives, T: Tensor, X: Tensor, G: Tensor, *rest: Any) -> Iterator[Launch]:
        transposed, gT, upper, left, unit = rest
        yield from SOLVE_TRIANGULAR.launches(tier, T, G.mT, transposed, upper, not left, unit)
        yield tier.product(*self.factors_of_gT(transposed.mT, X, upper, left), gT, -1.0, "lower", False)

    @staticmethod
    def factors_of_gT(gB: Tensor, X: Tensor, upper: bool, left: bool) -> tuple[Tensor, Tensor]:
        P, Q = (gB, X) if left else (X.mT, gB.mT)
        return (Q, P.mT) if upper else (P, Q.mT)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        yield Sample("triton", self.plain(5, 12, 1, dtype, where, False, True, False))


SOLVE_TRIANGULAR, SOLVE_BACKWARD = SolveTriangular(), SolveBackward()


def everyday_batches(n: int) -> list[int]:
    """1, and the fewest n x n solutions that are more than one panel. Those have the smallest updates."""
    return sorted({1, SolveConfig.panel_entries // n**2 + 1})


def triangle(T: Tensor, upper: bool, strict: bool = False) -> Tensor:
    return T.triu(int(strict)) if upper else T.tril(-int(strict))


def forwards(L: Tensor, B: Tensor, tier: Tier) -> Tensor:
    """L⁻¹ B"""
    return SOLVE_TRIANGULAR(L, B, False, True, False, tier)


def backwards(L: Tensor, B: Tensor, tier: Tier) -> Tensor:
    """L⁻ᴴ B"""
    return SOLVE_TRIANGULAR(L.mH, B, True, True, False, tier)
