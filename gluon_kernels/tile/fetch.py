"""Fetch tiles straight from the caller's matrices, of any shape. A solve has no packed copy to read."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.compat import async_load
from gluon_kernels.tile.strided import Strides, coalesced, indices, offsets, whole_vectors


@gluon.constexpr_function
def reach_of(layout: gl.BlockedLayout, axis: int) -> int:
    """How far along an axis the CTA's lanes reach, before the layout repeats in further registers."""
    return layout.size_per_thread[axis] * layout.threads_per_warp[axis] * layout.warps_per_cta[axis]


@gluon.jit
def locate(
    BASE: gl.tensor, strides: Strides, member: gl.tensor, top: gl.tensor, left: gl.tensor, height: gl.tensor,
    width: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Pointers to a tile of a matrix of `height` x `width`, in the layout that coalesces, and their mask.

    A lane computes one pointer, and reaches its other lines by offsets that are the same in all lanes. A pointer for
    each line would take so many registers that they would spill.
    """
    layout: gl.constexpr = coalesced(HEIGHT, WIDTH, strides.lines_are_columns, strides.vector, gl.num_warps())
    rows, columns = indices(HEIGHT, WIDTH, layout)
    APART: gl.constexpr = reach_of(layout, 1 if strides.lines_are_columns else 0)
    if strides.lines_are_columns:
        height, left, columns = whole_vectors(height, strides), left + columns % APART, columns // APART * APART
    else:
        width, top, rows = whole_vectors(width, strides), top + rows % APART, rows // APART * APART
    start = BASE + offsets(strides, member, top, left)
    return start + offsets(strides, gl.to_tensor(0), rows, columns), (rows < height - top) & (columns < width - left)


@gluon.jit
def prefetch_tile(
    buffer: gl.shared_memory_descriptor, BASE: gl.tensor, strides: Strides, member: gl.tensor, top: gl.tensor,
    left: gl.tensor, height: gl.tensor, width: gl.tensor,
) -> None:  # fmt: skip
    """Start copying a tile to shared memory, with zeros past the matrix's edges."""
    pointers, mask = locate(BASE, strides, member, top, left, height, width, buffer.shape[0], buffer.shape[1])
    async_load(buffer, pointers, mask, cache_modifier=".cg" if strides.vector > 1 else "")
