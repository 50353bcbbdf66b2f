"""The float64 product gets the layout that Triton expects, and on sm_90 the fast instruction. No GPU is needed."""

import json

import pytest

from tests.support import python

pytestmark = pytest.mark.part("compiler")

CODE = """
import json, re, sys, torch, triton
real, triton.__version__ = triton.__version__, sys.argv[1]
from dispatch.runtime import capabilities, compiler
from dispatch.cli import survey
from dispatch.ops.factor import FACTOR
from gluon_kernels.tile.float64_mma import instruction_rows
found = {"rows": instruction_rows(), "release": real}
triton.__version__ = real
for arch in ("sm_80", "sm_90"):
    device = capabilities.of_arch(arch)
    jobs = survey.distinct_jobs(FACTOR.samples(torch.float64, torch.device("meta"), device), device)
    launch = next(job.launch() for job in jobs if job.launch()[0].__name__ == "split_update")
    ptx = compiler.compile_variant(compiler.variant_of(launch), device).asm["ptx"]
    found[arch] = sorted(set(re.findall(r"mma\\.sync\\.aligned\\.(m\\w+)", ptx)))
print(json.dumps(found))
"""
ROWS = {"3.6": 16, "3.7": 16, "3.8": 8, "3.9": 8}


@pytest.mark.slow
@pytest.mark.parametrize("claimed", ["3.6.0", "3.9.0"])
def test_the_shape_comes_from_the_compiler_and_not_from_its_version(claimed, tmp_path):
    result = python("-c", CODE, claimed, TRITON_CACHE_DIR=str(tmp_path), TRITON_STORE_BINARY_ONLY="0")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["rows"] in ([ROWS[found["release"][:3]]] if found["release"][:3] in ROWS else [8, 16])
    assert (found["sm_80"], found["sm_90"]) == (["m8n8k4"], ["m16n8k16"])
