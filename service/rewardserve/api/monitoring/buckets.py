"""Histogram buckets that fit whatever scores a reward gives.

Buckets are as wide as a power of two, and only those that hold a score exist. When there are too many, neighbours
merge. An edge of the wider buckets is an edge of the narrower too, so every count stays exact, and never falls.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise

_MOST_BUCKETS = 64
# With these, no quotient overflows.
_LARGEST = 2.0**100
_NARROWEST = 2.0**-100
_BUCKETS_IN_CLOSEST_GAP = 16


class Buckets:
    """Says under which edge one process counts a score."""

    def __init__(self) -> None:
        self._edges: set[float] = set()
        self._width = 0.0
        """0 while there are so few different scores that each is its own edge."""

    def edge_for(self, score: float) -> float:
        edge = min(max(float(score), -_LARGEST), _LARGEST)
        if self._width:
            edge = _upper_edge(edge, self._width)
        if edge not in self._edges:
            self._edges.add(edge)
            if len(self._edges) > _MOST_BUCKETS:
                self._width = _fitting_width(self._edges)
        return edge


def cumulative(counts: Mapping[float, float]) -> list[tuple[float, float]]:
    """Each edge with the number of scores up to it.

    `counts` covers all processes, so the width that fits it is at least as wide as any one process's.
    """
    width = _fitting_width(counts)
    merged: Counter[float] = Counter()
    for edge, count in counts.items():
        upper = _upper_edge(edge, width)
        merged[upper] += int(count)
        merged[upper - width] += 0  # Or else Prometheus would spread its scores over the gap below.
    edges = sorted(merged)
    totals = accumulate(merged[edge] for edge in edges)
    return list(zip(edges, totals, strict=True))


def _upper_edge(score: float, width: float) -> float:
    return math.ceil(score / width) * width


def _fitting_width(edges: Collection[float]) -> float:
    gaps = (high - low for low, high in pairwise(sorted(edges)))
    closest = min(gaps, default=1)
    finest = max(closest / _BUCKETS_IN_CLOSEST_GAP, _NARROWEST)
    width = 2.0 ** math.floor(math.log2(finest))
    while len({_upper_edge(edge, width) for edge in edges}) > _MOST_BUCKETS:
        width *= 2
    return width
