"""An assistant's turn, split into its reasoning and its answer. Every reward uses this one split."""

import re
from typing import NamedTuple

from rewardserve.data.inline import CLOSE, OPEN, paragraphs
from rewardserve.data.messages import Turn

# In quotes it is spoken of, as in code that parses such tags.
_LATER_REASONING = re.compile(r"(?<![\"'`])<think>(.*?)(</think>\n*|\Z)", re.DOTALL)
# A rollout that was decoded as one text holds its calls and their results, with the roles' names between them.
_THROUGH_LAST_RESULT = re.compile(r".*</tool_response>(?:\s*+assistant\n)?", re.DOTALL)
_TOOL_CALL = re.compile(r"(?<![\"'`])<(tool_call|tool_response)>.*?(?:</\1>|\Z)", re.DOTALL)


class Parts(NamedTuple):
    reasoning: str
    answer: str
    """Empty if the reasoning never ends."""


def split_turn(turn: Turn) -> Parts:
    if "<" not in turn["content"]:
        return Parts(turn.get("reasoning_content", ""), turn["content"])
    reasoning, actions, rest = _split(turn)
    after_results = ""
    if actions:
        after_results, rest = _split_first(rest)
    return Parts(paragraphs(reasoning, after_results), _TOOL_CALL.sub("", rest))


def without_reasoning(turn: Turn) -> Turn:
    if turn["role"] != "assistant":
        return turn
    _, actions, rest = _split(turn)
    others = {name: value for name, value in turn.items() if name != "reasoning_content"}
    return others | {"content": actions + rest}


def with_reasoning_apart(turn: Turn) -> Turn:
    """The think block that an assistant's text opens with goes into its field."""
    if turn["role"] != "assistant" or not turn["content"].lstrip().startswith(OPEN):
        return turn
    _, _, after_opening = turn["content"].partition(OPEN)
    reasoning, _, answer = after_opening.partition(CLOSE)
    reasoning = reasoning.strip("\n")
    apart = turn | {"content": answer.lstrip("\n")}
    if reasoning:
        apart["reasoning_content"] = reasoning
    return apart


def with_opening(text: str, may_be_cut_off: bool) -> str:
    """With the tag that the policy's template opened."""
    reasoning, closed, _ = text.partition(CLOSE)
    if not text.strip() or reasoning.lstrip().startswith(OPEN) or not (closed or may_be_cut_off):
        return text
    return f"{OPEN}\n" + text.lstrip("\n")


def _split(turn: Turn) -> tuple[str, str, str]:
    """Its reasoning, its text up to the last tool result in that, and the rest."""
    first = turn.get("reasoning_content", "")
    text = turn["content"]
    if not first:
        first, text = _split_first(text)
    later_blocks = _LATER_REASONING.findall(text)
    reasoning = paragraphs(first, *(block for block, _ in later_blocks))
    text = _LATER_REASONING.sub("", text)

    through_last_result = _THROUGH_LAST_RESULT.match(text)
    actions = through_last_result[0] if through_last_result else ""
    if later_blocks:
        _, closing_tag = later_blocks[-1]
        if not closing_tag:  # It was cut off while reasoning, so it has no answer.
            return reasoning, actions, ""
    return reasoning, actions, text[len(actions) :]


def _split_first(content: str) -> Parts:
    """Reasoning ends at the first closing tag, so a second one hides nothing. The template may have opened it."""
    before, closed, after = content.partition(CLOSE)
    lead, opened, _ = before.partition(OPEN)
    if not closed or (opened and "</tool_response>" in lead):  # Then the first turn had none.
        return Parts("", content)
    return Parts(before.replace(OPEN, "", 1), after.lstrip("\n"))
