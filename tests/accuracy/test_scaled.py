"""The inverse and the factor's gradient of large float32 matrices, whose products run in split fp16."""

from dataclasses import replace

import pytest
import torch

import dispatch
from dispatch.tiers.configs import SCALED_AT_ANY_SIZE
from tests.harness import tensor_cores
from tests.support import (
    DEVICE,
    GPU,
    Route,
    assert_solution,
    each,
    large,
    needs_gpu,
    normal,
    pairs_among_small_entries,
    running,
    spd,
)
from tools.hard_matrices import hard_batch
from tools.matrices import FAMILIES, normwise_residuals, promised_residual


class ScaledRoute(Route):
    def assert_ran(self, records):
        assert self.kernel in {kernel.name for kernel in records[-1].kernels}


ORDER = 650 if GPU else 390  # three or two leaves, the last with a partial tile
SCALED_ROUTES = [
    ScaledRoute("gluon", "hopper_sheet_product", ORDER, config=SCALED_AT_ANY_SIZE, label="128"),
    ScaledRoute("gluon", "hopper_sheet_product", ORDER, config=replace(SCALED_AT_ANY_SIZE, tall_tiles=0), label="256"),
    ScaledRoute("gluon", "sheet_product", ORDER, config=replace(SCALED_AT_ANY_SIZE, product_depth=1000)),
    *[ScaledRoute("triton", "sheet_product", ORDER, config=SCALED_AT_ANY_SIZE, label="portable")] * GPU,
]
UNSCALED = replace(SCALED_AT_ANY_SIZE, scaled_order=1 << 30)
OTHER_GRADIENTS = [
    *(
        ScaledRoute("gluon", "tile_gradient", n, dtype)
        for n, dtype in ((9, torch.float32), (32, torch.float32), (31, torch.float64))
    ),
    ScaledRoute("gluon", "symmetric_part", 70, torch.float64, UNSCALED),
    ScaledRoute(
        "gluon", "tile_product", 132, torch.float64, replace(UNSCALED, large_entries=0, large_depth=0), "halved"
    ),
    ScaledRoute(
        "gluon", "hopper_product", 132, config=replace(UNSCALED, large_entries=0, large_depth=0), label="halved"
    ),
    ScaledRoute("triton", "symmetric_part", 20, config=UNSCALED, label="portable"),
]


def in_own_units(matrices, A):
    """For an inverse or a gradient: in those in which A's diagonal is 1."""
    units = A.diagonal(0, -2, -1).double().sqrt()
    return matrices.double() * units[..., :, None] * units[..., None, :]


def distance(found, exact, A):
    found, exact = in_own_units(found, A), in_own_units(exact, A)
    return ((found - exact).norm(dim=(-2, -1)) / exact.norm(dim=(-2, -1))).max().item()


def gradient(cholesky, A, G, upper=False):
    A = A.detach().requires_grad_()
    return torch.autograd.grad(cholesky(A, upper=upper), A, G)[0]


def assert_gradient(found, A, G, upper=False):
    exact, theirs = (
        gradient(torch.linalg.cholesky, A.to(each), G.to(each), upper) for each in (torch.float64, A.dtype)
    )
    assert A.shape[-1] <= 32 or torch.equal(found, found.mT)
    assert distance(found, exact, A) <= (3 * distance(theirs, exact, A) if A.dtype == torch.float32 else 1e-12)


@each(SCALED_ROUTES)
@pytest.mark.parametrize("upper", [False, True])
def test_the_inverse_in_place_and_in_any_units(route, upper):
    A = route.spd("graded")
    L = torch.linalg.cholesky(A)
    factor = (L + torch.full_like(L, torch.nan).triu(1)).contiguous()
    factor = factor.mT.contiguous() if upper else factor
    with route.running():
        Z = dispatch.cholesky_inverse(factor, upper, out=factor)
    assert torch.equal(Z, Z.mT)
    assert_solution(L.double() @ L.double().mT, Z, torch.eye(route.n, device=DEVICE), torch.cholesky_inverse(L))


def nearly_independent(n, least=1.0):
    """In unlike units. Off the diagonal, a tile's scale leaves the first member few digits, and the second none.

    A member's entries there are at least `least` times their spread.
    """
    noise = normal(2, n, n)
    A = (noise + least * noise.sign()).tril(-1) * torch.tensor([2.0**-22, 2.0**-42], device=DEVICE)[:, None, None]
    units = torch.logspace(-3, 3, n, device=DEVICE)[:, None]
    return (A + A.mT + torch.eye(n, device=DEVICE)) * units * units.mT


SMALL_ENTRIES = {
    "alone": nearly_independent,
    "spread": lambda n: nearly_independent(n, 0),
    "pairs": lambda n: pairs_among_small_entries(n, 2.0**-18),
    "searched": lambda n: hard_batch("pair", 7, 390, torch.float32, DEVICE)[0][5:],  # the search's worst
}


@each(SCALED_ROUTES)
@pytest.mark.parametrize("make", SMALL_ENTRIES.values(), ids=SMALL_ENTRIES)
def test_small_entries_keep_the_promise_for_each_entry(route, make):
    L = torch.linalg.cholesky(make(route.n))
    with route.running(), tensor_cores.modelled():
        Z = dispatch.cholesky_inverse(L)
    for M, X, theirs in zip(L.double() @ L.double().mT, Z, torch.cholesky_inverse(L), strict=True):
        assert_solution(M, X, torch.eye(len(M), device=DEVICE), theirs)


def with_a_near_duplicate(n):
    """Two variables are nearly the same, and their entry of L⁻¹ sets the scale of a tile of small ones."""
    L = ((1.5 + normal(1, n, n).abs() / 16) * 2.0**-18).tril(-1) + torch.eye(n, device=DEVICE)
    L[0, 200, 5], L[0, 200, 200] = 0.99999, 0.0045
    return L


@each(SCALED_ROUTES)
def test_small_entries_of_unlike_sizes_keep_the_normwise_promise(route):
    """R exceeds its bound here."""
    L, identity = with_a_near_duplicate(route.n), torch.eye(route.n, device=DEVICE)
    with route.running():
        Z = dispatch.cholesky_inverse(L)
    A = L.double() @ L.double().mT
    ours, theirs = (normwise_residuals(A, X, identity).max().item() for X in (Z, torch.cholesky_inverse(L)))
    assert ours <= promised_residual(theirs)


@each(SCALED_ROUTES + OTHER_GRADIENTS)
@pytest.mark.parametrize(
    "family, upper, size", [("graded", False, 1.0), ("rbf", False, 1e20), ("wishart", True, 1e-10)]
)
def test_the_gradient_in_any_units(route, family, upper, size):
    A = route.spd(family)
    G = size * normal(*A.shape, dtype=route.dtype) / A.diagonal(0, -2, -1).sqrt().unsqueeze(-2 if upper else -1)
    with route.running():
        found = gradient(dispatch.cholesky, A, G, upper)
    assert_gradient(found, A, G, upper)


@each(SCALED_ROUTES[1:])
@pytest.mark.parametrize("loss", ["trace", "sum", "squares"])
def test_the_gradient_of_independent_variables_in_unlike_units(route, loss):
    """Those in small units have the large gradients. The first member's rows are just alike, and the second's not."""
    A, odd = route.spd() + torch.eye(route.n, device=DEVICE), torch.arange(route.n, device=DEVICE) % 2
    units = torch.tensor([[2.0**-7], [1e-12]], device=DEVICE) ** odd
    A *= (odd[:, None] == odd) * units[..., None] * units[..., None, :]
    G = dict(trace=torch.eye(route.n).to(A), sum=A.new_ones(()), squares=2 * torch.linalg.cholesky(A))[loss].expand(
        A.shape
    )
    with route.running():
        found = gradient(dispatch.cholesky, A, G)
    exact, theirs = (gradient(torch.linalg.cholesky, A.to(each), G.to(each)) for each in (torch.float64, A.dtype))
    ours, torchs = ((each - exact).norm(dim=(-2, -1)) for each in (found, theirs))
    assert (ours <= 3 * torchs).all()


@each(SCALED_ROUTES)
@pytest.mark.parametrize("fault", [0.0, torch.nan])
def test_a_singular_member_spoils_no_other(route, fault):
    L = torch.linalg.cholesky(route.spd())
    L[0, 300, :301] = fault
    with route.running():
        Z = dispatch.cholesky_inverse(L)
    assert not Z[0].isfinite().all()
    assert_solution(
        L[1].double() @ L[1].double().mT, Z[1], torch.eye(route.n, device=DEVICE), torch.cholesky_inverse(L[1])
    )


@needs_gpu
@large
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n", [3002, 4096])
def test_every_family_on_the_default_route(family, n):
    A, G, identity = spd(family, 1, n), normal(1, n, n), torch.eye(n, device=DEVICE)
    G /= A.diagonal(0, -2, -1).sqrt()[..., None]
    L = torch.linalg.cholesky(A)
    with running("gluon") as records:
        Z, found = dispatch.cholesky_inverse(L), gradient(dispatch.cholesky, A, G)
    assert all("split_tiles" in {kernel.name for kernel in records[index].kernels} for index in (0, -1))
    assert_solution(L.double() @ L.double().mT, Z, identity, torch.cholesky_inverse(L))
    assert_gradient(found, A, G)
