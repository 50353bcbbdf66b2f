"""tile - left rightᴴ for complex operands, on tensor cores, by the two real products of `complex_pivots`.

Operands go from global memory straight to registers. Eight rows by four columns make one access, which fills whole
sectors whichever way a matrix lies. So one compiled kernel serves every layout.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.sync.schedule import wait_for
from gluon_kernels.tile.long_sums import compensated
from gluon_kernels.tile.pairs import Matrix, load_pairs, load_tile, pointers_to
from gluon_kernels.tile.products import TILE, mma_layout, product_of_registers
from gluon_kernels.tile.strided import indices

STEP = gl.constexpr(8)  # complex columns in one product, whose depth is their real and then their imaginary parts


class TileRow(NamedTuple):
    """An operand. Its tiles are ready once they are published (see `schedule`)."""

    matrix: Matrix
    i: gl.tensor
    counter: gl.tensor


@gluon.jit
def first_half(block: gl.tensor) -> gl.tensor:
    """Of [32, 2 STEP]. Emits no instruction."""
    return gl.split(gl.permute(gl.reshape(block, [TILE, 2, STEP]), [0, 2, 1]))[0]


@gluon.jit
def as_halves(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return gl.reshape(gl.permute(gl.join(first, second), [0, 2, 1]), [TILE, 2 * STEP])


@gluon.jit
def first_step(operand: TileRow, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """Rows past the matrix's end repeat its last one."""
    rows = gl.minimum(operand.i * TILE + first_half(rows), operand.matrix.height - 1)
    return pointers_to(operand.matrix, rows, first_half(columns))


@gluon.jit
def minus_step(total: gl.tensor, carry: gl.tensor, left: gl.tensor, right: gl.tensor) -> gl.tuple:
    """total - left @ right. Only float32 needs the carry: see `long_sums`."""
    left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, 1), assert_trivial=True)
    if total.dtype == gl.float64:
        return product_of_registers(left * -1.0, right, total), carry
    else:
        return compensated(total, product_of_registers(left, right, carry))


@gluon.jit
def minus_steps(
    tile: gl.tuple, left: TileRow, right: TileRow, sign: gl.tensor, PROGRESS: gl.tensor, first: gl.tensor
) -> gl.tuple:
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, tile[0].type.layout, 1)
    rows, columns = indices(TILE, 2 * STEP, gl.DotOperandLayout(0, tile[0].type.layout, 1))
    rows, columns = gl.broadcast(rows, columns)
    LEFT_STEP = first_step(left, rows, columns)
    columns, rows = indices(2 * STEP, TILE, RIGHT)
    columns, rows = [gl.permute(each, [1, 0]) for each in gl.broadcast(columns, rows)]
    RIGHT_STEP = first_step(right, rows, columns)

    real, imaginary = tile
    real_carry, imaginary_carry, published = gl.zeros_like(real), gl.zeros_like(real), first
    for column in range(first * TILE, right.i * TILE, STEP):
        if column // TILE >= published:
            published = wait_for(PROGRESS, left.counter, right.counter, column // TILE, MAILED=False)
        a = load_pairs(LEFT_STEP + left.matrix.across * column, None)
        b = load_pairs(RIGHT_STEP + right.matrix.across * column, None)
        b = gl.convert_layout(gl.permute(as_halves(b[0], b[1] * sign), [1, 0]), RIGHT, assert_trivial=True)
        real, real_carry = minus_step(real, real_carry, as_halves(a[0], a[1]), b)
        imaginary, imaginary_carry = minus_step(imaginary, imaginary_carry, as_halves(a[1], a[0] * -1.0), b)
    return real, imaginary


@gluon.jit
def updated(
    given: Matrix, given_sign: gl.tensor, left: TileRow, right: TileRow, right_sign: gl.tensor, PROGRESS: gl.tensor,
    first: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """given[i,j] - Σ left[i,k] right[j,k]ᴴ, over k from `first` to j - 1. A sign of -1 conjugates its operand first."""
    dtype: gl.constexpr = given.CORNER.dtype.element_ty
    MMA: gl.constexpr = mma_layout(dtype, 1, 1)
    if dtype == gl.float64:  # the given tile comes in last: see `minus_product`
        zero = gl.zeros([TILE, TILE], dtype, MMA)
        total = minus_steps((zero, zero), left, right, right_sign, PROGRESS, first)
        tile = load_tile(given, left.i, right.i, given_sign, MMA)
        return total[0] + tile[0], total[1] + tile[1]
    else:
        return minus_steps(load_tile(given, left.i, right.i, given_sign, MMA), left, right, right_sign, PROGRESS, first)
