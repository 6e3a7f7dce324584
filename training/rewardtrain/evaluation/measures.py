"""What can be said of scores, given labels. Each measure is None where the rows cannot show it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rewardserve.model.arrays import sigmoid
from rewardserve.wire import Step
from rewardtrain.data.rows import Row, StepLabel, step_target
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
        return [[step["score"] for step in steps] for steps in self.step_details]

    def pairs(self) -> list[Pair]:
        """Those whose sides both have a score."""
        pairs = []
        for sides in self.row.preferences():
            better, worse = self.scores[sides[0]], self.scores[sides[1]]
            if better is not None and worse is not None:
                pairs.append(Pair(sides, better - worse))
        return pairs

    def labelled_outcomes(self) -> Iterator[tuple[int, float, bool]]:
        """For each completion that has a score and a label: its index, and those."""
        for index, (score, right) in enumerate(zip(self.scores, self.row.label or [], strict=False)):
            if score is not None:
                yield index, score, right

    def labelled_steps(self) -> Iterator[tuple[tuple[int, int], Step, StepLabel]]:
        """For each step that has a score and a label: its completion's index and its own, its detail, and its label."""
        for completion, (steps, labels) in enumerate(zip(self.step_details, self.row.labels or [], strict=False)):
            for index, (step, label) in enumerate(zip(steps, labels, strict=False)):
                if label is not None:
                    yield (completion, index), step, label


def pair_accuracy(scored_rows: Sequence[ScoredRow]) -> Report | None:
    """A tie is no win."""
    margins = []
    for scored in scored_rows:
        question = scored.row.question
        margins += [(question, pair.margin) for pair in scored.pairs()]
    if not margins:
        return None
    wins = [(question, float(margin > 0)) for question, margin in margins]
    return {
        "pairs": len(margins),
        "accuracy": fmean(win for _, win in wins),
        "interval": interval(wins),
        "ties": fmean(margin == 0 for _, margin in margins),
        "unscored": sum(len(scored.row.preferences()) for scored in scored_rows) - len(margins),
    }


def length_bias(scored_rows: Sequence[ScoredRow]) -> Report | None:
    pairs = []
    for scored in scored_rows:
        lengths = [len(sample.written) for sample in scored.row.samples()]
        for (better, worse), margin in scored.pairs():
            pairs.append((lengths[better] - lengths[worse], margin))
    if not pairs:
        return None
    length_leads, margins = np.array(pairs).T
    is_longer_preferred = length_leads * margins > 0
    return {
        "longer_wins_accuracy": mean_or_none(length_leads > 0),
        "shorter_wins_accuracy": mean_or_none(length_leads < 0),
        "prefers_longer": mean_or_none(is_longer_preferred[length_leads != 0]),
        "accuracy_if_better_is_longer": mean_or_none(margins[length_leads > 0] > 0),
        "accuracy_if_better_is_shorter": mean_or_none(margins[length_leads < 0] > 0),
    }


def outcome_verdicts(scored_rows: Sequence[ScoredRow]) -> list[Verdict]:
    verdicts = []
    for scored in scored_rows:
        for _, score, right in scored.labelled_outcomes():
            verdicts.append(Verdict(scored.row.question, score, right))
    return verdicts


def step_verdicts(scored_rows: Sequence[ScoredRow], three_valued: bool) -> list[Verdict]:
    verdicts = []
    for scored in scored_rows:
        question = scored.row.question
        for _, step, label in scored.labelled_steps():
            verdicts.append(Verdict(question, step["score"], is_right_step(label, three_valued)))
    return verdicts


def pair_verdicts(scored_rows: Sequence[ScoredRow]) -> list[Verdict]:
    """For a bt, the chance that it gives to the side that it prefers."""
    verdicts = []
    for scored in scored_rows:
        for pair in scored.pairs():
            if pair.margin:
                chance = float(sigmoid(abs(pair.margin)))
                verdicts.append(Verdict("", chance, pair.margin > 0))
    return verdicts


def is_right_step(label: StepLabel, three_valued: bool) -> bool:
    wrong_share, _, _ = step_target(label, three_valued)
    return wrong_share <= 0.5


def is_hit(chance: float, right: bool) -> bool:
    return chance > 0.5 if right else chance < 0.5


def accuracy(verdicts: Sequence[Verdict]) -> Report | None:
    """At a threshold of one half. `auc` needs none: the chance that a right one outscores a wrong one."""
    if not verdicts:
        return None
    hits = [(verdict.question, float(is_hit(verdict.chance, verdict.right))) for verdict in verdicts]
    right = np.sort([verdict.chance for verdict in verdicts if verdict.right])
    wrong = np.sort([verdict.chance for verdict in verdicts if not verdict.right])
    auc = None
    if len(wrong):
        # For each right one, the wrong ones below it count twice, and those equal to it once.
        beaten = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
        auc = mean_or_none(beaten / (2 * len(wrong)))
    return {
        "count": len(verdicts),
        "accuracy": fmean(hit for _, hit in hits),
        "interval": interval(hits),
        "majority_baseline": max(len(right), len(wrong)) / len(verdicts),
        "auc": auc,
    }


def calibration(verdicts: Sequence[Verdict]) -> Report | None:
    if not verdicts:
        return None
    bins = defaultdict(list)
    for verdict in verdicts:
        index = min(int(verdict.chance * _BINS), _BINS - 1)
        bins[index].append(verdict)
    table = []
    for _, members in sorted(bins.items()):
        predicted = fmean(verdict.chance for verdict in members)
        observed = fmean(verdict.right for verdict in members)
        table.append({"count": len(members), "predicted": predicted, "observed": observed})
    error = sum(row["count"] * abs(row["predicted"] - row["observed"]) for row in table)
    return {"expected_error": error / len(verdicts), "bins": table}


def mean_or_none(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None
