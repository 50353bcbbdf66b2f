"""Families of matrices that provoke rounding errors of one sign, which random matrices never do.

A family takes n, a dtype, a device and a source of random numbers. It draws its parameters, and returns them with one
positive-definite matrix in float64.
"""

import math
from collections.abc import Callable
from random import Random

import torch

Drawn = tuple[torch.Tensor, dict[str, object]]

GROUPS = (1, 1, 4, 8, 16, 32, 128, 512)  # numbers of products that a kernel might sum before it subtracts them


def small_entry(dtype: torch.dtype, draw: Random) -> float:
    """A number whose square, summed over a group, is near a tie between two neighbours of 1.

    At 0.968 and 1.032 of a tie, the sum of 32 such groups is near a tie too.
    """
    ulps = draw.choice((0.5, 0.5, 0.5, 0.25, 1.5)) * draw.choice((0.968, 1.032, draw.uniform(0.8, 1.3)))
    return math.sqrt(ulps * torch.finfo(dtype).eps / draw.choice(GROUPS))


def level(draw: Random) -> float:
    """A diagonal entry. Just above a power of two, an ulp is largest beside it."""
    return draw.choice((1.0, 1.001, 1.03, 2.002, draw.uniform(0.5, 2)))


def constant(n: int, diagonal: float, elsewhere: float, device: torch.device) -> torch.Tensor:
    return torch.full((n, n), elsewhere, dtype=torch.float64, device=device).fill_diagonal_(diagonal)


def generator_from(draw: Random, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(draw.getrandbits(32))


def near_identity(n: int, dtype: torch.dtype, device: torch.device, draw: Random) -> Drawn:
    """Every column takes a term of the same size, and maybe the same sign, from every later diagonal entry."""
    c, d, noisy = small_entry(dtype, draw), level(draw), draw.random() < 0.3
    A = constant(n, 0, c, device)
    if noisy:
        A = torch.randn(n, n, dtype=A.dtype, device=device, generator=generator_from(draw, device)).mul_(c).tril_(-1)
        A = A + A.mT
    return A.fill_diagonal_(1 + c).mul_(d), dict(c=c, d=d, noisy=noisy)


def equicorrelated(n: int, dtype: torch.dtype, device: torch.device, draw: Random) -> Drawn:
    """One large term, and then a long tail of small ones."""
    gap, d = 10 ** draw.uniform(-3, -0.3), level(draw)
    rho = draw.choice((gap, 1 - gap))
    return constant(n, d, rho * d, device), dict(rho=rho, d=d)


def pair(n: int, dtype: torch.dtype, device: torch.device, draw: Random) -> Drawn:
    """As `near_identity`, but late rows come in nearly equal pairs, so that entries off the diagonal are large too."""
    c, d, rho = small_entry(dtype, draw), level(draw), draw.choice((0.999, 0.98, 0.6))
    apart = max(1, min(n // 2, draw.choice((1, 9, 33, 130, n // 8))))
    A = constant(n, 1 + c, c, device)
    late = torch.arange(n - apart, n, device=device)
    A[late, late - apart] = A[late - apart, late] = rho
    return A.mul_(d), dict(c=c, d=d, rho=rho, apart=apart)


def spike(n: int, dtype: torch.dtype, device: torch.device, draw: Random) -> Drawn:
    """L is small below its diagonal, but for one column that holds most of some late rows."""
    c, d, share = small_entry(dtype, draw), level(draw), draw.choice((0.999, 0.98, 0.5))
    column = min(n - 1, draw.choice((0, draw.randrange(n), draw.randrange(n) // 32 * 32)))
    late = torch.arange(max(column + 1, n - 200), n, 7, device=device)
    L = constant(n, 1, c, device).tril_()
    L[late, column], L[late, late] = math.sqrt(share), math.sqrt(1 - share)
    return (L @ L.mT).mul_(d), dict(c=c, d=d, share=share, column=column)


def decay(n: int, dtype: torch.dtype, device: torch.device, draw: Random) -> Drawn:
    """aᵢⱼ = rho^|i - j|, whose factor falls through the whole range of fp16 and float32."""
    rho, d = draw.choice((0.5, draw.uniform(0.05, 0.95))), level(draw)
    times = torch.arange(n, dtype=torch.float64, device=device)
    return d * rho ** (times[:, None] - times).abs(), dict(rho=rho, d=d)


def integers(n: int, dtype: torch.dtype, device: torch.device, draw: Random) -> Drawn:
    """X Xᵀ + shift I for small integers, so that rows repeat and roundings tie."""
    low, rank, shift = draw.choice((-3, -1, 0)), draw.choice((1, 3, 16, n)), draw.choice((1, 9, 100))
    X = torch.randint(low, max(-low, 1) + 1, (n, rank), device=device, generator=generator_from(draw, device)).double()
    A = X @ X.mT
    A.diagonal().add_(shift * (1 + rank // 16))
    return A, dict(low=low, rank=rank, shift=shift)


HARD_FAMILIES: dict[str, Callable[[int, torch.dtype, torch.device, Random], Drawn]] = {
    family.__name__: family for family in (near_identity, equicorrelated, pair, spike, decay, integers)
}


def with_phases(A: torch.Tensor, parameters: dict[str, object], draw: Random) -> Drawn:
    """Each variable is turned by the same angle beyond the one before it, so that the parts' roundings repeat too."""
    angle = math.pi * draw.choice((0, 0.25, 0.5, draw.random()))
    steps = torch.arange(len(A), dtype=A.dtype, device=A.device)
    return A * torch.exp(1j * angle * (steps[:, None] - steps)), parameters | dict(angle=angle)


def hard_batch(
    family: str, batch: int, n: int, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> tuple[torch.Tensor, list[dict[str, object]]]:
    """A batch whose members each have parameters of their own, and those parameters."""
    draw = Random(f"{family} {n} {seed}")
    members = [HARD_FAMILIES[family](n, dtype, device, draw) for _ in range(batch)]
    if dtype.is_complex:
        members = [with_phases(*member, draw) for member in members]
    return torch.stack([A.to(dtype) for A, _ in members]), [parameters for _, parameters in members]
