"""Bad arguments get a clear error, before anything is written or recorded."""

import pytest
import torch

import dispatch
from tests.support import DEVICE


def eye(*batch, dtype=torch.float32):
    return torch.eye(3, dtype=dtype, device=DEVICE).repeat(*batch, 1, 1)


@pytest.mark.parametrize("function", [dispatch.cholesky, dispatch.cholesky_ex, dispatch.explain])
@pytest.mark.parametrize(
    "make, options, error, text",
    [
        (lambda: [[1.0]], {}, TypeError, "must be a Tensor, not list"),
        (lambda: eye()[0], {}, RuntimeError, "at least 2 dimensions"),
        (lambda: eye()[0, 0], {}, RuntimeError, "at least 2 dimensions"),
        (lambda: eye()[:2], {}, RuntimeError, "2 by 3 matrices"),
        (lambda: eye()[:2].requires_grad_(), {}, RuntimeError, "2 by 3 matrices"),
        (lambda: eye(dtype=torch.int64), {}, RuntimeError, "not torch.int64"),
        (lambda: eye(dtype=torch.float16), {}, NotImplementedError, "not torch.float16"),
        (lambda: eye(dtype=torch.bfloat16), {}, NotImplementedError, "not torch.bfloat16"),
        (lambda: eye().to_sparse(), {}, NotImplementedError, "must be dense"),
        (eye, {"upper": 0}, TypeError, "upper must be a bool"),
        (eye, {"tier": "cuda"}, ValueError, "unknown tier 'cuda'.*gluon"),
        (eye, {"precision": ["full"]}, ValueError, "unknown precision"),
        (eye, {"precision": "half"}, ValueError, "unknown precision 'half'.*full"),
    ],
)
def test_bad_input(function, make, options, error, text):
    dispatch.explain(torch.eye(3))  # a cached plan for similar arguments must not hide the fault
    with dispatch.recording() as records, pytest.raises(error, match=text):
        function(make(), **options)
    assert not records


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: eye(3), r"of shape \(2, 3, 3\)"),
        (lambda: eye(2, dtype=torch.float64), "must be torch.float32"),
        (lambda: eye().expand(2, 3, 3), "may share memory"),
        (lambda: eye(2).as_strided((2, 3, 3), (9, 1, 1)), "may share memory"),
        (lambda: eye(2).requires_grad_(), "automatic differentiation"),
        (torch.inference_mode()(lambda: eye(2)), "inference tensor"),
    ],
)
def test_bad_out_is_left_alone(make, text):
    out = make()
    before = out.clone()
    with pytest.raises(RuntimeError, match=text):
        dispatch.cholesky(4 * eye(2), out=out)
    assert torch.equal(out, before)


def test_out_on_another_device():
    with pytest.raises(RuntimeError, match="on meta"):
        dispatch.cholesky(eye(), out=torch.empty(3, 3, device="meta"))


@pytest.mark.parametrize(
    "pair, error",
    [
        (lambda L: L, TypeError),
        (lambda L: (L,), TypeError),
        (lambda L: (L, None), TypeError),
        (lambda L: (L, [0, 0]), TypeError),
        (lambda L: (L, torch.zeros(2, dtype=torch.int64, device=DEVICE)), RuntimeError),
        (lambda L: (L, torch.zeros(2, dtype=torch.int32, device="meta")), RuntimeError),
        (lambda L: (L, torch.zeros(2, dtype=torch.int32, device=DEVICE).to_sparse()), NotImplementedError),
        (lambda L: (L, torch.inference_mode()(torch.zeros)(2, dtype=torch.int32, device=DEVICE)), RuntimeError),
        (lambda L: (L, torch.zeros(3, dtype=torch.int32, device=DEVICE)), RuntimeError),
    ],
)
def test_bad_out_pair_leaves_the_input_whole(pair, error):
    A = 4 * eye(2)
    with pytest.raises(error, match="out"):
        dispatch.cholesky_ex(A, out=pair(A))
    assert torch.equal(A, 4 * eye(2))


def test_unknown_default_tier():
    with pytest.raises(ValueError, match="unknown tier"), dispatch.use_tier("Gluon"):
        pass


SOLVES = [
    lambda T, B, **options: dispatch.solve_triangular(T, B, upper=False, **options),
    lambda L, B, **options: dispatch.cholesky_solve(B, L, **options),
    dispatch.solve,
    dispatch.solve_ex,
]


@pytest.mark.parametrize("function", SOLVES)
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    "make, error, text",
    [
        (lambda: (eye(), None), TypeError, "B must be a Tensor, not NoneType"),
        (lambda: (eye(), eye().to_sparse()), NotImplementedError, "B must be dense"),
        (lambda: (eye()[:2], eye()), RuntimeError, "2 by 3 matrices"),
        (lambda: (eye(), eye()[0, 0]), RuntimeError, "B must have at least 2 dimensions"),
        (lambda: (eye(), eye()[:2]), RuntimeError, "B must have 3 rows"),
        (lambda: (eye(2), eye(4)), RuntimeError, "do not broadcast"),
        (lambda: (eye(), eye().double()), RuntimeError, "same dtype and device.*torch.float64"),
        (lambda: (eye(), eye().to("meta")), RuntimeError, "same dtype and device.*meta"),
        (lambda: (eye().half(), eye().half()), NotImplementedError, "not torch.float16"),
    ],
)
def test_bad_system(function, tracked, make, error, text):
    matrix, B = make()
    with dispatch.recording() as records, pytest.raises(error, match=text):
        function(matrix.requires_grad_(tracked), B)
    assert not records


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: dispatch.solve_triangular(eye(), eye()[:, :2], upper=True, left=False), RuntimeError, "3 columns"),
        (lambda: dispatch.solve_triangular(eye(), eye(), upper=True, left=0), TypeError, "left must be a bool"),
        (lambda: dispatch.cholesky_solve(eye(), eye(), "U"), TypeError, "upper must be a bool"),
        (lambda: dispatch.cholesky_ex(eye(), check_errors="no"), TypeError, "check_errors must be a bool"),
        (lambda: dispatch.solve_ex(eye(), eye(), check_errors=None), TypeError, "check_errors must be a bool"),
        (lambda: dispatch.cholesky_inverse(eye()[0]), RuntimeError, "L must have at least 2 dimensions"),
        (lambda: dispatch.logdet([[1.0]]), TypeError, "A must be a Tensor"),
        (lambda: dispatch.solve(eye(), eye(), precision="half"), ValueError, "unknown precision"),
        (lambda: dispatch.logdet(eye(), tier="cuda"), ValueError, "unknown tier"),
        (lambda: torch.vmap(dispatch.cholesky)(eye()), RuntimeError, "at least 2 dimensions"),
        (lambda: torch.vmap(dispatch.cholesky_solve, (0, None))(eye(), eye()), RuntimeError, "at least 2 dimensions"),
    ],
)
def test_other_bad_calls(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize("function", [*SOLVES[:2], lambda L, B, **options: dispatch.cholesky_inverse(L, **options)])
@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: eye(3), r"of shape \(2, 3, 3\)"),
        (lambda: eye().expand(2, 3, 3), "may share memory"),
        (lambda: eye(2).requires_grad_(), "automatic differentiation"),
    ],
)
def test_bad_out_of_a_solve_is_left_alone(function, make, text):
    out = make()
    before = out.clone()
    with pytest.raises(RuntimeError, match=text):
        function(4 * eye(2), eye(2), out=out)
    assert torch.equal(out, before)
