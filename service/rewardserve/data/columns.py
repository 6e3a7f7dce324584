"""The columns that make up a row's conversation. Scoring, training and evaluation all read them here."""

from itertools import takewhile
from typing import Any

from rewardserve.data.chats import as_messages, is_transcript, is_whole, split_prompt
from rewardserve.data.messages import INSTRUCTING, decoded

Values = dict[str, Any]
"""A row, by our names for its columns."""

PROMPTS = ("prompt", "conversations", "instruction", "question", "problem", "input")
CONTEXT = ("system", "system_prompt", "history", "tools", "functions")
"""Those that change what a prompt means."""
PAIRED = ("chosen", "rejected", "chosen_messages", "rejected_messages")
WHOLE = ("messages", "conversations")
"""Those that may hold a prompt with its reply."""


def is_blank(value: Any) -> bool:
    """A CSV file has only an empty cell for what others write as null."""
    return value in (None, "", [])


def first_of(values: Values, names: tuple[str, ...]) -> Any:
    return next((values[name] for name in names if not is_blank(values.get(name))), None)


def prompt_of(values: Values) -> Any:
    """None if it has none."""
    if is_blank(values.get("prompt")) and values.get("instruction") and values.get("input"):  # Alpaca's two parts.
        return f"{values['instruction']}\n{values['input']}"
    prompt = first_of(values, PROMPTS)
    if prompt is not None:
        return as_messages(prompt)
    messages = as_messages(values.get("messages"))
    if is_whole(messages) and messages[-1]["role"] != "assistant":
        return messages
    return None


def chosen_and_rejected(values: Values) -> list[Any]:
    sides = []
    for name in ("chosen", "rejected"):
        side = values.get(name)
        if side is None:
            side = values.get(f"{name}_messages")
        sides.append(side)
    if None in sides:
        raise ValueError("it lacks chosen or rejected")
    return list(map(as_messages, sides))


def split_sides(values: Values, sides: list[Any]) -> Values:
    """A `prompt` and `completions`. Each side is a reply to the row's prompt, or else holds a prompt of its own."""
    prompt = prompt_of(values)
    if is_whole(sides[0]):
        # TRL may cut a conversation anywhere, so after a prompt of messages a side can open with a user's turn.
        has_messages = values.get("prompt") and isinstance(prompt, list)
        holds_prompt = not has_messages or sides[0][: len(prompt)] == prompt
    else:
        holds_prompt = prompt is None
        if holds_prompt and not is_transcript(sides[0]):
            for name in PROMPTS:
                if name in values:
                    raise ValueError(f"its {name} is empty")
    if holds_prompt:
        prompt, sides = split_prompt(sides)
    return {"prompt": prompt, "completions": sides}


def split_whole(values: Values) -> Values | None:
    """The same, for a row that has one conversation with its reply."""
    whole = first_of(values, WHOLE)
    if whole is None:
        return None
    others = {name: value for name, value in values.items() if name not in WHOLE}
    return split_sides(others, [as_messages(whole)])


def in_context(values: Values, prompt: Any) -> Values:
    """The `prompt`, after the row's system message and history, and the row's `tools`."""
    system = []
    for name in ("system", "system_prompt"):
        system += _system(name, values.get(name), prompt)
    history = _history(values.get("history"), prompt)
    if system or history:
        prompt = _after_context(system, history, prompt)
    return {"prompt": prompt, "tools": _tools(values)}


def _after_context(system: list[Any], history: list[Any], prompt: Any) -> list[Any]:
    """Instructions, history and then the prompt's other turns. What the prompt already holds is not repeated."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_messages(prompt)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("prompt: should be a string or a list of messages")
    instructions = list(takewhile(lambda turn: turn["role"] in INSTRUCTING, turns))
    rest = turns[len(instructions) :]
    if rest[: len(history)] != history:
        rest = history + rest
    opening = system + instructions
    distinct = [turn for place, turn in enumerate(opening) if turn not in opening[:place]]
    return distinct + rest


def _system(name: str, cell: Any, prompt: Any) -> list[Any]:
    if is_blank(cell) or cell is prompt:
        return []
    if not isinstance(cell, str):
        raise ValueError(f"{name}: should be text; if it is no system message, leave it out with --columns {name}=")
    return [{"role": "system", "content": cell}]


def _history(cell: Any, prompt: Any) -> list[Any]:
    """Alpaca's is pairs of what the user and the assistant said. In SHP, it is the prompt itself."""
    if cell is prompt:
        return []
    history = decoded(cell)
    if is_blank(history):
        return []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = []
        for question, answer in history:
            turns.append({"role": "user", "content": question})
            turns.append({"role": "assistant", "content": answer})
        return turns
    if isinstance(history, list) and all(isinstance(turn, dict) for turn in history):
        return list(as_messages(history))
    raise ValueError(
        "history: should be messages, or pairs of a user's and an assistant's text; if it is no part of the "
        "conversation, leave it out with --columns history="
    )


def _tools(values: Values) -> Any:
    """OpenAI's older name is also a plain word, so it counts only where it holds schemas."""
    functions = decoded(values.get("functions"))
    if is_blank(values.get("tools")) and isinstance(functions, list):
        are_schemas = all(isinstance(function, dict) and "parameters" in function for function in functions)
        return functions if are_schemas else None
    return values.get("tools")
