"""The kernels that solve and multiply, for sm_80 and newer."""
