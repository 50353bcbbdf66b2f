"""Derivatives of everything that follows the factor: each mode, each order, and the plans that shorten a formula."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import dispatch
from dispatch.ops.product import PRODUCT
from tests.support import DEVICE, GPU, lowered_precision, normal, running, spd
from tools.steps import TORCH, likelihood

F64 = torch.float64


def definite(X):
    return (X + X.mH) / 4 + 3 * torch.eye(X.shape[-1], device=X.device)


def triangular(X):
    """A real diagonal, as a factor has. What lies in the other triangle must get no gradient."""
    diagonal = X.diagonal(dim1=-2, dim2=-1)
    return X / 2 + torch.diag_embed(3 + diagonal.real / 4 - diagonal / 2)


FUNCTIONS = {
    "cholesky": lambda X, B: dispatch.cholesky(definite(X)),
    "cholesky upper": lambda X, B: dispatch.cholesky(definite(X), upper=True),
    "solve": lambda X, B: dispatch.solve(definite(X), B),
    "logdet": lambda X, B: dispatch.logdet(definite(X)),
    "cholesky_solve": lambda X, B: dispatch.cholesky_solve(B, triangular(X)),
    "cholesky_solve upper": lambda X, B: dispatch.cholesky_solve(B, triangular(X), True),
    "inverse": lambda X, B: dispatch.cholesky_inverse(triangular(X)),
    "inverse upper": lambda X, B: dispatch.cholesky_inverse(triangular(X), True),
    "triangular": lambda X, B: dispatch.solve_triangular(triangular(X), B, upper=False),
    "triangular upper unit": lambda X, B: dispatch.solve_triangular(X, B, upper=True, unitriangular=True),
    "triangular right": lambda X, B: dispatch.solve_triangular(triangular(X), B.mH, upper=False, left=False),
    "triangular right upper": lambda X, B: dispatch.solve_triangular(triangular(X), B.mH, upper=True, left=False),
}
EACH_FUNCTION = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.mark.slow
@EACH_FUNCTION
@pytest.mark.parametrize("tier, dtype", [("gluon", F64), ("torch", F64), ("torch", torch.complex128)], ids=str)
def test_against_finite_differences(function, tier, dtype):
    """The batches broadcast both ways. Interpreted kernels are slow, so they are checked in random directions."""
    inputs = normal(2, 1, 3, 3, dtype=dtype).requires_grad_(), normal(2, 3, 2, dtype=dtype, seed=1).requires_grad_()
    whole = GPU or tier == "torch"
    with running(tier):
        assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=whole, fast_mode=not whole)
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def derivatives(function, X, B, create_graph):
    inputs = X.clone().requires_grad_(), B.clone().requires_grad_()
    result = function(*inputs)
    weights = normal(*result.shape, dtype=X.dtype, seed=2)
    gradients = torch.autograd.grad(result, inputs, weights, create_graph=create_graph, materialize_grads=True)
    return gradients, torch.func.jvp(function, (X, B), (X.flip(-1), B.flip(-2)))[1] if create_graph else None


@EACH_FUNCTION
@pytest.mark.parametrize("tier, n", [("gluon", 20), ("gluon", 68), ("triton", 10)])
def test_larger_orders_match_the_torch_tier(function, tier, n):
    X, B = normal(1, n, n, dtype=F64) / n**0.5, normal(1, n, 2, dtype=F64, seed=1)
    with running("torch"):
        expected = derivatives(function, X, B, create_graph=True)
    with running(tier):
        torch.testing.assert_close(derivatives(function, X, B, create_graph=True), expected)
        torch.testing.assert_close(derivatives(function, X, B, create_graph=False)[0], expected[0])


@pytest.mark.parametrize("n", [20, 132])
def test_the_likelihood_step_takes_the_short_plans_and_matches_torch(n):
    A = spd("wishart", 2, n) + torch.eye(n, device=DEVICE)
    with running("gluon") as records, lowered_precision():
        gradient = likelihood(dispatch, A, None)
    assert [each.op for each in records[2:]] == ["cholesky_solve_backward", "cholesky_backward"]
    torch.testing.assert_close(gradient, likelihood(TORCH, A.double(), None).float())


@pytest.mark.parametrize("n, create_graph", [(5, False), (20, False), (20, True)])
def test_nan_in_the_other_triangle_reaches_no_gradient(n, create_graph):
    L, B = torch.linalg.cholesky(spd("ar1", 1, n, F64)), normal(1, n, 2, dtype=F64)

    def function(L, B):
        return dispatch.cholesky_solve(B, L) + dispatch.cholesky_inverse(L) @ B

    with running("gluon"):
        dirty = derivatives(function, L + torch.full_like(L, torch.nan).triu(1), B, create_graph)[0]
    with running("torch"):
        torch.testing.assert_close(dirty, derivatives(function, L, B, create_graph)[0])


@pytest.mark.parametrize("n", [3, 66])
@pytest.mark.parametrize("name", ["solve", "logdet"])
def test_the_gradient_is_symmetric_and_the_stored_factor_hides_no_second_derivative(n, name):
    A, B, direction = definite(normal(n, n, dtype=F64) / n), normal(n, 2, dtype=F64), spd("rbf", 1, n, F64)[0]
    ours = {"solve": lambda A: dispatch.solve(A, B).sin().sum(), "logdet": dispatch.logdet}[name]
    theirs = {"solve": lambda A: torch.linalg.solve(A, B).sin().sum(), "logdet": torch.logdet}[name]
    expected = torch.func.jvp(torch.func.grad(lambda A: theirs((A + A.mT) / 2)), (A,), (direction,))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(A.clone().requires_grad_(), direction)
        over_backward = torch.autograd.forward_ad.unpack_dual(torch.autograd.grad(ours(dual), dual)[0])
    torch.testing.assert_close(tuple(over_backward), expected)
    torch.testing.assert_close(torch.autograd.functional.vhp(ours, A, direction)[1], expected[1])


def test_the_backward_pass_reuses_a_stored_factor():
    A = spd("wishart", 1, 66).requires_grad_()
    with dispatch.recording() as records:
        (dispatch.solve(A, normal(66)).sum() + dispatch.logdet(A).sum()).backward()
    assert sorted(each.op for each in records[2:]) == ["cholesky_inverse", "cholesky_solve", "product"]


def test_a_gradient_summed_over_very_many_columns():
    T, B = triangular(normal(3, 3, dtype=F64)).requires_grad_(), normal(700, 3, 2, dtype=F64)
    with dispatch.recording() as records:
        ours, theirs = (each.solve_triangular(T, B, upper=False).sin().sum() for each in (dispatch, torch.linalg))
        torch.testing.assert_close(torch.autograd.grad(ours, T), torch.autograd.grad(theirs, T))
    assert (records[-1].op, records[-1].shape) == ("product", (6, 3, 256))


@pytest.mark.parametrize("part", ["whole", "lower", "mirrored"])
@pytest.mark.parametrize("tier, n", [("triton", 5), ("triton", 36), ("gluon", 132)])
def test_each_part_of_a_product(part, tier, n):
    from dispatch.tiers.configs import SolveConfig

    A, B = normal(2, n, n + 3), normal(2, n + 3, n, seed=1)
    with running(tier, SolveConfig(large_entries=0, large_depth=0)):
        ours = PRODUCT(A, B, -0.5, part, False, tier)
    expected = PRODUCT(A.double(), B.double(), -0.5, part, False, "torch")
    assert ((ours - expected).abs() <= 2 * torch.finfo(A.dtype).eps * (A.abs() @ B.abs()).max()).all()


@EACH_FUNCTION
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives_agree_in_any_order_of_modes(function, outer):
    X, B = normal(3, 3, dtype=F64), normal(3, 2, dtype=F64, seed=1)

    def loss(X):
        return function(X, B + X[:, :2]).sin().sum()

    expected = torch.autograd.functional.hessian(loss, X)
    for inner in (torch.func.jacfwd, torch.func.jacrev):
        torch.testing.assert_close(outer(inner(loss))(X), expected)


@EACH_FUNCTION
@pytest.mark.parametrize("in_dims", [(0, 0), (None, 1), (2, None)])
def test_vmap_matches_a_loop(function, in_dims):
    members = normal(4, 3, 3, dtype=F64), normal(4, 2, 3, 2, dtype=F64, seed=1)
    mapped = [each[0] if dim is None else each.movedim(0, dim) for each, dim in zip(members, in_dims, strict=True)]
    loop = [
        function(*(each[0 if dim is None else k] for each, dim in zip(members, in_dims, strict=True))) for k in range(4)
    ]
    with running("gluon") as records:
        torch.testing.assert_close(torch.vmap(function, in_dims)(*mapped), torch.stack(loop))
    assert len(records) == 1


def test_failures_under_vmap():
    A = torch.stack([torch.eye(3), -torch.eye(3)]).to(DEVICE)
    assert torch.vmap(dispatch.solve_ex, (0, None))(A, normal(4, 3, 1)).info.tolist() == [0, 1]
    for function in (dispatch.logdet, torch.func.grad(dispatch.logdet)):
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
            torch.vmap(function)(A)
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
        torch.vmap(torch.vmap(torch.func.grad(dispatch.logdet)))(A[None])


def test_the_function_that_vjp_returns_works_without_grad():
    A = spd("wishart", 1, 12, F64)
    with running("gluon"):
        result, pull_back = torch.func.vjp(lambda A: dispatch.cholesky_inverse(dispatch.cholesky(A)), A)
        with torch.no_grad():
            torch.testing.assert_close(pull_back(A)[0], -result)


def test_the_backward_pass_keeps_the_tier_of_its_forward_call():
    A = spd("wishart", 1, 3).requires_grad_()
    with running("triton"):
        pinned = dispatch.solve(A, normal(3)).sum()
    free = dispatch.logdet(A).sum()
    unpinned_tier = dispatch.last_record().tier
    for loss, tier in ((pinned, "triton"), (free, unpinned_tier)):
        with dispatch.use_tier("gluon" if tier != "gluon" else "torch"), dispatch.recording() as records:
            loss.backward()
        assert {record.tier for record in records} == {tier}
