"""Runs untrusted code inside bubblewrap, against tests that it cannot see or reach."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from rewardserve.errors import BadReference, Overloaded, SetupError
from rewardserve.rewards.rules.pool import WorkerSettings
from rewardserve.rewards.rules.tests.interpreter import LOADER, PACKAGES, Interpreter

_NOBODY = 65534
_MIB = 2**20
# The exit statuses when bubblewrap, or the examiner inside it, is killed. The code can signal neither.
_KILLED = (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGKILL)
_SYSTEM_FOLDERS = ("bin", "lib", "lib32", "lib64", "sbin")
_ENVIRONMENT = {
    "PYTHONPATH": PACKAGES,
    "PYTHONHASHSEED": "0",  # The order of a set must not change a score.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # Or else each thread reserves 64 MiB of the limit.
}
_SELF_CHECK = """
import mmap, os, socket
def interfaces(): return [name for _, name in socket.if_nameindex()]
def can_share_memory():
    try: return bool(mmap.mmap(-1, 1))
    except PermissionError: return False
def can_fork_past(limit):
    for _ in range(limit + 1):
        try:
            if not os.fork(): os._exit(0)
        except BlockingIOError: return False
    return True
"""


class SandboxSettings(WorkerSettings):
    python: str | None = None
    """The interpreter that runs the code. It must lie under /usr or one of the mounts."""
    mounts: list[str] = Field(default_factory=list)
    """Host folders that the code may read beside /usr, such as a virtual environment."""
    memory_mb: int = Field(1024, ge=64)
    """For each process."""
    processes: int = Field(8, gt=0, le=1024)
    """Threads count too."""
    output_mb: int = Field(16, gt=0)
    """For what the code prints or returns, and for each of its files."""


@dataclass(frozen=True)
class Report:
    code: str | None
    """The start of what was run. Empty if the answer has no code, and None if looking for it failed."""
    outcomes: list[str]
    """For each test: passed, failed, timeout or crash."""
    free: list[bool]
    """For each test, whether an empty solution passes it too."""


class Sandbox:
    def __init__(self, settings: SandboxSettings) -> None:
        """Raises unless the sandbox starts, and its limits on network, processes and memory hold."""
        bwrap = shutil.which("bwrap")
        python = settings.python or shutil.which("python3", path="/usr/local/bin:/usr/bin")
        if not bwrap or not python:
            raise SetupError("it needs bubblewrap, and a python3 under /usr: apt install bubblewrap python3")
        self._settings = settings
        self._threads = ThreadPoolExecutor(settings.workers, "sandbox")
        self._bwrap = bwrap
        self.interpreter = Interpreter(python)
        checks = [
            "assert interfaces() == ['lo']",
            f"assert can_fork_past({settings.processes + 2}) is False",
            "assert can_share_memory() is False",
        ]
        try:
            outcomes = self._run(_SELF_CHECK, checks, "").outcomes
        except (Overloaded, BadReference) as error:
            raise SetupError(str(error)) from None
        if outcomes != ["passed"] * len(checks):
            raise SetupError(f"the sandbox does not hold: its checks of network, processes and memory gave {outcomes}")

    async def run(self, answer: str, reference: Any, prompt: str) -> Report:
        return await asyncio.wrap_future(self._threads.submit(self._run, answer, reference, prompt))

    def _run(self, answer: str, reference: Any, prompt: str) -> Report:
        settings = self._settings
        job = {
            "answer": answer,
            "reference": reference,
            "prompt": prompt,
            "limits": {
                "seconds": settings.timeout,
                "processes": settings.processes,
                "memory": settings.memory_mb * _MIB,
                "output": settings.output_mb * _MIB,
            },
            "loader": LOADER,
            "solver": self.interpreter.solver.hex(),
        }
        done = self._examine(json.dumps(job).encode())
        lines = [json.loads(line) for line in done.stdout.splitlines(keepends=True) if line.endswith(b"\n")]
        if not lines:  # The first is written before any of the completion's code has run.
            raise Overloaded(f"the sandbox did not start: {done.stderr.decode(errors='replace').strip()[-300:]}")
        if done.returncode in _KILLED:
            raise Overloaded("the sandbox was killed")
        suite, *results = lines[1:] or [{"unusable": "reading or trying its tests ended the examiner"}]
        if "unusable" in suite:
            raise BadReference(f"its reference is no usable set of tests: {suite['unusable']}")
        code, *outcomes = results or [None]
        ending = "timeout" if done.returncode == signal.SIGPROF else "crash"
        unreported = len(suite["free"]) - len(outcomes)
        return Report(code, outcomes + [ending] * unreported, suite["free"])

    def _examine(self, job: bytes) -> subprocess.CompletedProcess[bytes]:
        """The examiner keeps each test's time itself."""
        user: dict[str, Any] = {}
        if os.geteuid() == 0:  # The kernel puts no limit on the number of root's processes.
            user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
        command = [self._bwrap, *self._walls(len(job)), self.interpreter.path, "-s", "-c", LOADER]
        stdin = self.interpreter.examiner + job
        try:
            return subprocess.run(
                command, input=stdin, capture_output=True, env={}, cwd="/", start_new_session=True, **user
            )
        except OSError as error:
            raise Overloaded(f"the sandbox did not start: {error}") from None

    def _walls(self, job_bytes: int) -> list[str]:
        """bubblewrap's options. They leave no network and no /proc, and of the host only its programs, read-only."""
        walls = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"]
        # As process 1 of its namespace, the examiner gets no signal from the code, and all ends with it.
        walls += ["--as-pid-1", "--die-with-parent", "--new-session", "--clearenv"]
        for name, value in _ENVIRONMENT.items():
            walls += ["--setenv", name, value]
        for mount in ["/usr", *self._settings.mounts]:
            walls += ["--ro-bind", mount, mount]
        # Only links, through which Debian's NumPy finds its BLAS.
        walls += ["--ro-bind-try", "/etc/alternatives", "/etc/alternatives"]
        for package in self.interpreter.lent:
            walls += ["--ro-bind", str(package), f"{PACKAGES}/{package.name}"]
        for name in _SYSTEM_FOLDERS:
            folder = Path("/", name)
            if folder.is_symlink():
                walls += ["--symlink", str(folder.readlink()), str(folder)]
            else:
                walls += ["--ro-bind-try", str(folder), str(folder)]
        for device in ("/dev/null", "/dev/random", "/dev/urandom"):  # Mapping /dev/zero would give shared memory.
            walls += ["--dev-bind", device, device]
        walls += ["--symlink", "/tmp/.input", "/dev/stdin", "--symlink", "/tmp/.output", "/dev/stdout"]
        walls += ["--symlink", "/tmp", "/dev/shm"]  # For multiprocessing's locks, within that folder's size.
        # Room for a program, its input, which may come packed, and its output.
        walls += ["--size", str(2 * self._settings.output_mb * _MIB + 8 * job_bytes), "--tmpfs", "/tmp"]
        return [*walls, "--remount-ro", "/", "--chdir", "/tmp"]
