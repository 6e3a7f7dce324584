"""An assistant's turn, split into its reasoning and its answer. Every reward uses this one split."""

import re
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
# In quotes it is spoken of, as in code that parses such tags.
_OPENED = re.compile(r"(?<![\"'`])<think>")
_LATER_REASONING = re.compile(rf"{_OPENED.pattern}(.*?)(</think>|\Z)", re.DOTALL)
# gpt-oss's channels, with their control tokens or decoded without them.
_ANALYSIS = re.compile(r"\s*+(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>|analysis(?=[A-Z])")
_FINAL = re.compile(r"(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>|assistantfinal")
# A rollout that was decoded as one text holds its calls and their results, with the roles' names between them.
_TOOL_RESULT = re.compile(r"</tool_response>(?:\s*+assistant\n)?")
_TOOL_CALL = re.compile(r"(?<![\"'`])<(tool_call|tool_response)>.*?(?:</\1>|\Z)", re.DOTALL)


class Parts(NamedTuple):
    reasoning: str
    answer: str
    """Empty if the reasoning never ends."""


def split_turn(content: str, reasoning: str = "") -> Parts:
    """`reasoning` is what the turn has in a field of its own."""
    if "<" not in content and not content.startswith("analysis"):
        return Parts(reasoning, content)
    first, answer = Parts(reasoning, content) if reasoning else _split_first(content)
    reasonings = [first]
    for found in _LATER_REASONING.finditer(answer):
        reasonings.append(found[1])
        if not found[2]:
            return Parts(_joined(reasonings), "")
    *earlier_turns, answer = _TOOL_RESULT.split(_LATER_REASONING.sub("", answer))
    if earlier_turns:
        last, answer = _split_first(answer)
        reasonings.append(last)
    return Parts(_joined(reasonings), _TOOL_CALL.sub("", answer))


def _split_first(content: str) -> Parts:
    """Reasoning ends at the first closing tag, so a second one hides nothing. The template may have opened it."""
    if opening := _ANALYSIS.match(content):
        reasoning, *answer = _FINAL.split(content[opening.end() :], maxsplit=1)
        return Parts(reasoning, "".join(answer).removesuffix("<|return|>"))
    before, closed, after = content.partition(CLOSE)
    return Parts(before.replace(OPEN, "", 1), after) if closed else Parts("", content)


def _joined(reasonings: list[str]) -> str:
    return "\n\n".join(filter(None, reasonings))
