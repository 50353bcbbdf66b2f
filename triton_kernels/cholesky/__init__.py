"""The portable tier: Triton kernels with no inline assembly of their own, and no waiting between programs.

Launch boundaries order the work. A factorization is `factor_column` for each 32 columns, with `packed_update` or
`dot_update` between the panels. Up to n = 32 `factor_block` does it all. A solve alternates `substitute` and
`dot_update`.

    shared parts         strided, ragged, rounding, numbers, lane_rows, pivots, dependent_launch
    factor               block, column, strips, packed, packed_update, update
    solve                tiny, substitution, elimination, residual
    inverse, gradients   identity, product, gradient, sheets, sheet_product, diagonal_tiles
    log-density          gaussian, gaussian_steps
    complex matrices     complex_product, complex_finish
    pivoted_cholesky     pivoted
    cholesky_update      reflections, reflection_sweep, rotations

`known_products` checks the products on an untried GPU.

Each kernel file ends with a launcher. It takes tensors and numbers and returns a `Launch`, which
`kernel[(programs,)](**arguments)` runs. A name in capitals is a pointer to global memory or a compile-time constant.
"""

from typing import Any

Launch = tuple[Any, int, dict[str, Any]]
