"""The share of unit tests that the completion's code passes, in a sandbox."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field, ValidationError, field_validator

from rewardserve.config import Strict
from rewardserve.data.sample import Sample, valid_text
from rewardserve.errors import BadReference, describe
from rewardserve.rewards.derived import Rule
from rewardserve.rewards.protocol import Reward, Score
from rewardserve.rewards.rules.sandbox import Sandbox, SandboxSettings

_FENCE = re.compile(r"^[ \t]*+```[ \t]*+(\w*+)[^\n`]*+$", re.MULTILINE)


class Settings(SandboxSettings):
    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        sandbox = Sandbox(self)

        async def check(sample: Sample) -> Score:
            suite = _suite(sample.reference)
            if not (code := _code(valid_text(sample.answer))).strip():
                return Score(0, flag="no_answer")
            outcomes = await sandbox.run(code, suite.setup, suite.model_dump()["tests"])
            if "broken" in outcomes:
                raise BadReference(f"test {outcomes.index('broken')} of its reference, or its setup, does not run")
            flag = next((outcome for outcome in outcomes if outcome in ("timeout", "crash")), None)
            passed = [outcome == "passed" for outcome in outcomes]
            return Score(sum(passed) / len(passed), detail={"passed": passed}, flag=flag)

        return Rule(name, self, check, self.workers)


class _Run(Strict):
    input: str = ""
    output: str


class _Suite(Strict):
    tests: list[str | _Run] = Field(min_length=1, max_length=1000)
    setup: str = ""

    @field_validator("tests")
    @classmethod
    def _check_none_blank(cls, tests: list[str | _Run]) -> list[str | _Run]:
        if any(isinstance(test, str) and not test.strip() for test in tests):
            raise ValueError("a test is blank")
        return tests


def _suite(reference: Any) -> _Suite:
    listed = [reference] if isinstance(reference, str) else reference
    try:
        return _Suite.model_validate(listed if isinstance(listed, dict) else {"tests": listed})
    except ValidationError as error:
        raise BadReference(f"it needs a reference that lists tests: {describe(error.errors(), most=1)}") from None


def _code(answer: str) -> str:
    """The last Python block after any reasoning, or else all of that text."""
    pieces = _FENCE.split(text := answer.rpartition("</think>")[2])
    blocks = zip(pieces[1::4], pieces[2::4], strict=True)
    return next((code for tag, code in reversed(list(blocks)) if tag.lower() in ("", "py", "python", "python3")), text)
