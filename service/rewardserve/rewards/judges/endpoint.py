"""A judge behind an OpenAI-compatible endpoint."""

import asyncio
import math
import os
import re
from bisect import bisect_right
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import orjson

from rewardserve.client.transport import Transport, Unavailable
from rewardserve.errors import NoVerdict, Overloaded, RewardserveError, SetupError
from rewardserve.rewards.judges.questions import Question
from rewardserve.rewards.judges.settings import LONG_REPLY, SHORT_REPLY, JudgeSettings
from rewardserve.rewards.judges.verdicts import Chances, Reply, VerdictReader
from rewardserve.wire import Usage

_TOP_LOGPROBS = 20  # The most that OpenAI, and by default vLLM, will give.
_LONG_SECONDS = 900
_UNSUPPORTED = re.compile(r"unsupported|not supported|does not support|not allowed", re.IGNORECASE)


class EndpointJudge:
    """It learns from the replies how to ask this model, which saves calls. No verdict depends on that."""

    fingerprint = ""

    def __init__(self, settings: JudgeSettings, reader: VerdictReader) -> None:
        key = os.environ.get(settings.api_key_env or "", "").strip()
        if settings.api_key_env and not key:
            raise SetupError("api_key_env: the variable that it names is not set")
        self._settings = settings
        self._reader = reader
        self.lanes = settings.concurrency
        self._transport = Transport(
            settings.url or "", key, settings.deadline, settings.timeout, settings.concurrency, foreign=True
        )
        self._as_reasoning_model = settings.thinks
        self._with_logprobs = settings.weighs
        self._reasons: bool | None = settings.thinks or None
        """Whether the model reasons before it answers. None until a reply shows it."""

    async def reply(self, question: Question, usage: Usage) -> Reply:
        # One token cannot show that a template has opened <think>, so a whole reply must first have shown it has not.
        if self._reasons is False and self._reader.one_token_may_do:
            reply = await self._complete(question, 1)
            if not reply.reasoned and self._reader.label_of(reply.text):
                return reply
        max_tokens = self._settings.max_tokens
        if not self._reasons or max_tokens:
            reply = await self._complete(question, max_tokens or SHORT_REPLY)
            if not reply.cut_off:
                return self._noted(reply)
            if max_tokens and (reply.reasoned or not self._settings.answers_at_once):
                return self._noted(reply)
        try:
            return self._noted(await self._complete(question, LONG_REPLY))
        except NoVerdict:  # vLLM refuses a limit that its context has no room for.
            return self._noted(await self._complete(question, None))

    def _noted(self, reply: Reply) -> Reply:
        if reply.reasoned or not reply.cut_off:
            self._reasons = bool(self._reasons) or reply.reasoned
        return reply

    async def _complete(self, question: Question, limit: int | None) -> Reply:
        status, data = await self._post(question, limit)
        # The endpoint's own words are never passed on: they can quote the key.
        if status in (400, 413, 422):
            raise NoVerdict(f"the judge's endpoint refused the question with status {status}; is it too long?")
        if status != 200:
            raise RewardserveError(f"the judge's endpoint gave status {status}; check its url, model and key")
        try:
            reply = self._read(orjson.loads(data)["choices"][0])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise NoVerdict("the judge's endpoint gave no chat completion") from None
        if limit == 1 and self._reader.one_token_may_do:
            return replace(reply, cut_off=False)
        return reply

    async def _post(self, question: Question, limit: int | None) -> tuple[int, bytes]:
        """The response's status and body. If the endpoint refuses a parameter, it is asked again without it."""
        is_long = (limit or LONG_REPLY) > SHORT_REPLY and "timeout" not in self._settings.model_fields_set
        timeout = _LONG_SECONDS if is_long else 0
        while True:
            body = self._body(question, limit)
            call = self._transport.call("/chat/completions", body, timeout=timeout)
            try:
                status, data = await asyncio.wrap_future(self._transport.run(call))
            except Unavailable as error:
                raise Overloaded(f"the judge is down: {error}") from None
            if status in (400, 403):
                self._avoid_refused(data.decode(errors="replace"), question)
            if status == 200 or body == self._body(question, limit):
                return status, data

    def _avoid_refused(self, error: str, question: Question) -> None:
        refused = _unsupported(error)
        for text in question.judged:  # An error may echo the request, so what a judged text also says does not count.
            refused -= _unsupported(text)
        if refused & {"max_tokens", "temperature"}:
            self._as_reasoning_model = True
        if "logprobs" in refused:
            self._with_logprobs = False

    def _body(self, question: Question, limit: int | None) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._settings.model, "messages": question.messages}
        if not self._as_reasoning_model:
            body["temperature"] = 0
        if limit:
            limit_key = "max_completion_tokens" if self._as_reasoning_model else "max_tokens"
            body[limit_key] = limit
        if self._with_logprobs:
            body |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        return body | self._settings.extra_body

    def _read(self, choice: dict[str, Any]) -> Reply:
        message = choice["message"]
        logprobs = choice.get("logprobs") or {}
        tokens = logprobs.get("content") or []
        text = message.get("content") or ""
        cut_off = choice.get("finish_reason") == "length"
        # OpenAI's reasoning models show none of their reasoning.
        reasoned = self._as_reasoning_model or any(message.get(name) for name in ("reasoning", "reasoning_content"))
        if isinstance(text, list):  # Mistral's models give their reasoning as a part of its own.
            reasoned |= any(part["type"] == "thinking" for part in text)
            text = "".join(part["text"] for part in text if part["type"] == "text")
        if len(tokens) == 1 and not reasoned and self._reader.one_token_may_do:
            cut_off = False
            if not text:
                likeliest = max(tokens[0]["top_logprobs"], key=lambda top: top["logprob"])
                text = likeliest["token"]
        return Reply(str(text), partial(self._chances_at, text, tokens), cut_off, reasoned)

    def _chances_at(self, text: str, tokens: list[dict[str, Any]], place: int) -> Chances | None:
        """The tokens may hold the reasoning too, so the place is found from the end."""
        chances = dict.fromkeys(self._settings.labels, 0.0)
        try:
            texts = [token.get("token", "") for token in tokens]
            index = 0
            if len(tokens) > 1:
                ending = text[place:].rstrip() or "\0"  # An empty text would be found anywhere.
                start = "".join(texts).rfind(ending)
                if start < 0:
                    return None
                token_ends = list(accumulate(map(len, texts)))
                index = bisect_right(token_ends, start)
            for top in tokens[index]["top_logprobs"]:
                label = self._reader.label_of(top["token"])
                if label:
                    chances[label] += math.exp(min(0, top["logprob"]))
        except (LookupError, TypeError, AttributeError):
            return None
        return chances


def _unsupported(text: str) -> set[str]:
    """The parameters that a text calls unsupported."""
    return {name for name in ("max_tokens", "temperature", "logprobs") if name in text and _UNSUPPORTED.search(text)}
