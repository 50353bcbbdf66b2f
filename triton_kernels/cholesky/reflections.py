"""`reflect`:  M Mᵀ = L Lᵀ + σ V Vᵀ  for any n and k, where σ is 1 or -1. M may be L.

W starts as V. Step j turns row j of [L W] into (r, 0, ..., 0), and does the same to the rows below. With x = L[j,j],
taken as positive, and w = W[j]:

    r = √(x² + σ w·w)
    M[i,j] := L[i,j] + (σ W[i]·w - L[i,j] (r - x)) / r
    W[i] := W[i] - w (L[i,j] + M[i,j]) / (r + x)

For σ = 1 that is orthogonal, so L may be singular. For σ = -1 the last line uses the new M, which keeps it stable.
Both lines add a correction to the old value. So a long series of small updates rounds each entry once for each.

A lane owns a row, with K of W's columns in registers. A wider V is taken in chunks of K. Up to n = 16, several
matrices share a warp. Beyond n = 32 the rows come in blocks, and the work in rounds:

    round      0    1    2
    block 0    D                    D: the block's diagonal tile, which makes 32 reflections
    block 1         R D             R: the reflections of the round before, on the tile left of that round's
    block 2         R    R D

A round needs only the rounds before it. So either each round is a launch with a program for each block, or one program
does a matrix's rounds in turn.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.dependent_launch import follow_previous_launch, pdl_options
from triton_kernels.cholesky.lane_rows import as_strip, four_columns
from triton_kernels.cholesky.panel import INFINITY, NO_FAILURE, is_positive_normal
from triton_kernels.cholesky.rounding import over_root, root_of
from triton_kernels.cholesky.strided import pointers, store_tile
from triton_kernels.cholesky.update import compensated

LANES = tl.constexpr(32)


class Reflections(NamedTuple):
    """Each is zero for a row whose r vanishes, which leaves everything as it is."""

    growth: tl.tensor  # r - x
    over_r: tl.tensor
    over_sum: tl.tensor  # 1 / (r + x), with the sign that L[j,j] had


class Rows(NamedTuple):
    """What a warp holds of W. The true value is `high` - `low`. Four steps change only `low`, and then `settled`."""

    high: tl.tuple
    low: tl.tuple


class Tile(NamedTuple):
    """For each lane, its row of a tile."""

    SOURCE: tl.tensor  # in L, or for a later chunk in M
    source_step: tl.tensor
    M: tl.tensor
    m_step: tl.tensor
    width: tl.tensor  # 0 for a lane without a row
    chunk: tl.tensor


@triton.jit
def inner(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """In halves, which rounds less and is quicker than one chain."""
    HALF: tl.constexpr = len(left) // 2
    if HALF == 0:
        return left[0] * right[0]
    else:
        return inner(left[:HALF], right[:HALF]) + inner(left[HALF:], right[HALF:])


@triton.jit
def one_over(positive: tl.tensor) -> tl.tensor:
    """As accurate as a `quotient`, by one step of Newton's method, and in float32 without that one's branch."""
    if positive.dtype == tl.float64:
        return 1.0 / positive
    else:
        estimate = tl.rsqrt(positive) * tl.rsqrt(positive)
        return tl.fma(tl.fma(positive * -1.0, estimate, 1.0), estimate, estimate)


@triton.jit
def reflection_for(x: tl.tensor, squares: tl.tensor, sign: tl.tensor) -> tl.tuple:
    """And the pivot, r². Both squares are rounded before they meet, so that a downdate by L itself leaves zero."""
    pivot = tl.fma(sign, squares, x * x)
    root, vanishes = root_of(pivot), (pivot >= 0) & (pivot < INFINITY) & ~is_positive_normal(pivot)
    over_sum = tl.where(vanishes, 0.0, one_over(tl.abs(x) + root[0]))
    over_r = tl.where(vanishes, 0.0, over_root(tl.full(x.shape, 1, x.dtype), root))
    return Reflections(sign * squares * over_sum, over_r, tl.where(x < 0, -over_sum, over_sum)), pivot


@triton.jit
def apply(entry: tl.tensor, low: tl.tensor, product: tl.tensor, by: Reflections, below: tl.tensor) -> tl.tuple:
    """M[i,j], what rounding dropped of it, and the multiple of w that W[i] loses.

    `product` is σ W[i]·w, and `below` is i - j.
    """
    entry = tl.where(by.over_sum < 0, -entry, entry)
    change = tl.where(below == 0, by.growth, (product - entry * by.growth) * by.over_r)
    multiple = tl.where(below > 0, (2 * entry + change) * tl.abs(by.over_sum), 0.0)
    entry, low = compensated(entry, low - change)
    return tl.where(below >= 0, entry, 0.0), low, multiple


@triton.jit
def plus_multiple(values: tl.tuple, others: tl.tuple, multiple: tl.tensor) -> tl.tuple:
    sums: tl.tuple = ()
    for c in tl.static_range(len(values)):
        sums += (values[c] + others[c] * multiple,)
    return sums


@triton.jit
def settled(rows: Rows) -> Rows:
    """The same values, with only what rounding drops in `low`."""
    pairs: tl.tuple = ()
    for c in tl.static_range(len(rows.high)):
        pairs += (compensated(rows.high[c], rows.low[c]),)
    return Rows([pair[0] for pair in pairs], [pair[1] for pair in pairs])


@triton.jit
def strip_of(ROW: tl.tensor, step: tl.tensor, left: tl.tensor, width: tl.tensor) -> tl.tuple:
    columns = left + tl.arange(0, 4)[None, :]
    return ROW[:, None] + columns.to(tl.int64) * step, columns < width[:, None]


@triton.jit
def load_strip(ROW: tl.tensor, step: tl.tensor, left: tl.tensor, width: tl.tensor) -> tl.tensor:
    where, mask = strip_of(ROW, step, left, width)
    return tl.load(where, mask, other=0.0)


@triton.jit
def store_strip(ROW: tl.tensor, step: tl.tensor, left: tl.tensor, width: tl.tensor, columns: tl.tuple) -> None:
    where, mask = strip_of(ROW, step, left, width)
    tl.store(where, as_strip(columns), mask)


@triton.jit
def sweep(
    tile: Tile, LOW: tl.tensor, count: tl.tensor, row: tl.tensor, rows: Rows, vectors: tl.tuple, known: Reflections,
    sign: tl.tensor, DIAGONAL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`count` steps on a tile, in which each lane has this `row`. Lane j of a matrix holds reflection j.

    A DIAGONAL tile makes the reflections, and returns them with their pivots. Any other gets them and their `vectors`.
    LOW has what rounding has dropped from these rows of M in earlier chunks. It is None if there is just one.
    """
    first_lane, pivots = tl.arange(0, LANES) - row, tl.zeros_like(sign)
    readable = tl.minimum(tile.width, row + 1) if DIAGONAL else tile.width
    upcoming = load_strip(tile.SOURCE, tile.source_step, 0, readable)
    for left in range(0, count, 4):
        given, upcoming = four_columns(upcoming), load_strip(tile.SOURCE, tile.source_step, left + 4, readable)
        owed = four_columns(tl.zeros_like(upcoming))
        if LOW is not None:
            owed = four_columns(load_strip(LOW, 1, left, tl.where(tile.chunk > 0, readable, 0)))
        entries: tl.tuple = ()
        lows: tl.tuple = ()
        for q in tl.static_range(4):
            j = left + q
            own = rows.high if q == 0 else plus_multiple(rows.high, rows.low, -1.0)
            w = [tl.gather(column, first_lane + j, 0) for column in (own if DIAGONAL else vectors)]
            product = inner(own, w)  # in lane j of a diagonal tile, w·w
            if DIAGONAL:
                x, squares = tl.gather(given[q], first_lane + j, 0), tl.gather(product, first_lane + j, 0)
                by, pivot = reflection_for(x, squares, sign)
                kept = [tl.where(row == j, by[field], known[field]) for field in (0, 1, 2)]
                known, pivots = Reflections(kept[0], kept[1], kept[2]), tl.where(row == j, pivot, pivots)
            else:
                shared = [tl.gather(field, first_lane + j, 0) for field in known]
                by = Reflections(shared[0], shared[1], shared[2])
            entry, low, multiple = apply(given[q], owed[q], sign * product, by, row - j if DIAGONAL else row + 1)
            entries, lows = entries + (entry,), lows + (low,)
            rows = Rows(rows.high, plus_multiple(rows.low, w, multiple))
        rows = settled(rows)
        store_strip(tile.M, tile.m_step, left, tile.width, entries)
        if LOW is not None:
            store_strip(LOW, 1, left, tile.width, lows)
    return rows, known, pivots


@triton.jit
def load_fields(ROW: tl.tensor, step: tl.tensor, width: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Each lane has `width` of them, and gets zeros for the rest."""
    fields: tl.tuple = ()
    for left in tl.static_range(0, COUNT, 4):
        fields += four_columns(load_strip(ROW, step, left, width))
    return fields[:COUNT]


@triton.jit
def store_fields(ROW: tl.tensor, live: tl.tensor, fields: tl.tuple) -> None:
    for left in tl.static_range(0, len(fields), 4):
        store_strip(ROW, 1, left, tl.where(live, len(fields), 0), (fields + fields)[left : left + 4])


@triton.jit
def tile_at(
    L: tl.tensor, ell: tl.tuple, M: tl.tensor, m: tl.tuple, member: tl.tensor, own: tl.tensor, left: tl.tensor,
    width: tl.tensor, chunk: tl.tensor,
) -> Tile:  # fmt: skip
    left = tl.zeros_like(own) + left
    given, result = pointers(L, ell, member, own, left), pointers(M, m, member, own, left)
    return Tile(tl.where(chunk > 0, result, given), tl.where(chunk > 0, m[2], ell[2]), result, m[2], width, chunk)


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

    KEPT carries `Rows` and `Reflections` from round to round. If it `retries`, it takes only members with an `info`.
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
    if retries != 0 and tl.load(INFO + tl.program_id(0)) == 0:
        return

    for round in range(first, last):
        for block in range(round + tl.program_id(0) % share, tl.cdiv(n, LANES) if round > 0 else 1, share):
            top, own = round * LANES, row + block * LANES
            live, failure = own < size, tl.full([LANES], NO_FAILURE, tl.int32)
            OWED = None if LOW is None else LOW + (member * n + own) * 2 * height
            for chunk in range(chunks):
                given = pointers(V, v, member, own, tl.zeros_like(own) + chunk * K)
                high = load_fields(
                    given, v[2], tl.where(live, tl.where(round <= 1, tl.minimum(k - chunk * K, K), 0), 0), K
                )
                rows, known = Rows(high, [zero for _ in high]), Reflections(zero, zero, zero)
                if KEPT is not None:
                    FIRST = KEPT + (member * chunks + chunk) * FIELDS * n
                    if round > 1:
                        kept = load_fields(FIRST + own * FIELDS, 1, tl.where(live, 2 * K, 0), 2 * K)
                        rows = Rows(kept[:K], kept[K:])
                    if round > 0:
                        made = load_fields(FIRST + (row + top - LANES) * FIELDS, 1, 0 * row + FIELDS, FIELDS)
                        tile = tile_at(L, ell, M, m, member, own, top - LANES, tl.where(live, LANES, 0), chunk)
                        by = Reflections(made[2 * K], made[2 * K + 1], made[2 * K + 2])
                        rows = sweep(tile, OWED, LANES, row, rows, made[:K], by, sign, False)[0]
                if block == round:
                    count = tl.minimum(height, n - top)
                    tile = tile_at(L, ell, M, m, member, own, top, tl.where(live, count, 0), chunk)
                    rows, known, pivots = sweep(
                        tile, None if LOW is None else OWED + height, count, row, rows, rows.high, known, sign, True
                    )
                    # In an update a later chunk may still fill a row that vanishes.
                    judged = tl.where((downdate != 0) | (chunk == chunks - 1), size, 0)
                    failure = tl.where((own < judged) & ~is_positive_normal(pivots), own + 1, failure)
                if KEPT is not None:
                    store_fields(
                        FIRST + own * FIELDS, live, rows.high + rows.low + [known[field] for field in (0, 1, 2)]
                    )
                tl.debug_barrier()  # orders these stores before the next chunk's or round's loads

            if block == round:
                report(INFO, member, batch, row, height, failure, round)
            if KEPT is not None and round > 0:
                mirror = lane + top - LANES, lane + block * LANES
                store_tile(M, m, tl.program_id(0) // share, n, mirror[0], mirror[1], tl.zeros([LANES, LANES], dtype))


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
