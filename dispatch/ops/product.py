"""The matrix product of the derivatives. Unlike `matmul` it ignores TF32 and autocast, and can skip a triangle."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dispatch.bridge.operator import Operator, Shape, Tangent
from dispatch.call import Call, Launch, Primitives, Shapes, Tier, View
from dispatch.planning.checks import check_system
from dispatch.planning.folding import Folding, broadcast_dims

SHORTEST_RUN = 256


class Product(Operator):
    """scale x A B: the "whole" of it, its "lower" triangle, or that "mirrored". With `upper`, A is upper triangular."""

    name, operands, torch_kernel = "product", ("A", "B"), "matmul"
    schema = "product(Tensor A, Tensor B, float scale, str part, bool upper, str? tier) -> Tensor"
    multiplies = takes_complex = True

    def shapes(self, A: Tensor, B: Tensor, *_: object) -> Shapes:
        return [(check_system(self.name, "A", A, B, square=False), A.dtype)]

    def on_torch(self, A: torch.Tensor, B: torch.Tensor, scale: float, part: str, upper: bool) -> torch.Tensor:
        """Autocast and TF32 would lower the precision. The TF32 switch is global, so widen instead."""
        kind = A.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self.on_torch(A, B, scale, part, upper)
        backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(kind)
        if backend is not None and backend.matmul.fp32_precision not in ("none", "ieee"):
            wide = torch.promote_types(A.dtype, torch.float64)
            C = (A.to(wide) @ B.to(wide)).to(A.dtype)
        else:
            C = A @ B
        C = C if scale == 1 else C.mul_(scale)
        if part == "mirrored":
            return C.tril_().add_(C.tril(-1).mT.conj_physical())  # `mH` would stay lazy below a dispatch mode
        return C.tril_() if part == "lower" else C

    def launches(self, tier: Primitives, A: Tensor, B: Tensor, C: Tensor, *options: Any) -> Iterator[Launch]:
        yield tier.product(A, B, C, *options)

    def keep(self, A: Tensor, B: Tensor, C: Tensor) -> list[Tensor]:
        return [A, B]

    def pull_back(
        self, A: Tensor, B: Tensor, scale: float, part: str, upper: bool, tier: Tier, G: Tensor, *wanted: Shape
    ) -> list[Tensor | None]:
        if part != "whole":
            G = G.tril() if part == "lower" else G.tril() + G.mH.tril(-1)
        products = zip((G, A.mH), (B, G.mH), wanted, strict=True)  # gA = G Bᴴ,  gB = Aᴴ G
        return [None if like is None else summed_product(P, Q, like, scale, "whole", tier) for P, Q, like in products]

    def push_forward(
        self, A: Tensor, B: Tensor, scale: float, part: str, upper: bool, tier: Tier, dA: Tangent, dB: Tangent
    ) -> Tensor:
        pairs = [(left, right) for left, right in ((dA, B), (A, dB)) if left is not None and right is not None]
        first, *second = (PRODUCT(left, right, scale, part, False, tier) for left, right in pairs)
        return first + second[0] if second else first

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        """The n x n gradients of the solves, here and in `drop_in.gradients`."""
        for batch, depth in itertools.product((1, 64), (n, 1, 2, 32, 514)):
            wide, tall = (View.empty((batch, *shape), dtype, where) for shape in ((depth, n), (n, depth)))
            products: list[tuple[Any, Any, float, str]] = [
                (tall, tall.mT, -1.0, "lower"),  # for a triangle
                (wide.mT, wide, -1.0, "lower"),  # from the right, or with torch's column-major results
            ]
            if depth % 2 == 0:  # for `solve`, which joins two sets of columns
                products += [(tall, tall.mT, -0.5, "mirrored")]
            if depth % 2 == 0 and batch > 1:  # and `cholesky_solve`. `install()` leaves small gradients to torch
                products += [(tall, tall.mT, -1.0, "whole"), (tall, tall.mT, -1.0, "mirrored")]
            if batch > 1 and depth == n:  # its last product, and that of the inverse of a lower factor
                products += [(tall, wide, 1.0, "whole"), (wide.mT, tall.mT, -1.0, "whole")]
            yield from (Call(self, (A, B), (scale, part, False)) for A, B, scale, part in products)


PRODUCT = Product()


def times(A: Tensor, B: Tensor, tier: Tier) -> Tensor:
    return PRODUCT(A, B, 1.0, "whole", False, tier)


def run_for(shape: Sequence[int]) -> int:
    return max(SHORTEST_RUN, *shape[-2:])


def is_one_run(depth: int, shape: Sequence[int]) -> bool:
    """Whether a sum of this many terms into a result of this shape is left uncut."""
    return depth <= 4 * run_for(shape)


def summed_product(P: Tensor, Q: Tensor, shape: Sequence[int], scale: float, part: str, tier: Tier) -> Tensor:
    """P Qᴴ, summed over the batch dimensions that a matrix of `shape` was broadcast along.

    Those become more columns of P and Q, so that no n x n result is stored for each. A long sum into a small result
    is then cut into runs, to give the GPU enough programs.
    """
    batch = P.shape[:-2] if P.shape[:-2] == Q.shape[:-2] else torch.broadcast_shapes(P.shape[:-2], Q.shape[:-2])
    if shared := broadcast_dims(shape, (*batch, 1, 1)):
        P, Q = (Folding((*batch, *each.shape[-2:]), shared).fold(each) for each in (P, Q))
    if is_one_run(P.shape[-1], shape):
        return PRODUCT(P, Q.mH, scale, part, False, tier).reshape(shape)
    run = run_for(shape)
    runs = (P.shape[-1] + run - 1) // run
    padded = (torch.nn.functional.pad(each, (0, runs * run - each.shape[-1])) for each in (P, Q))
    P, Q = (each.reshape(*each.shape[:-1], runs, run).transpose(-2, -3) for each in padded)
    return PRODUCT(P, Q.mH, scale, part, False, tier).sum(-3).reshape(shape)


def minus_triangle(P: Tensor, Q: Tensor, shape: Sequence[int], upper: bool, tier: Tier) -> Tensor:
    """One triangle of -P Qᴴ."""
    if upper:
        return minus_triangle(Q, P, shape, False, tier).mH
    return summed_product(P, Q, shape, -1.0, "lower", tier)
