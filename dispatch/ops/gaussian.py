"""`gaussian_log_prob`: log N(x; 0, A) as one autograd node. With L Lᵀ = A, L z = x and α = A⁻¹ x:

    p = -(zᵀ z + log det A + n log 2π) / 2          gA = g (α αᵀ - A⁻¹) / 2          gx = -g α

That gradient takes 2n³/3 operations, where the way through the factor's gradient takes 5n³/3.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatch.bridge.failures import raise_failures
from dispatch.bridge.operator import Operator, Shape, Tangent
from dispatch.bridge.tensors import are_final, is_plain
from dispatch.call import (
    Call,
    Capabilities,
    Inputs,
    Launch,
    Op,
    Plan,
    Primitives,
    Record,
    Results,
    Runner,
    Sample,
    Setup,
    Shapes,
    Sizes,
    View,
)
from dispatch.ops.cholesky_inverse import CHOLESKY_INVERSE
from dispatch.ops.cholesky_solve import CHOLESKY_SOLVE
from dispatch.ops.definite import LARGEST_NOT_KEPT, serves
from dispatch.ops.factor import FACTOR, rows_within, without_padding
from dispatch.ops.product import summed_product, times
from dispatch.planning.checks import check_flag, check_points, check_sizes
from dispatch.planning.execution import run_on_kernels
from dispatch.planning.folding import Folding, broadcast_dims, without_repeats
from dispatch.planning.plans import direct_plan, make_plan
from dispatch.tiers import Tier, pinned_tier, torch_tier
from dispatch.tiers.blocked import LOWER, UPPER


class LogProbResult(NamedTuple):
    log_prob: Tensor
    info: Tensor


def gaussian_log_prob(A: Tensor, x: Tensor, *, tier: str | None = None, sizes: Tensor | None = None) -> Tensor:
    """log N(x; 0, A), for real covariances A of (..., n, n) and x of (..., n). Only the lower triangle of A is used.

    The batches broadcast, and a matrix that many x share is factored once. With `sizes`, of A's batch shape, each
    member has just its leading rows and columns, and as many entries of x.

    Raises `torch.linalg.LinAlgError` as `cholesky` does, and synchronises to find that out.
    """
    result, info, _, _ = GAUSSIAN.for_user((A, x, sizes), ("gaussian_log_prob", pinned_tier(tier)))
    raise_failures("gaussian_log_prob", info)
    return result


def gaussian_log_prob_ex(
    A: Tensor, x: Tensor, *, check_errors: bool = False, tier: str | None = None, sizes: Tensor | None = None
) -> LogProbResult:
    """Like `gaussian_log_prob`, but returns `(log_prob, info)` and does not synchronise unless `check_errors` is set.

    `info` is that of `cholesky_ex(A)`. A member that failed gets NaN. If the loss leaves it out, its gradient is zero.
    """
    check_flag("gaussian_log_prob_ex", "check_errors", check_errors)
    result, info, _, _ = GAUSSIAN.for_user((A, x, sizes), ("gaussian_log_prob_ex", pinned_tier(tier)))
    if check_errors:
        raise_failures("gaussian_log_prob_ex", info)
    return LogProbResult(result, info)


class Gaussian(Operator):
    """For the backward pass it also returns L above n = 64, and then z too if A has the whole batch. Otherwise they
    have no rows. Saved graphs rely on these shapes.
    """

    name, operands, ranks = "gaussian_log_prob", ("A", "x", "sizes"), (2, 1, 0, 0, 0, 2, 1)
    schema = f"{name}(Tensor A, Tensor x, Tensor? sizes, str op, str? tier) -> (Tensor, Tensor, Tensor, Tensor)"
    torch_kernel, factors = "linalg.cholesky_ex", True

    def labels(self, *options: Any) -> tuple[str, str]:
        return options[0], "full"

    def shapes(self, A: Tensor, x: Tensor, sizes: Sizes, op: str, *_: object) -> Shapes:
        batch, own, n = check_points(op, A, x), tuple(A.shape[:-2]), A.shape[-1]
        if isinstance(sizes, View):  # as in `Factor`
            check_sizes(op, sizes, A)
        kept = n if n > LARGEST_NOT_KEPT else 0
        L, z = (*own, kept, kept), (*own, kept if batch == own else 0)
        return [(batch, A.dtype), (own, torch.int32), (L, A.dtype), (z, A.dtype)]

    def on_torch(self, A: Tensor, x: Tensor, sizes: Sizes, op: str) -> Results:
        p, info, L, Z = POINTS.on_torch(A, x.unsqueeze(-1), sizes)
        shapes = [shape for shape, _ in self.shapes(A, x, sizes, op)]
        return (
            p[..., 0, 0].clone(),
            info,
            kept_as(shapes[2], L.contiguous()),
            kept_as(shapes[3], Z[..., 0].contiguous()),
        )

    def launches(
        self,
        tier: Primitives,
        A: Tensor,
        x: Tensor,
        sizes: Sizes,
        p: Tensor,
        info: Tensor,
        L: Tensor,
        z: Tensor,
        op: str,
    ) -> Iterator[Launch]:
        if A.shape[-1] <= LARGEST_NOT_KEPT:
            yield tier.gaussian(A, x, sizes, None, p, info)
        else:
            yield from POINTS.launches(tier, A, as_column(x), sizes, p, info, L, as_column(z))

    def plan(self, record: Record, call: Call, setup: Setup) -> Plan:
        (A, _, sizes), batch, shapes = call.inputs, call.batch(), [each.shape for each in call.results()]
        if math.prod(batch) * call.n == 0:
            ran, factor = make_plan(record.tier, Call(FACTOR, (A, sizes), (record.op, False, "full")), setup)
            return Plan(replace(record, kernels=ran.kernels, config=ran.config), factor).wrapped_in(
                without_points, shapes
            )
        distinct = (A if sizes else without_repeats(A)).shape  # repeats may differ in their sizes
        if distinct[:-2] == batch:
            return direct_plan(record, call, setup)
        folding = Folding((*batch, call.n, 1), broadcast_dims(distinct, (*batch, 1, 1)))
        plan = direct_plan(record, Call(POINTS, as_points(folding, call.inputs), ()), setup)
        return plan.wrapped_in(run_as_points, folding, distinct, shapes)

    def as_declared(self, results: Results) -> Results:
        return tuple(each.contiguous() for each in results)

    def keep(self, A: Tensor, x: Tensor, sizes: Sizes, p: Tensor, *later: Tensor) -> list[Tensor | None]:
        return [A, x, sizes, *later]

    def pull_back(
        self, A: Tensor, x: Tensor, sizes: Sizes, info: Tensor, L: Tensor, z: Tensor, op: str, tier: Tier, g: Tensor,
        for_A: Shape, for_x: Shape, _: Shape,
    ) -> list[Tensor | None]:  # fmt: skip
        if for_A is not None and g.shape == info.shape and are_final(A, x, g) and without_repeats(L) is L:
            backward, given = (KEPT_BACKWARD, (L, z)) if z.shape[-1] else (BACKWARD, (A, x))
            if planned := run_on_kernels(backward, (*given, g, sizes), (tier,)):
                return [planned[0], None if for_x is None else planned[1].sum_to_size(for_x), None]

        L = factor_for(A, sizes, L, tier)
        alpha = left_out(alpha_for(L, x, sizes, tier), info, g)
        weighted, gA = g[..., None, None] * alpha, None
        if for_A is not None:
            total = g.sum_to_size(info.shape)
            inverse = left_out(CHOLESKY_INVERSE(L, False, tier), info, total)
            gA = summed_product(weighted, alpha, for_A, 0.5, "mirrored", tier)
            gA = without_padding(torch.addcmul(gA, total[..., None, None], inverse, value=-0.5), sizes)
        return [gA, None if for_x is None else -weighted.squeeze(-1).sum_to_size(for_x), None]

    def push_forward(
        self, A: Tensor, x: Tensor, sizes: Sizes, info: Tensor, L: Tensor, z: Tensor, op: str, tier: Tier, dA: Tangent,
        dx: Tangent, _: Tangent,
    ) -> Tensor:  # fmt: skip
        """dp = αᵀ (dA α / 2 - dx) - <A⁻¹, dA> / 2"""
        L = factor_for(A, sizes, L, tier)
        alpha = alpha_for(L, x, sizes, tier)
        change = torch.zeros_like(alpha) if dx is None else -in_members(dx.unsqueeze(-1), sizes)
        if dA is None:
            return (alpha * change).sum((-2, -1))
        dA = without_padding(dA, sizes)
        trace = (CHOLESKY_INVERSE(L, False, tier) * dA).sum((-2, -1))
        return (alpha * (change + times(dA, alpha, tier) / 2)).sum((-2, -1)) - trace / 2

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        yield from (
            Sample(tier, self.plain(5, 12, None, dtype, where, self.name, ragged=True)) for tier in ("gluon", "triton")
        )

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield self.plain(8, n, None, dtype, where, self.name)


class Points(Op):
    """The same for the columns of X, which share their member's matrix. Its results are p as a row, `info`, L and Z."""

    name, operands, ranks = "gaussian_points", ("A", "X", "sizes"), (2, 2, 0, 2, 0, 2, 2)
    torch_kernel, factors = "linalg.cholesky_ex", True

    def shapes(self, A: Tensor, X: Tensor, sizes: Sizes) -> Shapes:
        p = *A.shape[:-2], 1, X.shape[-1]
        return [(p, A.dtype), (A.shape[:-2], torch.int32), (A.shape, A.dtype), ((*A.shape[:-1], X.shape[-1]), A.dtype)]

    def on_torch(self, A: Tensor, X: Tensor, sizes: Sizes) -> Results:
        L, info = FACTOR.on_torch(A, sizes, self.name, False, "full")
        Z = torch_tier.solve_triangular(L, in_members(X, sizes), upper=False)
        size = A.shape[-1] if sizes is None else sizes.to(A.dtype)
        at_zero = (-L.diagonal(0, -2, -1).log().sum(-1) - size * (math.log(2 * math.pi) / 2)).masked_fill(
            info != 0, torch.nan
        )
        return at_zero[..., None, None] - (Z * Z).sum(-2, keepdim=True) / 2, info, L, Z

    def launches(
        self, tier: Primitives, A: Tensor, X: Tensor, sizes: Sizes, p: Tensor, info: Tensor, L: Tensor, Z: Tensor
    ) -> Iterator[Launch]:
        from triton_kernels.cholesky.gaussian import launch_log_density

        yield from FACTOR.launches(tier, A, sizes, L, info, self.name, False, "full")
        yield from tier.triangular(L, X, Z, LOWER)
        yield launch_log_density(L, Z, sizes, info, p)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        yield Sample("triton", self.plain(5, 3, 70, dtype, where, ragged=True))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield self.plain(1, n, 1000, dtype, where)


class Backward(Op):
    """`pull_back` up to n = 64, for an A that has the whole batch: one launch, which factors A again."""

    name, operands, ranks = "gaussian_backward", ("A", "x", "g", "sizes"), (2, 1, 0, 0, 2, 1)

    def shapes(self, A: Tensor, *_: object) -> Shapes:
        return [(A.shape, A.dtype), (A.shape[:-1], A.dtype)]

    def on_torch(self, A: Tensor, x: Tensor, g: Tensor, sizes: Sizes) -> Results:
        _, _, L, Z = POINTS.on_torch(A, x.unsqueeze(-1), sizes)
        return KEPT_BACKWARD.on_torch(L, Z.squeeze(-1), g, sizes)

    def launches(
        self, tier: Primitives, A: Tensor, x: Tensor, g: Tensor, sizes: Sizes, *results: Tensor
    ) -> Iterator[Launch]:
        yield tier.gaussian(A, x, sizes, g, *results)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        yield from (Sample(tier, self.plain(5, 12, None, dtype, where, ragged=True)) for tier in ("gluon", "triton"))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield from [self.plain(8, n, None, dtype, where)] * (n <= LARGEST_NOT_KEPT)


class KeptBackward(Backward):
    """The same for a larger A, from the L and z of the forward pass."""

    name, operands = "gaussian_kept_backward", ("L", "z", "g", "sizes")

    def on_torch(self, L: Tensor, z: Tensor, g: Tensor, sizes: Sizes) -> Results:
        alpha, g = torch_tier.solve_triangular(L.mT, z.unsqueeze(-1), upper=True), g[..., None, None]
        gA = g * (alpha * alpha.mT - CHOLESKY_INVERSE.on_torch(L, False)) / 2
        return without_padding(gA, sizes), in_members(-g * alpha, sizes).squeeze(-1)

    def launches(
        self, tier: Primitives, L: Tensor, z: Tensor, g: Tensor, sizes: Sizes, *results: Tensor
    ) -> Iterator[Launch]:
        from triton_kernels.cholesky.gaussian import launch_density_gradient

        (gA, gx), alpha = results, z.new_empty(z.shape)
        yield from tier.triangular(L.mT, as_column(z), as_column(alpha), UPPER)
        yield from CHOLESKY_INVERSE.launches(tier, L, gA, False)
        yield launch_density_gradient(gA, alpha, sizes, g, gx)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        yield Sample("triton", self.plain(5, 32, None, dtype, where))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield from (self.plain(batch, n, None, dtype, where) for batch in (1, 8) if n > LARGEST_NOT_KEPT)


GAUSSIAN, POINTS, BACKWARD, KEPT_BACKWARD = Gaussian(), Points(), Backward(), KeptBackward()


def as_column(vectors: Tensor) -> Tensor:
    return vectors.as_strided((*vectors.shape, 1), (*vectors.stride(), 1))


def in_members(columns: Tensor, sizes: Sizes) -> Tensor:
    """With zeros in the rows past each member's size."""
    return columns if sizes is None else columns.where(rows_within(sizes, columns.shape[-2]).unsqueeze(-1), 0)


def kept_as(shape: Any, tensor: Tensor) -> Tensor:
    """The tensor, if the operator returns it."""
    return tensor.expand(shape) if shape[-1] else tensor.new_empty(shape)


def as_points(folding: Folding, inputs: Inputs) -> Inputs:
    A, x, sizes = inputs
    distinct = None if sizes is None else sizes.expand(folding.shape[:-2])[folding.first_repeat]
    return folding.distinct(A), folding.fold(as_column(x)), distinct


def run_as_points(folding: Folding, distinct: Any, shapes: list[Any], points: Runner, inputs: Inputs) -> Results:
    """`distinct` is the shape of A without its repeats."""
    row, info, L, Z = points(as_points(folding, inputs))
    p, z = row.new_empty(shapes[0]), row.new_empty(shapes[3])
    folding._replace(shape=(*shapes[0], 1, 1)).unfold(row, p[..., None, None])
    if z.shape[-1]:
        folding.unfold(Z, z.unsqueeze(-1))
    return p, info.new_empty(shapes[1]).copy_(info.view(distinct[:-2])), kept_as(shapes[2], L.view(distinct)), z


def without_points(shapes: list[Any], factor: Runner, inputs: Inputs) -> Results:
    """For an empty batch, or n = 0."""
    A, _, sizes = inputs
    L, info = factor((A, sizes))
    return (
        A.new_zeros(shapes[0]).masked_fill_(info != 0, torch.nan),
        info,
        kept_as(shapes[2], L),
        A.new_empty(shapes[3]),
    )


def factor_for(A: Tensor, sizes: Sizes, L: Tensor, tier: Tier) -> Tensor:
    """Its batch broadcasts to A's. A traced graph may later get an A with other strides, so there it is A's own."""
    if serves(L, A):
        return without_repeats(L) if is_plain(L) else L
    return FACTOR(
        without_repeats(A) if sizes is None and are_final(A) else A, sizes, "cholesky_ex", False, "full", tier
    )[0]


def alpha_for(L: Tensor, x: Tensor, sizes: Sizes, tier: Tier) -> Tensor:
    """As columns, with zeros in the padding even for a member that failed."""
    return in_members(CHOLESKY_SOLVE(L, in_members(x.unsqueeze(-1), sizes), False, tier), sizes)


def left_out(matrices: Tensor, info: Tensor, g: Tensor) -> Tensor:
    """With zeros for members that failed and that the loss does not use, whose NaN would reach whatever they share."""
    return matrices.where(((info == 0) | (g != 0))[..., None, None], 0)
