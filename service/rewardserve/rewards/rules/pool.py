"""A pool of worker processes, so that no completion can stall the server."""

import asyncio
import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from pydantic import Field

from rewardserve.errors import Overloaded, SetupError
from rewardserve.rewards.protocol import RewardSettings

_RULE_MEMORY = 2**31
_WORKER_MODULE = "rewardserve.rewards.rules.worker_process"
# A process that ends by one of these was not ended by the completion.
_SENT_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, -signal.SIGQUIT, -signal.SIGINT)


class CutOff(Exception):
    """The function did not return."""

    def __init__(self, flag: str, reason: str) -> None:
        super().__init__(reason)
        self.flag = flag


class WorkerSettings(RewardSettings):
    timeout: float = Field(3, gt=0, le=86_400)
    """Seconds for one completion."""
    workers: int = Field(default_factory=lambda: min(8, os.cpu_count() or 1), gt=0)
    """How many completions are checked at once."""


class _Worker:
    """One process. It ends, with all that it has started, when this object is dropped."""

    def __init__(self, setup: object) -> None:
        self._connection, worker_end = Pipe()
        watched, lifeline = Pipe(duplex=False)
        with worker_end, watched:
            ends = [worker_end.fileno(), watched.fileno()]
            command = [sys.executable, "-P", "-m", _WORKER_MODULE, *map(str, ends)]
            # In a session of its own, since Ctrl-C must not end it while the server answers what it has accepted.
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=ends, start_new_session=True)
        weakref.finalize(self, _end, self._process, lifeline)
        self._asked = self._answered = 0
        self._unread = select.poll()  # The connection's own `poll` would add a sixth to a quick rule's time.
        self._unread.register(self._connection, select.POLLIN)
        self._connection.send(sys.path)
        self._connection.send(setup)

    @property
    def idle(self) -> bool:
        """False once it has died, has left a question open, or has spoken unasked."""
        return self._process.poll() is None and self._answered == self._asked and not self._unread.poll(0)

    def ask(self, arguments: tuple[Any, ...] | None) -> tuple[str, Any]:
        self._asked += 1
        self._connection.send((self._asked, arguments))
        number, outcome, value = self._connection.recv()
        if number != self._asked:
            raise Overloaded("a rule's worker answered another question than it was asked")
        self._answered = number
        return outcome, value


def _end(process: subprocess.Popen[bytes], lifeline: Connection) -> None:
    lifeline.close()
    process.kill()
    process.wait()


class Workers:
    def __init__(self, prepare: Callable[[], Any], count: int, seconds: float, users_own: bool = False) -> None:
        """`prepare` gives the function, in the worker.

        Our own rules are timed by the CPU time that they use, so a busy machine cannot make a right answer wrong.
        A user's function may be waiting for something, so it gets the clock, and no limit on memory.
        """
        timer = signal.ITIMER_REAL if users_own else signal.ITIMER_PROF
        memory = None if users_own else _RULE_MEMORY
        self._setup = prepare, timer, seconds, memory
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(count, "rule")
        self._per_thread = threading.local()
        try:
            self._threads.submit(self._call, None).result()
        except (CutOff, Overloaded) as error:
            raise SetupError(str(error)) from None

    async def call(self, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._threads.submit(self._call, arguments))

    def _call(self, arguments: tuple[Any, ...] | None) -> Any:
        try:
            outcome, value = self._worker().ask(arguments)
        except (EOFError, OSError):
            raise Overloaded("a rule's worker has died") from None
        if outcome == "returned":
            return value
        if outcome == "raised":
            raise value
        if value in _SENT_FROM_OUTSIDE:
            raise Overloaded("a rule's worker was killed")
        if value in (-signal.SIGPROF, -signal.SIGALRM):
            raise CutOff("timeout", f"it took over {self._seconds:g} seconds")
        if outcome == "crashed":
            raise CutOff("crash", value)
        raise CutOff("crash", f"its process ended with status {value}")

    def _worker(self) -> _Worker:
        """This thread's worker, or a new one if that cannot be used."""
        worker: _Worker | None = getattr(self._per_thread, "worker", None)
        if worker is None or not worker.idle:
            worker = _Worker(self._setup)
            self._per_thread.worker = worker
        return worker
