"""Conversations as data sets write them, turned into the API's messages."""

import re
from typing import Any

from rewardserve.data.messages import Message, Part
from rewardserve.data.sample import common_start

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def as_messages(side: Any) -> Any:
    """From ShareGPT's turns, or messages with further fields. Anything else is left as it is."""
    if isinstance(side, dict) and ("from" in side or "role" in side):
        side = [side]
    if isinstance(side, list) and all(isinstance(turn, dict) for turn in side):
        return list(map(_message, side))
    return side


def split_prompt(sides: list[Any]) -> tuple[Any, list[Any]]:
    """What two whole conversations start with, and the rest of each."""
    if all(isinstance(side, str) and _HH_TURN.match(side) for side in sides):
        sides = list(map(_transcript, sides))
    shared = common_start(*sides)
    if isinstance(sides[0], str):  # Back to where a word ends.
        shared = max(sides[0].rfind(" ", 0, shared), sides[0].rfind("\n", 0, shared), 0)
    else:
        shared = min(shared, *(len(side) - 1 for side in sides))
    if not shared:
        raise ValueError("it lacks a prompt, and chosen and rejected do not start alike; see --columns")
    return sides[0][:shared], [side[shared:] for side in sides]


def _transcript(text: str) -> list[dict[str, str]]:
    _, *pieces = _HH_TURN.split(text)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": "user" if who == "Human" else "assistant", "content": said} for who, said in turns]


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = str(turn.get("role") or turn["from"]).lower(), turn.get("content", turn.get("value"))
    if isinstance(content, list):
        content = list(map(_part, content))
    known = {name: value for name, value in turn.items() if name in Message.model_fields and value is not None}
    return known | {"role": _ROLES.get(role, role), "content": content}


def _part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    known = {name: value for name, value in part.items() if name in Part.model_fields}
    return known | {"text": part.get("text") or part.get("value") or ""}
