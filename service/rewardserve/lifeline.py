"""Ties a helper process's life to that of the process that started it."""

import fcntl
import os
import select
import signal


def die_with(pipe: int) -> None:
    """Has the kernel kill this process's group when the other end of `pipe` closes. Nothing may be written to it.

    No code of ours has to run for that, so it also ends a process that is stopped, or stuck in a driver.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    else:  # Only Linux lets us choose the signal.
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    already_closed, _, _ = select.select([pipe], [], [], 0)
    if already_closed:
        os.killpg(0, signal.SIGKILL)
