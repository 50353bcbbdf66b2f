"""Address the caller's matrices, whatever their strides."""

import triton
import triton.language as tl


@triton.jit
def pointers(BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """In 64 bits, because a batch or one matrix may hold more than 2³¹ elements."""
    return BASE + member.to(tl.int64) * strides[0] + rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]
