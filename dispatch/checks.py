"""Refuse bad arguments before anything is written, and report failed matrices. The exception types are torch's."""

import torch

from dispatch.problem import ALIGNMENT, Problem
from dispatch.ragged import BAD_SIZE

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16, torch.uint8)
PRECISIONS = ("full",)


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, not {type(value).__name__}. Convert it with torch.as_tensor.")
    if value.layout is not torch.strided or value.is_nested:
        raise NotImplementedError(f"{op}: {name} must be dense, not sparse or nested. Use to_dense(), or unbind it.")


def check_problem(problem: Problem) -> None:
    op, shape, dtype = problem.op, problem.shape, problem.dtype
    if len(shape) < 2:
        raise RuntimeError(f"{op}: A must have at least 2 dimensions, but has shape {tuple(shape)}. Pass (..., n, n).")
    if shape[-1] != shape[-2]:
        raise RuntimeError(
            f"{op}: A must be batches of square matrices, but they are {shape[-2]} by {shape[-1]} matrices. "
            "The last two dimensions are the matrix: pass (..., n, n)."
        )
    if dtype not in DTYPES:
        error = NotImplementedError if dtype.is_floating_point or dtype.is_complex else RuntimeError
        raise error(f"{op}: A must be float32, float64, complex64 or complex128, not {dtype}. Convert it with to().")


def check_options(op: str, upper: bool, precision: str) -> None:
    if upper is not True and upper is not False:
        raise TypeError(f"{op}: upper must be a bool, not {upper!r}. Pass True or False.")
    if precision not in PRECISIONS:
        raise ValueError(f"{op}: unknown precision {precision!r}. Pass one of {PRECISIONS}.")


def check_sizes(op: str, sizes: torch.Tensor, A: torch.Tensor) -> None:
    check_tensor(op, "sizes", sizes)
    if sizes.dtype not in INTEGERS or sizes.shape != A.shape[:-2] or sizes.device != A.device:
        raise RuntimeError(
            f"{op}: sizes must be integers of shape {tuple(A.shape[:-2])} on {A.device}, but is {sizes.dtype} of shape "
            f"{tuple(sizes.shape)} on {sizes.device}. Give one size for each matrix of A, and convert it with to()."
        )


def check_out(
    op: str, name: str, out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """An `out` with no elements may have any shape: it will be resized, as in torch."""
    check_tensor(op, name, out)
    if out.dtype != dtype or out.device != device or (out.shape != shape and out.numel() > 0):
        raise RuntimeError(
            f"{op}: {name} must be {dtype} of shape {tuple(shape)} on {device}, but is {out.dtype} of shape "
            f"{tuple(out.shape)} on {out.device}. Pass such a tensor, or leave out `out`."
        )
    check_writable(op, name, out)


def check_out_info(op: str, out_info: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> bool:
    """Returns whether it lies as a new `info` would, so that kernels can write to it.

    One that does passes `check_out` too, which is skipped because it would add a tenth to a small call.
    """
    if (
        type(out_info) is torch.Tensor
        and out_info.dtype is torch.int32
        and out_info.layout is torch.strided
        and not out_info.is_nested
        and out_info.shape == shape
        and out_info.device == device
        and out_info.is_contiguous()
        and not (out_info.is_neg() or out_info.data_ptr() % ALIGNMENT)
        and (not out_info.is_inference() or torch.is_inference_mode_enabled())
    ):
        return True
    check_out(op, "out's info", out_info, shape, torch.int32, device)
    return False


def check_writable(op: str, name: str, out: torch.Tensor) -> None:
    if not out.is_contiguous() and _may_overlap_itself(out):
        raise RuntimeError(f"{op}: elements of {name} may share memory (strides {out.stride()}). Pass a clone of it.")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{op}: {name} is an inference tensor, which is read-only here. Pass a clone of it.")


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def check_info(op: str, info: torch.Tensor) -> None:
    """Synchronises. A bad size comes first, as a caller may catch a LinAlgError and try again.

    That error's text is torch's, word for word, because callers match it.
    """
    if info.is_meta or not info.any():
        return
    if len(bad := (info == BAD_SIZE).nonzero()):
        name = f"sizes[{', '.join(map(str, bad[0].tolist()))}]" if info.dim() else "sizes"
        raise ValueError(f"{op}: {name} is negative or larger than the order of A. Pass sizes from 0 to A.shape[-1].")
    member = int(info.flatten().nonzero()[0])
    where = f"(Batch element {member}): " if info.dim() else ""
    raise torch.linalg.LinAlgError(
        f"linalg.{op}: {where}The factorization could not be completed because the input is not positive-definite "
        f"(the leading minor of order {int(info.flatten()[member])} is not positive-definite)."
    )
