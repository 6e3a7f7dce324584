"""Finding the form in which a template shows all of a conversation.

Templates drop things silently, and what they drop depends on the turns around it. So a stand-in is rendered, with the
same turns and a mark for each text, and the marks are looked for. The result is kept for conversations of that shape.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from itertools import count, cycle
from typing import Any, get_args, get_type_hints

from rewardserve.data.forms import PLAINEST, Chat, Form, rewritten
from rewardserve.data.inline import CLOSE
from rewardserve.data.messages import INSTRUCTING, Turn, is_valid_call
from rewardserve.errors import ItemError

# Plain letters and digits, which survive a template's `tojson`, and which no caller can guess.
_STEM = f"m{secrets.token_hex(6)}m"
_MARK = re.compile(rf"{_STEM}\d+m")
_WAYS = {name: get_args(ways) for name, ways in get_type_hints(Form).items()}
_SHAPES_KEPT = 4096

Apply = Callable[[Chat], str]


class Fitter:
    def __init__(self) -> None:
        self._forms: dict[int, Form] = {}

    def fit(self, chat: Chat, variables: dict[str, Any], apply: Apply, own_calls: bool = True) -> Chat:
        if not chat.tools and _is_ordinary(chat.turns):
            return chat
        shape = hash((tuple(_shapes(chat.turns)), chat.replies, repr(chat.tools), repr(variables), own_calls))
        form = self._forms.get(shape)
        if form is None:
            if len(self._forms) >= _SHAPES_KEPT:
                self._forms = {}
            form = _search(_stand_in(chat), _ways_for(chat, own_calls), apply)
            self._forms[shape] = form
        return rewritten(chat, form)


def _is_ordinary(turns: list[Turn]) -> bool:
    """User and assistant in turn, with only their texts."""
    roles = cycle(("user", "assistant"))
    return all(len(turn) == 2 and turn["role"] == role for turn, role in zip(turns, roles, strict=False))


def _shapes(turns: list[Turn]) -> Iterator[object]:
    """All that the stand-in keeps of each turn."""
    ids: set[str] = set()
    for turn in turns:
        yield turn["role"], bool(turn["content"].strip()), *turn.keys()
        if "tool_calls" in turn:
            ids = {call.get("id", "") for call in turn["tool_calls"]}
            calls = [(len(call.get("id", "")), is_valid_call(call)) for call in turn["tool_calls"]]
            yield len(ids), *calls
        elif "tool_call_id" in turn:
            yield len(turn["tool_call_id"]), turn["tool_call_id"] in ids


def _ways_for(chat: Chat, own_calls: bool) -> dict[str, tuple[str, ...]]:
    """The choices that make a difference to it, the best first."""
    calls = [call for turn in chat.turns for call in turn.get("tool_calls", [])]
    roles = {turn["role"] for turn in chat.turns}
    ways = dict(_WAYS)
    if not (own_calls and all(map(is_valid_call, calls))):
        ways["calls"] = ("inline", "inline with results")
    if not all("function" in tool for tool in chat.tools or []):
        ways["tools"] = ("inline",)
    matters = {
        "calls": calls or "tool" in roles,
        "reasoning": any("reasoning_content" in turn for turn in chat.turns),
        "tools": chat.tools,
        "instructions": chat.tools or roles.intersection(INSTRUCTING),
        "order": True,
    }
    return {name: ways[name] for name in ways if matters[name]}


def _search(stand_in: Chat, ways: dict[str, tuple[str, ...]], apply: Apply) -> Form:
    """Starts from the plainest form, and leaves to the template as much of each thing as it can take."""
    tried: dict[Form, bool] = {}

    def works(form: Form) -> bool:
        if form not in tried:
            try:
                tried[form] = _shows_all(rewritten(stand_in, form), apply)
            except ItemError:
                tried[form] = False
        return tried[form]

    def changed(form: Form, **changes: Any) -> Form:
        return form._replace(**changes)

    best = changed(Form(), **{name: options[0] for name, options in ways.items()})
    if works(best):
        return best
    form = changed(Form(), **{name: getattr(PLAINEST, name) for name in ways})
    if not _shows_all(rewritten(stand_in, form), apply):
        raise ItemError("the checkpoint's chat template leaves out some user or assistant messages")
    tried[form] = True
    for name, options in ways.items():
        candidates = [changed(form, **{name: option}) for option in options]
        form = next(filter(works, candidates))
    return form


def _shows_all(chat: Chat, apply: Apply) -> bool:
    """Two things may be missing: a prompt's reasoning, and inline reasoning, which the layout puts back."""
    wanted = [turn["content"].rpartition(CLOSE)[2] + repr(turn.get("tool_calls")) for turn in chat.turns]
    wanted += [chat.turns[place].get("reasoning_content", "") for place in chat.reply_places]
    wanted.append(repr(chat.tools))
    wanted_marks = _MARK.findall(" ".join(wanted))
    shown_marks = _MARK.findall(apply(chat))
    return set(wanted_marks) <= set(shown_marks)


def _stand_in(chat: Chat) -> Chat:
    marks = (f"{_STEM}{number}m" for number in count())

    def marked(turn: Turn) -> Turn:
        # An empty reply is laid out as one with a text, since some templates refuse it.
        has_text = turn["content"].strip() or (turn["role"] == "assistant" and "tool_calls" not in turn)
        content = next(marks) if has_text else ""
        turn = turn | {"content": content}
        if "reasoning_content" in turn:
            turn["reasoning_content"] = next(marks)
        if "tool_calls" in turn:
            turn["tool_calls"] = [marked_call(call) for call in turn["tool_calls"]]
        return turn

    def marked_call(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": {"name": next(marks), "arguments": {"key": next(marks)}}}

    def marked_tool(tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function")
        if not isinstance(function, dict):
            return tool
        return tool | {"function": function | {"name": next(marks)}}

    turns = [marked(turn) for turn in chat.turns]
    tools = chat.tools
    if tools:
        tools = [marked_tool(tool) for tool in tools]
    return Chat(turns, tools, chat.replies)
