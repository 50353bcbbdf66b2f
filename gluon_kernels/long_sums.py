"""Subtracting many small products from a large entry, without losing them.

Each subtraction rounds to the entry's last place. If the products are alike, as near the identity, those errors all
have one sign, and n / 32 of them exceed the promise. Summing from zero and adding the entry last is no cure: on a
Gaussian-process kernel the first products cancel most of the entry, and the sum would then be the large number.
Both methods here keep whichever number is being rounded small, or keep what the rounding dropped.

    `compensated`       Kahan's summation. What a subtraction dropped is `owed`, and starts the tensor cores' next sum.
                        It takes three more additions an entry in every step, and a product's registers for good.
    `before_step`       For the factorization's kernels that can spare neither. They take their steps in runs. During a
                        run each entry's four leading bits wait in shared memory, so it rounds a sixteenth as much.

        steps    0 1 2 3 | 4 5 ... 19 | 20 21 22 23 | 24 25 26 27
                         |   a run    |    a run    |
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BEFORE_RUNS = gl.constexpr(4)  # the first steps, in which most cancellation happens
SHORT_SUM = gl.constexpr(12)  # steps whose roundings, with the dozen of the pivot loop, stay within the promise
NEVER = gl.constexpr(-1)
UNIT = gl.constexpr(2.0**20)  # entries of S A S are under 2²⁸ (see `scales`), and fp8 reaches 448


@gluon.jit
def zeros_like(total: gl.tensor) -> gl.tensor:
    return gl.full(total.shape, 0, total.dtype, total.type.layout)


@gluon.jit
def compensated(total: gl.tensor, product: gl.tensor) -> gl.tuple:
    """total - product, and the part of the product that is still owed. Each result can take its operand's registers."""
    taken = total - (total - product)  # the product, rounded to the total's last place
    return total - taken, product - taken


@gluon.constexpr_function
def in_bytes(width: int) -> gl.SwizzledSharedLayout:
    """No bank conflicts for a tensor-core layout, in which a warp touches 8 bytes of each of 8 rows."""
    return gl.SwizzledSharedLayout(8, 128 // width, width // 16, [1, 0])


@gluon.jit
def plan_runs(totals: gl.tuple, n: gl.tensor, begin: gl.tensor, end: gl.tensor, AFTER_RUNS: gl.constexpr) -> gl.tuple:
    """For a sum over tile columns `begin` to `end` - 1, of which the last AFTER_RUNS are in no run.

    Returns the runs, and the first step at which `before_step` has work. At worst each step of one run rounds a large
    number, so a run may have sqrt(n) / 2 steps: that costs half of the promised error.
    """
    leading = [gl.allocate_shared_memory(gl.float8e4nv, each.shape, in_bytes(each.shape[1])) for each in totals]
    length = (0.5 * gl.sqrt(n.to(gl.float32))).to(gl.int32)
    start, stop = begin + BEFORE_RUNS, end - AFTER_RUNS
    return (leading, start, stop, length), gl.where((end > SHORT_SUM) & (start < stop), start, NEVER)


@gluon.jit
def before_step(totals: gl.tuple, runs: gl.tuple, step: gl.tensor, due: gl.tensor) -> gl.tuple:
    """End a run and begin the next, if that is `due`. Returns the totals, and the step at which it is due again."""
    leading, start, stop, length = runs
    if step == due:
        if step > start:
            for i in gl.static_range(len(leading)):
                totals = totals[1:] + (totals[0] + leading[i].load(totals[0].type.layout).to(gl.float32) * UNIT,)
        if step < stop:
            for i in gl.static_range(len(leading)):
                bits = (totals[0] * (1 / UNIT)).to(gl.float8e4nv)  # saturates, so a failed matrix stays failed
                leading[i].store(bits)
                totals = totals[1:] + (totals[0] - bits.to(gl.float32) * UNIT,)
            due = gl.minimum(step + length, stop)
    return totals, due
