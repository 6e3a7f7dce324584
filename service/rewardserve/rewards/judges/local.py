"""A judge that runs on this server's engine, and always writes the likeliest token."""

import asyncio
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rewardserve.config import ScoreOptions
from rewardserve.data.channels import after_reasoning, ends_in_reasoning
from rewardserve.data.messages import Message
from rewardserve.data.sample import Sample
from rewardserve.errors import ItemError
from rewardserve.model.arrays import ints
from rewardserve.model.next_token import NextToken, label_tokens
from rewardserve.model.rendered import Rendered
from rewardserve.rewards.judges.questions import Question
from rewardserve.rewards.judges.settings import LONG_REPLY, SHORT_REPLY, JudgeSettings
from rewardserve.rewards.judges.verdicts import Chances, Reply, VerdictReader
from rewardserve.wire import Usage

if TYPE_CHECKING:
    from rewardserve.rewards.models.reward import ModelReward

_QUESTIONS_AT_ONCE = 128
# The engine keeps slots for all that it may write, so it is asked for a stretch at a time.
_STRETCH = 512
# A label's two spellings, in the order of `label_tokens` and of a token's logits.
_ALONE, _AFTER_SPACE = 0, 1


class LocalJudge:
    def __init__(self, settings: JudgeSettings, reader: VerdictReader, model: "ModelReward") -> None:
        self._settings = settings
        self._reader = reader
        self._model = model
        self.fingerprint = model.fingerprint
        self.lanes = max(_QUESTIONS_AT_ONCE, settings.concurrency)
        self._tokenizer = model.renderer.tokenizer
        self._writers = asyncio.Semaphore(settings.concurrency)
        spellings = [label_tokens(self._tokenizer, [label]) for label in settings.labels]
        self._are_whole = [_are_single_tokens(spelling) for spelling in zip(*spellings, strict=True)]
        """Whether every label is one token: alone, and after a space."""

    async def reply(self, question: Question, usage: Usage) -> Reply:
        item = await self._render(question)
        usage["input_tokens"] += len(item.ids)
        opened = ends_in_reasoning(item.text)
        if self._reader.one_token_may_do and self._are_whole[_ALONE] and not opened:
            reply = self._reply("", await self._write(item, [], 1, usage))
            if not (reply.cut_off and self._may_answer_later(reply)):
                return replace(reply, cut_off=False)
        async with self._writers:
            return await self._written(item, opened, usage)

    def _may_answer_later(self, first: Reply) -> bool:
        """Its first token may open reasoning, or be the spacing or the emphasis before a label."""
        chances = first.chances_at(0) or {}
        is_unsure = sum(chances.values()) < self._settings.min_label_share
        may_open_reasoning = first.text.lstrip().startswith(("<", "["))
        is_only_markup = not first.text.strip(" \n*`\"'(")
        return may_open_reasoning or (is_unsure and is_only_markup)

    async def _render(self, question: Question) -> Rendered:
        if self._settings.send == "raw":
            return await asyncio.to_thread(self._model.renderer.render_raw, question.pieces)
        variables = {"enable_thinking": self._settings.thinks}
        sample = Sample([Message(**turn) for turn in question.messages], "", chat_template_kwargs=variables)
        [item] = await self._model.render([sample], ScoreOptions(on_error="null"))
        if isinstance(item, ItemError):
            raise item
        return item

    async def _written(self, item: Rendered, opened: str, usage: Usage) -> Reply:
        tokens: list[NextToken] = []
        reply = Reply(opened, lambda _: None, cut_off=True)
        while reply.cut_off:
            reasons = self._settings.thinks or after_reasoning(reply.text) != 0
            default_limit = LONG_REPLY if reasons else SHORT_REPLY
            limit = self._settings.max_tokens or default_limit
            room = self._model.renderer.max_length - len(item.ids) + 1
            left = min(limit, room) - len(tokens)
            if left <= 0:
                break
            tokens += await self._write(item, tokens, min(left, _STRETCH), usage)
            reply = self._reply(opened, tokens)
        return reply

    async def _write(self, item: Rendered, so_far: list[NextToken], most: int, usage: Usage) -> list[NextToken]:
        ids = np.append(item.ids, ints([token.likeliest for token in so_far]))
        rows, computed = await self._model.write(ids, most)
        usage["computed_tokens"] += computed
        return list(map(NextToken.of, rows))

    def _reply(self, opened: str, tokens: list[NextToken]) -> Reply:
        return Reply(self._text(opened, tokens), partial(self._chances_at, opened, tokens), not tokens[-1].ends)

    def _text(self, opened: str, tokens: Sequence[NextToken]) -> str:
        return opened + str(self._tokenizer.decode([token.likeliest for token in tokens if not token.ends]))

    def _chances_at(self, opened: str, tokens: list[NextToken], place: int) -> Chances | None:
        index = bisect_right(range(1, len(tokens)), place, key=lambda count: len(self._text(opened, tokens[:count])))
        token = tokens[index]
        text = self._text("", [token])
        written = self._reader.label_of(text)
        spelling = _AFTER_SPACE if written and text.startswith(" ") else _ALONE
        if not self._are_whole[spelling]:
            return None
        shares = np.exp(token.logits[spelling].astype(np.float64) - token.log_total)
        chances = dict(zip(self._settings.labels, shares.tolist(), strict=True))
        if written and shares.sum() < self._settings.min_label_share:  # It is in a token such as "(A".
            chances[written] = math.exp(token.top_logit - token.log_total)
        return chances


def _are_single_tokens(labels: Sequence[Sequence[int]]) -> bool:
    return all(len(ids) == 1 for ids in labels)
