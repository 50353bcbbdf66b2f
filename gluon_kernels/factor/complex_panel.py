"""`complex_panel`: factor complex matrices of any order in one launch, one warp a 32 x 32 tile.

The owner of tile (i, j) computes

    update      A[i,j] := A[i,j] - Σ L[i,k] L[j,k]ᴴ                 on tensor cores, with `mma_v2`
    factor      L[j,j] := chol(A[j,j])                              if i = j
    solve       L[i,j] := A[i,j] L[j,j]⁻ᴴ                           otherwise

It waits for tiles (i, k), (j, k) and (j, j), which hold earlier tickets (see `schedule`). This is `ryuko_panel` at its
plainest: there is no mail and no packed copy, and operands go from the factor straight to registers. Eight rows by four
columns make one access, which fills whole sectors whichever way the matrix lies.

Each warp reads just the part of A that it overwrites, so the factor may replace the source. It writes neither `info`
nor the zeros above the diagonal.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.launch import Launch
from gluon_kernels.sync.dependent_launch import follow_previous_launch, pdl_options
from gluon_kernels.sync.schedule import COUNTER_STRIDE, draw_ticket, publish, tile_at, tiles_in_panel, wait_for
from gluon_kernels.tile.complex_pivots import factor_block_column, finished_diagonal, solve_rows
from gluon_kernels.tile.long_sums import compensated
from gluon_kernels.tile.pairs import load_pairs, store_pairs
from gluon_kernels.tile.products import TILE, mma_layout, product_of_registers
from gluon_kernels.tile.registers import BY_LANE, BY_ROW, UNSWIZZLED
from gluon_kernels.tile.strided import entries, indices

STEP = gl.constexpr(8)  # complex columns in one product, whose depth is their real and then their imaginary parts
IN_SECTORS = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [1, 1], [1, 0]))


@gluon.jit
def locate(
    BASE: gl.tensor,
    strides: gl.tuple,
    member: gl.tensor,
    n: gl.tensor,
    i: gl.tensor,
    j: gl.tensor,
    layout: gl.constexpr,
) -> gl.tuple:
    rows, columns = indices(TILE, TILE, layout)
    corner = entries(BASE, strides, member, i * TILE, j * TILE)
    return entries(corner, strides, 0 * member, rows, columns), (rows < n - i * TILE) & (columns < n - j * TILE)


@gluon.jit
def first_half(block: gl.tensor) -> gl.tensor:
    """Of [32, 2 STEP]. Emits no instruction."""
    return gl.split(gl.permute(gl.reshape(block, [TILE, 2, STEP]), [0, 2, 1]))[0]


@gluon.jit
def as_halves(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return gl.reshape(gl.permute(gl.join(first, second), [0, 2, 1]), [TILE, 2 * STEP])


@gluon.jit
def operand_pointers(
    FACTOR: gl.tensor, factor: gl.tuple, member: gl.tensor, n: gl.tensor, rows: gl.tensor, columns: gl.tensor
) -> gl.tensor:
    """For the first step. Rows past n repeat the last one."""
    rows, columns = gl.broadcast(rows, columns)
    return entries(FACTOR, factor, member, gl.minimum(first_half(rows), n - 1), first_half(columns))


@gluon.jit
def update(
    tile: gl.tuple, FACTOR: gl.tensor, factor: gl.tuple, PROGRESS: gl.tensor, member: gl.tensor, n: gl.tensor,
    i: gl.tensor, j: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """tile - Σ L[i,k] L[j,k]ᴴ, by the two real products of `complex_pivots`."""
    MMA: gl.constexpr = tile[0].type.layout
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 1)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 1)
    rows, columns = indices(TILE, 2 * STEP, LEFT)
    L_I = operand_pointers(FACTOR, factor, member, n, i * TILE + rows, columns)
    columns, rows = indices(2 * STEP, TILE, RIGHT)
    columns, rows = [gl.permute(each, [1, 0]) for each in gl.broadcast(columns, rows)]
    L_J = operand_pointers(FACTOR, factor, member, n, j * TILE + rows, columns)

    real, imaginary = tile
    real_carry, imaginary_carry, published = gl.zeros_like(real), gl.zeros_like(real), 0 * j
    for column in range(0, j * TILE, STEP):
        if column // TILE >= published:
            published = wait_for(PROGRESS, i, j, column // TILE, MAILED=False)
        ahead = factor[2].to(gl.int64) * column
        l_ik, l_jk = load_pairs(L_I + ahead, None), load_pairs(L_J + ahead, None)
        right = gl.convert_layout(gl.permute(as_halves(l_jk[0], l_jk[1]), [1, 0]), RIGHT, assert_trivial=True)
        real, real_carry = minus_step(real, real_carry, as_halves(l_ik[0], l_ik[1]), right)
        imaginary, imaginary_carry = minus_step(imaginary, imaginary_carry, as_halves(l_ik[1], l_ik[0] * -1.0), right)
    return real, imaginary


@gluon.jit
def minus_step(total: gl.tensor, carry: gl.tensor, left: gl.tensor, right: gl.tensor) -> gl.tuple:
    """total - left @ right. Only float32 needs the carry: see `long_sums`."""
    left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, 1), assert_trivial=True)
    if total.dtype == gl.float64:
        return product_of_registers(left * -1.0, right, total), carry
    else:
        return compensated(total, product_of_registers(left, right, carry))


@gluon.jit
def solve(
    tile: gl.tuple, FACTOR: gl.tensor, factor: gl.tuple, PROGRESS: gl.tensor, member: gl.tensor, n: gl.tensor,
    j: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """tile L[j,j]⁻ᴴ"""
    dtype: gl.constexpr = tile[0].dtype
    wait_for(PROGRESS, j, j, j, MAILED=False)
    where, _ = locate(FACTOR, factor, member, n, j, j, IN_SECTORS)
    rows = j * TILE + gl.arange(0, TILE, BY_LANE)
    diagonal = gl.load(entries(FACTOR, factor, member, rows, rows))
    transposed = [
        gl.allocate_shared_memory(dtype, [TILE, TILE], UNSWIZZLED, gl.permute(part, [1, 0]))
        for part in load_pairs(where, None)
    ]
    reciprocals = gl.reshape((1.0 / diagonal.to(gl.float64)).to(dtype), [1, TILE])  # `/` is exact only in float64
    return solve_rows(tile, transposed, gl.allocate_shared_memory(dtype, [1, TILE], UNSWIZZLED, reciprocals))


@gluon.jit(do_not_specialize=["SOURCE", "source", "FACTOR", "factor", "sign", "batch", "interleaved", "n"])
def complex_panel(
    SOURCE: gl.tensor, source: gl.tuple, FACTOR: gl.tensor, factor: gl.tuple, FLAGS: gl.tensor, sign: gl.tensor,
    batch: gl.tensor, interleaved: gl.tensor, n: gl.tensor, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """FLAGS are zeros: the tickets' counter, and then one for each tile row. `sign` is as in `complex_local`."""
    follow_previous_launch(PDL)
    dtype: gl.constexpr = SOURCE.dtype.element_ty
    MMA: gl.constexpr = mma_layout(dtype, 1, 1)
    member, number = draw_ticket(FLAGS, batch, interleaved)
    i, j = tile_at(number, gl.to_tensor(0), gl.cdiv(n, TILE))
    PROGRESS = FLAGS + (1 + member.to(gl.int64) * gl.cdiv(n, TILE)) * COUNTER_STRIDE

    total = gl.zeros([TILE, TILE], dtype, MMA), gl.zeros([TILE, TILE], dtype, MMA)
    if dtype == gl.float64:  # A comes in last: see `minus_product`
        total = update(total, FACTOR, factor, PROGRESS, member, n, i, j)
    where, mask = locate(SOURCE, source, member, n, i, j, MMA)
    given = load_pairs(where, mask)
    total = total[0] + given[0], total[1] + given[1] * sign
    if dtype == gl.float32:
        total = update(total, FACTOR, factor, PROGRESS, member, n, i, j)

    tile = [gl.convert_layout(part, BY_ROW) for part in total]
    if i == j:
        column, _, pivots = factor_block_column(((tile,),))  # a triangle of one block
        real, imaginary = finished_diagonal(column[0], pivots)
    else:
        real, imaginary = solve(tile, FACTOR, factor, PROGRESS, member, n, j)
    where, mask = locate(FACTOR, factor, member, n, i, j, IN_SECTORS)
    store_pairs(where, gl.convert_layout(real, IN_SECTORS), gl.convert_layout(imaginary, IN_SECTORS), mask)
    publish(PROGRESS, i, j)


def flags_for(batch: int, n: int) -> int:
    return (1 + batch * triton.cdiv(n, TILE.value)) * COUNTER_STRIDE.value


def launch_complex_panel(
    source: torch.Tensor, factor: torch.Tensor, flags: torch.Tensor, interleaved: int, pdl: bool
) -> Launch:
    (batch, n, _), sign = source.shape, 1 if source.is_conj() == factor.is_conj() else -1
    matrices = dict(SOURCE=source.real, source=source.real.stride(), FACTOR=factor.real, factor=factor.real.stride())
    numbers = dict(FLAGS=flags, sign=sign, batch=batch, interleaved=min(interleaved, batch), n=n, num_warps=1)
    tiles = triton.cdiv(n, TILE.value)
    return complex_panel, batch * tiles_in_panel(tiles, tiles), matrices | numbers | pdl_options(pdl)
