"""What a checkpoint's weights cannot say: its kind, and how its input is rendered."""

from typing import Self

from pydantic import FiniteFloat, model_validator

from rewardserve.config import Kind, Rendering, Strict
from rewardserve.wire import StepClass


class Spec(Strict):
    """The fields that users can state are described in `config.Recipe`."""

    kind: Kind
    rendering: Rendering
    add_bos: bool = False
    pad_token_id: int | None = None
    """A bt score is read at the last token that is not this one, as in transformers' classifiers."""
    system: str | None = None
    ending: str | None = None
    strip_newlines: bool = False
    classes: tuple[StepClass, ...] = ()
    labels: tuple[str, str] | None = None
    """For a bt with two classes: the checkpoint's own names for them."""
    step_separator: str = "\n\n"
    step_opener: str = ""
    step_marker: str | None = None
    step_joiner: str = ""
    encode_apart: bool = True
    objectives: tuple[str, ...] = ()
    """For a bt that mixes several. Its head gives their values."""
    objective_weights: tuple[FiniteFloat, ...] = ()
    """Without them, the head also gives each objective's adjusted value, and its weight for this prompt."""
    gate_reads_prompt: bool = True
    """Whether those weights are read at the prompt's end, or where the values are."""
    choices: tuple[str, ...] = ()
    """For a language model that is asked a question: its labels. It is read where it would reply."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind != "bt" and (self.ending is not None or self.strip_newlines):
            raise ValueError(f"ending and strip_newlines are for a bt, and this is a {self.kind}")
        if self.objective_weights and len(self.objective_weights) != len(self.objectives):
            raise ValueError("there must be one of objective_weights for each of objectives")
        if self.labels and (self.kind != "bt" or not self.classes):
            raise ValueError("labels are for a bt with classes")
        if self.system is not None and self.rendering not in ("chat", "turns"):
            raise ValueError("system needs a chat template")
        if self.kind != "bt" and self.rendering in ("completion", "reference"):
            raise ValueError(f"rendering as {self.rendering} is for a bt")
        if self.kind != "prm":
            if self.step_marker is not None or self.step_opener or self.step_joiner:
                raise ValueError(f"step_marker, _opener and _joiner are for a prm, not a {self.kind}")
            if self.classes and (self.kind != "bt" or self.objectives or sorted(self.classes) != ["correct", "wrong"]):
                raise ValueError("classes are for a prm, or for a bt whose two labels are wrong and correct")
            if self.rendering == "turns":
                raise ValueError("rendering as turns is for a prm")
        elif sorted(self.classes) not in (["correct", "wrong"], ["correct", "neutral", "wrong"]):
            raise ValueError("a prm's classes are wrong and correct, and perhaps neutral, each once")
        elif self.step_marker is None:
            raise ValueError("a prm needs a step_marker")
        elif self.rendering == "pair":
            raise ValueError("a prm's rendering is chat, plain or turns")
        return self

    @property
    def is_gated(self) -> bool:
        return bool(self.objectives) and not self.objective_weights

    @property
    def outputs(self) -> int:
        """How many numbers the head gives at a position."""
        if self.kind == "prm":
            return len(self.classes)
        if self.is_gated:
            return 3 * len(self.objectives)  # Each one's value, adjusted value and weight.
        return len(self.objectives) or 1
