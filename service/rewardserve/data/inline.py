"""The one form in which reasoning, calls, results and tools are written into a turn's text.

It is the form that Qwen's policies write, so a rollout reads the same whether or not a server has taken it apart.
"""

import json
from typing import Any

from rewardserve.data.messages import INSTRUCTING, Turn

OPEN, CLOSE = "<think>", "</think>"


def with_reasoning(turn: Turn) -> str:
    """Reasoning that nothing follows was cut off, and is left open."""
    reasoning = turn.get("reasoning_content")
    content = str(turn["content"])
    if not reasoning:
        return content
    if not content and "tool_calls" not in turn:
        return f"{OPEN}\n{reasoning}"
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{content}"


def with_reasoning_inline(turn: Turn) -> Turn:
    others = {name: value for name, value in turn.items() if name != "reasoning_content"}
    return others | {"content": with_reasoning(turn)}


def with_calls(text: str, calls: list[dict[str, Any]]) -> str:
    written = "\n".join(f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in calls)
    if written and text and not text.endswith("\n"):
        return f"{text}\n{written}"
    return text + written


def spelt_out(turn: Turn) -> str:
    return with_calls(with_reasoning(turn), turn.get("tool_calls", []))


def result_text(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


def tools_text(declarations: str) -> str:
    return f"<tools>\n{declarations}\n</tools>"


def with_tools(turns: list[Turn], tools: list[dict[str, Any]] | None) -> list[Turn]:
    """They end the first system or developer message, or make one."""
    if not tools:
        return turns
    text = tools_text("\n".join(map(as_json, tools)))
    if not turns or turns[0]["role"] not in INSTRUCTING:
        return [{"role": "system", "content": text}, *turns]
    return [turns[0] | {"content": paragraphs(turns[0]["content"], text)}, *turns[1:]]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
