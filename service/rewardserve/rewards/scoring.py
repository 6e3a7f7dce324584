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
    options = {}
    for name in _OPTIONS:
        requested = getattr(asked, name)
        options[name] = getattr(reward.settings, name) if requested is None else requested
    if asked.on_error is None and has_failure_score(reward):
        options["on_error"] = "null"
    return ScoreOptions(**options)


def as_read(samples: Sequence[Sample], options: ScoreOptions) -> Sequence[Sample]:
    """The samples, marked with the options that say how their reasoning is read."""
    drop = options.reasoning == "drop"
    if not (drop or options.think_opened):
        return samples
    return [replace(sample, drop_reasoning=drop, think_opened=_is_opened(sample, options)) for sample in samples]


def _is_opened(sample: Sample, options: ScoreOptions) -> bool | None:
    if sample.think_opened is not None:
        return sample.think_opened
    variables = sample.chat_template_kwargs or {}
    return options.think_opened and all(variables.get(name) is not False for name in ("enable_thinking", "thinking"))


async def score(reward: Reward, samples: Sequence[Sample], asked: ScoreOptions) -> ScoringResult:
    options = with_defaults(reward, asked)

    async def run(batch: Sequence[Sample]) -> ScoreBatch:
        read = as_read(batch, options)
        return finished(reward, await reward.score(read, options), read, options)

    results = await run(samples)
    may_stand_in = asked.on_error is None and has_failure_score(reward)
    faults: dict[int, ItemError] = {}
    if may_stand_in:
        faults = await other_faults(samples, results, run)
    scores: list[float | None] = []
    for index, result in enumerate(results.items):
        if not isinstance(result, ItemError):
            scores.append(result.value)
            continue
        stand_in = None
        if may_stand_in and index not in faults:
            stand_in = _failure_score(reward, samples[index])
        if stand_in is None and (asked.on_error or reward.settings.on_error) != "null":
            error = _explained(faults[index]) if index in faults else result
            raise error.at(index)
        scores.append(stand_in)
    return ScoringResult(reward, options, results, scores, _advantages(samples, scores, options))


def _advantages(
    samples: Sequence[Sample], scores: list[float | None], options: ScoreOptions
) -> list[float | None] | None:
    if options.normalize in (None, "none"):
        return None
    groups = prompt_groups(samples) if options.normalize == "group" else [list(range(len(samples)))]
    relative = list(scores)
    for group in groups:
        group_scores = [scores[index] for index in group]
        for index, advantage in zip(group, advantages(group_scores), strict=True):
            relative[index] = advantage
    return relative


def finished(reward: Reward, results: ScoreBatch, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
    """A reward's own results, on its configured scale."""
    items: list[ItemScore | ItemError] = []
    for item, sample in zip(results.items, samples, strict=True):
        if options.on_empty == "error" and sample.empty:
            items.append(EmptyCompletion("the completion is empty"))
        else:
            items.append(_scaled(item, reward.settings))
    return replace(results, items=items)


def _scaled(item: ItemScore | ItemError, settings: RewardSettings) -> ItemScore | ItemError:
    if isinstance(item, ItemError):
        return item
    value = (item.value - settings.mean) / settings.std
    if not math.isfinite(value):
        return NonFiniteScore("its score is a NaN or an infinity")
    if settings.clip:
        lowest, highest = settings.clip
        if not lowest <= value <= highest:
            return replace(item, value=min(max(value, lowest), highest), clipped=True)
    if value == item.value:
        return item
    return replace(item, value=value)


def has_failure_score(reward: Reward) -> bool:
    """Whether it has one for at least some items."""
    if reward.settings.failure_score is not None:
        return True
    return reward.kind == "route" and any(map(has_failure_score, cast(Router, reward).parts.values()))


def _failure_score(reward: Reward, sample: Sample) -> float | None:
    """Tasks differ in scale, so a route that has none takes its part's."""
    if reward.settings.failure_score is not None or reward.kind != "route":
        return reward.settings.failure_score
    part = cast(Router, reward).part_for(sample)
    if part is None:
        return None
    part_score = _failure_score(part, sample)
    if part_score is None:
        return None
    scaled = _scaled(ItemScore(part_score), reward.settings)
    return scaled.value if isinstance(scaled, ItemScore) else None


def _explained(error: ItemError) -> ItemError:
    return type(error)(f"{error} (the completion is not the cause, so failure_score does not apply)")
