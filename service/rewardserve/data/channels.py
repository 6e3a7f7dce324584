"""Rollouts that mark their reasoning in another way than with think tags: gpt-oss's, Gemma's and Mistral's."""

import re
from typing import Any

from rewardserve.data.inline import CLOSE, OPEN, result_text, with_calls
from rewardserve.data.messages import Turn, tool_call

# The last pair is gpt-oss's, where a trainer has decoded the rollout without its control tokens.
_DELIMITERS = [
    (re.compile(r"\s*+<\|channel>thought"), "<channel|>"),
    (re.compile(r"\s*+\[THINK\]"), "[/THINK]"),
    (re.compile(r"\s*+<seed:think>"), "</seed:think>"),
    (re.compile("analysis(?=[A-Z])"), "assistantfinal"),
]
_HEADER = re.compile(
    r"(?:<\|start\|>(?P<author>[\w.-]{1,200}+))?(?: ?to=(?P<to>[\w.-]{1,200}+))?<\|channel\|>(?P<channel>\w{1,20}+)"
    r"(?: to=(?P<also_to>[\w.-]{1,200}+))? ?(?:<\|constrain\|>)?\w{0,20}+<\|message\|>"
)
_ENDING = re.compile(r"<\|(?:end|call|return)\|>\Z")
_FINAL = "<|channel|>final<|message|>"
_OPENERS = {
    OPEN: CLOSE,
    "<|channel|>": _FINAL,
    "<|channel>": "<channel|>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
}
_ANY_MARK = re.compile(r"think>|<\|channel|\[THINK\]|assistantfinal")


def may_hold_reasoning(text: str) -> bool:
    return bool(_ANY_MARK.search(text))


def with_channels_read(turn: Turn) -> Turn:
    """An assistant's turn, with such reasoning in its field. It stays one turn, whatever its text spells."""
    content = turn["content"]
    if "reasoning_content" in turn or not content.lstrip().startswith(("<|", "<s", "[T", "analysis", "to=")):
        return turn
    if _HEADER.match(content.lstrip()) and "tool_calls" not in turn:
        return turn | _from_channels(content.lstrip())
    for opener, closer in _DELIMITERS:
        opening = opener.match(content)
        if opening:
            reasoning, _, answer = content[opening.end() :].partition(closer)
            return turn | _fields(reasoning, answer, [])
    return turn


def after_reasoning(reply: str) -> int | None:
    """Where a judge's answer starts, or None while it reasons. It may quote a closing tag, so the last counts."""
    closer = next((closer for opener, closer in _OPENERS.items() if reply.lstrip().startswith(opener)), None)
    place = reply.rfind(closer or CLOSE)
    if place >= 0:
        return place + len(closer or CLOSE)
    if closer:  # Its reasoning was opened, and is not yet closed.
        return None
    return 0


def ends_in_reasoning(prompt: str) -> str:
    """The tag with which a template has opened the reply's reasoning, if it has."""
    prompt = prompt.removesuffix("thought\n").rstrip()
    return next((opener for opener in _OPENERS if prompt.endswith(opener)), "")


def _from_channels(text: str) -> Turn:
    """All after the final channel's header is the answer, so a later header hides nothing."""
    before, _, answer = text.partition(_FINAL)
    before = before.removesuffix("<|start|>assistant")
    headers = list(_HEADER.finditer(before))
    ends = [header.start() for header in headers[1:]] + [len(before)]
    reasonings = []
    pieces = []
    calls: list[dict[str, Any]] = []
    for header, end in zip(headers, ends, strict=False):
        body = _ENDING.sub("", before[header.end() : end])
        recipient = header["to"] or header["also_to"]
        is_result = header["author"] not in (None, "assistant")
        if recipient and not is_result:
            calls.append(tool_call({"name": recipient.removeprefix("functions."), "arguments": body}))
        elif header["channel"] == "analysis" and not is_result:
            reasonings.append(body)
        else:
            if is_result:
                body = result_text(body)
            pieces += [with_calls("", calls), body]
            calls = []
    answer = _ENDING.sub("", answer)
    if answer:
        pieces += [with_calls("", calls), answer]
        calls = []
    return _fields("\n\n".join(reasonings), "\n".join(filter(None, pieces)), calls)


def _fields(reasoning: str, content: str, calls: list[dict[str, Any]]) -> Turn:
    fields = {"reasoning_content": reasoning.strip("\n"), "tool_calls": calls}
    return {"content": content.lstrip("\n")} | {name: value for name, value in fields.items() if value}
