"""1 if the whole completion matches a pattern."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from rewardserve.rewards.protocol import Reward, Score
from rewardserve.rewards.rules.pool import WorkerSettings, text_rule

_SOME_TEXT = r"\s*+(?:(?!</?think>).)++"


class Settings(WorkerSettings):
    pattern: re.Pattern[str] = re.compile(rf"\s*+<think>{_SOME_TEXT}</think>{_SOME_TEXT}")
    """A dot in it also matches a newline. Default: one <think> block that is not empty, and then an answer."""

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return text_rule(name, self, partial(_prepare, self.pattern.pattern), needs_reference=False)


def _prepare(pattern: str) -> Callable[..., Score]:
    return lambda answer: Score(float(bool(re.fullmatch(pattern, answer, re.DOTALL))))
