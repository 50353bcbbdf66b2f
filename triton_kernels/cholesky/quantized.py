"""The quantized copy, for reduced precision: finished tiles of L once more, in fp16, for `dot_update` to multiply.

Since |L[i,j]| <= sqrt(A[i,i]), row i fits fp16's range when it counts in a unit near sqrt(A[i,i]) / 2¹⁴.
The unit is a power of two, so it adds no rounding. A row overflows only if its own pivot fails anyway.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.strided import pointers, store_columns

ROWS = tl.constexpr(128)


class Quantized(NamedTuple):
    entries: torch.Tensor  # batch x n x n, in padded rows
    units: torch.Tensor  # batch x n


def quantized_for(source: torch.Tensor) -> Quantized:
    batch, n, _ = source.shape
    padded = source.new_empty(batch, n, triton.cdiv(n, 32) * 32, dtype=torch.float16)
    return Quantized(padded[:, :, :n], source.new_empty(batch, n))


@triton.jit(do_not_specialize=["source", "n"])
def choose_units(SOURCE: tl.tensor, source: tl.tuple, UNITS: tl.tensor, n: tl.tensor) -> None:
    """Runs first, because `out=A` overwrites the diagonal. A unit is finite and normal for any bits."""
    member = tl.program_id(0) // tl.cdiv(n, ROWS)
    rows = tl.program_id(0) % tl.cdiv(n, ROWS) * ROWS + tl.arange(0, ROWS)
    diagonal = tl.load(pointers(SOURCE, source, member, rows, rows), rows < n)
    exponent = (diagonal.to(tl.int32, bitcast=True) >> 23) & 0xFF
    units = ((127 - 14 + ((exponent - 125) >> 1)) << 23).to(tl.float32, bitcast=True)
    tl.store(UNITS + member.to(tl.int64) * n + rows, units, rows < n)


@triton.jit
def load_units(UNITS: tl.tensor, member: tl.tensor, n: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(UNITS + member.to(tl.int64) * n + rows, rows < n, other=1.0)


@triton.jit
def store_quantized(
    QUANTIZED: tl.tensor, UNITS: tl.tensor, member: tl.tensor, n: tl.tensor, rows: tl.tensor, left: tl.tensor,
    columns: tl.tuple,
) -> None:  # fmt: skip
    """Each row divided by its unit. Negating the exponent gives a power of two's exact reciprocal."""
    scales = ((254 << 23) - load_units(UNITS, member, n, rows).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    padded = tl.cdiv(n, 32) * 32
    strides = (tl.cast(padded, tl.int64) * n, padded, 1)
    store_columns(
        QUANTIZED, strides, member, padded, tl.where(rows < n, rows, padded), left, [c * scales for c in columns]
    )


def launch_choose_units(source: torch.Tensor, quantized: Quantized) -> Launch:
    batch, n, _ = source.shape
    arguments = dict(SOURCE=source, source=source.stride(), UNITS=quantized.units, n=n)
    return choose_units, batch * triton.cdiv(n, ROWS.value), arguments
