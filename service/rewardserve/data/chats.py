"""Conversations as data sets write them, turned into the API's messages."""

import re
from typing import Any

from rewardserve.data.messages import Message, Part, decoded
from rewardserve.data.sample import common_start, completion_start

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_HH_ROLES = {"Human": "user", "Assistant": "assistant"}
_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def as_messages(side: Any) -> Any:
    """From ShareGPT's turns, or messages with further fields. Anything else is left as it is."""
    if isinstance(side, dict) and ("from" in side or "role" in side):
        side = [side]
    if isinstance(side, list) and all(isinstance(turn, dict) for turn in side):
        return list(map(_message, side))
    return side


def is_whole(side: Any) -> bool:
    """Whether it is messages from a conversation's start, as against a reply."""
    if not (side and isinstance(side, list)):
        return False
    opening = side[0]
    return isinstance(opening, dict) and opening.get("role") in ("system", "developer", "user")


def is_transcript(side: Any) -> bool:
    """As in Anthropic's HH."""
    return isinstance(side, str) and bool(_HH_TURN.match(side))


def split_prompt(sides: list[Any]) -> tuple[Any, list[Any]]:
    """The prompt of one or two whole conversations, and the rest of each."""
    if all(map(is_transcript, sides)):
        sides = list(map(_transcript, sides))
    if len(sides) == 1:
        return _split_last_reply(sides[0])
    shared = common_start(*sides)
    if isinstance(sides[0], str):  # Back to where a word ends.
        shared = max(sides[0].rfind(" ", 0, shared), sides[0].rfind("\n", 0, shared), 0)
    else:
        shared = min(shared, *(len(side) - 1 for side in sides))
    if not shared:
        raise ValueError("it lacks a prompt, and its two sides do not start alike; see --columns")
    return sides[0][:shared], [side[shared:] for side in sides]


def _split_last_reply(messages: Any) -> tuple[Any, list[Any]]:
    if not isinstance(messages, list):
        raise ValueError("messages: should be a list of messages, which in a CSV file is JSON")
    if not is_whole(messages):
        raise ValueError("it lacks a prompt; name its column with --columns prompt=NAME")
    start = completion_start(list(map(Message.model_validate, messages)))
    if messages[start]["role"] != "assistant":
        raise ValueError("its messages do not end with the assistant's reply")
    return messages[:start], [messages[start:]]


def _transcript(text: str) -> list[dict[str, str]]:
    _, *pieces = _HH_TURN.split(text)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": _HH_ROLES[who], "content": said} for who, said in turns]


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role = str(turn.get("role") or turn.get("from") or "").lower()
    if not role:
        raise ValueError("one of its messages has no role")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        content = list(map(_part, content))
    known = {name: value for name, value in turn.items() if name in Message.model_fields and value is not None}
    if role == "function_call":
        calls = _calls(content)
        if calls:
            known["tool_calls"] = calls
            content = None
    return known | {"role": _ROLES.get(role, role), "content": content}


def _calls(content: Any) -> list[Any] | None:
    """ShareGPT writes one or several as JSON."""
    calls = decoded(content)
    if not isinstance(calls, list):
        calls = [calls]
    if all(isinstance(call, dict) and "name" in call for call in calls):
        return calls
    return None


def _part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    known = {name: value for name, value in part.items() if name in Part.model_fields}
    return known | {"text": part.get("text") or part.get("value") or ""}
