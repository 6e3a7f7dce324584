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
        masked = encoder.mask([replies, sample.tools, sample.chat_template_kwargs or {}])
        check_limit(prompt_size + _size(masked), MAX_CHARACTERS, "characters")
        replies, tools, variables = masked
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
            turns = self._encoder.mask(turns, depth=1)
            self._last = given, turns, (size := _size(turns))
        return turns, size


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
