"""`one_q4_128`: a CTA of four warps owns a whole matrix of n <= 128, one row a lane.

For each block column c of 32, from the left,

    A[:,c] := A[:,c] - Σ L[:,k] L[c,k]ᵀ        on tensor cores, from a shadow that stays in shared memory
    L[:,c] := A[:,c] L[c,c]⁻ᵀ                  in the same pivot loop that factors A[c,c]: see `tall`

There is no scratch, and nothing waits for another CTA. A block column is read before it is written, so the factor
may replace the source.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels import Launch
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.compat import reinterpret
from gluon_kernels.pivots import NO_FAILURE, failing_minor
from gluon_kernels.shadow import SWIZZLED, TILE, reciprocal, scale_for, split_into, split_product
from gluon_kernels.strided import Strides, coalesced, indices, inside, offsets, strides_of
from gluon_kernels.tall import HEIGHT, MMA, ROWS, WARPS, factor_tall, relayout


@gluon.jit
def locate(strides: Strides, n: gl.tensor, c: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """Block column c: offsets, which of them are inside the matrix, and which are in or below the diagonal tile."""
    rows, columns = indices(HEIGHT, TILE, layout)
    columns += c * TILE
    return offsets(strides, gl.program_id(0), rows, columns), inside(strides, rows, columns, n), rows >= c * TILE


@gluon.jit
def load_block_column(SOURCE: gl.tensor, strides: Strides, n: gl.tensor, c: gl.tensor) -> gl.tensor:
    where, mask, lower = locate(strides, n, c, MMA)
    return gl.load(SOURCE + where, mask & lower, other=0.0)


@gluon.jit(do_not_specialize=["source", "factor", "n"])
def one_q4_128(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, INFO: gl.tensor, n: gl.tensor,
    CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    follow_previous_launch(CHAINED)
    rows = gl.arange(0, HEIGHT, gl.SliceLayout(1, ROWS))
    diagonal = gl.load(SOURCE + offsets(source, gl.program_id(0), rows, rows), rows < n, other=1.0)
    upcoming = load_block_column(SOURCE, source, n, gl.to_tensor(0))
    unscale = reciprocal(scale_for(diagonal))
    scales = gl.allocate_shared_memory(gl.float32, [HEIGHT], gl.SwizzledSharedLayout(1, 1, 1, [0]), scale_for(diagonal))
    scales_by_tile = reinterpret(scales, gl.float32, [WARPS, TILE], scales.layout)
    shadow = gl.allocate_shared_memory(gl.float16, [2 * (WARPS - 1), HEIGHT, TILE], SWIZZLED)
    tiles = reinterpret(shadow, gl.float16, [2 * (WARPS - 1) * WARPS, TILE, TILE], SWIZZLED)
    failure = gl.full([HEIGHT], NO_FAILURE, gl.int32, gl.SliceLayout(1, ROWS))

    for c in range(gl.cdiv(n, TILE)):
        block = upcoming * scales.load(gl.SliceLayout(1, MMA))[:, None]
        block *= scales_by_tile.index(c).load(gl.SliceLayout(0, MMA))[None, :]
        for k in range(c):
            left = [shadow.index(2 * k + part) for part in (0, 1)]
            block -= split_product(left, [tiles.index((2 * k + part) * WARPS + c) for part in (0, 1)], MMA)
        upcoming = load_block_column(SOURCE, source, n, c + 1)  # travels during the pivot loop

        finished, pivots = factor_tall(relayout(block, ROWS, False), c)
        failure = gl.where(rows // TILE == c, failing_minor(pivots * unscale * unscale, rows, n), failure)
        if (c + 1) * TILE < n:
            split_into((shadow.index(2 * c), shadow.index(2 * c + 1)), finished)

        columns = c * TILE + gl.arange(0, TILE, gl.SliceLayout(0, ROWS))
        finished = gl.where(columns[None, :] <= rows[:, None], finished * unscale[:, None], 0.0)
        layout: gl.constexpr = coalesced(HEIGHT, TILE, factor.lines_are_columns, factor.vector)
        where, mask, _ = locate(factor, n, c, layout)
        gl.store(FACTOR + where, relayout(finished, layout, factor.lines_are_columns), mask)

    first_failure = gl.min(failure, 0)
    gl.store(INFO + gl.program_id(0), gl.where(first_failure == NO_FAILURE, 0, first_failure))


def launch_cta_local(source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, chained: bool) -> Launch:
    """Factor a batch of n <= 128."""
    batch, n, _ = source.shape
    arguments = dict(SOURCE=source, source=strides_of(source), FACTOR=factor, factor=strides_of(factor), INFO=info)
    return one_q4_128, batch, arguments | dict(n=n, num_warps=WARPS.value, maxnreg=168) | chaining(chained)
