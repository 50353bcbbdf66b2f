"""Hand a tile to other warps in one trip through L2, with no fence and no flag.

Announcing a tile with a counter takes three trips: the writer's fence, the reader's poll, and the reader's load.
The two tiles of each column that lie on the critical path travel by mail instead. A mailbox starts EMPTY in every
word and is written once. A reader loads all of it until no word is EMPTY. Each word is thus its own flag, so the
words may arrive in any order, and nothing else is promised to be visible.

A matrix has the mailboxes  (0,0) (1,0) (1,1) (2,1) (2,2) ...  and none for its last tile row, which has no reader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.registers import BY_ROW
from gluon_kernels.shadow import TILE
from gluon_kernels.strided import indices

EMPTY = gl.constexpr(0xFFFFFFFF)  # one of the NaNs
WORDS = gl.constexpr(TILE.value * TILE.value)
URGENT = gl.constexpr(2)  # tiles this near the diagonal hold up the next pivots
FOUR_COLUMNS = gl.constexpr(gl.BlockedLayout([1, 4], [32, 1], [1, 1], [1, 0]))


def mailboxes_for(tiles: int) -> int:
    return 2 * tiles - 3


@gluon.jit
def mailbox(MAIL: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor) -> gl.tensor:
    return MAIL + (member.to(gl.int64) * (2 * gl.cdiv(n, TILE) - 3) + i + j) * WORDS


@gluon.jit
def words_of(BOX: gl.tensor) -> gl.tensor:
    """Four columns at a time, so that a tile with one row a lane moves in coalesced 16-byte accesses."""
    rows, columns = indices(TILE, TILE, FOUR_COLUMNS)
    return BOX + (columns // 4 * TILE * 4 + rows * 4 + columns % 4)


@gluon.jit
def clear(BOX: gl.tensor) -> None:
    gl.store(words_of(BOX), EMPTY)


@gluon.jit
def store_relaxed(pointers: gl.tensor, words: gl.tensor) -> None:
    """An ordinary store may not race with a load. This one may: the load sees each word as it was or as it is."""
    gl.inline_asm_elementwise(
        "st.relaxed.gpu.global.v4.b32 [$4], {$8, $9, $10, $11};",
        "=r,=r,=r,=r,l,l,l,l,r,r,r,r", [pointers, words], gl.int32, False, 4,
    )  # fmt: skip


@gluon.jit
def post(BOX: gl.tensor, tile: gl.tensor) -> None:
    """A failed matrix posts too, and its NaNs must not look EMPTY, or their readers would wait for ever."""
    words = gl.convert_layout(tile, FOUR_COLUMNS, assert_trivial=True).to(gl.uint32, bitcast=True)
    store_relaxed(words_of(BOX), gl.minimum(words, EMPTY - 1))


@gluon.jit
def receive(BOX: gl.tensor, distance: gl.tensor) -> gl.tensor:
    """A whole column of warps waits for one mailbox. Those far from the diagonal watch one word, to spare L2."""
    words = gl.load(words_of(BOX), volatile=True)
    while gl.max(gl.max(words, 1), 0) == EMPTY:
        if distance > URGENT:
            while gl.load(BOX + (WORDS - 1), volatile=True) == EMPTY:
                pass
        words = gl.load(words_of(BOX), volatile=True)
    return gl.convert_layout(words.to(gl.float32, bitcast=True), BY_ROW, assert_trivial=True)
