"""The portable tier: Triton kernels with no inline assembly of its own and no waiting between programs.

Launch boundaries order the work: `factor_column` for each 32 columns, and `packed_update` or `dot_update` between the
panels. Up to n = 32 `factor_block` does it all. A solve alternates `substitute` and `dot_update`.

`numbers` lets the same bodies serve complex matrices. `pivoted` is `pivoted_cholesky`, and `reflections` and
`rotations` are `cholesky_update`.

Each kernel file ends with a launcher. It takes tensors and numbers and returns a `Launch`, which
`kernel[(programs,)](**arguments)` runs.
"""

from typing import Any

Launch = tuple[Any, int, dict[str, Any]]
