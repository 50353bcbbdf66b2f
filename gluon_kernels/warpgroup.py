"""What the Hopper kernels share: `split_product` on `warpgroup_mma`, and mbarriers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

SLAB = gl.constexpr(64)
WIDTH = gl.constexpr(128)


@gluon.constexpr_function
def wgmma_layout(operands: gl.dtype) -> gl.NVMMADistributedLayout:
    """Of a slab's product. One instruction is 32 bytes deep."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH.value, 256 // operands.primitive_bitwidth])


WGMMA = gl.constexpr(wgmma_layout(gl.float16))


@gluon.jit
def slab_product(left: gl.tuple, right: gl.tuple, slab: gl.constexpr) -> gl.tensor:
    """64 rows of left @ rightᵀ. From zero and small terms first, for the reason given at `split_product`."""
    left_high, left_low = [part.slice(slab * SLAB, SLAB) for part in left]
    right_high, right_low = [part.permute([1, 0]) for part in right]
    product = gl.full([SLAB, WIDTH], 0, gl.float32, wgmma_layout(left_high.dtype))
    product = warpgroup_mma(left_low, right_high, product, use_acc=False, is_async=True)
    product = warpgroup_mma(left_high, right_low, product, is_async=True)
    product = warpgroup_mma(left_high, right_high, product, is_async=True)
    return warpgroup_mma_wait(0, [product])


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
