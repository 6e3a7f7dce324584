"""One reward against another, on the same rows."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from rewardtrain.evaluation.intervals import mean_interval, p_value
from rewardtrain.evaluation.measures import Report, ScoredRow, is_hit, is_right_step

Hits = dict[tuple[int, Hashable], bool]
"""Whether a row's reward was right, by the line and the pair, completion or step."""


class _Lead(NamedTuple):
    question: str
    line: int
    amount: int
    """1 where only our reward was right, -1 where only the other was, and otherwise 0."""


def lead(scored: Sequence[ScoredRow], others: Sequence[ScoredRow], give_chances: bool) -> Report | None:
    """In accuracy, on what both have scored: the steps, or else the pairs, or else the outcomes.

    `give_chances` says whether both rewards' scores are chances of being right.
    """
    three_valued = any(scored_row.row.has_neutral for scored_row in scored)
    units: dict[str, Callable[[ScoredRow], Hits]] = {
        "steps": partial(_steps, three_valued=three_valued),
        "pairs": _pairs,
    }
    if give_chances:
        units["outcomes"] = _outcomes
    for unit, hits_of in units.items():
        leads = _leads(scored, others, hits_of)
        if not leads:
            continue
        by_question = [(question, amount) for question, _, amount in leads]
        bounds = mean_interval(by_question)
        if bounds:
            return {
                unit: len(leads),
                "lead": fmean(amount for _, amount in by_question),
                "interval": bounds,
                "p_value": p_value(by_question),
                "better_on_lines": sorted({line for _, line, amount in leads if amount > 0}),
                "worse_on_lines": sorted({line for _, line, amount in leads if amount < 0}),
            }
    return None


def _leads(
    scored: Sequence[ScoredRow], others: Sequence[ScoredRow], hits_of: Callable[[ScoredRow], Hits]
) -> list[_Lead]:
    leads = []
    for ours, theirs in zip(scored, others, strict=True):
        question = ours.row.question
        their_hits = hits_of(theirs)
        for key, hit in hits_of(ours).items():
            if key in their_hits:
                line, _ = key
                leads.append(_Lead(question, line, int(hit) - int(their_hits[key])))
    return leads


def _pairs(scored: ScoredRow) -> Hits:
    return {(scored.row.line_of(pair.sides[0]), pair.sides): pair.margin > 0 for pair in scored.pairs()}


def _outcomes(scored: ScoredRow) -> Hits:
    hits: Hits = {}
    for index, score, right in scored.labelled_outcomes():
        hits[scored.row.line_of(index), index] = is_hit(score, right)
    return hits


def _steps(scored: ScoredRow, three_valued: bool) -> Hits:
    hits: Hits = {}
    for indices, step, label in scored.labelled_steps():
        hits[scored.row.line, indices] = is_hit(step["score"], is_right_step(label, three_valued))
    return hits
