"""One prompt, its completions, and whatever is known of them."""

import hashlib
from itertools import combinations, permutations
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, StrictBool, model_validator

from rewardserve.data.messages import Tools
from rewardserve.data.sample import Completion, Prompt, Sample, Steps, as_turns
from rewardserve.wire import StepClass

StepLabel = StrictBool | Annotated[float, Field(ge=0, le=1)] | Literal[-1] | StepClass | None
"""A share is a soft label, and null is a step that nobody judged. 0 is neutral in data that has a -1."""


class Row(BaseModel):
    line: int
    prompt: Prompt
    completions: list[Completion] = Field(max_length=4096)
    tools: Tools = None
    chat_template_kwargs: dict[str, Any] | None = None
    reference: Any = None
    ratings: list[FiniteFloat | None] | None = None
    """Higher is better."""
    pairs: list[tuple[int, int]] | None = None
    """(better, worse), where preferences were given as such."""
    tied: list[tuple[int, int]] = []
    """Beside those, the pairs that were judged equal."""
    attributes: dict[str, list[FiniteFloat | None]] = {}
    """For each objective, the completions' ratings."""
    margin: FiniteFloat | None = None
    label: list[bool] | None = None
    """Whether each completion is correct."""
    labels: list[list[StepLabel]] | None = None
    """For each completion's steps."""
    first_wrong: int | None = None
    """As in ProcessBench: -1 if no step is."""
    styled: bool = False
    """As in RM-Bench: three styles of the chosen answer, and then three of the rejected."""
    id: str | None = None
    subset: str | None = None
    lone: bool = False
    """Whether it has one answer, to be compared with those that other rows give to its prompt."""
    lines: list[int] = []
    """For one that was joined from such rows, each completion's."""

    @model_validator(mode="after")
    def _check_aligned(self) -> Self:
        for name, values in (("ratings", self.ratings), ("labels", self.label), *self.attributes.items()):
            if values is not None and len(values) != len(self.completions):
                raise ValueError(f"{len(self.completions)} completions have {len(values)} {name}")
        if any(a == b or not 0 <= min(a, b) <= max(a, b) < len(self.completions) for a, b in self.pairs or []):
            raise ValueError("each of pairs must be the indices of two completions, the better first")
        for completion, labels in zip(self.completions, self.labels or [], strict=False):
            if isinstance(completion, Steps) and len(labels) != len(completion.steps):
                raise ValueError(f"{len(completion.steps)} completions have {len(labels)} labels")
        return self

    @property
    def question(self) -> str:
        return first_question(self._first_sample)

    @property
    def place(self) -> float:
        return place_of(self._first_sample)

    @property
    def _first_sample(self) -> Sample:
        return Sample(self.prompt, self.completions[0] if self.completions else "")

    @property
    def is_judged(self) -> bool:
        return bool(self.attributes) or (self.pairs, self.ratings, self.label, self.labels) != (None,) * 4

    @property
    def has_neutral(self) -> bool:
        return any(label in (-1, "neutral") for labels in self.labels or [] for label in labels)

    @property
    def is_plain(self) -> bool:
        """With no reasoning, tools or developer's turn."""
        turns = as_turns(self.prompt, "user") + [turn for sample in self.samples() for turn in sample.replies]
        return not self.tools and all(
            len(turn) == 2 and turn["role"] not in ("developer", "tool") and "think>" not in turn["content"]
            for turn in turns
        )

    def samples(self) -> list[Sample]:
        return [Sample(self.prompt, each, self.tools, self.chat_template_kwargs) for each in self.completions or [""]]

    def preferences(self) -> list[tuple[int, int]]:
        """(better, worse). A tie makes no pair."""
        if self.pairs is not None:
            return self.pairs
        values = self._values()
        return [(a, b) for a, b in permutations(values, 2) if values[a] > values[b]]

    def ties(self) -> list[tuple[int, int]]:
        if self.pairs is not None:
            return self.tied
        values = self._values()
        return [(a, b) for a, b in combinations(values, 2) if values[a] == values[b]]

    def line_of(self, completion: int) -> int:
        return self.lines[completion] if self.lines else self.line

    def _values(self) -> dict[int, float]:
        return {n: value for n, value in enumerate(self.ratings or self.label or []) if value is not None}


def first_question(sample: Sample) -> str:
    """The first user turn, whatever its case and spacing. Conversations that go on from it are no new prompt."""
    turns = as_turns(sample.prompt, "user")
    first = next((turn["content"] for turn in turns if turn["role"] == "user"), "") or sample.text
    return " ".join(first.casefold().split())


def place_of(sample: Sample) -> float:
    """From 0 to 1, by its question alone. Those below a share are held out, in every run and across files."""
    return int.from_bytes(hashlib.sha256(ascii(first_question(sample)).encode()).digest()[:8]) / 2**64


def step_target(label: StepLabel, three_valued: bool) -> tuple[float, float, float]:
    """The shares of wrong, neutral and correct."""
    if label == "neutral" or (three_valued and label == 0 and label is not False):
        return 0, 1, 0
    share = {"wrong": 0.0, "correct": 1.0}[label] if isinstance(label, str) else max(0.0, label or 0)
    return 1 - share, 0, share
