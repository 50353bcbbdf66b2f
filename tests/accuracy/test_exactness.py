"""A root that the dtype can hold is exact, and up to n = 32 so is a quotient by it."""

import pytest
import torch

import dispatch
from tests.support import DEVICE, GPU, KERNEL_ROUTES, REDUCED_ROUTES, each, running

TIERS = pytest.mark.parametrize("tier", ["gluon", "triton"])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def digits(*shape, below=1000):
    return torch.randint(1, below, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@TIERS
@pytest.mark.parametrize("dtype, root", [(torch.float32, 3), (torch.float64, 49)], ids=str)
def test_the_root_of_one_number(tier, dtype, root):
    with running(tier):
        assert dispatch.cholesky(torch.full((1, 1), root**2, dtype=dtype, device=DEVICE)).item() == root


@each([*KERNEL_ROUTES, *REDUCED_ROUTES])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_diagonal_of_squares(route, ragged):
    roots = digits(64 if GPU else 1, route.n, below=4096).to(route.dtype)
    sizes = torch.full(roots.shape[:1], route.n - 2, device=DEVICE) if ragged else None
    L = route.factor(roots.square().diag_embed(), sizes=sizes).L
    roots[:, route.n - 2 * ragged :] = 1
    assert torch.equal(L, roots.diag_embed())


@TIERS
@DTYPES
def test_a_matrix_of_nines_is_singular(tier, dtype):
    with running(tier):
        assert dispatch.cholesky_ex(torch.full((2, 2), 9, dtype=dtype, device=DEVICE)).info == 2


@pytest.mark.slow
@TIERS
@DTYPES
@pytest.mark.parametrize("n", [2, 3, 8, 16, 32])
@pytest.mark.parametrize("below", [10, 1000])
def test_every_outer_product_of_integers_fails_at_its_second_pivot(tier, dtype, n, below):
    v = digits(4096 if GPU else 64 // n, n, 1, below=below).to(dtype)
    A = v * v.mT
    with running(tier):
        assert (dispatch.cholesky_ex(A).info == 2).all()
        assert (dispatch.solve_ex(A, v).info == 2).all()


@TIERS
@DTYPES
@pytest.mark.parametrize("n", [3, 8, 13, 32])
def test_a_factor_of_integers_comes_back(tier, dtype, n):
    """Its condition number grows exponentially, so one inexact quotient would show."""
    L = digits(256 if GPU else 2, n, n, below=100).tril().to(dtype)
    with running(tier):
        assert torch.equal(dispatch.cholesky((L.double() @ L.double().mT).to(dtype)), L)
