"""Drawn shapes, strides, options and failures, against torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch
from dispatch.ops.factor import within
from tests.support import DEVICE, assert_factor, assert_solution, in_blocks, narrow, normal, running, spd

# The interpreter that runs the portable tier without a GPU is slow.
LARGEST = {"gluon": 200, "triton": 40}
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
both_tiers = pytest.mark.parametrize("tier", LARGEST)

dtypes = st.sampled_from([torch.float32, torch.float64])
batches = st.sampled_from([(), (1,), (3,), (2, 1), (1, 2), (2, 2), (0,)])


def orders(tier):
    return st.one_of(
        st.integers(1, 9), st.integers(10, LARGEST[tier] // 2), st.integers(LARGEST[tier] // 2, LARGEST[tier])
    )


@st.composite
def placed(draw, tensor):
    """The same values among NaNs, with the dimensions in any order, with gaps, and from any address."""
    order = draw(st.permutations(range(tensor.dim())))
    gap, step, start = draw(st.sampled_from([0, 1, 4])), draw(st.sampled_from([1, 1, 2])), draw(st.integers(0, 1))
    strides = [0] * tensor.dim()
    for dim in reversed(order):
        strides[dim], step = step, step * max(1, tensor.shape[dim]) + gap
    return tensor.new_full([start + step], torch.nan).as_strided(tensor.shape, strides, start).copy_(tensor)


def definite(batch, n, dtype):
    return (spd("wishart", math.prod(batch), n, dtype) + torch.eye(n, device=DEVICE)).view(*batch, n, n)


def only_triangle(A, upper):
    unread = torch.full_like(A, torch.nan)
    return A.triu() + unread.tril(-1) if upper else A.tril() + unread.triu(1)


@both_tiers
@quick
@given(data=st.data(), dtype=dtypes, batch=batches, upper=st.booleans(), ragged=st.booleans())
def test_factor_and_info_are_torchs(tier, data, dtype, batch, upper, ragged):
    assert_as_torch(running(tier), data, data.draw(orders(tier)), dtype, batch, upper, ragged)


@pytest.mark.slow
@settings(quick, max_examples=12)
@given(data=st.data(), dtype=dtypes, n=st.integers(257, 330), upper=st.booleans(), ragged=st.booleans())
def test_so_are_those_of_the_kernels_for_large_problems(data, dtype, n, upper, ragged):
    config = data.draw(st.sampled_from([narrow(), narrow(hopper_depth=1000), in_blocks(), in_blocks(block_width=256)]))
    assert_as_torch(running("gluon", config), data, n, dtype, (2,), upper, ragged)


def assert_as_torch(setting, data, n, dtype, batch, upper, ragged):
    count = math.prod(batch)
    A, rows = definite(batch, n, dtype), st.integers(0, n - 1)
    faults = st.tuples(
        st.integers(0, max(0, count - 1)), rows, rows, st.sampled_from([-1e4, math.nan, -math.inf, math.inf])
    )
    for member, i, j, entry in data.draw(st.lists(faults, max_size=2 * bool(count))):
        A.view(-1, n, n)[member, i, j] = A.view(-1, n, n)[member, j, i] = entry
    sizes, meant = None, A
    if ragged:
        drawn = data.draw(st.lists(st.integers(0, n), min_size=count, max_size=count))
        sizes = torch.tensor(drawn, dtype=torch.int64, device=DEVICE).view(batch)
        meant = A.where(within(sizes, n), torch.eye(n, dtype=dtype, device=DEVICE))
    source = data.draw(placed(only_triangle(A, upper)))
    out = data.draw(st.one_of(st.none(), st.just(source), placed(torch.zeros_like(A))))
    places = None if out is None else (out, torch.empty(batch, dtype=torch.int32, device=DEVICE))

    with setting:
        factor, info = dispatch.cholesky_ex(source, upper=upper, out=places, sizes=sizes)
    # Some LAPACK builds let NaN and infinity pass, so a large negative number stands in for them.
    assert info.tolist() == torch.linalg.cholesky_ex(meant.cpu().nan_to_num(-1e4, -1e4, -1e4)).info.tolist()
    assert out is None or factor is out
    if (info == 0).any():
        assert_factor(meant[info == 0], (factor.mT if upper else factor)[info == 0])


@both_tiers
@quick
@given(data=st.data(), dtype=dtypes, upper=st.booleans(), left=st.booleans(), unit=st.booleans())
def test_solves_are_torchs(tier, data, dtype, upper, left, unit):
    matrices, sides = data.draw(st.sampled_from([((), ()), ((2,), (2,)), ((), (3,)), ((2, 1), (2,)), ((2,), ())]))
    n, columns = data.draw(orders(tier)), data.draw(st.sampled_from([1, 2, 5, 9, 33]))
    A, B = definite(matrices, n, dtype), normal(*sides, n, columns, dtype=dtype)
    T = torch.linalg.cholesky(A, upper=upper)
    given_T, given_B = data.draw(placed(only_triangle(T, upper))), data.draw(placed(B))
    op = data.draw(st.sampled_from(["solve_triangular", "cholesky_solve", "cholesky_inverse", "solve"]))

    with running(tier):
        if op == "solve_triangular":
            options = dict(upper=upper, left=left, unitriangular=unit)
            X = dispatch.solve_triangular(given_T, given_B if left else given_B.mT, **options)
            theirs = torch.linalg.solve_triangular(T, B if left else B.mT, **options)
            if unit:
                T.diagonal(dim1=-2, dim2=-1).fill_(1)
            M, X, theirs = (T, X, theirs) if left else (T.mT, X.mT, theirs.mT)
        elif op == "cholesky_inverse":
            M, B = A, torch.eye(n, device=DEVICE)
            X, theirs = dispatch.cholesky_inverse(given_T, upper), torch.cholesky_inverse(T, upper)
        else:
            M, theirs = A, torch.cholesky_solve(B, T, upper)
            if op == "solve":  # a leading 1 keeps B from passing for a batch of vectors
                X = dispatch.solve(data.draw(placed(only_triangle(A, False))), given_B[None, None, None])
                X = X.view(theirs.shape)
            else:
                out = data.draw(st.one_of(st.none(), placed(torch.zeros_like(theirs))))
                X = dispatch.cholesky_solve(given_B, given_T.expand(*theirs.shape[:-2], n, n), upper, out=out)
    assert_solution(M, X, B, theirs)
