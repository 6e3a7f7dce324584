"""Messages and tools as OpenAI, vLLM, SGLang and TRL write them, and the one spelling that all else works on."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Tag, model_validator

from rewardserve.config import Strict

Turn = dict[str, Any]
"""A `role` and a `content`, which is a string. Perhaps `name`, `reasoning_content`, `tool_calls`, `tool_call_id`."""

INSTRUCTING = ("system", "developer")
MAX_NESTING = 64
DEPTH_IN_TURN = 8
"""The nesting that a call's arguments are taken to start at, since they will lie inside a turn."""
# What a server or a client notes about a text. The policy wrote none of it.
_BOOKKEEPING = frozenset({"annotations", "cache_control", "closed", "index", "logprobs", "parsed", "parsed_arguments"})
_EMPTY: tuple[Any, ...] = (None, "", [], {})


def check_nesting[T](value: T, depth: int = 0) -> T:
    if isinstance(value, list | dict):
        if depth >= MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        entries = value.values() if isinstance(value, dict) else value
        for entry in entries:
            check_nesting(entry, depth + 1)
    return value


def _shape(value: object) -> str:
    """Picks a union's branch by the JSON type, so that an error speaks of that branch alone."""
    if isinstance(value, str):
        return "<text>"
    if isinstance(value, list):
        return "<list>"
    if isinstance(value, dict | Strict):
        return "<object>"
    return "<other>"


def either(expected: str) -> Discriminator:
    return Discriminator(_shape, custom_error_type="shape", custom_error_message=f"should be {expected}")


def _meaningful(fields: dict[str, Any]) -> dict[str, Any]:
    """Clients write null for what they lack, and so does Arrow for what another row has."""
    return {name: value for name, value in fields.items() if value not in _EMPTY and name not in _BOOKKEEPING}


Text = Annotated[str, Tag("<text>")]


class Part(Strict):
    type: Literal["text", "input_text", "output_text", "refusal", "thinking"]
    text: str = ""
    refusal: str = ""
    thinking: str = ""

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, part: Any) -> Any:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, dict):
            return _meaningful(part)
        return part


class Message(Strict):
    """An OpenAI-style message. An unknown field is ignored if it is null or empty."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Text | Annotated[list[Part], Tag("<list>")], either("a string or text parts")] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, message: Any) -> Any:
        if not isinstance(message, dict) or message.keys() <= _MESSAGE_FIELDS:
            return message
        known = {name: value for name, value in message.items() if name in _MESSAGE_FIELDS}
        return _meaningful(message) | known

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and not self.is_plain and (self._calls or self._reasoning):
            raise ValueError(f"only an assistant reasons and calls tools, and this message's role is {self.role}")
        return self

    @property
    def is_plain(self) -> bool:
        return isinstance(self.content, str) and len(self.model_fields_set) == 2

    @property
    def text(self) -> str:
        """As it was given. Offsets count its characters."""
        if isinstance(self.content, list):
            return "".join(part.text + part.refusal for part in self.content) + (self.refusal or "")
        return (self.content or "") + (self.refusal or "")

    @property
    def was_parsed(self) -> bool:
        """Whether a server has taken it apart, so that its content is known not to be reasoning."""
        fields = self.reasoning_content, self.reasoning, self.thinking
        return fields != (None, None, None) or bool(self._reasoning or self._calls or self.refusal)

    @cached_property
    def turn(self) -> Turn:
        """Shared, so it must not be changed."""
        role = "tool" if self.role == "function" else self.role
        turn: Turn = {"role": role, "content": self.text}
        if self.is_plain:
            return turn
        # Parsers differ in whether they keep the newlines around the tags that they remove.
        reasoning = self._reasoning
        if reasoning:
            turn["content"] = turn["content"].lstrip("\n")
            turn["reasoning_content"] = reasoning.strip("\n")
        calls = self._calls
        if calls:
            turn["content"] = turn["content"].rstrip()
            turn["tool_calls"] = [tool_call(call) for call in calls]
        turn |= {"name": self.name, "tool_call_id": self.tool_call_id}
        return {name: value for name, value in turn.items() if value or name == "content"}

    @property
    def _reasoning(self) -> str:
        spellings = [self.reasoning_content, self.reasoning, self.thinking]
        if isinstance(self.content, list):
            spellings.append("".join(part.thinking for part in self.content))
        distinct = dict.fromkeys(filter(None, spellings))  # vLLM has sent one text under two names.
        return "\n\n".join(distinct)

    @property
    def _calls(self) -> list[dict[str, Any]]:
        calls = list(self.tool_calls or [])
        if self.function_call:
            calls.append(self.function_call)
        return calls


_MESSAGE_FIELDS = frozenset(Message.model_fields)


def tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """With its arguments as an object. A policy may write a call that is not valid, and all of that is kept."""
    fields = {name: value for name, value in _meaningful(call).items() if name not in ("id", "type")}
    if isinstance(fields.get("function"), dict):
        fields |= _meaningful(fields.pop("function"))
    name = fields.pop("name", "")
    arguments = decoded(fields.pop("arguments", {}))
    function = {"name": name, "arguments": arguments, **fields}
    if call.get("id") in _EMPTY:
        return {"type": "function", "function": function}
    return {"id": str(call["id"]), "type": "function", "function": function}


def is_valid_call(call: dict[str, Any]) -> bool:
    name, arguments, *others = call["function"].values()
    return bool(name) and isinstance(name, str) and isinstance(arguments, dict) and not others


def decoded(value: Any) -> Any:
    """What a string spells in JSON. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return check_nesting(json.loads(value), DEPTH_IN_TURN)
    return value


def read_tools(tools: Any) -> Any:
    """Data sets keep the list, or each tool, as JSON in a string."""
    tools = decoded(tools)
    if tools in _EMPTY:
        return None
    if isinstance(tools, list):
        return [_tool(decoded(tool)) for tool in tools]
    return tools


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    tool = _without_nulls(tool)
    fields = {name: value for name, value in tool.items() if name != "type"}
    function = {}
    if isinstance(fields.get("function"), dict):
        function = fields.pop("function")
    function |= fields
    if tool.get("type", "function") != "function" or "name" not in function:
        return tool
    usual_order = {name: function[name] for name in ("name", "description", "parameters") if name in function}
    return {"type": "function", "function": usual_order | function}


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """In a schema, null is a value only as a default or a constant."""
    if not isinstance(value, dict) or depth > MAX_NESTING:
        return value
    kept = (name for name, entry in value.items() if entry is not None or name in ("default", "const"))
    return {name: _without_nulls(value[name], depth + 1) for name in kept}


Tools = Annotated[
    list[dict[str, Any]] | None, BeforeValidator(read_tools, json_schema_input_type=list[dict[str, Any]] | None)
]
