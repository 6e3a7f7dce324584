"""1 if the final answer equals the reference as mathematics, by Math-Verify."""

import logging
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

import math_verify

from rewardserve.errors import BadReference
from rewardserve.rewards.protocol import Reward, Score
from rewardserve.rewards.rules.pool import WorkerSettings, text_rule

# GSM8K's two ways to give an answer, on the last line. Elsewhere, or before words, #### is a Markdown heading.
_LAST_LINE = re.compile(r"(?:####|(?<![^\n])A:)[ \t]*+([^\sA-Za-z#][^\n#]*+)\s*+\Z")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


class Settings(WorkerSettings):
    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return text_rule(name, self, _prepare, needs_reference=True)


def _prepare() -> Callable[..., Score]:
    logging.disable()  # Math-Verify logs the text that it cannot parse.
    _check(r"$\boxed{\frac{1}{2}}$", [0.5])  # Its parser is built on first use, which is not the completion's doing.
    return _check


def _check(answer: str, references: list[str | float]) -> Score:
    expected = [_expected(reference) for reference in references]
    conclusion = answer.rpartition("</think>")[2]
    stated = _LAST_LINE.search(conclusion)
    if not (given := (stated and _parse(stated[1])) or _parse(conclusion)):
        return Score(0, flag="no_answer")
    return Score(float(any(math_verify.verify(each, given, timeout_seconds=None) for each in expected)))


@lru_cache(maxsize=1024)
def _expected(reference: str | float) -> list[Any]:
    text = reference.strip() if isinstance(reference, str) else format(Decimal(repr(reference)), "f")
    text = found[1].strip() if (found := _LAST_LINE.search(text)) else text
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    is_prose = _NUMBER.fullmatch(text) or "\\boxed" in text or "\n" in text or re.search(r"(?<!\\)\$", text)
    if not (parsed := _parse(text if is_prose else f"${text}$")):
        raise BadReference("its reference holds no answer that can be parsed")
    return parsed


def _parse(text: str) -> list[Any]:
    parsed: list[Any] = math_verify.parse(text, parsing_timeout=None)  # The worker has a firmer limit.
    return parsed
