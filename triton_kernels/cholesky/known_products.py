"""A tiny kernel that runs one product, so that its answer can be checked on a GPU or a Triton that is new to us.

    TOTAL := TOTAL - LEFT RIGHTᵀ

It is one program, which calls the same functions as `dot_update` does.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.update import fp16_product, minus_product


@triton.jit
def known_dot(
    LEFT: tl.tensor, RIGHT: tl.tensor, TOTAL: tl.tensor, SIZE: tl.constexpr, DEPTH: tl.constexpr,
    ARITHMETIC: tl.constexpr,
) -> None:  # fmt: skip
    member, rows, columns = tl.program_id(0), tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    where = TOTAL + rows * SIZE + columns
    tile, left, right = tl.load(where), (0, DEPTH, 1), (0, 1, DEPTH)
    if ARITHMETIC == "fp16":
        tile -= fp16_product(LEFT, left, RIGHT, right, member, rows, columns, SIZE, SIZE, DEPTH)
    else:
        tile = minus_product(tile, LEFT, left, RIGHT, right, member, rows, columns, SIZE, SIZE, 0, DEPTH, ARITHMETIC)
    tl.store(where, tile)


def launch_dot(like: torch.Tensor, arithmetic: str, size: int) -> Launch:
    """`arithmetic` is `tl.dot`'s precision, or "fp16" for the product of the quantized copy."""
    operands, depth = (torch.float16, 64) if arithmetic == "fp16" else (like.dtype, 128 // like.dtype.itemsize)
    left, right = (like.new_empty(size, depth, dtype=operands) for _ in range(2))
    matrices = dict(LEFT=left, RIGHT=right, TOTAL=like.new_empty(size, size))
    return known_dot, 1, matrices | dict(SIZE=size, DEPTH=depth, ARITHMETIC=arithmetic, num_warps=size // 16)
