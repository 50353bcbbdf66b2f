"""The kernels that factor, for sm_80 and newer, and their scratch."""
