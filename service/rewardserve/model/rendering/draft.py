"""A sample on its way to tokens: checked, masked, and in the one shape that rendering needs."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rewardserve.data.inline import result_text, with_calls, with_reasoning_inline
from rewardserve.data.messages import INSTRUCTING, Turn
from rewardserve.data.sample import Prompt, Sample, Steps, as_turns
from rewardserve.errors import ItemError, TooLong
from rewardserve.model.rendering.origins import Origin, origins_of
from rewardserve.model.rendering.reference import reference_text
from rewardserve.model.rendering.text import TextEncoder
from rewardserve.model.spec import Spec

MAX_CHARACTERS = 4_000_000
MAX_STEPS = 50_000


class Step(NamedTuple):
    """`start` and `end` are places in the caller's completion."""

    start: int
    end: int
    text: str


@dataclass(frozen=True, slots=True)
class Draft:
    """Reasoning is inline, however it came, so that it has one spelling and can be cut as any other text."""

    prompt: list[Turn]
    replies: list[Turn]
    """The completion. Empty for a prm, which reads `steps`."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    separator: str = ""
    origins: list[Origin] = field(default_factory=list)
    """For a model that gives offsets: one for each of the assistant's turns."""
    reference: str = ""
    """For a model that compares the completion with it."""


class Drafter:
    def __init__(self, encoder: TextEncoder, spec: Spec) -> None:
        self._encoder = encoder
        self._spec = spec
        self._last: tuple[Prompt | None, bool, list[Turn], int] = None, False, [], 0

    def draft(self, sample: Sample, separator: str) -> Draft:
        step_texts = []
        if isinstance(sample.completion, Steps):
            step_texts = sample.completion.steps
            sample = replace(sample, completion=separator.join(step_texts), think_opened=False)
        unmasked = _inlined(sample.shown(sample.replies))
        if not any(turn["role"] == "assistant" for turn in unmasked):
            raise ItemError("the completion has no assistant message")
        prompt, prompt_size = self._prompt(sample)
        replies, size = self._masked(unmasked)
        tools = sample.tools
        variables = sample.chat_template_kwargs or {}
        if tools or variables:
            tools, variables = self._encoder.mask([tools, variables])
            size += _size([tools, variables])
        reference = ""
        if self._spec.rendering == "reference":
            reference = self._encoder.mask(reference_text(sample))
        check_limit(prompt_size + size + len(reference), MAX_CHARACTERS, "characters")

        steps = self._given_steps(step_texts)
        origins = []
        if self._spec.kind != "bt":
            origins = origins_of(sample, unmasked)
        if self._spec.kind == "prm":
            steps = steps or self._split_steps(unmasked, origins, separator) or [Step(0, 0, "")]
            replies = []
        return Draft(prompt, replies, tools, variables, steps, separator, origins, reference)

    def _given_steps(self, texts: list[str]) -> list[Step]:
        check_limit(len(texts), MAX_STEPS, "steps")
        steps = []
        start = 0
        for text in texts:
            steps.append(Step(start, start + len(text), self._encoder.mask(text)))
            start += len(text)
        return steps

    def _split_steps(self, turns: list[Turn], origins: list[Origin], separator: str) -> list[Step]:
        """A call is part of its turn's last step, and so are its results."""
        steps: list[tuple[int, int, list[str]]] = []
        remaining = iter(origins)
        for turn in turns:
            if turn["role"] == "tool" and steps:
                _, _, texts = steps[-1]
                texts.append(result_text(turn["content"]))
                continue
            if turn["role"] != "assistant":
                raise ItemError(f"a prm scores the assistant's steps, and the completion has a {turn['role']} turn")
            origin = next(remaining)
            pieces = turn["content"].split(separator)
            check_limit(len(steps) + len(pieces), MAX_STEPS, "steps")
            pieces[-1] = with_calls(pieces[-1], turn.get("tool_calls", []))
            start = 0
            for piece in pieces:
                if piece.strip():
                    steps.append((origin.place(start), origin.place(start + len(piece)), [piece]))
                start += len(piece) + len(separator)
        return [Step(start, end, self._encoder.mask("\n".join(texts))) for start, end, texts in steps]

    def _prompt(self, sample: Sample) -> tuple[list[Turn], int]:
        """Its masked turns and their size. The completions of one prompt come together, and share its object."""
        last, dropped, turns, size = self._last
        if sample.prompt is not last or sample.drop_reasoning != dropped:
            turns = _inlined(sample.shown(as_turns(sample.prompt, "user")))
            if self._spec.system is not None and not any(turn["role"] in INSTRUCTING for turn in turns[:1]):
                turns.insert(0, {"role": "system", "content": self._spec.system})
            turns, size = self._masked(turns)
            self._last = sample.prompt, sample.drop_reasoning, turns, size
        return turns, size

    def _masked(self, turns: list[Turn]) -> tuple[list[Turn], int]:
        """Most turns are only a role, which is one of ours, and a text."""
        masked = []
        size = 0
        for turn in turns:
            if len(turn) == 2:
                masked.append({"role": turn["role"], "content": self._encoder.mask(turn["content"])})
                size += len(turn["content"])
            else:
                masked.append(self._encoder.mask(turn, depth=2))
                size += _size(turn)
        return masked, size


def check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise TooLong(f"it has {count} {unit}, and the limit is {limit}")


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return _size([*value, *value.values()])
    if isinstance(value, list):
        return sum(map(_size, value))
    return len(str(value))


def _inlined(turns: list[Turn]) -> list[Turn]:
    return [with_reasoning_inline(turn) if "reasoning_content" in turn else turn for turn in turns]
