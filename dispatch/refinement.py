"""`solve(precision="fast")`: factor in cheaper arithmetic, and correct X until its residual stops shrinking.

    L := chol(A)                float32 for float64 input, one fp16 product for float32
    X := X + (L Lᵀ)⁻¹ R         in float32
    R := B - A X                in float64

Progress is the largest |R| / (|A| |X| + |B|) of the whole call, in eps. The host reads it after each step.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from dispatch import capabilities, precision, records
from dispatch.execution import plan_into, plan_new
from dispatch.folding import without_repeats
from dispatch.problem import member_stride
from dispatch.program import Results
from dispatch.records import Record, combined
from dispatch.solve_plans import plan_for, shape_of
from dispatch.system import System, View, view_of

MOST_STEPS = 12
# A full-precision solve leaves more than this.
NEGLIGIBLE = {torch.float32: 1 / 16, torch.float64: 0.2}
# What rounding alone can leave: of X, and in float64 of R too. Progress that ends above this has stalled.
ROUNDING = {torch.float32: 0.5, torch.float64: 4}


class Attempt(NamedTuple):
    X: torch.Tensor | None  # None if it stalled
    steps: int  # corrections, after the first solve
    ran: list[Record]


def solve_refined(A: torch.Tensor, B: torch.Tensor, op: str, tier: str | None, needs_factor: bool = False) -> Results:
    """X and `info`, which are those of full precision if refinement would be slower or stalls.

    Then the factor follows if it was stored. A cheaper one is too rough for a caller who `needs_factor`.
    """
    system = System(op, View(*view_of(A)), View(*view_of(B)), None, (), tier)
    record, run = plan_for(*system)
    shape, distinct = shape_of(system), without_repeats(A)
    pays = precision.refinement_pays(distinct.shape, shape, A.dtype, capabilities.of_device(A.device))
    tried = pays and not needs_factor and record.tier != "torch" and has_one_batch_stride(distinct, shape)
    X, steps, ran = refine(distinct, B.expand(shape), tier) if tried else Attempt(None, 0, [])
    details: dict[str, object] = dict(arithmetic="fast" if tried else "full", steps=steps)
    if X is None:
        results = run(A, B)
        ran.append(record)
        details |= dict(stalled=True) if tried else {}
    else:
        results = X, A.new_zeros(A.shape[:-2], dtype=torch.int32)
    records.write(combined(replace(record, precision="fast", kernels=(), config=ran[0].config), ran, **details))
    return results


def has_one_batch_stride(A: torch.Tensor, solution: torch.Size) -> bool:
    """Without one, every step would copy A."""
    whole = A.expand(*solution[:-2], -1, -1)
    return member_stride(whole.shape, whole.stride()) is not None


def factor_cheaply(A: torch.Tensor, tier: str | None) -> tuple[Record, Results]:
    if A.dtype == torch.float32:
        record, run = plan_new(A, None, ("solve", False, "fast", tier))
        return record, run(A, None, None, None)
    L = A.to(torch.float32, memory_format=torch.contiguous_format)  # outside float32's range, a pivot fails
    plan = plan_into(L, None, L, ("solve", False, "full", tier))
    assert plan is not None
    return plan.record, plan.run(L, L, None, None)


def refine(A: torch.Tensor, B: torch.Tensor, tier: str | None) -> Attempt:
    """B has the shape of X."""
    factoring, (L, info) = factor_cheaply(A, tier)
    if info.any():
        return Attempt(None, 0, [factoring])
    X, narrow = B.new_zeros(B.shape), B.new_empty(B.shape, dtype=torch.float32)
    solving, solve = plan_for("cholesky_solve", view_of(L), view_of(narrow), None, (False,), tier)
    measuring, measure = plan_for("residual", view_of(A), view_of(B), None, (), tier)
    ran, limits, R, before = [factoring, solving, measuring], torch.finfo(A.dtype), B, math.inf
    for step in range(MOST_STEPS + 1):
        size = R.abs().amax(-2, keepdim=True).clamp_(min=limits.tiny)  # keeps each column in float32's range
        X.addcmul_(solve(L, torch.div(R, size, out=narrow), None)[0], size)
        R, ratios = measure(A, B, X, None, None)
        now = ratios.max().item() / limits.eps
        if now <= NEGLIGIBLE[A.dtype] or not now < before / 2:
            return Attempt(X if now <= ROUNDING[A.dtype] else None, step, ran)
        before = now
    return Attempt(None, MOST_STEPS, ran)
