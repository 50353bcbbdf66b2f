"""Strides, triangles, `out=`, and staying inside the caller's tensors."""

from dataclasses import replace

import pytest
import torch

import dispatch
from dispatch.planning import checks
from tests.support import DEVICE, ROUTES, assert_factor, assert_reduced, each, reduced_at_any_size, running, spd

NAN = float("nan")


def corner(A, fill=NAN):
    """A copy of A inside a larger buffer, at an unaligned address and with odd strides, and that buffer."""
    batch, n, _ = A.shape
    buffer = A.new_full((batch + 2, n + 3, (n + 4) | 1), fill)
    return buffer[1:-1, 1 : n + 1, 1 : n + 1].copy_(A), buffer


def spaced(A):
    return A.new_full((*A.shape, 2), NAN)[..., 0].copy_(A)


LAYOUTS = {
    "column-major": lambda A: A.mT.contiguous().mT,
    "aligned corner": lambda A: A.new_full((len(A), 320, 320), NAN)[:, : A.shape[1], : A.shape[1]].copy_(A),
    "unaligned corner": lambda A: corner(A)[0],
    "unaligned start": lambda A: A.new_empty(A.numel() + 1)[1:].view_as(A).copy_(A),
    "no unit stride": spaced,
    "batch innermost": lambda A: A.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "batch stride 0": lambda A: A[0].expand_as(A),
    "no batch": lambda A: A[0],
    "two batch strides": lambda A: A.expand(2, *A.shape),
    "lazily negated": lambda A: torch._neg_view(-A),
}


@each(ROUTES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layouts(route, layout):
    A = LAYOUTS[layout](route.spd())
    before = A.clone()
    L, info = route.factor(A)
    assert_factor(before, L, info)
    assert L.is_contiguous()
    assert torch.equal(A, before)


@each(ROUTES)
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("fill", [0.0, NAN])
def test_only_the_named_triangle_matters(route, upper, fill):
    A = route.spd()
    named = torch.ones_like(A, dtype=torch.bool).tril()
    factor, info = route.factor(A.where(named.mT if upper else named, fill), upper=upper)
    assert factor.is_contiguous()
    assert_factor(A, factor.mT if upper else factor, info)


@each(ROUTES)
@pytest.mark.parametrize("upper", [False, True])
def test_in_place(route, upper):
    A = route.spd()
    work = A.clone()
    with route.running():
        assert dispatch.cholesky(work, upper=upper, out=work) is work
        assert torch.equal(work, dispatch.cholesky(A, upper=upper))
    assert_factor(A, work.mT if upper else work)


@each(ROUTES)
def test_nothing_outside_is_read_or_written(route):
    A = replace(route, n=(route.n - 1) | 1).spd(batch=3)
    source, _ = corner(A)
    out, buffer = corner(torch.full_like(A, NAN), fill=7.0)
    infos = torch.full((5,), 7, dtype=torch.int32, device=DEVICE)
    L, info = route.factor(source, out=(out, infos[1:4]))
    assert L is out
    assert_factor(A, L, info)
    assert infos.tolist() == [7, 0, 0, 0, 7]
    assert (buffer == 7).sum() == buffer.numel() - A.numel()


@each(ROUTES)
def test_nothing_outside_an_aligned_view_is_written(route):
    """The strides would allow wide accesses, but the last of a row would cross its end."""
    n = (route.n - 1) | 1
    A, buffer = replace(route, n=n).spd(batch=3), torch.full((4, 320, 320), NAN, dtype=route.dtype, device=DEVICE)
    view = buffer[:3, :n, :n].copy_(A)
    buffer[:3, :n, n] = buffer[:3, n, :n] = 7
    with route.running():
        assert_factor(A, dispatch.cholesky(view, out=view))
    assert ((buffer == 7).sum(), buffer.isnan().sum()) == (6 * n, buffer.numel() - A.numel() - 6 * n)


@each(ROUTES)
def test_a_given_info_is_overwritten_and_autograd_is_told(route):
    A = route.spd(batch=3)
    A[1, 4, 4] = -1
    infos = torch.full((8,), 2, dtype=torch.int32, device=DEVICE)
    out = torch.empty_like(A), infos[4:7]
    assert checks.check_out_info("cholesky_ex", out[1], (3,), A.device)
    _, info = route.factor(A, out=out)
    assert info is out[1]
    assert infos.tolist() == [2, 2, 2, 2, 0, 5, 0, 2]
    assert all(tensor._version > 0 for tensor in out)


@pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
class TestAwkwardOut:
    def test_transposed_view_of_the_input(self, tier):
        A = spd("wishart", 1, 132 if tier == "gluon" else 68)
        work = A.clone()
        with running(tier):
            assert_factor(A, dispatch.cholesky(work, out=work.mT))

    def test_shifted_view_of_the_input(self, tier):
        A = spd("wishart", 10, 12)
        work = A.clone()
        with running(tier):
            assert_factor(A[:-1], dispatch.cholesky(work[:-1], out=work[1:]))

    def test_two_batch_strides(self, tier):
        A = spd("wishart", 18, 12).view(9, 2, 12, 12)
        A[7, 1, 3, 3] = -1
        buffer = A.new_full((9, 3, 12, 12), 7.0)
        with running(tier) as records:
            L, info = dispatch.cholesky_ex(A, out=(buffer[:, :2], torch.empty(2, 9, device=DEVICE).int().mT))
        assert len(records) == 1
        assert info.nonzero().tolist() == [[7, 1]]
        assert_factor(A[info == 0], L[info == 0])
        assert (buffer[:, 2] == 7).all()

    def test_info_in_the_memory_of_the_input(self, tier):
        A = spd("wishart", 2, 132 if tier == "gluon" else 68)
        work = A.clone()
        with running(tier):
            assert_factor(A, *dispatch.cholesky_ex(work, out=(torch.empty_like(A), work.view(torch.int32)[0, 0, :2])))

    @pytest.mark.parametrize("in_place", [False, True])
    @pytest.mark.parametrize("options", [{}, dict(precision="fast", check_errors=True)], ids=["full", "may redo"])
    def test_info_may_lie_beside_the_factor_but_not_in_it(self, tier, in_place, options):
        A = spd("wishart", 2, 132 if tier == "gluon" else 36)
        buffer = torch.cat([A, A[:1]])
        source, words = buffer[:2] if in_place else A, torch.from_dlpack(buffer).view(torch.int32).flatten()
        with running(tier), reduced_at_any_size():
            with pytest.raises(RuntimeError, match="info lies in the memory of its factor. Pass a separate"):
                dispatch.cholesky_ex(source, out=(buffer[:2], words[A.numel() - 1 :][:2]), **options)
            assert torch.equal(buffer[:2], A)
            L, info = dispatch.cholesky_ex(source, out=(buffer[:2], words[A.numel() :][:2]), **options)
        assert info.tolist() == [0, 0]
        assert_reduced(A, L, "fast") if options else assert_factor(A, L)

    def test_info_in_the_gaps_of_the_factor(self, tier):
        A, packed = spd("wishart", 2, 3), torch.ones(2, 10, device=DEVICE)
        out = packed[:, :9].view(2, 3, 3), packed.view(torch.int32)[:, 9]
        with running(tier):
            dispatch.cholesky_ex(A, out=out)
        assert_factor(A, *out)

    def test_empty_out_is_resized(self, tier):
        A = spd("wishart", 2, 12)
        out = A.new_empty(0), A.new_empty(0, dtype=torch.int32)
        with running(tier):
            dispatch.cholesky_ex(A, out=out)
        assert_factor(A, *out)

    @pytest.mark.parametrize("shape", [(0, 0), (3, 0, 0), (0, 5, 5), (2, 0, 100, 100)])
    def test_empty_shapes(self, tier, shape):
        A = torch.empty(shape, device=DEVICE)
        with running(tier) as records:
            L, info = dispatch.cholesky_ex(A, check_errors=True)
            assert dispatch.cholesky(A, out=A) is A
        assert (L.shape, info.shape, records[0].kernels) == (shape, shape[:-2], ())
        assert not info.any()
