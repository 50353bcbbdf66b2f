"""A result is never silently detached."""

import pytest
import torch
from torch.autograd import forward_ad

import dispatch
from tests.support import DEVICE, lowered_precision, running, spd

TIERS = pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])


def inputs():
    return spd("wishart", 2, 12) + torch.eye(12, device=DEVICE), spd("rbf", 2, 12, seed=1)


def gradient(cholesky, A, weights, **options):
    A = A.clone().requires_grad_()
    return torch.autograd.grad((cholesky(A, **options) * weights).sum(), A)[0]


@TIERS
@pytest.mark.parametrize("upper", [False, True])
def test_backward_matches_torch(tier, upper):
    A, weights = inputs()
    with running(tier):
        ours = gradient(dispatch.cholesky, A, weights, upper=upper)
    torch.testing.assert_close(ours, gradient(torch.linalg.cholesky, A, weights, upper=upper))


@TIERS
@pytest.mark.parametrize("upper", [False, True])
def test_forward_mode_matches_torch(tier, upper):
    with running(tier), forward_ad.dual_level():
        dual = forward_ad.make_dual(*inputs())
        ours, theirs = (library.cholesky(dual, upper=upper) for library in (dispatch, torch.linalg))
        torch.testing.assert_close(forward_ad.unpack_dual(ours).tangent, forward_ad.unpack_dual(theirs).tangent)


@TIERS
def test_function_transforms(tier):
    A, _ = inputs()
    log_determinant = torch.func.grad(lambda matrix: 2 * dispatch.cholesky(matrix).diagonal().log().sum())
    with running(tier):
        torch.testing.assert_close(torch.vmap(log_determinant, in_dims=1)(A.transpose(0, 1)), torch.linalg.inv(A))


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives_in_any_order_of_modes(outer, inner):
    A = spd("wishart", 1, 3, torch.float64)[0] + torch.eye(3, device=DEVICE)

    def second(library):
        return outer(inner(lambda A: library.cholesky((A + A.mT) / 2).sin().sum()))(A)

    torch.testing.assert_close(second(dispatch), second(torch.linalg))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("upper", [False, True])
def test_against_finite_differences(dtype, upper):
    X = torch.randn(3, 3, dtype=dtype, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def function(X):
        return dispatch.cholesky_ex(X @ X.mH + torch.eye(3), upper=upper).L

    assert torch.autograd.gradcheck(function, X, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, X)


def test_gradient_ignores_autocast_and_tf32():
    A, weights = spd("wishart", 2, 64) + torch.eye(64, device=DEVICE), spd("rbf", 2, 64)
    exact = gradient(torch.linalg.cholesky, A.double(), weights.double()).float()
    with lowered_precision():
        torch.testing.assert_close(gradient(dispatch.cholesky, A, weights), exact)


@TIERS
def test_autograd_notices_that_out_was_overwritten(tier):
    A, weights = inputs()
    loss = (weights.requires_grad_() * A).sum()
    with running(tier):
        dispatch.cholesky(A, out=A)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
