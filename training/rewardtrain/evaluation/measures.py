"""What can be said of scores, given labels. Each measure is None where the rows cannot show it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rewardserve.model.arrays import sigmoid
from rewardtrain.data.rows import Row, step_target

Report = dict[str, Any]

CHANCES = ("orm", "prm", "verifier", "math", "exact", "tests")
"""The kinds whose scores are chances of being right."""
_Z = 1.959964
_BINS = 10


class Pair(NamedTuple):
    sides: tuple[int, int]
    """The better completion, and the worse."""
    margin: float


class Verdict(NamedTuple):
    question: str
    chance: float
    right: bool


class ScoredRow(NamedTuple):
    row: Row
    scores: list[float | None]
    steps: list[list[float]]
    errors: list[str]

    def pairs(self) -> list[Pair]:
        """Those whose sides both have a score."""
        sides = [(pair, self.scores[pair[0]], self.scores[pair[1]]) for pair in self.row.preferences()]
        return [Pair(pair, good - bad) for pair, good, bad in sides if good is not None and bad is not None]


def interval(outcomes: Iterable[tuple[Hashable, float]]) -> tuple[float, float]:
    """Wilson's 95% interval for the mean. Outcomes of one prompt are not independent, so they count as fewer."""
    clusters = defaultdict(list)
    for cluster, value in outcomes:
        clusters[cluster].append(value)
    totals, sizes = np.array([(sum(values), len(values)) for values in clusters.values()]).T
    share = totals.sum() / sizes.sum()
    variance = np.square(totals - share * sizes).sum() / sizes.sum() ** 2
    count = min(sizes.sum(), share * (1 - share) / variance) if variance > 1e-15 else len(clusters)
    centre, reach = share + _Z**2 / (2 * count), _Z * math.sqrt(share * (1 - share) / count + (_Z / count / 2) ** 2)
    return float((centre - reach) / (1 + _Z**2 / count)), float((centre + reach) / (1 + _Z**2 / count))


def pair_accuracy(scored: Sequence[ScoredRow]) -> Report | None:
    """A tie is no win."""
    margins = [(question, pair.margin) for each in scored for question in [each.row.question] for pair in each.pairs()]
    if not margins:
        return None
    wins = [(question, float(margin > 0)) for question, margin in margins]
    return {
        "pairs": len(margins),
        "accuracy": fmean(win for _, win in wins),
        "interval": interval(wins),
        "ties": fmean(margin == 0 for _, margin in margins),
        "unscored": sum(len(each.row.preferences()) for each in scored) - len(margins),
    }


def lead(scored: Sequence[ScoredRow], others: Sequence[ScoredRow]) -> Report | None:
    """In accuracy, on the pairs that both have scored. Its interval is narrower than either's own would suggest."""
    leads: dict[str, list[int]] = defaultdict(list)
    for ours, theirs in zip(scored, others, strict=True):
        their_wins = {pair.sides: pair.margin > 0 for pair in theirs.pairs()}
        if own := [(pair.margin > 0) - their_wins[pair.sides] for pair in ours.pairs() if pair.sides in their_wins]:
            leads[ours.row.question] += own
    if len(leads) < 2:
        return None
    totals, sizes = np.array([(sum(own), len(own)) for own in leads.values()]).T
    mean = float(totals.sum() / sizes.sum())
    reach = _Z * math.sqrt(np.square(totals - mean * sizes).sum() * len(sizes) / (len(sizes) - 1)) / float(sizes.sum())
    return {"pairs": int(sizes.sum()), "lead": mean, "interval": (mean - reach, mean + reach)}


def length_bias(scored: Sequence[ScoredRow]) -> Report | None:
    pairs = []
    for each in scored:
        lengths = [len(sample.written) for sample in each.row.samples()]
        pairs += [(lengths[pair.sides[0]] - lengths[pair.sides[1]], pair.margin) for pair in each.pairs()]
    if not pairs:
        return None
    longer, margin = np.array(pairs).T
    return {
        "longer_wins_accuracy": _mean(longer > 0),
        "shorter_wins_accuracy": _mean(longer < 0),
        "prefers_longer": _mean((longer * margin > 0)[longer != 0]),
        "accuracy_if_better_is_longer": _mean(margin[longer > 0] > 0),
        "accuracy_if_better_is_shorter": _mean(margin[longer < 0] > 0),
    }


def best_of_n(scored: Sequence[ScoredRow]) -> Report | None:
    """The picked completion's mean correctness or rating, exactly, over all ways to draw N of a prompt's."""
    groups: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for each in scored:
        values: Sequence[float | None] = each.row.label or (each.row.ratings if each.row.pairs is None else None) or []
        judged = [
            (-math.inf if score is None else score, value) for score, value in zip(each.scores, values, strict=False)
        ]
        groups[repr(each.row.prompt)] += [(score, float(value)) for score, value in judged if value is not None]
    if not (usable := [group for group in groups.values() if len(group) > 1]):
        return None
    most = min(map(len, usable))  # So that every N is measured on the same prompts.
    return {
        str(n): {
            "picked": fmean(_expected_best(group, n) for group in usable),
            "random": fmean(fmean(value for _, value in group) for group in usable),
            "oracle": fmean(_expected_best([(value, value) for _, value in group], n) for group in usable),
        }
        for n in sorted({most, *(2**power for power in range(most.bit_length()))})
    }


def _expected_best(group: list[tuple[float, float]], n: int) -> float:
    total, below = 0.0, 0
    for _, tied in groupby(sorted(group), key=lambda entry: entry[0]):
        values = [value for _, value in tied]
        total += fmean(values) * ((math.comb(below + len(values), n) - math.comb(below, n)) / math.comb(len(group), n))
        below += len(values)
    return total


def outcome_verdicts(scored: Sequence[ScoredRow]) -> list[Verdict]:
    return [
        Verdict(each.row.question, score, right)
        for each in scored
        for score, right in zip(each.scores, each.row.label or [], strict=False)
        if score is not None
    ]


def step_verdicts(scored: Sequence[ScoredRow], three_valued: bool) -> list[Verdict]:
    return [
        Verdict(question, score, step_target(label, three_valued)[0] <= 0.5)
        for each in scored
        for question in [each.row.question]
        for scores, labels in zip(each.steps, each.row.labels or [], strict=False)
        for score, label in zip(scores, labels, strict=False)
        if label is not None
    ]


def predictions(scored: Sequence[ScoredRow], kind: str) -> list[Verdict]:
    """For a bt, the chance that it gives to the side that it prefers."""
    if kind != "bt":
        return outcome_verdicts(scored) if kind in CHANCES else []
    margins = [pair.margin for each in scored for pair in each.pairs() if pair.margin]
    return [Verdict("", float(sigmoid(abs(margin))), margin > 0) for margin in margins]


def accuracy(verdicts: Sequence[Verdict]) -> Report | None:
    """At a threshold of one half. `auc` needs none: the chance that a right one outscores a wrong one."""
    if not verdicts:
        return None
    hits = [(each.question, float(each.chance > 0.5 if each.right else each.chance < 0.5)) for each in verdicts]
    good, bad = (np.sort([each.chance for each in verdicts if each.right == side]) for side in (True, False))
    beaten = np.searchsorted(bad, good, "left") + np.searchsorted(bad, good, "right")
    return {
        "count": len(verdicts),
        "accuracy": fmean(hit for _, hit in hits),
        "interval": interval(hits),
        "majority_baseline": max(len(good), len(bad)) / len(verdicts),
        "auc": _mean(beaten / (2 * len(bad))) if len(bad) else None,
    }


def calibration(verdicts: Sequence[Verdict]) -> Report | None:
    bins = defaultdict(list)
    for verdict in verdicts:
        bins[min(int(verdict.chance * _BINS), _BINS - 1)].append(verdict)
    table = [
        {
            "count": len(own),
            "predicted": fmean(each.chance for each in own),
            "observed": fmean(each.right for each in own),
        }
        for _, own in sorted(bins.items())
    ]
    error = sum(row["count"] * abs(row["predicted"] - row["observed"]) for row in table)
    return {"expected_error": error / len(verdicts), "bins": table} if verdicts else None


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None
