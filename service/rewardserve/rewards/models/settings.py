"""A reward model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from pydantic import Field, FiniteFloat, model_validator

from rewardserve.config import ModelOptions
from rewardserve.engine.protocol import LoadedModel, ModelSource
from rewardserve.errors import SetupError
from rewardserve.model.scores import default_aggregate
from rewardserve.rewards.protocol import Reward, RewardSettings

if TYPE_CHECKING:
    from rewardserve.rewards.models.reward import ModelReward


class Settings(RewardSettings, ModelOptions):
    path: str
    """A folder or a Hugging Face id."""
    backbone: str | None = None
    """Where the model under a head or an adapter is now, if it has moved."""
    objectives: dict[str, FiniteFloat] | None = Field(None, min_length=1)
    """For a checkpoint with several: the weights of those that make the score, in place of its own."""

    @model_validator(mode="after")
    def _check_one_scale(self) -> Self:
        if self.standardize and (self.mean, self.std) != (0, 1):
            raise ValueError("give standardize, or mean and std, not both")
        return self

    def stated_scale(self) -> tuple[object, ...]:
        stated = self.mean, self.std, self.clip, self.failure_score
        if self.standardize or stated == (0, 1, None, None):
            return ()
        return stated

    def source(self) -> ModelSource:
        options = ModelOptions(**self.model_dump(include=set(ModelOptions.model_fields)))
        return ModelSource(self.path, options, self.backbone)

    def with_scale_of(self, model: LoadedModel) -> Self:
        """A calibration applies by default. The mean and std that another trainer has recorded must be asked for."""
        stored = model.calibration
        if stored and stored.moments and self.model_fields_set.isdisjoint({"mean", "std"}):
            if self.objectives or (self.aggregate or default_aggregate(model.spec)) != stored.aggregate:
                raise SetupError(
                    f"{self.path} was calibrated with the aggregate {stored.aggregate} and its own objectives; "
                    "calibrate it again, or state mean and std, or set standardize = false"
                )
        elif not (self.standardize and "moments" in model.facts):
            return self
        mean, std = model.facts["moments"]
        return self.model_copy(update={"mean": mean, "std": std})

    def build(self, name: str, model: "ModelReward | None", parts: Mapping[str, Reward]) -> Reward:
        assert model
        if self.objectives:
            model.weigh(self.objectives)
        model.settings = self.with_scale_of(model.loaded)
        return model
