"""Hand 32 entries of a solution down a chain (see `chains`) in one trip through L2, one entry a lane.

As in `mail`, each word is its own flag. But these mailboxes lie among a solve's `Flags`, so an empty word is 0.
A chain has a mailbox for each link but its last, which has no reader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.solve.chains import HEADER
from gluon_kernels.tile.products import TILE
from gluon_kernels.tile.registers import BY_LANE


def flags_for(chains: int, links: int, element_size: int) -> int:
    return chains * (links - 1) * TILE.value * element_size // 4


@gluon.jit
def mailbox(FLAGS: gl.tensor, chain: gl.tensor, link: gl.tensor, n: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    words = (FLAGS + HEADER).to(gl.pointer_type(gl.uint64 if dtype == gl.float64 else gl.uint32), bitcast=True)
    return words + (chain.to(gl.int64) * (gl.cdiv(n, TILE) - 1) + link) * TILE + gl.arange(0, TILE, BY_LANE)


@gluon.jit
def store_word(pointers: gl.tensor, words: gl.tensor) -> None:
    """A store that may race with a load, like `mail.store_relaxed`."""
    if words.dtype == gl.uint64:
        gl.inline_asm_elementwise(
            "st.relaxed.gpu.global.b64 [$1], $2;", "=r,l,l", [pointers, words], gl.int32, False, 1
        )
    else:
        gl.inline_asm_elementwise(
            "st.relaxed.gpu.global.b32 [$1], $2;", "=r,l,r", [pointers, words], gl.int32, False, 1
        )


@gluon.jit
def post(BOX: gl.tensor, x: gl.tensor) -> None:
    """A value travels as its bits plus one, so that 0 stays free. Only a NaN would wrap, and it stays a NaN."""
    words = x.to(BOX.dtype.element_ty, bitcast=True)
    store_word(BOX, gl.maximum(words + 1, words))


@gluon.jit
def receive(BOX: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    words = gl.load(BOX, volatile=True)
    while gl.max((words == 0).to(gl.int32), 0) != 0:
        words = gl.load(BOX, volatile=True)
    return (words - 1).to(dtype, bitcast=True)
