"""Subtracting many small products from a large entry, without losing them.

Each subtraction rounds to the entry's last place. If the products are alike, as near the identity, those errors all
have one sign, and n / 32 of them exceed the promised accuracy. Summing from zero and adding the entry last is no cure:
on a Gaussian-process kernel the first products cancel most of the entry, and the sum would then be the large number.
Both methods here keep whichever number is being rounded small, or keep what the rounding dropped.

    `compensated`       Kahan's summation. What a subtraction dropped is the `carry`, from which the tensor cores start
                        their next product. It costs three more additions an entry in every step, and a second tile
                        of registers for the whole loop.
    `between_runs`      For the factorization's kernels that can afford neither. They take their steps in runs. During a
                        run each entry's leading bits are kept in shared memory, and only the small rest is rounded.

        steps    0 1 2 3 | 4 5 ... 19 | 20 21 22 23 | 24 25 26 27
                         |   a run    |    a run    |
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BEFORE_RUNS = gl.constexpr(4)  # the first steps, in which most cancellation happens
SHORT_SUM = gl.constexpr(12)  # steps whose roundings, with the dozen of the pivot loop, stay within the promise
NEVER = gl.constexpr(-1)
UNIT = gl.constexpr(2.0**20)  # entries of S A S are under 2²⁸ (see `scales`), and fp8 reaches 448


class Runs(NamedTuple):
    """Steps `start` to `stop` - 1 are cut into runs of `length`."""

    start: gl.tensor
    stop: gl.tensor
    length: gl.tensor


@gluon.jit
def compensated(total: gl.tensor, product: gl.tensor) -> gl.tuple:
    """total - product, and what rounding dropped of the product. Each result can reuse its operand's registers."""
    taken = total - (total - product)  # the product, rounded to the total's last place
    return total - taken, product - taken


@gluon.constexpr_function
def without_conflicts(width: int, dtype: gl.dtype) -> gl.SwizzledSharedLayout:
    """For a tensor-core layout, in which a warp touches 8 entries of each of 8 rows at once."""
    row_bytes = width * dtype.primitive_bitwidth // 8
    return gl.SwizzledSharedLayout(8, 128 // row_bytes, row_bytes // 16, [1, 0])


@gluon.jit
def new_leading(totals: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """Room for the leading bits: eleven in fp16, or where shared memory is short four in fp8, which needs sm_89."""
    return [gl.allocate_shared_memory(dtype, each.shape, without_conflicts(each.shape[1], dtype)) for each in totals]


@gluon.jit
def plan_runs(n: gl.tensor, begin: gl.tensor, end: gl.tensor, AFTER_RUNS: gl.constexpr) -> gl.tuple:
    """For a sum over tile columns `begin` to `end` - 1, of which the last AFTER_RUNS are in no run.

    Returns the runs, and the first step at which one begins. At worst each step of one run rounds a large number,
    so a run may have sqrt(n) / 2 steps: that costs half of the promised error.
    """
    start, stop, length = begin + BEFORE_RUNS, end - AFTER_RUNS, (0.5 * gl.sqrt(n.to(gl.float32))).to(gl.int32)
    return Runs(start, stop, length), gl.where((end > SHORT_SUM) & (start < stop), start, NEVER)


@gluon.jit
def between_runs(total: gl.tensor, leading: gl.shared_memory_descriptor, runs: Runs, step: gl.tensor) -> gl.tensor:
    """At the end of a run, add the leading bits back. At the start of one, split them off, which rounds nothing.

    An entry too large to split belongs to a row that fails anyway. It stays too large, or becomes NaN.
    """
    if step > runs.start:
        total += leading.load(total.type.layout).to(gl.float32) * UNIT
    if step < runs.stop:
        bits = (total * (1 / UNIT)).to(leading.dtype)
        leading.store(bits)
        total -= bits.to(gl.float32) * UNIT
    return total


@gluon.jit
def end_of_run(runs: Runs, step: gl.tensor) -> gl.tensor:
    """The next step that needs `between_runs`. After the last run it is `step` itself, which never comes again."""
    return gl.minimum(step + runs.length, runs.stop)
