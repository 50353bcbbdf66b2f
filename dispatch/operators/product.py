"""The matrix product of the derivatives. Unlike `matmul` it ignores TF32 and autocast, and can skip a triangle."""

from collections.abc import Sequence

import torch

from dispatch.checks import check_system
from dispatch.folding import Folding, broadcast_dims
from dispatch.operators.registry import Operation, Shapes, Tensor, register
from dispatch.solve_execution import run_new

Shape = Sequence[int] | None  # of an operand, if it needs a gradient
SHORTEST_RUN = 256


class Product(Operation):
    """scale x A B: the "whole" of it, its "lower" triangle, or that "mirrored". With `upper`, A is upper triangular."""

    schema = "product(Tensor A, Tensor B, float scale, str part, bool upper, str? tier) -> Tensor"
    operands = 2

    @staticmethod
    def compute(A: Tensor, B: Tensor, scale: float, part: str, upper: bool, tier: str | None) -> Tensor:
        return run_new("product", A, B, (scale, part, upper), tier)

    @staticmethod
    def shapes(A: Tensor, B: Tensor, *_: object) -> Shapes:
        return [(check_system("product", A, B), A.dtype)]

    @staticmethod
    def keep(A: Tensor, B: Tensor, C: Tensor) -> list[Tensor]:
        return [A, B]

    @staticmethod
    def pull_back(
        A: Tensor, B: Tensor, scale: float, part: str, upper: bool, tier: str | None, G: Tensor, for_A: Shape,
        for_B: Shape,
    ) -> list[Tensor | None]:  # fmt: skip
        if part != "whole":
            G = G.tril() if part == "lower" else G.tril() + G.mH.tril(-1)
        return [
            None if for_A is None else summed_product(G, B, for_A, scale, "whole", tier),
            None if for_B is None else summed_product(A.mH, G.mH, for_B, scale, "whole", tier),
        ]

    @staticmethod
    def push_forward(
        A: Tensor, B: Tensor, scale: float, part: str, upper: bool, tier: str | None, dA: Tensor | None,
        dB: Tensor | None,
    ) -> Tensor:  # fmt: skip
        pairs = [(left, right) for left, right in ((dA, B), (A, dB)) if left is not None and right is not None]
        first, *second = (product(left, right, scale, part, False, tier) for left, right in pairs)
        return first + second[0] if second else first


product = register(Product)


def times(A: Tensor, B: Tensor, tier: str | None) -> Tensor:
    return product(A, B, 1.0, "whole", False, tier)


def summed_product(P: Tensor, Q: Tensor, shape: Sequence[int], scale: float, part: str, tier: str | None) -> Tensor:
    """P Qᴴ, summed over the batch dimensions that a matrix of `shape` was broadcast along.

    Those become more columns of P and Q, so that no n x n result is stored for each. A long sum into a small result
    is then cut into runs, to give the GPU enough programs.
    """
    batch = P.shape[:-2] if P.shape[:-2] == Q.shape[:-2] else torch.broadcast_shapes(P.shape[:-2], Q.shape[:-2])
    if shared := broadcast_dims(shape, (*batch, 1, 1)):
        P, Q = (Folding((*batch, *each.shape[-2:]), shared).fold(each) for each in (P, Q))
    run = max(SHORTEST_RUN, *shape[-2:])
    if P.shape[-1] <= 4 * run:
        return product(P, Q.mH, scale, part, False, tier).reshape(shape)
    runs = (P.shape[-1] + run - 1) // run
    padded = (torch.nn.functional.pad(each, (0, runs * run - each.shape[-1])) for each in (P, Q))
    P, Q = (each.reshape(*each.shape[:-1], runs, run).transpose(-2, -3) for each in padded)
    return product(P, Q.mH, scale, part, False, tier).sum(-3).reshape(shape)
