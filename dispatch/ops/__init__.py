"""One file for each operation, from its public function to its launches. `solve_triangular` is the one to read first.

The factorization alone takes three: `cholesky` is its public face, `factor` the operation, and `factor_into` adds
`out=` and the second try after a reduced precision. `log_prob` is the public face of `gaussian`. `gaussian_steps` and
`refinement` hold the inner steps of `gaussian` and `solve`.

Every derivative is made of these same operations, so it runs on the same kernels and has derivatives in turn.
"""
