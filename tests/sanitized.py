"""What `test_sanitizer` runs under each tool: every kernel, at aligned and at odd sizes.

Inputs are made and results are checked on the CPU, so that no other kernels run. The arguments are the tool, and
which part of how many to run.
"""

import sys

import torch

from dispatch import capabilities, probe, runners, survey
from dispatch.configs import GluonConfig, SolveConfig
from dispatch.problem import plain_problem
from dispatch.routes import ROUTES
from dispatch.system import System, plain_system
from tools.matrices import spd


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


def fault_on_noise(sample, device):
    """racecheck passes two writes of the same value, and a known matrix has few values. So it gets random ones."""
    problem, solves = sample.problem, isinstance(sample.problem, System)
    (known, *others), _ = probe.known_solve(problem) if solves else probe.known_factor(problem)
    A = spd("wishart", len(known), problem.n, problem.dtype) + torch.eye(problem.n)
    matrix = torch.linalg.cholesky(A).contiguous() if solves and problem.op not in ("solve", "residual") else A
    inputs = [matrix, *(map(torch.randn_like, others) if solves else others)]
    run = runners.native_runner(sample.program(device), problem.device, device)
    results = run(*(None if each is None else each.to(problem.device) for each in inputs), None, None)
    return None if all(result.cpu().isfinite().all() for result in results) else "a result that is not finite"


if __name__ == "__main__":
    where, (tool, part, parts) = torch.device("cuda", 0), sys.argv[1:]
    device = capabilities.of_device(where)
    usual, odd = samples(where, device)
    own = (usual + odd + (list(other_ways(where)) if device.sm >= 80 else []))[int(part) :: int(parts)]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for sample in own:
        if fault := (fault_on_noise if tool == "racecheck" else probe.fault_in)(sample, device):
            sys.exit(f"{sample}: {fault}")
    print("ran", *kernels_of(own, device))
