"""A weighted sum of other rewards."""

from collections.abc import Mapping
from operator import mul

from pydantic import Field, FiniteFloat

from rewardserve.rewards.combinations.combination import Combination
from rewardserve.rewards.protocol import Reward, RewardSettings


class Settings(RewardSettings):
    weights: dict[str, FiniteFloat] = Field(min_length=1)

    def part_names(self) -> list[str]:
        return list(self.weights)

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return Combination(name, self, parts, lambda scores: sum(map(mul, self.weights.values(), scores)))
