"""What `test_sanitizer` runs under each tool: every kernel on a known matrix, at aligned and at odd sizes.

Inputs are made and results are checked on the CPU, so that no other kernels run.
"""

import sys

import torch

from dispatch import capabilities, probe, survey
from dispatch.configs import GluonConfig, SolveConfig
from dispatch.problem import plain_problem
from dispatch.routes import ROUTES
from dispatch.system import System, plain_system


def at_odd_sizes(sample):
    """Still in the sample's size class, but with a partial block, a partial tile and unaligned rows."""
    given = sample.problem
    n = given.n * 15 // 16 | 1
    if isinstance(given, System):
        columns = given.B and (given.columns - 1 | 1)
        return sample._replace(problem=plain_system(given.op, 3, n, columns, given.dtype, given.device, *given.options))
    odd = plain_problem(3, n, given.dtype, given.device)._replace(precision=given.precision, ragged=given.ragged)
    return sample._replace(problem=odd._replace(upper=given.ragged or given.precision == "fast"))


def other_ways(where):
    """Variants that wait or index differently: upper and staircase solves, mirrored products, squares of blocks."""
    halved = SolveConfig(panel_rows=128, panel_entries=0, large_entries=0, large_depth=0)
    for dtype in survey.DTYPES:
        solves = [("cholesky_solve", 29, 3), ("cholesky_solve", 91, 1), ("cholesky_solve", 91, 37)]
        for op, n, columns in (*solves, ("cholesky_inverse", 241, None)):
            yield survey.Sample("gluon", plain_system(op, 3, n, columns, dtype, where, False), halved)
    squares = GluonConfig(block_area=0, block_width=256, block_bytes=0, alone_rows=0)
    for precision in ("full", "fast"):  # aligned rows, with a partial tile
        yield survey.Sample("gluon", plain_problem(3, 612, torch.float32, where)._replace(precision=precision), squares)


def samples(where, device):
    plain = plain_problem(1, 1, torch.float32, where)
    usual = [each for each in survey.one_of_each(where, device) if not ROUTES[each.tier].first_unmet(plain, device)]
    return usual, [at_odd_sizes(sample) for sample in usual]


def kernels_of(samples, device):
    return {kernel.__name__ for sample in samples for kernel, _, _ in sample.launches(device)}


if __name__ == "__main__":
    where = torch.device("cuda", 0)
    device = capabilities.of_device(where)
    usual, odd = samples(where, device)
    for sample in usual + odd + (list(other_ways(where)) if device.sm >= 80 else []):
        if fault := probe.fault_in(sample, device):
            sys.exit(f"{sample}: {fault}")
    print(f"ran {len(kernels_of(odd, device))} kernels")
