"""Batches whose members have sizes of their own. SIZES is None for any other, and then none of this is compiled."""

import triton
import triton.language as tl

BAD_SIZE = tl.constexpr(-1)


@triton.jit
def size_of(SIZES: tl.tensor, member: tl.tensor, n: tl.tensor) -> tl.tensor:
    """A size outside 0 to n becomes BAD_SIZE, which leaves the member no rows and is also its `info`."""
    if SIZES is None:
        return n
    else:
        size = tl.load(SIZES + member)
        return tl.where((size >= 0) & (size <= n), size.to(tl.int32), BAD_SIZE)


@triton.jit
def or_identity(SIZES: tl.tensor, size: tl.tensor, columns: tl.tuple, rows: tl.tensor) -> tl.tuple:
    """A tile's columns, with the identity in the rows past the size."""
    if SIZES is None:
        return columns
    else:
        padded: tl.tuple = ()
        for c in tl.static_range(len(columns)):
            padded += (tl.where(rows < size, columns[c], (rows == c).to(columns[c].dtype)),)
        return padded
