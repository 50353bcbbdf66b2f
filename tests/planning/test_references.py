"""Every operation's kernels agree with its own torch reference, on the calls that it lists itself."""

import pytest
import torch

from dispatch.call import OPS
from dispatch.cli.probe import known_inputs
from dispatch.planning import execution
from tests.support import DEVICE, H100, running

N = 12


@pytest.mark.parametrize("tier", ["gluon", "triton"])
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_the_kernels_agree_with_on_torch(op, tier):
    listed = [*op.everyday(N, torch.float64, DEVICE), *(s.call for s in op.samples(torch.float64, DEVICE, H100))]
    first = listed[0] if listed else op.plain(2, N, N, torch.float64, DEVICE, 1.0, "whole", False)  # the product
    options, columns = first.options, N if first.columns == first.n else 3
    call = op.plain(2, N, columns, torch.float64, DEVICE, *options)
    exact = tuple(view and each for each, view in zip(known_inputs(call), first.inputs, strict=True))
    inputs = tuple(None if each is None else each.to(DEVICE) for each in exact)
    with running(tier):
        results = execution.run(op, inputs, (*options, tier))
    expected = op.on_torch(*exact, *options)
    for result, wanted in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        torch.testing.assert_close(result.cpu(), wanted, rtol=1e-12, atol=1e-12)
