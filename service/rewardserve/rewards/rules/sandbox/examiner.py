"""Inside the sandbox: runs the tests, and alone says which passed.

The completion's code is in another process, a new one for each test. So it cannot read the tests, end them early,
write a result, or hand back an object that equals everything.
"""

import ast
import builtins
import ctypes
import errno
import json
import math
import mmap
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, NoReturn

_PR_SET_DUMPABLE = 4
_TRIES_IF_KILLED = 3
# From seccomp.h.
_ALLOW, _FAIL_WITH, _MASKED_EQUAL = 0x7FFF0000, 0x00050000, 7
_UNCOUNTED_MEMORY = b"memfd_create", b"memfd_secret", b"shmget", b"msgget", b"semget", b"mq_open", b"io_uring_setup"
_DEFINITIONS = ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom
# The objects that a solver starts with.
_LOAD, _RUN, _GETATTR, _LIST, _LEN, _BOOL, _ITEM, _NEXT = range(8)


class Ended(BaseException):
    """The test is over, whatever it catches."""


class Handle:
    """An object in the solver. It equals nothing but itself."""

    def __init__(self, solver: "Solver", number: int) -> None:
        self._solver, self._number = solver, number

    def _ask(self, operation: int, *arguments: Any) -> Any:
        return Handle(self._solver, operation)(self, *arguments)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._solver.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        return self._ask(_GETATTR, name)

    def __getitem__(self, key: Any) -> Any:
        return self._ask(_ITEM, key)

    def __iter__(self) -> Any:
        return iter(self._ask(_LIST))

    def __next__(self) -> Any:
        return self._ask(_NEXT)

    def __len__(self) -> Any:
        return self._ask(_LEN)

    def __bool__(self) -> Any:
        return self._ask(_BOOL)


class Solver:
    def __init__(self, source: str, codec: dict[str, Any], limits: dict[str, Any]) -> None:
        self._codec, self._limits = codec, limits
        self.fault: str | None = None
        self._process: Any = subprocess.Popen(
            [sys.executable, "-I", "-c", source],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=self._confine,
        )

    def _confine(self) -> None:
        limits, seconds = self._limits, math.ceil(self._limits["seconds"])
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
        resource.setrlimit(resource.RLIMIT_NPROC, (limits["processes"] + 1,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (limits["memory"],) * 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits["output"],) * 2)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    @property
    def killed(self) -> bool:
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def end(self, fault: str) -> NoReturn:
        self.fault = self.fault or fault
        raise Ended

    def call(self, function: Handle, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        message = json.dumps(self._codec["pack"]([function, arguments, keywords], _number_of))
        try:
            self._process.stdin.write(message.encode() + b"\n")
            self._process.stdin.flush()
            line = self._process.stdout.readline(self._limits["output"])
            outcome, first, second = self._codec["unpack"](json.loads(line), lambda number: Handle(self, number))
        except Exception:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)
            self.end("timeout" if self._process.returncode == -signal.SIGXCPU else "crash")
        if outcome == "raised":
            known = (getattr(builtins, name, None) for name in first)
            raise next(each for each in known if isinstance(each, type) and issubclass(each, Exception))(second)
        for given, now in zip(arguments, second):  # noqa: B905 (the sandbox's Python may be old)
            if type(given) in (list, dict, set) and type(now) is type(given):  # It may have been changed in place.
                given.clear()
                (given.extend if isinstance(given, list) else given.update)(now)
        return first

    def close(self) -> None:
        """Nothing is left for the next test: no process, and no file."""
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # Everything else in the sandbox's own process namespace.
        with suppress(ChildProcessError):
            while True:
                os.wait()
        shutil.rmtree("/tmp", ignore_errors=True)


def _number_of(value: Any) -> int:
    if not isinstance(value, Handle):
        raise TypeError(f"a test can pass only plain data, and not a {type(value).__name__}")
    return value._number


def _examine(test: Any, job: dict[str, Any], solver: Solver) -> str:
    if not isinstance(test, str):
        try:
            printed = Handle(solver, _RUN)(job["code"], test["input"])
        except Exception:
            return "crash"
        return "passed" if _lines(printed) == _lines(test["output"]) else "failed"
    ours: dict[str, Any] = {"__name__": "tests"}
    try:
        exec(job["setup"], ours)
        statements = (tree := ast.parse(test)).body
        ours.update(_standard_modules(tree) | ours)
    except Exception:
        return "broken"
    # In pytest's style, a test is a function that nobody calls.
    functions = [each.name for each in statements if isinstance(each, ast.FunctionDef) and each.name.startswith("test")]
    if not functions and all(isinstance(each, _DEFINITIONS) for each in statements):
        return "broken"  # Any code would pass it.
    try:
        theirs = Handle(solver, _LOAD)(job["code"])
        # The code cannot replace what the tests check it with.
        scope = {name: value for name, value in theirs.items() if name not in vars(builtins) and name[:2] != "__"}
    except Exception:
        return "crash"
    try:
        ours.update({**scope, **ours})
        exec(test, ours)
        for name in functions:
            ours[name]()
    except Exception:
        return "failed"
    return "passed"


def _examine_in_time(test: Any, job: dict[str, Any], solver: Solver) -> str:
    signal.signal(signal.SIGALRM, lambda *_: solver.end("timeout"))
    # The solver's limit is on CPU time, so that a busy machine fails no test. This one is for code that sleeps.
    signal.setitimer(signal.ITIMER_REAL, 4 * job["limits"]["seconds"])
    outcome = "failed"
    with suppress(Ended, SystemExit):
        outcome = _examine(test, job, solver)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    solver.close()
    return solver.fault or outcome


def _standard_modules(tree: ast.AST) -> dict[str, Any]:
    """Many data sets' tests use math.isclose, say, and count on the code to have imported it."""
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    names = {owner.id for owner in owners if isinstance(owner, ast.Name)} & sys.stdlib_module_names
    return {name: __import__(name) for name in names}


def _lines(text: Any) -> list[str]:
    return [line.rstrip() for line in str(text).rstrip().splitlines()]


class _Comparison(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint) for name in ("argument", "operator")),
        *((name, ctypes.c_uint64) for name in ("mask", "value")),
    ]


def _forbid_shared_memory() -> None:
    """It outlives its mapping, or never has one, so a limit on the address space does not bound it."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))

    def forbid(name: bytes, *when: _Comparison) -> None:
        if (number := seccomp.seccomp_syscall_resolve_name(name)) >= 0:  # An older library knows fewer calls.
            seccomp.seccomp_rule_add(rules, _FAIL_WITH | errno.EPERM, number, len(when), *when)

    for name in _UNCOUNTED_MEMORY:
        forbid(name)
    shared = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    forbid(b"mmap", _Comparison(3, _MASKED_EQUAL, shared, shared))
    seccomp.seccomp_load(rules)  # The server checks at start that it holds.


def main() -> None:
    if os.getpid() != 1 or ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):  # The solver cannot attach to it.
        sys.exit("the examiner runs only as process 1 of a sandbox")
    _forbid_shared_memory()
    job = json.load(sys.stdin)
    results = os.fdopen(os.dup(1), "w")
    print("ready", file=results, flush=True)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_AS, (4 * job["limits"]["memory"],) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    codec: dict[str, Any] = {"__name__": "codec"}
    exec(job["solver"], codec)
    for test in job["tests"]:
        # Code that kills itself does so every time. A kill from outside must not count against it.
        for _ in range(_TRIES_IF_KILLED):
            solver = Solver(job["solver"], codec, job["limits"])
            outcome = _examine_in_time(test, job, solver)
            if not solver.killed:
                break
        print(outcome, file=results, flush=True)


if __name__ == "__main__":
    main()
