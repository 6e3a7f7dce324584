"""What is the same for every reward: default options, its scale, bad items and advantages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from rewardserve.advantages import advantages
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample, prompt_groups
from rewardserve.errors import EmptyCompletion, ItemError, NonFiniteScore
from rewardserve.rewards.blame import other_faults
from rewardserve.rewards.protocol import ItemScore, Reward, RewardSettings, Router, ScoreBatch

_OPTIONS = tuple(ScoreOptions.model_fields)


@dataclass(frozen=True, slots=True)
class ScoringResult:
    reward: Reward
    options: ScoreOptions
    """With the reward's defaults filled in."""
    results: ScoreBatch
    scores: list[float | None]
    advantages: list[float | None] | None


def with_defaults(reward: Reward, asked: ScoreOptions) -> ScoreOptions:
    options = {name: getattr(reward.settings, name) for name in _OPTIONS}
    options |= {name: value for name in _OPTIONS if (value := getattr(asked, name)) is not None}
    if asked.on_error is None and has_failure_score(reward):
        options["on_error"] = "null"
    return ScoreOptions(**options)


def as_read(samples: Sequence[Sample], options: ScoreOptions) -> Sequence[Sample]:
    """With the options that say how their reasoning is read."""
    drop = options.reasoning == "drop"
    if not (drop or options.think_opened):
        return samples
    return [replace(each, drop_reasoning=drop, think_opened=_is_opened(each, options)) for each in samples]


def _is_opened(sample: Sample, options: ScoreOptions) -> bool | None:
    if sample.think_opened is not None:
        return sample.think_opened
    variables = sample.chat_template_kwargs or {}
    return options.think_opened and all(variables.get(name) is not False for name in ("enable_thinking", "thinking"))


async def score(reward: Reward, samples: Sequence[Sample], asked: ScoreOptions) -> ScoringResult:
    options = with_defaults(reward, asked)

    async def run(some: Sequence[Sample]) -> ScoreBatch:
        read = as_read(some, options)
        return finished(reward, await reward.score(read, options), read, options)

    results, may_stand_in = await run(samples), asked.on_error is None and has_failure_score(reward)
    faults = await other_faults(samples, results, run) if may_stand_in else {}
    scores: list[float | None] = []
    for index, result in enumerate(results.items):
        if not isinstance(result, ItemError):
            scores.append(result.value)
        elif may_stand_in and index not in faults and (stand_in := _failure_score(reward, samples[index])) is not None:
            scores.append(stand_in)
        elif (asked.on_error or reward.settings.on_error) == "null":
            scores.append(None)
        else:
            raise (_explained(faults[index]) if index in faults else result).at(index)
    if options.normalize in (None, "none"):
        return ScoringResult(reward, options, results, scores, None)
    relative = list(scores)
    for group in prompt_groups(samples) if options.normalize == "group" else [list(range(len(samples)))]:
        for index, advantage in zip(group, advantages([scores[index] for index in group]), strict=True):
            relative[index] = advantage
    return ScoringResult(reward, options, results, scores, relative)


def finished(reward: Reward, results: ScoreBatch, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
    """A reward's own results, on its configured scale."""
    items = [
        EmptyCompletion("the completion is empty")
        if options.on_empty == "error" and sample.empty
        else _scaled(item, reward.settings)
        for item, sample in zip(results.items, samples, strict=True)
    ]
    return replace(results, items=items)


def _scaled(item: ItemScore | ItemError, settings: RewardSettings) -> ItemScore | ItemError:
    if isinstance(item, ItemError):
        return item
    if not math.isfinite(value := (item.value - settings.mean) / settings.std):
        return NonFiniteScore("its score is a NaN or an infinity")
    if settings.clip and not settings.clip[0] <= value <= settings.clip[1]:
        return replace(item, value=min(max(value, settings.clip[0]), settings.clip[1]), clipped=True)
    return item if value == item.value else replace(item, value=value)


def has_failure_score(reward: Reward) -> bool:
    """For some of its items, at least."""
    routed = cast(Router, reward).parts.values() if reward.kind == "route" else ()
    return reward.settings.failure_score is not None or any(map(has_failure_score, routed))


def _failure_score(reward: Reward, sample: Sample) -> float | None:
    """Tasks differ in scale, so a route that has none takes its part's."""
    if reward.settings.failure_score is not None or reward.kind != "route":
        return reward.settings.failure_score
    part = cast(Router, reward).part_for(sample)
    if part is None or (theirs := _failure_score(part, sample)) is None:
        return None
    return scaled.value if isinstance(scaled := _scaled(ItemScore(theirs), reward.settings), ItemScore) else None


def _explained(error: ItemError) -> ItemError:
    return type(error)(f"{error} (the completion is not the cause, so failure_score does not apply)")
