"""The fast tier: Gluon kernels for NVIDIA sm_80 and newer.

    tile/       what a warp or a CTA does to one tile: layouts, addressing, tensor-core products, the pivot loop
    sync/       how one warp, CTA or launch waits for another
    factor/     the kernels that factor, and their scratch
    solve/      the kernels that solve and multiply
    hopper/     the kernels for sm_90 alone

`compat` hides the differences between Triton releases. `known_products` checks the products on an untried GPU.

Each kernel file ends with a launcher. It takes tensors and numbers and returns a `Launch`, which
`kernel[(programs,)](**arguments)` runs. Launchers never probe the device or synchronise.

A name in capitals is a pointer to global memory or a compile-time constant. `SOURCE, source` is a pointer and its
strides. docs/kernels.md has a glossary.

Read in this order. Each group brings in a few shared parts, and then the kernels that use them.

    1. Small matrices    tile/      registers, strided, ragged, roots, pivots
                         sync/      dependent_launch
                         factor/    lane_local, warp_local
    2. Tensor cores      tile/      products, float64_mma, long_sums, shared_triangle, cta_pivots
                         factor/    warp_tiled, scales, cta_local
    3. Large matrices    sync/      schedule, mailbox, ring
                         factor/    packed, quantized, prepare, ryuko_panel, steps, update_tiles, split_update
    4. Solves            tile/      substitution, fetch
                         solve/     held_factor, warp_solve, warp_gaussian, chains, vector_solve, tile_solve,
                                    tile_gradient, tile_product
    5. Hopper            hopper/    warpgroup, hopper_update, panel_block, hopper_panel, hopper_product,
                                    hopper_sheet_product
    6. Complex numbers   tile/      pairs, complex_pivots, complex_products
                         factor/    complex_local, complex_panel
                         solve/     complex_solve
    7. Pivoting          sync/      grid_barrier
                         factor/    pivoted_columns
"""

from gluon_kernels.factor.ryuko_panel import ryuko_panel
from gluon_kernels.factor.warp_local import four_q4, two_q4_64

__all__ = ["four_q4", "ryuko_panel", "two_q4_64"]
