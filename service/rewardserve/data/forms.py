"""A conversation, rewritten so that a template can express all of it."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import count, groupby
from typing import Any, Literal, NamedTuple

from rewardserve.data.inline import as_json, paragraphs, result_text, with_calls, with_reasoning_inline, with_tools
from rewardserve.data.messages import INSTRUCTING, Turn


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]] | None
    replies: int
    """How many of the last assistant turns are the completion's. No form changes their number."""

    @property
    def reply_places(self) -> list[int]:
        places = [place for place, turn in enumerate(self.turns) if turn["role"] == "assistant"]
        return places[len(places) - self.replies :]


class Form(NamedTuple):
    """Each field's values go from leaving all to the template, to needing only user and assistant turns of it."""

    calls: Literal["own", "own with ids", "own with JSON text", "inline", "inline with results"] = "own"
    reasoning: Literal["own", "own in the last turn", "inline"] = "own"
    tools: Literal["own", "inline"] = "own"
    instructions: Literal["own", "system", "one system turn", "user"] = "own"
    order: Literal["own", "alternating"] = "own"


PLAINEST = Form("inline with results", "inline", "inline", "user", "alternating")


def rewritten(chat: Chat, form: Form) -> Chat:
    turns, tools = list(chat.turns), chat.tools
    if form.reasoning != "own":
        for place in chat.reply_places[: -1 if form.reasoning == "own in the last turn" else None]:
            turns[place] = with_reasoning_inline(turns[place])
    if form.calls.startswith("own"):
        turns = _with_own_calls(turns, numbered=form.calls == "own with ids", as_text=form.calls.endswith("text"))
    else:
        turns = list(map(_with_calls_inline, turns))
    if form.calls == "inline with results":
        turns = _with_results_inline(turns)
    if form.tools == "inline":
        turns, tools = with_tools(turns, tools), None
    if form.instructions == "system":
        turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
    elif form.instructions != "own":
        turns = _with_instructions_inline(turns, keep_first=form.instructions == "one system turn")
    return Chat(_alternating(turns) if form.order == "alternating" else turns, tools, chat.replies)


def _with_own_calls(turns: list[Turn], numbered: bool, as_text: bool) -> list[Turn]:
    """Clients tie a result to its call by the id, the name or the order, and templates by any of those."""
    ids = (f"call{number:05}" for number in count(1))  # Mistral's templates take nine letters or digits.
    written, waiting = [], OrderedDict[object, dict[str, Any]]()
    for turn in turns:
        if "tool_calls" in turn:
            calls, waiting = [], OrderedDict()
            for place, given in enumerate(turn["tool_calls"]):
                call = given | {"id": next(ids)} if numbered else given
                if as_text:
                    call = call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
                calls.append(call)
                key = given.get("id", place)
                waiting[place if key in waiting else key] = call
            turn = turn | {"content": turn["content"].rstrip(), "tool_calls": calls}
        elif turn["role"] == "tool" and waiting:
            call = waiting.pop(turn.get("tool_call_id"), None) or waiting.popitem(last=False)[1]
            turn = {"name": call["function"]["name"]} | turn | ({"tool_call_id": call["id"]} if "id" in call else {})
        written.append(turn)
    return written


def _with_calls_inline(turn: Turn) -> Turn:
    if "tool_calls" not in turn:
        return turn
    others = {name: value for name, value in turn.items() if name != "tool_calls"}
    return others | {"content": with_calls(turn["content"], turn["tool_calls"])}


def _with_results_inline(turns: list[Turn]) -> list[Turn]:
    written: list[Turn] = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            written.append({"role": "user", "content": "\n".join(result_text(turn["content"]) for turn in run)})
        else:
            written += run
    return written


def _with_instructions_inline(turns: list[Turn], keep_first: bool) -> list[Turn]:
    """They open the user turn that follows them, or make one."""
    written: list[Turn] = []
    pending: Turn | None = None
    for instructs, grouped in groupby(turns, lambda turn: turn["role"] in INSTRUCTING):
        run = list(grouped)
        if instructs and keep_first and not written:
            written.append(_merged("system", run))
        elif instructs:
            written.append(pending := _merged("user", run))
        elif pending and run[0]["role"] == "user":
            written[-1:] = [_merged("user", [pending, run[0]]), *run[1:]]
        else:
            written += run
    return written


def _alternating(turns: list[Turn]) -> list[Turn]:
    written: list[Turn] = []
    for role, run in groupby(turns, lambda turn: turn["role"]):
        for turn in [_merged(role, run)] if role == "user" else run:
            if role == "assistant" and (not written or written[-1]["role"] in ("assistant", "system")):
                written.append({"role": "user", "content": ""})
            written.append(turn)
    return written


def _merged(role: str, turns: Iterable[Turn]) -> Turn:
    return {"role": role, "content": paragraphs(*(turn["content"] for turn in turns))}
