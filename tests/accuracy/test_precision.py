"""The factorization at `precision="fast"` and `"coarse"`: its promises, and what happens when it breaks down."""

import pytest
import torch

import dispatch
from dispatch.ops.factor import within
from dispatch.runtime.capabilities import NATIVE_FP8, Capabilities
from dispatch.tiers import configs
from dispatch.tiers.configs import Setup
from tests.support import (
    DEVICE,
    REDUCED_ROUTES,
    SM,
    assert_factor,
    assert_reduced,
    each,
    installed,
    large,
    needs_gpu,
    normal,
    python,
    reduced_at_any_size,
    running,
    spd,
)
from tools import matrices

# The redo is the same code on every route.
FEW_ROUTES = [REDUCED_ROUTES[1], REDUCED_ROUTES[-1]]
PORTABLE = REDUCED_ROUTES[-1]


def hard(n, benign=0):
    """Factors in float32, but has eigenvalues far below fp16's rounding, behind a leading block that has none."""
    A = torch.eye(n, device=DEVICE)
    A[benign:, benign:] = spd("lowrank", 1, n - benign)[0] - 9e-4 * A[benign:, benign:]
    return A


def batch_with_hard(route, *members, size=4):
    A = route.spd(batch=size)
    A[list(members)] = hard(route.n)
    return A


@each(REDUCED_ROUTES)
def test_each_member_keeps_the_promise_or_is_reported(route):
    A = torch.cat([route.spd(family, 1) for family in matrices.FAMILIES])
    L, info = route.factor(A)
    assert not info[[0, -1]].any()
    assert_reduced(A[info == 0], L[info == 0], route.precision)
    assert matrices.error(A[0], L[0]) > (100 if route.precision == "fast" else matrices.FAST_ERROR)


@each(REDUCED_ROUTES)
def test_units_change_nothing(route):
    A = route.spd(batch=1)
    units = torch.exp2(normal(route.n).mul(25).round().clamp(-50, 50).cpu()).to(DEVICE)
    L, info = route.factor(torch.cat([A, A * units[:, None] * units]))
    assert not info.any()
    assert torch.equal(L[1], L[0] * units[:, None])


@each(REDUCED_ROUTES)
def test_equal_entries_do_not_add_up_their_rounding(route):
    """Each entry of L below the first block is as far from a number of the cheaper format as can be."""
    n, worst = route.n, 1 + (2**-11 if route.precision == "fast" else 2**-4) - 2**-20
    factors = torch.eye(n, device=DEVICE).repeat(3, 1, 1)
    factors[0, -n // 3 :, 0] = worst
    factors[1, -n // 3 :, :32] = worst
    factors[2, -1, 0] = 1024 * worst
    factors[2, 0, 0] = factors[2, -1, -1] = 1024
    A = factors @ factors.mT
    L, info = route.factor(A)
    assert not info.any()
    assert_reduced(A, L, route.precision)


@each([route for route in REDUCED_ROUTES if route.precision == "coarse"])
def test_the_diagonal_is_refunded_a_64th(route):
    A = route.spd(batch=1)[0]
    L = route.factor(A).L.double()
    earlier_tiles = torch.arange(route.n, device=DEVICE) // 32
    subtracted = L.square().where(earlier_tiles[:, None] > earlier_tiles, 0).sum(-1)
    excess = L.square().sum(-1) - A.diagonal()
    assert 0.95 / 64 < excess.sum() / subtracted.sum() < 1.2 / 64


@each(REDUCED_ROUTES)
def test_layouts_give_the_same_bits_and_stay_inside_their_tensors(route):
    n = route.n - 3
    A = spd("wishart", 2, n)
    expected = route.factor(A).L
    assert_reduced(A, expected, route.precision)
    buffer = torch.full((2, n + 4, n + 4), torch.nan, device=DEVICE)
    inner = buffer[:, 2:-2, 2:-2]
    inner.copy_(A.triu() + torch.full_like(A, torch.nan).tril(-1))
    route.factor(inner, upper=True, out=(inner, torch.empty(2, dtype=torch.int32, device=DEVICE)))
    assert torch.equal(inner.mT, expected)
    assert buffer.isnan().sum() == buffer.numel() - inner.numel()


@each(REDUCED_ROUTES, always=True)
def test_ragged_members(route):
    n = route.n
    A, sizes = route.spd(batch=4), torch.tensor([n, n - 37, 5, n + 1], device=DEVICE)
    inside = within(sizes, n)
    L, info = route.factor(A.where(inside, torch.nan), sizes=sizes)
    identity = torch.eye(n, device=DEVICE).expand_as(A)
    assert info.tolist() == [0, 0, 0, -1]
    assert torch.equal(L[~inside], identity[~inside])
    assert_reduced(A.where(inside, identity), L, route.precision)


@each(REDUCED_ROUTES)
def test_bad_entries_are_reported_where_they_are(route):
    A, n = route.spd(batch=5), route.n
    A[0, n - 1, 0] = torch.nan
    A[1, n - 2, 1] = 1e30
    A[2, n - 3, n - 3] = torch.inf
    A[3, n - 4] = A[3, :, n - 4] = 0
    L, info = route.factor(A)
    assert info.tolist() == [n, n - 1, n - 2, n - 3, 0]
    assert_reduced(A[4], L[4], route.precision)


@each(REDUCED_ROUTES)
def test_a_hard_matrix_behind_a_benign_block_is_reported_and_redone(route):
    A = hard(route.n, benign=route.n // 4)
    assert route.factor(A).info > route.n // 4
    with route.running() as records:
        L = dispatch.cholesky(A, precision=route.precision)
    assert_factor(A, L)
    assert [(record.precision, record.details["redone"]) for record in records] == [(route.precision, (0,))]


@each(FEW_ROUTES)
@pytest.mark.parametrize("place", ["new", "in place", "apart", "turned", "resized"])
def test_only_the_hard_member_of_a_batch_is_redone(route, place):
    A = batch_with_hard(route, 1, size=2)
    given = A.clone()
    out = {"in place": given, "apart": torch.empty_like(A), "turned": given.mT, "resized": A.new_empty(0)}.get(place)
    with route.running() as records:
        L = dispatch.cholesky(given, out=out, precision=route.precision)
    assert out is None or L is out
    assert records[0].details["redone"] == (1,)
    assert "redone=(1,)" in repr(records[0])
    assert_factor(A[1], L[1])
    assert torch.equal(L[0], route.factor(A).L[0])


@pytest.mark.slow
def test_most_of_a_ragged_upper_batch_is_redone_by_check_errors():
    A, n = batch_with_hard(PORTABLE, 0, 2, 3).view(2, 2, PORTABLE.n, PORTABLE.n), PORTABLE.n
    sizes, info = torch.tensor([[n, n], [n - 1, n - 9]], device=DEVICE), torch.empty(2, 2, device=DEVICE).int()
    U, returned = PORTABLE.factor(given := A.clone(), upper=True, sizes=sizes, check_errors=True, out=(given, info))
    assert dispatch.last_record().details["redone"] == (0, 2, 3)
    assert U is given
    assert returned is info
    assert_factor(A.where(within(sizes, n), torch.eye(n, device=DEVICE))[1], U[1].mT, info[1])


@each(FEW_ROUTES)
def test_an_indefinite_member_raises_with_the_minor_of_full_precision(route):
    A = batch_with_hard(route, 0, 1, size=2)
    A[1, -1, -1] = -1
    with route.running(), pytest.raises(torch.linalg.LinAlgError, match=rf"element 1\).*order {route.n} is"):
        dispatch.cholesky(A, precision=route.precision)


def test_a_redo_that_runs_out_of_memory_leaves_the_input_whole(monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(dispatch.ops.factor_into, "redo", no_memory)
    A = hard(PORTABLE.n)
    with PORTABLE.running():
        dispatch.cholesky_ex(A, precision="fast")
        with pytest.raises(torch.OutOfMemoryError):
            dispatch.cholesky(A, out=A, precision="fast")
    assert torch.equal(A, hard(PORTABLE.n))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["gradient", "vmap", "compile"])
def test_members_are_redone_through_torchs_dispatcher_too(way):
    def factor(A):
        return dispatch.cholesky(A, precision="fast")

    A = batch_with_hard(PORTABLE, 1, size=2).requires_grad_(way == "gradient")
    ways = {"vmap": torch.vmap(factor), "compile": torch.compile(factor, fullgraph=True, backend="aot_eager")}
    with PORTABLE.running() as records:
        L = ways.get(way, factor)(A)
    assert records[0].details["redone"] == (1,)
    assert_factor(A[1].detach(), L[1].detach())
    if way == "gradient":
        (gradient,) = torch.autograd.grad(2 * L[0].diagonal().log().sum(), A)
        assert (gradient[0] @ A[0] - torch.eye(PORTABLE.n, device=DEVICE)).abs().max() < 0.05


def test_operators_that_synchronise_stay_out_of_cuda_graphs():
    operators = torch.ops.gluon_cholesky
    names = ("factor", "sure_factor", "solve", "refined_solve")
    unsafe = [name for name in names if torch.Tag.cudagraph_unsafe in getattr(operators, name).default.tags]
    assert unsafe == ["sure_factor", "refined_solve"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fast", "coarse"])
@pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
def test_a_small_problem_gets_full_precision_and_says_so(tier, name):
    A = spd("rbf", 2, 40)
    with running(tier) as records:
        L = dispatch.cholesky(A, precision=name)
        assert dispatch.explain(A, precision=name) == records[0]
        assert dispatch.cholesky(given := A.clone(), out=given, precision=name) is given
        assert torch.equal(L, given)
        assert torch.equal(L, dispatch.cholesky(A))
    assert (records[0].precision, records[0].details) == (name, {"arithmetic": "full"})


@pytest.mark.parametrize(
    "tier, arch, batch, n, asked, expected",
    [
        ("gluon", "sm_90", 1, 32768, "full", "full"),
        ("gluon", "sm_90", 1, 32768, "fast", "fast"),
        ("gluon", "sm_90", 1, 32768, "coarse", "coarse"),
        ("gluon", "sm_90", 1, 8192, "coarse", "fast"),
        ("gluon", "sm_90", 100000, 128, "coarse", "full"),
        ("gluon", "sm_80", 1, 32768, "coarse", "fast"),
        ("gluon", "sm_100", 1, 32768, "coarse", "fast"),
        ("gluon", "sm_120", 1, 32768, "coarse", "coarse"),
        ("triton", "sm_90", 1, 32768, "coarse", "fast"),
        ("triton", "sm_90", 1, 1024, "fast", "full"),
        ("triton", "sm_70", 1, 32768, "fast", "full"),
        ("triton", "sm_75", 1, 32768, "fast", "full"),
        ("triton", "sm_75", 1, 32768, "coarse", "full"),
        ("triton", "gfx1030", 1, 32768, "fast", "full"),
        ("triton", "gfx1100", 1, 32768, "fast", "fast"),
        ("triton", "gfx942", 1, 32768, "fast", "fast"),
        ("torch", "sm_90", 1, 32768, "fast", "full"),
    ],
)
def test_arithmetic_is_never_cheaper_than_asked(tier, arch, batch, n, asked, expected):
    device = Capabilities("cuda" if arch.startswith("sm_") else "hip", arch)
    assert configs.arithmetic_for(tier, asked, batch, n, Setup(device)) == expected


def test_without_tensor_cores_only_float64_is_refined():
    shapes, t4 = ((32768, 32768), (32768, 1)), Setup(Capabilities("cuda", "sm_75"))
    assert not configs.refinement_pays(*shapes, torch.float32, t4)
    assert configs.refinement_pays(*shapes, torch.float64, t4)


def test_the_gpus_said_to_lack_tensor_cores_are_those_on_which_triton_uses_none(tmp_path):
    code = """
import re, torch
from dispatch.runtime import capabilities, compiler
from dispatch.tiers import known_answers
variant = compiler.variant_of(known_answers.Kind("dot", torch.float32, "fp16", (2, 1)).program().launches[0])
for device in map(capabilities.of_arch, ("sm_75", "sm_80", "gfx942", "gfx1100", "gfx1201")):
    code = compiler.compile_variant(variant, device).asm["ptx" if device.sm else "amdgcn"]
    if device.lacks_tensor_cores == bool(re.search(r"mma\\.sync|v_mfma|v_wmma", code)):
        print(device.arch)
"""
    result = python("-c", code, TRITON_CACHE_DIR=str(tmp_path), TRITON_STORE_BINARY_ONLY="0")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@pytest.mark.parametrize("function", [dispatch.cholesky, dispatch.cholesky_ex, dispatch.explain])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
@pytest.mark.parametrize("name", ["fast", "coarse"])
def test_only_float32_has_reduced_factors(function, dtype, name):
    with pytest.raises(ValueError, match=rf"'{name}' is for float32, but A is {dtype}. Leave out `precision`"):
        function(torch.eye(3, dtype=dtype), precision=name)


def test_install_keeps_full_precision():
    A = hard(PORTABLE.n)
    with reduced_at_any_size(), running(PORTABLE.tier, PORTABLE.config) as records, installed():
        dispatch.cholesky_ex(A, precision="fast")
        L = torch.linalg.cholesky(A)
    PORTABLE.assert_ran(records[:1])
    assert [(each.precision, each.details) for each in records] == [("fast", {"arithmetic": "fast"}), ("full", {})]
    assert_factor(A, L)


@needs_gpu
@large
@pytest.mark.parametrize("family", matrices.FAMILIES)
@pytest.mark.parametrize(
    "tier, name, batch, n",
    [
        ("gluon", "fast", 200, 520),
        ("gluon", "fast", 2, 1500),
        ("gluon", "fast", 1, 13001),
        ("gluon", "coarse", 1, 18000),
        ("triton", "fast", 2, 3000),
    ],
)
def test_at_the_sizes_that_callers_reach(tier, name, batch, n, family):
    A = spd(family, batch, n)
    with running(tier) as records:
        L = dispatch.cholesky(A, precision=name)
        assert torch.equal(L, dispatch.cholesky(A, precision=name))
    details = records[0].details
    assert details["arithmetic"] == (name if SM in NATIVE_FP8 else "fast")
    assert family not in ("wishart", "graded") or "redone" not in details
    assert_reduced(A, L, details["arithmetic"])
    if redone := list(details.get("redone", ())):
        assert_factor(A[redone], L[redone])


@needs_gpu
@each(REDUCED_ROUTES)
def test_same_bits_every_time(route):
    A = route.spd(batch=100)
    with route.running():
        first = dispatch.cholesky(A, precision=route.precision)
        assert all(torch.equal(dispatch.cholesky(A, precision=route.precision), first) for _ in range(100))


@needs_gpu
@each(REDUCED_ROUTES)
def test_cholesky_ex_replays_from_a_graph(route):
    A, graph = route.spd(), torch.cuda.CUDAGraph()
    with route.running():
        dispatch.cholesky_ex(A, precision=route.precision)
        with torch.cuda.graph(graph):
            L, info = dispatch.cholesky_ex(A, precision=route.precision)
    A.copy_(batch_with_hard(route, 0, size=2))
    graph.replay()
    assert (info > 0).tolist() == [True, False]
    assert_reduced(A[1], L[1], route.precision)
