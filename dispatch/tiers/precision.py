"""Which arithmetic a call gets: the cheapest that was asked for, unless a more accurate one is as fast.

Pure functions of the problem and the capabilities, like the rest of selection.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dispatch.runtime.capabilities import CDNA, FAST_FLOAT64, NATIVE_FP8
from dispatch.tiers.configs import Setup

PRECISIONS = ("full", "fast", "coarse")


@dataclass(frozen=True)
class Least:
    """A problem's least n, and its least batch x n³."""

    order: int
    work: int = 0

    def met_by(self, batch: int, n: int) -> bool:
        return n >= self.order and batch * n**3 >= self.work


@dataclass(frozen=True)
class Thresholds:
    """Where cheaper arithmetic starts to pay, as measured on an H100. No table changes them."""

    gluon_fast: Least = Least(129, 1 << 24)  # up to n = 128 there are no updates to speak of
    triton_fast: Least = Least(512, 1 << 35)
    coarse: Least = Least(4096, 1 << 40)
    # A solve is refined from this n, if each matrix has at least `rows_a_column` rows for each right-hand side.
    refined_float32: int = 16384
    refined_float64: int = 8192
    refined_slow_float64: int = 2048  # an estimate, for GPUs whose float64 runs at 1/32 of float32's rate or less
    rows_a_column: int = 2048


# Cheaper arithmetic wherever the kernels have it, for samples and tests.
AT_ANY_SIZE = Thresholds(Least(129), Least(33), Least(129), 1, 1, 1, 0)


def arithmetic_for(tier: str, precision: str, batch: int, n: int, setup: Setup) -> str:
    least, size, device = setup.given(Thresholds) or Thresholds(), (batch, n), setup.device
    if precision == "full" or tier == "torch" or device.lacks_tensor_cores:
        return "full"
    if tier == "triton":
        return "fast" if least.triton_fast.met_by(*size) else "full"
    if precision == "coarse" and device.sm in NATIVE_FP8 and least.coarse.met_by(*size):
        return "coarse"
    return "fast" if least.gluon_fast.met_by(*size) else "full"


def refinement_pays(matrices: Sequence[int], solution: Sequence[int], dtype: torch.dtype, setup: Setup) -> bool:
    """From the shapes of A and X. Each step reads A and L once for every column, so there must be few."""
    least, n, device = setup.given(Thresholds) or Thresholds(), matrices[-1], setup.device
    if dtype == torch.float32 and device.lacks_tensor_cores:  # the factor would be that of full precision anyway
        return False
    if dtype == torch.float32:
        order = least.refined_float32
    elif device.sm in FAST_FLOAT64 or device.arch in CDNA:
        order = least.refined_float64
    else:
        order = least.refined_slow_float64
    if n < order or math.prod(solution) == 0:
        return False
    return n >= math.prod(solution) // math.prod(matrices[:-1]) * least.rows_a_column
