"""`solve` and `solve_ex`: one launch for a small A, and otherwise the factorization and `cholesky_solve`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatch.bridge.failures import raise_failures
from dispatch.bridge.operator import Shape
from dispatch.call import Call, Primitives, Sample, Shapes
from dispatch.ops import kept_factor
from dispatch.ops.cholesky_solve import CHOLESKY_SOLVE
from dispatch.ops.definite import Definite, serves
from dispatch.ops.product import summed_product, times
from dispatch.ops.refinement import solve_refined
from dispatch.planning.checks import check_flag, check_precision, check_system, check_tensor
from dispatch.planning.plans import Plan, make_plan
from dispatch.planning.routes import ROUTES
from dispatch.records import FrozenMapping, Record
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import Inputs, Launch, Results, Runner
from dispatch.tiers import pinned_tier, torch_tier
from dispatch.tiers.configs import LARGEST_FUSED, Setup


class SolveResult(NamedTuple):
    result: Tensor
    info: Tensor


def solve(A: Tensor, B: Tensor, *, tier: str | None = None, precision: str = "full") -> Tensor:
    """X with A X = B, for a positive-definite A, of which only the lower triangle is used.

    As in `torch.linalg.solve`, B is a batch of vectors if its shape is (n,) or A.shape[:-1], and otherwise of matrices.
    Raises `torch.linalg.LinAlgError` as `cholesky` does, and synchronises to find that out.

    `precision="fast"` is as accurate. It refines from a cheaper factor, where that takes less time.
    """
    return _solve("solve", A, B, precision, tier, check_errors=True).result


def solve_ex(A: Tensor, B: Tensor, *, check_errors: bool = False, tier: str | None = None) -> SolveResult:
    """Like `solve`, but returns `(result, info)` and does not synchronise unless `check_errors` is set.

    `info` is that of `cholesky_ex(A)`.
    """
    check_flag("solve_ex", "check_errors", check_errors)
    return _solve("solve_ex", A, B, "full", tier, check_errors)


def _solve(op: str, A: Tensor, B: Tensor, precision: str, tier: str | None, check_errors: bool) -> SolveResult:
    check_tensor(op, "A", A)
    check_tensor(op, "B", B)
    check_precision(op, precision, A.dtype)
    vectors = B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1])
    operation = SOLVE if precision == "full" else REFINED_SOLVE
    X, info, *_ = operation.for_user((A, B.unsqueeze(-1) if vectors else B), (op, pinned_tier(tier)))
    if check_errors:
        raise_failures(op, info)
    return SolveResult(X.squeeze(-1) if vectors else X, info)


class Solve(Definite):
    name, operands, ranks = "solve", ("A", "B"), (2, 2, 2, 0)
    schema = "solve(Tensor A, Tensor B, str op, str? tier) -> (Tensor, Tensor, Tensor)"
    joins_columns = True

    def labels(self, *options: Any) -> tuple[str, str]:
        return options[0], "full"

    def shapes(self, A: Tensor, B: Tensor, op: str, *_: object) -> Shapes:
        return [(check_system(op, "A", A, B), A.dtype), (A.shape[:-2], torch.int32)]

    def on_torch(self, A: Tensor, B: Tensor, op: str) -> Results:
        L, info = torch_tier.cholesky(A, False)
        return torch_tier.cholesky_solve(L, B, False), info

    def launches(self, tier: Primitives, A: Tensor, B: Tensor, X: Tensor, info: Tensor, op: str) -> Iterator[Launch]:
        yield tier.fused(A, B, X, info)  # members that share one A all write the same `info`

    def after_factor(self, record: Record, call: Call, setup: Setup, factor: Plan) -> Plan:
        A, B = call.inputs
        rest = Call(CHOLESKY_SOLVE, (A.new_empty(A.shape), B), (False,), call.tier)
        solve = make_plan("torch" if ROUTES[record.tier].first_unmet(rest, setup.device) else record.tier, rest, setup)
        kernels, config = factor.record.kernels + solve.record.kernels, {**factor.record.config, **solve.record.config}
        record = replace(record, kernels=kernels, config=FrozenMapping(**config))
        return Plan(record, partial(factor_and_solve, factor.run, solve.run))

    def keep(self, A: Tensor, B: Tensor, X: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, X, L]

    def again(self, A: Tensor, L: Tensor, B: Tensor, op: str, tier: str | None) -> Tensor:
        """A⁻¹ B"""
        return CHOLESKY_SOLVE(L, B, False, tier) if serves(L, A) else self(A, B, op, tier)[0]

    def pull_back(
        self, A: Tensor, X: Tensor, L: Tensor, op: str, tier: str | None, G: Tensor, for_A: Shape, for_B: Shape
    ) -> list[Tensor | None]:
        """gB = A⁻¹ G,  gA = -(gB Xᴴ + X gBᴴ) / 2"""
        gB, gA = self.again(A, L, G, op, tier), None
        if for_A is not None:
            gA = summed_product(torch.cat([gB, X], -1), torch.cat([X, gB], -1), for_A, -0.5, "mirrored", tier)
        return [gA, None if for_B is None else gB.sum_to_size(for_B)]

    def push_forward(
        self, A: Tensor, X: Tensor, L: Tensor, op: str, tier: str | None, dA: Tensor | None, dB: Tensor | None
    ) -> Tensor:
        """dX = A⁻¹ (dB - dA X)"""
        change = torch.zeros_like(X) if dB is None else dB
        if dA is not None:
            change = change - times((dA + dA.mH) / 2, X, tier)
        return self.again(A, L, change, op, tier)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        return (Sample(tier, self.plain(5, 40, 1, dtype, where, "solve")) for tier in ("gluon", "triton"))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        return (
            self.plain(8, n, columns, dtype, where, "solve") for columns in (1, 4, max(n, 36)) if n <= LARGEST_FUSED
        )


class RefinedSolve(Solve):
    """A cheaper factor is too rough to keep, so after one a derivative is another refined solve."""

    schema = f"refined_{Solve.schema}"
    synchronises = True

    def compute(self, inputs: Inputs, options: Any, tracked: bool = True) -> Results:
        (A, B), (op, tier) = inputs, options
        kept = tracked and kept_factor.is_kept_by_refined_solve(A, check_system(op, "A", A, B))
        results = solve_refined(SOLVE, A, B, options, needs_factor=kept)
        return kept_factor.with_kept_factor(results, A, kept, tier) if tracked else results[:2]

    def declared(self, A: Tensor, *rest: Any) -> Shapes:
        X, info = self.shapes(A, *rest)
        return [X, info, (kept_factor.shape_for(A, kept_factor.is_kept_by_refined_solve(A, X[0])), A.dtype)]


SOLVE, REFINED_SOLVE = Solve(), RefinedSolve()


def factor_and_solve(factor: Runner, solve: Runner, inputs: Inputs) -> Results:
    A, B = inputs
    L, info = factor((A, None))
    return *solve((L, B)), info, L
