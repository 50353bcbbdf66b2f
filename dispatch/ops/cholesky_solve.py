"""`cholesky_solve`. Only the factor's triangle is read, so the gradient is zero in the other one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dispatch.bridge.operator import Operator, Shape, Tangent
from dispatch.bridge.tensors import are_final
from dispatch.call import Call, Capabilities, Launch, Op, Primitives, Results, Sample, Shapes
from dispatch.ops.product import minus_triangle, times
from dispatch.ops.solve_triangular import backwards, forwards
from dispatch.planning.checks import check_flag, check_system
from dispatch.planning.execution import run_on_kernels
from dispatch.tiers import Tier, pinned_tier, torch_tier
from dispatch.tiers.configs import LARGEST_TINY

FEW_COLUMNS = 8


def cholesky_solve(
    B: Tensor, L: Tensor, upper: bool = False, *, out: Tensor | None = None, tier: str | None = None
) -> Tensor:
    """X with A X = B, given the factor L of A, or with `upper` its factor U. `out` may be B itself."""
    check_flag("cholesky_solve", "upper", upper)
    return CHOLESKY_SOLVE.for_user((L, B), (upper, pinned_tier(tier)), out)


class CholeskySolve(Operator):
    name, operands = "cholesky_solve", ("L", "B")
    schema = "cholesky_solve(Tensor L, Tensor B, bool upper, str? tier) -> Tensor"
    substitutes = joins_columns = takes_complex = True
    on_torch = staticmethod(torch_tier.cholesky_solve)

    def shapes(self, L: Tensor, B: Tensor, *_: object) -> Shapes:
        return [(check_system(self.name, "L", L, B), L.dtype)]

    def launches(self, tier: Primitives, L: Tensor, B: Tensor, X: Tensor, upper: bool) -> list[Launch]:
        return tier.there_and_back(L.mH if upper else L, B, X)

    def keep(self, L: Tensor, B: Tensor, X: Tensor) -> list[Tensor]:
        return [L, B, X]

    def pull_back(
        self, factor: Tensor, B: Tensor, X: Tensor, upper: bool, tier: Tier, G: Tensor, for_L: Shape, for_B: Shape
    ) -> list[Tensor | None]:
        """With Y = L⁻¹ B and H = L⁻¹ G:  gB = L⁻ᴴ H,  gL = -(gB Yᴴ + X Hᴴ).  A few columns thus cost n², not n³."""
        if for_L is None:
            return [None, None if for_B is None else CHOLESKY_SOLVE(factor, G, upper, tier).sum_to_size(for_B)]
        n, columns = G.shape[-2:]
        # Asked first, as a tracer would guard on any size that is compared.
        is_final = are_final(factor, X, G) and not G.is_complex()
        has_plan = is_final and n > LARGEST_TINY and columns <= FEW_COLUMNS and for_L[:-1] == G.shape[:-1]
        if has_plan and (planned := run_on_kernels(BACKWARD, (factor, G, X.contiguous()), (upper, tier))):
            return [planned[1], None if for_B is None else planned[0].sum_to_size(for_B)]
        L = factor.mH if upper else factor
        Y, H = forwards(L, B, tier), forwards(L, G, tier)
        gB = backwards(L, H, tier)
        gL = minus_triangle(torch.cat([gB, X], -1), torch.cat([Y, H], -1), for_L, False, tier)
        return [gL.mH if upper else gL, None if for_B is None else gB.sum_to_size(for_B)]

    def push_forward(
        self, factor: Tensor, B: Tensor, X: Tensor, upper: bool, tier: Tier, dL: Tangent, dB: Tangent
    ) -> Tensor:
        """With Y = L⁻¹ B:  dX = L⁻ᴴ (L⁻¹ (dB - dL Y) - dLᴴ X)"""
        change = torch.zeros_like(X) if dB is None else dB
        if dL is None:
            return CHOLESKY_SOLVE(factor, change, upper, tier)
        L, dL = (factor.mH, dL.mH.tril()) if upper else (factor, dL.tril())
        dY = forwards(L, change - times(dL, forwards(L, B, tier), tier), tier)
        return backwards(L, dY - times(dL.mH, X, tier), tier)

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        """With more columns it is two triangular solves."""
        for columns in (1, 4):
            yield (call := self.plain(8, n, columns, dtype, where, False))
            yield call.installed()


class CholeskySolveBackward(Op):
    """`pull_back` for at most FEW_COLUMNS and a contiguous X, as one plan:  gB = A⁻¹ G,  gL = -(gB Xᵀ + X gBᵀ) L"""

    name, operands = "cholesky_solve_backward", ("L", "G", "X")
    substitutes = True

    def shapes(self, L: Tensor, G: Tensor, *_: object) -> Shapes:
        return [(G.shape, L.dtype), (L.shape, L.dtype)]

    def on_torch(self, L: Tensor, G: Tensor, X: Tensor, upper: bool) -> Results:
        gB = torch_tier.cholesky_solve(L, G, upper)
        gA = -(gB @ X.mT + X @ gB.mT)
        return gB, (L.triu() @ gA).triu() if upper else (gA @ L.tril()).tril()

    def launches(
        self, tier: Primitives, L: Tensor, G: Tensor, X: Tensor, gB: Tensor, gL: Tensor, upper: bool
    ) -> list[Launch]:
        from triton_kernels.cholesky.gradient import launch_solve_gradient

        L, gL = (L.mT, gL.mT) if upper else (L, gL)
        return [*tier.there_and_back(L, G, gB), launch_solve_gradient(L, X, gB, gL, tier.dot_arithmetic)]

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        yield Sample("triton", self.plain(5, 160, 1, dtype, where, False))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield from (self.plain(8, n, 1, dtype, where, upper) for upper in (False, True) if n > LARGEST_TINY)


CHOLESKY_SOLVE, BACKWARD = CholeskySolve(), CholeskySolveBackward()
