"""The limits on the code's processes, and their end."""

import ctypes
import errno
import math
import mmap
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

_PR_SET_DUMPABLE = 4
# From seccomp.h.
_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x00050000
_MASKED_EQUAL = 7

_MMAP_FLAGS_ARGUMENT = 3
_MOST_OPEN_FILES = 64
_UNCOUNTED_MEMORY = b"memfd_create", b"memfd_secret", b"shmget", b"msgget", b"semget", b"mq_open", b"io_uring_setup"
_TICK = 0.25
_SLEEP_PER_CPU_SECOND = 4
_MOST_PROCESSES_PER_CORE = 30

_libc = ctypes.CDLL(None)


class Ended(BaseException):
    """Ends a test. A test that catches it has still failed, since the attempt keeps the fault."""


class Attempt:
    """One test's time. On leaving, nothing is left for the next test: no process, and no file."""

    def __init__(self, limits: dict[str, Any]) -> None:
        self.limits = limits
        self.fault: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._clock = ctypes.c_int()
        self._code_cpu_seconds = 0.0

    def __enter__(self) -> "Attempt":
        self._began = time.monotonic()
        self._cpu_began = time.process_time()
        signal.signal(signal.SIGALRM, self._check_time)
        signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
        signal.setitimer(signal.ITIMER_PROF, 2 * _SLEEP_PER_CPU_SECOND * self.limits["seconds"] + 1)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # Everything else in the sandbox's own process namespace.
        with suppress(ChildProcessError):
            while True:
                os.wait()
        os.chdir("/tmp")
        shutil.rmtree("/tmp", ignore_errors=True)
        return kind is Ended

    def start(self, *arguments: str, **streams: Any) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-s", *arguments]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=self._confine, **streams)
        _libc.clock_getcpuclockid(self._process.pid, ctypes.byref(self._clock))
        return self._process

    def end(self, fault: str) -> NoReturn:
        self.fault = self.fault or fault
        raise Ended

    def end_as_process_did(self) -> NoReturn:
        assert self._process
        self._read_code_clock()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        status = self._process.returncode
        if status == -signal.SIGXCPU or self._code_cpu_seconds > self.limits["seconds"]:
            self.end("timeout")
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            self.end("killed")
        self.end("crash")

    def _confine(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        limits = self.limits
        seconds = math.ceil(limits["seconds"])
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
        resource.setrlimit(resource.RLIMIT_NPROC, (limits["processes"] + 1,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (limits["memory"],) * 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits["output"],) * 2)
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_OPEN_FILES,) * 2)

    def _check_time(self, *_: object) -> None:
        """The code's limit is on CPU time. This one is for code that sleeps, and not for code that waits its turn."""
        self._read_code_clock()
        elapsed = time.monotonic() - self._began
        examiner_cpu_seconds = time.process_time() - self._cpu_began
        allowed = _SLEEP_PER_CPU_SECOND * self.limits["seconds"]
        waiting_for_a_core = _MOST_PROCESSES_PER_CORE * (examiner_cpu_seconds + self._code_cpu_seconds)
        if examiner_cpu_seconds > allowed or elapsed > allowed + waiting_for_a_core:
            self.end("timeout")

    def _read_code_clock(self) -> None:
        if self._process:
            with suppress(OSError):  # It has ended.
                self._code_cpu_seconds = time.clock_gettime(self._clock.value)


class _Comparison(ctypes.Structure):
    """seccomp.h's scmp_arg_cmp."""

    _fields_ = [
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_uint),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    ]


def secure_examiner(memory: int) -> None:
    refusal = "the examiner runs only as process 1 of a sandbox"
    if os.getpid() != 1:
        sys.exit(refusal)
    status = _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # So that the solver cannot attach to it.
    if status != 0:
        sys.exit(refusal)
    _forbid_shared_memory()
    resource.setrlimit(resource.RLIMIT_AS, (4 * memory,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A sum over an endless range never returns to Python. This exits, with the signal's number as the status.
    _libc.signal(signal.SIGPROF, _libc._exit)


def _forbid_shared_memory() -> None:
    """Shared memory outlives its mapping, or never has one, so a limit on the address space does not bound it."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))

    def forbid(name: bytes, *when: _Comparison) -> None:
        number = seccomp.seccomp_syscall_resolve_name(name)
        if number >= 0:  # An older library knows fewer calls.
            seccomp.seccomp_rule_add(rules, _FAIL_WITH | errno.EPERM, number, len(when), *when)

    for name in _UNCOUNTED_MEMORY:
        forbid(name)
    shared = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    forbid(b"mmap", _Comparison(_MMAP_FLAGS_ARGUMENT, _MASKED_EQUAL, shared, shared))
    seccomp.seccomp_load(rules)  # The server checks at start that it holds.
