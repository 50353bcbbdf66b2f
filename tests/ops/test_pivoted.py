"""`pivoted_cholesky` on every route, beside LAPACK's `pstrf`."""

from dataclasses import dataclass

import numpy
import pytest
import scipy.linalg
import torch

import dispatch
from dispatch.ops.pivoted import PIVOTED
from dispatch.tiers.configs import PivotConfig
from tests.support import DEVICE, Route, each, lowered_precision, needs_gpu, normal, running, spd
from tools import matrices
from tools.family import pivoted_error
from tools.hard_matrices import constant

F32, F64 = torch.float32, torch.float64
WHOLE = PivotConfig(team_order=33, least_team=2, lone_width=1000, team_width=1000)
IN_PANELS = PivotConfig(team_order=33, least_team=2, lone_width=16, team_width=32)


@dataclass(frozen=True)
class PivotedRoute(Route):
    def factor(self, A, **options):
        with self.running():
            return dispatch.pivoted_cholesky(A, **options)


ROUTES = [
    PivotedRoute(tier, kernel, n, dtype, config, label)
    for tier, kernel, n, config, label in [
        ("triton", "pivoted_block", 13, None, ""),
        ("triton", "pivoted_panel", 34, WHOLE, ""),
        ("triton", "pivoted_panel", 35, IN_PANELS, "panels"),
        ("gluon", "pivoted_columns", 45, WHOLE, ""),
        ("gluon", "pivoted_columns", 70, IN_PANELS, "panels"),
        ("torch", "a loop over columns", 21, None, ""),
    ]
    for dtype in (F32, F64)
]


def of_rank(route, rank, batch=2):
    X = normal(batch, route.n, rank, dtype=F64) * (1 + normal(batch, route.n, 1, dtype=F64, seed=1).abs())
    return ((A := X @ X.mT) + A.mT).div(2).to(route.dtype)


def assert_form(result, A, columns):
    """L is zero past the rank, and its chosen rows are lower triangular with a diagonal that does not grow."""
    L, pivots, rank = result
    assert [(each.shape, each.dtype) for each in result] == [
        ((*A.shape[:-1], columns), A.dtype), ((*A.shape[:-2], columns), torch.int64), (A.shape[:-2], torch.int32)
    ]  # fmt: skip
    assert all(each.is_contiguous() for each in result)
    for factor, order, r in zip(L.reshape(-1, *L.shape[-2:]), pivots.reshape(-1, columns), rank.flatten(), strict=True):
        T = factor[order[:r], :r]
        assert len(order[:r].unique()) == r and (order[:r] >= 0).all() and (order[r:] == -1).all()
        assert not factor[:, r:].any() and not T.triu(1).any()
        assert (T.diagonal() > 0).all() and (T.diagonal().diff() <= 0).all()


def assert_as_lapack(result, A, tol=None):
    pstrf = scipy.linalg.lapack.spstrf if A.dtype == F32 else scipy.linalg.lapack.dpstrf
    for member, pivots, rank in zip(A.cpu(), result.pivots.tolist(), result.rank.tolist(), strict=True):
        default = len(member) * torch.finfo(A.dtype).eps * member.diagonal().max().item()
        _, order, theirs, _ = pstrf(member.numpy(), default if tol is None else tol, lower=1)
        assert rank == theirs
        assert pivots[:rank] == (order[:rank] - 1).tolist()


def assert_promise(A, L):
    assert matrices.error(A, L) <= matrices.promised_error(A, 0)


@each(ROUTES, always=True)
def test_full_rank_and_low_rank(route):
    A = torch.cat([of_rank(route, 2 * route.n, 1), of_rank(route, 5, 1)])
    with lowered_precision():
        result = route.factor(A)
    assert result.rank.tolist() == [route.n, 5]
    assert_form(result, A, route.n)
    assert_as_lapack(result, A)
    assert_promise(A, result.L)


@each(ROUTES)
@pytest.mark.parametrize("family", ["rbf", "ar1", "lowrank", "graded"])
def test_the_promise_at_full_rank(route, family):
    A = route.spd(family, 1)
    L, _, rank = route.factor(A, tol=0)
    assert rank.tolist() == [route.n]
    assert_promise(A, L)


@each(ROUTES)
def test_max_rank_and_tol_only_stop_it(route):
    A = of_rank(route, 2 * route.n)
    whole, count = route.factor(A), route.n - 2
    cut = route.factor(A, max_rank=count)
    assert_form(cut, A, count)
    assert torch.equal(cut.L, whole.L[..., :count]) and torch.equal(cut.pivots, whole.pivots[..., :count])
    tol = whole.L[0, whole.pivots[0, 6], 6].item() ** 2 * 1.0001
    stopped = route.factor(A, tol=tol)
    assert stopped.rank[0] == 6
    assert_form(stopped, A, route.n)
    assert_as_lapack(stopped, A, tol)


@each(ROUTES)
def test_an_entry_that_equals_tol_is_not_taken(route):
    A = torch.arange(route.n, dtype=route.dtype, device=DEVICE).diag()
    assert route.factor(A, tol=route.n - 3).rank == 2
    assert route.factor(A, tol=route.n - 3 - 1e-12).rank == 3


@each(ROUTES, always=True)
def test_zero_rank_one_and_ties(route):
    n, v = route.n, torch.arange(route.n, dtype=route.dtype, device=DEVICE) % 5 - 1
    A = torch.stack([torch.zeros_like(v).diag(), v.outer(v), 4 * torch.ones_like(v).diag()])
    result = L, pivots, rank = route.factor(A, max_rank=4)
    assert_form(result, A, 4)
    assert rank.tolist() == [0, 1, 4]
    assert pivots[1:].tolist() == [[4, -1, -1, -1], [0, 1, 2, 3]]
    assert torch.equal(L[1, :, 0], v) and torch.equal(L[2], 2 * torch.eye(n, 4).to(L))


@each(ROUTES)
def test_of_exact_duplicates_the_first_is_taken(route):
    distinct = route.n // 2
    copies = torch.arange(route.n, device=DEVICE) % distinct
    A = of_rank(route, 3 * route.n)[:, copies][:, :, copies]
    result = route.factor(A)
    assert result.rank.tolist() == [distinct] * 2 and result.pivots.max() < distinct
    assert_promise(A, result.L)


@each(ROUTES)
def test_an_indefinite_matrix_stops_early(route):
    A = of_rank(route, 2 * route.n)
    A -= 0.5 * A.diagonal(0, -2, -1).mean(-1)[:, None, None] * torch.eye(route.n, device=DEVICE)
    result = route.factor(torch.cat([A, -of_rank(route, 3, 1)]))
    assert (result.rank[:2] > 0).all() and (result.rank < route.n).all() and result.rank[2] == 0
    assert result.L.isfinite().all()
    assert_as_lapack(type(result)(*(part[:2] for part in result)), A)


@each(ROUTES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_spoils_only_its_member(route, bad):
    """On the diagonal, in the first row that is read, and in the last."""
    count, A = route.n - 3, of_rank(route, 2 * route.n, 1).repeat(4, 1, 1)
    L, (order, *_), _ = route.factor(A, max_rank=count)
    spare = min(set(range(route.n)) - set(order.tolist()))
    A[0, spare, spare] = A[1, order[0], spare] = A[2, order[-1], spare] = bad
    result = route.factor(A, max_rank=count)
    assert result.rank.tolist() == [-1, -1, -1, count]
    assert torch.equal(result.L[3], L[3])


@each([route for route in ROUTES if route.dtype == F64 and route.kernel != "pivoted_block"])
def test_half_ulps_of_the_diagonal_are_not_lost(route):
    """Every step takes a little under half an ulp from each later diagonal entry."""
    A = constant(route.n, 1.5, (1.5 * 0.49 * torch.finfo(F64).eps) ** 0.5, DEVICE)[None]
    assert pivoted_error(A, *route.factor(A)[:2]) <= 3


def test_derivatives_of_no_columns():
    A = spd("wishart", 2, 4).requires_grad_()
    assert not torch.autograd.grad(dispatch.pivoted_cholesky(A, max_rank=0).L.sum(), A)[0].any()
    assert torch.func.jvp(lambda A: dispatch.pivoted_cholesky(A, max_rank=0).L, (A,), (A,))[1].shape == (2, 4, 0)


@each(ROUTES)
def test_only_the_diagonal_and_the_chosen_rows_are_read(route):
    A = of_rank(route, 2 * route.n, 1)[0]
    L, pivots, _ = route.factor(A, max_rank=route.n - 5)
    spoilt = torch.full_like(A, torch.nan).diagonal_scatter(A.diagonal()).index_copy(0, pivots, A[pivots])
    assert torch.equal(route.factor(spoilt, max_rank=route.n - 5).L, L)


@each(ROUTES)
def test_layouts_and_batches(route):
    A = of_rank(route, 4)
    L = route.factor(A, max_rank=3).L
    for given in (
        A.mT,
        A.repeat_interleave(2, -1)[..., 1::2],
        A.expand(3, 2, -1, -1),
        torch.stack([A, A], 1).transpose(0, 1),
    ):
        result = route.factor(given, max_rank=3)
        assert_form(result, given, 3)
        assert torch.equal(result.L, L.expand_as(result.L))


@pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
def test_nothing_to_do(tier):
    A = torch.tensor([1, torch.nan], device=DEVICE)[:, None, None].expand(2, 3, 3)
    with running(tier):
        assert dispatch.pivoted_cholesky(A, max_rank=0).rank.tolist() == [0, -1]
        assert dispatch.pivoted_cholesky(A[:, :0, :0]).rank.tolist() == [0, 0]
        assert [tuple(each.shape) for each in dispatch.pivoted_cholesky(A[:0], max_rank=2)] == [(0, 3, 2), (0, 2), (0,)]


@pytest.mark.parametrize(
    "A, options, error, text",
    [
        (torch.ones(3), {}, RuntimeError, "at least 2 dimensions"),
        (torch.ones(3, 2), {}, RuntimeError, "square"),
        (torch.eye(3).half(), {}, NotImplementedError, "float32 or float64"),
        (torch.eye(3).cfloat(), {}, NotImplementedError, "float32 or float64"),
        (torch.eye(3).long(), {}, RuntimeError, "float32 or float64"),
        (numpy.eye(3), {}, TypeError, "must be a Tensor"),
        (torch.eye(3), dict(max_rank=4), ValueError, "from 0 to 3"),
        (torch.eye(3), dict(max_rank=-1), ValueError, "from 0 to 3"),
        (torch.eye(3), dict(max_rank=2.0), TypeError, "must be an int"),
        (torch.eye(3), dict(max_rank=True), TypeError, "must be an int"),
        (torch.eye(3), dict(tol=-1e-9), ValueError, "not negative"),
        (torch.eye(3), dict(tol=float("nan")), ValueError, "not negative"),
        (torch.eye(3), dict(tol=torch.tensor(0.1)), TypeError, "one number"),
        (torch.eye(3), dict(tol="0.1"), TypeError, "one number"),
    ],
)
def test_bad_arguments(A, options, error, text):
    with pytest.raises(error, match=f"pivoted_cholesky: .*{text}"):
        dispatch.pivoted_cholesky(A, **options)


def test_numpy_numbers_will_do():
    assert dispatch.pivoted_cholesky(torch.eye(3), max_rank=numpy.int64(2), tol=numpy.float32(0.5)).rank == 2


@pytest.mark.parametrize("tier", ["gluon", "torch"])
@pytest.mark.parametrize("rank, max_rank", [(6, None), (6, 2), (2, 3), (0, 2)])
def test_gradcheck(tier, rank, max_rank):
    def factor(X):
        return dispatch.pivoted_cholesky(X @ X.mT if rank else -(X @ X.mT), max_rank=max_rank, tol=1e-9).L

    X = normal(2, 4, rank or 1, dtype=F64).requires_grad_()
    with running(tier):
        assert torch.autograd.gradcheck(factor, X, check_forward_ad=True, fast_mode=tier != "torch")
        if tier == "torch":
            assert torch.autograd.gradgradcheck(factor, X, check_fwd_over_rev=True)


def test_at_full_rank_the_gradient_is_that_of_the_permuted_factor():
    A, G = spd("wishart", 1, 6, F64)[0].requires_grad_(), normal(6, 6, dtype=F64)
    L, order, _ = dispatch.pivoted_cholesky(A)
    expected = torch.autograd.grad(torch.linalg.cholesky(A[order][:, order]), A, G[order])
    torch.testing.assert_close(torch.autograd.grad(L, A, G), expected)


@pytest.mark.parametrize("tier", ["gluon", "torch"])
def test_opcheck(tier):
    with running(tier):
        torch.library.opcheck(PIVOTED.operator, (spd("wishart", 2, 4).requires_grad_(), 3, None, tier))


def test_transforms_and_compile():
    def loss(A):
        return dispatch.pivoted_cholesky(A, max_rank=3, tol=1e-6).L.sin().sum()

    A = spd("wishart", 3, 5, F64).requires_grad_()
    expected = torch.autograd.grad(loss(A), A)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(A), expected)
    torch.testing.assert_close(
        torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(A), A)[0], expected
    )
    mapped = torch.vmap(dispatch.pivoted_cholesky, in_dims=2)(A.detach().movedim(0, 2))
    torch.testing.assert_close(tuple(mapped), tuple(dispatch.pivoted_cholesky(A.detach())))


@needs_gpu
@pytest.mark.parametrize("tier", ["gluon", "triton"])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(
    "batch, n, rank", [(1, 4500, 100), (3, 1111, 1111), (33, 300, 290), (500, 130, 130), (999, 32, 32)]
)
def test_large(tier, dtype, batch, n, rank):
    """Each pivot is the largest remaining entry, to rounding. Repeats have the same bits, from a CUDA graph too."""
    A = spd("wishart", batch, n, dtype)
    with running(tier):
        result = L, pivots, ranks = dispatch.pivoted_cholesky(A, max_rank=rank)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = dispatch.pivoted_cholesky(A, max_rank=rank)
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, replayed, result))
    assert (ranks == rank).all()
    rows = pivots[..., None].expand(-1, -1, n)
    unit = matrices.promised_error(A, 0) * torch.finfo(dtype).eps * A.diagonal(0, -2, -1).max()
    assert ((L.double() @ L.double().mT).gather(1, rows) - A.gather(1, rows)).abs().max() <= unit
    remaining = A.diagonal(0, -2, -1)[..., None] - L.double().square().cumsum(-1) + L.double().square()
    assert (remaining.amax(1) - remaining.gather(1, pivots[:, None])[:, 0]).max() <= unit
