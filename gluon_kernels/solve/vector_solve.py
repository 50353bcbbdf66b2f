"""`vector_solve`:  T x = b  for each column b by itself, at any n, in one launch. For a B of few columns.

One warp owns 32 entries of x, one a lane:

    x[i] := T[i,i]⁻¹ (b[i] - Σ T[i,k] x[k])

The tiles of T do not depend on anything, so they stream through a ring in shared memory well ahead of their use.
Each x[k] comes through a `mailbox`. A warp reads just the part of B that it will overwrite, so X may be B.

The sums are in X's dtype, which may be wider than that of T and B.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gluon_kernels.compat import barrier
from gluon_kernels.launch import Launch
from gluon_kernels.solve.chains import HEADER, Flags, draw_link, top_of
from gluon_kernels.sync.dependent_launch import follow_previous_launch, pdl_options
from gluon_kernels.sync.mailbox import VECTOR, post, receive
from gluon_kernels.sync.ring import wait_for_copies
from gluon_kernels.tile.fetch import locate, prefetch_tile
from gluon_kernels.tile.long_sums import compensated
from gluon_kernels.tile.products import TILE
from gluon_kernels.tile.registers import BY_LANE, BY_ROW, swizzled
from gluon_kernels.tile.strided import Strides, entries, indices, strides_of
from gluon_kernels.tile.substitution import diagonal_reciprocals, substitute

STAGES = gl.constexpr(3)
IN_EVERY_LANE = gl.constexpr(gl.SliceLayout(0, BY_ROW.value))


def flags_for(chains: int, links: int, element_size: int) -> int:
    """A chain has a mailbox for each link but its last, which has no reader."""
    return chains * (links - 1) * TILE.value * element_size // 4


@gluon.jit
def link_mailbox(FLAGS: gl.tensor, chain: gl.tensor, link: gl.tensor, n: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    words = (FLAGS + HEADER).to(gl.pointer_type(gl.uint64 if dtype == gl.float64 else gl.uint32), bitcast=True)
    return words + (chain.to(gl.int64) * (gl.cdiv(n, TILE) - 1) + link) * TILE


@gluon.jit
def row_sums(products: gl.tensor) -> gl.tensor:
    """In four independent sums, to shorten the critical path: the next link waits for this."""
    parts = gl.sum(gl.reshape(products, [TILE, TILE // 4, 4]), 1)
    return gl.convert_layout(gl.sum(parts, 1), BY_LANE, assert_trivial=True)


@gluon.jit
def minus_earlier_links(
    total: gl.tensor, T: gl.tensor, t: Strides, FLAGS: gl.tensor, member: gl.tensor, chain: gl.tensor, link: gl.tensor,
    n: gl.tensor, UPPER: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """total - Σ T[i,k] x[k]"""
    dtype: gl.constexpr = T.dtype.element_ty
    ring = gl.allocate_shared_memory(dtype, [STAGES, TILE, TILE], swizzled(dtype, t.lines_are_columns))
    carry = gl.zeros_like(total)
    for k in range(1 - STAGES, link):
        ahead = k + STAGES - 1
        if ahead < link:
            prefetch_tile(
                ring.index(ahead % STAGES), T, t, member, top_of(link, n, UPPER), top_of(ahead, n, UPPER), n, n
            )
        async_copy.commit_group()
        if k >= 0:
            wait_for_copies(STAGES - 1)
            t_ik = ring.index(k % STAGES).load(BY_ROW)
            barrier()  # no lane still reads the stage that is refilled next
            x_k = receive(link_mailbox(FLAGS, chain, k, n, total.dtype), total.dtype, VECTOR)
            total, carry = compensated(total, carry + row_sums(t_ik * gl.convert_layout(x_k, IN_EVERY_LANE)[None, :]))
    return total


@gluon.jit(do_not_specialize=["t", "B", "b", "X", "x", "chains", "n", "columns", "unit"])
def vector_solve(
    T: gl.tensor, t: Strides, B: gl.tensor, b: gl.tuple, X: gl.tensor, x: gl.tuple, FLAGS: gl.tensor,
    chains: gl.tensor, n: gl.tensor, columns: gl.tensor, unit: gl.tensor, UPPER: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    follow_previous_launch(PDL)
    dtype: gl.constexpr = X.dtype.element_ty
    chain, link = draw_link(FLAGS, chains, chains)
    member, column, top = chain // columns, chain % columns, top_of(link, n, UPPER)
    rows = top + gl.arange(0, TILE, BY_LANE)
    values = gl.load(entries(B, b, member, rows, column), rows < n, other=0.0).to(dtype)
    pointers, mask = locate(T, t, member, top, top, n, n, TILE, TILE)
    layout: gl.constexpr = pointers.type.layout
    down, across = [index // t.vector for index in indices(TILE, TILE, layout)]  # in whole vectors
    t_ii = gl.load(pointers, mask & (down <= across if UPPER else across <= down), other=0.0)
    reciprocals = diagonal_reciprocals(T, t, member, rows, n, unit)
    t_ii = gl.convert_layout(t_ii, BY_ROW)
    if FLAGS is not None:  # rows past n come first in an upper triangle, and must stay zero
        values = gl.where(rows < n, minus_earlier_links(values, T, t, FLAGS, member, chain, link, n, UPPER), 0.0)
    (solved,) = substitute(((t_ii,),), (reciprocals,), (values[:, None],), UPPER)
    solved = gl.convert_layout(gl.reshape(solved, [TILE]), BY_LANE, assert_trivial=True)
    if FLAGS is not None and (link + 1) * TILE < n:
        post(link_mailbox(FLAGS, chain, link, n, dtype), solved)
    gl.store(entries(X, x, member, rows, column), solved, rows < n)


def launch_vector_solve(
    T: torch.Tensor,
    B: torch.Tensor,
    X: torch.Tensor,
    flags: Flags,
    pdl: bool,
    *,
    upper: bool,
    unit: bool,
    vectors: bool = True,
) -> Launch:
    batch, n, columns = X.shape
    chains, links = batch * columns, triton.cdiv(n, TILE.value)
    mail = flags.take(flags_for(chains, links, X.element_size())) if links > 1 else None
    matrices = dict(T=T, t=strides_of(T, vectors), B=B, b=B.stride(), X=X, x=X.stride(), FLAGS=mail)
    numbers = dict(chains=chains, n=n, columns=columns, unit=int(unit), UPPER=upper, num_warps=1)
    return vector_solve, chains * links, matrices | numbers | pdl_options(pdl)
