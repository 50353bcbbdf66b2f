"""Batched dense Cholesky for PyTorch. Importing this package neither initialises CUDA nor loads Triton."""

from dispatch.factorization import cholesky, cholesky_ex, explain
from dispatch.records import Record, last_record, recording
from dispatch.tiers import TierUnavailable, use_tier

__all__ = ["Record", "TierUnavailable", "cholesky", "cholesky_ex", "explain", "last_record", "recording", "use_tier"]
