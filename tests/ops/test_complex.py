"""Complex matrices on both GPU tiers, held to the promises of their real dtype."""

import itertools
import math

import pytest
import torch

import dispatch
from dispatch.call import OPS
from dispatch.ops.factor import plain_factor, within
from dispatch.ops.product import PRODUCT
from dispatch.planning.plans import program_for
from dispatch.runtime.program import scratch_of
from dispatch.tiers.configs import Setup
from tests.support import (
    DEVICE,
    GPU,
    H100,
    Route,
    SolveRoute,
    assert_factor,
    assert_solution,
    each,
    installed,
    normal,
    running,
    spd,
)
from tools import matrices

C64, C128 = torch.complex64, torch.complex128
DTYPES = pytest.mark.parametrize("dtype", [C64, C128], ids=str)
FACTORS = [
    *(Route("gluon", "complex_q4", n, dtype, label=str(n)) for n in (3, 7, 14, 22, 29) for dtype in (C64, C128)),
    *(Route("gluon", "complex_panel", 71, dtype) for dtype in (C64, C128)),
    *(Route("triton", "factor_block", 7, dtype) for dtype in (C64, C128)),
    Route("triton", "complex_product", 20, C128),
    Route("triton", "complex_product", 52, C64),
]
SOLVES = [
    *(SolveRoute("gluon", "substitute", 7, dtype, columns=3) for dtype in (C64, C128)),
    *(SolveRoute("triton", "complex_product", 34, dtype, columns=2, label="solve") for dtype in (C64, C128)),
    *(
        SolveRoute("gluon", kernel, n, dtype, columns=columns, label=str(n))
        for kernel, columns in (("complex_vector_solve", 2), ("complex_tile_solve", 35))
        for n in (27, 75)
        for dtype in (C64, C128)
    ),
]


def lazily_conjugated(tensor):
    """The same values."""
    return tensor.conj_physical().conj()


LAYOUTS = {
    "rows": lambda tensor: tensor,
    "columns": lambda tensor: tensor.mT.contiguous().mT,
    "conjugated": lazily_conjugated,
    "adjoint": lambda tensor: tensor.mH.resolve_conj().contiguous().mH,
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., 1::2],
}


@each(FACTORS, always=True)
def test_the_promise(route):
    A = torch.cat([route.spd(family, 1) for family in (matrices.FAMILIES if GPU or route.n < 32 else ["wishart"])])
    L, info = route.factor(A)
    for member in range(len(A)):
        assert_factor(A[member], L[member], info[member])


@each(FACTORS)
@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_layouts_change_no_bit(route, layout):
    A = route.spd()
    L, _ = route.factor(A)
    assert torch.equal(route.factor(LAYOUTS[layout](A)).L, L)
    out = LAYOUTS[layout](A.clone())
    assert route.factor(out, out=(out, A.new_empty(2, dtype=torch.int32))).L is out
    assert torch.equal(out, L)


@each(FACTORS)
@pytest.mark.parametrize("upper", [False, True])
def test_only_the_triangle_and_the_real_diagonal_are_read(route, upper):
    A = route.spd()
    spoilt = A.where(torch.ones_like(A, dtype=torch.bool).tril(), complex(torch.nan, torch.nan))
    spoilt.diagonal(0, -2, -1).imag.fill_(torch.nan)
    L, info = route.factor(spoilt.mH.resolve_conj().contiguous() if upper else spoilt, upper=upper)
    assert_factor(A, L.mH if upper else L, info)


@each(FACTORS)
def test_a_failure_is_its_members_alone(route):
    A, n, tiny = route.spd(batch=5), route.n, torch.finfo(route.dtype).tiny
    A[0, n - 1, n - 1], A[1, 0, 0], A[2, n - 2, 0], A[3, 1, 1] = -1, tiny / 2, complex(0, torch.nan), torch.inf
    L, info = route.factor(A)
    assert info.tolist() == [n, 1, n - 1, 2, 0]
    assert_factor(A[4], L[4])


@each(FACTORS)
def test_sizes(route):
    n, A = route.n, route.spd(batch=4)
    sizes, identity = torch.tensor([n, n // 2, 0, n + 1], device=DEVICE), torch.eye(n, device=DEVICE)
    L, info = route.factor(A.where(within(sizes, n), torch.nan), sizes=sizes)
    assert info.tolist() == [0, 0, 0, -1]
    assert_factor(A.where(within(sizes, n), identity), L)


@pytest.mark.parametrize("tier, n", [("gluon", 32), ("gluon", 64), ("triton", 8)])
def test_small_pivots_before_large_columns(tier, n):
    """The input on which a factorization of the real 2 x 2 blocks loses three digits."""
    X = normal(4, n, 4 * n, dtype=C128) / (4 * n) ** 0.5
    X[:, 1::2] = X[:, ::2] + 5e-3 * X[:, 1::2]
    A = ((A := X @ X.mH) + A.mH).div(2).to(C64)
    with running(tier):
        assert_factor(A, *dispatch.cholesky_ex(A))


@each(SOLVES)
@pytest.mark.parametrize("upper, left, unit", list(itertools.product((False, True), repeat=3)))
def test_triangular(route, upper, left, unit):
    _, L, B = route.system()
    T = (L.mT if upper else L) * normal(2, 1, route.n, dtype=route.dtype).sgn()  # its diagonal is not real
    meant = T.triu(1) + T.tril(-1) + torch.eye(route.n, device=DEVICE) if unit else T
    options, given = dict(upper=upper, left=left, unitriangular=unit), B if left else B.mT
    theirs = torch.linalg.solve_triangular(T, given, **options)
    with route.running():
        X = dispatch.solve_triangular(T.where(T != 0, torch.nan), given, **options)
    assert_solution(*((meant, X, B, theirs) if left else (meant.mT, X.mT, B, theirs.mT)))


@each(SOLVES, always=True)
def test_solves_of_views(route):
    A, L, B = route.system()
    with route.running():
        X = dispatch.cholesky_solve(B, L)
        assert_solution(A, X, B, torch.cholesky_solve(B, L))
        for layout in list(LAYOUTS.values())[1 : None if GPU or route.n < 32 else 3]:
            out = layout(B.clone())
            assert torch.equal(dispatch.cholesky_solve(out, layout(L).mH, upper=True, out=out), X)


@DTYPES
@pytest.mark.parametrize("scale", [0.75, -0.75])
@pytest.mark.parametrize("tier, repeats, columns", [("triton", 1, 1), ("gluon", 5, 1), ("gluon", 5, 33)])
def test_a_diagonal_whose_square_is_out_of_range(tier, repeats, columns, dtype, scale):
    size = torch.finfo(dtype).max ** scale
    T = torch.tensor([3 + 4j, 4j, -2, 1e-3 - 5j] * repeats, dtype=dtype, device=DEVICE).diag() * size
    with running(tier):
        X = dispatch.solve_triangular(T, T.diagonal()[:, None].expand(-1, columns), upper=False)
    assert torch.allclose(X, torch.ones_like(X), rtol=4 * torch.finfo(dtype).eps, atol=0)


@DTYPES
@pytest.mark.parametrize("tier, n", [("gluon", 19), ("triton", 5), pytest.param("gluon", 70, marks=pytest.mark.slow)])
def test_what_is_built_on_those(tier, n, dtype):
    A, B = spd("rbf", 2, n, dtype), normal(3, 1, n, 2, dtype=dtype)
    L, identity = torch.linalg.cholesky(A), torch.eye(n, dtype=dtype, device=DEVICE)
    with running(tier):
        X, Z, logdet = dispatch.solve(A, B), dispatch.cholesky_inverse(L), dispatch.logdet(A)
        assert torch.equal(dispatch.cholesky_inverse(L.mH, upper=True), Z)
        assert torch.equal(dispatch.solve(A, B, precision="fast"), X)
    assert_solution(A, X, B, torch.cholesky_solve(B, L))
    assert_solution(A, Z, identity, torch.cholesky_inverse(L))
    assert torch.equal(Z, Z.mH)
    exact = torch.linalg.slogdet(A.to(C128)).logabsdet
    assert torch.allclose(logdet.double(), exact, rtol=0, atol=200 * n * torch.finfo(dtype).eps)


@DTYPES
@pytest.mark.parametrize("part", ["whole", "lower", "mirrored"])
def test_products(part, dtype):
    A, B = normal(2, 37, 21, dtype=dtype), normal(2, 37, 21, dtype=dtype, seed=1).mH
    with running("triton"):
        C = PRODUCT(A, B, -0.5, part, False, "triton")
    exact = PRODUCT.on_torch(A.to(C128), B.to(C128), -0.5, part, False)
    assert (C - exact).abs().max() <= 64 * torch.finfo(dtype).eps


@pytest.mark.parametrize("tier", ["gluon", "triton"])
@pytest.mark.parametrize("n", [4, 64, 1000])
def test_an_adjoint_is_not_copied(tier, n):
    """The only scratch is a counter for each 32 rows or columns, and a mailbox for each entry of a narrow X."""
    meta = torch.device("meta")
    solves = [
        OPS["cholesky_solve"].plain(9, n, 4, C64, meta, True),
        OPS["solve_triangular"].plain(9, n, n, C64, meta, True, False, False),
    ]
    for call in (*solves, plain_factor(9, n, C64, meta)):
        adjoint = call._replace(inputs=(call.matrix.mH, *call.inputs[1:]))
        assert sum(each.size for each in scratch_of(program_for(tier, adjoint, Setup(H100)))) <= 9 * n * 64 + 512


def hermitian(X):
    return X @ X.mH + torch.eye(X.shape[-1], device=DEVICE)


DIFFERENTIATED = {
    "cholesky": lambda X, B: dispatch.cholesky(hermitian(X)),
    "upper": lambda X, B: dispatch.cholesky(hermitian(X), upper=True),
    "solve_triangular": lambda X, B: dispatch.solve_triangular(X.mH, B, upper=True),
    "cholesky_solve": lambda X, B: dispatch.cholesky_solve(B, X),
    "cholesky_inverse": lambda X, B: dispatch.cholesky_inverse(X),
    "solve": lambda X, B: dispatch.solve(hermitian(X), B),
    "logdet": lambda X, B: dispatch.logdet(hermitian(X)),
}


@pytest.mark.parametrize("tier", ["gluon", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradcheck(name, tier):
    X, B = normal(3, 3, dtype=C128) + 3 * torch.eye(3, device=DEVICE), normal(3, 2, dtype=C128, seed=1)
    with running(tier):
        inputs = X.requires_grad_(), B.requires_grad_()
        assert torch.autograd.gradcheck(DIFFERENTIATED[name], inputs, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("name", ["cholesky", "solve_triangular", "cholesky_solve", "cholesky_inverse"])
def test_opcheck(name):
    A, B = spd("wishart", 2, 3, C64).requires_grad_(), normal(2, 3, 2, dtype=C64).requires_grad_()
    arguments = {
        "cholesky": (A, None, name, False, "full"),
        "solve_triangular": (A, B, False, True, False),
        "cholesky_solve": (A, B, False),
        "cholesky_inverse": (A, False),
    }
    with running("gluon"):
        torch.library.opcheck(OPS[name].operator, (*arguments[name], "gluon"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_installed_solves_have_torchs_strides(layout, batch):
    """torch's result is row-major for some conjugated triangles, unless they are broadcast."""
    T = LAYOUTS[layout](torch.linalg.cholesky(spd("wishart", math.prod(batch), 5, C64)).view(*batch, 5, 5).contiguous())

    def solves():
        for B in normal(5, 3, dtype=C64), normal(2, 5, 3, dtype=C64):
            yield torch.linalg.solve_triangular(T, B, upper=False)
            yield torch.linalg.solve_triangular(T, B, upper=False, out=B.new_empty(0))
            yield torch.cholesky_solve(B, T)

    with installed(), running("gluon"):
        ours = list(solves())
    torch.testing.assert_close(ours, list(solves()), check_stride=True)


@DTYPES
def test_a_receiver_under_install(dtype):
    """Its values, gradients and strides are torch's, and every step ran on the kernels."""

    def receiver(X, H):
        L = torch.linalg.cholesky(hermitian(X))
        Y = torch.linalg.solve_triangular(L.mH, torch.linalg.solve_triangular(L, H, upper=False), upper=True)
        results = L, Y, torch.cholesky_solve(H.conj(), L.mH, upper=True), torch.cholesky_inverse(L.conj())
        loss = sum(each.real.sum() + each.imag.square().sum() for each in results)
        return *results, *(torch.autograd.grad(loss, (X, H)) if X.requires_grad else ())

    for tracked in (False, True):
        X, H = (normal(2, 5, k, dtype=dtype, seed=k).requires_grad_(tracked) for k in (5, 2))
        with installed(), running("gluon") as records:
            ours = receiver(X, H)
        assert {record.op for record in records} >= {"cholesky_ex", "solve_triangular", "cholesky_solve"}
        for result, expected in zip(ours, receiver(X, H), strict=True):
            assert (result - expected).abs().max() <= 200 * torch.finfo(dtype).eps * expected.abs().max()
            assert result.stride() == expected.stride()
