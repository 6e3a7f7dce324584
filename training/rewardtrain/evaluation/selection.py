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
    is_graded: bool = True
    """Whether the values are right and wrong, and no ratings."""
    answers: dict[int, int] = field(default_factory=dict)
    """For each completion that has a final answer, that answer's number."""


def best_of_n(scored: Sequence[ScoredRow], kind: str = "", reading: ScoreOptions | None = None) -> Report | None:
    """The picked completion's mean correctness or rating, over the ways to draw N of a prompt's.

    With the `reading` that the reward used, graded completions also vote.
    """
    if not (groups := _groups(scored)):
        return None
    if reading and all(group.is_graded for group in groups):
        asyncio.run(_find_answers(groups, reading))
    most = min(len(group.values) for group in groups)  # So that every N is measured on the same prompts.
    with_answers = sum(len(group.answers) for group in groups) / sum(len(group.values) for group in groups)
    weighing = weighing_for(kind, [score for group in groups for score in group.scores if score > -math.inf])
    votes: dict[str, Weighing] = {"weighted_vote": weighing, "majority": "majority"} if with_answers > 0.5 else {}
    return {
        str(n): {
            "picked": fmean(_expected_best(group.scores, group.values, n) for group in groups),
            **{name: fmean(_expected_vote(group, n, way) for group in groups) for name, way in votes.items()},
            "random": fmean(fmean(group.values) for group in groups),
            "oracle": fmean(_expected_best(group.values, group.values, n) for group in groups),
        }
        for n in sorted({most, *(2**power for power in range(most.bit_length()))})
    }


def _groups(scored: Sequence[ScoredRow]) -> list[_Group]:
    groups: dict[str, _Group] = defaultdict(_Group)
    for row, scores, _, _ in scored:
        values: Sequence[float | None] = row.label or (row.ratings if row.pairs is None else None) or []
        for sample, score, value in zip(row.samples(), scores, values, strict=False):
            if value is not None:
                group = groups[prompt_key(sample)]
                group.samples.append(sample)
                group.scores.append(-math.inf if score is None else score)
                group.values.append(float(value))
                group.is_graded &= bool(row.label)
    return [group for group in groups.values() if len(group.values) > 1]


def _expected_best(scores: list[float], values: list[float], n: int) -> float:
    """Exactly, over all draws."""
    total, below = 0.0, 0
    for _, tied in groupby(sorted(zip(scores, values, strict=True)), key=lambda entry: entry[0]):
        own = [value for _, value in tied]
        total += fmean(own) * ((math.comb(below + len(own), n) - math.comb(below, n)) / math.comb(len(scores), n))
        below += len(own)
    return total


async def _find_answers(groups: list[_Group], reading: ScoreOptions) -> None:
    reader = AnswerReader()

    async def find(group: _Group) -> None:
        replies = [sample.parts.answer for sample in as_read(group.samples, reading)]
        answers = await reader.equal_answers(group.samples[0].question, replies)
        group.answers = {index: number for number, answer in enumerate(answers) for index in answer.indices}

    await map_concurrently(groups, find, _PROMPTS_AT_ONCE)


def _expected_vote(group: _Group, n: int, weighing: Weighing) -> float:
    """Over all draws, or over a seeded sample of them where there are many."""
    members, chance = range(len(group.values)), random.Random(n)
    draws: list[Sequence[int]]
    if n == 1 or math.comb(len(members), n) <= _MOST_DRAWS:
        draws = list(combinations(members, n))
    else:
        draws = [chance.sample(members, n) for _ in range(_MOST_DRAWS)]
    scores = [0.0] * len(members) if weighing == "majority" else group.scores  # The majority must not see the reward.
    return fmean(_winners_value(group, {index: scores[index] for index in draw}, weighing) for draw in draws)


def _winners_value(group: _Group, scores: Mapping[int, float], weighing: Weighing) -> float:
    """As `/rerank` would pick, but that ties share the win. If none has an answer, the best score has it."""
    voters = {index: score for index, score in scores.items() if index in group.answers and score > -math.inf}
    weights, by_answer = weights_of(voters, weighing), defaultdict(list)
    for index in voters:
        by_answer[group.answers[index]].append(index)
    standings = {answer: standing(indices, weights, voters) for answer, indices in by_answer.items()}
    top = max(standings.values(), default=None)
    winners = [index for index in voters if standings[group.answers[index]] == top] or list(scores)
    best = max(scores[index] for index in winners)
    return fmean(group.values[index] for index in winners if scores[index] == best)
