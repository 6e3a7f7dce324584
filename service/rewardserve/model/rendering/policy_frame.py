"""What a policy's chat template writes around its turns, learnt by rendering stand-ins."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardserve.data.hermes import tools_at
from rewardserve.data.sample import common_start

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Characters for private use. They stand for a turn's text, the system message, the tools and a variable's value.
_TEXT, _SYSTEM, _TOOLS, _ANY = "\ue000", "\ue001", "\ue002", "\ue003"
_GAP = re.compile(f"([{_SYSTEM}{_TOOLS}{_ANY}])")
_LONGEST_VARIABLE = 40
_VARIABLES: list[dict[str, Any]] = [
    {"reasoning_effort": _ANY},
    {},
    *({"enable_thinking": thinks, "thinking": thinks} for thinks in (True, False)),
]
# Two lists that start and end as differently as they can, so that what their renderings share is the template's.
_TEXT_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
_NO_SCHEMA = {"properties": {}, "type": "object"}
_SOME_TOOLS = [{"type": "function", "function": {"name": "a", "description": "a", "parameters": _TEXT_SCHEMA}}]
_OTHER_TOOLS = [{"function": {"parameters": _NO_SCHEMA, "name": "b", "description": "b"}, "type": "function"}]
_OPEN_JSON = re.compile(r"""\{\s*(?:["'][\w"':,{\s]*)?\Z""")


class Opening(NamedTuple):
    """A prompt, up to its first user's text."""

    system: str | None
    """A template's default system message is the policy's own, and is not passed on."""
    declarations: str | None
    end: int
    literal: int
    """How many of its characters the template accounts for."""


class Frame(NamedTuple):
    heads: list[list[str]]
    """The ways to open a prompt. In each, the template's own texts alternate with the gaps between them."""
    after_user: str
    after_assistant: str
    before_response: str
    header_end: str
    """What only the last turn's header has, unless that is an opened <think>, which belongs to the response."""
    opens_think: bool
    end_of_turn: str

    def opening(self, text: str) -> Opening | None:
        """Tools would also pass for the end of a system message, so the reading that explains most wins."""
        readings = filter(None, (_read(head, text) for head in self.heads))
        return max(readings, key=lambda reading: reading.literal, default=None)


def _read(head: list[str], text: str) -> Opening | None:
    if not text.startswith(head[0]):
        return None
    gaps = {}
    end = len(head[0])
    for gap, piece in zip(head[1::2], head[2::2], strict=True):
        earliest = end
        limit = len(text)
        if gap == _TOOLS:
            _, earliest = tools_at(text, end)  # Llama ends the list as it ends each tool.
        elif gap == _ANY:
            limit = end + _LONGEST_VARIABLE + len(piece)
        start = text.find(piece, earliest, limit)
        if start < 0:
            return None
        gaps[gap] = text[end:start]
        if gap == _ANY and "\n" in gaps[gap]:
            return None
        end = start + len(piece)
    literal = sum(len(piece) for piece in head[::2])
    return Opening(gaps.get(_SYSTEM), gaps.get(_TOOLS), end, literal)


def learn_frame(tokenizer: "TokenizersBackend") -> Frame | None:
    try:
        _, after_user, after_assistant, last = _rendered(tokenizer, ["user", "assistant", "user"]).split(_TEXT)
    except Exception:  # A template is a program, and can raise anything.
        return None
    shared = last[: common_start(after_user, last)]
    before_response = re.split(r"</?think>|<\Z", shared)[0]
    rest = last.removeprefix(before_response)
    opens_think = rest.rstrip().endswith("<think>")
    end_of_turn = re.match(r"\s*(<[^<>]+>)?", after_assistant)
    if not (before_response.strip() and after_assistant and end_of_turn):
        return None
    heads = [_GAP.split(head) for head in dict.fromkeys(_heads(tokenizer))]
    return Frame(
        heads=[head for head in heads if all(head[2::2])],  # A gap with no text after it has no end to find.
        after_user=after_user,
        after_assistant=after_assistant,
        before_response=before_response,
        header_end="" if opens_think else rest,
        opens_think=opens_think,
        end_of_turn=end_of_turn[1] or "",
    )


def _heads(tokenizer: "TokenizersBackend") -> Iterator[str]:
    for roles, variables in product((["user"], ["system", "user"], ["user", "assistant", "user"]), _VARIABLES):
        with suppress(Exception):  # Some refuse a system turn, tools, or a variable's value.
            yield _head(tokenizer, roles, None, variables)
            one = _head(tokenizer, roles, _SOME_TOOLS, variables)
            other = _head(tokenizer, roles, _OTHER_TOOLS, variables)
            if one != other:
                yield _around_tools(one, other)


def _head(tokenizer: "TokenizersBackend", roles: list[str], tools: Any, variables: dict[str, Any]) -> str:
    """What the template writes before the first user's text."""
    head, _, _ = _rendered(tokenizer, roles, tools, **variables).partition(_TEXT)
    return head


def _around_tools(one: str, other: str) -> str:
    """The gap is widened to whole JSON objects, or else to whole lines."""
    before = one[: common_start(one, other)]
    common_end = common_start(one[len(before) :][::-1], other[len(before) :][::-1])
    after = one[len(one) - common_end :]
    open_json = _OPEN_JSON.search(before)
    if open_json:
        return before[: open_json.start()] + _TOOLS + re.sub(r"\A(?:\s*+\})*+", "", after)
    lines, newline, last_line = before.rpartition("\n")
    if not _GAP.search(last_line):
        before = lines + newline
    return before + _TOOLS + re.sub(r"\A[^\n<]*+(?=\n)", "", after)


def _rendered(tokenizer: "TokenizersBackend", roles: list[str], tools: Any = None, **variables: Any) -> str:
    from rewardserve.model.rendering.template import with_date  # Late: a server of rules needs no transformers.

    contents = {"system": _SYSTEM, "user": _TEXT, "assistant": _TEXT}
    turns = [{"role": role, "content": contents[role]} for role in roles]
    template = with_date(tokenizer.get_chat_template(tools=tools), _ANY)
    text = tokenizer.apply_chat_template(
        turns, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=True, **variables
    )
    return str(text).removeprefix(tokenizer.bos_token or "")
