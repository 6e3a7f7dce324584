"""What can be set for any judge."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from rewardserve.config import ModelOptions
from rewardserve.engine.protocol import ModelSource
from rewardserve.rewards.protocol import RewardSettings

_USUAL_NAMES = re.compile(r"\{(question|query|problem|input)\}")

# The default limits in tokens, for a judge that answers and for one that reasons first.
SHORT_REPLY = 1024
LONG_REPLY = 16_384


def _from_file(value: Any) -> Any:
    if not (isinstance(value, dict) and value.keys() == {"file"}):
        return value
    try:
        return Path(str(value["file"])).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {value['file']}: {error}") from None


PromptText = Annotated[str, BeforeValidator(_from_file)]
"""The text itself, or {file = "..."}."""


class JudgeSettings(RewardSettings):
    judged: ClassVar[tuple[str, ...]] = ("completion",)
    """What a template must show."""
    weighs: ClassVar[bool] = False
    """Whether its score is the labels' values weighed by their probabilities, and not the verdict's value."""

    template: PromptText
    """What the judge is asked."""
    system: PromptText | None = None
    send: Literal["tagged", "verbatim", "conversation", "raw"] = "tagged"
    """The template with our tags and instruction; as it is; the chat alone; or as it is with no chat template."""
    markers: list[Annotated[str, Field(pattern=r"[<\[]")]] = Field(default_factory=list)
    """Further tags of the judge's format, which a judged text must not spell."""
    labels: dict[str, FiniteFloat] = Field(min_length=2)
    """Each verdict's value."""
    pattern: re.Pattern[str] | None = None
    """Its last match after the judge's reasoning, or that match's first group, is the verdict."""
    thinks: bool = False
    """Whether it is known to reason first. Most that do are found out at their first reply."""
    min_label_share: float = Field(0.05, ge=0, le=1)
    """Where the labels together are less likely than this, the judge meant to write something else."""
    path: str | None = None
    """A language model to run here: a folder or a Hugging Face id."""
    max_length: int | None = Field(None, gt=0)
    url: str | None = Field(None, pattern="^https?://[^@]+$")
    """An OpenAI-compatible endpoint, up to and with /v1."""
    model: str | None = None
    api_key_env: str | None = None
    """The variable that holds the endpoint's key."""
    max_tokens: int | None = Field(None, gt=0)
    extra_body: dict[str, Any] = Field(default_factory=dict)
    concurrency: int = Field(16, gt=0)
    timeout: float = Field(120, gt=0, le=86_400)
    """Seconds for one try."""
    deadline: float = Field(60, ge=0)
    """Seconds, from its first failure, for which a call is tried again."""

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        places = {name: getattr(self, name) for name in ("url", "path", "function") if name in type(self).model_fields}
        chosen = [name for name, place in places.items() if place]
        if len(chosen) != 1:
            raise ValueError(f"give one of {listed(list(places))}")
        if self.url and not self.model:
            raise ValueError("with url, model must name the endpoint's model")
        if self.send == "raw" and (not self.path or self.system is not None):
            raise ValueError('send = "raw" is for a judge with a path, and its template holds any system message')
        return self

    @model_validator(mode="after")
    def _check_question(self) -> Self:
        has_own_template = "template" in self.model_fields_set
        if self.send == "conversation" and (has_own_template or len(self.judged) > 1):
            raise ValueError('send = "conversation" shows one completion, and takes no template')
        if self.send in ("verbatim", "raw") and not has_own_template:
            raise ValueError(f'send = "{self.send}" needs a template')
        lacking = [name for name in self.judged if f"{{{name}}}" not in self.template]
        if lacking:
            raise ValueError(f"template lacks {{{lacking[0]}}}")
        misnamed = _USUAL_NAMES.search(self.template)
        if misnamed and "{prompt}" not in self.template:
            raise ValueError(f"template has {misnamed[0]}, which is not filled in; write {{prompt}} for it")
        if len({label.strip().casefold() for label in self.labels} - {""}) < len(self.labels):
            raise ValueError("labels must differ by more than letter case, and none may be blank")
        return self

    @property
    def answers_at_once(self) -> bool:
        """Whether its verdict is looked for at the start of its reply."""
        return self.pattern is None and not self.thinks and (self.weighs or bool(self.path))

    @property
    def gives_number(self) -> bool:
        """Whether the verdict is its own value."""
        return False

    def source(self) -> ModelSource | None:
        if not self.path:
            return None
        return ModelSource(self.path, ModelOptions(max_length=self.max_length), choices=tuple(self.labels))


def listed(choices: list[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"
