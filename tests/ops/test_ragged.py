"""`sizes=`: each member is its leading rows and columns, and the rest of its factor is the identity."""

import pytest
import torch
from torch.autograd import forward_ad

import dispatch
from tests.support import DEVICE, KERNEL_ROUTES, ROUTES, assert_factor, each, large, needs_gpu, running, spd

NAN = float("nan")
TIERS = pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])


def tensor(sizes, dtype=torch.int64):
    return torch.tensor(sizes, dtype=dtype, device=DEVICE)


def padded(A, sizes, value):
    """A copy with `value` outside each member, which may be a matrix."""
    A, result = A.detach(), torch.zeros_like(A) + value
    for source, target, size in zip(A.flatten(0, -3), result.flatten(0, -3), sizes.flatten().tolist(), strict=True):
        target[:size, :size] = source[:size, :size]
    return result


def identity(A):
    return torch.eye(A.shape[-1], dtype=A.dtype, device=DEVICE)


def assert_ragged_factor(A, sizes, L, info=None):
    assert torch.equal(L, padded(L, sizes, identity(A)))
    assert_factor(padded(A, sizes, identity(A)), L, info)


def edges(n):
    """Nothing, everything, and both sides of the edges between tiles and between blocks."""
    return tensor(sorted({size for size in (0, 1, 5, 32, 33, 128, 129, 256, 257, n - 1, n) if size <= n}))


@each(ROUTES)
def test_padding_is_ignored_and_becomes_the_identity(route):
    sizes = edges(route.n)
    A = route.spd(batch=len(sizes))
    out = torch.full_like(A, NAN), tensor([7] * len(sizes), torch.int32)
    assert_ragged_factor(A, sizes, *route.factor(padded(A, sizes, NAN), sizes=sizes, out=out))


@each(ROUTES)
def test_upper_in_place(route):
    sizes = tensor([route.n // 3, route.n - 2])
    A = route.spd()
    work = padded(A, sizes, -1.0)
    U, info = route.factor(work, upper=True, sizes=sizes, out=(work, tensor([7, 7], torch.int32)))
    assert_ragged_factor(A, sizes, U.mT, info)


@each(ROUTES)
def test_bad_sizes_and_failures_stay_in_their_member(route):
    """2³² + 3 would pass as a 32-bit number. The last member fails only past its size."""
    n = route.n
    A = route.spd(batch=5)
    A[3, 2, 2] = A[4, 3, 3] = -1
    L, info = route.factor(A, sizes=tensor([-2, n + 1, 2**32 + 3, 3, 3]))
    assert info.tolist() == [-1, -1, -1, 3, 0]
    assert torch.equal(L[:3], identity(A).expand(3, n, n))
    assert_ragged_factor(A[4:], tensor([3]), L[4:])


@needs_gpu
@large
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tier", ["gluon", "triton"])
def test_many_random_sizes(tier, dtype):
    A = spd("rbf", 300, 512, dtype)
    sizes = torch.randint(513, (300,), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    with running(tier):
        assert_ragged_factor(A, sizes, *dispatch.cholesky_ex(padded(A, sizes, NAN), sizes=sizes))


@needs_gpu
@each(KERNEL_ROUTES)
def test_a_graph_replays_with_new_sizes(route):
    """Capture fails if anything synchronises."""
    A, sizes, graph = route.spd(), tensor([1, route.n], torch.int32), torch.cuda.CUDAGraph()
    with route.running():
        dispatch.cholesky_ex(A, sizes=sizes)
        with torch.cuda.graph(graph):
            L, info = dispatch.cholesky_ex(A, sizes=sizes)
    sizes.copy_(tensor([route.n - 1, 2]))
    graph.replay()
    assert_ragged_factor(A, sizes, L, info)


@TIERS
class TestOnEveryTier:
    @pytest.mark.parametrize(
        "make",
        [
            lambda sizes: sizes.to(torch.uint8),
            lambda sizes: sizes.mT.contiguous().mT,
            lambda sizes: torch.cat([sizes.flatten()] * 2)[3:9].view(2, 3),
            lambda sizes: sizes[:1].expand(2, 3),
            lambda sizes: torch._neg_view(-sizes),
        ],
        ids=["uint8", "transposed", "unaligned", "expanded", "lazily negated"],
    )
    def test_any_integer_tensor(self, tier, make):
        A, sizes = spd("wishart", 6, 12).view(2, 3, 12, 12), make(tensor([[0, 5, 12], [7, 1, 9]]))
        with running(tier):
            assert_ragged_factor(A, sizes, *dispatch.cholesky_ex(A, sizes=sizes))

    def test_one_matrix(self, tier):
        A = spd("wishart", 1, 12)
        with running(tier):
            assert_ragged_factor(A, tensor([5]), dispatch.cholesky(A[0], sizes=tensor(5))[None])

    def test_out_that_is_written_in_pieces(self, tier):
        A, sizes = spd("wishart", 18, 12).view(9, 2, 12, 12), torch.arange(18, device=DEVICE).view(9, 2) % 13
        with running(tier):
            assert_ragged_factor(A, sizes, dispatch.cholesky(A, sizes=sizes, out=A.new_empty(9, 3, 12, 12)[:, :2]))

    def test_sizes_in_the_memory_of_out(self, tier):
        A, sizes = spd("wishart", 2, 132 if tier == "gluon" else 68), tensor([60, 40])
        out = torch.empty_like(A)
        with running(tier):
            dispatch.cholesky(A, sizes=out.view(torch.int64)[0, 0, :2].copy_(sizes), out=out)
        assert_ragged_factor(A, sizes, out)

    def test_a_bad_size_is_named_before_a_failure(self, tier):
        A = -spd("wishart", 6, 12).view(2, 3, 12, 12)
        with running(tier), pytest.raises(ValueError, match=r"sizes\[1, 2\] is negative or larger"):
            dispatch.cholesky(A, sizes=tensor([[4, 4, 4], [4, 4, 13]]))

    def test_order_zero(self, tier):
        with running(tier):
            _, info = dispatch.cholesky_ex(torch.empty(2, 0, 0, device=DEVICE), sizes=tensor([0, 1]))
        assert info.tolist() == [0, -1]

    @pytest.mark.parametrize("upper", [False, True])
    def test_derivatives_are_the_members_own_and_zero_in_the_padding(self, tier, upper):
        A, weights, sizes = spd("wishart", 2, 12) + torch.eye(12, device=DEVICE), spd("rbf", 2, 12), tensor([5, 9])
        dirty, dirty_weights = padded(A, sizes, NAN).requires_grad_(), padded(weights, sizes, NAN)
        with running(tier), forward_ad.dual_level():
            L = dispatch.cholesky(forward_ad.make_dual(dirty, dirty_weights), upper=upper, sizes=sizes)
            L, tangent = forward_ad.unpack_dual(L)
        with running(tier):
            (gradient,) = torch.autograd.grad(L, dirty, dirty_weights)

        clean = padded(A, sizes, identity(A))
        theirs = (lambda A: torch.linalg.cholesky(A, upper=upper)), clean, padded(weights, sizes, 0)
        for ours, reference in ((gradient, torch.autograd.functional.vjp), (tangent, torch.autograd.functional.jvp)):
            assert torch.equal(ours, padded(ours, sizes, 0))
            torch.testing.assert_close(ours, reference(*theirs)[1])

    def test_sizes_may_be_refilled_before_the_backward_pass(self, tier):
        A, sizes = spd("wishart", 1, 12).requires_grad_(), torch.inference_mode()(tensor)([5])
        with running(tier):
            L = dispatch.cholesky(A, sizes=sizes)
        torch.inference_mode()(sizes.fill_)(12)
        with running(tier):
            L.sum().backward()
        assert A.grad.count_nonzero() == 25

    @pytest.mark.parametrize("in_dims", [(0, 0), (None, 0), (0, None)])
    def test_vmap(self, tier, in_dims):
        A, sizes = spd("wishart", 1, 12).expand(3, 12, 12), tensor([7, 2, 12] if in_dims[1] == 0 else [7] * 3)
        given = [whole if dim == 0 else whole[0] for whole, dim in zip((A, sizes), in_dims, strict=True)]
        with running(tier):
            L = torch.vmap(lambda A, size: dispatch.cholesky(A, sizes=size), in_dims)(*given)
        assert_ragged_factor(A.contiguous(), sizes, L)


@pytest.mark.parametrize("function", [dispatch.cholesky, dispatch.cholesky_ex, dispatch.explain])
@pytest.mark.parametrize(
    "make, error, text",
    [
        (lambda: [1, 2], TypeError, "sizes must be a Tensor, not list"),
        (lambda: tensor([1, 2, 3]), RuntimeError, r"of shape \(2,\).*of shape \(3,\)"),
        (lambda: tensor(1), RuntimeError, r"of shape \(2,\).*of shape \(\)"),
        (lambda: tensor([1, 2], torch.float32), RuntimeError, "must be integers.*torch.float32"),
        (lambda: tensor([1, 0], torch.bool), RuntimeError, "must be integers.*torch.bool"),
        (lambda: tensor([1, 2]).to("meta"), RuntimeError, "on meta"),
    ],
)
def test_wrong_sizes_are_refused(function, make, error, text):
    with dispatch.recording() as records, pytest.raises(error, match=text):
        function(spd("wishart", 2, 3), sizes=make())
    assert not records
