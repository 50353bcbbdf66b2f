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
