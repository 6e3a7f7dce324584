"""What can be said of scores, given labels. Each measure is None where the rows cannot show it."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rewardserve.model.arrays import sigmoid
from rewardserve.wire import Step
from rewardtrain.data.rows import Row, step_target
from rewardtrain.evaluation.intervals import interval

Report = dict[str, Any]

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
    step_details: list[list[Step]]
    errors: list[str]

    @property
    def steps(self) -> list[list[float]]:
        return [[step["score"] for step in own] for own in self.step_details]

    def pairs(self) -> list[Pair]:
        """Those whose sides both have a score."""
        sides = [(pair, self.scores[pair[0]], self.scores[pair[1]]) for pair in self.row.preferences()]
        return [Pair(pair, good - bad) for pair, good, bad in sides if good is not None and bad is not None]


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


def pair_verdicts(scored: Sequence[ScoredRow]) -> list[Verdict]:
    """For a bt, the chance that it gives to the side that it prefers."""
    margins = [pair.margin for each in scored for pair in each.pairs() if pair.margin]
    return [Verdict("", float(sigmoid(abs(margin))), margin > 0) for margin in margins]


def is_hit(chance: float, right: bool) -> bool:
    return chance > 0.5 if right else chance < 0.5


def accuracy(verdicts: Sequence[Verdict]) -> Report | None:
    """At a threshold of one half. `auc` needs none: the chance that a right one outscores a wrong one."""
    if not verdicts:
        return None
    hits = [(each.question, float(is_hit(each.chance, each.right))) for each in verdicts]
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
