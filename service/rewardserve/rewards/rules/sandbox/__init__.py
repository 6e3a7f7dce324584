"""Runs untrusted code inside bubblewrap, against tests that it cannot see or reach."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import Field

from rewardserve.errors import Overloaded, SetupError
from rewardserve.rewards.rules.pool import WorkerSettings

_NOBODY = 65534
_MIB = 2**20
# Of bubblewrap, and of the examiner inside it. The code can signal neither.
_KILLED = (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGKILL)
_SYSTEM_FOLDERS = ("bin", "lib", "lib32", "lib64", "sbin")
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
    memory_mb: int = Field(512, ge=64)
    """For each process."""
    processes: int = Field(8, gt=0, le=1024)
    """Threads count too."""
    output_mb: int = Field(16, gt=0)
    """For what the code prints or returns, and for its files."""


class Sandbox:
    def __init__(self, settings: SandboxSettings) -> None:
        """Refuses to exist unless it works, and its walls hold."""
        bwrap = shutil.which("bwrap")
        python = settings.python or shutil.which("python3", path="/usr/local/bin:/usr/bin")
        if not bwrap or not python:
            raise SetupError("it needs bubblewrap, and a python3 under /usr: apt install bubblewrap python3")
        self._settings, self._threads = settings, ThreadPoolExecutor(settings.workers, "sandbox")
        self._sources = {
            name: Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in ("solver", "examiner")
        }
        self._command = [bwrap, *_walls(settings), python, "-I", "-c", self._sources["examiner"]]
        checks = ["assert interfaces() == ['lo']", f"assert can_fork_past({settings.processes + 2}) is False"]
        checks.append("assert can_share_memory() is False")
        try:
            outcomes = self._run(_SELF_CHECK, "", checks)
        except Overloaded as error:
            raise SetupError(str(error)) from None
        if outcomes != ["passed"] * len(checks):
            raise SetupError(f"the sandbox does not hold: its checks of network, processes and memory gave {outcomes}")

    async def run(self, code: str, setup: str, tests: list[Any]) -> list[str]:
        """For each test: passed, failed, timeout, crash, or broken if the test itself is at fault."""
        return await asyncio.wrap_future(self._threads.submit(self._run, code, setup, tests))

    def _run(self, code: str, setup: str, tests: list[Any]) -> list[str]:
        settings = self._settings
        limits = {"seconds": settings.timeout, "processes": settings.processes}
        limits |= {"memory": settings.memory_mb * _MIB, "output": settings.output_mb * _MIB}
        job = {"code": code, "setup": setup, "tests": tests, "limits": limits, "solver": self._sources["solver"]}
        # The kernel puts no limit on the number of root's processes.
        user: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        try:
            done = subprocess.run(
                self._command,
                input=json.dumps(job).encode(),
                capture_output=True,
                timeout=30 + 5 * settings.timeout * len(tests),
                env={},
                cwd="/",
                start_new_session=True,
                **user,
            )
            lines: list[str] = done.stdout.decode().split()
        except subprocess.TimeoutExpired:
            return ["timeout"] * len(tests)
        except OSError as error:
            raise Overloaded(f"the sandbox did not start: {error}") from None
        if lines[:1] != ["ready"]:  # Written before any of the completion's code has run.
            raise Overloaded(f"the sandbox did not start: {done.stderr.decode(errors='replace').strip()[-300:]}")
        if len(lines) <= len(tests) and done.returncode in _KILLED:
            raise Overloaded("the sandbox was killed")
        return (lines[1:] + ["crash"] * len(tests))[: len(tests)]


def _walls(settings: SandboxSettings) -> list[str]:
    """No network, no /proc, and nothing of the host's but its programs, to read."""
    walls = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"]
    # As process 1 of its namespace, the examiner gets no signal from the code, and all ends with it.
    walls += ["--as-pid-1", "--die-with-parent", "--new-session", "--clearenv", "--setenv", "OMP_NUM_THREADS", "1"]
    for mount in ["/usr", *settings.mounts]:
        walls += ["--ro-bind", mount, mount]
    for folder in (Path("/", name) for name in _SYSTEM_FOLDERS):
        link = ["--symlink", str(folder.readlink())] if folder.is_symlink() else ["--ro-bind-try", str(folder)]
        walls += [*link, str(folder)]
    for device in ("/dev/null", "/dev/random", "/dev/urandom"):  # Mapping /dev/zero would give shared memory.
        walls += ["--dev-bind", device, device]
    walls += ["--size", str(settings.output_mb * _MIB), "--tmpfs", "/tmp"]
    return [*walls, "--remount-ro", "/", "--chdir", "/tmp"]
