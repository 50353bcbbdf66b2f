"""Address the caller's matrices, whatever their strides.

`upper=True`, column-major input and a corner of a larger matrix differ only in their `Strides`.
Offsets are 64-bit, because a batch or one matrix may hold more than 2³¹ elements.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Strides(NamedTuple):
    """A batch seen as lines: the rows of row-major matrices, or the columns of column-major ones.

    The first three fields are the strides between members, lines and a line's elements. The constexpr fields choose
    the compiled variant.
    """

    member: int
    line: int
    element: int | gl.constexpr
    lines_are_columns: gl.constexpr
    vector: gl.constexpr  # elements in one memory access


def strides_of(matrices: torch.Tensor, vectors: bool) -> Strides:
    """Describe a batch of matrices. A kernel that takes no `vectors` has half as many variants."""
    member, row, column = matrices.stride()
    line, element, length = (column, row, matrices.shape[1]) if row < column else (row, column, matrices.shape[2])
    vector = 16 // matrices.element_size() if vectors else 1
    if element != 1 or any(count % vector for count in (matrices.storage_offset(), member, line, length)):
        vector = 1
    return Strides(
        member, line, gl.constexpr(1) if element == 1 else element, gl.constexpr(row < column), gl.constexpr(vector)
    )


class Operands(NamedTuple):
    """The caller's tensors. A launch reads the matrices from `source` and writes them to `factor`."""

    source: torch.Tensor
    factor: torch.Tensor
    info: torch.Tensor
    sizes: torch.Tensor | None

    def arguments(self, vectors: bool = True) -> dict[str, Any]:
        """By the names that the kernels give them."""
        strides = dict(source=strides_of(self.source, vectors), factor=strides_of(self.factor, vectors))
        return dict(SOURCE=self.source, FACTOR=self.factor, INFO=self.info, SIZES=self.sizes) | strides


@gluon.constexpr_function
def coalesced(height: int, width: int, lines_are_columns: bool, vector: int, warps: int = 0) -> gl.BlockedLayout:
    """The layout in which neighbouring lanes touch neighbouring addresses. By default a warp has 32 rows."""
    along, warps = min(32, (height if lines_are_columns else width) // vector), warps or height // 32
    if lines_are_columns:
        return gl.BlockedLayout([vector, 1], [along, 32 // along], [1, warps], [0, 1])
    return gl.BlockedLayout([1, vector], [32 // along, along], [warps, 1], [1, 0])


@gluon.jit
def indices(height: gl.constexpr, width: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """Row numbers of shape [height, 1] and column numbers of shape [1, width]."""
    rows = gl.arange(0, height, gl.SliceLayout(1, layout))
    columns = gl.arange(0, width, gl.SliceLayout(0, layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def whole_vectors(count: gl.tensor, strides: Strides) -> gl.tensor:
    """`count` itself, in a form that proves to the compiler that vector accesses are legal."""
    return count // strides.vector * strides.vector


@gluon.jit
def offsets(strides: Strides, member: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    if strides.lines_are_columns:
        rows, columns = columns, rows
    start = member.to(gl.int64) * whole_vectors(strides.member, strides)
    return start + rows.to(gl.int64) * whole_vectors(strides.line, strides) + columns.to(gl.int64) * strides.element


@gluon.jit
def entries(BASE: gl.tensor, strides: gl.tuple, member: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """Pointers from torch's three strides, for an operand that is used too little to be worth compiled variants."""
    return BASE + member.to(gl.int64) * strides[0] + rows.to(gl.int64) * strides[1] + columns.to(gl.int64) * strides[2]


@gluon.jit
def inside(strides: Strides, rows: gl.tensor, columns: gl.tensor, n: gl.tensor) -> gl.tensor:
    n = whole_vectors(n, strides)
    return (rows < n) & (columns < n)
