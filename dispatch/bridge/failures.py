"""Raising for a matrix that failed, in a way that a compiler may neither drop nor put in a CUDA graph.

One operator cannot say both. Inductor wraps an operator that has an effect, and then does not see its tags. So
`raise_failures`, which is what tracers record, is made of two:

    first_failure     reads `info`, and returns a few numbers on the host       its tag keeps it out of CUDA graphs
    raise_failure     raises if they describe a failure                         its effect keeps both alive, in order
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatch.bridge.operator import LIBRARY
from dispatch.bridge.sharded import is_sharded, whole_if_any
from dispatch.bridge.tensors import are_plain
from dispatch.call import Results
from dispatch.runtime.internals import keep_alive

OPERATORS = torch.ops.gluon_cholesky
BAD_SIZE = -1  # the `info` of a member whose size is outside 0 to n


def check_info(op: str, info: Tensor) -> None:
    """Synchronises."""
    if not info.is_meta and info.any():
        raise error_for(op, *find_failure(info))


def check_info_meanwhile(op: str, info: Tensor, launch: Callable[[], Results]) -> Results:
    """Waits only for the work before `launch`. So the GPU is busy with that while the host wakes up and goes on."""
    if not info.is_cuda:
        check_info(op, info)
        return launch()
    on_host, copied = info.to("cpu", non_blocking=True), torch.cuda.current_stream(info.device).record_event()
    results = launch()
    copied.synchronize()
    check_info(op, on_host)
    return results


def find_failure(info: Tensor) -> list[int]:
    """The `info` of the member to report, its place in the flattened batch, and its index.

    A bad size comes first, as a caller may catch a LinAlgError and try again.
    """
    bad_sizes = info == BAD_SIZE
    failed = bad_sizes if bad_sizes.any() else info
    member = int(failed.flatten().nonzero()[0])
    return [int(info.flatten()[member]), member, *failed.nonzero()[0].tolist()]


def error_for(op: str, code: int, member: int, *index: int) -> Exception:
    """The text of the LinAlgError is torch's, word for word, because callers match it."""
    if code == BAD_SIZE:
        name = f"sizes[{', '.join(map(str, index))}]" if index else "sizes"
        return ValueError(f"{op}: {name} is negative or larger than the order of A. Pass sizes from 0 to A.shape[-1].")
    where = f"(Batch element {member}): " if index else ""
    if op.startswith("cholesky_update"):  # torch has none, and the input may be fine
        return torch.linalg.LinAlgError(
            f"{op}: {where}The result is not positive-definite (the leading minor of order {code} is not). "
            "Check that L and V are finite, and that a downdate takes away less than L Lᵀ holds."
        )
    return torch.linalg.LinAlgError(
        f"linalg.{op}: {where}The factorization could not be completed because the input is not positive-definite "
        f"(the leading minor of order {code} is not positive-definite)."
    )


def raise_failures(op: str, info: Tensor) -> None:
    """Synchronises."""
    if are_plain(info):
        check_info(op, info)
    elif not is_sharded(info):
        OPERATORS.raise_failures.default(op, info)
    elif (whole := whole_if_any(info)) is not None:
        raise_failures(op, whole)


def under_vmap(_: Any, in_dims: tuple[None, int], op: str, info: Tensor) -> tuple[None, None]:
    raise_failures(op, info.movedim(in_dims[1], 0))
    return None, None


def in_two_steps(op: str, info: Tensor) -> None:
    OPERATORS.raise_failure.default(op, OPERATORS.first_failure.default(info))


def no_failure(info: Tensor) -> Tensor:
    return info.new_zeros(2 + info.dim(), dtype=torch.int64, device="cpu")


def first_failure(info: Tensor) -> Tensor:
    return torch.tensor(find_failure(info), device="cpu") if info.any() else no_failure(info)


def first_failure_under_vmap(_: Any, in_dims: tuple[int], info: Tensor) -> tuple[Tensor, None]:
    """Reached when another transform inside `vmap` has already taken `raise_failures` apart."""
    return OPERATORS.first_failure.default(info.movedim(in_dims[0], 0)), None


def raise_failure(op: str, failure: Tensor) -> None:
    if any(numbers := failure.tolist()):
        raise error_for(op, *numbers)


SYNCHRONISING = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)

LIBRARY.define("first_failure(Tensor info) -> Tensor", tags=SYNCHRONISING)
LIBRARY.impl("first_failure", first_failure, "CompositeExplicitAutograd")
torch.library.register_fake("gluon_cholesky::first_failure", no_failure, lib=LIBRARY)
torch.library.register_vmap("gluon_cholesky::first_failure", first_failure_under_vmap, lib=LIBRARY)

LIBRARY.define("raise_failure(str op, Tensor failure) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("raise_failure", raise_failure, "CompositeExplicitAutograd")
torch.library.register_fake("gluon_cholesky::raise_failure", lambda op, failure: None, lib=LIBRARY)
keep_alive(LIBRARY, OPERATORS.raise_failure.default)

LIBRARY.define("raise_failures(str op, Tensor info) -> ()", tags=SYNCHRONISING)
LIBRARY.impl("raise_failures", in_two_steps, "CompositeImplicitAutograd")
torch.library.register_vmap("gluon_cholesky::raise_failures", under_vmap, lib=LIBRARY)
keep_alive(LIBRARY, OPERATORS.raise_failures.default)
