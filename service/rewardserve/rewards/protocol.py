"""What every source of scores looks like from outside, and the part of its config table that all share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from pydantic import Field, FiniteFloat, field_validator

from rewardserve.config import RewardDefaults, ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.engine.protocol import LoadedModel, ModelSource
from rewardserve.errors import ItemError
from rewardserve.model.arrays import Floats

if TYPE_CHECKING:  # A server of rules needs no transformers.
    from rewardserve.rewards.models.reward import ModelReward


@dataclass(frozen=True, slots=True)
class ItemScore:
    value: float
    truncated: bool = False
    detail: dict[str, Any] = field(default_factory=dict)
    flag: str | None = None
    """Why a rule took the completion for wrong without comparing it. From a short fixed list, as it is a label."""
    outputs: Floats | None = None
    """A head's raw [positions, outputs]."""
    clipped: bool = False


def outcome_of(item: ItemScore | ItemError) -> str:
    if isinstance(item, ItemError):
        return item.type
    if item.flag:
        return item.flag
    return "truncated" if item.truncated else "scored"


class PartScores(NamedTuple):
    name: str
    rows: list[int]
    """Which of the request's items it scored."""
    scores: "ScoreBatch"


@dataclass(frozen=True, slots=True)
class ScoreBatch:
    items: list[ItemScore | ItemError]
    input_tokens: int = 0
    computed_tokens: int = 0
    seconds: Mapping[str, float] = field(default_factory=dict)
    """By stage, before the model ran."""
    parts: Sequence[PartScores] = ()
    """For a combination, everything under it."""
    routes: Sequence[str | None] = ()
    """For a route, which way each item went."""


class Reward(Protocol):
    """A bad item is given back as its error. Unless `options.on_error` is "null", it may be raised at once."""

    name: str
    kind: str
    settings: "RewardSettings"
    fingerprint: str

    def describe(self) -> dict[str, Any]:
        """What its entry in `/models` has beyond the above."""

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch: ...


class Router(Protocol):
    """What a reward of the kind "route" has too."""

    parts: Mapping[str, Reward]

    def part_for(self, sample: Sample) -> Reward | None: ...


class RewardSettings(RewardDefaults):
    """Each type's module extends this as `Settings`."""

    type: str = "model"
    default: bool = False
    """Whether requests that name no model go here."""
    mean: FiniteFloat = 0
    std: FiniteFloat = Field(1, gt=0)
    """Scores become (score - mean) / std."""
    clip: tuple[float, float] | None = None
    """The lowest and the highest score, after that."""

    @field_validator("clip")
    @classmethod
    def _check_clip(cls, clip: tuple[float, float] | None) -> tuple[float, float] | None:
        if clip and not clip[0] < clip[1]:
            raise ValueError("should be [lowest, highest]")
        return clip

    def stated_scale(self) -> tuple[object, ...]:
        """What it assumes of the range of its weights' raw scores, if anything."""
        return ()

    def with_scale_of(self, model: LoadedModel) -> Self:
        """With the mean and std that apply to that model's scores."""
        return self

    def part_names(self) -> list[str]:
        return []

    def source(self) -> ModelSource | None:
        """The model that it needs, if any."""
        return None

    def build(self, name: str, model: "ModelReward | None", parts: Mapping[str, Reward]) -> Reward:
        """Given the model and the parts that it asked for."""
        raise NotImplementedError
