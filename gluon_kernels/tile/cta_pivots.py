"""The pivot loop for a block column, 32 wide, in a CTA with one row a lane.

In block column c, warp c holds the diagonal tile, and passes what the others need of it through shared memory. The
warps above it run the same instructions on entries that are never kept.

    warp 0     L00
    warp 1     L10  L11
    warp 2     L20  L21  L22
    warp 3     L30  L31  L32  L33
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.compat import barrier, reinterpret
from gluon_kernels.tile.pivots import STRIP, factor_strip, minus_multiple, minus_strip, with_pivots
from gluon_kernels.tile.products import TILE
from gluon_kernels.tile.registers import UNSWIZZLED, by_row, column_of, four_rows, side_by_side
from gluon_kernels.tile.roots import root
from gluon_kernels.tile.strided import Strides, offsets


@gluon.jit
def four_columns(block: gl.tensor, first: gl.constexpr) -> gl.tuple:
    return [column_of(block, first + q) for q in (0, 1, 2, 3)]


@gluon.jit
def write_columns(exchange: gl.shared_memory_descriptor, columns: gl.tuple) -> None:
    exchange.store(side_by_side([column[:, None] for column in columns]))


@gluon.jit
def read_from_warp(exchange: gl.shared_memory_descriptor, c: gl.tensor) -> gl.tuple:
    """Give every lane the four columns that warp c wrote, each as a row. The compiler adds the barrier."""
    HEIGHT: gl.constexpr = exchange.shape[0]
    WARPS: gl.constexpr = HEIGHT // 32
    copied: gl.constexpr = gl.BlockedLayout([1, TILE, STRIP], [32, 1, 1], [WARPS, 1, 1], [2, 1, 0])
    part = reinterpret(exchange, exchange.dtype, [WARPS, TILE, STRIP], UNSWIZZLED).index(c)
    strip = part.load(gl.SliceLayout(0, copied))[None, :, :]
    copies, _ = gl.broadcast(strip, gl.zeros([HEIGHT, TILE, STRIP], exchange.dtype, copied))
    return four_rows(copies)


@gluon.jit
def corner_minus_strip(corner: gl.tuple, beside: gl.tuple) -> gl.tuple:
    """corner - beside besideᵀ, for 4 x 4 matrices of which every lane has a copy."""
    for r in gl.static_range(STRIP):
        corner = [minus_multiple(corner[q], beside[r], beside[r][q]) for q in (0, 1, 2, 3)]
    return corner


@gluon.jit
def factor_in_cta(block: gl.tensor, c: gl.tensor) -> gl.tuple:
    """Block column c of L. In warp c, lane k also gets pivot k.

    A finished strip and the next strip's 4 x 4 corner are exchanged together, so there is one barrier for four pivots.
    That corner still lacks the strip's update, which every lane makes for itself.
    """
    HEIGHT: gl.constexpr = block.shape[0]
    # The buffers alternate, so that an exchange's barrier also ends the reads of the one before.
    corners = [gl.allocate_shared_memory(block.dtype, [HEIGHT, STRIP], UNSWIZZLED) for _ in (0, 1)]
    strips = [gl.allocate_shared_memory(block.dtype, [HEIGHT, STRIP], UNSWIZZLED) for _ in (0, 1)]
    lane = gl.arange(0, HEIGHT, gl.SliceLayout(1, by_row(HEIGHT))) % TILE
    pivots = column_of(block, 0)
    columns: gl.tuple = ()
    later, partial = block, gl.zeros_like(block)  # see `minus_strip`
    write_columns(corners[0], four_columns(block, 0))
    corner = [four_columns(row, 0) for row in read_from_warp(corners[0], c)]
    for after in gl.static_range(STRIP, TILE + 1, STRIP):
        own = [(column,) for column in four_columns(block, after - STRIP)]
        parts, strip_pivots = factor_strip(corner, own, EXACT=False)
        strip = [column[0] for column in parts]
        if after < TILE:
            write_columns(corners[after // STRIP % 2], four_columns(later - partial, after))
            write_columns(strips[after // STRIP % 2], strip)
            corner = [four_columns(row, after) for row in read_from_warp(corners[after // STRIP % 2], c)]
            multipliers = read_from_warp(strips[after // STRIP % 2], c)
            corner = corner_minus_strip(corner, [four_columns(row, after) for row in multipliers])
            block, later, partial = minus_strip(later, partial, strip, multipliers, after - STRIP)
        columns += strip
        pivots = with_pivots(pivots, strip_pivots, lane, after - STRIP)
    return side_by_side([column[:, None] for column in columns]), pivots


@gluon.jit
def store_roots(
    FACTOR: gl.tensor, strides: Strides, member: gl.tensor, rows: gl.tensor, size: gl.tensor, pivots: gl.tensor
) -> None:
    """Overwrite the diagonal that was stored with the block columns, which is only right to about an ulp."""
    barrier()  # orders those stores, which other lanes made, before this one
    gl.store(FACTOR + offsets(strides, member, rows, rows), root(pivots), rows < size)
