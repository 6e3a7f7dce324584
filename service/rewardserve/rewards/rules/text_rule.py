"""What `math`, `exact` and `format` share: a function of one text, which runs in a worker."""

import math
from collections.abc import Callable
from typing import Any

from rewardserve.data.sample import Sample, valid_text
from rewardserve.errors import BadReference
from rewardserve.rewards.protocol import ItemScore
from rewardserve.rewards.rules.pool import CutOff, Workers, WorkerSettings
from rewardserve.rewards.rules.rule import Rule

Reference = str | float

_SHOWN_CHARACTERS = 1000


def text_rule(
    name: str,
    settings: WorkerSettings,
    prepare: Callable[[], Callable[..., ItemScore]],
    arguments: Callable[[Sample], tuple[Any, ...]],
    built_on: list[str],
) -> Rule:
    """`prepare` gives the function, in the worker. A completion on which it times out or crashes is wrong."""
    workers = Workers(prepare, settings.workers, settings.timeout)

    async def check(sample: Sample) -> ItemScore:
        try:
            score: ItemScore = await workers.call(*arguments(sample))
        except CutOff as cut:
            return ItemScore(0, flag=cut.flag)
        return score

    return Rule(name, settings, check, settings.workers, built_on)


def answer_and_references(sample: Sample) -> tuple[str, list[Reference]]:
    references = sample.reference if isinstance(sample.reference, list) else [sample.reference]
    if not references or not all(map(_is_usable, references)):
        raise BadReference("it needs a reference: a string, a number, or a list of those that are all right")
    return valid_text(sample.parts.answer), references


def verdict(answer: str | None, right: bool = False) -> ItemScore:
    if not answer:
        return ItemScore(0, flag="no_answer")
    return ItemScore(float(right), detail=shown(answer))


def shown(answer: str) -> dict[str, Any]:
    return {"answer": answer[:_SHOWN_CHARACTERS]}


def _is_usable(reference: Any) -> bool:
    if isinstance(reference, str):
        return bool(reference.strip())
    if isinstance(reference, float):
        return not math.isnan(reference)  # pandas writes an empty cell so.
    return type(reference) is int
