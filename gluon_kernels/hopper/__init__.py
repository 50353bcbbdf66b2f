"""The kernels for sm_90 alone, on TMA, `warpgroup_mma` and warp specialization."""
