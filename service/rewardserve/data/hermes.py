"""Tools, calls and results, read back from a policy's text. What does not read back whole stays text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from rewardserve.data.inline import CLOSE, OPEN, result_text, with_calls
from rewardserve.data.messages import DEPTH_IN_TURN, Message, check_nesting, is_valid_call, read_tools, tool_call

_BEFORE_TOOL = re.compile(r"[\s,]*+(?=\{)")
_BETWEEN_CALLS = re.compile(r"</tool_call>\s*+<tool_call>")
_START, _END = result_text("\0").split("\0")
_LONGEST_LITERAL = 100_000


def declared_tools(text: str) -> list[dict[str, Any]] | None:
    """From JSON objects in a row, or from a line of Python for each, as SmolLM3's template writes."""
    if text.startswith("{'") and len(text) <= _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            text = "".join(json.dumps(ast.literal_eval(line)) for line in text.split("\n") if line)
    tools, end = tools_at(text, 0)
    if text[end:].strip():
        return None
    declared: list[dict[str, Any]] | None = read_tools(tools)
    return declared


def tools_at(text: str, place: int) -> tuple[list[dict[str, Any]], int]:
    """The tools that stand there as JSON objects in a row, and where they end."""
    tools = []
    decoder = json.JSONDecoder()
    with suppress(ValueError, RecursionError):
        while gap := _BEFORE_TOOL.match(text, place):
            tool, end = decoder.raw_decode(text, gap.end())
            if tool.keys().isdisjoint({"function", "name"}):
                break
            tools.append(check_nesting(tool))
            place = end
    return tools, place


def assistant_message(text: str) -> Message:
    """With the calls that end it in their field, as a server's parser would give them."""
    reasoning, closed, reply = text.partition(CLOSE)
    if not closed:
        reasoning, reply = "", text
    lead, _, written = reply.partition("<tool_call>")
    written = written.rstrip()
    if written.endswith("</tool_call>") and OPEN not in lead:
        bodies = _BETWEEN_CALLS.split(written.removesuffix("</tool_call>"))
        with suppress(ValueError, RecursionError):
            parsed = [check_nesting(json.loads(body), DEPTH_IN_TURN) for body in bodies]
            calls = [tool_call(call) for call in parsed if isinstance(call, dict)]
            if all(map(is_valid_call, calls)) and _unspaced(with_calls(lead, calls)) == _unspaced(reply):
                return Message(role="assistant", content=reasoning + closed + lead, tool_calls=calls)
    return Message(role="assistant", content=text)


def user_messages(text: str) -> list[Message]:
    """Qwen's templates write results as a user's turn."""
    if not (text.startswith(_START) and text.endswith(_END)):
        return [Message(role="user", content=text)]
    results = text.removeprefix(_START).removesuffix(_END).split(f"{_END}\n{_START}")
    return [Message(role="tool", content=result) for result in results]


def _unspaced(text: str) -> str:
    return "".join(text.split())
