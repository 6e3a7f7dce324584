"""Asking a language model for verdicts, here or at an endpoint."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rewardserve.concurrency import map_concurrently
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.rewards.base import BaseReward
from rewardserve.rewards.judges.endpoint import EndpointJudge
from rewardserve.rewards.judges.local import LocalJudge
from rewardserve.rewards.judges.questions import QuestionWriter
from rewardserve.rewards.judges.settings import JudgeSettings
from rewardserve.rewards.judges.verdicts import VerdictReader
from rewardserve.rewards.protocol import ItemScore, ScoreBatch
from rewardserve.wire import Usage

if TYPE_CHECKING:
    from rewardserve.rewards.models.reward import ModelReward


class Judge:
    def __init__(self, settings: JudgeSettings, model: "ModelReward | None") -> None:
        self._writer = QuestionWriter(settings)
        self._reader = VerdictReader(settings)
        self._backend: LocalJudge | EndpointJudge
        if model:
            self._backend = LocalJudge(settings, self._reader, model)
        else:
            self._backend = EndpointJudge(settings, self._reader)
        self._turns = asyncio.Semaphore(self._backend.lanes)
        self.fingerprint = self._backend.fingerprint

    async def ask(self, cases: Sequence[Mapping[str, Sample]]) -> ScoreBatch:
        """Each case maps the template's placeholders to the samples that are judged."""
        usage = Usage(input_tokens=0, computed_tokens=0)

        async def in_turn(case: Mapping[str, Sample]) -> ItemScore:
            async with self._turns:  # Only now is its question written, since each repeats the whole prompt.
                await asyncio.sleep(0)  # A question that is refused at once must not hold up the loop.
                first_sample = next(iter(case.values()))
                question = self._writer.write(first_sample, **case)
                reply = await self._backend.reply(question, usage)
                return ItemScore(self._reader.value(reply, question))

        items = await map_concurrently(cases, in_turn, self._backend.lanes)
        return ScoreBatch(items, usage["input_tokens"], usage["computed_tokens"])


class SingleJudging(BaseReward):
    """One question for each completion."""

    def __init__(self, name: str, settings: JudgeSettings, model: "ModelReward | None") -> None:
        self._judge = Judge(settings, model)
        super().__init__(name, settings, [self._judge.fingerprint, str(settings.gives_number)])

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
        return await self._judge.ask([{"completion": sample} for sample in samples])
