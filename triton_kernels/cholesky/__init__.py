"""The portable tier: Triton kernels with no inline assembly and no waiting between programs.

Launch boundaries order the work: `factor_block`, then `solve_below`, then `dot_update`, for each 32 columns.
A solve alternates `substitute` and `dot_update` in the same way.

Each kernel file ends with a launcher. It takes tensors and numbers and returns a `Launch`, which
`kernel[(programs,)](**arguments)` runs.
"""

from typing import Any

Launch = tuple[Any, int, dict[str, Any]]
