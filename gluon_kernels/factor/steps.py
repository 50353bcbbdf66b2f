"""The operands of one step of an update.

An update is a long sum Σ L[i,k] L[j,k]ᵀ over finished columns: that of `split_update` or `hopper_update`, or the first
half of `hopper_panel`. A step is one iteration of its loop over k. At every precision, a step's operands have
128 bytes a row:

    PRECISION   columns     parts                                   products
    "full"      32          high and low, from the packed copy      three in fp16
    "fast"      64          one, from the quantized copy            one in fp16
    "coarse"    128         one, from the quantized copy            one in fp8

In float64 a step is one of the packed copy's two parts, of 16 columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.factor.packed import packed_rows
from gluon_kernels.factor.quantized import quantized_dtype, quantized_row, tiles_a_row
from gluon_kernels.tile.products import TILE, new_parts

ROW_BYTES = gl.constexpr(128)


@gluon.constexpr_function
def tiles_a_step(precision: str) -> int:
    return 1 if precision == "full" else tiles_a_row(precision)


@gluon.jit
def new_step_buffers(
    dtype: gl.constexpr, operands: gl.constexpr, height: gl.constexpr, PRECISION: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A buffer for each part of this many operands of a step."""
    if PRECISION == "full":
        return new_parts(dtype, operands if dtype == gl.float64 else 2 * operands, height)
    else:
        layout: gl.constexpr = gl.NVMMASharedLayout(ROW_BYTES, quantized_dtype(PRECISION).primitive_bitwidth)
        shape: gl.constexpr = [operands, height, tiles_a_step(PRECISION) * TILE]
        return gl.allocate_shared_memory(quantized_dtype(PRECISION), shape, layout)


@gluon.jit
def step_rows(member: gl.tensor, n: gl.tensor, i: gl.tensor, step: gl.tensor, PRECISION: gl.constexpr) -> gl.tuple:
    """The rows at which the parts of tile row i start, in the packed or the quantized copy."""
    if PRECISION == "full":
        return packed_rows(member, n, i, step)
    else:
        return (quantized_row(member, n, i, step * tiles_a_step(PRECISION), PRECISION),)
