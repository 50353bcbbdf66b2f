"""`hopper_sheet_product`: the portable `sheet_product`, on TMA and `warpgroup_mma`. For sm_90 only.

It takes the same arguments, and `triton_kernels.cholesky.sheets` gives the operands' format. Its warps have the roles
of `hopper_update`'s: one producer, and two consumers that each own half of the CTA's rows. With HEIGHT = 256 a CTA has
two tiles, which share their `right` operand. That matters, because with one tile L2 is the limit, not the tensor cores.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gluon_kernels.compat import tma_load
from gluon_kernels.factor.steps import ROW_BYTES
from gluon_kernels.factor.update_tiles import in_bands
from gluon_kernels.hopper.hopper_update import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from gluon_kernels.hopper.warpgroup import (
    SUBTILE,
    WIDTH,
    block_columns,
    fence_async_global,
    warpgroup_product,
    wgmma_layout,
)
from gluon_kernels.launch import Launch
from gluon_kernels.sync.dependent_launch import follow_previous_launch, pdl_options
from gluon_kernels.sync.ring import (
    Ring,
    consumer_release,
    consumer_wait,
    new_barriers,
    operand_at,
    producer_acquire,
    producer_expect,
)
from gluon_kernels.tile.products import SWIZZLED, TILE, new_parts
from gluon_kernels.tile.registers import replaced
from gluon_kernels.tile.strided import entries, indices

STAGES = gl.constexpr(4)
STEPS = gl.constexpr(WIDTH.value // TILE.value)  # in a sheet's tile, which has one unscale


class Task(NamedTuple):
    """In tiles of 128. The CTA starts at tile (i, j), and sums over `count` tiles: k = first, first + direction, ..."""

    member: gl.tensor
    n: gl.tensor
    left: gl.tensor  # the two sheets
    right: gl.tensor
    i: gl.tensor
    last: gl.tensor  # the last tile row that is wanted. A second tile past it repeats the first, and is not stored
    j: gl.tensor
    first: gl.tensor
    direction: gl.tensor
    count: gl.tensor


class Result(NamedTuple):
    C: gl.tensor
    c: gl.tuple
    ROW_SCALES: gl.tensor
    COLUMN_SCALES: gl.tensor


@gluon.jit
def producer(ring: Ring, task: Task, PARTS: tma.tensor_descriptor) -> None:
    """Start each step's copies. A stage holds the parts of `right`, and then those of each tile row of `left`."""
    OPERANDS: gl.constexpr = ring.buffers.shape[0] // STAGES // 2
    tiles = gl.cdiv(task.n, WIDTH)
    fence_async_global()  # an earlier launch wrote the sheets with ordinary stores
    for count in range(task.count * STEPS):
        step = task.first * STEPS + gl.where(task.direction > 0, count, STEPS - 1 - count)
        stage = producer_acquire(ring, count)
        ready = producer_expect(ring, stage, OPERANDS * WIDTH * ROW_BYTES)
        for operand in gl.static_range(OPERANDS):
            sheet = task.right if operand == 0 else task.left
            tile_row = task.j if operand == 0 else gl.minimum(task.i + operand - 1, task.last)
            for part in gl.static_range(2):
                row = (((sheet * tiles * STEPS + step) * 2 + part) * tiles + tile_row) * WIDTH
                tma_load(PARTS, [row, 0], ready, ring.buffers.index((stage * OPERANDS + operand) * 2 + part))


@gluon.jit
def with_scales(total: gl.tensor, result: Result, task: Task, top: gl.tensor) -> gl.tensor:
    rows, columns = indices(SUBTILE, WIDTH, wgmma_layout(gl.float16))
    first = task.member.to(gl.int64) * gl.cdiv(task.n, WIDTH) * WIDTH
    total *= gl.load(result.ROW_SCALES + (first + top) + rows)
    return total * gl.load(result.COLUMN_SCALES + (first + task.j * WIDTH) + columns)


@gluon.jit
def store_subtile(total: gl.tensor, result: Result, task: Task, top: gl.tensor, PART: gl.constexpr) -> None:
    """The epilogue, 32 columns at a time, since the addresses of more would spill."""
    blocks = block_columns(total)
    layout: gl.constexpr = blocks[0].type.layout
    down, across = indices(SUBTILE, TILE, layout)
    for c in gl.static_range(len(blocks)):
        block, rows, columns = blocks[c], top + down, task.j * WIDTH + c * TILE + across
        where, inside = entries(result.C, result.c, task.member, rows, columns), (rows < task.n) & (columns < task.n)
        if PART == "subtracted":  # no other CTA has these entries: the atomic only saves waiting for a load
            gl.atomic_add(where, block * -1.0, mask=inside, sem="relaxed")
        else:
            kept = block if PART == "mirrored" else gl.where(rows == columns, 0.5 * block, block)
            gl.store(where, kept, inside & (rows <= columns))
            below = entries(result.C, result.c, task.member, columns, rows)
            gl.store(below, block if PART == "mirrored" else 0.0, inside & (rows < columns))


@gluon.jit
def consumer(
    ring: Ring, task: Task, UNSCALES: gl.tensor, result: Result, FIRST_SUBTILE: gl.constexpr, SUBTILES: gl.constexpr,
    PART: gl.constexpr,
) -> None:  # fmt: skip
    """Take SUBTILES subtiles of one tile through all steps, and store them."""
    BUFFERS: gl.constexpr = ring.buffers.shape[0] // STAGES  # of a stage
    OWN: gl.constexpr = FIRST_SUBTILE // 2  # which of the CTA's tiles
    tiles = gl.cdiv(task.n, WIDTH)
    LEFT = UNSCALES + (task.left * tiles + gl.minimum(task.i + OWN, task.last)) * tiles
    RIGHT = UNSCALES + (task.right * tiles + task.j) * tiles
    totals: gl.tuple = ()
    for _ in gl.static_range(SUBTILES):
        totals += (gl.zeros([SUBTILE, WIDTH], gl.float32, wgmma_layout(gl.float16)),)

    for count in range(task.count):
        k = task.first + task.direction * count
        unscale = gl.load(LEFT + k) * gl.load(RIGHT + k)
        if PART == "mirrored":  # the product of two diagonal tiles is left out
            unscale = gl.where(k == task.i + OWN, 0.0, unscale)
        for step in range(STEPS):
            stage = consumer_wait(ring, count * STEPS + step)
            left = operand_at(ring.buffers, stage * BUFFERS + 2 * (1 + OWN), 2)
            right = operand_at(ring.buffers, stage * BUFFERS, 2)
            for subtile in gl.static_range(SUBTILES):
                product = warpgroup_product(left, right, (FIRST_SUBTILE + subtile) % 2)
                totals = replaced(totals, subtile, totals[subtile] + product * unscale)
            consumer_release(ring, stage)

    if task.i + OWN <= task.last:
        top = task.i * WIDTH + FIRST_SUBTILE * SUBTILE
        for subtile in gl.static_range(SUBTILES):  # all loads come first, as one after a store would wait for it
            totals = replaced(totals, subtile, with_scales(totals[subtile], result, task, top + subtile * SUBTILE))
        for subtile in gl.static_range(SUBTILES):
            store_subtile(totals[subtile], result, task, top + subtile * SUBTILE, PART)


@gluon.jit
def find_task(n: gl.tensor, block: gl.tuple, terms: gl.tuple, HEIGHT: gl.constexpr, PART: gl.constexpr) -> Task:
    """The longest sums start first. Each runs toward the diagonal of `right`."""
    # With few tiles, a narrow band keeps closer to that order. With many, a wide one shares more operands in L2.
    BAND: gl.constexpr = 4 if HEIGHT == WIDTH else 16
    member, i, j = in_bands(gl.cdiv(block.down, HEIGHT // WIDTH), block.across, BAND)
    i, left, right = block.top + i * (HEIGHT // WIDTH), terms.left + member, terms.right + member
    if PART == "subtracted":
        j = block.left + block.across - 1 - j
        count = gl.where(terms.upper_b != 0, gl.minimum(terms.end, j + 1), terms.end) - terms.begin
        return Task(member, n, left, right, i, block.top + block.down - 1, j, terms.begin, gl.to_tensor(1), count)
    else:
        return Task(member, n, left, right, i, j, j, terms.end - 1, gl.to_tensor(-1), terms.end - j)


@gluon.jit(do_not_specialize=["C", "c", "n", "block", "terms"])
def hopper_sheet_product(
    C: gl.tensor, c: gl.tuple, ROW_SCALES: gl.tensor, COLUMN_SCALES: gl.tensor, PARTS: tma.tensor_descriptor,
    UNSCALES: gl.tensor, SKIPPED: gl.tensor, n: gl.tensor, block: gl.tuple, terms: gl.tuple, PART: gl.constexpr,
    HEIGHT: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    follow_previous_launch(PDL)
    SUBTILES: gl.constexpr = HEIGHT // SUBTILE // 2
    task, result = find_task(n, block, terms, HEIGHT, PART), Result(C, c, ROW_SCALES, COLUMN_SCALES)
    if task.i <= task.last and (SKIPPED is None or gl.load(SKIPPED + task.member) == 0):
        buffers = new_parts(gl.float32, 2 * STAGES * (1 + HEIGHT // WIDTH), WIDTH)
        ring = Ring(buffers, ready=new_barriers(STAGES, 1), empty=new_barriers(STAGES, 2))
        fence_async_shared()  # orders the barriers' first state before TMA's first arrival
        gl.warp_specialize(
            [
                (consumer, (ring, task, UNSCALES, result, 0, SUBTILES, PART)),
                (consumer, (ring, task, UNSCALES, result, SUBTILES, SUBTILES, PART)),
                (producer, (ring, task, PARTS)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )


def launch_hopper_sheet_product(arguments: dict[str, Any], height: int) -> Launch:
    """From the arguments of `sheet_product`, in tiles of 128 columns and `height` rows, which is 128 or 256."""
    block = arguments["block"]
    parts = TensorDescriptor.from_tensor(arguments["PARTS"], [WIDTH.value, TILE.value], SWIZZLED.value)
    programs = arguments["C"].shape[0] * triton.cdiv(block.down, height // WIDTH.value) * block.across
    return hopper_sheet_product, programs, arguments | dict(PARTS=parts, HEIGHT=height, num_warps=4) | pdl_options(True)
