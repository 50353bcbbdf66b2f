"""Fetch tiles straight from the caller's matrices, of any shape. A solve has no shadow to take them from."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.compat import async_load
from gluon_kernels.strided import Strides, coalesced, indices, offsets, whole_vectors


@gluon.jit
def locate(
    BASE: gl.tensor, strides: Strides, member: gl.tensor, top: gl.tensor, left: gl.tensor, height: gl.tensor,
    width: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Pointers to a tile of a matrix of `height` x `width`, in the layout that coalesces, and their mask."""
    layout: gl.constexpr = coalesced(HEIGHT, WIDTH, strides.lines_are_columns, strides.vector, gl.num_warps())
    rows, columns = indices(HEIGHT, WIDTH, layout)
    if strides.lines_are_columns:
        height = whole_vectors(height, strides)
    else:
        width = whole_vectors(width, strides)
    corner = BASE + offsets(strides, member, top, left)
    return corner + offsets(strides, gl.to_tensor(0), rows, columns), (rows < height - top) & (columns < width - left)


@gluon.jit
def request(
    buffer: gl.shared_memory_descriptor, BASE: gl.tensor, strides: Strides, member: gl.tensor, top: gl.tensor,
    left: gl.tensor, height: gl.tensor, width: gl.tensor,
) -> None:  # fmt: skip
    """Start copying a tile to shared memory, with zeros past the matrix's edges."""
    pointers, mask = locate(BASE, strides, member, top, left, height, width, buffer.shape[0], buffer.shape[1])
    async_load(buffer, pointers, mask, cache_modifier=".cg" if strides.vector > 1 else "")
