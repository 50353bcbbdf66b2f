"""Move tiles of the caller's matrices, whatever their strides."""

import triton
import triton.language as tl


@triton.jit
def pointers(BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """In 64 bits, because a batch or one matrix may hold more than 2³¹ elements."""
    return BASE + member.to(tl.int64) * strides[0] + rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]


@triton.jit
def strip_at(
    BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, n: tl.tensor, rows: tl.tensor, left: tl.tensor
) -> tl.tuple:
    """Pointers and mask for four columns. A strip this narrow makes the compiler keep each row in one lane."""
    rows, columns = rows[:, None], left + tl.arange(0, 4)[None, :]
    return pointers(BASE, strides, member, rows, columns), (rows < n) & (columns < n)


@triton.jit
def load_columns(BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, n: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """A square tile as a tuple of its columns."""
    columns: tl.tuple = ()
    for first in tl.static_range(0, rows.shape[0], 4):
        where, inside = strip_at(BASE, strides, member, n, rows, first)
        even, odd = tl.split(tl.reshape(tl.load(where, inside, other=0.0), [rows.shape[0], 2, 2]))
        even, odd = tl.split(even), tl.split(odd)
        columns += (even[0], odd[0], even[1], odd[1])
    return columns


@triton.jit
def store_columns(
    BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tuple
) -> None:
    for first in tl.static_range(0, len(columns), 4):
        where, inside = strip_at(BASE, strides, member, n, rows, first)
        even, odd = tl.join(columns[first], columns[first + 2]), tl.join(columns[first + 1], columns[first + 3])
        tl.store(where, tl.reshape(tl.join(even, odd), [rows.shape[0], 4]), inside)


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
