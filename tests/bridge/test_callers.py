"""What other libraries do with a Cholesky routine, at their own shapes."""

import pytest
import torch

import dispatch
from tests.support import DEVICE, GPU, assert_factor, installed, needs_gpu, normal, running, spd

TIERS = pytest.mark.parametrize("tier", ["gluon", "triton"])


@TIERS
def test_a_multivariate_normal_with_one_expanded_covariance(tier):
    count = 1000 if GPU else 5
    covariance, points = (spd("ar1", 1, 3) + torch.eye(3, device=DEVICE)).requires_grad_(), normal(count, 3)

    def density_and_gradient():
        gaussian = torch.distributions.MultivariateNormal(0 * points, covariance.expand(count, 3, 3))
        density = gaussian.log_prob(points)
        return density, torch.autograd.grad(density.mean(), covariance)

    expected = density_and_gradient()
    with running(tier) as records, installed(), torch.autograd.set_multithreading_enabled(False):
        found = density_and_gradient()  # in another thread, the backward pass would not have the pinned tier
    assert {record.op for record in records} == {"cholesky_ex", "solve_triangular", "cholesky_backward"}
    torch.testing.assert_close(found, expected)


@TIERS
def test_gptq_works_in_place(tier):
    A = spd("wishart", 1, 2048 if GPU else 36)[0]
    work = A.clone()
    with running(tier):
        dispatch.cholesky_inverse(dispatch.cholesky(work, out=work), out=work)
        inverse = work.clone()
        dispatch.cholesky(work, upper=True, out=work)
    assert_factor(inverse, work.mT)
    assert (inverse.double() @ A.double() - torch.eye(len(A), device=DEVICE)).abs().max() < 1e-3


@TIERS
def test_the_gradient_of_an_empty_batch(tier):
    A, B = (torch.empty(0, 6, width, device=DEVICE, requires_grad=True) for width in (6, 1))
    with running(tier):
        gradients = torch.autograd.grad(dispatch.cholesky_solve(B, dispatch.cholesky(A)).sum(), (A, B))
    assert [gradient.shape for gradient in gradients] == [A.shape, B.shape]


@pytest.mark.parametrize("tier, n", [("gluon", 7), ("gluon", 28), ("gluon", 100), ("triton", 13), ("triton", 36)])
def test_cholesky_qr(tier, n):
    X = normal(2, 4 * n, n)
    with running(tier):
        Q = dispatch.solve_triangular(dispatch.cholesky(X.mT @ X, upper=True), X, upper=True, left=False).double()
    assert (Q.mT @ Q - torch.eye(n, device=DEVICE)).abs().max() < 16 * torch.finfo(X.dtype).eps


@needs_gpu
@TIERS
@pytest.mark.parametrize("batch, n", [(32, 20), (1, 640)])
def test_a_graph_of_an_in_place_call_replays_with_new_data(tier, batch, n):
    work, info = spd("wishart", batch, n), torch.empty(batch, dtype=torch.int32, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with running(tier):
        dispatch.cholesky_ex(work, out=(work, info))
        with torch.cuda.graph(graph):
            dispatch.cholesky_ex(work, out=(work, info))
    A = spd("wishart", batch, n, seed=1)
    work.copy_(A)[-1, 9, 9] = -1
    graph.replay()
    assert info.tolist() == [0] * (batch - 1) + [10]
    work.copy_(A)
    graph.replay()
    assert_factor(A, work, info)
