"""What a test runs against: the completion's code in its own process, or no solution at all."""

import builtins
import subprocess
import sys
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn

from rewardserve.rewards.rules.tests.inside.confinement import Attempt
from rewardserve.rewards.rules.tests.inside.link import Link
from rewardserve.rewards.rules.tests.inside.names import Names, guess_entry_point
from rewardserve.rewards.rules.tests.inside.runner import MODULE
from rewardserve.rewards.rules.tests.inside.suite import Program

_DATA_MODULES = (MODULE, "unittest.mock", "_io")
_ON_ANY_OBJECT = {"call", "len", "bool", "iter", "next", "getitem", "hash", "eq", "lt", "le", "gt", "ge"}


class _Guarded(Link):
    """The examiner's side. The solver may use the objects that a test hands it, but not reach others through them."""

    def __init__(self, attempt: Attempt, process: Any) -> None:
        super().__init__(process.stdout, process.stdin, attempt.limits["output"])
        self._attempt = attempt

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        target = arguments[0]
        if not self.has_handed_over(target):
            raise TypeError("it is not the test's object")
        if operation in ("getattr", "setattr"):
            is_data = type(target).__module__ in _DATA_MODULES or isinstance(target, SimpleNamespace)
            if not is_data or type(arguments[1]) is not str or arguments[1].startswith("_"):
                raise AttributeError(arguments[1])
        elif operation not in _ON_ANY_OBJECT and type(target).__module__ != MODULE:
            raise TypeError(f"{operation} is not possible on the test's object")
        return super().perform(operation, arguments, keywords)

    def lost(self) -> NoReturn:
        self._attempt.end_as_process_did()


class _Nothing:
    def __call__(self, *_: object, **__: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False


class Blank:
    """The solution that `pass` gives: whatever is asked of it is a function that returns nothing."""

    def __init__(self, names: Names) -> None:
        self.used = False
        self._names = names

    def lookup(self, name: str) -> Any:
        self.used = True
        if name == self._names.guessed:  # The test may have meant the built-in after all, and then checks nothing.
            return vars(builtins).get(name, _Nothing())
        return _Nothing()

    def candidate(self) -> Any:
        return self.lookup("candidate")

    def run(self, program: Program) -> str:
        self.used = True
        return ""


class Solution:
    """The completion's code. Its process starts when the test first needs it."""

    def __init__(self, code: str, names: Names, job: dict[str, Any], attempt: Attempt) -> None:
        self._code = code
        self._names = names
        self._job = job
        self._attempt = attempt

    def lookup(self, name: str) -> Any:
        try:
            return getattr(self._module, name)
        except AttributeError:
            self._attempt.end("failed")  # As an exception, a test that expects one would take it for a pass.

    def candidate(self) -> Any:
        name = self._names.entry_point or guess_entry_point(self._code)
        if not hasattr(self._module, "Solution"):
            return self.lookup(name)
        return getattr(self.lookup("Solution")(), name, None) or self.lookup(name)

    def run(self, program: Program) -> str:
        for name, text in (("solution.py", self._code), (".input", program.input)):
            with open(name, "w", encoding="utf-8", errors="replace") as file:  # noqa: PTH123 (pathlib is slow to import)
                file.write(text)
        with open(".input", "rb") as source, open(".output", "a+b") as sink:  # noqa: PTH123
            status = self._attempt.start("solution.py", stdin=source, stdout=sink).wait()
            if status != 0:
                self._attempt.end_as_process_did()
            sink.seek(0)
            return sink.read().decode(errors="replace")

    @cached_property
    def _module(self) -> Any:
        process: Any = self._attempt.start("-c", self._job["loader"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        link = _Guarded(self._attempt, process)
        link.scope = vars(sys.modules[MODULE])
        try:
            process.stdin.write(bytes.fromhex(self._job["solver"]))
            return link.ask("load", self._names.prelude, self._code)
        except Exception:
            self._attempt.end_as_process_did()
