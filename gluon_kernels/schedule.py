"""Who factors which tile of a panel, and how one warp waits for another.

A warp draws a ticket when it starts. Tickets go out column by column, and a tile depends only on tiles to its left:

    0                A warp therefore waits only for warps that already run, however few of them fit on the GPU
    1  1             and in whatever order programs start. The owner of (j + 1, j) goes on to the diagonal tile
    2  4  4          beside it, which saves the critical path a trip through memory.
    3  5  6  6

Each ticket number stands for `cohort` consecutive tickets, one for each of that many matrices. Cohorts follow one
another, so that the shadows in use fit in L2.

Each tile row has a progress counter: how many of its tiles, from the left, are in the shadow.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.compat import barrier
from gluon_kernels.registers import BY_LANE

COUNTER_STRIDE = gl.constexpr(8)  # a 32-byte sector for each counter


def tasks_in_panel(rows: int, columns: int) -> int:
    """Tickets for one matrix, in a panel of this many tiles."""
    return 1 + columns * (2 * rows - columns - 1) // 2


@gluon.jit
def draw_ticket(TICKET: gl.tensor, batch: gl.tensor, cohort: gl.tensor, first: gl.tensor, tiles: gl.tensor) -> gl.tuple:
    """This warp's matrix and tile (i, j). The first diagonal tile has none to its left: (first, first - 1)."""
    ticket = gl.atomic_add(TICKET, 1, sem="relaxed")
    per_cohort = gl.num_programs(0) // batch * cohort
    start = ticket // per_cohort * cohort
    ticket %= per_cohort
    cohort = gl.minimum(cohort, batch - start)
    task = ticket // cohort

    # Counted from the matrix's last tile, the column with `height` + 1 tiles starts at a triangular number.
    from_end = (tiles - first) * (tiles - first - 1) // 2 - task
    height = (gl.sqrt(2.0 * from_end.to(gl.float32)) + 0.25).to(gl.int32)
    height -= (height * (height + 1) // 2 > from_end).to(gl.int32)
    i = gl.where(task == 0, first, tiles - 1 - (from_end - height * (height + 1) // 2))
    return start + ticket % cohort, i, tiles - 2 - height


@gluon.jit
def load_acquire(pointers: gl.tensor) -> gl.tensor:
    """Later loads see the stores that `publish` released with the value read."""
    return gl.inline_asm_elementwise("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def wait_for(PROGRESS: gl.tensor, i: gl.tensor, j: gl.tensor, k: gl.tensor) -> gl.tensor:
    """Wait for the shadows of tiles (i, k) and (j, k). Returns the first column that may still be missing."""
    rows = gl.where(gl.arange(0, 32, BY_LANE) == 0, i, j)  # one trip to L2 reads both counters
    ready = k
    while ready <= k:
        finished = load_acquire(PROGRESS + rows * COUNTER_STRIDE)
        # Tile (j, j - 1) comes by mail and is never counted.
        ready = gl.min(gl.where((rows == j) & (finished == j - 1), j, finished), 0)
    barrier()  # orders each lane's acquire before the other lanes' loads
    return ready


@gluon.jit
def publish(PROGRESS: gl.tensor, i: gl.tensor, k: gl.tensor) -> None:
    """Tile (i, k) is stored. A failed matrix publishes too, so nothing waits for ever."""
    barrier()  # orders every lane's stores before the one lane's release
    gl.atomic_xchg(PROGRESS + i * COUNTER_STRIDE, k + 1, sem="release")
