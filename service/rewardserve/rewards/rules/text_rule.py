"""What `math`, `exact` and `format` share: a function of one text, which runs in a worker."""

import math
from collections.abc import Callable
from typing import Any

from rewardserve.data.sample import Sample, valid_text
from rewardserve.errors import BadReference
from rewardserve.rewards.derived import Rule
from rewardserve.rewards.protocol import Score
from rewardserve.rewards.rules.pool import CutOff, Workers, WorkerSettings

Reference = str | float

_SHOWN_CHARACTERS = 1000


def text_rule(
    name: str,
    settings: WorkerSettings,
    prepare: Callable[[], Callable[..., Score]],
    arguments: Callable[[Sample], tuple[Any, ...]],
    built_on: list[str],
) -> Rule:
    """`prepare` gives the function, in the worker. What that cannot finish is wrong."""
    workers = Workers(prepare, settings.workers, settings.timeout)

    async def check(sample: Sample) -> Score:
        try:
            score: Score = await workers.call(*arguments(sample))
        except CutOff as cut:
            return Score(0, flag=cut.flag)
        return score

    return Rule(name, settings, check, settings.workers, built_on)


def answer_and_references(sample: Sample) -> tuple[str, list[Reference]]:
    references = sample.reference if isinstance(sample.reference, list) else [sample.reference]
    if not references or not all(map(_is_usable, references)):
        raise BadReference("it needs a reference: a string, a number, or a list of those that are all right")
    return valid_text(sample.parts.answer), references


def verdict(answer: str | None, right: bool = False) -> Score:
    if not answer:
        return Score(0, flag="no_answer")
    return Score(float(right), detail=shown(answer))


def shown(answer: str) -> dict[str, Any]:
    return {"answer": answer[:_SHOWN_CHARACTERS]}


def _is_usable(reference: Any) -> bool:
    if isinstance(reference, str):
        return bool(reference.strip())
    if isinstance(reference, float):
        return not math.isnan(reference)  # pandas writes an empty cell so.
    return type(reference) is int
