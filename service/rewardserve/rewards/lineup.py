"""What the coordinator tells a front, so that it can build the rewards."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from rewardserve.engine.protocol import LoadedModel
from rewardserve.rewards.protocol import RewardSettings


class Shared(NamedTuple):
    """A reward that runs in the coordinator's process."""

    number: int
    """Never given to another version, so a request stays with the one that it found."""
    fingerprint: str


@dataclass(frozen=True)
class Lineup:
    """All the rewards, or those that a reload renews. Combinations have only their settings."""

    settings: dict[str, RewardSettings]
    models: dict[str, LoadedModel]
    shared: dict[str, Shared]

    def __or__(self, changes: "Lineup") -> "Lineup":
        return Lineup(self.settings | changes.settings, self.models | changes.models, self.shared | changes.shared)

    def only(self, names: Collection[str]) -> "Lineup":
        return Lineup(
            {name: settings for name, settings in self.settings.items() if name in names},
            {name: model for name, model in self.models.items() if name in names},
            {name: shared for name, shared in self.shared.items() if name in names},
        )
