"""Hand a tile to other warps in one trip through L2, with no fence and no flag.

Announcing a tile with a counter takes three trips: the writer's fence, the reader's poll, and the reader's load.
The two tiles of each column that lie on the critical path travel by mail instead. A mailbox starts EMPTY in every
word and is written once. A reader loads all of it until no word is EMPTY. Each word is thus its own flag, so the
words may arrive in any order, and nothing else is promised to be visible.

A matrix has the mailboxes  (0,0) (1,0) (1,1) (2,1) (2,2) ...  and none for its last tile row, which has no reader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.tile.products import TILE
from gluon_kernels.tile.registers import BY_ROW
from gluon_kernels.tile.strided import indices

EMPTY = gl.constexpr(0xFFFFFFFF)  # as the upper 32 bits of a word, a NaN in either dtype
WORDS = gl.constexpr(TILE.value * TILE.value)
URGENT = gl.constexpr(2)  # tiles this near the diagonal hold up the next pivots


def mailboxes_for(tiles: int) -> int:
    return 2 * tiles - 3


@gluon.jit
def mailbox(MAIL: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor) -> gl.tensor:
    return MAIL + (member.to(gl.int64) * (2 * gl.cdiv(n, TILE) - 3) + i + j) * WORDS


@gluon.constexpr_function
def in_vectors(word: gl.dtype) -> gl.BlockedLayout:
    """One row a lane, 16 bytes at a time."""
    return gl.BlockedLayout([1, 128 // word.primitive_bitwidth], [32, 1], [1, 1], [1, 0])


@gluon.jit
def words_of(BOX: gl.tensor) -> gl.tensor:
    """A few columns at a time, so that a tile with one row a lane moves in coalesced 16-byte accesses."""
    vector: gl.constexpr = 128 // BOX.dtype.element_ty.primitive_bitwidth
    rows, columns = indices(TILE, TILE, in_vectors(BOX.dtype.element_ty))
    return BOX + (columns // vector * TILE * vector + rows * vector + columns % vector)


@gluon.constexpr_function
def empty(word: gl.dtype) -> int:
    return EMPTY.value << (word.primitive_bitwidth - 32)


@gluon.jit
def upper_bits(words: gl.tensor) -> gl.tensor:
    return (words >> (words.dtype.primitive_bitwidth - 32)).to(gl.uint32)


@gluon.jit
def clear(BOX: gl.tensor) -> None:
    gl.store(words_of(BOX), empty(BOX.dtype.element_ty))


@gluon.jit
def store_relaxed(pointers: gl.tensor, words: gl.tensor) -> None:
    """An ordinary store may not race with a load. This one may: the load sees each word as it was or as it is."""
    if words.dtype == gl.uint64:
        gl.inline_asm_elementwise(
            "st.relaxed.gpu.global.v2.b64 [$2], {$4, $5};", "=r,=r,l,l,l,l", [pointers, words], gl.int32, False, 2
        )
    else:
        gl.inline_asm_elementwise(
            "st.relaxed.gpu.global.v4.b32 [$4], {$8, $9, $10, $11};",
            "=r,=r,=r,=r,l,l,l,l,r,r,r,r", [pointers, words], gl.int32, False, 4,
        )  # fmt: skip


@gluon.jit
def post(BOX: gl.tensor, tile: gl.tensor) -> None:
    """A failed matrix posts too, and its NaNs must not look EMPTY, or their readers would wait for ever."""
    word: gl.constexpr = BOX.dtype.element_ty
    words = gl.convert_layout(tile, in_vectors(word), assert_trivial=True).to(word, bitcast=True)
    upper = gl.minimum(upper_bits(words), EMPTY - 1)
    if word == gl.uint64:  # a minimum of 64 bits would take four instructions
        store_relaxed(words_of(BOX), upper.to(word) << 32 | words.to(gl.uint32).to(word))
    else:
        store_relaxed(words_of(BOX), upper)


@gluon.jit
def receive(BOX: gl.tensor, distance: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A whole column of warps waits for one mailbox. Those far from the diagonal watch one word, to spare L2."""
    words = gl.load(words_of(BOX), volatile=True)
    while gl.max(gl.max(upper_bits(words), 1), 0) == EMPTY:
        if distance > URGENT:
            while upper_bits(gl.load(BOX + (WORDS - 1), volatile=True)) == EMPTY:
                pass
        words = gl.load(words_of(BOX), volatile=True)
    return gl.convert_layout(words.to(dtype, bitcast=True), BY_ROW, assert_trivial=True)
