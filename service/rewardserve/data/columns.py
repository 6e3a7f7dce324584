"""The columns that make up a row's conversation. Scoring, training and evaluation all read them here."""

from typing import Any

from rewardserve.data.chats import as_messages, is_transcript, is_whole, split_prompt
from rewardserve.data.messages import decoded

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
    if (prompt := first_of(values, PROMPTS)) is not None:
        return as_messages(prompt)
    messages = as_messages(values.get("messages"))
    return messages if is_whole(messages) and messages[-1]["role"] != "assistant" else None


def chosen_and_rejected(values: Values) -> list[Any]:
    sides = [values.get(f"{name}_messages") if values.get(name) is None else values[name] for name in PAIRED[:2]]
    if None in sides:
        raise ValueError("it lacks chosen or rejected")
    return list(map(as_messages, sides))


def split_sides(values: Values, sides: list[Any]) -> Values:
    """A `prompt` and `completions`. Each side is a reply to the row's prompt, or else holds a prompt of its own."""
    prompt = prompt_of(values)
    if is_whole(sides[0]):
        # TRL may cut a conversation anywhere, so after a prompt of messages a side can open with a user's turn.
        holds_prompt = not (values.get("prompt") and isinstance(prompt, list)) or sides[0][: len(prompt)] == prompt
    else:
        holds_prompt = prompt is None
        if holds_prompt and not is_transcript(sides[0]) and (empty := [name for name in PROMPTS if name in values]):
            raise ValueError(f"its {empty[0]} is empty")
    if holds_prompt:
        prompt, sides = split_prompt(sides)
    return {"prompt": prompt, "completions": sides}


def split_whole(values: Values) -> Values | None:
    """The same, for a row that has one conversation with its reply."""
    if (whole := first_of(values, WHOLE)) is None:
        return None
    return split_sides({name: value for name, value in values.items() if name not in WHOLE}, [as_messages(whole)])


def in_context(values: Values, prompt: Any) -> Values:
    """The `prompt`, after the row's system message and history, and the row's `tools`."""
    before = [turn for name in ("system", "system_prompt") for turn in _system(name, values.get(name), prompt)]
    history = _history(values.get("history"), prompt)
    if before or history:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_messages(prompt)
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise ValueError("prompt: should be a string or a list of messages")
        own = next((n for n, turn in enumerate(turns) if turn["role"] not in ("system", "developer")), len(turns))
        rest = turns[own:] if turns[own : own + len(history)] == history else history + turns[own:]
        opening = before + turns[:own]
        prompt = [turn for n, turn in enumerate(opening) if turn not in opening[:n]] + rest
    return {"prompt": prompt, "tools": _tools(values)}


def _system(name: str, given: Any, prompt: Any) -> list[Any]:
    if is_blank(given) or given is prompt:
        return []
    if not isinstance(given, str):
        raise ValueError(f"{name}: should be text; if it is no system message, leave it out with --columns {name}=")
    return [{"role": "system", "content": given}]


def _history(given: Any, prompt: Any) -> list[Any]:
    """Alpaca's is pairs of what the user and the assistant said. In SHP, it is the prompt itself."""
    if given is prompt or is_blank(given := decoded(given)):
        return []
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        turns = (turn for pair in given for turn in zip(("user", "assistant"), pair, strict=True))
        return [{"role": role, "content": said} for role, said in turns]
    if isinstance(given, list) and all(isinstance(turn, dict) for turn in given):
        return list(as_messages(given))
    raise ValueError(
        "history: should be messages, or pairs of a user's and an assistant's text; if it is no part of the "
        "conversation, leave it out with --columns history="
    )


def _tools(values: Values) -> Any:
    """OpenAI's older name is also a plain word, so it counts only where it holds schemas."""
    functions = decoded(values.get("functions"))
    if is_blank(values.get("tools")) and isinstance(functions, list):
        return functions if all(isinstance(each, dict) and "parameters" in each for each in functions) else None
    return values.get("tools")
