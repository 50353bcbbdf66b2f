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
SPAN = gl.constexpr(8)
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
    rows: gl.tuple = ()
    for c in gl.static_range(len(blocks)):
        rows += (as_rows([column[c] for column in strip], blocks[0][0].shape[1]),)
    updated: gl.tuple = ()
    for r in gl.static_range(len(blocks)):
        block_row: gl.tuple = ()
        for c in gl.static_range(r + 1):
            block = blocks[r][c]
            for q in gl.static_range(STRIP):
                block -= strip[q][r][:, None] * rows[c][q]
            block_row += (block,)
        updated += (block_row,)
    return updated


@gluon.jit
def minus_multiple(column: gl.tuple, other: gl.tuple, multiplier: gl.tensor) -> gl.tuple:
    difference: gl.tuple = ()
    for r in gl.static_range(len(column)):
        difference += (column[r] - other[r] * multiplier,)
    return difference


@gluon.jit
def factor_strip(blocks: gl.tuple, first: gl.constexpr) -> gl.tuple:
    """Columns `first` to `first` + 3 of L, each as a tuple with a part for every block row, and their pivots.

    Every lane fetches the strip's 4 x 4 corner and factors it for itself, as four more rows on top of its own.
    From one pivot to the next there is then a rsqrt, a product and an FMA, and no shuffle.
    """
    GROUP: gl.constexpr = blocks[0][0].shape[1]
    strip: gl.tuple = ()
    pivots: gl.tuple = ()
    for q in gl.static_range(STRIP):
        own = [column_of(block_row[0], first + q) for block_row in blocks]
        column = [from_lane(own[0], first + row, GROUP) for row in (0, 1, 2, 3)] + own
        for earlier in gl.static_range(q):
            column = minus_multiple(column, strip[earlier], strip[earlier][q])
        scale = gl.rsqrt(column[q])
        pivots += (column[q],)
        strip += ([part * scale for part in column],)
    return [column[STRIP:] for column in strip], pivots


@gluon.jit
def factor_block_column(blocks: gl.tuple) -> gl.tuple:
    """L11 := chol(A11),  L21 := A21 L11⁻ᵀ,  A22 := A22 - L21 L21ᵀ,  where A11 is the first block.

    `blocks[r][c]`, c <= r, is a lower triangle of blocks. Returns the finished block column, what is left
    of the triangle, and the pivots: lane k of a group gets pivot k.
    """
    GROUP: gl.constexpr = blocks[0][0].shape[1]
    lane = gl.arange(0, 32, BY_LANE) % GROUP
    pivots = gl.full([32], 0, blocks[0][0].dtype, BY_LANE)
    columns: gl.tuple = ()
    for first in gl.static_range(0, GROUP, STRIP):
        strip, strip_pivots = factor_strip(blocks, first)
        blocks = subtract_strip(blocks, strip)
        columns += strip
        for q in gl.static_range(STRIP):
            pivots = gl.where(lane == first + q, strip_pivots[q], pivots)

    finished: gl.tuple = ()
    for r in gl.static_range(len(blocks)):
        finished += (side_by_side([column[r][:, None] for column in columns]),)
    return finished, [block_row[1:] for block_row in blocks[1:]], pivots


@gluon.jit
def for_solving(lower: gl.tensor, pivots: gl.tensor) -> gl.tensor:
    """A finished diagonal block as `solve_rows` takes it: the last column holds the reciprocals of the diagonal."""
    columns = gl.arange(0, 32, gl.SliceLayout(0, BY_ROW))[None, :]
    return gl.where(columns == 31, gl.rsqrt(pivots)[:, None], lower)


@gluon.jit
def solve_rows(block: gl.tensor, lower: gl.tensor) -> gl.tensor:
    """block lower⁻ᵀ, for one matrix that has the whole warp.

    Substitution is as accurate for an ill-conditioned triangle as for any other; multiplying by an inverse is not.
    It finishes eight columns at a time: in any other order the assembler loads multipliers early, and spills them.
    """
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    transposed = gl.allocate_shared_memory(lower.dtype, [32, 32], unswizzled, gl.permute(lower, [1, 0]))
    columns: gl.tuple = ()
    for first in gl.static_range(0, 32, SPAN):
        span = side_by_side([column_of(block, first + c)[:, None] for c in (0, 1, 2, 3, 4, 5, 6, 7)])
        multipliers = transposed.slice(first, SPAN, 1)
        reciprocals, _ = gl.broadcast(multipliers.slice(31, 1).load(BY_ROW), span)
        for k in gl.static_range(first + SPAN):
            if k >= first:
                columns += ((column_of(span, k - first) * column_of(reciprocals, k - first))[:, None],)
            span -= columns[k] * multipliers.slice(k, 1).load(BY_ROW)
    return side_by_side(columns)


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
