"""The last result of `solve`, `refined_solve` and `logdet`: A's factor for the backward pass, or 0 x 0 matrices.

An eager call keeps a factor that is expanded wherever A is. Through torch.ops it is always contiguous.

A saved graph has that shape built in, and has chosen its backward pass by it. So the numbers here are a file format.
They began as copies of tuning numbers, but must stay as they are when those change.
"""

import math
from collections.abc import Sequence

import torch

from dispatch.ops.factor import FACTOR
from dispatch.planning.execution import plan
from dispatch.planning.folding import without_repeats
from dispatch.planning.selection import setup_for

Tensor = torch.Tensor

LARGEST_NOT_KEPT = 64
# `refined_solve` also keeps none from these orders on, if A has at least ROWS_A_COLUMN rows for each right-hand side.
FLOAT32_ORDER, FAST_FLOAT64_ORDER, OTHER_ORDER = 16384, 8192, 2048
ROWS_A_COLUMN = 2048
FAST_FLOAT64_ARCHS = ("sm_80", "sm_90", "sm_100", "gfx90a", "gfx942", "gfx950")


def is_kept(A: Tensor) -> bool:
    return A.shape[-1] > LARGEST_NOT_KEPT


def is_kept_by_refined_solve(A: Tensor, solution: Sequence[int]) -> bool:
    """Reads no values or strides, so that a tracer can ask too."""
    if A.dtype == torch.float32:
        order = FLOAT32_ORDER
    else:
        order = FAST_FLOAT64_ORDER if setup_for(A.device).device.arch in FAST_FLOAT64_ARCHS else OTHER_ORDER
    n = A.shape[-1]
    if n < order or math.prod(solution) == 0:
        return is_kept(A)
    return n < math.prod(solution) // math.prod(A.shape[:-1]) * ROWS_A_COLUMN


def shape_for(A: Tensor, kept: bool) -> Sequence[int]:
    return A.shape if kept else (*A.shape[:-2], 0, 0)


def with_kept_factor(results: Sequence[Tensor], A: Tensor, kept: bool, tier: str | None) -> tuple[Tensor, ...]:
    """An operator's three results, from those of a plan, which may or may not have stored the factor."""
    result, info, *stored = results
    if not kept:
        return result, info, A.new_empty(shape_for(A, kept))
    if stored:
        L = stored[0]
    else:
        inputs = without_repeats(A), None
        L, _ = plan(FACTOR, inputs, ("cholesky_ex", False, "full", tier)).run(inputs)
    return result, info, L if L.shape == A.shape else L.expand(A.shape)
