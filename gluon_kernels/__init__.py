"""The fast tier: Gluon kernels for NVIDIA sm_80 and newer.

Each kernel file ends with a launcher. It takes tensors and numbers and returns a `Launch`, which
`kernel[(programs,)](**arguments)` runs. Launchers never probe the device or synchronise.

Read `registers`, `roots`, `pivots`, `lane_local` and `warp_local` first, then `products`, `long_sums`, `schedule`,
`mail` and `ryuko_panel`. For the solves, go on to `vectors`, `chains`, `vector_solve` and `tile_solve`, and for reduced
precision to `history` and `steps`.
"""

from typing import Any

Launch = tuple[Any, int, dict[str, Any]]
