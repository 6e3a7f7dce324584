"""What a reward's rollouts show: drift over time, and the ones that deserve a look."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardtrain.report.record import Rollouts

Numbers = NDArray[Any]

_MOST_STRETCHES = 60
_FEWEST_IN_STRETCH = 32


def stretches(rollouts: Rollouts) -> list[slice]:
    """Of about equal counts. A request's rollouts, which have one time, stay together."""
    count = len(rollouts.time)
    pieces = min(_MOST_STRETCHES, max(1, count // _FEWEST_IN_STRETCH))
    start_times = rollouts.time[np.arange(pieces) * count // pieces]
    starts = np.unique(np.searchsorted(rollouts.time, start_times))
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], count], strict=True)]


def mean(values: Numbers) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def band(values: Numbers) -> tuple[float, float]:
    """From the 10th to the 90th percentile."""
    known = values[~np.isnan(values)]
    if not len(known):
        return math.nan, math.nan
    low, high = np.percentile(known, [10, 90])
    return float(low), float(high)


def length_correlation(rollouts: Rollouts, scores: Numbers, stretch: slice) -> float:
    """Within each prompt's completions, since RL learns from that. If no prompt has two, among all."""
    table = np.stack([scores[stretch], rollouts.length[stretch], rollouts.prompt[stretch]])
    known_scores, lengths, prompts = table[:, ~np.isnan(table).any(axis=0)]
    _, firsts, groups = np.unique(prompts, return_index=True, return_inverse=True)
    if len(firsts) == len(prompts):
        groups = np.zeros_like(groups)
    higher = _centred(known_scores, groups, firsts)
    longer = _centred(lengths, groups, firsts)
    scale = np.linalg.norm(higher) * np.linalg.norm(longer)
    return float(higher @ longer / scale) if scale else math.nan


def _centred(values: Numbers, groups: Numbers, firsts: Numbers) -> Numbers:
    """Each value less its group's mean. `firsts` has the index of each group's first."""
    shifted = values - values[firsts[groups]]  # So that equal values leave exactly 0.
    means = np.bincount(groups, shifted) / np.bincount(groups)
    centred: Numbers = shifted - means[groups]
    return centred


def highest(values: Numbers) -> Numbers:
    """The indices of those that are known, highest first, and among equals latest first."""
    known_count = np.count_nonzero(~np.isnan(values))
    ascending = np.argsort(values, kind="stable")[:known_count]  # NaN sorts last.
    return ascending[::-1]


def leads(parts: dict[str, Numbers]) -> dict[str, Numbers]:
    """For each part, how far a rollout's percentile under it lies above its lowest under another part."""
    percentiles = {name: _percentiles(scores) for name, scores in parts.items()}
    lowest = np.full(len(next(iter(parts.values()))), np.inf)
    for ranks in percentiles.values():
        np.fmin(lowest, ranks, out=lowest)
    return {name: np.where(ranks > lowest, ranks - lowest, np.nan) for name, ranks in percentiles.items()}


def _percentiles(scores: Numbers) -> Numbers:
    """Parts differ in scale, and ranks do not. Equal scores share their middle rank."""
    known = ~np.isnan(scores)
    _, places, counts = np.unique(scores[known], return_inverse=True, return_counts=True)
    percentiles = np.full(len(scores), np.nan, np.float32)
    middle_ranks = np.cumsum(counts) - counts / 2
    percentiles[known] = (middle_ranks / len(places))[places]
    return percentiles
