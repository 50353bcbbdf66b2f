"""From n = 33 to 144 the batch chooses the kernel too. These are the routes of large batches."""

import pytest
import torch

import dispatch
from dispatch.call import Sample
from dispatch.cli.survey import program_of
from dispatch.ops.factor import plain_factor, within
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import RESERVED
from dispatch.tiers.configs import IN_SHARED_WARPS, IN_WARPS
from gluon_kernels.factor.warp_tiled import triangle_bytes
from tests.support import DEVICE, GPU, SM, Route, assert_factor, needs_gpu, spd

SINGLE, DOUBLE = torch.float32, torch.float64
DTYPES = pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
LARGEST = 144 if SM // 10 in (9, 10) else 96


def last_launch(batch, n, dtype, arch="sm_90", **options):
    call = plain_factor(batch, n, dtype, torch.device("meta"), **options)
    return program_of(Sample("gluon", call), Capabilities("cuda", arch, triton=(3, 6))).launches[-1]


@pytest.mark.parametrize(
    "batch, n, dtype, arch, kernel",
    [
        (128, 64, SINGLE, "sm_90", "one_q4_128"),
        (1024, 64, SINGLE, "sm_90", "one_a_warp"),
        (4096, 64, SINGLE, "sm_90", "two_q4_64"),
        (4096, 40, SINGLE, "sm_90", "four_q4"),
        (4096, 33, DOUBLE, "sm_90", "one_a_warp"),
        (256, 128, SINGLE, "sm_90", "one_q4_128"),
        (256, 128, DOUBLE, "sm_90", "one_a_warp"),
        (2048, 144, SINGLE, "sm_100", "one_a_warp"),
        (2048, 144, DOUBLE, "sm_90", "one_a_warp"),
        (2048, 145, SINGLE, "sm_90", "ryuko_panel"),
        (2048, 128, DOUBLE, "sm_80", "one_a_warp"),
        (2048, 129, DOUBLE, "sm_80", "ryuko_panel"),
        (2048, 96, SINGLE, "sm_120", "one_a_warp"),
        (2048, 97, DOUBLE, "sm_120", "one_q4_128"),
        (2048, 97, DOUBLE, "sm_130", "one_q4_128"),
    ],
)
def test_routes(batch, n, dtype, arch, kernel):
    assert last_launch(batch, n, dtype, arch)[0].__name__ == kernel


def test_reduced_precision_runs_the_arithmetic_that_its_record_names():
    assert last_launch(2048, 144, SINGLE, precision="fast")[2]["PRECISION"] == "fast"


@DTYPES
def test_a_reservation_holds_the_triangle_and_needs_no_permission(dtype):
    """Beside the triangle, the pivot loop exchanges four columns."""
    reserved = {n: last_launch(1024, n, dtype)[2].get(RESERVED) for n in range(33, 145)}
    assert any(reserved.values())
    assert all(triangle_bytes(n, dtype) + 1024 <= size <= 48 << 10 for n, size in reserved.items() if size)


@pytest.mark.slow
@DTYPES
@pytest.mark.parametrize("n", [n + extra for n in range(32, LARGEST, 16) for extra in (1, 4, 5, 11, 16)])
def test_every_height_and_width_of_the_last_block(n, dtype):
    route = Route("gluon", "one_a_warp", n, dtype, IN_WARPS)
    A = route.spd("graded", 5 if GPU else 1)
    assert_factor(A, *route.factor(A))


@pytest.mark.slow
@pytest.mark.parametrize("n", [33, 36, 40, 41, 48, 49, 63, 64])
@pytest.mark.parametrize("upper", [False, True])
def test_matrices_that_share_a_warp(n, upper):
    route = Route("gluon", "four_q4" if n <= 40 else "two_q4_64", n, config=IN_SHARED_WARPS)
    A = route.spd("graded", 5)
    L, info = route.factor(A, upper=upper)
    assert_factor(A, L.mT if upper else L, info)


@pytest.mark.parametrize("upper", [False, True])
def test_each_ragged_member_has_a_triangle_of_its_own_height(upper):
    route = Route("gluon", "one_a_warp", 67, config=IN_WARPS)
    sizes = torch.tensor([0, 1, 16, 21, 33, 48, 58, 67], device=DEVICE)
    A, inside = route.spd(batch=len(sizes)), within(sizes, route.n)
    L, info = route.factor(A.where(inside, torch.nan), sizes=sizes, upper=upper)
    assert_factor(A.where(inside, torch.eye(route.n, device=DEVICE)), L.mT if upper else L, info)


@needs_gpu
@DTYPES
@pytest.mark.parametrize("n", [33, 64, 65, 96])
def test_a_full_gpu(n, dtype):
    A = spd("wishart", 3000, n, dtype)
    L, info = dispatch.cholesky_ex(A)
    assert_factor(A, L, info)
    assert torch.equal(dispatch.cholesky_ex(A).L, L)
