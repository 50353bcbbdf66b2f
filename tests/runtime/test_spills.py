"""No kernel of a common call on sm_90 spills more than it did when it was last timed. No GPU is needed.

The assembler of a new Triton release, or a small change to a kernel, can push registers out to memory and cost a
quarter of the speed. After such a change, time the kernel on a GPU before you raise its number here.
"""

import json

import pytest
import torch
import triton

from dispatch.call import OPS, Sample
from dispatch.cli import survey
from dispatch.ops.factor import plain_factor
from dispatch.runtime import capabilities
from tests.support import python

pytestmark = pytest.mark.part("compiler")

SHAPES = [(4096, 8), (4096, 16), (4096, 32), (4096, 64), (2048, 65), (2048, 72), (100, 128), (64, 256), (1, 16384)]
RELEASES = ("3.6", "3.9")
# The most bytes that a thread spills, on each of those releases. Any other kernel spills nothing.
SPILLS = {
    "hopper_panel float32": (0, 8),
    "hopper_product float32": (96, 104),
    "hopper_sheet_product float32": (296, 264),
    "gaussian_gradient_q4 float64": (72, 112),
    "solve_q4 float64": (8, 16),
    "four_q4 float64": (32, 72),
    "one_q4_128 float64": (48, 40),
    "split_update float64": (8, 56),
    "tile_product float64": (0, 24),
}


def spills():
    device, meta, samples = capabilities.of_arch("sm_90"), torch.device("meta"), []
    for dtype in survey.DTYPES:
        solve = OPS["solve_triangular"].plain(1, 4096, 4096, dtype, meta, False, True, False)
        gradients = [OPS["cholesky_backward"].plain(4096, 32, 32, dtype, meta, False)]
        gradients += [OPS["gaussian_backward"].plain(4096, 32, None, dtype, meta)]
        factors = (plain_factor(*shape, dtype, meta) for shape in SHAPES)
        fused = OPS["solve"].plain(4096, 40, 1, dtype, meta, "solve")
        samples += [Sample("gluon", call) for call in (*factors, solve, fused, *gradients)]
    samples += [Sample("gluon", OPS["cholesky_inverse"].plain(1, 8192, None, torch.float32, meta, False))]
    jobs, found = survey.distinct_jobs(samples, device), {}
    for job, result in zip(jobs, survey.compile_jobs(jobs), strict=True):
        name = f"{job.launch()[0].__name__} {str(job.sample.call.matrix.dtype).removeprefix('torch.')}"
        found[name] = max(found.get(name, 0), result["spilled_bytes"])
    return found


@pytest.mark.slow
def test_no_new_spills():
    release = triton.__version__.rpartition(".")[0]
    if release not in RELEASES:
        pytest.skip(f"the kernels have not been timed on Triton {release}")
    result = python("-c", "import json; from tests.runtime.test_spills import spills; print(json.dumps(spills()))")
    assert result.returncode == 0, result.stderr
    found, allowed = json.loads(result.stdout), {name: most[RELEASES.index(release)] for name, most in SPILLS.items()}
    assert set(allowed) <= set(found)
    assert {name: size for name, size in found.items() if size > allowed.get(name, 0)} == {}
