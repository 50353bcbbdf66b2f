"""The manual's new operation works as it says, with no change to any other file."""

import re
from unittest import mock

import pytest
import torch

from dispatch.call import OPS
from dispatch.cli import survey
from tests.support import DEVICE, H100, ROOT, normal, running, spd


@pytest.fixture
def gram():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    with mock.patch.dict(OPS):
        exec(code, names := {})
        yield names["gram"]


@pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
def test_it_runs_on_each_tier(gram, tier):
    A, B = spd("wishart", 2, 20, torch.float64), normal(20, 3, dtype=torch.float64)
    with running(tier) as records:
        found = gram(torch.linalg.cholesky(A), B)
    torch.testing.assert_close(found, B.mT @ torch.linalg.solve(A, B), rtol=1e-12, atol=1e-12)
    assert [(record.op, record.details) for record in records] == [("gram", {"columns": 3})]


def test_the_probe_finds_its_samples(gram):
    own = [sample for sample in survey.one_of_each(DEVICE, H100) if sample.call.op.name == "gram"]
    kernels = {kernel.__name__ for sample in own for kernel, _, _ in survey.program_of(sample, H100).launches}
    assert kernels == {"clear_flags", "vector_solve", "tiny_product"}
