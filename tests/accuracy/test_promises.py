"""Where each accuracy promise ends, and the search for input that breaks one."""

import pytest
import torch

import dispatch
from tests.support import (
    DEVICE,
    GPU,
    KERNEL_ROUTES,
    TRIANGULAR_ROUTES,
    assert_solution,
    each,
    needs_gpu,
    normal,
    pairs_among_small_entries,
    running,
    spd,
)
from tools import search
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


@TIERS
@DTYPES
def test_a_solution_with_zeros_keeps_the_normwise_promise(tier, dtype):
    """|L| |Lᵀ| is far above |A| here, and X picks single entries of both. So R can exceed its bound."""
    A = (normal(8, 40, 40).to(dtype) * 2.0**-12).tril(-1)
    A[:, 1:, 0] = 0.13 + normal(8, 39, seed=1) / 256
    A = A + A.mT + torch.eye(40, dtype=dtype, device=DEVICE)
    B = A[..., 1:2].contiguous()
    with running(tier):
        results = dispatch.solve(A, B), dispatch.cholesky_solve(B, dispatch.cholesky(A))
    theirs = normwise_residuals(A, torch.cholesky_solve(B, torch.linalg.cholesky(A)), B).max().item()
    assert all(normwise_residuals(A, X, B).max() <= promised_residual(theirs) for X in results)


@each([route for route in KERNEL_ROUTES if route.dtype == torch.float32 and route.n > 32])
def test_the_least_entries_that_keep_the_promise_for_each_entry(route):
    A, identity = pairs_among_small_entries(route.n, 2.0**-18), torch.eye(route.n, device=DEVICE)
    with route.running():
        L = dispatch.cholesky(A)
    with running(route.tier):
        Z = dispatch.cholesky_inverse(L)
    for M, X in zip(A, Z, strict=True):
        assert_solution(M, X, identity, torch.cholesky_inverse(torch.linalg.cholesky(M)))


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


@pytest.mark.parametrize("entry, promised", [(2.0**-27, True), (2.0**-29, False), (0, False)])
def test_the_search_holds_a_solve_to_r_unless_an_entry_is_tiny(entry, promised, monkeypatch):
    """The fault is far below the bound on N, since it is in an entry of the inverse that is itself small."""
    A = torch.tensor([[[1, entry], [entry, 1]]], dtype=torch.complex128, device=DEVICE)
    honest = dispatch.cholesky_inverse
    monkeypatch.setattr(search, "hard_batch", lambda *_: (A, [{}]))
    monkeypatch.setattr(dispatch, "cholesky_inverse", lambda L: honest(L) + 1e-18 * (1 - torch.eye(2, device=DEVICE)))
    exceeded = [found.measure for found in worst_findings("torch", [(1, 2)], A.dtype) if found.share > 1]
    assert exceeded == ["R of the inverse"] * promised


def worst_findings(tier, shapes, dtype):
    with running(tier):
        worst = search.search(shapes, dtype, DEVICE)
    search.show(worst)
    return worst


def assert_nothing_found(tier, shapes, dtype=torch.float32):
    assert [found for found in worst_findings(tier, shapes, dtype) if found.share > 1] == []


def test_a_short_search():
    assert_nothing_found("gluon", [(16, 8), (16, 64), (4, 200)] if GPU else [(1, 24)])


def test_a_short_search_of_complex_matrices():
    assert_nothing_found("gluon", [(16, 8), (16, 32), (4, 200)] if GPU else [(1, 20)], torch.complex64)


# A complex product is four real ones, and the portable tier takes a launch for every few columns of it.
SEARCHED = {
    torch.float32: search.SHAPES,
    torch.float64: [(64, 32), (64, 64), (64, 128), (32, 256), (16, 1024), (2, 4096)],
    torch.complex64: [(256, 8), (256, 32), (64, 128), (16, 512), (2, 2048)],
    torch.complex128: [(256, 8), (256, 32), (256, 128), (16, 512), (2, 1024)],
}


@pytest.mark.part("search")
@pytest.mark.usefixtures("trust")
@TIERS
@pytest.mark.parametrize("dtype", SEARCHED, ids=str)
def test_the_whole_search(tier, dtype, progress):
    exceeded = []
    for shape in SEARCHED[dtype]:
        worst = worst_findings(tier, [shape], dtype)
        exceeded += (own := [found for found in worst if found.share > 1])
        progress(f"search: {tier} {dtype} {shape}: {max(found.share for found in worst):.2f} of a bound {own or ''}")
    assert exceeded == []
