"""`sheet_product`: the product P = left rightᵀ of two `sheets`, one tile of 128 x 128 a program.

    PART            C gets                                          sum for tile (i, j) over tiles k
    "subtracted"    C - P                                           in a given range; with `upper_b`, up to j
    "mirrored"      P's upper triangle, and its mirror image        from j on, since `right` is upper triangular
    "halved"        that triangle with half its diagonal, and zeros below

"mirrored" leaves out the product of two diagonal tiles, for which `diagonal_tiles` has the reason and the kernel.

Each step takes three fp16 products, which start from zero because tensor cores round their sums toward zero. The sum
runs toward `right`'s diagonal, where its largest terms are, so that the many small ones are not lost.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.sheets import STEP, TILE, Sheets, Tiles, part_offsets
from triton_kernels.cholesky.strided import locate_tile, pointers


class Terms(NamedTuple):
    """The first member's two sheets, and the tiles `begin` to `end` - 1 to sum over. `upper_b` is 0 or 1."""

    left: int
    right: int
    begin: int
    end: int
    upper_b: int


class SheetProduct(NamedTuple):
    """For a block of C. `scales` multiply P's rows and columns. Members that are `skipped` keep their C."""

    C: torch.Tensor
    block: Tiles
    sheets: Sheets
    terms: Terms
    scales: tuple[torch.Tensor, torch.Tensor]
    part: str
    skipped: torch.Tensor | None  # nonzero for each such member

    def arguments(self) -> dict[str, Any]:
        result = dict(C=self.C, c=self.C.stride(), ROW_SCALES=self.scales[0], COLUMN_SCALES=self.scales[1])
        numbers = dict(n=self.C.shape[1], block=self.block, terms=self.terms, PART=self.part)
        return result | dict(SKIPPED=self.skipped) | self.sheets.arguments() | numbers


@triton.jit(do_not_specialize=["C", "c", "n", "block", "terms"])
def sheet_product(
    C: tl.tensor, c: tl.tuple, ROW_SCALES: tl.tensor, COLUMN_SCALES: tl.tensor, PARTS: tl.tensor, UNSCALES: tl.tensor,
    SKIPPED: tl.tensor, n: tl.tensor, block: Tiles, terms: Terms, PART: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = TILE // STEP  # in a tile
    member, i, j = locate_tile(block.down, block.across, 1)
    i, j = block.top + i, block.left + (block.across - 1 - j if PART == "subtracted" else j)  # the longest sums first
    if (PART == "subtracted" or i <= j) and (SKIPPED is None or tl.load(SKIPPED + member) == 0):
        tiles, left, right = tl.cdiv(n, TILE), terms.left + member, terms.right + member
        begin = terms.begin if PART == "subtracted" else tl.maximum(j, i + 1) if PART == "mirrored" else j
        end = tl.where(terms.upper_b != 0, tl.minimum(terms.end, j + 1), terms.end)
        rows, columns = i * TILE + tl.arange(0, TILE)[:, None], j * TILE + tl.arange(0, TILE)[None, :]
        low = tiles * (TILE * STEP)
        total = tl.zeros([TILE, TILE], tl.float32)
        for count in range(0, (end - begin) * STEPS):
            step = begin * STEPS + count if PART == "subtracted" else end * STEPS - 1 - count
            a = PARTS + part_offsets(left, tiles, step, rows) + tl.arange(0, STEP)[None, :]
            b = PARTS + part_offsets(right, tiles, step, columns) + tl.arange(0, STEP)[:, None]
            unscale = tl.load(UNSCALES + (left * tiles + i) * tiles + step // STEPS)
            unscale *= tl.load(UNSCALES + (right * tiles + j) * tiles + step // STEPS)
            a_high, b_high = tl.load(a), tl.load(b)
            small = tl.dot(a_high, tl.load(b + low), tl.dot(tl.load(a + low), b_high))
            total += tl.dot(a_high, b_high, small) * unscale

        first = member.to(tl.int64) * tiles * TILE
        total = total * tl.load(ROW_SCALES + first + rows) * tl.load(COLUMN_SCALES + first + columns)
        where, inside = pointers(C, c, member, rows, columns), (rows < n) & (columns < n)
        if PART == "subtracted":
            tl.store(where, tl.load(where, inside) - total, inside)
        else:
            kept = total if PART == "mirrored" else tl.where(rows == columns, 0.5 * total, total)
            tl.store(where, kept, inside & (rows <= columns))
            tl.store(
                pointers(C, c, member, columns, rows), total if PART == "mirrored" else 0.0, inside & (rows < columns)
            )


def launch_sheet_product(product: SheetProduct) -> Launch:
    programs = product.C.shape[0] * product.block.down * product.block.across
    return sheet_product, programs, product.arguments() | dict(num_warps=8)
