"""A judge behind an OpenAI-compatible endpoint."""

import asyncio
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import orjson

from rewardserve.client.transport import Transport, Unavailable
from rewardserve.data.parts import split_turn
from rewardserve.data.sample import valid_text
from rewardserve.errors import NoVerdict, Overloaded, RewardserveError, SetupError
from rewardserve.rewards.derived import each
from rewardserve.rewards.judges.judging import LEAST_LABEL_SHARE, Judge, JudgeSettings, LocalJudge, Question, T, listed
from rewardserve.rewards.protocol import Reward, Score, Scores

_DRESSING = " \t\r\n*_`\"'[]()."
_TOP_LOGPROBS = 20  # The most that OpenAI, and by default vLLM, will give.


def make_judge(settings: JudgeSettings, model: Reward | None, needs_probabilities: bool = False) -> Judge:
    return LocalJudge(model, settings.labels) if model else EndpointJudge(settings, needs_probabilities)


class EndpointJudge:
    fingerprint = ""

    def __init__(self, settings: JudgeSettings, needs_probabilities: bool) -> None:
        key = os.environ.get(settings.api_key_env or "", "").strip()
        if settings.api_key_env and not key:
            raise SetupError("api_key_env: the variable that it names is not set")
        self._settings, self._labels = settings, settings.labels
        self._ask = self._weigh if needs_probabilities else self._choose
        limits = settings.deadline, settings.timeout, settings.concurrency
        self._transport = Transport(settings.url or "", key, *limits, also=500)
        self._turns = asyncio.Semaphore(settings.concurrency)

    async def ask(self, cases: Sequence[T], question: Callable[[T], Question]) -> Scores:
        async def in_turn(case: T) -> Score:
            async with self._turns:
                await asyncio.sleep(0)  # A question that is refused at once must not hold up the loop.
                return await self._ask(question(case))

        return Scores(await each(cases, in_turn, self._settings.concurrency))

    async def _choose(self, question: Question) -> Score:
        lines = listed([f'"Verdict{question.mark}: {label}"' for label in self._labels])
        choice = await self._complete(f"{question.text}\n\nEnd your reply with the line {lines}.")
        if choice.get("finish_reason") == "length":
            raise NoVerdict("the judge's reply was cut off; raise max_tokens")
        reply = split_turn({"content": str(choice["message"].get("content") or "")}).answer.strip(_DRESSING)
        last_line = rf"(?:\A|verdict{question.mark}[\s*_]*:[\s*_`\"'\[(]*)({'|'.join(self._labels)})\Z"
        if not (found := re.search(last_line, reply[-200:], re.IGNORECASE)):
            raise NoVerdict("the judge's reply does not end in a verdict")
        return _logits([0 if label.lower() == found[1].lower() else -np.inf for label in self._labels])

    async def _weigh(self, question: Question) -> Score:
        text = question.for_one_token(self._labels)
        choice = await self._complete(text, max_tokens=1, logprobs=True, top_logprobs=_TOP_LOGPROBS)
        logits = dict.fromkeys((label.lower() for label in self._labels), -np.inf)
        try:
            for token in choice["logprobs"]["content"][0]["top_logprobs"]:
                if (label := token["token"].strip().lower()) in logits:
                    logits[label] = np.logaddexp(logits[label], token["logprob"])
        except (LookupError, TypeError):
            raise NoVerdict("the judge's endpoint gave no logprobs") from None
        if not np.exp(list(logits.values())).sum() >= LEAST_LABEL_SHARE:
            raise NoVerdict(f"the judge's likeliest tokens are not {listed(self._labels)}")
        return _logits(list(logits.values()))

    async def _complete(self, text: str, **options: Any) -> dict[str, Any]:
        settings = self._settings
        body: dict[str, Any] = {"model": settings.model, "messages": [{"role": "user", "content": valid_text(text)}]}
        body |= {"temperature": 0, "max_tokens": settings.max_tokens} | options | settings.extra_body
        try:
            status, data = await asyncio.wrap_future(
                self._transport.run(self._transport.call("/chat/completions", body))
            )
        except Unavailable as error:
            raise Overloaded(f"the judge is down: {error}") from None
        # The endpoint's own words are never passed on: they can quote the key.
        if status in (400, 413, 422):
            raise NoVerdict(f"the judge's endpoint refused the question with status {status}; is it too long?")
        if status != 200:
            raise RewardserveError(f"the judge's endpoint gave status {status}; check its url, model and key")
        try:
            choice = orjson.loads(data)["choices"][0]
            return {**choice, "message": dict(choice["message"])}
        except (ValueError, LookupError, TypeError):
            raise NoVerdict("the judge's endpoint gave no chat completion") from None


def _logits(values: Sequence[float]) -> Score:
    return Score(0, outputs=np.array([values], dtype=np.float32))
