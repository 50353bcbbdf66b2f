"""Batched dense Cholesky for PyTorch. Importing this package neither initialises CUDA nor loads Triton.

                            the factorization       the solves
    check the call          `factorization`         `solves`
    find its plan, run it   `execution`             `solve_execution`
    make a plan, once       `plans`                 `solve_plans`
    list the launches       `launches`              `solvers`

Both choose their tier in `selection`, and replay their launches in `runners`.
Only the names in `__all__`, and `__version__`, are public. The modules are internal.
"""

from dispatch.drop_in import install, uninstall
from dispatch.factorization import cholesky, cholesky_ex, explain
from dispatch.records import Record, last_record, recording
from dispatch.solves import cholesky_inverse, cholesky_solve, logdet, solve, solve_ex, solve_triangular
from dispatch.tiers import TierUnavailable, use_tier

__version__ = "0.2.0.dev0"  # pyproject.toml reads this line

__all__ = [
    "Record",
    "TierUnavailable",
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_solve",
    "explain",
    "install",
    "last_record",
    "logdet",
    "recording",
    "solve",
    "solve_ex",
    "solve_triangular",
    "uninstall",
    "use_tier",
]
