"""One reward against another, on the same rows."""

from collections.abc import Callable, Hashable, Sequence
from statistics import fmean

from rewardtrain.data.rows import step_target
from rewardtrain.evaluation.intervals import mean_interval, p_value
from rewardtrain.evaluation.measures import Report, ScoredRow, is_hit

Hits = dict[tuple[int, Hashable], bool]
"""Whether a row's reward was right, by the line and the pair, completion or step."""


def lead(scored: Sequence[ScoredRow], others: Sequence[ScoredRow], give_chances: bool) -> Report | None:
    """In accuracy, on what both have scored: the steps, or else the pairs, or else the outcomes.

    `give_chances` says whether both rewards' scores are chances of being right.
    """
    three_valued = any(each.row.has_neutral for each in scored)
    units: dict[str, Callable[[ScoredRow], Hits]] = {"steps": lambda each: _steps(each, three_valued), "pairs": _pairs}
    if give_chances:
        units["outcomes"] = _outcomes
    for unit, hits_of in units.items():
        leads = []
        for ours, theirs in zip(scored, others, strict=True):
            question, their_hits = ours.row.question, hits_of(theirs)
            leads += [
                (question, key[0], hit - their_hits[key]) for key, hit in hits_of(ours).items() if key in their_hits
            ]
        by_question = [(question, own) for question, _, own in leads]
        if leads and (bounds := mean_interval(by_question)):
            return {
                unit: len(leads),
                "lead": fmean(own for _, own in by_question),
                "interval": bounds,
                "p_value": p_value(by_question),
                "better_on_lines": sorted({line for _, line, own in leads if own > 0}),
                "worse_on_lines": sorted({line for _, line, own in leads if own < 0}),
            }
    return None


def _pairs(scored: ScoredRow) -> Hits:
    return {(scored.row.line_of(pair.sides[0]), pair.sides): pair.margin > 0 for pair in scored.pairs()}


def _outcomes(scored: ScoredRow) -> Hits:
    judged = enumerate(zip(scored.scores, scored.row.label or [], strict=False))
    return {(scored.row.line_of(n), n): is_hit(score, right) for n, (score, right) in judged if score is not None}


def _steps(scored: ScoredRow, three_valued: bool) -> Hits:
    return {
        (scored.row.line, (completion, step)): is_hit(score, step_target(label, three_valued)[0] <= 0.5)
        for completion, (scores, labels) in enumerate(zip(scored.steps, scored.row.labels or [], strict=False))
        for step, (score, label) in enumerate(zip(scores, labels, strict=False))
        if label is not None
    }
