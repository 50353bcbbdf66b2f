"""What `test_sanitizer` runs under each tool: every kernel, at aligned and at odd sizes.

Inputs are made and results are checked on the CPU, so that no other kernels run. The arguments are the tool, and
which part of how many to run.
"""

import sys

import torch

from dispatch.call import OPS, Sample
from dispatch.cli import probe, survey
from dispatch.ops.factor import FACTOR, plain_factor
from dispatch.planning.selection import first_unmet
from dispatch.runtime import capabilities, runners
from dispatch.tiers.configs import AT_ANY_SIZE, EVERY_VARIANT, GluonConfig, SolveConfig
from tools.matrices import spd


def at_odd_sizes(sample):
    """Still in the sample's size class, but with a partial block, a partial tile and unaligned rows."""
    call = sample.call
    n, dtype, where = call.n * 15 // 16 | 1, call.matrix.dtype, call.matrix.device
    ragged = call.op.operands[-1] == "sizes" and call.inputs[-1] is not None
    if call.op is not FACTOR:
        columns = n if call.columns == call.n else call.columns and (call.columns - 1 | 1)
        return sample._replace(call=call.op.plain(3, n, columns, dtype, where, *call.options, ragged=ragged))
    _, _, precision = call.options
    return sample._replace(call=plain_factor(3, n, dtype, where, ragged or precision == "fast", precision, ragged))


def other_ways(where):
    """Variants that wait or index differently: upper solves, triangular B, mirrored products, squares of blocks."""
    halved = SolveConfig(panel_rows=128, panel_entries=0, large_entries=0, large_depth=0)
    for dtype in survey.DTYPES:
        solves = [("cholesky_solve", 29, 3), ("cholesky_solve", 91, 1), ("cholesky_solve", 91, 37)]
        for op, n, columns in (*solves, ("cholesky_inverse", 241, None)):
            yield Sample("gluon", OPS[op].plain(3, n, columns, dtype, where, False), (halved, EVERY_VARIANT))
    squares = GluonConfig(block_area=0, block_width=256, block_bytes=0, alone_rows=0)
    for precision in ("full", "fast"):  # aligned rows, with a partial tile
        yield Sample("gluon", plain_factor(3, 612, torch.float32, where, precision=precision), (squares, AT_ANY_SIZE))


def samples(where, device):
    plain = plain_factor(1, 1, torch.float32, where)
    usual = [each for each in survey.one_of_each(where, device) if not first_unmet(each.tier, plain, device)]
    return usual, [at_odd_sizes(sample) for sample in usual]


def kernels_of(samples, device):
    return {kernel.__name__ for sample in samples for kernel, _, _ in survey.program_of(sample, device).launches}


def fault_on_noise(sample, device):
    """racecheck passes two writes of the same value, and a known matrix has few values. So it gets random ones."""
    call, (batch, n, _), where = sample.call, sample.call.matrix.shape, sample.call.matrix.device
    A = spd("wishart", batch, n, call.matrix.dtype) + torch.eye(n)
    L = torch.linalg.cholesky(A).contiguous()

    def noise(name, view, known):
        if name == "sizes":
            return known
        return A if name == "A" else L if name in ("L", "T") else torch.randn(view.shape, dtype=view.dtype) / (4 * n)

    operands = zip(call.op.operands, call.inputs, probe.known_inputs(call), strict=True)
    inputs = tuple(view and noise(name, view, known).to(where) for name, view, known in operands)
    results = runners.native_runner(survey.program_of(sample, device), where, device)(inputs)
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
