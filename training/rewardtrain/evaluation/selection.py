"""Picking one of N completions: by the best score, by the majority's answer, or by a weighted vote."""

import asyncio
import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, groupby
from statistics import fmean

from rewardserve.concurrency import map_concurrently
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample, prompt_key
from rewardserve.rewards.scoring import as_read
from rewardserve.rewards.voting import AnswerReader, standing, weighing_for, weights_of
from rewardserve.wire import Weighing
from rewardtrain.data.rows import Row
from rewardtrain.evaluation.measures import Report, ScoredRow

_MOST_DRAWS = 100
_PROMPTS_AT_ONCE = 8


@dataclass
class _Group:
    """One prompt's judged completions."""

    samples: list[Sample] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    """Minus infinity for one that has none."""
    values: list[float] = field(default_factory=list)
    """What each is worth: its label or its rating."""
    is_graded: bool = True
    """Whether the values are right and wrong, and no ratings."""
    answers: dict[int, int] = field(default_factory=dict)
    """For each completion that has a final answer, that answer's number."""


def best_of_n(scored: Sequence[ScoredRow], kind: str = "", reading: ScoreOptions | None = None) -> Report | None:
    """The picked completion's mean correctness or rating, over the ways to draw N of a prompt's.

    With the `reading` that the reward used, graded completions also vote.
    """
    groups = _groups(scored)
    if not groups:
        return None
    if reading and all(group.is_graded for group in groups):
        asyncio.run(_find_answers(groups, reading))
    votes = _votes(groups, kind)
    most = min(len(group.values) for group in groups)  # So that every N is measured on the same prompts.
    powers_of_two = [2**power for power in range(most.bit_length())]
    report = {}
    for n in sorted({most, *powers_of_two}):
        means = {"picked": fmean(_expected_best(group.scores, group.values, n) for group in groups)}
        for name, weighing in votes.items():
            means[name] = fmean(_expected_vote(group, n, weighing) for group in groups)
        means["random"] = fmean(fmean(group.values) for group in groups)
        means["oracle"] = fmean(_expected_best(group.values, group.values, n) for group in groups)
        report[str(n)] = means
    return report


def _votes(groups: list[_Group], kind: str) -> dict[str, Weighing]:
    """The ways of voting to report. There are none unless most completions have a final answer."""
    with_answers = sum(len(group.answers) for group in groups) / sum(len(group.values) for group in groups)
    if with_answers <= 0.5:
        return {}
    scores = []
    for group in groups:
        scores += [score for score in group.scores if score > -math.inf]
    return {"weighted_vote": weighing_for(kind, scores), "majority": "majority"}


def _groups(scored: Sequence[ScoredRow]) -> list[_Group]:
    groups: dict[str, _Group] = defaultdict(_Group)
    for row, scores, _, _ in scored:
        for sample, score, value in zip(row.samples(), scores, _values(row), strict=False):
            if value is not None:
                group = groups[prompt_key(sample)]
                group.samples.append(sample)
                group.scores.append(-math.inf if score is None else score)
                group.values.append(float(value))
                if not row.label:
                    group.is_graded = False
    return [group for group in groups.values() if len(group.values) > 1]


def _values(row: Row) -> Sequence[float | None]:
    if row.label:
        return row.label
    if row.ratings and row.pairs is None:
        return row.ratings
    return []


def _expected_best(scores: list[float], values: list[float], n: int) -> float:
    """Exactly, over all draws."""
    draws = math.comb(len(scores), n)
    ascending = sorted(zip(scores, values, strict=True))
    total = 0.0
    below = 0
    for _, tied in groupby(ascending, key=lambda entry: entry[0]):
        tied_values = [value for _, value in tied]
        # The draws with none above this score, less those with only lower ones.
        draws_won = math.comb(below + len(tied_values), n) - math.comb(below, n)
        total += fmean(tied_values) * (draws_won / draws)
        below += len(tied_values)
    return total


async def _find_answers(groups: list[_Group], reading: ScoreOptions) -> None:
    reader = AnswerReader()

    async def find(group: _Group) -> None:
        replies = [sample.parts.answer for sample in as_read(group.samples, reading)]
        answers = await reader.equal_answers(group.samples[0].question, replies)
        for number, answer in enumerate(answers):
            for index in answer.indices:
                group.answers[index] = number

    await map_concurrently(groups, find, _PROMPTS_AT_ONCE)


def _expected_vote(group: _Group, n: int, weighing: Weighing) -> float:
    """Over all draws, or over a seeded sample of them where there are many."""
    members = range(len(group.values))
    draws: list[Sequence[int]]
    if n == 1 or math.comb(len(members), n) <= _MOST_DRAWS:
        draws = list(combinations(members, n))
    else:
        rng = random.Random(n)
        draws = [rng.sample(members, n) for _ in range(_MOST_DRAWS)]
    scores = group.scores
    if weighing == "majority":  # The majority must not see the reward.
        scores = [0.0] * len(members)
    values = []
    for draw in draws:
        drawn_scores = {index: scores[index] for index in draw}
        values.append(_winners_value(group, drawn_scores, weighing))
    return fmean(values)


def _winners_value(group: _Group, scores: Mapping[int, float], weighing: Weighing) -> float:
    """As `/rerank` would pick, but that ties share the win. If none has an answer, the best score has it."""
    voters = {index: score for index, score in scores.items() if index in group.answers and score > -math.inf}
    weights = weights_of(voters, weighing)
    by_answer = defaultdict(list)
    for index in voters:
        by_answer[group.answers[index]].append(index)
    standings = {answer: standing(indices, weights, voters) for answer, indices in by_answer.items()}
    top = max(standings.values(), default=None)
    winners = [index for index in voters if standings[group.answers[index]] == top] or list(scores)
    best = max(scores[index] for index in winners)
    return fmean(group.values[index] for index in winners if scores[index] == best)
