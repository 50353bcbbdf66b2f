"""Square roots of pivots, and division by them, without the branches of a correctly rounded `sqrt` or `/`.

The hardware only estimates 1 / sqrt(x). Multiplying by the estimate is accurate enough for L Lᵀ, but it makes the root
of 9 into 2.9999998, and lets the singular [[9, 9], [9, 9]] pass. So where that matters the estimate gets a second,
much smaller part, and a result that the dtype can hold then comes out exactly.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def rough_rsqrt(x: gl.tensor) -> gl.tensor:
    """For float64, to about 20 bits. The lower 32 bits of the result are zero."""
    return gl.inline_asm_elementwise("rsqrt.approx.ftz.f64 $0, $1;", "=d,d", [x], gl.float64, True, 1)


@gluon.jit
def split_rsqrt(x: gl.tensor) -> gl.tuple:
    """1 / sqrt(x) as an estimate and a correction, whose sum has more bits than the dtype.

    With miss = 1 - x estimate², the correction is estimate (miss / 2 + 3 miss² / 8 + ...). The miss must not be
    rounded away. In float64 the estimate is so short that its square is exact. In float32 an FMA recovers what the
    first product lost. libdevice's float64 version branches for values that no pivot may have, which would stop the
    compiler from overlapping it with other work.
    """
    if x.dtype == gl.float64:
        estimate = rough_rsqrt(x)
        miss = gl.fma(x * -1.0, estimate * estimate, 1.0)
        return estimate, estimate * miss * (0.5 + 0.375 * miss)
    else:
        estimate = gl.rsqrt(x)
        minus_root = x * estimate * -1.0
        miss = gl.fma(minus_root, estimate, 1.0) - gl.fma(x, estimate, minus_root) * estimate
        return estimate, 0.5 * estimate * miss


@gluon.jit
def rsqrt(x: gl.tensor) -> gl.tensor:
    """To about an ulp."""
    if x.dtype == gl.float64:
        estimate, correction = split_rsqrt(x)
        return estimate + correction
    else:
        return gl.rsqrt(x)


@gluon.jit
def over_root(entries: gl.tuple, pivot: gl.tensor, EXACT: gl.constexpr) -> gl.tuple:
    """Each entry / sqrt(pivot). EXACT costs an FMA for each, and four more instructions between two pivots."""
    if EXACT:
        estimate, correction = split_rsqrt(pivot)
        return [gl.fma(entry, estimate, entry * correction) for entry in entries]
    else:
        scale = rsqrt(pivot)
        return [entry * scale for entry in entries]


@gluon.jit
def root(pivots: gl.tensor) -> gl.tensor:
    """The diagonal of L."""
    return over_root((pivots,), pivots, True)[0]
