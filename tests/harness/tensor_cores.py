"""The sums of an H100's tensor cores, for both tiers' kernels on the CPU, which otherwise take ordinary float32 sums.

They add a group of exact products and the total in fixed point. Each term is cut off 25 bits below the largest exponent
in the group, and the sum is rounded toward zero. A product's exponent is the sum of its operands', and a subnormal
operand counts with that of the least normal number. So a product with one can cut off terms that are not much smaller.

The group sizes and widths are those of Xie et al., "MMA-Sim" (2025). The model takes finite operands only, and is slow.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.harness import gluon_on_cpu

BITS = 25  # that a term keeps after the point
BYTES = 32  # of an operand's row, in one group
OF_ZERO = -400  # an exponent that never is the largest


def exponents(x):
    return np.where(x == 0, OF_ZERO, np.maximum(np.frexp(x)[1] - 1, np.finfo(x.dtype).minexp)).astype("i2")


def toward_zero(x):
    """From float64 to float32."""
    return (x.view("i8") >> 29 << 29).view("f8").astype("f4")


def fused_sums(a, b, total):
    """total + a @ b, for operands of fp16, or of float32 that holds TF32."""
    a, b, total, depth = np.asarray(a), np.asarray(b), np.asarray(total), BYTES // a.itemsize
    for k in range(0, len(b), depth):
        left, right = a.T[k : k + depth, :, None], b[k : k + depth, None, :]
        if left.any() and right.any():
            largest = np.maximum((exponents(left) + exponents(right)).max(0), exponents(total))
            scale = np.ldexp(1.0, BITS - largest)
            terms = np.trunc(left.astype("f8") * right.astype("f8") * scale)
            total = toward_zero((terms.sum(0) + np.trunc(total * scale)) / scale)
    return total


def tf32_parts(x):
    """The high part is rounded, and the low one cut off."""
    high = (x.view("i4") + 0x1000 & -0x2000).view("f4")
    return high, ((x - high).view("i4") & -0x2000).view("f4")


def tf32x3(a, b, total):
    """As Triton compiles it: the three products start from zero."""
    (a_high, a_low), (b_high, b_low) = tf32_parts(a), tf32_parts(b)
    small = fused_sums(a_high, b_low, fused_sums(a_low, b_high, np.zeros_like(total)))
    return total + fused_sums(a_high, b_high, small)


@contextmanager
def modelled():
    """Kernels that run on a GPU are not affected."""
    plain = InterpreterBuilder.create_dot

    def dot(builder, a, b, total, precision, *others):
        sums = fused_sums if a.data.dtype == "f2" else tf32x3 if precision.name == "TF32x3" else None
        if sums is None:
            return plain(builder, a, b, total, precision, *others)
        return TensorHandle(sums(a.data, b.data, total.data), total.dtype.scalar)

    with (
        mock.patch.object(InterpreterBuilder, "create_dot", dot),
        mock.patch.object(gluon_on_cpu, "float32_sums", fused_sums),
    ):
        yield
