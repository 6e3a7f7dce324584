"""A checkpoint's chat template. Its own text is used wherever that holds all of the conversation."""

import inspect
import re
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import Any

from transformers import TokenizersBackend

from rewardserve.data.forms import Chat
from rewardserve.data.messages import Turn
from rewardserve.data.parts import with_reasoning_apart
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.rendering.draft import Draft
from rewardserve.model.rendering.fitting import Fitter
from rewardserve.model.rendering.layout import NO_REPLY, SLOT, Layout, fill, locate
from rewardserve.model.rendering.stretches import in_stretches

# Some templates write today's date, which would move every score at midnight. This is Llama's own default.
_TODAY = datetime(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Stands before the name in a turn that is only a call. A template may write that name again, beside its result.
_CALL_MARK = "\udffe"
_CALL_SLOT = re.compile(rf"{_CALL_MARK}\d+{_CALL_MARK}")
_USER = {"role": "user", "content": "?"}


class ChatTemplate:
    def __init__(self, tokenizer: TokenizersBackend, reads_tokens: bool) -> None:
        """A model that `reads_tokens` gets reasoning inline, where each token has its place in the reply."""
        self._tokenizer = tokenizer
        self._fitter = Fitter()
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages", "conversations"}
        self._reserved |= {*tokenizer.special_tokens_map, "strftime_now", "raise_exception"}
        self.structure, self.tail = self._probe()
        """What the template writes in a plain chat, before the last reply and after it."""
        self._reasoning_apart = not reads_tokens and self._has_reasoning_field()

    def lay_out(self, draft: Draft) -> Layout:
        try:
            return self._lay_out(self._fitted(draft), draft.variables)
        except ItemError:  # Its stand-in has passed, so it may be a call's arguments that the template cannot write.
            return self._lay_out(self._fitted(draft, own_calls=False), draft.variables)

    def frame(self, draft: Draft) -> list[str]:
        """What the template writes before, between and after the texts of the assistant's replies."""
        try:
            return self._frame(self._fitted(draft), draft.variables)
        except ItemError:
            return self._frame(self._fitted(draft, own_calls=False), draft.variables)

    def opening(self, draft: Draft) -> str:
        """All that comes before the text of a reply."""
        return self.frame(replace(draft, replies=NO_REPLY))[0]

    def question(self, draft: Draft) -> str:
        """The prompt as a model is given it to answer."""
        apply = partial(self._apply, variables=draft.variables, add_generation_prompt=True)
        return apply(self._fitter.fit(Chat(draft.prompt, draft.tools, 0), draft.variables, apply))

    def _fitted(self, draft: Draft, own_calls: bool = True) -> Chat:
        turns = draft.prompt + draft.replies
        if self._reasoning_apart:
            turns = list(map(with_reasoning_apart, turns))
        chat = Chat(turns, draft.tools, sum(turn["role"] == "assistant" for turn in draft.replies))
        return self._fitter.fit(chat, draft.variables, partial(self._apply, variables=draft.variables), own_calls)

    def _lay_out(self, chat: Chat, variables: dict[str, Any]) -> Layout:
        """The template's own text, unless that hides some of a reply: then that goes in verbatim."""
        contents = [chat.turns[place]["content"] for place in chat.reply_places]
        try:
            text = self._apply(chat, variables)
        except ItemError:  # Mistral's refuses an empty reply. If the cause lies elsewhere, the frame fails too.
            return fill(self._frame(chat, variables), contents)
        last = chat.turns[-1]
        if chat.replies == 1 and last["role"] == "assistant" and "tool_calls" not in last:
            ending = contents[0] + self.tail
            if text.endswith(ending):  # The usual case needs no second rendering.
                return fill([text.removesuffix(ending), self.tail], contents)
        frame = self._frame(chat, variables)
        verbatim = fill(frame, contents)
        if text == verbatim.text:
            return verbatim
        anchors = locate(text, frame, contents)
        if anchors is None:
            return verbatim
        return Layout(text, anchors)

    def _frame(self, chat: Chat, variables: dict[str, Any]) -> list[str]:
        turns = list(chat.turns)
        for place in chat.reply_places:
            turns[place] = _slotted(turns[place], place)
        seen: set[str] = set()

        def first_only(mark: re.Match[str]) -> str:
            if mark[0] in seen:
                return ""
            seen.add(mark[0])
            return SLOT

        text = self._apply(chat._replace(turns=turns), variables)
        frame = _CALL_SLOT.sub(first_only, text).split(SLOT)
        if len(frame) != 1 + chat.replies:
            raise ItemError("the checkpoint's chat template leaves out some of the completion's messages")
        return frame

    def _probe(self) -> list[str]:
        for system in ([{"role": "system", "content": "."}], []):  # Some templates refuse a system turn.
            try:
                turns = [*system, _USER, {"role": "assistant", "content": "."}, _USER, *NO_REPLY]
                return self._frame(Chat(turns, None, 1), {})
            except ItemError as error:
                problem = error
        raise SetupError(f"cannot render a plain chat: {problem}")

    def _has_reasoning_field(self) -> bool:
        reply = {"role": "assistant", "content": ".", "reasoning_content": SLOT}
        try:
            return SLOT in self._apply(Chat([_USER, reply], None, 1), {})
        except ItemError:
            return False

    def _apply(self, chat: Chat, variables: dict[str, Any], add_generation_prompt: bool = False) -> str:
        reserved = self._reserved.intersection(variables)
        if reserved:
            raise ItemError(f"chat_template_kwargs takes template variables, not {min(reserved)!r}")
        options: dict[str, Any] = {"tools": chat.tools, "add_generation_prompt": add_generation_prompt, **variables}
        try:
            template = with_date(self._tokenizer.get_chat_template(tools=chat.tools))
            options |= {"tokenize": False, "chat_template": template}
            turns = [_under_every_name(turn) for turn in chat.turns]
            return in_stretches(turns, lambda stretch: str(self._tokenizer.apply_chat_template(stretch, **options)))
        except Exception as error:  # A template is a program, and can raise anything on a caller's values.
            raise ItemError(f"the checkpoint's chat template refuses these messages: {error}") from error


@cache
def with_date(template: str, date: str | None = None) -> str:
    """The template, with `date` or our fixed day wherever it asks for today's."""
    return _DATE_CALL.sub(lambda call: repr(date or _TODAY.strftime(call[2])), template)


def _under_every_name(turn: Turn) -> Turn:
    """Templates differ in the field that they read reasoning from."""
    if "reasoning_content" not in turn:
        return turn
    return turn | dict.fromkeys(("reasoning", "thinking"), turn["reasoning_content"])


def _slotted(turn: Turn, place: int) -> Turn:
    """Many templates write a call differently, or drop its text, if it has one."""
    if turn["content"] or "tool_calls" not in turn:
        return turn | {"content": SLOT}
    first, *others = turn["tool_calls"]
    function = first["function"] | {"name": f"{_CALL_MARK}{place}{_CALL_MARK}{first['function']['name']}"}
    return turn | {"tool_calls": [first | {"function": function}, *others]}
