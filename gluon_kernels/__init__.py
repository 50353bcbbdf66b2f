"""The fast tier: Gluon kernels for NVIDIA sm_80 and newer.

    tile/       what a warp or a CTA does to one tile: layouts, addressing, tensor-core products, the pivot loop
    sync/       how one warp, CTA or launch waits for another
    factor/     the kernels that factor, and their scratch
    solve/      the kernels that solve and multiply
    hopper/     the kernels for sm_90 alone

Each kernel file ends with a launcher. It takes tensors and numbers and returns a `Launch`, which
`kernel[(programs,)](**arguments)` runs. Launchers never probe the device or synchronise.

Read in this order. Each line ends in kernels that need only what came before.

    1. Small matrices    tile/registers, tile/strided, tile/roots, tile/pivots, factor/lane_local, factor/warp_local
    2. Tensor cores      tile/products, tile/long_sums, factor/scales, tile/cta_pivots, factor/cta_local
    3. Large matrices    sync/schedule, sync/mailbox, sync/ring, factor/packed, factor/prepare, factor/ryuko_panel
    4. Updates           factor/quantized, factor/steps, factor/split_update
    5. Solves            tile/substitution, solve/warp_solve, solve/chains, solve/vector_solve, solve/tile_solve
    6. Hopper            hopper/warpgroup, hopper/hopper_update, hopper/panel_block, hopper/hopper_panel
"""

from gluon_kernels.factor.ryuko_panel import ryuko_panel
from gluon_kernels.factor.warp_local import four_q4, two_q4_64

__all__ = ["four_q4", "ryuko_panel", "two_q4_64"]
