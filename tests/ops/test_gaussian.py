"""`gaussian_log_prob`: values and gradients on every route, shared matrices, `sizes`, failures and bad arguments."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.fx.experimental.proxy_tensor import make_fx

import dispatch
from dispatch.ops import gaussian
from dispatch.tiers.configs import SolveConfig
from tests.support import DEVICE, Route, each, large, lowered_precision, needs_gpu, normal, running, spd
from tools.matrices import FAMILIES

TIERS = pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])


@dataclass(frozen=True)
class GaussianRoute(Route):
    """`kernel` gives the value."""

    def assert_ran(self, records):
        assert self.kernel in {kernel.name for kernel in records[0].kernels}

    def problem(self, batch=3):
        return self.spd(batch=batch), normal(batch, self.n, dtype=self.dtype, seed=1)


def in_both_dtypes(tier, kernel, *orders):
    dtypes = torch.float32, torch.float64
    return [GaussianRoute(tier, kernel, n, dtype, label=f"{tier}-{n}") for n in orders for dtype in dtypes]


FUSED = in_both_dtypes("gluon", "gaussian_q4", 1, 11, 30, 35, 50)
FUSED += in_both_dtypes("triton", "gaussian_tile", 1, 18, 35)
STAGED = [*in_both_dtypes("gluon", "log_density", 70, 130), *in_both_dtypes("triton", "log_density", 66)]
ROUTES = [*FUSED, *STAGED, *in_both_dtypes("torch", "linalg.cholesky_ex", 12, 70)]


def in_torch(A, x):
    return MultivariateNormal(torch.zeros_like(x), A, validate_args=False).log_prob(x)


def with_gradients(function, A, x, g=None):
    A, x = A.detach().requires_grad_(), x.detach().requires_grad_()
    p = function(A, x)
    return p.detach(), *torch.autograd.grad(p, (A, x), normal(*p.shape, dtype=p.dtype, seed=2) if g is None else g)


def assert_near(found, A, x, g=None):
    """p, gA and gx are as near to those of float64 as the condition number of these matrices, under 500, allows."""
    g = normal(*found[0].shape, dtype=A.dtype, seed=2) if g is None else g
    for ours, exact in zip(found, with_gradients(in_torch, A.double(), x.double(), g.double()), strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, A.dtype)
        assert (ours - exact).norm() <= 500 * torch.finfo(A.dtype).eps * exact.norm()


@each(ROUTES)
def test_the_value_and_the_gradients(route):
    """Only A's lower triangle is read, and neither operand need be contiguous."""
    A, x = route.problem()
    given = (A.mT + torch.full_like(A, torch.nan).tril(-1)).contiguous().mT, x.mT.contiguous().mT
    with route.running(), lowered_precision():
        found = with_gradients(dispatch.gaussian_log_prob, *given)
    assert_near(found, A, x)
    assert route.tier == "torch" or torch.equal(found[1], found[1].mT)


@each(FUSED[2:4] + FUSED[-4:-2])
def test_a_small_matrix_takes_one_node_and_one_launch_each_way(route):
    A, x = route.problem()
    with route.running() as records:
        p = dispatch.gaussian_log_prob(A.requires_grad_(), x)
        p.sum().backward()
    assert [(record.op, len(record.kernels)) for record in records] == [
        ("gaussian_log_prob", 1),
        ("gaussian_backward", 1),
    ]
    assert p.grad_fn.next_functions[0][0].variable is A


@each(ROUTES)
def test_sizes_leave_the_padding_unread(route):
    A, x = route.problem(batch=4)
    sizes, g = [route.n, route.n // 2, 0, route.n + 1], normal(4, dtype=route.dtype)
    for member, size in enumerate(sizes):
        A[member, size:], A[member, :, size:], x[member, size:] = torch.nan, torch.nan, torch.nan
    given = torch.tensor(sizes, dtype=torch.int16, device=DEVICE)
    with route.running():
        info = dispatch.gaussian_log_prob_ex(A, x, sizes=given).info
        p, gA, gx = with_gradients(lambda A, x: dispatch.gaussian_log_prob_ex(A, x, sizes=given).log_prob, A, x, g)
        with pytest.raises(ValueError, match=r"gaussian_log_prob: sizes\[3\] is negative or larger"):
            dispatch.gaussian_log_prob(A, x, sizes=given)
    assert info.tolist() == [0, 0, 0, -1]
    assert p[2] == 0 and p[3].isnan()
    for member, size in enumerate([*sizes[:3], 0]):
        assert not (gA[member, size:].any() or gA[member, :, size:].any() or gx[member, size:].any())
        if size:
            own = p[member], gA[member, :size, :size], gx[member, :size]
            assert_near(own, A[member, :size, :size], x[member, :size], g[member])


@each([route for route in FUSED if route.n == 50 and route.dtype == torch.float64])
@pytest.mark.parametrize("size", [1, 16, 17, 32, 33, 48, 49])
def test_a_size_at_each_edge_of_a_block(route, size):
    A, x = route.problem(batch=1)
    A[:, size:], A[:, :, size:], x[:, size:] = torch.nan, torch.nan, torch.nan
    sizes = torch.tensor([size], device=DEVICE)
    with route.running():
        p, gA, gx = with_gradients(lambda A, x: dispatch.gaussian_log_prob(A, x, sizes=sizes), A, x)
    assert_near((p, gA[:, :size, :size], gx[:, :size]), A[:, :size, :size], x[:, :size])
    assert not (gA[:, size:].any() or gA[:, :, size:].any() or gx[:, size:].any())


@each([route for route in ROUTES if route.n == 50 or (route.dtype == torch.float32 and route.n > 1)])
@pytest.mark.parametrize("points", [(), (2, 1)], ids=str)
def test_a_member_that_fails_can_be_left_out(route, points):
    """It shares x with the others, whose gradient it must not spoil."""
    A, x = route.spd(batch=3), normal(*points, route.n, dtype=route.dtype)
    A[1, 4, 4] = -1

    def of_the_others(A, x):
        p, info = dispatch.gaussian_log_prob_ex(A, x)
        assert info.tolist() == [0, 5, 0] and p[..., 1].isnan().all()
        return p[..., info == 0]

    with running(route.tier):
        p, gA, gx = with_gradients(of_the_others, A, x)
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*minor of order 5 is not positive-def"):
            dispatch.gaussian_log_prob(A, x)
        with pytest.raises(torch.linalg.LinAlgError):
            dispatch.gaussian_log_prob_ex(A, x, check_errors=True)
    assert not gA[1].any()
    assert_near((p, gA[::2], gx), A[::2], x)


@pytest.fixture
def factored(monkeypatch):
    """The shape of each batch that a plan factors."""
    shapes, factor = [], gaussian.FACTOR
    for name, position in ("launches", 1), ("on_torch", 0):

        def spy(*arguments, original=getattr(factor, name), position=position):  # noqa: B008
            shapes.append(tuple(map(int, arguments[position].shape)))
            return original(*arguments)

        monkeypatch.setattr(factor, name, spy)
    return shapes


@TIERS
@pytest.mark.parametrize("n", [6, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "own, expanded, points",
    [
        ((), (), (5,)),
        ((2,), (2,), (3, 1)),
        ((2, 1), (2, 1), (3,)),
        ((2, 1), (2, 3), (2, 3)),
        ((1,), (4,), ()),
        ((), (), (1,)),
    ],
    ids=str,
)
def test_a_shared_matrix_is_factored_once(tier, n, own, expanded, points, factored):
    A = spd("wishart", torch.Size(own).numel(), n).view(*own, n, n).expand(*expanded, n, n)
    x = normal(*points, n)
    with running(tier) as records:
        found, info = with_gradients(dispatch.gaussian_log_prob, A, x), dispatch.gaussian_log_prob_ex(A, x).info
    assert_near(found, A, x)
    assert info.shape == expanded and info.is_contiguous() and found[0].is_contiguous()
    assert {torch.Size(shape[:-2]).numel() for shape in factored} == {torch.Size(own).numel()}
    assert own != expanded or "cholesky_ex" not in {record.op for record in records}


@TIERS
def test_points_share_their_members_size(tier):
    A, x, sizes = spd("wishart", 2, 20), normal(40, 2, 20), torch.tensor([20, 7], device=DEVICE)
    x[:, 1, 7:] = torch.nan
    with running(tier, SolveConfig(vector_entries=0)):
        p, gA, gx = with_gradients(lambda A, x: dispatch.gaussian_log_prob(A, x, sizes=sizes), A, x, x.new_ones(40, 2))
    assert_near((p[:, 1], gA[1, :7, :7], gx[:, 1, :7]), A[1, :7, :7], x[:, 1, :7], x.new_ones(40))
    assert not (gA[1, 7:].any() or gx[:, 1, 7:].any())


@TIERS
@pytest.mark.parametrize(
    "own, points, n", [((0,), (), 3), ((2,), (0, 1), 3), ((2,), (3, 1), 0), ((0,), (0,), 70)], ids=str
)
def test_empty_shapes(tier, own, points, n):
    A, x = -torch.eye(n, device=DEVICE).expand(*own, n, n), normal(*points, n)
    with running(tier):
        info = dispatch.gaussian_log_prob_ex(A, x).info
        p, gA, gx = with_gradients(lambda A, x: dispatch.gaussian_log_prob_ex(A, x).log_prob, A, x)
    assert (p.shape, gA.shape, gx.shape) == (torch.broadcast_shapes(own, points), A.shape, x.shape)
    assert not (p.any() or gA.any()) and info.tolist() == [min(n, 1)] * own[0]


@pytest.mark.parametrize("n, own, points", [(3, (2,), (2,)), (3, (2,), (3, 1)), (3, (2,), ()), (66, (), ())], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_every_order_and_mode_of_derivative(n, own, points, ragged):
    """Through a few parameters, so that a large A stays quick."""
    base, x = (
        spd("wishart", torch.Size(own).numel(), n, torch.float64).view(*own, n, n),
        normal(*points, n, dtype=torch.float64),
    )
    sizes = torch.full(own, n - 1, device=DEVICE) if ragged else None

    def function(theta):
        A = theta[0] * base + theta[1] * torch.eye(n).to(base) + theta[2] ** 2
        return dispatch.gaussian_log_prob(A, x * theta[3] + theta[2], sizes=sizes)

    theta = torch.tensor([1.0, 0.5, 0.3, 2.0], dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradcheck(function, theta, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, theta, check_fwd_over_rev=True)
    torch.testing.assert_close(torch.func.jacfwd(function)(theta), torch.func.jacrev(function)(theta))


@pytest.mark.parametrize("n", [4, 66])
@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_of_the_gradient(n, in_dims):
    given = spd("wishart", 3, n, torch.float64), normal(3, n, dtype=torch.float64)
    given = [each[0] if dim is None else each for each, dim in zip(given, in_dims, strict=True)]
    found, expected = (
        torch.vmap(torch.func.grad_and_value(function, (0, 1)), in_dims)(*given)
        for function in (dispatch.gaussian_log_prob, in_torch)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("n, points", [(4, (2,)), (66, (2,)), (66, (3, 1))], ids=str)
def test_the_operator_and_its_compiled_gradient(n, points):
    A, x = spd("wishart", 2, n), normal(*points, n)
    arguments = A.clone().requires_grad_(), x, None, "gaussian_log_prob", True, False, None
    torch.library.opcheck(torch.ops.gluon_cholesky.gaussian_log_prob.default, arguments)
    compiled = torch.compile(dispatch.gaussian_log_prob, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(with_gradients(compiled, A, x), A, x)
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(-A, x)


@pytest.mark.parametrize("n", [4, 66])
def test_a_transform_of_a_traced_graph(n):
    A, x = spd("wishart", 1, n, torch.float64)[0], normal(n, dtype=torch.float64)
    traced = make_fx(lambda A, x: dispatch.gaussian_log_prob_ex(A, x).log_prob)(A, x)
    torch.testing.assert_close(torch.func.grad(traced)(A, x), torch.func.grad(in_torch)(A, x))


@TIERS
@pytest.mark.parametrize("ragged", [False, True])
def test_a_log_determinant_that_fails_can_be_left_out_too(tier, ragged):
    A, scale = spd("wishart", 2, 5), torch.ones((), device=DEVICE, requires_grad=True)
    A[1, 2, 2] = torch.nan
    with running(tier):
        result, info = dispatch.logdet_ex(A + scale, sizes=torch.tensor([5, 4], device=DEVICE) if ragged else None)
        result[info == 0].sum().backward()
    torch.testing.assert_close(scale.grad, (A[0] + 1).inverse().sum())


@pytest.mark.parametrize(
    "change, error, text",
    [
        (lambda A, x: (A, x.tolist(), None), TypeError, "x must be a Tensor, not list"),
        (lambda A, x: (A, x[..., None], None), RuntimeError, r"x of shape \(2, 3, 1\). Pass x of shape \(..., 3\)"),
        (lambda A, x: (A, x[0, 0], None), RuntimeError, "incompatible shapes"),
        (lambda A, x: (A, x.repeat(2, 1), None), RuntimeError, "do not broadcast"),
        (lambda A, x: (A, x.double(), None), RuntimeError, "A and x must have the same dtype and device"),
        (lambda A, x: (A[..., :2], x, None), RuntimeError, "square matrices"),
        (lambda A, x: (A.cfloat(), x.cfloat(), None), NotImplementedError, "must be float32 or float64"),
        (lambda A, x: (A.long(), x.long(), None), RuntimeError, "must be float32 or float64"),
        (lambda A, x: (A, x, x[:, 0]), RuntimeError, "sizes must be integers of shape"),
        (lambda A, x: (A, x, x[0].long()), RuntimeError, r"sizes must be integers of shape \(2,\)"),
        (lambda A, x: (A, x, [3, 3]), TypeError, "sizes must be a Tensor"),
    ],
)
@pytest.mark.parametrize("name", ["gaussian_log_prob", "gaussian_log_prob_ex"])
def test_bad_arguments(name, change, error, text):
    A, x, sizes = change(spd("wishart", 2, 3), normal(2, 3))
    with pytest.raises(error, match=f"^{name}: .*{text}"):
        getattr(dispatch, name)(A, x, sizes=sizes)


@each([ROUTES[2], STAGED[0], ROUTES[-2]])
def test_only_a_gradient_for_A_makes_the_forward_pass_invert(route):
    """Whichever way, the value has the same bits and may be written to."""
    A, x = route.problem()
    with route.running() as records:
        plain = dispatch.gaussian_log_prob(A, x)
        for_x = dispatch.gaussian_log_prob(A, x.requires_grad_())
        with torch.no_grad():
            dispatch.gaussian_log_prob(A.requires_grad_(), x)
        both = dispatch.gaussian_log_prob(A, x)
        assert torch.equal(plain, for_x) and torch.equal(plain, both)
        found = [torch.autograd.grad(each.mul_(2).sum(), x)[0] for each in (for_x, both)]
    assert records[0].kernels == records[1].kernels == records[2].kernels
    assert (len(records[3].kernels) > len(records[0].kernels)) == (route.n > 64)
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_the_result_is_a_named_tuple_that_can_be_stored():
    result = pickle.loads(pickle.dumps(dispatch.gaussian_log_prob_ex(torch.tensor([[4.0]]), torch.tensor([2.0]))))
    assert (result.log_prob.item(), result.info.item()) == (pytest.approx(-2.112086), 0)


@needs_gpu
@large
@pytest.mark.parametrize("tier", ["gluon", "triton"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("batch, n", [(4096, 32), (300, 64), (256, 128), (16, 512), (1, 4096)])
def test_the_gradient_is_within_three_times_torchs_distance(tier, family, batch, n):
    """In units in which A's diagonal is 1, for an x that is drawn from the distribution."""
    A = spd(family, batch, n)
    x, units = (torch.linalg.cholesky(A) @ normal(batch, n, 1)).squeeze(-1), A.diagonal(0, -2, -1).double().sqrt()
    exact, theirs = (
        with_gradients(in_torch, A.double(), x.double(), normal(batch, seed=2).double()),
        with_gradients(in_torch, A, x),
    )
    with running(tier):
        found = with_gradients(dispatch.gaussian_log_prob, A, x)
    for index, scale in (1, units[..., None] * units[..., None, :]), (2, units):
        ours, torchs = (((each[index] - exact[index]) * scale).norm() for each in (found, theirs))
        assert ours <= 3 * torchs


@needs_gpu
@large
@pytest.mark.parametrize("n", [32, 256])
def test_100000_points_never_copy_their_matrix(n):
    A, x = spd("wishart", 1, n)[0], normal(100_000, n)
    with running("gluon"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = with_gradients(dispatch.gaussian_log_prob, A, x)
        expanded = dispatch.gaussian_log_prob(A.expand(100_000, n, n), x)
        assert torch.cuda.max_memory_allocated() - before <= 12 * x.nbytes  # a copy for each point is n times x
    assert torch.equal(expanded, found[0])
    assert_near(found, A, x)
