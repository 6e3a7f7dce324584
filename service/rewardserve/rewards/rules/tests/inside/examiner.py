"""Runs the tests, and alone says which passed.

The completion's code is in another process, a new one for each test. So it cannot read the tests, end them early,
write a result, or hand back an object that equals everything.
"""

import json
import os
import sys
import warnings
from typing import Any

from rewardserve.rewards.rules.tests.inside.confinement import Attempt, secure_examiner
from rewardserve.rewards.rules.tests.inside.extraction import find_solution
from rewardserve.rewards.rules.tests.inside.names import Names
from rewardserve.rewards.rules.tests.inside.runner import run_script
from rewardserve.rewards.rules.tests.inside.solutions import Blank, Solution
from rewardserve.rewards.rules.tests.inside.suite import Call, Program, Suite, Unusable

_TRIES_IF_KILLED = 3
_SHOWN_CODE_CHARACTERS = 1000
_SHOWN_ERROR_CHARACTERS = 300


class _Exam:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        suite = Suite(job["reference"])
        self._tests = suite.tests
        self.names = Names(suite, job["prompt"])
        self.code = ""

    def find_code(self) -> bool:
        """False if searching the answer ran out of time."""
        with Attempt(self.job["limits"]) as attempt:
            self.code = find_solution(self.job["answer"], self.names.wanted, self.names.starter)
        return not attempt.fault

    def free_passes(self) -> list[bool]:
        """Which tests pass with no solution. What happens before a test first uses one would happen with any."""
        free = []
        for number in range(len(self._tests)):
            blank = Blank(self.names)
            problem = "it does not end"  # This stays if the attempt is cut off.
            with Attempt(self.job["limits"]):
                problem = self._problem(number, blank) or ""
            if not blank.used:
                if problem:
                    raise Unusable(f"test {number} does not run: {problem}")
                raise Unusable(f"test {number} checks nothing of the solution")
            free.append(not problem)
        if all(free):
            raise Unusable("an empty solution passes all its tests")
        return free

    def outcome(self, number: int) -> str:
        # Code that kills itself does so every time. A kill from outside must not count against it.
        for _ in range(_TRIES_IF_KILLED):
            outcome = "failed"
            with Attempt(self.job["limits"]) as attempt:
                problem = self._problem(number, Solution(self.code, self.names, self.job, attempt))
                outcome = "failed" if problem else "passed"
            if attempt.fault != "killed":
                return attempt.fault or outcome
        return "crash"

    def _problem(self, number: int, solution: Blank | Solution) -> str | None:
        test = self._tests[number]
        try:
            if isinstance(test, Program):
                assert test.accepts(solution.run(test))
            elif isinstance(test, Call):
                assert test.accepts(solution.candidate()(*test.arguments))
            else:
                run_script(self.names.scripts[number], self.names, solution.lookup, solution.candidate)
        except BaseException as error:  # pytest's own failures are no Exceptions.
            if isinstance(error, Unusable) and isinstance(solution, Blank):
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
        report({"unusable": str(error)[:_SHOWN_ERROR_CHARACTERS]})
        return
    report({"free": free})
    finished = exam.find_code()  # Only now, so that nothing in an answer can make its reference seem bad.
    if finished:
        report(exam.code[:_SHOWN_CODE_CHARACTERS])
        if exam.code:
            for number in range(len(free)):
                report(exam.outcome(number))
    os._exit(0)  # A test may have left a thread running.
