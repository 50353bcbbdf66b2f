"""`solve_triangular`, `cholesky_solve` and `cholesky_inverse`: residuals, options, strides and broadcasting."""

from dataclasses import replace

import pytest
import torch

import dispatch
from tests.support import (
    DEVICE,
    FUSED_ROUTES,
    GPU,
    TRIANGULAR_ROUTES,
    assert_solution,
    each,
    lowered_precision,
    needs_gpu,
    normal,
    running,
    spd,
)
from tools.matrices import FAMILIES, promised_residual, residual

NAN = float("nan")
TIERS = pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
# `solve_q4` also takes a factor that exists, if that fits its registers.
GIVEN_FACTOR = [each for each in FUSED_ROUTES if each.kernel == "solve_q4" and each.n * each.dtype.itemsize <= 256]


def spoiled(L, unit=False):
    """NaN wherever a lower triangle must not be read."""
    return L + torch.full_like(L, NAN).triu(0 if unit else 1)


def square(L):
    return L.double() @ L.double().mT


def eye(like):
    return torch.eye(like.shape[-1], dtype=like.dtype, device=DEVICE)


@each(TRIANGULAR_ROUTES, always=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_residuals(route, family):
    _, L, B = route.system(family, batch=1)
    with route.running():
        Y = dispatch.solve_triangular(L, B, upper=False)
        X = dispatch.solve_triangular(L.mT, Y, upper=True)
        Z = dispatch.cholesky_inverse(L)
    assert_solution(L, Y, B, torch.linalg.solve_triangular(L, B, upper=False))
    assert_solution(L.mT, X, Y, torch.linalg.solve_triangular(L.mT, Y, upper=True))
    assert_solution(square(L), X, B, torch.cholesky_solve(B, L))
    assert_solution(square(L), Z, eye(L), torch.cholesky_inverse(L))
    if route.tier == "torch":  # the bounds above follow torch's own residual, so it meets them however large that is
        assert max(residual(L, Y, B), residual(L.mT, X, Y)) <= promised_residual(0)
    else:
        assert torch.equal(Z, Z.mT)


def test_the_bound_refuses_a_solve_in_tf32():
    L, B = torch.linalg.cholesky(spd("wishart", 1, 260)), normal(1, 260, 4)
    cut = (L.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)
    exact, rough = (torch.linalg.solve_triangular(T, B, upper=False) for T in (L, cut))
    assert residual(L, rough, B) > 10 * promised_residual(residual(L, exact, B))


@each(TRIANGULAR_ROUTES)
@pytest.mark.parametrize("upper, left, unit", [(0, 1, 1), (1, 1, 0), (0, 0, 0), (1, 0, 1), (1, 0, 0)])
def test_triangular_options(route, upper, left, unit):
    _, L, B = route.system("ar1")
    meant = L.tril(-1) / 4 + eye(L) if unit else L
    T, meant = (each.mT.contiguous() if upper else each for each in (spoiled(meant, unit), meant))
    B, options = B if left else B.mT.contiguous(), dict(upper=bool(upper), left=bool(left), unitriangular=bool(unit))
    with route.running():
        X = dispatch.solve_triangular(T, B, **options)
    assert X.is_contiguous()
    system = meant, X, B, torch.linalg.solve_triangular(meant, B, **options)
    assert_solution(*(system if left else [each.mT for each in system]))


@each(TRIANGULAR_ROUTES + GIVEN_FACTOR)
@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_solve_reads_one_triangle(route, upper):
    _, L, B = route.system("rbf", batch=3 if route.n < 32 else 1)
    with route.running():
        X = dispatch.cholesky_solve(B, spoiled(L).mT.contiguous() if upper else spoiled(L), upper)
    assert_solution(square(L), X, B, torch.cholesky_solve(B, L))


@TIERS
@pytest.mark.parametrize("n", [1, 5, 20, 36])
@pytest.mark.parametrize("upper", [False, True])
def test_inverse_reads_one_triangle_and_may_replace_it(tier, n, upper):
    L = torch.linalg.cholesky(spd("rbf", 2, n))
    factor = (spoiled(L).mT if upper else spoiled(L)).contiguous()
    with running(tier):
        assert dispatch.cholesky_inverse(factor, upper, out=factor) is factor
    assert_solution(square(L), factor, eye(L), torch.cholesky_inverse(L))


def embedded(tensor, fill, step=1):
    """An unaligned view of the same values, inside a buffer that is otherwise `fill`."""
    batch, rows, columns = tensor.shape
    buffer = tensor.new_full((batch + 2, rows + 2, step * columns + 3), fill)
    return buffer, buffer[1:-1, 1:-1, 1 : 1 + step * columns : step].copy_(tensor)


@each(TRIANGULAR_ROUTES + GIVEN_FACTOR)
def test_nothing_outside_the_views_is_touched(route):
    _, L, B = replace(route, n=(route.n - 2) | 1).system(batch=3 if GPU else 1)
    (_, factor), (_, given), (guarded, out) = embedded(spoiled(L), NAN), embedded(B, NAN, step=2), embedded(B, 7.0)
    with route.running():
        assert dispatch.cholesky_solve(given, factor, out=out) is out
    assert_solution(square(L), out, B, torch.cholesky_solve(B, L))
    assert torch.equal(given, B)
    out.fill_(7.0)
    assert (guarded == 7.0).all()


@each(TRIANGULAR_ROUTES + GIVEN_FACTOR)
def test_in_place_gives_the_same_bits_whatever_the_precision_switches(route):
    _, L, B = route.system(batch=1)
    with route.running():
        X = dispatch.cholesky_solve(B, L)
        with lowered_precision():
            dispatch.cholesky_solve(B, L, out=B)
    torch.testing.assert_close(B, X, **{} if route.tier == "torch" else dict(rtol=0, atol=0))


@needs_gpu
@each([route for route in TRIANGULAR_ROUTES + FUSED_ROUTES if route.tier != "torch"])
def test_same_bits_every_time(route):
    A, L, B = route.system(batch=50)
    calls = lambda: dispatch.cholesky_solve(B, L), lambda: dispatch.cholesky_inverse(L), lambda: dispatch.solve(A, B)
    with route.running():
        for call in calls:
            first = call()
            assert all(torch.equal(call(), first) for _ in range(100))


@each(TRIANGULAR_ROUTES + GIVEN_FACTOR)
def test_a_bad_member_or_column_spoils_no_other(route):
    """Every bit of this NaN is set, which is the one value that could wrap round to an empty mailbox."""
    _, L, B = route.system(batch=2)
    expected = torch.cholesky_solve(B, L)
    dirty_L, dirty_B = L.clone(), B.clone()
    dirty_L[0, 2, 2] = 0
    dirty_B[1, 3, :1].view(torch.int32).fill_(-1)
    with route.running():
        X = dispatch.cholesky_solve(dirty_B, dirty_L)
    assert not X[0].isfinite().all(0).any()
    assert X[1, :, 0].isnan().all()
    if route.columns > 1:
        assert_solution(square(L[1]), X[1, :, 1:], B[1, :, 1:], expected[1, :, 1:])


@each(TRIANGULAR_ROUTES)
def test_a_solution_of_any_range(route):
    """Two uncoupled halves, whose solutions are further apart than any common scale for fp16 could span."""
    _, L, B = route.system(batch=1)
    half = route.n // 2 - 1
    L[:, half:, :half], B[:, :half], B[:, half:] = 0, B[:, :half] * 2.0**90, B[:, half:] * 2.0**-90
    with route.running():
        X = dispatch.solve_triangular(L, B, upper=False)
    assert_solution(L, X, B, torch.linalg.solve_triangular(L, B, upper=False))


@each(TRIANGULAR_ROUTES)
def test_a_solution_near_overflow(route):
    """Rounding to TF32 overflows only within 0.025% of float32's largest number."""
    _, L, B = route.system(batch=1)
    limits = torch.finfo(B.dtype)
    L, B = L.copy_(eye(L)), B.sign() * (0.9997 * limits.max)
    with route.running():
        X = dispatch.solve_triangular(L, B, upper=False)
    torch.testing.assert_close(X, B, rtol=16 * limits.eps, atol=0)


@TIERS
def test_a_singular_member_of_an_inverse(tier):
    L = torch.linalg.cholesky(spd("wishart", 2, 5))
    L[0, 2, 2] = 0
    with running(tier):
        Z = dispatch.cholesky_inverse(L)
    assert not Z[0].isfinite().all()
    assert_solution(square(L[1]), Z[1], eye(L), torch.cholesky_inverse(L[1]))


BATCHES = [((), ()), ((), (3,)), ((3,), ()), ((2, 1), (3,)), ((3,), (2, 3)), ((2, 1, 2), (1, 3, 1))]


@pytest.mark.parametrize("tier, n", [("gluon", 5), ("gluon", 36), ("triton", 5), ("torch", 5)])
@pytest.mark.parametrize("matrices, sides", BATCHES)
def test_broadcasting(tier, n, matrices, sides):
    A = spd("wishart", torch.Size(matrices).numel(), n).view(*matrices, n, n)
    L, B = torch.linalg.cholesky(A), normal(*sides, n, 2)
    with running(tier):
        X, right = dispatch.cholesky_solve(B, L), dispatch.solve_triangular(L, B.mT, upper=False, left=False)
        fused, info = dispatch.solve_ex(A, B)
    assert_solution(square(L), X, B, torch.cholesky_solve(B, L))
    assert_solution(L.mT, right.mT, B, torch.linalg.solve_triangular(L.mT, B, upper=True))
    assert_solution(A, fused, B, torch.cholesky_solve(B, L))
    assert (info.shape, info.any().item()) == (matrices, False)
    assert all(each.is_contiguous() for each in (X, right, fused))


def test_a_shared_triangle_is_solved_as_one_system():
    L, B = torch.linalg.cholesky(spd("wishart", 1, 68)), normal(40, 68, 1)
    out = torch.empty_like(B)
    with running("gluon") as records:
        dispatch.solve_triangular(L.expand(40, 68, 68), B, upper=False, out=out)
    assert [kernel.name for kernel in records[0].kernels] == ["clear_flags", "tile_solve"]
    assert_solution(L, out, B, torch.linalg.solve_triangular(L, B, upper=False))


@TIERS
def test_batch_dimensions_that_no_one_stride_covers(tier):
    L = torch.linalg.cholesky(spd("wishart", 6, 5)).view(2, 3, 5, 5).transpose(0, 1)
    B, out = normal(3, 4, 5, 2)[:, 1:3], normal(2, 3, 5, 2).transpose(0, 1)
    with running(tier):
        dispatch.cholesky_solve(B, L, out=out)
        Z = dispatch.cholesky_inverse(L)
    assert_solution(square(L), out, B, torch.cholesky_solve(B, L))
    assert_solution(square(L), Z, eye(L), torch.cholesky_inverse(L))


@TIERS
@pytest.mark.parametrize(
    "place",
    [
        lambda L, B: L,
        lambda L, B: B.mT,
        lambda L, B: torch.from_dlpack(L),
        lambda L, B: torch.from_dlpack(B).mT,
        lambda L, B: B.new_empty(0),
    ],
)
def test_out_that_overlaps_an_input_or_is_empty(tier, place):
    L, B = torch.linalg.cholesky(spd("wishart", 2, 12)), normal(2, 12, 12)
    inputs = L.clone(), B.clone()
    out = place(*inputs)
    with running(tier):
        assert dispatch.solve_triangular(*inputs, upper=False, out=out) is out
    assert_solution(L, out, B, torch.linalg.solve_triangular(L, B, upper=False))


@TIERS
@pytest.mark.parametrize("batch, n, columns", [(0, 4, 2), (2, 0, 3), (2, 4, 0)])
def test_empty_shapes(tier, batch, n, columns):
    A, B = torch.eye(n, device=DEVICE).repeat(batch, 1, 1), normal(batch, n, columns)
    with running(tier):
        results = dispatch.solve_triangular(A, B, upper=True), dispatch.cholesky_solve(B, A), dispatch.solve(A, B)
        assert torch.equal(dispatch.cholesky_inverse(A), A)
        assert dispatch.logdet(A).tolist() == [0] * batch
    assert {X.shape for X in results} == {B.shape}


@TIERS
def test_lazily_negated_input(tier):
    L, B = torch.linalg.cholesky(spd("wishart", 2, 5)), normal(2, 5, 2)
    with running(tier):
        X = dispatch.solve_triangular(torch._neg_view(-L), torch._neg_view(-B), upper=False)
    assert_solution(L, X, B, torch.linalg.solve_triangular(L, B, upper=False))


@pytest.mark.parametrize("upper", [False, True])
def test_complex_input(upper):
    X, B = normal(2, 4, 4, dtype=torch.complex128), normal(2, 4, 3, dtype=torch.complex128)
    A = X @ X.mH + eye(X)
    factor = torch.linalg.cholesky(A, upper=upper)
    torch.testing.assert_close(A @ dispatch.cholesky_solve(B, factor, upper), B)
    torch.testing.assert_close(dispatch.cholesky_inverse(factor, upper), A.inverse())
    torch.testing.assert_close(A @ dispatch.solve(A, B), B)
    torch.testing.assert_close(dispatch.logdet(A), A.logdet().real)
    assert dispatch.last_record().tier == dispatch.explain(A.real.contiguous()).tier


def test_each_call_writes_one_record():
    L, B = torch.linalg.cholesky(spd("wishart", 2, 68)), normal(2, 68, 2)
    with running("gluon") as records:
        dispatch.solve_triangular(L, B, upper=False), dispatch.cholesky_solve(B, L), dispatch.cholesky_inverse(L)
        dispatch.solve(L @ L.mT, B), dispatch.solve_ex(L @ L.mT, B), dispatch.logdet(L @ L.mT)
    names = ["solve_triangular", "cholesky_solve", "cholesky_inverse", "solve", "solve_ex", "logdet"]
    assert [(record.op, record.shape) for record in records] == [(name, L.shape) for name in names]
    assert ("dot_product", "triton") in records[2].kernels
    where = f"2x68x68 float32 on {DEVICE}, columns=2, full precision"
    assert str(records[3]) == f"solve {where}: gluon tier [one_q4_128, clear_flags, vector_solve]"
