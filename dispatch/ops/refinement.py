"""`solve(precision="fast")` factors in cheaper arithmetic, and corrects X until its residual stops shrinking.

    L := chol(A)                float32 for float64 input, one fp16 product for float32
    X := X + (L Lᵀ)⁻¹ R         in float32
    R := B - A X                in float64

Progress is the largest |R| / (|A| |X| + |B|) of the whole call, in eps. The host reads it after each step.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dispatch.call import Inputs, Launch, Op, Primitives, Results, Sample, Shapes
from dispatch.ops.cholesky_solve import CHOLESKY_SOLVE
from dispatch.ops.factor import FACTOR
from dispatch.planning.execution import plan
from dispatch.planning.folding import without_repeats
from dispatch.planning.selection import setup_for
from dispatch.records import Record, combined, write
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import has_one_batch_stride
from dispatch.tiers import Tier
from dispatch.tiers.configs import refinement_pays

MOST_STEPS = 12
# A full-precision solve leaves more than this.
NEGLIGIBLE = {torch.float32: 1 / 16, torch.float64: 0.2}
# What rounding alone can leave: of X, and in float64 of R too. Progress that ends above this has stalled.
ROUNDING = {torch.float32: 0.5, torch.float64: 4}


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


RESIDUAL = Residual()


def solve_refined(full: Op, inputs: Inputs, options: tuple[str, str | None], needs_factor: bool) -> Results:
    """X and `info`, which are those of full precision if refinement would be slower or stalls.

    Then the factor follows if it was stored. A cheaper one is too rough for a caller who `needs_factor`.
    """
    (record, run), (A, B), (_, tier) = plan(full, inputs, options), inputs, options
    (shape, _), distinct = full.shapes(A, B, *options)[0], without_repeats(A)
    may_refine = record.tier != "torch" and not needs_factor and not A.is_complex()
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
