"""The pivot loop, on blocks that never leave the registers of one warp.

A block has shape [32, G] and one row a lane. Each group of G lanes works on a matrix of its own:

    lane 0       a[0,0]  a[0,1]  ...  a[0,G-1]      <- G registers
    lane 1       a[1,0]  a[1,1]  ...  a[1,G-1]
    ...
    lane G       b[0,0]  b[0,1]  ...  b[0,G-1]      <- the next matrix

Every loop here is unrolled, so a column is a register and taking one out costs no instruction.
The code updates whole blocks; the compiler drops the columns that nothing reads again.

Entry (i, j) of L depends only on entries (r, c) of A with c <= r <= i. So whatever lies above the diagonal
or below row n, NaN included, stays there: it needs no padding, only a select or a mask on the way out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BY_ROW = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [1, 1], [1, 0]))
BY_LANE = gl.constexpr(gl.SliceLayout(1, BY_ROW.value))
STRIP = gl.constexpr(4)
SMALLEST_NORMAL = gl.constexpr(2.0**-126)
INFINITY = gl.constexpr(float("inf"))
NO_FAILURE = gl.constexpr(2**31 - 1)


@gluon.jit
def column_of(block: gl.tensor, k: gl.constexpr) -> gl.tensor:
    half: gl.constexpr = block.shape[1] // 2
    if half == 0:
        return gl.convert_layout(gl.reshape(block, [32]), BY_LANE, assert_trivial=True)
    else:
        halves = gl.split(gl.permute(gl.reshape(block, [32, 2, half]), [0, 2, 1]))
        return column_of(halves[k // half], k % half)


@gluon.jit
def side_by_side(parts: gl.tuple) -> gl.tensor:
    """Concatenate a power of two of equally wide blocks."""
    if len(parts) == 1:
        return gl.convert_layout(parts[0], BY_ROW, assert_trivial=True)
    else:
        pair = gl.join(side_by_side(parts[: len(parts) // 2]), side_by_side(parts[len(parts) // 2 :]))
        wide = gl.reshape(gl.permute(pair, [0, 2, 1]), [32, 2 * pair.shape[1]])
        return gl.convert_layout(wide, BY_ROW, assert_trivial=True)


@gluon.jit
def from_lane(column: gl.tensor, k: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """What lane k of each group holds: one shuffle."""
    return gl.gather(column, (gl.arange(0, 32, BY_LANE) & -GROUP) + k, 0)


@gluon.jit
def as_rows(columns: gl.tuple, GROUP: gl.constexpr) -> gl.tuple:
    """Give every lane its group's whole columns, each as a row.

    Four columns take one 16-byte store to shared memory and G loads, in place of 4 G shuffles.
    """
    MATRICES: gl.constexpr = 32 // GROUP
    grouped: gl.constexpr = gl.BlockedLayout([1, 1, GROUP, STRIP], [MATRICES, GROUP, 1, 1], [1, 1, 1, 1], [3, 2, 1, 0])
    strip = gl.reshape(side_by_side([column[:, None] for column in columns]), [MATRICES, GROUP, STRIP])
    strip = gl.convert_layout(strip, gl.SliceLayout(1, grouped))[:, None, :, :]
    strip, _ = gl.broadcast(strip, gl.full([MATRICES, GROUP, GROUP, STRIP], 0, strip.dtype, grouped))
    even, odd = gl.split(gl.reshape(strip, [32, GROUP, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return [gl.convert_layout(row, BY_ROW, assert_trivial=True) for row in (first, second, third, fourth)]


@gluon.jit
def subtract_strip(blocks: gl.tuple, strip: gl.tuple) -> gl.tuple:
    """A := A - l lᵀ on the lower triangle of blocks, for each column l of the strip."""
    rows = ()
    for c in gl.static_range(len(blocks)):
        rows += (as_rows([column[c] for column in strip], blocks[0][0].shape[1]),)
    updated = ()
    for r in gl.static_range(len(blocks)):
        block_row = ()
        for c in gl.static_range(r + 1):
            block = blocks[r][c]
            for q in gl.static_range(STRIP):
                block -= strip[q][r][:, None] * rows[c][q]
            block_row += (block,)
        updated += (block_row,)
    return updated


@gluon.jit
def minus_multiple(column: gl.tuple, other: gl.tuple, multiplier: gl.tensor) -> gl.tuple:
    difference = ()
    for r in gl.static_range(len(column)):
        difference += (column[r] - other[r] * multiplier,)
    return difference


@gluon.jit
def factor_block_column(blocks: gl.tuple) -> gl.tuple:
    """L11 := chol(A11),  L21 := A21 L11⁻ᵀ,  A22 := A22 - L21 L21ᵀ,  where A11 is the first block.

    `blocks[r][c]`, c <= r, is a lower triangle of blocks. Returns the finished block column, what is left
    of the triangle, and the pivots: lane k of a group gets pivot k.
    """
    GROUP: gl.constexpr = blocks[0][0].shape[1]
    lane = gl.arange(0, 32, BY_LANE) % GROUP
    pivot = from_lane(column_of(blocks[0][0], 0), 0, GROUP)
    pivots = pivot
    columns = ()
    for first in gl.static_range(0, GROUP, STRIP):
        for k in gl.static_range(first, first + STRIP):
            column = [column_of(block_row[0], k) for block_row in blocks]
            for q in gl.static_range(first, k):
                column = minus_multiple(column, columns[q], from_lane(columns[q][0], k, GROUP))
            scale = gl.rsqrt(pivot)
            columns += ([part * scale for part in column],)
            if k + 1 < GROUP:
                # Lane k + 1 holds all that its pivot needs, so the next rsqrt waits for one shuffle and no more.
                pivot = column_of(blocks[0][0], k + 1)
                for q in gl.static_range(first, k + 1):
                    pivot -= columns[q][0] * columns[q][0]
                pivots = gl.where(lane == k + 1, pivot, pivots)
                pivot = from_lane(pivot, k + 1, GROUP)
        blocks = subtract_strip(blocks, columns[first:])

    finished = ()
    for r in gl.static_range(len(blocks)):
        finished += (side_by_side([column[r][:, None] for column in columns]),)
    return finished, [block_row[1:] for block_row in blocks[1:]], pivots


@gluon.jit
def lower_triangle(block: gl.tensor) -> gl.tensor:
    GROUP: gl.constexpr = block.shape[1]
    rows = gl.arange(0, 32, BY_LANE) % GROUP
    return gl.where(gl.arange(0, GROUP, gl.SliceLayout(0, BY_ROW))[None, :] <= rows[:, None], block, 0.0)


@gluon.jit
def failing_minor(pivots: gl.tensor, rows: gl.tensor, n: gl.tensor) -> gl.tensor:
    """The 1-based order of each row whose pivot is not a finite, positive, normal number; otherwise NO_FAILURE."""
    passes = (pivots >= SMALLEST_NORMAL) & (pivots < INFINITY)
    return gl.where(passes | (rows >= n), NO_FAILURE, rows + 1)
