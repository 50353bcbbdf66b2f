"""`complex_panel`: factor complex matrices of any order in one launch, one warp a 32 x 32 tile.

The owner of tile (i, j) computes

    update      A[i,j] := A[i,j] - Σ L[i,k] L[j,k]ᴴ                 on tensor cores, with `mma_v2`
    factor      L[j,j] := chol(A[j,j])                              if i = j
    solve       L[i,j] := A[i,j] L[j,j]⁻ᴴ                           otherwise

It waits for tiles (i, k), (j, k) and (j, j), which hold earlier tickets (see `schedule`). This is `ryuko_panel` at its
plainest: there is no mail and no packed copy, and operands come from the factor itself (see `complex_products`).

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
from gluon_kernels.tile.complex_pivots import factor_block_column, finished_diagonal, for_solving, solve_rows
from gluon_kernels.tile.complex_products import TileRow, updated
from gluon_kernels.tile.pairs import IN_SECTORS, Matrix, load_tile, member_of, pointers_to, store_tile
from gluon_kernels.tile.products import TILE
from gluon_kernels.tile.registers import BY_LANE


@gluon.jit
def solve(tile: gl.tuple, L: Matrix, PROGRESS: gl.tensor, j: gl.tensor) -> gl.tuple:
    """tile L[j,j]⁻ᴴ"""
    wait_for(PROGRESS, j, j, j, MAILED=False)
    rows = j * TILE + gl.arange(0, TILE, BY_LANE)
    diagonal, l_jj = gl.load(pointers_to(L, rows, rows)), load_tile(L, j, j, 1, IN_SECTORS)
    reciprocals = (1.0 / diagonal.to(gl.float64)).to(diagonal.dtype)  # `/` is exact only in float64
    transposed, scales = for_solving(l_jj, (reciprocals,))
    return solve_rows(tile, transposed, scales)


@gluon.jit(do_not_specialize=["SOURCE", "source", "FACTOR", "factor", "sign", "batch", "interleaved", "n"])
def complex_panel(
    SOURCE: gl.tensor, source: gl.tuple, FACTOR: gl.tensor, factor: gl.tuple, FLAGS: gl.tensor, sign: gl.tensor,
    batch: gl.tensor, interleaved: gl.tensor, n: gl.tensor, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """FLAGS are zeros: the tickets' counter, and then one for each tile row. `sign` is as in `complex_local`."""
    follow_previous_launch(PDL)
    member, number = draw_ticket(FLAGS, batch, interleaved)
    i, j = tile_at(number, gl.to_tensor(0), gl.cdiv(n, TILE))
    PROGRESS = FLAGS + (1 + member.to(gl.int64) * gl.cdiv(n, TILE)) * COUNTER_STRIDE
    A, L = member_of(SOURCE, source, member, n, n), member_of(FACTOR, factor, member, n, n)

    tile = updated(A, sign, TileRow(L, i, i), TileRow(L, j, j), 1, PROGRESS, gl.to_tensor(0))
    if i == j:
        column, _, pivots = factor_block_column(((tile,),))  # a triangle of one block
        real, imaginary = finished_diagonal(column[0], pivots)
    else:
        real, imaginary = solve(tile, L, PROGRESS, j)
    store_tile(L, i, j, (real, imaginary))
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
