"""`reflect`:  M Mᵀ = L Lᵀ + σ V Vᵀ  for any n and k, where σ is 1 or -1. M may be L.

Each row of L makes one reflection, which is applied to the rows below it: see `reflection_sweep`. A lane owns a row,
with K of V's columns in registers. A wider V is taken in chunks of K. Up to n = 16, several matrices share a warp.
Beyond n = 32 the rows come in blocks, and the work in rounds:

    round      0    1    2
    block 0    D                    D: the block's diagonal tile, which makes 32 reflections
    block 1         R D             R: the reflections of the round before, applied to this block's rows
    block 2         R    R D

A round needs only the rounds before it. So either each round is a launch with a program for each block, or one program
does a matrix's rounds in turn.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.dependent_launch import follow_previous_launch, pdl_options
from triton_kernels.cholesky.lane_rows import load_fields, store_fields
from triton_kernels.cholesky.pivots import NO_FAILURE, is_positive_normal
from triton_kernels.cholesky.reflection_sweep import LANES, Reflections, Rows, Tile, sweep
from triton_kernels.cholesky.strided import pointers, store_tile


@triton.jit
def tile_at(
    L: tl.tensor, ell: tl.tuple, M: tl.tensor, m: tl.tuple, member: tl.tensor, own: tl.tensor, left: tl.tensor,
    width: tl.tensor, chunk: tl.tensor,
) -> Tile:  # fmt: skip
    left = tl.zeros_like(own) + left
    given, result = pointers(L, ell, member, own, left), pointers(M, m, member, own, left)
    return Tile(tl.where(chunk > 0, result, given), tl.where(chunk > 0, m[2], ell[2]), result, m[2], width, chunk)


@triton.jit
def report(
    INFO: tl.tensor, member: tl.tensor, batch: tl.tensor, row: tl.tensor, height: tl.tensor, failure: tl.tensor,
    round: tl.tensor,
) -> None:  # fmt: skip
    """The least `failure` among each matrix's lanes, unless an earlier round had one."""
    for bit in tl.static_range(5):
        failure = tl.minimum(failure, tl.gather(failure, tl.arange(0, LANES) ^ ((1 << bit) & (height - 1)), 0))
    speaks = (member < batch) & (row == 0)
    earlier = tl.load(INFO + member, speaks & (row < round), other=0)
    tl.store(INFO + member, tl.where(earlier != 0, earlier, tl.where(failure == NO_FAILURE, 0, failure)), speaks)


@triton.jit(
    do_not_specialize=[
        "L", "ell", "V", "v", "M", "m", "batch", "n", "k", "bits", "downdate", "first", "last", "share", "retries"
    ]
)  # fmt: skip
def reflect(
    L: tl.tensor, ell: tl.tuple, V: tl.tensor, v: tl.tuple, M: tl.tensor, m: tl.tuple, INFO: tl.tensor, KEPT: tl.tensor,
    LOW: tl.tensor, batch: tl.tensor, n: tl.tensor, k: tl.tensor, bits: tl.tensor, downdate: tl.tensor,
    first: tl.tensor, last: tl.tensor, share: tl.tensor, retries: tl.tensor, K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds `first` to `last` - 1. A block has 2 ** `bits` rows, and `share` programs deal out a matrix's blocks.

    KEPT is scratch that holds each row's `Rows` and `Reflections` between rounds, and LOW is as in `sweep`. With
    `retries`, only the members that `rotations` left with an `info` are updated.
    """
    FIELDS: tl.constexpr = 2 * K + 3
    dtype: tl.constexpr = M.dtype.element_ty
    follow_previous_launch(PDL)
    if KEPT is None:  # one block: these let the compiler drop the loops
        first, last, share = 0, 1, 1
    lane, height = tl.arange(0, LANES), 1 << bits
    member, row = ((tl.program_id(0) // share).to(tl.int64) * LANES + lane) >> bits, lane & (height - 1)
    size = tl.where(member < batch, n, 0)
    sign, zero = tl.full([LANES], 1 - 2 * downdate, dtype), tl.zeros([LANES], dtype)
    chunks = 1 if LOW is None else tl.cdiv(k, K)
    if tl.load(INFO + tl.program_id(0), retries != 0, other=1) == 0:  # `and` would load in any case
        return

    for round in range(first, last):
        for block in range(round + tl.program_id(0) % share, tl.cdiv(n, LANES) if round > 0 else 1, share):
            top, own = round * LANES, row + block * LANES
            live, failure = own < size, tl.full([LANES], NO_FAILURE, tl.int32)
            CARRIES = None if LOW is None else LOW + (member * n + own) * 2 * height
            for chunk in range(chunks):
                given = pointers(V, v, member, own, tl.zeros_like(own) + chunk * K)
                wanted = tl.where(round <= 1, tl.minimum(k - chunk * K, K), 0)  # later rounds read W from KEPT
                high = load_fields(given, v[2], tl.where(live, wanted, 0), K)
                rows, known = Rows(high, [zero for _ in high]), Reflections(zero, zero, zero)
                if KEPT is not None:
                    FIRST = KEPT + (member * chunks + chunk) * FIELDS * n
                    if round > 1:
                        kept = load_fields(FIRST + own * FIELDS, 1, tl.where(live, 2 * K, 0), 2 * K)
                        rows = Rows(kept[:K], kept[K:])
                    if round > 0:  # R in the diagram
                        made = load_fields(FIRST + (row + top - LANES) * FIELDS, 1, 0 * row + FIELDS, FIELDS)
                        tile = tile_at(L, ell, M, m, member, own, top - LANES, tl.where(live, LANES, 0), chunk)
                        by = Reflections(made[2 * K], made[2 * K + 1], made[2 * K + 2])
                        rows = sweep(tile, CARRIES, LANES, row, rows, made[:K], by, sign, False)[0]
                if block == round:  # D
                    count = tl.minimum(height, n - top)
                    tile = tile_at(L, ell, M, m, member, own, top, tl.where(live, count, 0), chunk)
                    rows, known, pivots = sweep(
                        tile, None if LOW is None else CARRIES + height, count, row, rows, rows.high, known, sign, True
                    )
                    # In an update a later chunk may still fill a row that vanishes.
                    judged = tl.where((downdate != 0) | (chunk == chunks - 1), size, 0)
                    failure = tl.where((own < judged) & ~is_positive_normal(pivots), own + 1, failure)
                if KEPT is not None:
                    fields = rows.high + rows.low + [known[field] for field in (0, 1, 2)]
                    store_fields(FIRST + own * FIELDS, live, fields)
                tl.debug_barrier()  # orders these stores before the next chunk's or round's loads

            if block == round:
                report(INFO, member, batch, row, height, failure, round)
            if KEPT is not None and round > 0:  # the zeros above the diagonal
                mirror = lane + top - LANES, lane + block * LANES
                store_tile(M, m, tl.program_id(0) // share, n, mirror[0], mirror[1], tl.zeros([LANES, LANES], dtype))


def launch_reflections(
    L: torch.Tensor, V: torch.Tensor, M: torch.Tensor, info: torch.Tensor, downdate: bool, *, spread: bool,
    pdl: bool, retries: bool = False,
) -> list[Launch]:  # fmt: skip
    """`spread` asks for a launch for each round. For `retries`, see the kernel."""
    batch, n, k = V.shape
    width = next(width for width in (1, 4, 8, 12, 16) if k <= width or width == 16)
    height = next(height for height in (4, 8, 16, 32) if n <= height or height == 32)
    chunks, blocks = max(1, triton.cdiv(k, width)), triton.cdiv(n, LANES.value)
    kept = L.new_empty(batch, chunks, n, 2 * width + 3) if blocks > 1 else None
    low = L.new_empty(batch, n, 2 * height) if chunks > 1 else None
    arguments = dict(L=L, ell=L.stride(), V=V, v=V.stride(), M=M, m=M.stride(), INFO=info, KEPT=kept, LOW=low)
    arguments |= dict(batch=batch, n=n, k=k, bits=height.bit_length() - 1, downdate=int(downdate), retries=int(retries))
    arguments, warps = arguments | pdl_options(pdl), triton.cdiv(batch * height, LANES.value)

    def rounds(first: int, last: int, share: int) -> Launch:
        return reflect, warps * share, arguments | dict(first=first, last=last, share=share, K=width, num_warps=1)

    if not spread or blocks <= 2:
        return [rounds(0, blocks, 1)]
    return [rounds(0, 1, 1), *(rounds(each, each + 1, blocks - each) for each in range(1, blocks))]
