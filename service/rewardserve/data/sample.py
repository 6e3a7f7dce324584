"""One prompt and one completion, as callers and training files give them."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Discriminator, Field, Tag

from rewardserve.config import Strict
from rewardserve.data.parts import Parts, split_turn
from rewardserve.errors import InvalidText

T = TypeVar("T")

MAX_NESTING = 64
_SURROGATE = re.compile("[\ud800-\udfff]")


def _shape(value: object) -> str:
    """Picks a union's branch by the JSON type, so that an error speaks of that branch alone."""
    if isinstance(value, str):
        return "<text>"
    if isinstance(value, list):
        return "<list>"
    return "<object>" if isinstance(value, dict | Steps) else "<other>"


def _either(expected: str) -> Discriminator:
    return Discriminator(_shape, custom_error_type="shape", custom_error_message=f"should be {expected}")


class TextPart(Strict):
    type: Literal["text"]
    text: str


Text = Annotated[str, Tag("<text>")]
Content = Annotated[Text | Annotated[list[TextPart], Tag("<list>")], _either("a string or text parts")]


class Message(Strict):
    """An OpenAI-style message."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


def valid_text(text: str) -> str:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise InvalidText(f"the text has a lone surrogate, {found[0]!a}, at character {found.start()}")
    return text


def check_nesting(value: T, depth: int = 0) -> T:
    if isinstance(value, list | dict):
        if depth >= MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        for entry in value.values() if isinstance(value, dict) else value:
            check_nesting(entry, depth + 1)
    return value


class Steps(Strict):
    steps: list[str]


Messages = Annotated[list[Message], Field(max_length=10_000), Tag("<list>")]
Prompt = Annotated[Text | Messages, _either("a string or a list of messages")]
Completion = Annotated[
    Text | Messages | Annotated[Steps, Tag("<object>")],
    _either('a string, a list of messages or {"steps": [...]}'),
]


@dataclass(frozen=True, slots=True)
class Verbatim:
    """A model's input as a compatibility route received it. Its control tokens are honoured."""

    content: str | list[int]
    add_special_tokens: bool = True


@dataclass(frozen=True, slots=True)
class Sample:
    prompt: Prompt
    completion: Completion
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reference: Any = None
    metadata: Any = None
    verbatim: Verbatim | None = None
    """What a model reads, in place of the prompt and the completion."""
    every_token: bool = False
    """Whether a head that scores tokens is read at the prompt's too."""
    as_sent: str | None = None
    """The completion's one text, where its turns were read from that. The policy may have spelt them all."""

    @property
    def question(self) -> str:
        """The prompt's last user turn."""
        if isinstance(self.prompt, str):
            return self.prompt
        return next((_text(message) for message in reversed(self.prompt) if message.role == "user"), "")

    @property
    def replies(self) -> list[dict[str, Any]]:
        """The completion, as turns."""
        given = self.completion
        return as_turns("\n\n".join(given.steps) if isinstance(given, Steps) else given, "assistant")

    @property
    def text(self) -> str:
        """The reasoning and the text of all the assistant's turns."""
        return "\n\n".join(with_reasoning(turn) for turn in self.replies if turn["role"] == "assistant")

    @property
    def last_turn(self) -> dict[str, Any]:
        """The assistant's last, or an empty one."""
        if isinstance(self.completion, str):
            return {"content": self.completion}
        return next((turn for turn in reversed(self.replies) if turn["role"] == "assistant"), {"content": ""})

    @property
    def parts(self) -> Parts:
        turn = self.last_turn
        return split_turn(turn["content"], turn.get("reasoning_content", ""))

    @property
    def written(self) -> str:
        """All that the assistant wrote, with its tool calls."""
        if self.as_sent is not None:
            return self.as_sent
        return "\n\n".join(spelt_out(turn) for turn in self.replies if turn["role"] == "assistant")

    @property
    def empty(self) -> bool:
        return not (self.verbatim or self.written.strip())


def common_start(one: Sequence[T], other: Sequence[T]) -> int:
    """How many characters, or turns, both start with."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def prompt_key(sample: Sample) -> str:
    """Equal for samples of one prompt. A string and the one user message that it stands for are the same."""
    return repr((as_turns(sample.prompt, "user"), sample.tools))


def prompt_groups(samples: Sequence[Sample]) -> list[list[int]]:
    """The indices of each prompt's samples."""
    names: dict[tuple[int, int], str] = {}  # The completions of one prompt share its object.
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        if (key := (id(sample.prompt), id(sample.tools))) not in names:
            names[key] = prompt_key(sample)
        groups[names[key]].append(index)
    return list(groups.values())


def as_turns(side: Prompt, role: str) -> list[dict[str, Any]]:
    """Messages as chat templates take them, with string content. A string is one turn by `role`."""
    if isinstance(side, str):
        return [{"role": role, "content": side}]
    return [{**message.model_dump(exclude_none=True), "content": _text(message)} for message in side]


def spelt_out(turn: dict[str, Any]) -> str:
    """A turn as one text. What came apart from its content is put back in the tags that policies write."""
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.get("tool_calls", []))
    return with_reasoning(turn) + "".join(f"<tool_call>{call}</tool_call>" for call in calls)


def with_reasoning(turn: dict[str, Any]) -> str:
    reasoning, content = turn.get("reasoning_content"), str(turn["content"])
    return f"<think>{reasoning}</think>{content}" if reasoning else content


def _text(message: Message) -> str:
    if isinstance(message.content, list):
        return "".join(part.text for part in message.content)
    return message.content or ""
