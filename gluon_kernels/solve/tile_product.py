"""`tile_product`:  C := C + scale x A B,  the update between the panels of a solve, and the product of an inverse.

It is `split_update` for operands that have no packed copy: a CTA owns one square tile of C and waits for no other,
but it fetches A and B from wherever they lie and splits them itself. PART says what is kept: the "whole" product,
its "lower" triangle with zeros above, that triangle "halved" on its diagonal, or that triangle "mirrored".
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.factor.update_tiles import in_bands
from gluon_kernels.launch import Launch
from gluon_kernels.sync.dependent_launch import follow_previous_launch, pdl_options
from gluon_kernels.sync.ring import prefetching_loop
from gluon_kernels.tile.fetch import prefetch_tile
from gluon_kernels.tile.long_sums import compensated
from gluon_kernels.tile.products import TILE, mma_layout, operand_layout, unscaled_product
from gluon_kernels.tile.strided import Strides, entries, indices, strides_of

STAGES = gl.constexpr(3)  # at most 96 KiB, which every GPU from sm_80 on has
UNSPECIALISED = ["SOURCE", "source", "C", "c", "a", "b", "extents"]


class Extents(NamedTuple):
    """C is height x width, and A is height x depth. `upper_a` and `upper_b` are 0 or 1, so as not to make variants."""

    height: int
    width: int
    depth: int
    upper_a: int
    upper_b: int


class Task(NamedTuple):
    """A CTA's tile of C."""

    member: gl.tensor
    top: gl.tensor
    left: gl.tensor
    height: gl.tensor  # of all of C
    width: gl.tensor
    begin: gl.tensor  # A or B is zero for any k outside `begin` to `end` - 1
    end: gl.tensor


class Product(NamedTuple):
    """C := source + scale x A B, or with no source just the product. The zeros of an upper A or B are skipped."""

    source: torch.Tensor | None
    C: torch.Tensor
    A: torch.Tensor
    B: torch.Tensor
    scale: float
    part: str = "whole"
    upper_a: bool = False
    upper_b: bool = False

    def programs(self, size: int) -> int:
        batch, height, width = self.C.shape
        return batch * triton.cdiv(height, size) * triton.cdiv(width, size)

    def arguments(self) -> dict[str, Any]:
        """By the names that the kernels give them. B comes transposed, so that k is the last axis of both operands."""
        source, C, A, B, scale, part, upper_a, upper_b = self
        results = dict(SOURCE=source, source=None if source is None else source.stride(), C=C, c=C.stride())
        operands = dict(A=A, a=strides_of(A, vectors=True), B=B, b=strides_of(B.mT, vectors=True))
        extents = Extents(C.shape[1], C.shape[2], A.shape[-1], int(upper_a), int(upper_b))
        return results | operands | dict(extents=extents, SCALE=scale, PART=part)


@gluon.jit
def find_task(extents: Extents, SIZE: gl.constexpr) -> Task:
    member, i, j = in_bands(gl.cdiv(extents.height, SIZE), gl.cdiv(extents.width, SIZE))
    j = gl.where(extents.upper_b != 0, gl.cdiv(extents.width, SIZE) - 1 - j, j)  # the longest sums start first
    end = gl.where(extents.upper_b != 0, gl.minimum(extents.depth, (j + 1) * SIZE), extents.depth)
    return Task(member, i * SIZE, j * SIZE, extents.height, extents.width, extents.upper_a * i * SIZE, end)


@gluon.jit
def store_part(
    SOURCE: gl.tensor, source: gl.tuple, C: gl.tensor, c: gl.tuple, task: Task, first: gl.constexpr,
    tile: gl.tensor, PART: gl.constexpr,
) -> None:  # fmt: skip
    """The epilogue, for the CTA's tile from its row `first` on."""
    layout: gl.constexpr = tile.type.layout
    rows, columns = indices(tile.shape[0], tile.shape[1], layout)
    rows, columns = task.top + first + rows, task.left + columns
    inside = (rows < task.height) & (columns < task.width)
    if SOURCE is not None:
        tile += gl.load(entries(SOURCE, source, task.member, rows, columns), inside)
    if PART == "whole":
        gl.store(entries(C, c, task.member, rows, columns), tile, inside)
    else:
        if PART == "halved":
            tile = gl.where(rows == columns, 0.5 * tile, tile)
        gl.store(entries(C, c, task.member, rows, columns), tile, inside & (columns <= rows))
        above = entries(C, c, task.member, columns, rows)
        gl.store(above, tile if PART == "mirrored" else 0.0, inside & (columns < rows))


@gluon.jit
def prefetch_step(
    step: gl.tensor, a_ring: gl.shared_memory_descriptor, b_ring: gl.shared_memory_descriptor, A: gl.tensor, a: Strides,
    B: gl.tensor, b: Strides, task: Task, steps: gl.tensor, PART: gl.constexpr,
) -> None:  # fmt: skip
    # An inverse's largest terms have the lowest k. Adding them last keeps the others from being lost.
    k = task.begin + (steps - 1 - step if PART == "mirrored" else step) * a_ring.shape[2]
    prefetch_tile(a_ring.index(step % STAGES), A, a, task.member, task.top, k, task.height, task.end)
    prefetch_tile(b_ring.index(step % STAGES), B, b, task.member, task.left, k, task.width, task.end)


@gluon.jit
def multiply_step(
    total: gl.tensor, carry: gl.tensor, step: gl.tensor, a_ring: gl.shared_memory_descriptor,
    b_ring: gl.shared_memory_descriptor,
) -> gl.tuple:  # fmt: skip
    """In float64 the total is the product so far. In float32 it is minus that, because `compensated` subtracts."""
    a_ik, b_jk = a_ring.index(step % STAGES), b_ring.index(step % STAGES)
    if total.dtype == gl.float64:  # there are no registers for a second tile, so the tensor cores keep the sum
        return unscaled_product(a_ik, b_jk, total), carry
    else:
        return compensated(total, unscaled_product(a_ik, b_jk, carry))


@gluon.jit(do_not_specialize=UNSPECIALISED)
def tile_product(
    SOURCE: gl.tensor, source: gl.tuple, C: gl.tensor, c: gl.tuple, A: gl.tensor, a: Strides, B: gl.tensor, b: Strides,
    extents: Extents, SCALE: gl.constexpr, PART: gl.constexpr, SIZE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    follow_previous_launch(PDL)
    dtype: gl.constexpr = A.dtype.element_ty
    DEPTH: gl.constexpr = TILE // 2 if dtype == gl.float64 else TILE
    task = find_task(extents, SIZE)
    if PART == "whole" or task.left <= task.top:
        a_ring = gl.allocate_shared_memory(dtype, [STAGES, SIZE, DEPTH], operand_layout(dtype, a.lines_are_columns))
        b_ring = gl.allocate_shared_memory(dtype, [STAGES, SIZE, DEPTH], operand_layout(dtype, b.lines_are_columns))
        total = gl.zeros([SIZE, SIZE], dtype, mma_layout(dtype, 2, SIZE // TILE))
        steps = gl.cdiv(task.end - task.begin, DEPTH)
        total = prefetching_loop(
            total, 0, steps, STAGES,
            prefetch_step, (a_ring, b_ring, A, a, B, b, task, steps, PART),
            multiply_step, (a_ring, b_ring),
        )  # fmt: skip
        store_part(SOURCE, source, C, c, task, 0, total * (SCALE if dtype == gl.float64 else -SCALE), PART)


def launch_tile_product(product: Product, pdl: bool) -> Launch:
    """In float64 three CTAs of small tiles share an SM, for the reason that `split_update` gives."""
    shape = dict(SIZE=128, num_warps=8) if product.C.dtype == torch.float32 else dict(SIZE=64, num_warps=4, maxnreg=168)
    return tile_product, product.programs(shape["SIZE"]), product.arguments() | shape | pdl_options(pdl)
