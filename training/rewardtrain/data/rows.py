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
        indices = range(len(self.completions))
        for better, worse in self.pairs or []:
            if better == worse or better not in indices or worse not in indices:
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
        completion = self.completions[0] if self.completions else ""
        return Sample(self.prompt, completion)

    @property
    def is_judged(self) -> bool:
        judgements = (self.pairs, self.ratings, self.label, self.labels)
        return bool(self.attributes) or any(judgement is not None for judgement in judgements)

    @property
    def has_neutral(self) -> bool:
        return any(label in (-1, "neutral") for labels in self.labels or [] for label in labels)

    @property
    def is_plain(self) -> bool:
        """With no reasoning, tools or developer's turn."""
        turns = as_turns(self.prompt, "user") + [turn for sample in self.samples() for turn in sample.replies]
        return not self.tools and all(map(_is_plain_turn, turns))

    def samples(self) -> list[Sample]:
        completions = self.completions or [""]
        return [Sample(self.prompt, completion, self.tools, self.chat_template_kwargs) for completion in completions]

    def preferences(self) -> list[tuple[int, int]]:
        """(better, worse). A tie makes no pair."""
        if self.pairs is not None:
            return self.pairs
        grades = self._grades()
        return [(a, b) for a, b in permutations(grades, 2) if grades[a] > grades[b]]

    def ties(self) -> list[tuple[int, int]]:
        if self.pairs is not None:
            return self.tied
        grades = self._grades()
        return [(a, b) for a, b in combinations(grades, 2) if grades[a] == grades[b]]

    def line_of(self, completion: int) -> int:
        return self.lines[completion] if self.lines else self.line

    def _grades(self) -> dict[int, float]:
        """By its index, the rating or else the label of each completion that has one."""
        grades = self.ratings or self.label or []
        return {index: grade for index, grade in enumerate(grades) if grade is not None}


def _is_plain_turn(turn: dict[str, Any]) -> bool:
    has_only_role_and_content = len(turn) == 2
    return has_only_role_and_content and turn["role"] not in ("developer", "tool") and "think>" not in turn["content"]


def first_question(sample: Sample) -> str:
    """The first user turn, whatever its case and spacing. Conversations that go on from it are no new prompt."""
    turns = as_turns(sample.prompt, "user")
    first = next((turn["content"] for turn in turns if turn["role"] == "user"), "") or sample.text
    return " ".join(first.casefold().split())


def place_of(sample: Sample) -> float:
    """From 0 to 1, by its question alone. Those below a share are held out, in every run and across files."""
    digest = hashlib.sha256(ascii(first_question(sample)).encode()).digest()
    return int.from_bytes(digest[:8]) / 2**64


def step_target(label: StepLabel, three_valued: bool) -> tuple[float, float, float]:
    """The shares of wrong, neutral and correct."""
    if label == "neutral" or (three_valued and label == 0 and label is not False):
        return 0, 1, 0
    if label == "wrong":
        return 1.0, 0, 0.0
    if label == "correct":
        return 0.0, 0, 1.0
    share = max(0.0, label or 0)  # -1 means wrong.
    return 1 - share, 0, share
