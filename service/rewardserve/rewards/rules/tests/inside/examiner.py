"""Runs the tests, and alone says which passed.

The completion's code is in another process, a new one for each test. So it cannot read the tests, end them early,
write a result, or hand back an object that equals everything.
"""

import builtins
import json
import os
import subprocess
import sys
import warnings
from typing import Any, NoReturn

from rewardserve.rewards.rules.tests.inside.confinement import Attempt, secure_examiner
from rewardserve.rewards.rules.tests.inside.extraction import find_solution
from rewardserve.rewards.rules.tests.inside.link import Link
from rewardserve.rewards.rules.tests.inside.names import Names, guess_entry_point
from rewardserve.rewards.rules.tests.inside.runner import MODULE, run_script
from rewardserve.rewards.rules.tests.inside.suite import Call, Program, Suite, Unusable

_TRIES_IF_KILLED = 3
_ON_ANY_OBJECT = {"call", "len", "bool", "iter", "next", "getitem", "hash", "eq", "lt", "le", "gt", "ge"}


class _Guarded(Link):
    """The solver may use what a test hands it, and may not look behind that."""

    def __init__(self, attempt: Attempt, process: Any) -> None:
        super().__init__(process.stdout, process.stdin, attempt.limits["output"])
        self._attempt = attempt

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        target = arguments[0]
        if id(target) not in self._own:
            raise TypeError("it is not the test's object")
        if operation in ("getattr", "setattr"):
            is_data = (
                type(target).__module__ in (MODULE, "unittest.mock", "_io")
                or type(target).__name__ == "SimpleNamespace"
            )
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


class _Blank:
    """The solution that `pass` gives: whatever is asked of it is a function that returns nothing."""

    def __init__(self, names: Names) -> None:
        self.used, self._names = False, names

    def lookup(self, name: str) -> Any:
        self.used = True
        # The test may have meant the built-in after all, and then checks nothing.
        return vars(builtins).get(name, _Nothing()) if name == self._names.guessed else _Nothing()

    def candidate(self) -> Any:
        return self.lookup("candidate")

    def run(self, program: Program) -> str:
        self.used = True
        return ""


class _Solution:
    def __init__(self, exam: "_Exam", attempt: Attempt) -> None:
        self._exam, self._attempt = exam, attempt
        self._module: Any = None

    def lookup(self, name: str) -> Any:
        if self._module is None:
            self._load()
        try:
            return getattr(self._module, name)
        except AttributeError:
            self._attempt.end("failed")  # As an exception, a test that expects one would take it for a pass.

    def candidate(self) -> Any:
        exam = self._exam
        name = exam.names.entry_point or guess_entry_point(exam.code)
        if self._module is None:
            self._load()
        if not hasattr(self._module, "Solution"):
            return self.lookup(name)
        return getattr(self.lookup("Solution")(), name, None) or self.lookup(name)

    def run(self, program: Program) -> str:
        for name, text in (("solution.py", self._exam.code), (".input", program.input)):
            with open(name, "w", encoding="utf-8", errors="replace") as file:  # noqa: PTH123 (pathlib is slow to import)
                file.write(text)
        with open(".input", "rb") as source, open(".output", "a+b") as sink:  # noqa: PTH123
            if self._attempt.start("solution.py", stdin=source, stdout=sink).wait():
                self._attempt.end_as_process_did()
            sink.seek(0)
            return sink.read().decode(errors="replace")

    def _load(self) -> None:
        job = self._exam.job
        process: Any = self._attempt.start("-c", job["loader"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        link = _Guarded(self._attempt, process)
        link.scope = vars(sys.modules[MODULE])
        try:
            process.stdin.write(bytes.fromhex(job["solver"]))
            self._module = link.ask("load", self._exam.prelude, self._exam.code)
        except Exception:
            self._attempt.end_as_process_did()


class _Exam:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job, suite = job, Suite(job["reference"])
        self._tests, self.names = suite.tests, Names(suite, job["prompt"])
        self.prelude = self.names.prelude()
        self.code = ""

    def find_code(self) -> bool:
        """False if the answer is too much for that."""
        with Attempt(self.job["limits"]) as attempt:
            self.code = find_solution(self.job["answer"], self.names.wanted, self.names.starter)
        return not attempt.fault

    def free_passes(self) -> list[bool]:
        """Which tests pass with no solution. What happens before a test first uses one would happen with any."""
        free = []
        for number in range(len(self._tests)):
            blank, problem = _Blank(self.names), "it does not end"
            with Attempt(self.job["limits"]):
                problem = self._problem(number, blank) or ""
            if not blank.used:
                cause = f"does not run: {problem}" if problem else "checks nothing of the solution"
                raise Unusable(f"test {number} {cause}")
            free.append(not problem)
        if all(free):
            raise Unusable("an empty solution passes all its tests")
        return free

    def outcome(self, number: int) -> str:
        # Code that kills itself does so every time. A kill from outside must not count against it.
        for _ in range(_TRIES_IF_KILLED):
            outcome = "failed"
            with Attempt(self.job["limits"]) as attempt:
                outcome = "failed" if self._problem(number, _Solution(self, attempt)) else "passed"
            if attempt.fault != "killed":
                return attempt.fault or outcome
        return "crash"

    def _problem(self, number: int, solution: _Blank | _Solution) -> str | None:
        test = self._tests[number]
        try:
            if isinstance(test, Program):
                assert test.accepts(solution.run(test))
            elif isinstance(test, Call):
                assert test.accepts(solution.candidate()(*test.arguments))
            else:
                run_script(self.names.scripts[number], self.names, solution.lookup, solution.candidate)
        except BaseException as error:  # pytest's own failures are no Exceptions.
            if isinstance(error, Unusable) and isinstance(solution, _Blank):
                raise
            return f"{type(error).__name__}: {error}"
        return None


def main() -> None:
    """Writes one JSON value a line: that it is ready, what the reference is, the code, and each test's outcome."""
    sys.set_int_max_str_digits(0)  # Some sets' results are that long.
    job = json.load(sys.stdin.buffer)
    secure_examiner(job["limits"]["memory"])
    results = os.fdopen(os.dup(1), "w")

    def report(value: Any) -> None:
        print(json.dumps(value), file=results, flush=True)

    report("ready")
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    warnings.simplefilter("ignore")
    try:
        exam = _Exam(job)
        free = exam.free_passes()
    except Unusable as error:
        report({"unusable": str(error)[:300]})
        return
    report({"free": free})
    if exam.find_code():  # Only now, so that nothing in an answer can make its reference seem bad.
        report(exam.code[:1000])
        for number in range(len(free) if exam.code else 0):
            report(exam.outcome(number))
    os._exit(0)  # A test may have left a thread running.
