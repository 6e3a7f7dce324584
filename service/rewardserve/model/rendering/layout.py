"""Turns become one text, with a record of where each of the completion's characters went."""

import inspect
import re
import secrets
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import NamedTuple

from transformers import TokenizersBackend

from rewardserve.data.sample import common_start
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.rendering.draft import Draft, Turn

# Stands for a reply's text. As a lone surrogate, it is in no valid input.
SLOT = "\udfff"
# Plain letters, which survive a template's `tojson`, and which no caller can guess.
_MARK = f"m{secrets.token_hex(8)}m"
# Some templates write today's date, which would move every score at midnight. This is Llama's own default.
_TODAY = datetime(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINK_TAGS = ("<think>", "</think>")
_THINK_TAG = re.compile("(</?think>)")
_REPLY = {"role": "assistant", "content": ""}
_BESIDE_CONTENT = ("tool_calls", "reasoning_content")

Anchors = list[tuple[int, int]]
"""Rising pairs of (place in the text, place in one reply). The first and the last bound the reply."""


class Layout(NamedTuple):
    text: str
    replies: list[Anchors]
    """One entry for each assistant message of the completion."""


class ChatTemplate:
    def __init__(self, tokenizer: TokenizersBackend) -> None:
        self._tokenizer = tokenizer
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages", "conversations"}
        self._reserved |= {*tokenizer.special_tokens_map, "strftime_now", "raise_exception"}
        self.structure, self.tail = self._probe()
        """What the template writes in a plain chat, before the last reply and after it."""

    def lay_out(self, draft: Draft) -> Layout:
        """The template's own text, unless that hides some of the completion: then it goes in verbatim."""
        contents = assistant_texts(draft.replies)
        try:
            text = self._apply(draft, draft.replies)
        except ItemError:  # Mistral's refuses an empty reply. If the cause lies elsewhere, the frame fails too.
            return fill(self.frame(draft, draft.replies), contents)
        if draft.replies == [_REPLY | {"content": contents[0]}] and text.endswith(last := contents[0] + self.tail):
            return fill([text.removesuffix(last), self.tail], contents)  # The usual case needs no second rendering.
        frame = self.frame(draft, draft.replies)
        verbatim = fill(frame, contents)
        if text == verbatim.text:
            return verbatim
        anchors = _locate(text, frame, contents)
        return verbatim if anchors is None else Layout(text, anchors)

    def frame(self, draft: Draft, replies: list[Turn]) -> list[str]:
        """What the template writes before, between and after the assistant's texts in `replies`."""
        slotted = _slotted(replies)
        text = self._apply(draft, slotted)
        frame = text.split(SLOT)
        if len(frame) != 1 + len(assistant_texts(replies)):
            raise ItemError("the checkpoint's chat template leaves out some of the completion's messages")
        for field in _BESIDE_CONTENT:
            places = {place for place, turn in enumerate(slotted) if turn.get(field)}
            if places and not places <= self._written(draft, slotted, field):
                raise ItemError(f"the checkpoint's chat template leaves out the completion's {field}")
        return frame

    def opening(self, draft: Draft) -> str:
        """All that comes before the text of a reply."""
        return self.frame(draft, [_REPLY])[0]

    def question(self, draft: Draft) -> str:
        """The prompt as a model is given it to answer, at once if it could also think first."""
        return self._apply(replace(draft, variables={"enable_thinking": False}), [], add_generation_prompt=True)

    def _written(self, draft: Draft, replies: list[Turn], field: str) -> set[int]:
        """The turns whose `field` the template writes. Each gets its own mark, so one rendering tells of all."""
        marked = [
            turn | {field: _marked(turn[field], f"{_MARK}{place}{_MARK}")} if turn.get(field) else turn
            for place, turn in enumerate(replies)
        ]
        return set(map(int, re.findall(rf"{_MARK}(\d+){_MARK}", self._apply(draft, marked))))

    def _probe(self) -> list[str]:
        user = {"role": "user", "content": "?"}
        for system in ([{"role": "system", "content": "."}], []):  # Some templates refuse a system turn.
            try:
                return self.frame(
                    Draft([*system, user, _REPLY | {"content": "."}, user], [], [], "", None, {}), [_REPLY]
                )
            except ItemError as error:
                problem = error
        raise SetupError(f"cannot render a plain chat: {problem}")

    def _apply(self, draft: Draft, replies: list[Turn], add_generation_prompt: bool = False) -> str:
        if reserved := self._reserved.intersection(draft.variables):
            raise ItemError(f"chat_template_kwargs takes template variables, not {min(reserved)!r}")
        try:
            text = self._tokenizer.apply_chat_template(
                draft.prompt + replies,
                tools=draft.tools,  # type: ignore[arg-type]
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=with_date(self._tokenizer.get_chat_template(tools=draft.tools)),
                **draft.variables,
            )
        except Exception as error:  # A template is a program, and can raise anything on a caller's values.
            raise ItemError(f"the checkpoint's chat template refuses these messages: {error}") from error
        return str(text)


@cache
def with_date(template: str, date: str | None = None) -> str:
    """The template, with `date` or our fixed day wherever it asks for today's."""
    return _DATE_CALL.sub(lambda call: repr(date or _TODAY.strftime(call[2])), template)


def plain_frame(prompt: list[Turn], replies: list[Turn]) -> list[str]:
    """With no template, one prompt and one reply are joined directly, as TRL does. More turns get labels."""
    if any(turn.get(field) for turn in replies for field in _BESIDE_CONTENT):
        raise ItemError("tool_calls and reasoning_content need a checkpoint with a chat template")
    turns = prompt + _slotted(replies)
    if len(prompt) <= 1 and len(replies) <= 1:
        return "".join(turn["content"] for turn in turns).split(SLOT)
    return "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in turns).split(SLOT)


def plain_opening(prompt: list[Turn]) -> str:
    return plain_frame(prompt, [_REPLY])[0]


def _slotted(replies: list[Turn]) -> list[Turn]:
    return [turn | {"content": SLOT} if turn["role"] == "assistant" else turn for turn in replies]


def _marked(value: str | list[Turn], mark: str) -> str | list[Turn]:
    """A reasoning, or calls by the first one's name."""
    if isinstance(value, str):
        return mark + value
    call = value[0]
    if isinstance(function := call.get("function"), dict):
        return [call | {"function": function | {"name": f"{mark}{function.get('name')}"}}, *value[1:]]
    return [call | {"name": f"{mark}{call.get('name')}"}, *value[1:]]


def assistant_texts(replies: list[Turn]) -> list[str]:
    return [turn["content"] for turn in replies if turn["role"] == "assistant"]


def fill(frame: list[str], contents: list[str]) -> Layout:
    pieces, replies, end = [frame[0]], [], len(frame[0])
    for content, after in zip(contents, frame[1:], strict=True):
        replies.append([(end, 0), (end + len(content), len(content))])
        pieces += [content, after]
        end += len(content) + len(after)
    return Layout("".join(pieces), replies)


def _locate(text: str, frame: list[str], contents: list[str]) -> list[Anchors] | None:
    """Finds the contents in what the template made of them, or None if anything but spacing was lost.

    Templates trim replies, and re-space or add think tags. The walk goes back from the text's end.
    """
    walk = _BackwardWalk(text)
    replies: list[Anchors] = []
    try:
        for content, after in zip(reversed(contents), reversed(frame), strict=False):
            walk.over_frame(after)
            replies.append(walk.over_content(content))
        walk.over_frame(frame[0])
    except LookupError:
        return None
    return replies[::-1]


class _BackwardWalk:
    def __init__(self, text: str) -> None:
        self._text, self._cursor = text, len(text)

    def over_frame(self, frame: str) -> None:
        for piece in _THINK_TAG.split(frame)[::-2]:  # The frame's own tags need not be there.
            self._over(piece, 0)

    def over_content(self, content: str) -> Anchors:
        anchors, start = [], len(content)
        for piece in reversed(_THINK_TAG.split(content)):
            start -= len(piece)
            anchors += self._over(piece, start)
        return sorted(anchors) or [(self._cursor, len(content))] * 2

    def _over(self, piece: str, start: int) -> Anchors:
        """Moves to before `piece`, past spaces and tags only, and gives the bounds of the part that is there."""
        text, limit, core = self._text, self._cursor, piece.strip()
        if not core:
            return []
        end = limit
        while not text.endswith(core, 0, end):
            if text[end - 1 : end].isspace():
                end -= 1
            elif text.endswith(_THINK_TAGS, 0, end):
                end = text.rindex("<", 0, end)
            else:
                raise LookupError(core)
        lead, begin = piece.index(core), end - len(core)
        before = common_start(piece[:lead][::-1], text[max(0, begin - lead) : begin][::-1])
        after = common_start(piece[lead + len(core) :], text[end:limit])
        self._cursor = begin - before
        return [(self._cursor, start + lead - before), (end + after, start + lead + len(core) + after)]
