"""Weighted best-of-N: completions with equal final answers pool their weight."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from rewardserve.concurrency import map_concurrently
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.errors import InvalidRequest
from rewardserve.rewards.protocol import ItemScore
from rewardserve.rewards.rules.math import QUESTIONS_END
from rewardserve.rewards.rules.pool import CutOff, Workers, WorkerSettings
from rewardserve.rewards.scoring import ScoringResult, as_read
from rewardserve.wire import Vote, Weighing

_MOST_RIVALS = 128
"""A spelling is compared with at most this many of the commonest answers, which keeps the work linear."""


class Answer(NamedTuple):
    text: str
    indices: list[int]


EqualAnswers = Callable[[str, list[str]], Awaitable[list[Answer]]]
"""Takes a question and its replies."""


class AnswerReader:
    """Reads and compares answers as the `math` rule does. Its workers start at the first vote."""

    def __init__(self) -> None:
        self._settings = WorkerSettings()
        self._workers: Workers | None = None
        self._starting = threading.Lock()

    async def equal_answers(self, question: str, replies: list[str]) -> list[Answer]:
        """Groups the replies by answer. One with no answer, or with one that takes too long, is left out."""
        workers = await asyncio.to_thread(self._started)

        async def unless_cut_off(*arguments: object) -> Any:
            with suppress(CutOff):
                return await workers.call(*arguments)
            return None

        spellings = defaultdict(list)
        final_answers = await map_concurrently(replies, partial(unless_cut_off, "read"), self._settings.workers)
        for index, spelling in enumerate(final_answers):
            if isinstance(spelling, str):
                spellings[spelling].append(index)
        answers: list[Answer] = []
        commonest_first = sorted(spellings, key=lambda text: (-len(spellings[text]), len(text), text))
        for spelling in commonest_first:
            indices = spellings[spelling]
            rivals = [answer.text for answer in answers[:_MOST_RIVALS]]
            place = None
            if rivals:
                place = await unless_cut_off("find", spelling, rivals, question[-QUESTIONS_END:])
            if place is None:
                answers.append(Answer(spelling, indices))
            else:
                answers[place].indices.extend(indices)
        return answers

    def _started(self) -> Workers:
        with self._starting:
            self._workers = self._workers or Workers(_prepare, self._settings.workers, self._settings.timeout)
            return self._workers


def _prepare() -> Callable[..., Any]:
    from rewardserve.rewards.rules.math import algebra, unreferenced  # Late: only the workers need SymPy.

    algebra.prepare()
    tasks: dict[str, Callable[..., Any]] = {"read": unreferenced.own_answer, "find": unreferenced.first_equal}
    return lambda task, *arguments: tasks[task](*arguments)


def weighing_for(kind: str, scores: Sequence[float]) -> Weighing:
    """Scores that can be negative are not summed, since each further vote would count against its answer."""
    may_be_negative = kind in ("bt", "value") or min(scores, default=0) < 0
    return "softmax" if may_be_negative else "sum"


def weights_of(scores: Mapping[int, float], weighing: Weighing) -> Mapping[int, float]:
    if weighing == "majority":
        return dict.fromkeys(scores, 1.0)
    if weighing == "softmax":
        highest = max(scores.values(), default=0)
        return {index: math.exp(score - highest) for index, score in scores.items()}
    if min(scores.values(), default=0) < 0:
        raise InvalidRequest('vote: "sum" needs scores of 0 or more; use "softmax"')
    return scores


def standing(indices: Sequence[int], weights: Mapping[int, float], scores: Mapping[int, float]) -> tuple[float, ...]:
    """An answer's weight, and what breaks ties: its number of votes, and then its best score."""
    return math.fsum(weights[index] for index in indices), len(indices), max(scores[index] for index in indices)


@contextmanager
def reading_early(
    samples: Sequence[Sample], options: ScoreOptions, equal_answers: EqualAnswers
) -> Iterator[EqualAnswers]:
    """Compares the answers while the reward is still scoring. That work is used unless an item turns out to be bad."""
    replies: list[str] = []

    async def read_all() -> list[Answer]:
        replies.extend(sample.parts.answer for sample in as_read(samples, options))
        return await equal_answers(samples[0].question, replies)

    async def answers_of(question: str, wanted: list[str]) -> list[Answer]:
        if wanted == replies:
            return await early
        early.cancel()
        return await equal_answers(question, wanted)

    early = asyncio.create_task(read_all())
    try:
        yield answers_of
    finally:
        early.cancel()  # If it has failed, this also keeps asyncio from logging that.


async def hold_vote(
    samples: Sequence[Sample], scored: ScoringResult, asked: Weighing | bool, equal_answers: EqualAnswers
) -> tuple[Weighing, list[Vote]]:
    """The winner comes first. A bad item has no vote, whatever its failure score."""
    scores = {index: item.value for index, item in enumerate(scored.results.items) if isinstance(item, ItemScore)}
    all_scores = list(scores.values())
    weighing = weighing_for(scored.reward.kind, all_scores) if isinstance(asked, bool) else asked
    if not scores:
        return weighing, []
    read = as_read(samples, scored.options)
    replies = [sample.parts.answer if index in scores else "" for index, sample in enumerate(read)]
    answers = await equal_answers(samples[0].question, replies)
    voters = {index: scores[index] for answer in answers for index in answer.indices}
    weights = weights_of(voters, weighing)
    total = math.fsum(weights.values()) or 1
    answers.sort(key=lambda answer: min(answer.indices))
    answers.sort(key=lambda answer: standing(answer.indices, weights, scores), reverse=True)
    votes = []
    for answer in answers:
        weight, *_ = standing(answer.indices, weights, scores)
        best_first = sorted(answer.indices, key=lambda index: (-scores[index], index))
        votes.append(Vote(answer=answer.text, share=weight / total, indices=best_first))
    return weighing, votes
