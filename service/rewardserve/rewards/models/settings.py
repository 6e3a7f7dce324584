"""A reward model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from rewardserve.config import ModelOptions
from rewardserve.errors import SetupError
from rewardserve.rewards.protocol import Reward, RewardSettings

if TYPE_CHECKING:
    from rewardserve.model.checkpoint import Checkpoint
    from rewardserve.rewards.models.reward import ModelReward


class Settings(RewardSettings, ModelOptions):
    path: str
    """A folder or a Hugging Face id."""
    backbone: str | None = None
    """Where the model under a head or an adapter is now, if it has moved."""

    def checkpoint(self) -> "Checkpoint":
        from rewardserve.model.formats import read_checkpoint  # Late, so that a bad setting need not wait for torch.

        checkpoint = read_checkpoint(self.path, self, self.backbone)
        if self.standardize and (self.mean, self.std) != (0, 1):
            raise SetupError("give standardize, or mean and std, not both")
        if self.standardize and not (checkpoint.moments and checkpoint.moments[1] > 0):
            raise SetupError(f"standardize: {self.path} records no mean and std; state them as mean and std")
        return checkpoint

    def build(self, name: str, model: "ModelReward | None", parts: Mapping[str, Reward]) -> Reward:
        assert model
        if not self.standardize:
            return model
        mean, std = model.facts["moments"]
        return replace(model, settings=self.model_copy(update={"mean": mean, "std": std}))
