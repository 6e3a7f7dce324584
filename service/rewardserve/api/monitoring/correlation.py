"""How a reward's recent scores vary, and how they go with length."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

_RECENT = 1000
"""After so many scores, the older ones start to fade."""
_MOST_GROUPS = 4096


class Sums(NamedTuple):
    """Sums over the deviations from each group's mean. Those of several processes can be added."""

    freedom: float = 0
    """The degrees of freedom."""
    scores_squared: float = 0
    lengths_squared: float = 0
    products: float = 0

    @property
    def spread(self) -> float:
        if not self.freedom:
            return math.nan
        return math.sqrt(self.scores_squared / self.freedom)

    @property
    def correlation(self) -> float:
        scale = math.sqrt(self.scores_squared) * math.sqrt(self.lengths_squared)
        return self.products / scale if scale else math.nan


class RunningSums:
    """By Welford's method, so a group's completions may come in separate calls."""

    def __init__(self) -> None:
        self.sums = Sums()
        self._groups: OrderedDict[Hashable, tuple[int, float, float]] = OrderedDict()
        """Each one's size, mean score and mean length."""

    def add(self, group: Hashable, scores_and_lengths: list[tuple[float, int]]) -> None:
        size, mean_score, mean_length = self._groups.pop(group, (0, 0.0, 0.0))
        freedom, scores_squared, lengths_squared, products = self.sums
        for score, length in scores_and_lengths:
            size = min(size + 1, _RECENT)
            score_deviation = score - mean_score
            length_deviation = length - mean_length
            mean_score += score_deviation / size
            mean_length += length_deviation / size
            if size == 1:
                continue
            decay = min(1, (_RECENT - 1) / (freedom or 1))
            weight = 1 - 1 / size
            freedom = decay * freedom + 1
            scores_squared = decay * scores_squared + weight * score_deviation * score_deviation
            lengths_squared = decay * lengths_squared + weight * length_deviation * length_deviation
            products = decay * products + weight * score_deviation * length_deviation
        if not math.isfinite(scores_squared):  # An infinity would never fade.
            return
        self.sums = Sums(freedom, scores_squared, lengths_squared, products)
        self._groups[group] = size, mean_score, mean_length
        if len(self._groups) > _MOST_GROUPS:
            self._groups.popitem(last=False)
