"""A tiny kernel that runs one product, so that its answer can be checked on a GPU or a Triton that is new to us.

    TOTAL := TOTAL - LEFT RIGHTᵀ

It is one program, which calls the same functions as `dot_update` and `packed_update` do.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.packed import split, split_product
from triton_kernels.cholesky.update import load_step, minus_product


@triton.jit
def known_dot(
    LEFT: tl.tensor, RIGHT: tl.tensor, TOTAL: tl.tensor, SIZE: tl.constexpr, DEPTH: tl.constexpr,
    ARITHMETIC: tl.constexpr,
) -> None:  # fmt: skip
    member, rows, columns = tl.program_id(0), tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    where = TOTAL + rows * SIZE + columns
    tile, left, right = tl.load(where), (0, DEPTH, 1), (0, 1, DEPTH)
    if ARITHMETIC == "fp16" or ARITHMETIC == "split fp16":
        a, b = load_step(LEFT, left, RIGHT, right, member, rows, columns, SIZE, SIZE, 0, DEPTH, DEPTH)
        tile -= tl.dot(a, b) if ARITHMETIC == "fp16" else split_product(split(a), split(tl.trans(b)), None)
    else:
        tile = minus_product(tile, LEFT, left, RIGHT, right, member, rows, columns, SIZE, SIZE, 0, DEPTH, ARITHMETIC)
    tl.store(where, tile)


def launch_dot(like: torch.Tensor, arithmetic: str, size: int) -> Launch:
    """`arithmetic` is `tl.dot`'s precision, or "fp16" or "split fp16" for a product of one part or of both."""
    operands, depth = (torch.float16, 64) if arithmetic == "fp16" else (like.dtype, 128 // like.dtype.itemsize)
    left, right = (like.new_empty(size, depth, dtype=operands) for _ in range(2))
    matrices = dict(LEFT=left, RIGHT=right, TOTAL=like.new_empty(size, size))
    return known_dot, 1, matrices | dict(SIZE=size, DEPTH=depth, ARITHMETIC=arithmetic, num_warps=size // 16)
