"""1 if the answer is the reference, letter for letter but for the spacing around it."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from rewardserve.rewards.protocol import ItemScore, Reward
from rewardserve.rewards.rules.pool import WorkerSettings
from rewardserve.rewards.rules.text_rule import Reference, answer_and_references, text_rule, verdict


class Settings(WorkerSettings):
    pattern: re.Pattern[str] = re.compile(r"(?s).+")
    """Its last match in the answer, or that match's first group, is compared. Default: the whole answer."""
    ignore_case: bool = False

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return text_rule(name, self, partial(_prepare, self), answer_and_references, [])


def _prepare(settings: Settings) -> Callable[..., ItemScore]:
    fold = str.casefold if settings.ignore_case else str
    group = min(1, settings.pattern.groups)

    def check(reply: str, references: list[Reference]) -> ItemScore:
        matches = list(settings.pattern.finditer(reply))
        answer = ""
        if matches:
            answer = (matches[-1][group] or "").strip()
        accepted = [fold(spelling) for reference in references for spelling in _spellings(reference)]
        return verdict(answer, right=fold(answer) in accepted)

    return check


def _spellings(reference: Reference) -> list[str]:
    """A column of numbers often turns 42 into 42.0."""
    if isinstance(reference, float) and reference.is_integer():
        return [str(reference), str(int(reference))]
    return [str(reference).strip()]
