"""A sample on its way to tokens: checked, masked, and in the one shape that rendering needs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rewardserve.data.sample import Prompt, Sample, Steps, as_turns
from rewardserve.errors import ItemError, TooLong
from rewardserve.model.rendering.text import TextEncoder
from rewardserve.model.spec import Spec

Turn = dict[str, Any]

MAX_CHARACTERS = 4_000_000
MAX_STEPS = 50_000


class Step(NamedTuple):
    start: int
    """Where the step starts in the caller's completion."""
    text: str


@dataclass(frozen=True, slots=True)
class Draft:
    prompt: list[Turn]
    replies: list[Turn]
    """The completion. Empty for a prm, which reads `steps`."""
    steps: list[Step]
    separator: str
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]


class Drafter:
    def __init__(self, encoder: TextEncoder, spec: Spec) -> None:
        self._encoder, self._spec = encoder, spec
        self._last: tuple[Prompt | None, list[Turn], int] = None, [], 0

    def draft(self, sample: Sample, separator: str) -> Draft:
        encoder, completion = self._encoder, sample.completion
        texts = completion.steps if isinstance(completion, Steps) else []
        replies = as_turns(separator.join(texts) if isinstance(completion, Steps) else completion, "assistant")
        if not any(turn["role"] == "assistant" for turn in replies):
            raise ItemError("the completion has no assistant message")
        prompt, prompt_size = self._prompt(sample.prompt)
        replies, size = self._masked(replies)
        tools, variables = sample.tools, sample.chat_template_kwargs or {}
        if tools or variables:
            tools, variables = encoder.mask([tools, variables])
            size += _size([tools, variables])
        check_limit(prompt_size + size, MAX_CHARACTERS, "characters")
        steps = _steps(texts, 0, encoder)
        if self._spec.kind == "prm":
            if len(replies) > 1 or replies[0].get("tool_calls") or replies[0].get("reasoning_content"):
                raise ItemError('a prm scores a string, {"steps": [...]} or one assistant message of plain text')
            if not texts:
                pieces = encoder.unmask(replies[0]["content"]).split(separator)
                steps = [step for step in _steps(pieces, len(separator), encoder) if step.text.strip()]
            steps, replies = steps or [Step(0, "")], []
        return Draft(prompt, replies, steps, separator, tools, variables)

    def _prompt(self, given: Prompt) -> tuple[list[Turn], int]:
        """Its masked turns and their size. The completions of one prompt come together, and share its object."""
        last, turns, size = self._last
        if given is not last:
            turns = as_turns(given, "user")
            if self._spec.system is not None and not any(turn["role"] in ("system", "developer") for turn in turns[:1]):
                turns.insert(0, {"role": "system", "content": self._spec.system})
            turns, size = self._masked(turns)
            self._last = given, turns, size
        return turns, size

    def _masked(self, turns: list[Turn]) -> tuple[list[Turn], int]:
        """Most turns are only a role, which is one of ours, and a text."""
        masked, size = [], 0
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
    return sum(map(_size, value)) if isinstance(value, list) else len(str(value))


def _steps(texts: list[str], gap: int, encoder: TextEncoder) -> list[Step]:
    check_limit(len(texts), MAX_STEPS, "steps")
    steps, start = [], 0
    for text in texts:
        steps.append(Step(start, encoder.mask(text)))
        start += len(text) + gap
    return steps
