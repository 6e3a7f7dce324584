"""95% intervals and a paired test. Outcomes of one prompt are not independent, so each comes with its prompt."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

Outcomes = Iterable[tuple[Hashable, float]]

_Z = 1.959964
"""The standard deviations on each side of a normal's mean that cover 95% of it."""
_LEAST_VARIANCE = 1e-15
_MOST_EXACT_WORK = 10**8


def _by_prompt(outcomes: Outcomes) -> Any:
    """Each prompt's total, and its number of outcomes."""
    clusters = defaultdict(list)
    for prompt, outcome in outcomes:
        clusters[prompt].append(outcome)
    return np.array([(sum(cluster), len(cluster)) for cluster in clusters.values()]).T


def interval(outcomes: Outcomes) -> tuple[float, float]:
    """Wilson's, for a share. Where a prompt's outcomes go together, they count as fewer."""
    totals, sizes = _by_prompt(outcomes)
    share = totals.sum() / sizes.sum()
    variance = np.square(totals - share * sizes).sum() / sizes.sum() ** 2
    count = len(sizes)
    if variance > _LEAST_VARIANCE:  # As many independent outcomes as would give that variance.
        count = min(sizes.sum(), share * (1 - share) / variance)
    centre = share + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(share * (1 - share) / count + (_Z / count / 2) ** 2)
    scale = 1 + _Z**2 / count
    low = float((centre - reach) / scale)
    high = float((centre + reach) / scale)
    return max(0.0, low), min(1.0, high)


def mean_interval(outcomes: Outcomes) -> tuple[float, float] | None:
    """For the mean of any numbers. One prompt gives none."""
    totals, sizes = _by_prompt(outcomes)
    if len(sizes) < 2:
        return None
    mean = float(totals.sum() / sizes.sum())
    variance_of_total = np.square(totals - mean * sizes).sum() * len(sizes) / (len(sizes) - 1)
    reach = _Z * math.sqrt(variance_of_total) / float(sizes.sum())
    return mean - reach, mean + reach


def p_value(leads: Outcomes) -> float:
    """The chance of so large a lead either way, if each prompt's whole-numbered lead could as well be the other side's.

    With one outcome for each prompt, this is McNemar's exact test.
    """
    totals = _by_prompt(leads)[0].astype(int)
    sizes = np.abs(totals[totals != 0])
    observed = abs(int(totals.sum()))
    if len(sizes) * sizes.sum() > _MOST_EXACT_WORK:  # By then the sum is as good as normal.
        return math.erfc(observed / math.sqrt(2 * np.square(sizes).sum()))
    chances = np.ones(1)  # Of each total that one side could take.
    for size in sizes:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    possible = 2 * np.arange(len(chances)) - sizes.sum()
    return min(1.0, float(chances[np.abs(possible) >= observed].sum()))
