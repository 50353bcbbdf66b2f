"""After `--warm`, whole programs compile nothing on an H100.

They run on the CPU, where their calls are planned for that GPU and get made-up results. That takes a process of its
own, since the interpreter's kernels have no variants.
"""

import contextlib
import importlib
import itertools
import json
import sys
from functools import partial
from unittest import mock

import pytest
import torch

import dispatch
from dispatch import drop_in
from dispatch.cli import survey
from dispatch.planning import plans
from dispatch.runtime import runners
from dispatch.runtime.compiler import variant_of
from dispatch.tiers.configs import Setup
from tests.support import H100, ROOT, assuming, python
from tools import jobs, likelihood, steps, whole_jobs

pytestmark = [pytest.mark.slow, pytest.mark.part("compiler"), pytest.mark.xdist_group("warming")]  # one makes `found`

# Each route and each alignment, mostly at other orders than those that `--warm` lists.
ORDERS = [1, 3, 8, 11, 16, 20, 31, 32, 50, 64, 100, 208, 258, 500, 777, 1024, 2050, 2304, 3076, 7372, 11008, 20001]
LIBRARIES = [(torch.linalg, torch), (dispatch, dispatch)]


def made_up(program, inputs, *places):
    """No failures, and identities where those are cheap. Memory that is never touched costs nothing."""
    results = [
        torch.empty_strided(view.shape, view.strides, dtype=view.dtype) if place is None else place
        for view, place in itertools.zip_longest(program.results, places)
    ]
    for result in results:
        if result.numel() > 1 << 20:
            continue
        result.zero_()
        if result.dim() > 1 and result.is_floating_point():
            result.diagonal(0, -2, -1).fill_(1)
    return tuple(results)


@contextlib.contextmanager
def listing():
    """Under `install()`, gives a dictionary that gains each variant that is launched, and the first call to do so."""
    launched, program_for = {}, plans.program_for

    def listed(tier, call, setup):
        program = program_for(tier, call, setup)
        shapes = [[getattr(size, "example", size) for size in view.shape] for view in call.inputs if view]
        for launch in program.launches:
            launched.setdefault(variant_of(launch), f"{call.op.name}{call.options} of {shapes} {call.matrix.dtype}")
        return program

    with (
        mock.patch.object(plans, "program_for", listed),
        mock.patch.object(plans, "check_products"),
        mock.patch.object(runners, "native_runner", lambda program, *_: partial(made_up, program)),
        mock.patch.object(drop_in, "DISPATCH_KEY", "CPU"),
        assuming(Setup(H100)),
        dispatch.install(),
    ):
        yield launched


def report(*programs):
    """Prints how many variants are warmed, and for each program those that it launches and those that are cold."""
    warmed = {
        variant_of(job.launch()) for job in survey.distinct_jobs(survey.everyday(torch.device("meta"), H100), H100)
    }
    found = {}
    for program in programs:
        with listing() as launched:
            program()
        cold = [f"{each.kernel.__name__}, for {call}" for each, call in launched.items() if each not in warmed]
        found[program.__name__] = dict(launched=len(launched), cold=cold)
    print(json.dumps(dict(found, warmed=len(warmed))))


def the_jobs():
    """At the benchmark's sizes, but for the largest batches."""
    for job in whole_jobs.whole_jobs():
        if isinstance(job, whole_jobs.ChangingJob):
            for batch, n in job.job.shapes:
                A = torch.empty(batch, n, n, dtype=job.dtype)
                job.job.function(steps.TORCH, A, torch.empty(batch, n, 1, dtype=job.dtype))
        elif job.name != "gptq_layer":  # whose calls are those of the chain
            sizes = job.sizes | {"batch": min(job.sizes["batch"], 9000)} if "batch" in job.sizes else job.sizes
            with mock.patch.object(jobs, "covariance", identities):
                (job.ours or job.build)(job.dtype, **sizes)()


def identities(*batch, n, dtype):
    return torch.eye(n, dtype=dtype).repeat(*batch, 1, 1)


def the_likelihoods():
    for batch, n in likelihood.SHAPES:
        dispatch.explain(A := torch.empty(batch, n, n))
        likelihood.gradient(A, torch.empty(batch, n))


def the_examples():
    """At their sizes for a GPU, but with fewer steps, and 3,072 points in place of 6,000."""
    sys.path.insert(0, str(ROOT / "examples"))
    names = "bayesian_optimization", "gp_regression", "gptq", "kalman_filter", "preconditioned_cg"
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*names, "comparison", "torchscript"}
    optimization, regression, gptq, kalman, cg = map(importlib.import_module, names)
    optimization.optimise(200, 2, 2)
    for loss in (regression.ExactMarginalLogLikelihood, regression.FactoredLogLikelihood):
        regression.fit_and_predict(1, 3072, 1, loss)
    gptq.in_place(torch.empty(11008, 11008))
    kalman.track(lambda S, B: dispatch.solve_ex(S, B).result, torch.ones(2, 1 << 18, 3, 1), torch.ones(1 << 18, 3, 3))
    solve_lower = partial(dispatch.solve_triangular, upper=False)
    kalman.track_square_root(kalman.by_update, solve_lower, *kalman.simulate(4096, 2))
    cg.on_dispatch(torch.empty(8192, 8192, dtype=torch.float64), 100)


def matrices():
    for dtype, n, batch in itertools.product(survey.DTYPES, ORDERS, [(), (7,), (640,)]):
        if not batch or batch[0] * n * n <= 1 << 25:
            yield torch.empty(*batch, n, n, dtype=dtype).requires_grad_()


def summed(result, *inputs):
    """The backward pass of `result.sum()`."""
    torch.autograd.grad(result, inputs, result.new_ones(()).expand(result.shape))


def factor_gradients():
    for A, upper, library in itertools.product(matrices(), (False, True), (torch.linalg, dispatch)):
        summed(L := library.cholesky(A, upper=upper), A)
        torch.autograd.grad(library.cholesky(A.mT, upper=upper), A, torch.empty(L.shape, dtype=L.dtype))


def solve_gradients():
    for A, columns in itertools.product(matrices(), (1, 3, 16, 130)):
        B = A.new_empty(*A.shape[:-1], columns).requires_grad_()
        summed(dispatch.solve(A, B), A, B)


def triangle_gradients():
    """With torch's formulas and with ours."""
    sizes = [(1, 5), (9, 16), (3, 100), (1, 320), (1 << 17, 8), (1 << 15, 16), (9000, 31), (128, 256), (1, 2900)]
    for dtype, (batch, n), columns, upper in itertools.product(survey.DTYPES, sizes, (1, 16), (False, True)):
        A = torch.empty(batch, n, n, dtype=dtype).requires_grad_()
        B = A.new_empty(batch, n, columns).requires_grad_()
        for linalg, top in LIBRARIES:
            L = linalg.cholesky(A, upper=upper).detach().requires_grad_()
            summed(linalg.solve_triangular(L, B, upper=upper), L, B)
            summed(linalg.solve_triangular(L, B.mT, upper=upper, left=False), L, B)
            summed(top.cholesky_solve(B, L, upper), L, B)
            if not upper:
                summed(top.cholesky_inverse(L), L)


def plain_calls():
    for A, (linalg, top) in itertools.product(matrices(), LIBRARIES):
        L = linalg.cholesky_ex(A := A.detach()).L
        top.cholesky_inverse(L), dispatch.logdet(A)
        for columns in (1, 5, A.shape[-1]):
            B = A.new_empty(*A.shape[:-1], columns)
            top.cholesky_solve(B, L), linalg.solve_triangular(L.mT, B, upper=True)
            linalg.solve_triangular(L, B.mT, upper=False, left=False)


def a_strided_matrix():
    dispatch.cholesky(torch.empty(2000, 48, 96)[..., ::2])


WARM = the_jobs, the_likelihoods, the_examples, plain_calls, factor_gradients, solve_gradients, triangle_gradients


@pytest.fixture(scope="module")
def found():
    code = "from tests.runtime.test_warming import *; report(*WARM, a_strided_matrix)"
    result = python("-c", code, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")  # or the examples would use a GPU
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", [program.__name__ for program in WARM])
def test_only_warmed_variants_are_launched(name, found):
    assert found[name]["launched"] > 0
    assert found[name]["cold"] == []


def test_a_layout_that_is_not_warmed_is_noticed(found):
    (cold,) = found["a_strided_matrix"]["cold"]
    assert cold.startswith("two_q4_64, for cholesky")


def test_warming_stays_affordable(found):
    assert found["warmed"] <= 1200
