"""Several rewards' verdict on the same thing. The cautious ways make it harder to exploit any one of them."""

import statistics
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from rewardserve.rewards.combinations.combination import Combination
from rewardserve.rewards.protocol import Reward, RewardSettings


class Settings(RewardSettings):
    members: list[str] = Field(min_length=2)
    combine: Literal["mean", "min"] = "mean"
    spread_penalty: FiniteFloat = Field(0, ge=0)
    """This many of the members' standard deviations (of the population) come off their mean."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.members)) < len(self.members):
            raise ValueError("members names a reward twice")
        if self.spread_penalty and self.combine != "mean":
            raise ValueError("spread_penalty goes with the mean")
        return self

    def part_names(self) -> list[str]:
        return self.members

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        if self.combine == "min":
            return Combination(name, self, parts, min)
        return Combination(name, self, parts, self._cautious_mean)

    def _cautious_mean(self, scores: list[float]) -> float:
        mean = statistics.fmean(scores)
        if not self.spread_penalty:
            return mean
        return mean - self.spread_penalty * statistics.pstdev(scores)
