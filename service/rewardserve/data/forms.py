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
    turns = list(chat.turns)
    tools = chat.tools
    if form.reasoning != "own":
        places = chat.reply_places
        if form.reasoning == "own in the last turn":
            places = places[:-1]
        for place in places:
            turns[place] = with_reasoning_inline(turns[place])
    if form.calls.startswith("own"):
        turns = _with_own_calls(turns, numbered=form.calls == "own with ids", as_text=form.calls.endswith("text"))
    else:
        turns = list(map(_with_calls_inline, turns))
    if form.calls == "inline with results":
        turns = _with_results_inline(turns)
    if form.tools == "inline":
        turns = with_tools(turns, tools)
        tools = None
    if form.instructions == "system":
        turns = list(map(_without_developer_role, turns))
    elif form.instructions != "own":
        turns = _with_instructions_inline(turns, keep_first=form.instructions == "one system turn")
    if form.order == "alternating":
        turns = _alternating(turns)
    return Chat(turns, tools, chat.replies)


def _with_own_calls(turns: list[Turn], numbered: bool, as_text: bool) -> list[Turn]:
    """Clients tie a result to its call by the id, the name or the order, and templates by any of those."""
    ids = (f"call{number:05}" for number in count(1))  # Mistral's templates take nine letters or digits.
    written = []
    unanswered: OrderedDict[object, dict[str, Any]] = OrderedDict()
    for turn in turns:
        if "tool_calls" in turn:
            calls = []
            unanswered = OrderedDict()
            for place, call in enumerate(turn["tool_calls"]):
                key = call.get("id", place)
                if key in unanswered:  # Two calls have the same id.
                    key = place
                if numbered:
                    call = call | {"id": next(ids)}
                if as_text:
                    function = call["function"]
                    call = call | {"function": function | {"arguments": as_json(function["arguments"])}}
                calls.append(call)
                unanswered[key] = call
            turn = turn | {"content": turn["content"].rstrip(), "tool_calls": calls}
        elif turn["role"] == "tool" and unanswered:
            answered = unanswered.pop(turn.get("tool_call_id"), None)
            if not answered:
                _, answered = unanswered.popitem(last=False)
            turn = {"name": answered["function"]["name"]} | turn
            if "id" in answered:
                turn["tool_call_id"] = answered["id"]
        written.append(turn)
    return written


def _without_developer_role(turn: Turn) -> Turn:
    if turn["role"] == "developer":
        return turn | {"role": "system"}
    return turn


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
            pending = _merged("user", run)
            written.append(pending)
        elif pending and run[0]["role"] == "user":
            written[-1:] = [_merged("user", [pending, run[0]]), *run[1:]]
        else:
            written += run
    return written


def _alternating(turns: list[Turn]) -> list[Turn]:
    written: list[Turn] = []
    for role, run in groupby(turns, lambda turn: turn["role"]):
        if role == "user":
            written.append(_merged(role, run))
            continue
        for turn in run:
            if role == "assistant" and (not written or written[-1]["role"] in ("assistant", "system")):
                written.append({"role": "user", "content": ""})
            written.append(turn)
    return written


def _merged(role: str, turns: Iterable[Turn]) -> Turn:
    return {"role": role, "content": paragraphs(*(turn["content"] for turn in turns))}
