"""`solve`, `logdet` and their `_ex` forms, which factor on the way."""

import math
from dataclasses import replace

import pytest
import torch

import dispatch
from dispatch.ops.logdet import LOGDET
from dispatch.ops.solve import SOLVE
from dispatch.planning.plans import program_for
from dispatch.runtime.program import scratch_of
from dispatch.tiers.configs import Setup
from tests.support import (
    DEVICE,
    FUSED_ROUTES,
    H100,
    SolveRoute,
    assert_solution,
    each,
    in_both_dtypes,
    normal,
    running,
    spd,
)
from tools.matrices import FAMILIES, residual

NAN, INF = float("nan"), float("inf")
TIERS = pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
ROUTES = [
    *FUSED_ROUTES,
    *in_both_dtypes("gluon", "one_q4_128", 68, 2, label="solve"),
    SolveRoute("torch", "linalg.cholesky_ex", 12, label="solve", columns=3),
]


@each(ROUTES, always=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_residual_and_log_determinant(route, family):
    A, L, B = route.system(family, batch=3 if route.tier == "gluon" else 1)
    lower = A + torch.full_like(A, NAN).triu(1)
    with route.running():
        X, logarithm = dispatch.solve(lower, B), dispatch.logdet(lower)
    assert_solution(A, X, B, torch.cholesky_solve(B, L))

    # A change of E eps in each scaled entry, which is the factor's promise, moves it by at most this, to first order.
    units = A.diagonal(dim1=-2, dim2=-1).double().sqrt()
    scaled, logarithms = A / units[..., None] / units[..., None, :], 2 * units.log()
    sensitivity = torch.linalg.matrix_norm(scaled.inverse()) + logarithms.abs().sum(-1)
    assert logarithm.dtype == A.dtype
    miss = (logarithm - scaled.logdet() - logarithms.sum(-1)).abs()
    assert (miss <= 16 * torch.finfo(A.dtype).eps * sensitivity).all()


@pytest.mark.parametrize("tier", ["gluon", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_up_to_order_64_is_one_launch_that_stores_no_factor(tier, dtype):
    for n in range(1, 65):
        for op, columns, *options in ((SOLVE, 1, "solve"), (SOLVE, 1000, "solve"), (LOGDET, None)):
            program = program_for(tier, op.plain(3, n, columns, dtype, DEVICE, *options), Setup(H100))
            assert (len(program.launches), scratch_of(program)) == (1, [])
            assert [each.shape for each in program.results] == [(3, n, columns) if columns else (3,), (3,)]


@pytest.mark.parametrize(
    "n, dtype",
    [(n, torch.float32) for n in (*range(1, 18), 24, 25, 32, 33, 40, 41, 48, 49, 64, 65)]
    + [(n, torch.float64) for n in (33, 48, 49, 64)],
    ids=str,
)
def test_each_order_class(n, dtype):
    A, B = spd("wishart", 3, n, dtype), normal(3, n, 1, dtype=dtype)
    with running("gluon"):
        X = dispatch.solve(A, B)
    assert_solution(A, X, B, torch.cholesky_solve(B, torch.linalg.cholesky(A)))


@each(ROUTES)
def test_info_is_the_factorizations_and_the_others_are_solved(route):
    n, (A, L, B) = route.n, route.system(batch=5)
    A[0, n - 1, 0], A[1, 2, 2], A[3, 0, 0] = NAN, INF, -1
    A[4, n // 2, :] = A[4, :, n // 2] = 0
    with route.running():
        X, info = dispatch.solve_ex(A, B)
    assert (info.tolist(), info.dtype) == ([n, 3, 0, 1, n // 2 + 1], torch.int32)
    assert_solution(A[2], X[2], B[2], torch.cholesky_solve(B[2], L[2]))


@pytest.mark.parametrize("tier, n", [("gluon", 5), ("gluon", 68), ("triton", 5), ("torch", 5)])
def test_logdet_ex_reports_a_failure_and_leaves_the_others_right(tier, n):
    A = spd("wishart", 2, n) + torch.eye(n, device=DEVICE)
    A[0, 2, 2] = -1
    with running(tier) as records:
        found = dispatch.logdet_ex(A.requires_grad_())
        (gradient,) = torch.autograd.grad(found.result[1], A)
        assert torch.equal(found.result[1], dispatch.logdet(A[[1, 1]])[1])
    assert (records[0].op, records[0].kernels) == ("logdet_ex", records[-1].kernels)
    assert (found.info.tolist(), found.info.dtype) == ([3, 0], torch.int32)
    torch.testing.assert_close(gradient[1], A[1].inverse())


@each(FUSED_ROUTES)
@pytest.mark.parametrize("sign", [-1, 1])
def test_extreme_scales(route, sign):
    A, B = route.spd(batch=1) + torch.eye(route.n, device=DEVICE), normal(1, route.n, route.columns, dtype=route.dtype)
    scale = 2.0 ** (sign * (105 if route.dtype == torch.float32 else 900))
    with route.running():
        X, logarithm = dispatch.solve(A * scale, B * scale), dispatch.logdet(A * scale)
    assert_solution(A, X, B, torch.cholesky_solve(B, torch.linalg.cholesky(A)))
    torch.testing.assert_close(logarithm, A.logdet() + route.n * math.log(scale))


@each(FUSED_ROUTES)
def test_any_strides_among_nan(route):
    n = (route.n - 1) | 1
    A, L, B = replace(route, n=n).system(batch=3)
    buffer = A.new_full((4, n + 1, n + 2), NAN)
    corner = buffer[1:, 1:, 1:-1].mT.copy_(A)
    with route.running():
        X = dispatch.solve(corner, B.mT.contiguous().mT)
    assert_solution(A, X, B, torch.cholesky_solve(B, L))


@TIERS
@pytest.mark.parametrize(
    "call",
    [
        dispatch.solve,
        lambda A, B: dispatch.solve_ex(A, B, check_errors=True),
        lambda A, B: dispatch.logdet(A),
        lambda A, B: dispatch.logdet_ex(A, check_errors=True),
    ],
)
def test_an_indefinite_matrix_raises(tier, call):
    A = torch.eye(3, device=DEVICE).repeat(2, 1, 1)
    A[1, 1, 1] = -1
    text = r"\(Batch element 1\).*not positive-definite \(the leading minor of order 2"
    with running(tier), pytest.raises(torch.linalg.LinAlgError, match=text):
        call(A, normal(2, 3, 1))


@TIERS
@pytest.mark.parametrize("sides", [(4, 3, 2), (0, 3, 2), (3, 0)])
def test_info_has_the_batch_of_a_broadcast_matrix(tier, sides):
    A = torch.eye(3, device=DEVICE).repeat(2, 1, 1, 1)
    A[1, 0, 2, 2] = -1
    with running(tier):
        assert dispatch.solve_ex(A, normal(*sides)).info.tolist() == [[0], [3]]


@TIERS
@pytest.mark.parametrize("batch, sides", [((), (3,)), ((2,), (3,)), ((2,), (2, 3)), ((3,), (3, 3)), ((2,), (3, 3))])
def test_vectors_as_torch_takes_them(tier, batch, sides):
    A, B = spd("wishart", torch.Size(batch).numel(), 3, torch.float64).view(*batch, 3, 3), normal(*sides).double()
    with running(tier):
        torch.testing.assert_close(dispatch.solve(A, B), torch.linalg.solve(A, B))


@pytest.mark.parametrize("tier", ["gluon", "triton"])
def test_a_short_row_whose_entries_cancel(tier):
    """A[2,1] is nearly zero, though the terms of L Lᵀ that make it are not, and x leans on that column."""
    L = normal(128, 3, 3).tril(-1) + torch.eye(3, device=DEVICE)
    L[:, 2, 1] = -L[:, 2, 0] * L[:, 1, 0]
    exact = L.double() @ L.double().mT
    B = (exact @ torch.tensor([[1e-3], [1.0], [1e-3]], dtype=exact.dtype, device=DEVICE)).float()
    with running(tier):
        assert residual(exact, dispatch.cholesky_solve(B, L), B) <= 1
        assert residual(exact.float(), dispatch.solve(exact.float(), B), B) <= 1
    assert residual(exact, torch.cholesky_solve(B, L), B) > 16
