"""What `test_soak` runs: seeded random calls from four threads on their own streams, while another keeps the SMs busy.

Every thread makes every call, in an order of its own, and there are two passes. One result of a call is held against
torch, and the other seven must have the same bits. Memory is compared between the ends of the passes.
"""

import faulthandler
import gc
import json
import math
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

import dispatch
from dispatch.ops.factor import within
from tests.support import DEVICE, GPU, assert_factor, assert_reduced, assert_solution

THREADS, PASSES, ROUND = 4, 2, 125
PATIENCE = 1800  # seconds for a round, which may have to compile
FACTORS = ("cholesky", "cholesky_ex", "in place", "ragged", "reduced")
SOLVES = ("solve_triangular", "cholesky_solve", "cholesky_inverse", "solve_ex", "logdet")
LAYOUTS = ("rows", "rows", "columns", "corner")


class Case(NamedTuple):
    seed: int
    op: str
    tier: str
    dtype: torch.dtype
    batch: int
    n: int
    columns: int
    layout: str
    upper: bool
    fault: float | None  # on the diagonal of one member
    member: int
    row: int


class Outcome(NamedTuple):
    result: torch.Tensor | None
    info: torch.Tensor | None
    error: str | None
    arithmetic: str | None


def draw_case(seed):
    draw = random.Random(seed)

    def spread(low, high):
        return round(low * (high / low) ** draw.random())

    op, tier = draw.choice(FACTORS + SOLVES), "triton" if seed % 8 == 0 else "gluon"
    dtype = torch.float32 if op == "reduced" else draw.choice([torch.float32, torch.float64])
    n = spread(129 if op == "reduced" else 1, 300 if tier == "triton" else 1200)
    batch = spread(1, max(1, min(5000, (1 << 20) // n**2)))
    if GPU and seed % 25 == 1:  # enough work for the kernels of large problems
        n = spread(400, 4500)
        batch = (1 << 25) // n**2 + 1
    if GPU and seed % 250 == 126:  # and for fp8
        op, dtype, batch, n = "reduced", torch.float32, 1, spread(10400, 14000)
    plain = op in ("ragged", "reduced", "logdet")
    layout, upper = ("rows", False) if plain else (draw.choice(LAYOUTS), draw.random() < 0.3)
    fault = draw.choice([None, None, None, math.nan, -1.0])
    if op == "reduced" and batch == 1 and seed % 3:  # leave most of the largest a factor to check
        fault = None
    where = draw.randrange(batch), draw.randrange(n)
    return Case(seed, op, tier, dtype, batch, n, spread(1, 2 * min(n, 300)), layout, upper, fault, *where)


def placed(tensor, layout):
    if layout == "corner":
        batch, rows, columns = tensor.shape
        return tensor.new_full((batch, rows + 2, columns + 3), math.nan)[:, 1:-1, 1:-2].copy_(tensor)
    return tensor.mT.clone(memory_format=torch.contiguous_format).mT if layout == "columns" else tensor.clone()


def inputs_for(case):
    """The matrix that the call is given, which for a solve is a factor, B, and `sizes`."""
    source = dict(device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(case.seed))
    G = torch.randn(case.batch, case.n, min(case.n, 256), dtype=case.dtype, **source)
    A = G @ G.mT / case.n + torch.eye(case.n, device=DEVICE)
    A = A.tril() + A.tril(-1).mT
    if case.op in SOLVES[:3]:
        A = torch.linalg.cholesky_ex(A, upper=case.upper).L.contiguous()
    if case.fault is not None:
        A[case.member, case.row, case.row] = case.fault
    B = torch.randn(case.batch, case.n, case.columns, dtype=case.dtype, **source)
    sizes = torch.randint(case.n + 1, [case.batch], **source)
    return placed(A, case.layout), placed(B, "rows" if case.seed % 3 else case.layout), sizes


def call(case, A, B, sizes):
    """A factorization that will raise gets an `out`, where its other members can still be checked."""
    tier, upper, error = case.tier if GPU else "torch", case.upper, None
    out = A.new_empty(A.shape) if case.fault is not None and case.op in ("cholesky", "reduced") else None
    calls = {
        "cholesky": lambda: dispatch.cholesky(A, upper=upper, out=out),
        "cholesky_ex": lambda: dispatch.cholesky_ex(A, upper=upper),
        "in place": lambda: dispatch.cholesky_ex(work := placed(A, case.layout), upper=upper, out=(work, sizes.int())),
        "ragged": lambda: dispatch.cholesky_ex(A, sizes=sizes),
        "reduced": lambda: dispatch.cholesky(A, precision="coarse", out=out),
        "solve_triangular": lambda: dispatch.solve_triangular(A, B, upper=upper),
        "cholesky_solve": lambda: dispatch.cholesky_solve(B, A, upper),
        "cholesky_inverse": lambda: dispatch.cholesky_inverse(A, upper),
        "solve_ex": lambda: dispatch.solve_ex(A, B),
        "logdet": lambda: dispatch.logdet(A),
    }
    with dispatch.use_tier(tier):
        try:
            result = calls[case.op]()
        except torch.linalg.LinAlgError as raised:
            result, error = out, str(raised)
    record = dispatch.last_record()
    assert record.tier == tier
    return Outcome(*(result if isinstance(result, tuple) else (result, None)), error, record.details.get("arithmetic"))


def good_members(case, sizes):
    good = torch.ones(case.batch, dtype=torch.bool, device=DEVICE)
    if case.fault is not None:
        good[case.member] = case.op == "ragged" and bool(sizes[case.member] <= case.row)
    return good


def check(case, A, B, sizes, outcome):
    good, identity = good_members(case, sizes), torch.eye(case.n, dtype=case.dtype, device=DEVICE)
    if case.fault is not None and case.op in ("cholesky", "reduced", "logdet"):
        assert f"element {case.member})" in outcome.error
        assert f"order {case.row + 1} is" in outcome.error
    else:
        assert outcome.error is None
    if outcome.info is not None:
        assert torch.equal(outcome.info, ~good * (case.row + 1))
    if outcome.result is None or not good.any():
        return
    if case.op == "ragged":
        A = A.where(within(sizes, case.n), identity)
    A, B, result = A[good], B[good], outcome.result[good]
    if outcome.arithmetic in ("fast", "coarse"):
        assert_reduced(A, result, outcome.arithmetic)
    elif case.op in FACTORS:
        assert_factor(A, result.mT if case.upper else result)
    elif case.op == "logdet":
        exact = 2 * torch.linalg.cholesky(A.double()).diagonal(dim1=1, dim2=2).log().sum(1)
        assert (result - exact).abs().max() <= 16 * case.n * torch.finfo(case.dtype).eps
    elif case.op == "solve_triangular":
        assert_solution(A, result, B, torch.linalg.solve_triangular(A, B, upper=case.upper))
    else:
        L = torch.linalg.cholesky(A) if case.op == "solve_ex" else A.mT if case.upper else A
        M, B = A if case.op == "solve_ex" else L.double() @ L.double().mT, identity if "inverse" in case.op else B
        theirs = torch.linalg.solve_triangular(L.mT, torch.linalg.solve_triangular(L, B, upper=False), upper=True)
        assert_solution(M, result, B, theirs)


def fingerprint(case, sizes, outcome):
    """A weighted sum of all bits. A failed member's are left out, since they are promised to mean nothing."""
    if outcome.result is None:
        return outcome.error
    parts = [outcome.result[good_members(case, sizes)], *([] if outcome.info is None else [outcome.info])]
    words = torch.cat([each.flatten().view(torch.int32) for each in parts])
    return outcome.error, (words * (2 * torch.arange(len(words), device=DEVICE) + 1)).sum().item()


@contextmanager
def busy_gpu():
    """Matrix products that fill every SM, two queued at a time."""
    stop = threading.Event()

    def work():
        square = torch.ones(4096, 4096, dtype=torch.float16, device=DEVICE)
        with torch.cuda.stream(BUSY):
            earlier = BUSY.record_event()
            while not stop.is_set():
                for _ in range(8):
                    square @ square
                later = BUSY.record_event()
                earlier.synchronize()
                earlier = later

    running = BUSY_THREAD.submit(work) if GPU else None
    try:
        yield
    finally:
        stop.set()
        if running is not None:
            running.result()
            torch.cuda.synchronize()


def run_round(cases, threads, streams, known):
    inputs = {case: inputs_for(case) for case in cases}

    def work(index, stream):
        with torch.cuda.stream(stream):
            return {case: call(case, *inputs[case]) for case in random.Random(index).sample(cases, len(cases))}

    if GPU:
        torch.cuda.synchronize()
    with busy_gpu():
        everyones = list(threads.map(work, range(THREADS), streams))
    for case in cases:
        try:
            if case.seed not in known:
                check(case, *inputs[case], everyones[0][case])
            for outcomes in everyones:
                found = fingerprint(case, inputs[case][2], outcomes[case])
                assert known.setdefault(case.seed, found) == found, "the bits differ"
        except Exception as error:
            error.add_note(str(case))
            raise
    return sum(map(len, everyones))


def python_objects():
    """A collection stops counting only the innermost of nested tuples that hold nothing but numbers, as plans' do."""
    counts = [math.inf, len(gc.get_objects())]
    while counts[-1] < counts[-2]:
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts[-1]


def memory():
    objects = python_objects()
    torch.cuda.empty_cache()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return dict(gpu_bytes=torch.cuda.memory_allocated(), host_bytes=resident, python_objects=objects)


def soak(count):
    cases, known, calls, ends = [draw_case(seed) for seed in range(count)], {}, 0, []
    streams = [torch.cuda.Stream() if GPU else None for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(PASSES):
            for start in range(0, count, ROUND):
                faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
                calls += run_round(cases[start : start + ROUND], threads, streams, known)
            ends.append(memory())
    faulthandler.cancel_dump_traceback_later()
    return dict(calls=calls, growth={name: ends[1][name] - ends[0][name] for name in ends[0]})


BUSY, BUSY_THREAD = torch.cuda.Stream() if GPU else None, ThreadPoolExecutor(1)

if __name__ == "__main__":
    print(json.dumps(soak(int(sys.argv[1]))))
