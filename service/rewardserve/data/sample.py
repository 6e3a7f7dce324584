"""One prompt and one completion, as callers and training files give them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, Tag

from rewardserve.config import Strict
from rewardserve.data.channels import with_channels_read
from rewardserve.data.inline import spelt_out, with_reasoning
from rewardserve.data.messages import Message, Text, Turn, either
from rewardserve.data.parts import Parts, split_turn, with_opening, without_reasoning
from rewardserve.errors import InvalidText

_SURROGATE = re.compile("[\ud800-\udfff]")


def valid_text(text: str) -> str:
    if text.isascii():
        return text
    surrogate = _SURROGATE.search(text)
    if surrogate:
        raise InvalidText(f"the text has a lone surrogate, {surrogate[0]!a}, at character {surrogate.start()}")
    return text


class Steps(Strict):
    steps: list[str]


Messages = Annotated[list[Message], Field(max_length=10_000), Tag("<list>")]
Prompt = Annotated[Text | Messages, either("a string or a list of messages")]
Completion = Annotated[
    Text | Messages | Annotated[Steps, Tag("<object>")],
    either('a string, a list of messages or {"steps": [...]}'),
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
    think_opened: bool | None = None
    """Whether the completion lacks a <think> that the policy's template opened. None leaves that to the options."""
    drop_reasoning: bool = False

    @property
    def question(self) -> str:
        """The prompt's last user turn."""
        if isinstance(self.prompt, str):
            return self.prompt
        return next((message.text for message in reversed(self.prompt) if message.role == "user"), "")

    @property
    def replies(self) -> list[Turn]:
        """The completion, as turns."""
        completion = self.completion
        if isinstance(completion, Steps):
            return as_turns("\n\n".join(completion.steps), "assistant")
        turns = as_turns(completion, "assistant")
        if not self.think_opened:
            return turns
        places = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
        for place in places:
            turn = turns[place]
            if "reasoning_content" not in turn:
                is_raw = isinstance(completion, str) or not completion[place].was_parsed
                content = with_opening(turn["content"], may_be_cut_off=is_raw and place == places[-1])
                turns[place] = turn | {"content": content}
        return turns

    def shown(self, turns: list[Turn]) -> list[Turn]:
        """Its prompt's or its completion's turns, as a model or a judge gets them."""
        if self.drop_reasoning:
            return [without_reasoning(turn) for turn in turns]
        return turns

    @property
    def text(self) -> str:
        """The reasoning and the text of all the assistant's turns."""
        return "\n\n".join(with_reasoning(turn) for turn in self.replies if turn["role"] == "assistant")

    @property
    def last_turn(self) -> Turn:
        """The assistant's last, or an empty one."""
        for turn in reversed(self.replies):
            if turn["role"] == "assistant":
                return turn
        return {"content": ""}

    @property
    def parts(self) -> Parts:
        return split_turn(self.last_turn)

    @property
    def written(self) -> str:
        """All that the assistant wrote, with its tool calls."""
        if self.as_sent is not None:
            return self.as_sent
        return _written(self.replies)

    @property
    def length(self) -> int | None:
        """The completion's characters. None for rendered text, which does not show where that begins."""
        if self.verbatim:
            return None
        if self.as_sent is None and isinstance(self.completion, str):  # The usual case, at a tenth of the cost.
            return len(self.completion)
        return len(self.written)

    @property
    def written_as_shown(self) -> str:
        if self.drop_reasoning:
            return _written(self.shown(self.replies))
        return self.written

    @property
    def empty(self) -> bool:
        return not (self.verbatim or self.written_as_shown.strip())


def _written(turns: list[Turn]) -> str:
    return "\n\n".join(spelt_out(turn) for turn in turns if turn["role"] == "assistant")


def common_start[T](one: Sequence[T], other: Sequence[T]) -> int:
    """How many characters, or turns, both start with."""
    for place, (a, b) in enumerate(zip(one, other, strict=False)):
        if a != b:
            return place
    return min(len(one), len(other))


def prompt_key(sample: Sample) -> str:
    """What "the same prompt" means everywhere: the same turns and tools, however they are spelt."""
    turns = [(turn["role"], spelt_out(turn)) for turn in as_turns(sample.prompt, "user")]
    return repr((turns, sample.tools))


def task_key(sample: Sample) -> bytes:
    """16 bytes, which are equal for the rows of a file whose completions compete."""
    task = (prompt_key(sample), sample.chat_template_kwargs or None, sample.reference or None)
    return hashlib.sha256(ascii(task).encode()).digest()[:16]


def prompt_groups(samples: Sequence[Sample]) -> list[list[int]]:
    """The indices of each prompt's samples."""
    keys: dict[tuple[int, int], str] = {}  # The completions of one prompt share its object.
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        identity = (id(sample.prompt), id(sample.tools))
        if identity not in keys:
            keys[identity] = prompt_key(sample)
        groups[keys[identity]].append(index)
    return list(groups.values())


def as_turns(side: Prompt, role: str) -> list[Turn]:
    """A string is one turn by `role`."""
    turns = [{"role": role, "content": side}] if isinstance(side, str) else [message.turn for message in side]
    return [with_channels_read(turn) if turn["role"] == "assistant" else turn for turn in turns]


def completion_start(messages: list[Message]) -> int:
    """In a whole conversation: at the last message, or at the first call since the user last spoke."""
    start = len(messages) - 1
    for place in reversed(range(start)):
        if messages[place].role == "user":
            break
        if "tool_calls" in messages[place].turn:
            start = place
    return start
