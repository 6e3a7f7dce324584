"""Holds the completion's code, and answers the examiner's calls. It is not trusted."""

import io
import os
import sys
from contextlib import suppress
from typing import Any

from rewardserve.rewards.rules.tests.inside.link import Link

_MOST_OUTPUT_BYTES = 2**16


class _Solver(Link):
    def __init__(self) -> None:
        super().__init__(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        for stream in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        self._printed = io.BytesIO()
        self._stdout = sys.stdout = io.TextIOWrapper(self._printed, "utf-8", write_through=True)

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if operation == "load":
            return self._load(*arguments)
        return super().perform(operation, arguments, keywords)

    def take_output(self) -> str:
        if self._printed.closed:
            return ""
        text = self._printed.getvalue()[-_MOST_OUTPUT_BYTES:].decode(errors="replace")
        self._printed.seek(0)
        self._printed.truncate()
        return text

    def _load(self, prelude: list[str], code: str) -> Any:
        """Runs the code as a module named solution."""
        sys.modules["solution"] = module = type(sys)("solution")
        for statement in prelude:
            with suppress(Exception):  # It may need more of the setup than the solver is shown.
                exec(statement, vars(module))
        self.scope = vars(module)
        exec(code, vars(module))
        return module


def main() -> None:
    _Solver().serve()
