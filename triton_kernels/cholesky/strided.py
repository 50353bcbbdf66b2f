"""Move tiles of the caller's matrices, whatever their strides."""

import triton
import triton.language as tl


@triton.jit
def pointers(BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """In 64 bits, because a batch or one matrix may hold more than 2³¹ elements."""
    return BASE + member.to(tl.int64) * strides[0] + rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]


@triton.jit
def load_tile(
    BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """With zeros past row or column n."""
    rows, columns = rows[:, None], columns[None, :]
    return tl.load(pointers(BASE, strides, member, rows, columns), (rows < n) & (columns < n), other=0.0)


@triton.jit
def store_tile(
    BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    tile: tl.tensor,
) -> None:  # fmt: skip
    rows, columns = rows[:, None], columns[None, :]
    tl.store(pointers(BASE, strides, member, rows, columns), tile, (rows < n) & (columns < n))
