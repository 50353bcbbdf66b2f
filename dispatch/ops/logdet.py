"""`logdet`: one launch for a small A, and otherwise the factorization and a sum over its diagonal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dispatch.bridge.failures import raise_failures
from dispatch.bridge.operator import Shape
from dispatch.bridge.tensors import are_final, is_plain
from dispatch.call import Call, Inputs, Launch, Plan, Primitives, Results, Runner, Shapes
from dispatch.ops.cholesky_inverse import CHOLESKY_INVERSE
from dispatch.ops.definite import Definite, serves
from dispatch.ops.factor import FACTOR
from dispatch.planning.checks import check_matrices
from dispatch.planning.folding import without_repeats
from dispatch.tiers import Tier, pinned_tier, torch_tier
from dispatch.tiers.configs import LARGEST_FUSED


def logdet(A: Tensor, *, tier: str | None = None) -> Tensor:
    """log det A, for a positive-definite A, of which only the lower triangle is used. Raises as `solve` does."""
    result, info, *_ = LOGDET.for_user((A,), (pinned_tier(tier),))
    raise_failures("logdet", info)
    return result


class LogDeterminant(Definite):
    name, operands, ranks = "logdet", ("A",), (2, 0, 0)
    schema = "logdet(Tensor A, str? tier) -> (Tensor, Tensor, Tensor)"

    def shapes(self, A: Tensor, *_: object) -> Shapes:
        check_matrices(self.name, "A", A.shape, A.dtype)
        return [(A.shape[:-2], A.dtype.to_real()), (A.shape[:-2], torch.int32)]

    def on_torch(self, A: Tensor) -> Results:
        return sum_of_logs(lambda _: torch_tier.cholesky(A, False), (A,))[:2]

    def launches(self, tier: Primitives, A: Tensor, result: Tensor, info: Tensor) -> Iterator[Launch]:
        yield tier.fused(A, None, result, info)

    def after_factor(self, factor: Plan, *_: object) -> Plan:
        return factor.wrapped_in(sum_of_logs)

    def keep(self, A: Tensor, result: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, L]

    def pull_back(self, A: Tensor, L: Tensor, tier: Tier, G: Tensor, for_A: Shape) -> list[Tensor]:
        return [G[..., None, None] * inverse(A, L, tier)]

    def push_forward(self, A: Tensor, L: Tensor, tier: Tier, dA: Tensor) -> Tensor:
        return (inverse(A, L, tier).conj() * dA).real.sum((-2, -1))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield from [self.plain(8, n, None, dtype, where)] * (n <= LARGEST_FUSED)


LOGDET = LogDeterminant()


def sum_of_logs(factor: Runner, inputs: Inputs) -> Results:
    L, info = factor((*inputs, None))
    half = L.diagonal(0, -2, -1).real.log().sum(-1)
    return half.add_(half), info, L  # `mul_(2)` would first make a tensor of the 2


def inverse(A: Tensor, L: Tensor, tier: Tier) -> Tensor:
    """Its batch broadcasts to A's. A traced graph may later get an A with other strides, so there it is A's own."""
    if serves(L, A):
        return CHOLESKY_INVERSE(without_repeats(L) if is_plain(L) else L, False, tier)
    A = without_repeats(A) if are_final(A) else A
    return CHOLESKY_INVERSE(FACTOR(A, None, "cholesky_ex", False, "full", tier)[0], False, tier)
