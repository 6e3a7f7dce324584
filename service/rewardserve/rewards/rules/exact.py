"""1 if the answer is the reference, letter for letter but for the spacing around it."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from rewardserve.rewards.protocol import Reward, Score
from rewardserve.rewards.rules.pool import WorkerSettings, text_rule


class Settings(WorkerSettings):
    pattern: re.Pattern[str] = re.compile(r"(?s).+")
    """Its last match, or that match's first group, is the answer. Default: all that follows any reasoning."""
    ignore_case: bool = False

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return text_rule(name, self, partial(_prepare, self), needs_reference=True)


def _prepare(settings: Settings) -> Callable[..., Score]:
    def plain(text: object) -> str:
        return str(text).strip().casefold() if settings.ignore_case else str(text).strip()

    def check(answer: str, references: list[str | float]) -> Score:
        if not (matches := list(settings.pattern.finditer(answer.rpartition("</think>")[2]))):
            return Score(0, flag="no_answer")
        return Score(float(plain(matches[-1][min(1, settings.pattern.groups)] or "") in map(plain, references)))

    return check
