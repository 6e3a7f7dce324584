"""What is the same for every reward: default options, its scale, bad items and advantages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rewardserve.advantages import advantages
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample, prompt_groups
from rewardserve.errors import EmptyCompletion, ItemError, NonFiniteScore
from rewardserve.rewards.blame import other_faults
from rewardserve.rewards.protocol import Reward, RewardSettings, Score, Scores

_OPTIONS = tuple(ScoreOptions.model_fields)


@dataclass(frozen=True, slots=True)
class Scored:
    reward: Reward
    options: ScoreOptions
    """With the reward's defaults filled in."""
    results: Scores
    scores: list[float | None]
    advantages: list[float | None] | None


def with_defaults(reward: Reward, asked: ScoreOptions) -> ScoreOptions:
    options = {name: getattr(reward.settings, name) for name in _OPTIONS}
    options |= {name: value for name in _OPTIONS if (value := getattr(asked, name)) is not None}
    if _failure_score(reward, asked) is not None:
        options["on_error"] = "null"
    return ScoreOptions(**options)


async def score(reward: Reward, samples: Sequence[Sample], asked: ScoreOptions) -> Scored:
    options = with_defaults(reward, asked)

    async def run(some: Sequence[Sample]) -> Scores:
        return finished(reward, await reward.score(some, options), some, options)

    results, failure_score = await run(samples), _failure_score(reward, asked)
    faults = {} if failure_score is None else await other_faults(samples, results, run)
    scores: list[float | None] = []
    for index, result in enumerate(results.items):
        if not isinstance(result, ItemError):
            scores.append(result.value)
        elif failure_score is not None and index not in faults:
            scores.append(failure_score)
        elif (asked.on_error or reward.settings.on_error) == "null":
            scores.append(None)
        else:
            raise (_explained(faults[index]) if faults else result).at(index)
    if options.normalize in (None, "none"):
        return Scored(reward, options, results, scores, None)
    relative = list(scores)
    for group in prompt_groups(samples) if options.normalize == "group" else [list(range(len(samples)))]:
        for index, advantage in zip(group, advantages([scores[index] for index in group]), strict=True):
            relative[index] = advantage
    return Scored(reward, options, results, scores, relative)


def finished(reward: Reward, results: Scores, samples: Sequence[Sample], options: ScoreOptions) -> Scores:
    """A reward's own results, on its configured scale."""
    items = [
        EmptyCompletion("the completion is empty")
        if options.on_empty == "error" and sample.empty
        else _scaled(item, reward.settings)
        for item, sample in zip(results.items, samples, strict=True)
    ]
    return replace(results, items=items)


def _scaled(item: Score | ItemError, settings: RewardSettings) -> Score | ItemError:
    if isinstance(item, ItemError):
        return item
    if not math.isfinite(value := (item.value - settings.mean) / settings.std):
        return NonFiniteScore("its score is a NaN or an infinity")
    if settings.clip:
        value = min(max(value, settings.clip[0]), settings.clip[1])
    return item if value == item.value else replace(item, value=value)


def _failure_score(reward: Reward, asked: ScoreOptions) -> float | None:
    return reward.settings.failure_score if asked.on_error is None else None


def _explained(error: ItemError) -> ItemError:
    return type(error)(f"{error} (the completion is not the cause, so failure_score does not apply)")
