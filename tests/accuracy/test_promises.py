"""Where each accuracy promise ends, and the search for input that breaks one."""

import pytest
import torch

import dispatch
from tests.support import (
    DEVICE,
    GPU,
    TRIANGULAR_ROUTES,
    assert_solution,
    each,
    needs_gpu,
    normal,
    running,
    spd,
)
from tools import search
from tools.hard_matrices import HARD_FAMILIES
from tools.matrices import minus_product, normwise_residuals, promised_residual

TIERS = pytest.mark.parametrize("tier", ["gluon", "triton"])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def decaying(n, rho, dtype):
    times = torch.arange(n, dtype=torch.float64, device=DEVICE)
    return (rho ** (times[:, None] - times).abs()).to(dtype)


@pytest.mark.slow
@TIERS
@DTYPES
@pytest.mark.parametrize("graded", [False, True])
def test_a_factor_that_decays_keeps_the_normwise_promise(tier, dtype, graded):
    """R can be 10⁶ here, since most of the solution is far smaller than the rounding of its largest entry."""
    n = 128 if GPU or tier == "gluon" else 48
    units = torch.logspace(-6 * graded, 6 * graded, n, dtype=dtype, device=DEVICE)[:, None]
    A, identity = decaying(n, 0.5, dtype) * units * units.mT, torch.eye(n, dtype=dtype, device=DEVICE)
    with running(tier):
        results = dispatch.solve(A, identity), dispatch.cholesky_inverse(dispatch.cholesky(A))
    theirs = normwise_residuals(A, torch.cholesky_solve(identity, torch.linalg.cholesky(A)), identity).item()
    assert all(normwise_residuals(A, X, identity) <= promised_residual(theirs) for X in results)


@each(TRIANGULAR_ROUTES)
def test_a_triangle_that_decays_keeps_the_promise_for_each_entry(route):
    T = torch.linalg.cholesky(decaying(route.n, 0.8, torch.float64)).to(route.dtype).contiguous()[None]
    B = torch.eye(route.n, route.columns, dtype=route.dtype, device=DEVICE)[None]
    with route.running():
        X = dispatch.solve_triangular(T, B, upper=False)
    assert_solution(T, X, B, torch.linalg.solve_triangular(T, B, upper=False))


@TIERS
@DTYPES
@pytest.mark.parametrize("n", [1, 8, 16])
def test_a_small_triangle_may_have_a_subnormal_diagonal(tier, dtype, n):
    T = torch.eye(n, dtype=dtype, device=DEVICE) * (torch.finfo(dtype).tiny / 12)
    with running(tier):
        assert torch.equal(dispatch.solve_triangular(T, T, upper=False), torch.eye(n, dtype=dtype, device=DEVICE))


@each([route for route in TRIANGULAR_ROUTES if route.dtype == torch.float32])
@pytest.mark.parametrize("triangle, solution", [(1e-33, 1), (1, 1e-33)])
def test_the_bottom_of_the_range_that_the_manual_states(route, triangle, solution):
    T = (1 + normal(1, route.n, route.n).abs()).tril() + 4 * route.n * torch.eye(route.n, device=DEVICE)
    T, wanted = T * triangle, (1 + normal(1, route.n, route.columns, seed=1).abs()) * solution
    B = (T.double() @ wanted.double()).float()
    with route.running():
        X = dispatch.solve_triangular(T, B, upper=False)
    assert_solution(T, X, B, torch.linalg.solve_triangular(T, B, upper=False))


@needs_gpu
@TIERS
@pytest.mark.parametrize("batch, n", [(64, 128), (32, 512), (8, 2048)])
def test_the_bias_of_logdet_is_as_the_manual_states(tier, batch, n):
    A = spd("rbf", batch, n)
    exact = torch.logdet(A.double())
    with running(tier):
        assert ((dispatch.logdet(A) - exact) / exact).abs().max() <= 4e-6


def test_the_float64_measure_does_not_round_like_a_solve():
    """A plain product drops each of the 1,024 small terms."""
    M = torch.full((2, 1025), 2.0**-27, dtype=torch.float64, device=DEVICE)
    M[:, 0] = 1
    assert (minus_product(M.new_ones(2, 2), M, M.mT) == -(2.0**-44)).all()


def test_the_search_finds_a_planted_fault(monkeypatch, capsys):
    arguments = ["--shape", "2x12", "--tier", "torch"]
    search.main(arguments)
    assert "N of the inverse" in capsys.readouterr().out
    honest = dispatch.cholesky
    monkeypatch.setattr(dispatch, "cholesky", lambda A: honest(A) * (1 + 2e-6))
    assert search.main(arguments) == 1


def assert_nothing_found(tier, shapes, dtype=torch.float32, families=HARD_FAMILIES):
    with running(tier):
        worst = search.search(shapes, dtype, DEVICE, families=families)
    search.show(worst)
    assert [found for found in worst if found.share > 1] == []


def test_a_short_search():
    assert_nothing_found("gluon", [(16, 8), (16, 64), (4, 200)] if GPU else [(1, 24)])


def test_a_short_search_of_complex_matrices():
    assert_nothing_found("gluon", [(16, 8), (16, 32), (4, 200)] if GPU else [(1, 20)], torch.complex64)


@TIERS
def test_the_whole_search(trust, tier):
    assert_nothing_found(tier, search.SHAPES)


@TIERS
def test_the_search_in_float64(trust, tier):
    """On the Gluon tier a spike can exceed the bounds on R and N, as the manual says."""
    families = [family for family in HARD_FAMILIES if family != "spike" or tier == "triton"]
    assert_nothing_found(
        tier, [(64, 32), (64, 64), (64, 128), (32, 256), (16, 1024), (2, 4096)], torch.float64, families
    )
