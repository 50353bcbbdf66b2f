"""Tiny kernels that run one product each, so that its answer can be checked on a GPU or a Triton that is new to us.

    TOTAL := TOTAL ∓ LEFT RIGHTᵀ

Each is one CTA that calls the same device function as the real kernels do, with the same arrangement of warps.
FORM says how the operands lie in shared memory:

    "full"      both parts that `split_into` makes
    "high"      the first of them alone
    "fast"      one step of the quantized copy, in fp16
    "coarse"    the same, in fp8
    "tf32"      both parts that `split_tf32` makes
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from gluon_kernels.compat import barrier
from gluon_kernels.factor.steps import new_step_buffers
from gluon_kernels.hopper.warpgroup import SUBTILE, WIDTH, warpgroup_product
from gluon_kernels.launch import Launch
from gluon_kernels.tile.products import (
    TILE,
    minus_product,
    mma_layout,
    new_operand,
    operand_layout,
    split_into,
    split_tf32,
    unscaled_product,
)
from gluon_kernels.tile.strided import indices


@gluon.jit
def tile_at(BASE: gl.tensor, height: gl.constexpr, width: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Pointers to a contiguous matrix."""
    rows, columns = indices(height, width, layout)
    return BASE + (rows * width + columns)


@gluon.jit
def load_operand(BASE: gl.tensor, height: gl.constexpr, depth: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [gl.num_warps(), 1], [1, 0])
    return gl.load(tile_at(BASE, height, depth, layout))


@gluon.jit
def in_parts(tile: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    if FORM == "full" or FORM == "high":
        parts = new_operand(tile.dtype, tile.shape[0], 2 if FORM == "full" else 1)
        split_into(parts, tile)
    elif FORM == "tf32":
        layout: gl.constexpr = gl.NVMMASharedLayout(128, 32)
        parts = [gl.allocate_shared_memory(gl.float32, tile.shape, layout, part) for part in split_tf32(tile)]
    else:
        parts = (new_step_buffers(tile.dtype, 1, tile.shape[0], FORM).index(0),)
        parts[0].store(tile.to(parts[0].dtype))
    return parts


@gluon.jit
def known_minus_product(
    LEFT: gl.tensor, RIGHT: gl.tensor, TOTAL: gl.tensor, DOWN: gl.constexpr, ACROSS: gl.constexpr, DEPTH: gl.constexpr,
    FORM: gl.constexpr,
) -> None:  # fmt: skip
    left = in_parts(load_operand(LEFT, DOWN * TILE, DEPTH), FORM)
    right = in_parts(load_operand(RIGHT, ACROSS * TILE, DEPTH), FORM)
    barrier()  # orders every lane's stores of the operands before the product's loads
    where = tile_at(TOTAL, DOWN * TILE, ACROSS * TILE, mma_layout(TOTAL.dtype.element_ty, DOWN, ACROSS))
    gl.store(where, minus_product(gl.load(where), left, right))


@gluon.jit
def known_unscaled_product(
    LEFT: gl.tensor, RIGHT: gl.tensor, TOTAL: gl.tensor, DOWN: gl.constexpr, ACROSS: gl.constexpr, DEPTH: gl.constexpr
) -> None:
    dtype: gl.constexpr = TOTAL.dtype.element_ty
    a, b = load_operand(LEFT, DOWN * TILE, DEPTH), load_operand(RIGHT, ACROSS * TILE, DEPTH)
    left = gl.allocate_shared_memory(dtype, a.shape, operand_layout(dtype, False), a)
    right = gl.allocate_shared_memory(dtype, b.shape, operand_layout(dtype, True), b)
    barrier()  # orders every lane's stores of the operands before the product's loads
    where = tile_at(TOTAL, DOWN * TILE, ACROSS * TILE, mma_layout(dtype, DOWN, ACROSS))
    gl.store(where, unscaled_product(left, right, gl.load(where)))


@gluon.jit
def known_warpgroup_product(
    LEFT: gl.tensor, RIGHT: gl.tensor, TOTAL: gl.tensor, DEPTH: gl.constexpr, FORM: gl.constexpr
) -> None:
    left = in_parts(load_operand(LEFT, SUBTILE, DEPTH), FORM)
    right = in_parts(load_operand(RIGHT, WIDTH, DEPTH), FORM)
    fence_async_shared()  # orders this lane's stores before the tensor cores' reads
    barrier()  # and every lane's before any warp's product
    product = warpgroup_product(left, right, 0)
    layout: gl.constexpr = product.type.layout
    where = tile_at(TOTAL, SUBTILE, WIDTH, layout)
    gl.store(where, gl.load(where) - product)


def matrices(like: torch.Tensor, height: int, width: int, depth: int) -> dict[str, torch.Tensor]:
    """New tensors of its dtype, by the names that the kernels give them."""
    shapes = dict(LEFT=(height, depth), RIGHT=(width, depth), TOTAL=(height, width))
    return {name: like.new_empty(shape) for name, shape in shapes.items()}


def depth_of(form: str) -> int:
    return {"fast": 64, "coarse": 128}.get(form, TILE.value)


def launch_minus_product(like: torch.Tensor, form: str, down: int, across: int) -> Launch:
    """On `down` x `across` warps."""
    variant = dict(DOWN=down, ACROSS=across, DEPTH=depth_of(form), FORM=form, num_warps=down * across)
    return known_minus_product, 1, matrices(like, down * TILE.value, across * TILE.value, depth_of(form)) | variant


def launch_unscaled_product(like: torch.Tensor, down: int, across: int) -> Launch:
    depth = TILE.value // 2 if like.dtype == torch.float64 else TILE.value
    variant = dict(DOWN=down, ACROSS=across, DEPTH=depth, num_warps=down * across)
    return known_unscaled_product, 1, matrices(like, down * TILE.value, across * TILE.value, depth) | variant


def launch_warpgroup_product(like: torch.Tensor, form: str) -> Launch:
    """For float32 on sm_90 only."""
    variant = dict(DEPTH=depth_of(form), FORM=form, num_warps=4)
    return known_warpgroup_product, 1, matrices(like, SUBTILE.value, WIDTH.value, depth_of(form)) | variant
