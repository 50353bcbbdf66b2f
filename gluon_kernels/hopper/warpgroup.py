"""What the Hopper kernels share: `split_product` on `warpgroup_mma`, and mbarriers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gluon_kernels.factor.prepare import Scratch
from gluon_kernels.tile.products import TILE

SLAB = gl.constexpr(64)
WIDTH = gl.constexpr(128)


@gluon.constexpr_function
def wgmma_layout(operands: gl.dtype) -> gl.NVMMADistributedLayout:
    """Of a slab's product. One instruction is 32 bytes deep."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH.value, 256 // operands.primitive_bitwidth])


def copies_of(scratch: Scratch) -> TensorDescriptor:
    """For TMA: 128 rows of one part of a step, swizzled as `new_ring` has them."""
    width, size = scratch.deep.shape[1], scratch.deep.element_size()
    return TensorDescriptor.from_tensor(
        scratch.deep, [WIDTH.value, width], gl.NVMMASharedLayout(width * size, 8 * size)
    )


@gluon.jit
def fence_async_global() -> None:
    """Orders the stores that this thread has seen before the loads that it then asks of the copy engine."""
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def slab_product(left: gl.tuple, right: gl.tuple, slab: gl.constexpr, owed: gl.tensor = None) -> gl.tensor:
    """64 rows of left @ rightᵀ, for one of the `steps`. From zero or what is `owed`: see `split_product`.

    That matters most in fp8, whose sums keep only about 14 bits.
    """
    left, right = [part.slice(slab * SLAB, SLAB) for part in left], [part.permute([1, 0]) for part in right]
    product = gl.zeros([SLAB, WIDTH], gl.float32, wgmma_layout(left[0].dtype)) if owed is None else owed
    if len(left) == 2:  # low x high and high x low come first
        product = warpgroup_mma(left[1], right[0], product, use_acc=owed is not None, is_async=True)
        product = warpgroup_mma(left[0], right[1], product, is_async=True)
    product = warpgroup_mma(left[0], right[0], product, use_acc=len(left) == 2 or owed is not None, is_async=True)
    return warpgroup_mma_wait(0, [product])


@gluon.jit
def block_columns(wide: gl.tensor) -> gl.tuple:
    """128 columns as four lots of 32. In a product's layout that takes no instruction."""
    halves = gl.split(gl.permute(gl.reshape(wide, [wide.shape[0], 2, 2, TILE]), [0, 3, 1, 2]))
    even, odd = [gl.split(pair) for pair in halves]
    return even[0], odd[0], even[1], odd[1]


@gluon.jit
def new_barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), arrivals)
    return barriers


@gluon.jit
def retire(barriers: gl.shared_memory_descriptor) -> None:
    """The compiler reuses shared memory after its last mention, and a live mbarrier would spoil the data put there."""
    count: gl.constexpr = barriers.shape[0]
    for index in gl.static_range(count):
        mbarrier.invalidate(barriers.index(index))
