"""Every kernel compiles for every supported architecture, with no GPU needed."""

import json

import pytest
import torch

from dispatch import tuning
from dispatch.capabilities import Capabilities
from dispatch.compiler import variant_of
from dispatch.configs import SolveConfig
from dispatch.problem import plain_problem
from dispatch.survey import Sample, distinct_jobs
from dispatch.system import plain_system
from tests.support import python

EITHER_DTYPE = {"one_a_lane", "eight_q4", "four_q4", "one_q4_128", "prepare", "ryuko_panel", "split_update"}
HOPPER = {"hopper_panel", "hopper_update"}
PORTABLE = {"factor_block", "solve_below", "dot_update"}
SOLVES = {"solve_q4", "clear_flags", "vector_solve", "tile_solve", "tile_product"}
PORTABLE_SOLVES = {"eliminate", "tiny_solve", "substitute", "identity", "tiny_product", "dot_product", "solve_gradient"}
PORTABLE_SOLVES |= {"residual"}


def names(tier, dtype, ragged=False, precision="full"):
    wanted = dict(dtype=dtype, ragged=ragged, precision=precision).items()
    return {kernel["name"] for kernel in tier["kernels"] if wanted <= kernel.items()}


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_every_kernel_compiles_within_the_shared_memory_limit(arch):
    result = python("tools/probe.py", "--arch", arch, "--json", "--require", "gluon")
    report = json.loads(result.stdout)
    gluon, triton, _ = report["targets"][0]["tiers"]
    expected = set() if arch in ("sm_75", "gfx942") else EITHER_DTYPE
    single = expected and expected | {"two_q4_64"} | (HOPPER if arch == "sm_90" else set())
    assert (report["version"], result.returncode) == (1, 0 if expected else 1), result.stderr
    assert names(gluon, "float32") == (single and single | SOLVES | ({"hopper_product"} if arch == "sm_90" else set()))
    assert names(gluon, "float64") == (expected and expected | SOLVES - {"clear_flags"})  # which has no dtype
    assert names(gluon, "float32", ragged=True) == single - {"eight_q4", "two_q4_64"}  # these share four_q4's body
    assert names(gluon, "float64", ragged=True) == expected - {"eight_q4"}
    assert names(triton, "float32") == names(triton, "float64") == PORTABLE | PORTABLE_SOLVES
    assert names(triton, "float32", ragged=True) == PORTABLE
    blocked = single & {"prepare", "ryuko_panel", "split_update", *HOPPER}
    assert names(gluon, "float32", precision="fast") == blocked - {"prepare"}  # which is that of full precision
    assert names(gluon, "float32", precision="coarse") == (blocked if arch in ("sm_90", "sm_120") else set())
    assert names(triton, "float32", precision="fast") == {"choose_units", "solve_below", "dot_update"}
    for kernel in gluon["kernels"] + triton["kernels"]:
        assert (kernel["error"], kernel["ran"]) == (None, False)
        assert kernel["registers"] > 0


def test_other_layouts_compile():
    """The stand-in ignores layouts, so only the compiler can find a wrong one."""
    code = """
import torch
from dispatch import capabilities, survey
from dispatch.system import plain_system
device, samples, meta = capabilities.of_arch("sm_90"), [], torch.device("meta")
for sample in survey.solves(meta):
    op, n, columns, dtype = sample.problem.op, sample.problem.n, sample.problem.columns, sample.problem.dtype
    if sample.tier == "gluon" and op == "solve":
        samples.append(sample._replace(problem=plain_system("cholesky_solve", 2, 19, 3, dtype, meta, True)))
    elif sample.tier == "gluon":
        for left in (False, True):
            system = plain_system(op, 2, n - left, columns, dtype, meta, True, left, False)
            shape = system.B.shape if left else torch.Size((2, columns, n))
            B = system.B if left else system.B._replace(shape=shape, strides=(n * columns, n, 1))
            samples.append(sample._replace(problem=system._replace(B=B)))
for sample in survey.factorizations(meta, device):
    n = max(2, sample.problem.n - 5)
    source = ((2 * n * n, 2 * n, 2), 4)
    if sample.tier == "gluon" and not sample.problem.ragged:
        samples.append(sample._replace(problem=sample.problem._replace(upper=True, ragged=True)))
        samples.append(sample._replace(problem=sample.problem._replace(shape=torch.Size((2, n, n)), source=source)))
print({result.get("error") for result in survey.compile_jobs(survey.distinct_jobs(samples, device))})
"""
    result = python("-c", code)
    assert result.stdout == "{None}\n", result.stderr


META, H100 = torch.device("meta"), Capabilities("cuda", "sm_90", triton=(3, 6))


def variants_of(samples):
    return {variant_of(job.launch()) for job in distinct_jobs(samples, H100)}


def samples_for(shapes, tier="gluon", dtype=torch.float32, upper=False):
    problems = (plain_problem(*shape, dtype, META, upper) for shape in shapes)
    return (Sample(tier, problem, tuning.config_for(tier, problem, H100)) for problem in problems)


@pytest.mark.parametrize("batch", [1, 3, 10, 24, 100, 200, 512])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_growing_order_compiles_at_most_twenty_kernels(batch, upper, dtype):
    assert len(variants_of(samples_for(((batch, n) for n in range(1, 1101)), dtype=dtype, upper=upper))) <= 20


@pytest.mark.parametrize("op, options", [("solve", ()), ("cholesky_solve", (False,))])
@pytest.mark.parametrize("columns", [1, 512])
def test_a_growing_solve_compiles_few_kernels(op, options, columns):
    orders = range(17, 65 if op == "solve" else 600)
    systems = (plain_system(op, 1, n, columns, torch.float64, META, *options) for n in orders)
    assert len(variants_of(Sample("gluon", system, SolveConfig()) for system in systems)) <= 12


def test_the_portable_tier_does_too():
    code = """
from tests.test_compilation import samples_for, torch, variants_of
shapes = [(512, n) for n in (*range(1, 130), *range(1050, 1101))]
print(max(len(variants_of(samples_for(shapes, "triton", dtype))) for dtype in (torch.float32, torch.float64)))
"""
    assert int(python("-c", code).stdout) <= 20


def test_warming_covers_contiguous_input():
    code = """
import dispatch
from dispatch import drop_in
from dispatch.survey import everyday
from tests.test_compilation import *
warmed = variants_of(everyday(META, H100))
shapes = [(batch, n) for batch in (1, 7, 640) for n in (3, 24, 50, 100, 777, 1000, 3000, 11008)]
systems = [plain_system("cholesky_solve", *shape, 1, torch.float32, META, False) for shape in shapes]
used = variants_of(samples_for(shapes)) | variants_of(samples_for(shapes, dtype=torch.float64))
print(used | variants_of(Sample("gluon", system, SolveConfig()) for system in systems) <= warmed)
launches = []
dispatch.capabilities.of_device = lambda device: H100
dispatch.runners.native_runner = lambda program, *_: launches.extend(program.launches)
for n, columns in ((5, 2), (30, 1), (100, 50), (801, 801)):
    A, B = torch.empty(3, n, n), torch.empty(3, n, columns)
    drop_in.cholesky_ex(A), drop_in.cholesky_solve(B, A.mT, False), drop_in.cholesky_inverse(A.mT)
    drop_in.solve_triangular(A.mT, B, upper=False), drop_in.solve_triangular(A, B, upper=True)
print({variant_of(launch).kernel.__name__ for launch in launches if variant_of(launch) not in warmed})
"""
    result = python("-c", code)
    assert result.stdout == "True\nset()\n", result.stderr


def test_a_kernel_is_found_on_disk_whatever_was_compiled_before_it():
    code = """
import sys, torch
from dispatch import capabilities, compiler, survey
device = capabilities.of_arch("sm_90")
launches = [launch for sample in survey.one_of_each(torch.device("meta"), device) for launch in sample.launches(device)]
print(sorted({compiler.variant_of(launch).kernel.cache_key for launch in launches[:: int(sys.argv[1])]}))
"""
    forwards, backwards = (python("-c", code, step) for step in (1, -1))
    assert forwards.returncode == 0, forwards.stderr
    assert forwards.stdout == backwards.stdout
