"""Many small updates to a large entry, whose roundings all have one sign. Random matrices never show that."""

import math

import pytest
import torch

import dispatch
from dispatch.tiers.configs import IN_SHARED_WARPS, IN_WARPS, GluonConfig, SolveConfig, TritonConfig
from tests.support import (
    DEVICE,
    IN_TILES,
    KERNEL_ROUTES,
    Route,
    SolveRoute,
    assert_factor,
    assert_solution,
    each,
    halved,
    in_blocks,
    large,
    narrow,
    needs_gpu,
    normal,
    running,
    spd,
)
from tools.hard_matrices import HARD_FAMILIES, hard_batch
from tools.matrices import error, normwise_residuals, promised_residual, residual

TIERS = pytest.mark.parametrize("tier", ["gluon", "triton"])


def lost(group, dtype=torch.float32):
    """A number that is lost beside 1 if its square is subtracted `group` times at once."""
    return math.sqrt(0.484 * torch.finfo(dtype).eps / group)


def with_a_pair(n, c, apart):
    """Near the identity, but for two late rows that are nearly equal. Just above 1, an ulp is largest."""
    A = torch.eye(n, dtype=torch.float64, device=DEVICE) + c
    A[-1, -1 - apart] = A[-1 - apart, -1] = 0.99
    return (1.02 * A).float()[None]


@each(KERNEL_ROUTES)
def test_hard_families(route):
    A = torch.cat([hard_batch(family, 1, route.n, route.dtype, DEVICE)[0] for family in HARD_FAMILIES])
    for member, L, info in zip(A, *route.factor(A), strict=True):
        assert_factor(member, L, info)


@each(
    [
        Route("gluon", "four_q4", 32, label="whole"),
        Route("gluon", "two_q4_64", 64, config=IN_SHARED_WARPS, label="whole"),
        Route("gluon", "one_a_warp", 144, config=IN_WARPS, label="whole"),
        Route("gluon", "one_q4_128", 128, label="whole"),
        Route("gluon", "ryuko_panel", 160, label="whole"),
        Route("gluon", "hopper_panel", 256, config=in_blocks(), label="whole"),
        Route("triton", "factor_column", 128, config=TritonConfig(), label="whole"),
    ]
)
@pytest.mark.parametrize("apart", [1, 25])
def test_a_pivot_loop_keeps_single_products(route, apart):
    """Subtracted one by one, a tile's 31 would cost 15 eps, and leave no room in the promise for anything else."""
    A = with_a_pair(route.n, lost(1), min(apart + route.n // 8, route.n // 2))
    assert error(A, route.factor(A).L) <= 11


@pytest.mark.slow
@each(
    [
        Route("gluon", "ryuko_panel", 896, config=GluonConfig(), label="long"),
        Route("gluon", "hopper_panel", 1024, config=in_blocks(), label="long"),
        Route("gluon", "hopper_update", 1024, config=in_blocks(block_width=512), label="long"),
        Route("gluon", "split_update", 1024, config=narrow(hopper_depth=10_000), label="long"),
        Route("gluon", "packed_update", 1024, config=narrow(portable_depth=1), label="long"),
    ]
)
def test_a_long_sum_keeps_the_products_of_whole_tiles(route):
    """Subtracted as they come, 27 or more would cost half an eps each. The pair lies in two blocks."""
    A = with_a_pair(route.n, lost(32), 130)
    assert error(A, route.factor(A).L) <= 10


def test_the_portable_update_keeps_the_products_of_whole_tiles():
    n, c = 2048, lost(32)
    A, C = torch.full((1, 16, n), c, device=DEVICE), torch.full((1, n, 16), c, device=DEVICE)
    A[..., 0], C[:, 0] = 1.01, 1
    with running("triton"):
        product = torch.ops.gluon_cholesky.product(A, C, 1.0, "whole", False, "triton")
    assert (product - A.double() @ C.double()).abs().max() <= 4 * torch.finfo(A.dtype).eps


@each(
    [
        SolveRoute("gluon", "vector_solve", 1024, config=SolveConfig(), label="long"),
        SolveRoute("gluon", "tile_solve", 1024, config=halved(1024), label="long", columns=32),
    ]
)
def test_a_substitution_keeps_the_products_of_whole_tiles(route):
    """As they come, these would make R = 7.5, and from n = 2200 break the promise."""
    T = torch.full((1, route.n, route.n), lost(32) ** 2, device=DEVICE).tril(-1) + torch.eye(route.n, device=DEVICE)
    B = torch.full((1, route.n, route.columns), 1.001, device=DEVICE)
    with route.running():
        assert residual(T, dispatch.solve_triangular(T, B, upper=False), B) <= 2


@each(
    [
        SolveRoute("gluon", "hopper_product", 128, config=halved(160, **IN_TILES), label="long"),
        SolveRoute("gluon", "tile_product", 128, config=halved(160, product_depth=10_000, **IN_TILES), label="long"),
    ]
)
def test_a_product_keeps_small_terms_after_a_large_one(route):
    A = torch.full((1, route.n, 1024), lost(32), device=DEVICE)
    A[..., 0] = 1.01
    with route.running():
        product = torch.ops.gluon_cholesky.product(A, A.mT, 1.0, "whole", False, "gluon")
    assert (product - A.double() @ A.double().mT).abs().max() <= 4 * torch.finfo(A.dtype).eps


@TIERS
def test_a_fused_solve_keeps_single_products(tier):
    A, B = with_a_pair(64, lost(1), 1), torch.ones(1, 64, 1, device=DEVICE)
    with running(tier):
        assert residual(A, dispatch.solve(A, B), B) <= 10


@needs_gpu
@large
@TIERS
@pytest.mark.parametrize("n, c", [(64, 2.5e-4), (2048, 4.8e-5), (16384, 4.4e-5)])
def test_the_identity_plus_a_constant(tier, n, c):
    A = torch.eye(n, device=DEVICE) + c
    with running(tier):
        assert error(A, dispatch.cholesky(A)) <= max(16, math.sqrt(n) / 2)


@needs_gpu
@large
@TIERS
def test_a_little_noise_on_the_identity(tier):
    X = normal(8192, 16384)
    A = (X @ X.mT).mul_(0.005 / 16384) + torch.eye(8192, device=DEVICE)
    with running(tier):
        assert error(A, dispatch.cholesky(A)) <= 45


@needs_gpu
@large
@TIERS
def test_a_solve_near_the_identity(tier):
    A, B = torch.eye(8192, device=DEVICE) + 4e-5, normal(8192, 64)
    with running(tier):
        assert residual(A, dispatch.solve(A, B), B) <= 16


@needs_gpu
@large
@TIERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_inverse_near_the_identity(tier, dtype):
    identity = torch.eye(4096, dtype=dtype, device=DEVICE)
    A = 0.99 * (identity + lost(32 if dtype == torch.float32 else 1, dtype))
    with running(tier):
        Z = dispatch.cholesky_inverse(dispatch.cholesky(A))
    theirs = torch.cholesky_inverse(torch.linalg.cholesky(A))
    assert normwise_residuals(A, Z, identity) <= promised_residual(normwise_residuals(A, theirs, identity).item())
    assert_solution(A, Z, identity, theirs)


@needs_gpu
@large
@TIERS
def test_a_gaussian_process_still_cancels_as_it_goes(tier):
    """Summing from zero and adding A last would keep the small updates too, but make this E several times larger."""
    A = spd("rbf", 1, 8192)
    with running(tier):
        assert error(A, dispatch.cholesky(A)) <= 16


@needs_gpu
@TIERS
@pytest.mark.parametrize("batch, n", [(64, 32), (64, 64), (64, 128), (64, 256), (96, 512), (8, 2048)])
@pytest.mark.parametrize("dimensions", [1, 2, 4])
def test_kernels_with_little_jitter_fail_no_more_than_in_torch(tier, batch, n, dimensions):
    points = torch.rand(batch, n, dimensions, dtype=torch.float64, generator=torch.Generator().manual_seed(n))
    kernel = torch.cdist(points.to(DEVICE), points.to(DEVICE)).square().mul(-2).exp()
    A = (kernel + 1e-5 * torch.eye(n, device=DEVICE)).float()
    with running(tier):
        failures = dispatch.cholesky_ex(A).info.count_nonzero()
    assert failures <= torch.linalg.cholesky_ex(A).info.count_nonzero()
