"""One file for each operation, from its public function to its launches. `solve_triangular` is the one to read first.

Every derivative is made of these same operations, so it runs on the same kernels and has derivatives in turn.
"""
