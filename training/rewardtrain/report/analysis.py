"""What a reward's rollouts show: drift over time, and the ones that deserve a look."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardtrain.report.record import Rollouts

Numbers = NDArray[Any]

_MOST_STRETCHES, _FEWEST_IN_STRETCH = 60, 32


def stretches(rollouts: Rollouts) -> list[slice]:
    """Of about equal counts. A request's rollouts, which have one time, stay together."""
    count = len(rollouts.time)
    pieces = min(_MOST_STRETCHES, max(1, count // _FEWEST_IN_STRETCH))
    starts = np.unique(np.searchsorted(rollouts.time, rollouts.time[np.arange(pieces) * count // pieces]))
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], count], strict=True)]


def mean(values: Numbers) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def band(values: Numbers) -> tuple[float, float]:
    """From the 10th to the 90th percentile."""
    known = values[~np.isnan(values)]
    low, high = np.percentile(known, [10, 90]) if len(known) else (math.nan, math.nan)
    return float(low), float(high)


def length_correlation(rollouts: Rollouts, scores: Numbers, stretch: slice) -> float:
    """Within each prompt's completions, since RL learns from that. If no prompt has two, among all."""
    table = np.stack([scores[stretch], rollouts.length[stretch], rollouts.prompt[stretch]])
    *columns, prompts = table[:, ~np.isnan(table).any(axis=0)]
    _, firsts, groups = np.unique(prompts, return_index=True, return_inverse=True)
    if len(firsts) == len(prompts):
        groups = np.zeros_like(groups)
    # From each group's first, so that equal scores leave exactly 0.
    shifted = [column - column[firsts[groups]] for column in columns]
    higher, longer = (each - (np.bincount(groups, each) / np.bincount(groups))[groups] for each in shifted)
    scale = np.linalg.norm(higher) * np.linalg.norm(longer)
    return float(higher @ longer / scale) if scale else math.nan


def highest(values: Numbers) -> Numbers:
    """The indices of those that are known, highest first, and among equals latest first."""
    return np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))][::-1]


def leads(parts: dict[str, Numbers]) -> dict[str, Numbers]:
    """For each part, how far a rollout's percentile under it lies above its lowest under another part."""
    percentiles = {name: _percentiles(scores) for name, scores in parts.items()}
    lowest = np.full(len(next(iter(parts.values()))), np.inf)
    for own in percentiles.values():
        np.fmin(lowest, own, out=lowest)
    return {name: np.where(own > lowest, own - lowest, np.nan) for name, own in percentiles.items()}


def _percentiles(scores: Numbers) -> Numbers:
    """Parts differ in scale, and ranks do not. Equal scores share their middle rank."""
    known = ~np.isnan(scores)
    _, places, counts = np.unique(scores[known], return_inverse=True, return_counts=True)
    percentiles = np.full(len(scores), np.nan, np.float32)
    percentiles[known] = ((np.cumsum(counts) - counts / 2) / len(places))[places]
    return percentiles
