"""A script that compiles kernels for `background`:  python -P worker.py PARENT_PID

Its standard input is a connection on which jobs come and answers go. It leads a process group, which has ptxas in it
too. Unlike a process of `multiprocessing`, it does not import the user's main module.
"""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection


def end_with(parent: int) -> None:
    """A parent that is killed cannot say so, and its forks may keep the connection open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=end_with, args=[int(sys.argv[1])], daemon=True).start()

    from dispatch.runtime.background import serve  # which takes seconds, so it comes after that

    serve(Connection(sys.stdin.fileno()))
