"""The operations on a given triangle. It alone is read, so its gradient is zero in the other one."""

from collections.abc import Sequence

import torch

from dispatch.checks import check_system
from dispatch.operators.product import Shape, summed_product, times
from dispatch.operators.registry import Operation, Shapes, Tensor, register
from dispatch.solve_execution import run_derivative, run_new
from dispatch.solvers import FEW_COLUMNS, LARGEST_TINY
from dispatch.tensors import are_final


def triangle(T: Tensor, upper: bool, strict: bool = False) -> Tensor:
    return T.triu(int(strict)) if upper else T.tril(-int(strict))


def minus_triangle(P: Tensor, Q: Tensor, shape: Sequence[int], upper: bool, tier: str | None) -> Tensor:
    """One triangle of -P Qᴴ."""
    if upper:
        return minus_triangle(Q, P, shape, False, tier).mH
    return summed_product(P, Q, shape, -1.0, "lower", tier)


class SolveTriangular(Operation):
    schema = "solve_triangular(Tensor T, Tensor B, bool upper, bool left, bool unitriangular, str? tier) -> Tensor"
    operands = 2

    @staticmethod
    def compute(T: Tensor, B: Tensor, upper: bool, left: bool, unit: bool, tier: str | None) -> Tensor:
        return run_new("solve_triangular", T, B, (upper, left, unit), tier)

    @staticmethod
    def shapes(T: Tensor, B: Tensor, upper: bool, left: bool, *_: object) -> Shapes:
        return [(check_system("solve_triangular", T, B, left=left), T.dtype)]

    @staticmethod
    def keep(T: Tensor, B: Tensor, X: Tensor) -> list[Tensor]:
        return [T, X]

    @staticmethod
    def pull_back(
        T: Tensor, X: Tensor, upper: bool, left: bool, unit: bool, tier: str | None, G: Tensor, for_T: Shape,
        for_B: Shape,
    ) -> list[Tensor | None]:  # fmt: skip
        """gB = T⁻ᴴ G,  gT = -gB Xᴴ"""
        gB, gT = solve_triangular(T.mH, G, not upper, left, unit, tier), None
        if for_T is not None:
            P, Q = (gB, X) if left else (X.mH, gB.mH)
            gT = minus_triangle(P, Q, for_T, upper, tier)
            gT = triangle(gT, upper, strict=True) if unit else gT
        return [gT, None if for_B is None else gB.sum_to_size(for_B)]

    @staticmethod
    def push_forward(
        T: Tensor, X: Tensor, upper: bool, left: bool, unit: bool, tier: str | None, dT: Tensor | None,
        dB: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """dX = T⁻¹ (dB - dT X)"""
        change = torch.zeros_like(X) if dB is None else dB
        if dT is not None:
            dT = triangle(dT, upper, unit)
            change = change - (times(dT, X, tier) if left else times(X, dT, tier))
        return solve_triangular(T, change, upper, left, unit, tier)


solve_triangular = register(SolveTriangular)


def forwards(L: Tensor, B: Tensor, tier: str | None) -> Tensor:
    """L⁻¹ B"""
    return solve_triangular(L, B, False, True, False, tier)


def backwards(L: Tensor, B: Tensor, tier: str | None) -> Tensor:
    """L⁻ᴴ B"""
    return solve_triangular(L.mH, B, True, True, False, tier)


class CholeskySolve(Operation):
    schema = "cholesky_solve(Tensor L, Tensor B, bool upper, str? tier) -> Tensor"
    operands = 2

    @staticmethod
    def compute(L: Tensor, B: Tensor, upper: bool, tier: str | None) -> Tensor:
        return run_new("cholesky_solve", L, B, (upper,), tier)

    @staticmethod
    def shapes(L: Tensor, B: Tensor, *_: object) -> Shapes:
        return [(check_system("cholesky_solve", L, B), L.dtype)]

    @staticmethod
    def keep(L: Tensor, B: Tensor, X: Tensor) -> list[Tensor]:
        return [L, B, X]

    @staticmethod
    def pull_back(
        factor: Tensor, B: Tensor, X: Tensor, upper: bool, tier: str | None, G: Tensor, for_L: Shape, for_B: Shape
    ) -> list[Tensor | None]:
        """With Y = L⁻¹ B and H = L⁻¹ G:  gB = L⁻ᴴ H,  gL = -(gB Yᴴ + X Hᴴ).  A few columns thus cost n², not n³."""
        if for_L is None:
            return [None, None if for_B is None else cholesky_solve(factor, G, upper, tier).sum_to_size(for_B)]
        n, columns = G.shape[-2:]
        has_plan = (
            are_final(factor, X, G) and n > LARGEST_TINY and columns <= FEW_COLUMNS and for_L[:-1] == G.shape[:-1]
        )
        if has_plan and (planned := run_derivative("cholesky_solve_backward", upper, tier, factor, G, X.contiguous())):
            return [planned[1], None if for_B is None else planned[0].sum_to_size(for_B)]
        L = factor.mH if upper else factor
        Y, H = forwards(L, B, tier), forwards(L, G, tier)
        gB = backwards(L, H, tier)
        gL = minus_triangle(torch.cat([gB, X], -1), torch.cat([Y, H], -1), for_L, False, tier)
        return [gL.mH if upper else gL, None if for_B is None else gB.sum_to_size(for_B)]

    @staticmethod
    def push_forward(
        factor: Tensor, B: Tensor, X: Tensor, upper: bool, tier: str | None, dL: Tensor | None, dB: Tensor | None
    ) -> Tensor:
        """With Y = L⁻¹ B:  dX = L⁻ᴴ (L⁻¹ (dB - dL Y) - dLᴴ X)"""
        change = torch.zeros_like(X) if dB is None else dB
        if dL is None:
            return cholesky_solve(factor, change, upper, tier)
        L, dL = (factor.mH, dL.mH.tril()) if upper else (factor, dL.tril())
        dY = forwards(L, change - times(dL, forwards(L, B, tier), tier), tier)
        return backwards(L, dY - times(dL.mH, X, tier), tier)


cholesky_solve = register(CholeskySolve)


class CholeskyInverse(Operation):
    schema = "cholesky_inverse(Tensor L, bool upper, str? tier) -> Tensor"
    operands = 1

    @staticmethod
    def compute(L: Tensor, upper: bool, tier: str | None) -> Tensor:
        return run_new("cholesky_inverse", L, None, (upper,), tier)

    @staticmethod
    def shapes(L: Tensor, *_: object) -> Shapes:
        return [(check_system("cholesky_inverse", L), L.dtype)]

    @staticmethod
    def keep(L: Tensor, Z: Tensor) -> list[Tensor]:
        return [L, Z]

    @staticmethod
    def pull_back(factor: Tensor, Z: Tensor, upper: bool, tier: str | None, G: Tensor, for_L: Shape) -> list[Tensor]:
        """gL = -Z (G + Gᴴ) L⁻ᴴ"""
        L = factor.mH if upper else factor
        gL = minus_triangle(Z, forwards(L, G + G.mH, tier), Z.shape, False, tier)
        return [gL.mH if upper else gL]

    @staticmethod
    def push_forward(factor: Tensor, Z: Tensor, upper: bool, tier: str | None, dL: Tensor) -> Tensor:
        """dZ = -(M + Mᴴ), where M = L⁻ᴴ dLᴴ Z"""
        L, dL = (each.mH if upper else each for each in (factor, dL))
        M = backwards(L, times(dL.tril().mH, Z, tier), tier)
        return -(M + M.mH)


cholesky_inverse = register(CholeskyInverse)
