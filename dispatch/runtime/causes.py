"""Find the cause in what Triton and its tools report, and tell whether it may pass."""

import errno
import re
import subprocess
from pathlib import Path

# The line in which ptxas, LLVM or MLIR names what is wrong. Later lines only say that the tool gave up.
DIAGNOSIS = re.compile(
    r"(?<=; )error +: .*|ptxas\S* (error|fatal) +: .*|(?<=: )error: .*|Assertion `.*"
    r"|LLVM ERROR.*|'\w+' is not a recognized processor"
)
NO_CAUSE = ("Repro command", "`ptxas` stderr", "ptxas info")
# A tool that is short of memory or disk says so only in words. Linux kills it with signal 9 to free memory.
SHORTAGE = re.compile(
    r"out of memory|allocate memory|memory allocation|MemoryError|bad_alloc|(code|status) -9\b"
    r"|no space left|quota exceeded|no usable temporary directory",
    re.IGNORECASE,
)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
PASSING = (*DISK_FULL, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.EIO, errno.ESTALE)


def innermost(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def cause_in(report: str) -> str:
    """A tool's first diagnosis, or else the last line, since Triton's own errors quote source code first."""
    if diagnosis := DIAGNOSIS.search(report):
        return " ".join(diagnosis[0].split())
    lines = [line.strip() for line in report.splitlines() if line.strip() and not line.startswith(NO_CAUSE)]
    return lines[-1] if lines else ""


def one_line(error: BaseException) -> str:
    """Leaves out command lines and temporary files, so that one cause always reads the same."""
    error = innermost(error)
    if isinstance(error, subprocess.CalledProcessError):
        return f"{Path(error.cmd[0]).name} ended with status {error.returncode}"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"OSError: {error.strerror}"
    if str(error) == "PassManager::run failed":  # Python is told no more than that
        return "a pass of Triton's compiler failed, and printed why on stderr"
    return f"{type(error).__name__}: {cause_in(str(error))}"


def may_pass(error: BaseException) -> bool:
    """Whether the machine's state is to blame, so that the same work may succeed later."""
    error = innermost(error)
    return getattr(error, "errno", None) in PASSING or SHORTAGE.search(one_line(error)) is not None
