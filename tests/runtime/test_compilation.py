"""Every kernel compiles for every supported architecture, with no GPU needed."""

import json

import pytest
import torch

from dispatch.call import OPS, Sample
from dispatch.cli.survey import distinct_jobs
from dispatch.ops.factor import plain_factor
from dispatch.runtime.capabilities import Capabilities, of_arch
from dispatch.runtime.compiler import variant_of
from dispatch.tiers.configs import GluonConfig, default_config
from tests.support import architectures, python

pytestmark = pytest.mark.part("compiler")

EITHER_DTYPE = {"one_a_lane", "eight_q4", "four_q4", "one_a_warp", "one_q4_128"}
EITHER_DTYPE |= {"prepare", "ryuko_panel", "split_update"}
HOPPER = {"hopper_panel", "hopper_update"}
PORTABLE = {"factor_block", "factor_column", "dot_update"}
SOLVES = {"solve_q4", "clear_flags", "vector_solve", "tile_solve", "tile_gradient", "tile_product"}
PORTABLE_SOLVES = {"eliminate", "tiny_solve", "substitute", "identity", "tiny_product", "dot_product", "solve_gradient"}
PORTABLE_SOLVES |= {"residual", "triangle_times_vector", "density_gradient"}
HOPPER_PRODUCTS = {"hopper_product", "hopper_sheet_product"}
SHEETS = {"upper_identity", "row_scales", "compare_scales", "split_tiles", "sheet_product", "add_diagonal_tiles"}
GAUSSIAN, PORTABLE_GAUSSIAN = {"gaussian_q4", "gaussian_gradient_q4"}, {"gaussian_tile", "log_density"}
COMPLEX = {"complex_q4", "complex_panel", "complex_vector_solve", "complex_tile_solve"}
PORTABLE_COMPLEX = {"factor_block", "substitute", "complex_product", "identity"}
FAMILY = {"pivoted_columns", "dot_product", "find_rotations", "rotate_rows", "reflect"}
PORTABLE_SOLVES |= {"pivoted_block", "pivoted_panel", "reflect"}
INSTRUCTIONS = {"sm_80": "mma.sync", "sm_90": "wgmma", "sm_100": "tcgen05", "sm_120": "mma.sync", "gfx942": "mfma"}


def names(tier, dtype, ragged=False, precision="full"):
    wanted = dict(dtype=dtype, ragged=ragged, precision=precision).items()
    return {kernel["name"] for kernel in tier["kernels"] if wanted <= kernel.items()}


@architectures("sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942")
def test_every_kernel_compiles_within_the_shared_memory_limit(arch):
    result = python("tools/probe.py", "--arch", arch, "--json", "--require", "gluon")
    report = json.loads(result.stdout)
    gluon, triton, _ = report["targets"][0]["tiers"]
    expected = set() if arch in ("sm_75", "gfx942") else EITHER_DTYPE
    single = expected and expected | {"two_q4_64"} | (HOPPER if arch == "sm_90" else set())
    products = HOPPER_PRODUCTS if arch == "sm_90" else set()
    borrowed = {"packed_update"} if default_config("gluon", torch.float32, of_arch(arch)) != GluonConfig() else set()
    assert (report["version"], result.returncode) == (1, 0 if expected else 1), result.stderr
    assert names(gluon, "float32") - borrowed == (single and single | SOLVES | FAMILY | products)
    assert names(gluon, "float64") == (expected and expected | FAMILY | SOLVES - {"clear_flags"})  # which has no dtype
    for dtype in ("complex64", "complex128"):
        assert names(gluon, dtype) == (expected and COMPLEX | {"complex_finish"})
        assert names(triton, dtype) == PORTABLE_COMPLEX | (set() if expected else {"complex_finish"})
        assert names(gluon if expected else triton, dtype, ragged=True) == {"complex_finish"}
    # `eight_q4` and `two_q4_64` share `four_q4`'s body. `test_other_layouts_compile` has the ragged `one_a_warp`.
    ragged = expected and expected - {"eight_q4", "one_a_warp"} | GAUSSIAN
    assert names(gluon, "float32", ragged=True) == ragged | single & HOPPER | borrowed
    assert names(gluon, "float64", ragged=True) == ragged
    assert names(triton, "float64") == PORTABLE | PORTABLE_SOLVES
    sheets, packed = (set(), set()) if arch == "sm_75" else (SHEETS, {"packed_update"})
    assert names(triton, "float32") == PORTABLE | packed | PORTABLE_SOLVES | {"symmetric_part"} | sheets
    ragged = PORTABLE | packed | ({"dot_product"} if sheets else set())
    assert names(triton, "float32", ragged=True) == ragged | PORTABLE_GAUSSIAN
    blocked = single & {"prepare", "ryuko_panel", "split_update", *HOPPER}
    assert names(gluon, "float32", precision="fast") == blocked - {"prepare"}  # which is that of full precision
    assert names(gluon, "float32", precision="coarse") == (blocked if arch in ("sm_90", "sm_120") else set())
    assert names(triton, "float32", precision="fast") == packed  # sm_75 gets full precision
    for kernel in gluon["kernels"] + triton["kernels"]:
        assert (kernel["error"], kernel["ran"]) == (None, False)
        assert 1 <= kernel["registers"] <= (512 if arch == "gfx942" else 255)
        if kernel["name"] == "packed_update":
            assert kernel["instructions"] == [INSTRUCTIONS[arch]]
            assert arch != "sm_100" or kernel["spilled_bytes"] == 0
        elif kernel["name"] in ("split_update", "factor_block"):
            assert kernel["instructions"] == ["mma.sync"] * (kernel["name"] == "split_update")


@pytest.mark.slow
def test_the_reported_registers_are_those_that_the_assembler_was_allowed():
    """A lane that holds a triangle of 36 floats needs 36 registers for that alone."""
    code = """
import json
from dispatch.runtime import capabilities, compiler
from tests.runtime.test_compilation import samples_for, torch, variants_of
(free,) = variants_of(samples_for([(5, 8)]))
capped = free._replace(options=(*free.options, ("maxnreg", 32)))
compiled = [compiler.compile_variant(each, capabilities.of_arch("sm_90")) for each in (free, capped)]
print(json.dumps([compiler.resources_of(each) for each in compiled]))
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    free, capped = json.loads(result.stdout)
    assert (free["registers"] >= 36, free["spilled_bytes"]) == (True, 0)
    assert (capped["registers"], capped["spilled_bytes"] > 0) == (32, True)


@pytest.mark.slow
def test_other_layouts_compile():
    """The stand-in ignores layouts, so only the compiler can find a wrong one."""
    code = """
import torch
from dispatch.call import OPS
from dispatch.cli import survey
from dispatch.ops.factor import plain_factor
from dispatch.runtime import capabilities
from dispatch.runtime.program import View
device, samples, meta = capabilities.of_arch("sm_90"), [], torch.device("meta")
for sample in survey.one_of_each(meta, device):
    call, calls = sample.call, []
    n, dtype = call.n, call.matrix.dtype
    if call.op.name == "solve":
        calls = [OPS["cholesky_solve"].plain(2, 19, 3, dtype, meta, True)]
    elif call.op.name == "solve_triangular":
        T, B = View.empty((2, n, n), dtype, meta), View.empty((2, call.columns, n), dtype, meta)
        from_the_right = call._replace(inputs=(T, B), options=(True, False, False))
        calls = [from_the_right, call.op.plain(2, n - 1, call.columns, dtype, meta, True, True, False)]
    elif call.op.name == "cholesky" and call.inputs[1] is None:
        upper = plain_factor(5, n, dtype, meta, upper=True, precision=call.options[2], ragged=True)
        n = max(2, n - 5)
        strided = View((2, n, n), (2 * n * n, 2 * n, 2), dtype, meta, 4 // dtype.itemsize)
        calls = [upper, call._replace(inputs=(strided, None))]
    samples += [sample._replace(call=each) for each in calls if sample.tier == "gluon"]
print({result.get("error") for result in survey.compile_jobs(survey.distinct_jobs(samples, device))})
"""
    result = python("-c", code)
    assert result.stdout == "{None}\n", result.stderr


META, H100 = torch.device("meta"), Capabilities("cuda", "sm_90", triton=(3, 6))


def variants_of(samples):
    return {variant_of(job.launch()) for job in distinct_jobs(samples, H100)}


def samples_for(shapes, tier="gluon", dtype=torch.float32, upper=False):
    return (Sample(tier, plain_factor(*shape, dtype, META, upper)) for shape in shapes)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 3, 10, 24, 100, 200, 512, 4096])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_growing_order_compiles_at_most_26_kernels(batch, upper, dtype):
    assert len(variants_of(samples_for(((batch, n) for n in range(1, 1101)), dtype=dtype, upper=upper))) <= 26


@pytest.mark.parametrize("op, options", [("solve", ("solve",)), ("cholesky_solve", (False,))])
@pytest.mark.parametrize("columns", [1, 512])
def test_a_growing_solve_compiles_few_kernels(op, options, columns):
    orders = range(17, 65 if op == "solve" else 600)
    calls = (OPS[op].plain(1, n, columns, torch.float64, META, *options) for n in orders)
    assert len(variants_of(Sample("gluon", call) for call in calls)) <= 12


@pytest.mark.slow
def test_the_portable_tier_does_too():
    code = """
from tests.runtime.test_compilation import samples_for, torch, variants_of
shapes = [(512, n) for n in (*range(1, 130), *range(1050, 1101))]
print(max(len(variants_of(samples_for(shapes, "triton", dtype))) for dtype in (torch.float32, torch.float64)))
"""
    assert int(python("-c", code).stdout) <= 20


@pytest.mark.slow
def test_a_kernel_is_found_on_disk_whatever_was_compiled_before_it():
    code = """
import sys, torch
from dispatch.runtime import capabilities, compiler
from dispatch.cli import survey
device = capabilities.of_arch("sm_90")
samples = survey.one_of_each(torch.device("meta"), device)
launches = [launch for sample in samples for launch in survey.program_of(sample, device).launches]
print(sorted({compiler.variant_of(launch).kernel.cache_key for launch in launches[:: int(sys.argv[1])]}))
"""
    forwards, backwards = (python("-c", code, step) for step in (1, -1))
    assert forwards.returncode == 0, forwards.stderr
    assert forwards.stdout == backwards.stdout
