"""The operations as torch sees them: their results' shapes, their derivatives, and their rules for `vmap`.

Every derivative is made of these same operations, so it runs on the same kernels and has derivatives in turn.
Read `registry` first.
"""
