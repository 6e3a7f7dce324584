"""What rules, judges and combinations share."""

from collections.abc import Iterable
from typing import Any

from rewardserve.rewards.fingerprints import fingerprint
from rewardserve.rewards.protocol import Reward, RewardSettings


class BaseReward(Reward):
    """A reward with no weights of its own. Its fingerprint is that of its settings and of what it is built on."""

    def __init__(self, name: str, settings: RewardSettings, built_on: Iterable[str] = ()) -> None:
        self.name = name
        self.kind = settings.type
        self.settings = settings
        self.fingerprint = fingerprint(settings, *built_on)

    def describe(self) -> dict[str, Any]:
        return {}
