"""A process that runs one function on untrusted text, under a timer that the kernel enforces.

Only a signal's default action can stop a huge power or a runaway regex, since neither returns to Python. So the
work is done in a child, and this process reports its death and forks the next, with all imports done.

A question is (number, arguments), and its reply is (number, outcome, value).
"""

import mmap
import os
import resource
import signal
import sys
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from rewardserve.errors import RewardserveError
from rewardserve.lifeline import die_with

_NO_QUESTION = 0


def _work(server: Connection, current: memoryview, prepare: Callable[[], Any], timer: int, seconds: float) -> NoReturn:
    prepare = cache(prepare)
    while True:
        try:
            number, arguments = server.recv()
        except (EOFError, OSError):
            os._exit(0)
        current[0] = number
        try:
            function = prepare()
            signal.setitimer(timer, seconds)
            result = None if arguments is None else function(*arguments)
            outcome = "returned", result
        except RewardserveError as error:
            outcome = "raised", error
        except Exception as error:
            outcome = "crashed", f"{type(error).__name__}: {error}"
        signal.setitimer(timer, 0)
        current[0] = _NO_QUESTION
        server.send((number, *outcome))


def main() -> None:
    channel, lifeline = map(int, sys.argv[1:])
    die_with(lifeline)
    server = Connection(channel)
    sys.path[:] = server.recv()
    prepare, timer, seconds, memory = server.recv()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # As an exception, it would pass for the completion's crash.
    current = memoryview(mmap.mmap(-1, 8)).cast("q")  # The question that the child is working on.
    while True:
        child = os.fork()
        if not child:
            if memory:
                resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
            _work(server, current, prepare, timer, seconds)
        _, status = os.waitpid(child, 0)
        if current[0] == _NO_QUESTION:
            # It may have left half a message on the connection, so nothing more is said there.
            os.killpg(0, signal.SIGKILL)
        server.send((current[0], "died", os.waitstatus_to_exitcode(status)))
        current[0] = _NO_QUESTION


if __name__ == "__main__":
    main()
