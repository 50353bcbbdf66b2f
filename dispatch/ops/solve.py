"""`solve` and `solve_ex`: one launch for a small A, and otherwise the factorization and `cholesky_solve`.

`precision="fast"` factors in cheaper arithmetic, and corrects X until its residual stops shrinking.

    L := chol(A)                float32 for float64 input, one fp16 product for float32
    X := X + (L Lᵀ)⁻¹ R         in float32
    R := B - A X                in float64

Progress is the largest |R| / (|A| |X| + |B|) of the whole call, in eps. The host reads it after each step.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatch.bridge.failures import raise_failures
from dispatch.bridge.operator import Shape, Tangent
from dispatch.call import Call, Inputs, Launch, Op, Plan, Primitives, Results, Runner, Sample, Shapes, Sizes
from dispatch.ops import definite
from dispatch.ops.cholesky_solve import CHOLESKY_SOLVE
from dispatch.ops.factor import FACTOR, rows_within, without_padding
from dispatch.ops.product import summed_product, times
from dispatch.planning.checks import check_flag, check_precision, check_system, check_tensor
from dispatch.planning.execution import plan
from dispatch.planning.folding import without_repeats
from dispatch.planning.plans import make_plan
from dispatch.planning.selection import first_unmet, setup_for
from dispatch.records import FrozenMapping, Record, combined, write
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import has_one_batch_stride
from dispatch.tiers import Tier, pinned_tier, torch_tier
from dispatch.tiers.configs import LARGEST_FUSED, Setup, refinement_pays

MOST_STEPS = 12
# A full-precision solve leaves more than this.
NEGLIGIBLE = {torch.float32: 1 / 16, torch.float64: 0.2}
# What rounding alone can leave: of X, and in float64 of R too. Progress that ends above this has stalled.
ROUNDING = {torch.float32: 0.5, torch.float64: 4}


class SolveResult(NamedTuple):
    result: Tensor
    info: Tensor


def solve(
    A: Tensor, B: Tensor, *, tier: str | None = None, precision: str = "full", sizes: Tensor | None = None
) -> Tensor:
    """X with A X = B, for a positive-definite A, of which only the lower triangle is used.

    As in `torch.linalg.solve`, B is a batch of vectors if its shape is (n,) or A.shape[:-1], and otherwise of matrices.
    Raises `torch.linalg.LinAlgError` as `cholesky` does, and synchronises to find that out.

    `precision="fast"` is as accurate. It refines from a cheaper factor, where that takes less time.

    With `sizes`, of A's batch shape, each member is just the leading rows and columns of its A, and as many rows of its
    B. The rest of its X is zero.
    """
    return _solve("solve", A, B, sizes, precision, tier, check_errors=True).result


def solve_ex(
    A: Tensor, B: Tensor, *, check_errors: bool = False, tier: str | None = None, sizes: Tensor | None = None
) -> SolveResult:
    """Like `solve`, but returns `(result, info)` and does not synchronise unless `check_errors` is set.

    `info` is that of `cholesky_ex(A, sizes=sizes)`.
    """
    check_flag("solve_ex", "check_errors", check_errors)
    return _solve("solve_ex", A, B, sizes, "full", tier, check_errors)


def _solve(op: str, A: Tensor, B: Tensor, sizes: Sizes, precision: str, tier: Tier, check_errors: bool) -> SolveResult:
    check_tensor(op, "A", A)
    check_tensor(op, "B", B)
    check_precision(op, precision, A.dtype)
    vectors = B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1])
    B = B.unsqueeze(-1) if vectors else B
    if sizes is None:
        X, info, *_ = (SOLVE if precision == "full" else REFINED_SOLVE).for_user((A, B), (op, pinned_tier(tier)))
    else:
        X, info, _ = RAGGED_SOLVE.for_user((A, B, sizes), (op, precision, pinned_tier(tier)))
    if check_errors:
        raise_failures(op, info)
    return SolveResult(X.squeeze(-1) if vectors else X, info)


class Solve(definite.Definite):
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

    def after_factor(self, factor: Plan, call: Call, setup: Setup) -> Plan:
        return solve_plan(factor.record, call, call.inputs[1], setup).wrapped_in(factor_and_solve, factor.run)

    def keep(self, A: Tensor, B: Tensor, X: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, X, L]

    def again(self, A: Tensor, L: Tensor, B: Tensor, op: str, tier: Tier) -> Tensor:
        """A⁻¹ B"""
        return CHOLESKY_SOLVE(L, B, False, tier) if definite.serves(L, A) else self(A, B, op, tier)[0]

    def pull_back(
        self, A: Tensor, X: Tensor, L: Tensor, op: str, tier: Tier, G: Tensor, for_A: Shape, for_B: Shape
    ) -> list[Tensor | None]:
        """gB = A⁻¹ G,  gA = -(gB Xᴴ + X gBᴴ) / 2"""
        gB, gA = self.again(A, L, G, op, tier), None
        if for_A is not None:
            gA = summed_product(torch.cat([gB, X], -1), torch.cat([X, gB], -1), for_A, -0.5, "mirrored", tier)
        return [gA, None if for_B is None else gB.sum_to_size(for_B)]

    def push_forward(self, A: Tensor, X: Tensor, L: Tensor, op: str, tier: Tier, dA: Tangent, dB: Tangent) -> Tensor:
        """dX = A⁻¹ (dB - dA X)"""
        change = torch.zeros_like(X) if dB is None else dB
        if dA is not None:
            change = change - times((dA + dA.mH) / 2, X, tier)
        return self.again(A, L, change, op, tier)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        return (Sample(tier, self.plain(5, 40, 1, dtype, where, "solve")) for tier in ("gluon", "triton"))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        if n <= LARGEST_FUSED:
            yield from (self.plain(8, n, columns, dtype, where, "solve") for columns in (1, 4, max(n, 36)))


class RefinedSolve(Solve):
    """A cheaper factor is too rough to keep, so after one a derivative is another refined solve."""

    schema = f"refined_{Solve.schema}"
    synchronises = True

    def keeps_factor(self, A: Tensor, *rest: Any) -> bool:
        return definite.is_kept_by_refined_solve(A, self.shapes(A, *rest)[0][0])

    def compute(self, inputs: Inputs, options: Any, tracked: bool = True) -> Results:
        results = solve_refined(inputs, options, needs_factor=tracked and self.keeps_factor(*inputs, *options))
        return self.with_factor(results, inputs, options) if tracked else results[:2]


class RaggedSolve(definite.Ragged):
    """It does not refine, so `precision` only goes into the record."""

    name, operands, ranks = "solve", ("A", "B", "sizes"), (2, 2, 0, 2, 0, 2)
    schema = (
        "ragged_solve(Tensor A, Tensor B, Tensor sizes, str op, str precision, str? tier) -> (Tensor, Tensor, Tensor)"
    )

    def labels(self, *options: Any) -> tuple[str, str]:
        return options[0], options[1]

    def shapes(self, A: Tensor, B: Tensor, sizes: Tensor, op: str, *_: object) -> Shapes:
        return [*SOLVE.shapes(A, B, op), (A.shape, A.dtype)]

    def plan(self, record: Record, call: Call, setup: Setup) -> Plan:
        if record.precision != "full":
            record = combined(record, (), arithmetic="full", steps=0)
        factor = definite.factor_plan(record, call.matrix, call.inputs[-1], setup)
        return solve_plan(factor.record, call, call.results()[0], setup).wrapped_in(solve_within_sizes, factor.run)

    def keep(self, A: Tensor, B: Tensor, sizes: Tensor, X: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, sizes, X, L]

    def pull_back(
        self, A: Tensor, sizes: Tensor, X: Tensor, L: Tensor, op: str, precision: str, tier: Tier, G: Tensor,
        for_A: Shape, for_B: Shape, _: Shape,
    ) -> list[Tensor | None]:  # fmt: skip
        rows = rows_within(sizes, A.shape[-1]).unsqueeze(-1)
        gA, gB = SOLVE.pull_back(definite.padded(A, L, sizes), X, L, op, tier, G.where(rows, 0), for_A, G.shape)
        assert gB is not None
        gB = None if for_B is None else gB.where(rows, 0).sum_to_size(for_B)
        return [None if gA is None else without_padding(gA, sizes), gB, None]

    def push_forward(
        self, A: Tensor, sizes: Tensor, X: Tensor, L: Tensor, op: str, precision: str, tier: Tier, dA: Tangent,
        dB: Tangent, _: Tangent,
    ) -> Tensor:  # fmt: skip
        rows = rows_within(sizes, A.shape[-1]).unsqueeze(-1)
        dA, dB = None if dA is None else without_padding(dA, sizes), None if dB is None else dB.where(rows, 0)
        return SOLVE.push_forward(definite.padded(A, L, sizes), X, L, op, tier, dA, dB).where(rows, 0)


class Residual(Op):
    """R = B - A X, summed in float64, and the ratios |R| / (|A| |X| + |B|). A is symmetric, and X contiguous."""

    name, operands = "residual", ("A", "B", "X")

    def shapes(self, A: Tensor, B: Tensor, X: Tensor) -> Shapes:
        return [(X.shape, X.dtype)] * 2

    def on_torch(self, A: Tensor, B: Tensor, X: Tensor) -> Results:
        return (R := B - A @ X), R.abs() / (A.abs() @ X.abs() + B.abs())

    def launches(self, tier: Primitives, *tensors: Tensor) -> Iterator[Launch]:
        from triton_kernels.cholesky.residual import launch_residual

        yield launch_residual(*tensors)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        yield Sample("triton", self.plain(5, 160, 1, dtype, where))


SOLVE, REFINED_SOLVE, RAGGED_SOLVE, RESIDUAL = Solve(), RefinedSolve(), RaggedSolve(), Residual()


def solve_plan(record: Record, call: Call, B: Tensor, setup: Setup) -> Plan:
    """`cholesky_solve` with a new factor of the call's matrix. Its kernels join those in the factorization's record."""
    rest = Call(CHOLESKY_SOLVE, (call.matrix.new_empty(call.matrix.shape), B), (False,), call.tier)
    ran, solve = make_plan("torch" if first_unmet(record.tier, rest, setup.device) else record.tier, rest, setup)
    config = FrozenMapping(**{**record.config, **ran.config})
    return Plan(replace(record, kernels=record.kernels + ran.kernels, config=config), solve)


def factor_and_solve(factor: Runner, solve: Runner, inputs: Inputs) -> Results:
    A, B = inputs
    L, info = factor((A, None))
    return *solve((L, B)), info, L


def solve_within_sizes(factor: Runner, solve: Runner, inputs: Inputs) -> Results:
    A, B, sizes = inputs
    L, info = factor((A, sizes))
    padding = rows_within(sizes, A.shape[-1]).logical_not_().unsqueeze(-1)
    (X,) = solve((L, torch.where(padding, 0, B).contiguous()))
    return X.masked_fill_(padding, 0), info, L  # a member that failed has NaN there


def solve_refined(inputs: Inputs, options: tuple[str, str | None], needs_factor: bool) -> Results:
    """X and `info`, which are those of full precision if refinement would be slower or stalls.

    Then the factor follows if it was stored. A cheaper one is too rough for a caller who `needs_factor`.
    """
    (record, run), (A, B), (_, tier) = plan(SOLVE, inputs, options), inputs, options
    (shape, _), distinct = SOLVE.shapes(A, B, *options)[0], without_repeats(A)
    may_refine = record.tier != "torch" and not needs_factor
    pays = may_refine and refinement_pays(distinct.shape, shape, A.dtype, setup_for(A.device))
    tried = pays and has_one_batch_stride(distinct.expand(*shape[:-2], -1, -1))  # or every step would copy A
    X, steps, ran = refine(distinct, B.expand(shape), tier) if tried else (None, 0, [])
    details: dict[str, object] = dict(arithmetic="fast" if tried else "full", steps=steps)
    if X is None:
        results = run((A, B))
        ran.append(record)
        details |= dict(stalled=True) if tried else {}
    else:
        results = X, A.new_zeros(A.shape[:-2], dtype=torch.int32)
    write(combined(replace(record, precision="fast", kernels=(), config=ran[0].config), ran, **details))
    return results


def factor_cheaply(A: Tensor, tier: Tier) -> tuple[Record, Results]:
    if A.dtype == torch.float32:
        record, run = plan(FACTOR, (A, None), ("solve", False, "fast", tier))
        return record, run((A, None))
    L = A.to(torch.float32, memory_format=torch.contiguous_format)  # outside float32's range, a pivot fails
    record, run = plan(FACTOR, (L, None), ("solve", False, "full", tier), L)
    return record, run((L, None), L)


def refine(A: Tensor, B: Tensor, tier: Tier) -> tuple[Tensor | None, int, list[Record]]:
    """X, or None if it stalled, the number of corrections after the first solve, and what ran. B has X's shape."""
    factoring, (L, info) = factor_cheaply(A, tier)
    if info.any():
        return None, 0, [factoring]
    X, narrow = B.new_zeros(B.shape), B.new_empty(B.shape, dtype=torch.float32)
    solving, solve = plan(CHOLESKY_SOLVE, (L, narrow), (False, tier))
    measuring, measure = plan(RESIDUAL, (A, B, X), (tier,))
    ran, limits, R, before = [factoring, solving, measuring], torch.finfo(A.dtype), B, math.inf
    for step in range(MOST_STEPS + 1):
        size = R.abs().amax(-2, keepdim=True).clamp_(min=limits.tiny)  # keeps each column in float32's range
        X.addcmul_(solve((L, torch.div(R, size, out=narrow)))[0], size)
        R, ratios = measure((A, B, X))
        now = ratios.max().item() / limits.eps
        if now <= NEGLIGIBLE[A.dtype] or not now < before / 2:
            return X if now <= ROUNDING[A.dtype] else None, step, ran
        before = now
    return None, MOST_STEPS, ran
