"""`solve` and `logdet`, whose matrix is not factored yet. Its gradient is Hermitian, as for the factorization.

Besides `info`, each operator returns the factor of a large A, which spares the backward pass a second factorization.
"""

import torch

from dispatch.checks import check_system
from dispatch.folding import without_repeats
from dispatch.operators import kept_factor
from dispatch.operators.factor import factor
from dispatch.operators.kept_factor import is_kept, with_kept_factor
from dispatch.operators.product import Shape, summed_product, times
from dispatch.operators.registry import Operation, Shapes, Tensor, register
from dispatch.operators.triangular import cholesky_inverse, cholesky_solve
from dispatch.program import Results
from dispatch.refinement import solve_refined
from dispatch.solve_execution import run_definite
from dispatch.tensors import are_final, is_plain, is_tracked


def by_products(A: Tensor, kept: bool) -> Shapes:
    """`info` and the factor."""
    return [(A.shape[:-2], torch.int32), (kept_factor.shape_for(A, kept), A.dtype)]


def serves(L: Tensor, A: Tensor) -> bool:
    """The stored factor has no derivatives, so it cannot stand for an A that is being differentiated again."""
    return L.shape[-1] > 0 and not is_tracked(A)


class Definite(Operation):
    @staticmethod
    def as_declared(results: Results) -> Results:
        """Compiled code asserts the factor's strides, and Inductor's disk cache keeps such code across our releases."""
        result, info, L = results
        return result, info, L.contiguous()


class Solve(Definite):
    schema = "solve(Tensor A, Tensor B, str op, str? tier) -> (Tensor, Tensor, Tensor)"
    operands = 2

    @staticmethod
    def compute(A: Tensor, B: Tensor, op: str, tier: str | None) -> Results:
        return with_kept_factor(run_definite(A, B, op, tier), A, is_kept(A), tier)

    @staticmethod
    def compute_untracked(A: Tensor, B: Tensor, op: str, tier: str | None) -> Results:
        return run_definite(A, B, op, tier)[:2]

    @staticmethod
    def shapes(A: Tensor, B: Tensor, op: str, *_: object) -> Shapes:
        return [(check_system(op, A, B), A.dtype), *by_products(A, is_kept(A))]

    @staticmethod
    def keep(A: Tensor, B: Tensor, X: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, X, L]

    @classmethod
    def again(cls, A: Tensor, L: Tensor, B: Tensor, op: str, tier: str | None) -> Tensor:
        """A⁻¹ B"""
        return cholesky_solve(L, B, False, tier) if serves(L, A) else cls.call(A, B, op, tier)[0]

    @classmethod
    def pull_back(
        cls, A: Tensor, X: Tensor, L: Tensor, op: str, tier: str | None, G: Tensor, for_A: Shape, for_B: Shape
    ) -> list[Tensor | None]:
        """gB = A⁻¹ G,  gA = -(gB Xᴴ + X gBᴴ) / 2"""
        gB, gA = cls.again(A, L, G, op, tier), None
        if for_A is not None:
            gA = summed_product(torch.cat([gB, X], -1), torch.cat([X, gB], -1), for_A, -0.5, "mirrored", tier)
        return [gA, None if for_B is None else gB.sum_to_size(for_B)]

    @classmethod
    def push_forward(
        cls, A: Tensor, X: Tensor, L: Tensor, op: str, tier: str | None, dA: Tensor | None, dB: Tensor | None
    ) -> Tensor:
        """dX = A⁻¹ (dB - dA X)"""
        change = torch.zeros_like(X) if dB is None else dB
        if dA is not None:
            change = change - times((dA + dA.mH) / 2, X, tier)
        return cls.again(A, L, change, op, tier)


solve = register(Solve)


class RefinedSolve(Solve):
    """A cheaper factor is too rough to keep, so after one a derivative is another refined solve."""

    schema = f"refined_{Solve.schema}"
    synchronises = True

    @staticmethod
    def compute(A: Tensor, B: Tensor, op: str, tier: str | None) -> Results:
        kept = kept_factor.is_kept_by_refined_solve(A, check_system(op, A, B))
        return with_kept_factor(solve_refined(A, B, op, tier, needs_factor=kept), A, kept, tier)

    @staticmethod
    def compute_untracked(A: Tensor, B: Tensor, op: str, tier: str | None) -> Results:
        return solve_refined(A, B, op, tier)[:2]

    @staticmethod
    def shapes(A: Tensor, B: Tensor, op: str, *_: object) -> Shapes:
        shape = check_system(op, A, B)
        return [(shape, A.dtype), *by_products(A, kept_factor.is_kept_by_refined_solve(A, shape))]


refined_solve = register(RefinedSolve)


def inverse(A: Tensor, L: Tensor, tier: str | None) -> Tensor:
    """Its batch broadcasts to A's. A traced graph may later get an A with other strides, so there it is A's own."""
    if serves(L, A):
        return cholesky_inverse(without_repeats(L) if is_plain(L) else L, False, tier)
    A = without_repeats(A) if are_final(A) else A
    return cholesky_inverse(factor(A, None, "cholesky_ex", False, "full", tier)[0], False, tier)


class LogDeterminant(Definite):
    schema = "logdet(Tensor A, str? tier) -> (Tensor, Tensor, Tensor)"
    operands = 1

    @staticmethod
    def compute(A: Tensor, tier: str | None) -> Results:
        return with_kept_factor(run_definite(A, None, "logdet", tier), A, is_kept(A), tier)

    @staticmethod
    def compute_untracked(A: Tensor, tier: str | None) -> Results:
        return run_definite(A, None, "logdet", tier)[:2]

    @staticmethod
    def shapes(A: Tensor, tier: str | None) -> Shapes:
        return [(check_system("logdet", A), A.dtype.to_real()), *by_products(A, is_kept(A))]

    @staticmethod
    def keep(A: Tensor, result: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, L]

    @staticmethod
    def pull_back(A: Tensor, L: Tensor, tier: str | None, G: Tensor, for_A: Shape) -> list[Tensor]:
        return [G[..., None, None] * inverse(A, L, tier)]

    @staticmethod
    def push_forward(A: Tensor, L: Tensor, tier: str | None, dA: Tensor) -> Tensor:
        return (inverse(A, L, tier).conj() * dA).real.sum((-2, -1))


logdet = register(LogDeterminant)
