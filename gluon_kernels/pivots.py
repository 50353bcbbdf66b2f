"""The pivot loop, on blocks that stay in registers.

A block has G columns and one row a lane. Each group of G lanes works on a matrix of its own:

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

from gluon_kernels.registers import BY_LANE, BY_ROW, as_rows, by_row, column_of, from_lane, side_by_side

STRIP = gl.constexpr(4)  # columns that are factored between two exchanges
SPAN = gl.constexpr(8)  # columns that `solve_rows` finishes together
INFINITY = gl.constexpr(float("inf"))
NO_FAILURE = gl.constexpr(2**31 - 1)


@gluon.jit
def rough_rsqrt(x: gl.tensor) -> gl.tensor:
    """For float64, to about 20 bits."""
    return gl.inline_asm_elementwise("rsqrt.approx.ftz.f64 $0, $1;", "=d,d", [x], gl.float64, True, 1)


@gluon.jit
def rsqrt(x: gl.tensor) -> gl.tensor:
    """libdevice's float64 version branches for values that no pivot may have, which stops the compiler from
    overlapping it with other work. One third-order step from the estimate is good to about an ulp.
    """
    if x.dtype == gl.float64:
        estimate = rough_rsqrt(x)
        miss = 1.0 - x * estimate * estimate
        return estimate + estimate * miss * (0.5 + 0.375 * miss)
    else:
        return gl.rsqrt(x)


@gluon.jit
def minus_multiple(column: gl.tuple, other: gl.tuple, multiplier: gl.tensor) -> gl.tuple:
    """column - other x multiplier, for columns that are tuples of registers."""
    difference: gl.tuple = ()
    for r in gl.static_range(len(column)):
        difference += (column[r] - other[r] * multiplier,)
    return difference


@gluon.jit
def factor_strip(corner: gl.tuple, own: gl.tuple) -> gl.tuple:
    """Four columns of L, and their pivots. `own[q]` is column q, with a part for each of this lane's rows.

    Every lane has a copy of the strip's 4 x 4 `corner`, and factors it for itself as four more rows on top of its
    own. From one pivot to the next there is then a rsqrt, a product and an FMA, and no word from another lane.
    """
    strip: gl.tuple = ()
    pivots: gl.tuple = ()
    for q in gl.static_range(STRIP):
        column = corner[q] + own[q]
        for earlier in gl.static_range(q):
            column = minus_multiple(column, strip[earlier], strip[earlier][q])
        scale = rsqrt(column[q])
        pivots += (column[q],)
        strip += ([part * scale for part in column],)
    return [column[STRIP:] for column in strip], pivots


@gluon.jit
def minus_products(block: gl.tensor, columns: gl.tuple, rows: gl.tuple) -> gl.tensor:
    for q in gl.static_range(STRIP):
        block -= columns[q][:, None] * rows[q]
    return block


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
            block_row += (minus_products(blocks[r][c], [column[r] for column in strip], rows[c]),)
        updated += (block_row,)
    return updated


@gluon.jit
def factor_block_column(blocks: gl.tuple) -> gl.tuple:
    """L11 := chol(A11),  L21 := A21 L11⁻ᵀ,  A22 := A22 - L21 L21ᵀ,  in one warp, where A11 is the first block.

    `blocks[r][c]`, c <= r, is a lower triangle of blocks. Returns the finished block column, what is left
    of the triangle, and the pivots: lane k of a group gets pivot k.
    """
    GROUP: gl.constexpr = blocks[0][0].shape[1]
    lane = gl.arange(0, 32, BY_LANE) % GROUP
    pivots = gl.full([32], 0, blocks[0][0].dtype, BY_LANE)
    columns: gl.tuple = ()
    for first in gl.static_range(0, GROUP, STRIP):
        own: gl.tuple = ()
        for k in gl.static_range(first, first + STRIP):
            own += ([column_of(block_row[0], k) for block_row in blocks],)
        corner = [[from_lane(column[0], first + row, GROUP) for row in (0, 1, 2, 3)] for column in own]
        strip, strip_pivots = factor_strip(corner, own)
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
    columns = gl.arange(0, 32, gl.SliceLayout(0, by_row(lower.shape[0])))[None, :]
    return gl.where(columns == 31, rsqrt(pivots)[:, None], lower)


@gluon.jit
def solve_rows(block: gl.tensor, transposed: gl.shared_memory_descriptor, rounding: gl.constexpr = None) -> gl.tensor:
    """block L⁻ᵀ, given the transpose of what `for_solving` makes of L. `rounding` is a dtype that each entry must fit.

    Substitution is as accurate for an ill-conditioned triangle as for any other; multiplying by an inverse is not.
    It finishes eight columns at a time: in any other order the assembler loads multipliers early, and spills them.
    """
    layout: gl.constexpr = by_row(block.shape[0])
    columns: gl.tuple = ()
    for first in gl.static_range(0, 32, SPAN):
        span = side_by_side([column_of(block, first + c)[:, None] for c in (0, 1, 2, 3, 4, 5, 6, 7)])
        multipliers = transposed.slice(first, SPAN, 1)
        reciprocals, _ = gl.broadcast(multipliers.slice(31, 1).load(layout), span)
        for k in gl.static_range(first + SPAN):
            if k >= first:
                column = column_of(span, k - first) * column_of(reciprocals, k - first)
                if rounding is not None:
                    column = column.to(rounding).to(block.dtype)
                columns += (column[:, None],)
            span -= columns[k] * multipliers.slice(k, 1).load(layout)
    return side_by_side(columns)


@gluon.jit
def lower_triangle(block: gl.tensor) -> gl.tensor:
    GROUP: gl.constexpr = block.shape[1]
    rows = gl.arange(0, 32, BY_LANE) % GROUP
    return gl.where(gl.arange(0, GROUP, gl.SliceLayout(0, BY_ROW))[None, :] <= rows[:, None], block, 0.0)


@gluon.jit
def failing_minor(pivots: gl.tensor, rows: gl.tensor, n: gl.tensor) -> gl.tensor:
    """The 1-based order of each row whose pivot is not a finite, positive, normal number; otherwise NO_FAILURE."""
    smallest: gl.constexpr = 2.0**-1022 if pivots.dtype == gl.float64 else 2.0**-126
    passes = (pivots >= gl.full(pivots.shape, smallest, pivots.dtype, pivots.type.layout)) & (pivots < INFINITY)
    return gl.where(passes | (rows >= n), NO_FAILURE, rows + 1)
