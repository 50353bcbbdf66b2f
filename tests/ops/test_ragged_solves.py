"""`sizes=` on `solve`, `solve_ex`, `logdet` and `logdet_ex`."""

import pytest
import torch
from torch.nn.functional import pad

import dispatch
from tests.support import DEVICE, GPU, needs_gpu, normal, running, spd

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

NAN = float("nan")
TIERS = pytest.mark.parametrize("tier", ["gluon", pytest.param("triton", marks=pytest.mark.slow), "torch"])
QUICK_TIER = "gluon" if GPU else "torch"  # for checks that make hundreds of calls


def tensor(sizes, dtype=torch.int64):
    return torch.tensor(sizes, dtype=dtype, device=DEVICE)


def system(sizes, n, dtype=torch.float64):
    """With NaN in all the padding."""
    X, B = normal(len(sizes), n, n, dtype=dtype), normal(len(sizes), n, 2, dtype=dtype, seed=1)
    A = X @ X.mH / max(n, 1) + torch.eye(n, device=DEVICE)
    for member, size in enumerate(sizes):
        A[member, size:] = A[member, :, size:] = B[member, size:] = NAN
    return A, B


def together(A, B, sizes):
    return dispatch.solve_ex(A, B, sizes=sizes).result, dispatch.logdet_ex(A, sizes=sizes).result


def one_by_one(A, B, sizes):
    factors = [torch.linalg.cholesky(each[:size, :size]) for each, size in zip(A, sizes.tolist(), strict=True)]
    solved = [torch.cholesky_solve(b[: len(L)], L) for L, b in zip(factors, B, strict=True)]
    logarithms = [2 * L.diagonal().real.log().sum() for L in factors]
    return torch.stack([pad(X, (0, 0, 0, A.shape[-1] - len(X))) for X in solved]), torch.stack(logarithms)


def with_gradients(function, A, B, sizes):
    """The gradient that arrives for X has NaN wherever B has."""
    inputs = A.detach().requires_grad_(), B.detach().requires_grad_()
    X, logarithm = function(*inputs, sizes)
    return X, logarithm, *torch.autograd.grad([X, logarithm], inputs, [B.cos(), torch.ones_like(logarithm)])


@pytest.mark.parametrize(
    "tier, n, dtype",
    [
        ("gluon", 7, torch.float32),
        pytest.param("gluon", 20, torch.float64, marks=pytest.mark.slow),
        pytest.param("gluon", 68, torch.float32, marks=pytest.mark.slow),
        pytest.param("gluon", 260, torch.float32, marks=() if GPU else pytest.mark.skip("too long without a GPU")),
        pytest.param("triton", 7, torch.float32, marks=pytest.mark.slow),
        ("torch", 70, torch.float64),
        ("torch", 7, torch.complex128),
    ],
    ids=str,
)
def test_each_member_is_its_leading_corner_and_the_padding_is_zero(tier, n, dtype):
    sizes = [n, 0, 1, n // 2, n - 1]
    arguments = *system(sizes, n, dtype), tensor(sizes)
    with running(tier):
        X, logarithm, gA, gB = found = with_gradients(together, *arguments)
    tolerance = 200 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, with_gradients(one_by_one, *arguments), rtol=tolerance, atol=tolerance)
    assert not any(
        each[given.isnan()].any() for each, given in ((X, arguments[1]), (gA, arguments[0]), (gB, arguments[1]))
    )
    assert X.is_contiguous()


@TIERS
def test_a_call_is_one_record_under_its_own_name(tier):
    (A, B), sizes = system([2, 5], 5), tensor([2, 5])
    with running(tier) as records:
        results = dispatch.solve(A, B, sizes=sizes), dispatch.logdet(A, sizes=sizes)
        torch.testing.assert_close(results, together(A, B, sizes), rtol=0, atol=0)
        assert torch.equal(dispatch.solve(A, B, sizes=sizes, precision="fast"), results[0])
    assert [record.op for record in records] == ["solve", "logdet", "solve_ex", "logdet_ex", "solve"]
    assert [record.precision for record in records] == ["full"] * 4 + ["fast"]
    assert records[-1].details == {"columns": 2, "arithmetic": "full", "steps": 0}
    assert all(record.shape == A.shape and record.kernels for record in records)


@TIERS
def test_bad_sizes_and_failures_stay_in_their_member(tier):
    (A, B), sizes = system([3, 5, 5, 3, 4], 5), tensor([3, -1, 6, 3, 4])
    A[3, 1, 1] = -1
    with running(tier):
        infos = dispatch.solve_ex(A, B, sizes=sizes).info, dispatch.logdet_ex(A, sizes=sizes).info
        X, logarithm, gA, gB = found = with_gradients(together, A, B, sizes)
    assert [(info.tolist(), info.dtype) for info in infos] == [([0, -1, -1, 2, 0], torch.int32)] * 2
    torch.testing.assert_close([each[::4] for each in found], with_gradients(one_by_one, A[::4], B[::4], sizes[::4]))
    assert not any(each[1:3].any() for each in found)
    assert not any(each.any() for each in (X[3, 3:], gA[3, 3:], gA[3, :, 3:], gB[3, 3:]))


RAISING = {
    "solve": dispatch.solve,
    "solve_ex": lambda A, B, sizes: dispatch.solve_ex(A, B, sizes=sizes, check_errors=True),
    "logdet": lambda A, B, sizes: dispatch.logdet(A, sizes=sizes),
    "logdet_ex": lambda A, B, sizes: dispatch.logdet_ex(A, sizes=sizes, check_errors=True),
}


@pytest.mark.parametrize("name", RAISING)
def test_errors(name):
    A, B = system([3, 3], 3)
    A[0, 2, 2] = -1
    for sizes, error, text in [
        (tensor([3, 3]), torch.linalg.LinAlgError, r"\(Batch element 0\).*order 3"),
        (tensor([3, 4]), ValueError, r"sizes\[1\] is negative or larger"),
        ([2, 2], TypeError, "sizes must be a Tensor"),
        (tensor([2]), RuntimeError, r"sizes must be integers of shape \(2,\)"),
        (tensor([2, 2], torch.float32), RuntimeError, "sizes must be integers"),
        (tensor([2, 2]).to("meta"), RuntimeError, "on meta"),
    ]:
        with pytest.raises(error, match=f"{name}: .*{text}"):
            RAISING[name](A, B, sizes=sizes)
    with pytest.raises(RuntimeError, match=f"{name}: A must be batches of square"):
        RAISING[name](B, B, sizes=tensor([2, 2]))


@pytest.mark.parametrize("tier", ["gluon", "torch"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.uint64], ids=str)
def test_expanded_matrices_shared_vectors_and_strided_sizes(tier, dtype):
    """The repeats of one matrix have sizes of their own, so they are different members."""
    A, b, sizes = spd("rbf", 1, 4, torch.float64).expand(3, 4, 4), normal(4).double(), tensor([1, 9, 4, 9, 2], dtype)
    with running(tier):
        X, logarithm = together(A, b, sizes[::2])
    torch.testing.assert_close((X[..., None], logarithm), one_by_one(A, b.expand(3, 4)[..., None], sizes[::2]))


@TIERS
def test_many_right_hand_sides_share_a_member(tier):
    (A, _), sizes, B = system([2, 4], 4), tensor([2, 4]), normal(3, 1, 4, 2, dtype=torch.float64)

    def outcome(solve):
        inputs = A.clone().requires_grad_(), B.clone().requires_grad_()
        return (X := solve(*inputs)), torch.autograd.grad(X.sin().sum(), inputs)

    with running(tier):
        found = outcome(lambda A, B: dispatch.solve(A, B, sizes=sizes))
    expected = outcome(lambda A, B: torch.stack([one_by_one(A, each.expand(2, 4, 2), sizes)[0] for each in B]))
    torch.testing.assert_close(found, expected)


@TIERS
@pytest.mark.parametrize("batch, n, columns", [((0,), 3, 2), ((2,), 0, 2), ((2,), 3, 0), ((), 3, 1)])
def test_empty_shapes_and_no_batch(tier, batch, n, columns):
    A, B = 2 * torch.eye(n, device=DEVICE).expand(*batch, n, n), normal(*batch, n, columns)
    with running(tier):
        X, logarithm, gA, gB = with_gradients(together, A, B, torch.full(batch, n, device=DEVICE))
    torch.testing.assert_close((X, logarithm, gB), (B / 2, A.logdet(), B.cos() / 2))
    assert gA.shape == A.shape


def test_sizes_may_be_refilled_before_the_backward_pass():
    (A, B), sizes = system([2, 4], 4), tensor([2, 4])

    def refilled(A, B, sizes):
        results = together(A, B, sizes)
        sizes.fill_(1)
        return results

    expected = with_gradients(one_by_one, A, B, sizes)
    with running("gluon"):
        torch.testing.assert_close(with_gradients(refilled, A, B, sizes), expected)


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.slow)], ids=str)
def test_every_order_and_mode_of_derivative(dtype):
    inputs, sizes = [each.requires_grad_() for each in system([3, 2, 0], 3, dtype)], tensor([3, 2, 0])

    def function(A, B):
        return together((A + A.mH) / 2, B, sizes)

    with running("torch" if dtype.is_complex else QUICK_TIER):
        assert torch.autograd.gradcheck(
            function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
        )
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_nan_in_a_tangents_padding_is_not_read():
    inputs, sizes = system([3, 2], 4), tensor([3, 2])
    tangents = tuple(each.cos() for each in inputs)
    with running("gluon"):
        found = torch.func.jvp(lambda A, B: together(A, B, sizes), inputs, tangents)
    torch.testing.assert_close(found, torch.func.jvp(lambda A, B: one_by_one(A, B, sizes), inputs, tangents))


@pytest.mark.parametrize("dims", [(0, 0, 0), (1, None, None), (None, 1, None), (None, None, 1), (None, 0, 0)], ids=str)
def test_vmap_over_any_operands(dims):
    """B has a batch dimension that A lacks."""
    A, B = spd("rbf", 6, 4, torch.float64).view(3, 2, 4, 4), normal(3, 5, 1, 4, 2, dtype=torch.float64)
    whole = A, B, tensor([[1, 4], [2, 7], [3, 0]])

    def function(A, B, sizes):
        return *dispatch.solve_ex(A, B, sizes=sizes), *dispatch.logdet_ex(A, sizes=sizes)

    mapped = [each[0] if dim is None else each.movedim(0, dim) for each, dim in zip(whole, dims, strict=True)]
    with running(QUICK_TIER):
        found = torch.vmap(function, dims)(*mapped)
        looped = [function(*(x[0 if dim is None else i] for x, dim in zip(whole, dims, strict=True))) for i in range(3)]
    torch.testing.assert_close(found, tuple(map(torch.stack, zip(*looped, strict=True))))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_full_graph_with_dynamic_shapes(backend):
    torch.compiler.reset()
    compiled = torch.compile(together, fullgraph=True, dynamic=True, backend=backend)
    with torch._functorch.config.patch(enable_autograd_cache=False), running(QUICK_TIER):
        for sizes, n in ([5, 0, 3], 5), ([70, 1, 9, 33], 70):
            arguments = *system(sizes, n), tensor(sizes)
            torch.testing.assert_close(with_gradients(compiled, *arguments), with_gradients(one_by_one, *arguments))


@needs_gpu
def test_a_graph_replays_with_new_sizes():
    (A, B), sizes, graph = system([40] * 3, 40), tensor([40] * 3), torch.cuda.CUDAGraph()
    with running("gluon"):
        together(A, B, sizes)
        with torch.cuda.graph(graph):
            results = together(A, B, sizes)
    sizes.copy_(tensor([3, 0, 33]))
    graph.replay()
    torch.testing.assert_close(results, one_by_one(A, B, sizes))
