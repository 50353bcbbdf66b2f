"""Gluon names that differ between the supported Triton releases."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

# Renamed in 3.7.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
# Renamed in 3.8. The old names still exist in 3.9, where they raise, so ask for the new ones first.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
# Made public in 3.9.
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
