"""Two faults that otherwise only compute-sanitizer finds, since neither changes a result."""

import ast
import re

import pytest
import torch

from dispatch.cli import survey
from dispatch.runtime import runners
from tests.harness import sanitized
from tests.support import GPU, H100, ROOT

ACCESSES = ("load", "store", "atomic", "peek", "receive", "wait_for", "size_of")


def guarded_accesses(source):
    """Python skips the right side of `and` and `or`, and so do the interpreters. A compiled kernel does not.

    A number that every member has, such as its size, can be read in any case.
    """
    kernels = (node for node in ast.parse(source).body if re.match(r"@\w+\.jit", ast.unparse(node)))
    guarded = (
        operand
        for kernel in kernels
        for node in ast.walk(kernel)
        if isinstance(node, ast.BoolOp)
        for operand in node.values[1:]
    )
    calls = (each for operand in guarded for each in ast.walk(operand) if isinstance(each, ast.Call))
    accesses = (ast.unparse(call) for call in calls if any(word in ast.unparse(call.func) for word in ACCESSES))
    return [text for text in accesses if not re.fullmatch(r"size_of\(.*|\w+\.load\([A-Z]+ \+ (task\.)?member\)", text)]


def test_no_kernel_guards_an_access_with_and():
    assert guarded_accesses("@triton.jit\ndef f(P, n):\n    if n > 0 and tl.load(P) == 0: return") == ["tl.load(P)"]
    for path in (*ROOT.glob("gluon_kernels/**/*.py"), *ROOT.glob("triton_kernels/**/*.py")):
        assert guarded_accesses(path.read_text()) == [], path


PORTABLE = [
    pytest.param(each, id=sanitized.name_of(each), marks=[pytest.mark.slow] * (each.call.n > 64))
    for each in sanitized.samples(torch.device("cpu"), H100)
    if each.tier == "triton"
]


@pytest.mark.skipif(GPU, reason="watches Triton's interpreter")
@pytest.mark.parametrize("sample", PORTABLE)
def test_a_portable_kernel_reads_only_what_was_written(sample, monkeypatch):
    """Scratch starts with all bits set, and here so do the results."""
    from triton.runtime.interpreter import InterpreterBuilder

    honest = InterpreterBuilder.create_masked_load

    def watched(self, pointers, mask, *rest):
        loaded = honest(self, pointers, mask, *rest)
        if loaded.data.dtype.kind == "f":
            assert not (mask.data & (loaded.data.view(f"i{loaded.data.itemsize}") == -1)).any(), "it was never written"
        return loaded

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", watched)
    program = survey.program_of(sample, H100)
    places = [torch.empty_strided(view.shape, view.strides, dtype=view.dtype) for view in program.results]
    for place in places:
        place.untyped_storage().fill_(255)
    results = runners.interpret(program, torch.device("cpu"), tuple(sanitized.noise_for(sample.call)), *places)
    assert all(result.isfinite().all() for result in results)
