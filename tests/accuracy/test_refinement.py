"""`solve(precision="fast")` is as accurate as the full solve, by refinement or by falling back."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import dispatch
from dispatch.ops import definite, refinement
from dispatch.runtime.capabilities import Capabilities
from dispatch.tiers import configs
from dispatch.tiers.configs import Setup
from tests.support import DEVICE, assert_solution, large, needs_gpu, normal, reduced_at_any_size, running, spd
from tools.matrices import FAMILIES, residual

F32, F64 = torch.float32, torch.float64
both_dtypes = pytest.mark.parametrize("dtype", [F32, F64])
both_tiers = pytest.mark.parametrize("tier, n", [("gluon", 141), ("triton", 44)])


@contextmanager
def refining(tier):
    """As for a large system, whose operator keeps no factor either."""
    keeping_none = mock.patch.object(definite, "is_kept_by_refined_solve", lambda A, solution: False)
    with reduced_at_any_size(), keeping_none, running(tier) as records:
        yield records
    assert (records[0].op, records[0].precision, records[0].details["arithmetic"]) == ("solve", "fast", "fast")


def solved(tier, A, B):
    with refining(tier) as records:
        X = dispatch.solve(A, B, precision="fast")
    assert len(records) == 1
    return X, records[0].details


def torch_solve(A, B):
    return torch.cholesky_solve(B, torch.linalg.cholesky(A))


@pytest.mark.slow
@both_tiers
@both_dtypes
@pytest.mark.parametrize("family", ["wishart", "graded"])
def test_refinement_reaches_the_residual_of_torch(tier, n, dtype, family):
    A = spd(family, 2, n, dtype)
    B = normal(2, n, 2, dtype=dtype) * A.diagonal(dim1=-2, dim2=-1).sqrt()[..., None]
    X, details = solved(tier, A + torch.full_like(A, torch.nan).triu(1), B)
    assert 1 <= details["steps"] <= 6
    assert "stalled" not in details
    assert ("residual", "triton") in dispatch.last_record().kernels
    assert residual(A, X, B) <= 2 * residual(A, torch_solve(A, B), B)


@both_dtypes
def test_columns_of_any_size_and_strides(dtype):
    A, huge = spd("wishart", 1, 141, dtype)[0].mT, torch.finfo(dtype).max ** 0.8
    B = (normal(3, 141, dtype=dtype) * torch.tensor([[0], [huge], [1 / huge]], dtype=dtype, device=DEVICE)).mT
    X, details = solved("gluon", A, B)
    assert "stalled" not in details
    assert_solution(A, X, B, torch_solve(A, B))


@pytest.mark.parametrize("matrices, columns", [((), (141,)), ((), (2, 141, 1)), ((2, 1), (1, 141, 2)), ((2,), (141,))])
def test_batches_broadcast(matrices, columns):
    A, B = spd("wishart", 2 if matrices else 1, 141, F64).view(*matrices, 141, 141), normal(*columns, dtype=F64)
    X, details = solved("gluon", A, B)
    assert "stalled" not in details
    torch.testing.assert_close(X, torch.linalg.solve(A, B), rtol=1e-10, atol=1e-10)


def test_a_broadcast_that_would_copy_the_matrices_is_not_refined():
    A, B = spd("wishart", 2, 141, F64), normal(3, 2, 141, 1, dtype=F64)
    with reduced_at_any_size(), running("gluon") as records:
        assert torch.equal(dispatch.solve(A, B, precision="fast"), dispatch.solve(A, B))
    assert records[0].details["arithmetic"] == "full"


@pytest.mark.parametrize("dtype, floor", [(F32, 1), (F64, 8)])
def test_progress_that_ends_just_above_rounding_falls_back(monkeypatch, dtype, floor):
    def plan(op, *arguments, real=refinement.plan):
        record, run = real(op, *arguments)

        def never_below_the_floor(*tensors):
            R, ratios = run(*tensors)
            return R, ratios.clamp(min=floor * torch.finfo(dtype).eps)

        return record, never_below_the_floor if op is refinement.RESIDUAL else run

    monkeypatch.setattr(refinement, "plan", plan)
    _, details = solved("gluon", spd("wishart", 1, 141, dtype), normal(1, 141, 1, dtype=dtype))
    assert details["stalled"]


def with_condition(condition, n, dtype):
    Q = torch.linalg.qr(normal(n, n, dtype=F64)).Q
    return ((Q * torch.logspace(0, -1, n, condition, dtype=F64, device=DEVICE)) @ Q.mT).to(dtype)


@pytest.mark.slow
@both_tiers
@pytest.mark.parametrize(
    "dtype, condition, scale", [(F64, 1e12, 1), (F32, 2e6, 1), (F64, 10, 1e100), (F64, 10, 1e-100)]
)
def test_a_factor_that_breaks_down_falls_back(tier, n, dtype, condition, scale):
    n = 141 if dtype == F32 else n  # a smaller portable factor has no reduced update that could spoil it
    A = torch.stack([spd("wishart", 1, n, dtype)[0], scale * with_condition(condition, n, dtype)])
    B = normal(2, n, 1, dtype=dtype)
    X, details = solved(tier, A, B)
    assert details["stalled"]
    with running(tier):
        assert torch.equal(X, dispatch.solve(A, B))


@both_dtypes
@pytest.mark.parametrize("wrong_by, steps", [(1.6, range(1, 5)), (1.25, range(5, refinement.MOST_STEPS + 1))])
def test_slow_progress_falls_back(monkeypatch, dtype, wrong_by, steps):
    """A factor that is too large shrinks the residual only by 1 - 1 / wrong_by² a step."""
    factor_cheaply = refinement.factor_cheaply
    monkeypatch.setattr(refinement, "factor_cheaply", lambda A, tier: factor_cheaply(A * wrong_by**2, tier))
    A, B = spd("wishart", 1, 141, dtype), normal(1, 141, 1, dtype=dtype)
    X, details = solved("gluon", A, B)
    assert details["stalled"]
    assert details["steps"] in steps
    assert_solution(A, X, B, torch_solve(A, B))


def test_nan_in_one_column_spoils_no_other():
    A, B = spd("wishart", 1, 141, F64), normal(1, 141, 2, dtype=F64)
    B[0, 7, 1] = torch.nan
    X, _ = solved("gluon", A, B)
    assert X[..., 1].isnan().all()
    assert_solution(A, X[..., :1], B[..., :1], torch_solve(A, B[..., :1]))


@both_dtypes
def test_an_indefinite_matrix_raises(dtype):
    A = spd("wishart", 2, 141, dtype)
    A[1, 99, 99] = -1
    with refining("gluon"), pytest.raises(torch.linalg.LinAlgError, match=r"element 1\).*order 100 is"):
        dispatch.solve(A, A[..., :1], precision="fast")


def test_derivatives_are_refined_too():
    A, B = spd("wishart", 1, 141, F64).requires_grad_(), normal(1, 141, 1, dtype=F64).requires_grad_()
    with refining("gluon") as records:
        ours = torch.autograd.grad(dispatch.solve(A, B, precision="fast").square().sum(), (A, B))
    assert [record.precision for record in records if record.op == "solve"] == ["fast", "fast"]
    theirs = torch.autograd.grad(torch_solve(A, B).square().sum(), (A, B))
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-8)


def test_a_factor_of_full_precision_is_kept_for_the_derivative():
    A = spd("wishart", 1, 141, F64).requires_grad_()
    with running("gluon") as records:
        dispatch.solve(A, normal(1, 141, 1, dtype=F64), precision="fast").sum().backward()
    assert [record.op for record in records] == ["solve", "cholesky_solve", "product"]


def test_a_tracer_sees_the_shapes_of_a_refined_solve():
    A, B = spd("wishart", 1, 141, F64), normal(1, 141, 1, dtype=F64)
    with refining("gluon"):
        torch.library.opcheck(
            torch.ops.gluon_cholesky.refined_solve, (A, B, "solve", "gluon"), test_utils="test_faketensor"
        )


@pytest.mark.parametrize("tier, dtype", [("gluon", F64), ("triton", F32), ("torch", torch.complex128)])
@pytest.mark.parametrize("columns", [0, 2])
def test_a_small_system_is_solved_at_full_precision(tier, dtype, columns):
    A, B = spd("rbf", 2, 20).to(dtype), normal(2, 20, columns, dtype=dtype)
    with running(tier) as records:
        assert torch.equal(dispatch.solve(A, B, precision="fast"), dispatch.solve(A, B))
    assert (records[0].precision, records[0].kernels) == ("fast", records[1].kernels)
    assert records[0].details == {"columns": columns, "arithmetic": "full", "steps": 0}


@pytest.mark.parametrize(
    "arch, dtype, n, members, columns, pays",
    [
        ("sm_90", F64, 16384, 1, 8, True),
        ("sm_90", F64, 16384, 1, 9, False),
        ("sm_90", F64, 16384, 9, 1, False),  # that share one matrix
        ("sm_90", F64, 4096, 1, 1, False),
        ("sm_89", F64, 4096, 1, 1, True),
        ("sm_90", F32, 8192, 1, 1, False),
        ("sm_90", F32, 32768, 1, 1, True),
    ],
)
def test_where_refinement_is_tried(arch, dtype, n, members, columns, pays):
    assert configs.refinement_pays((n, n), (members, n, columns), dtype, Setup(Capabilities("cuda", arch))) == pays


@pytest.mark.parametrize("name, text", [("coarse", "Pass precision='fast' or 'full'"), ("half", "unknown precision")])
def test_other_precisions_are_refused(name, text):
    with pytest.raises(ValueError, match=text):
        dispatch.solve(torch.eye(2), torch.ones(2), precision=name)


@needs_gpu
@large
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tier, dtype, n", [("gluon", F64, 8200), ("gluon", F32, 16400), ("triton", F64, 8200)])
def test_at_the_sizes_that_callers_reach(tier, dtype, n, family):
    A = spd(family, 1, n, dtype)
    B = normal(1, n, 2, dtype=dtype) * A.diagonal(dim1=-2, dim2=-1).sqrt()[..., None]
    with running(tier) as records:
        X = dispatch.solve(A, B, precision="fast")
    assert records[0].details["arithmetic"] == "fast"
    if "stalled" in records[0].details:
        assert (dtype, family) in [(F32, "rbf"), (F32, "lowrank")]
        assert_solution(A, X, B, torch_solve(A, B))
    else:
        assert residual(A, X, B) <= 2 * residual(A, torch_solve(A, B), B)
