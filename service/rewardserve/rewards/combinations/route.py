"""For a data set that mixes tasks: each item goes to the one part that a key of its metadata names."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from pydantic import Field, field_validator

from rewardserve.data.messages import decoded
from rewardserve.data.sample import Sample
from rewardserve.errors import ItemError, UnknownRoute
from rewardserve.rewards.combinations.combination import Combination, Results
from rewardserve.rewards.protocol import ItemScore, Reward, RewardSettings, ScoreBatch

_OTHERWISE = "otherwise"


class Settings(RewardSettings):
    by: str = Field(min_length=1)
    """A key of the item's metadata."""
    routes: dict[str, str] = Field(min_length=1)
    """The reward for each of its values."""
    otherwise: str | None = None
    """The reward for any other value, and for none. Without it, such an item is an error."""

    @field_validator("routes")
    @classmethod
    def _check_keys(cls, routes: dict[str, str]) -> dict[str, str]:
        """A key is a metric's label, and to Prometheus an empty label is none."""
        if "" in routes:
            raise ValueError("a key may not be empty; use `otherwise` for items with an empty value")
        return routes

    def part_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.routes.values(), self.otherwise])))

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return _Route(name, self, parts)


class _Route(Combination):
    def __init__(self, name: str, settings: Settings, parts: Mapping[str, Reward]) -> None:
        super().__init__(name, settings, parts, itemgetter(0))
        self._by = settings.by
        self._routes = settings.routes
        self._otherwise = settings.otherwise
        self._loose_routes = {_loose(route): route for route in settings.routes}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"by": self._by}

    def part_for(self, sample: Sample) -> Reward | None:
        _, part = self._route_and_part(sample)
        return self.parts.get(part or "")

    def share_out(self, samples: Sequence[Sample], rows: list[int]) -> Mapping[str, list[int]]:
        shares = defaultdict(list)
        for row in rows:
            _, part = self._route_and_part(samples[row])
            if part:
                shares[part].append(row)
        return shares

    def gather(self, samples: Sequence[Sample], rows: list[int], results: Results) -> ScoreBatch:
        items: list[ItemScore | ItemError] = []
        routes = []
        for row in rows:
            route, part = self._route_and_part(samples[row])
            item = self.combined({part: results[part][row]}) if part else self._unknown(samples[row])
            if isinstance(item, ItemScore):
                item.detail["route"] = route
            items.append(item)
            routes.append(route)
        return ScoreBatch(items, routes=routes)

    def _route_and_part(self, sample: Sample) -> tuple[str | None, str | None]:
        """A route is a metric's label, so it is always one that the config names."""
        value = self._value(sample)
        if value is not None:
            if value in self._routes:
                return value, self._routes[value]
            route = self._loose_routes.get(_loose(value))
            if route:
                return route, self._routes[route]
        if self._otherwise:
            return _OTHERWISE, self._otherwise
        return None, None

    def _value(self, sample: Sample) -> str | None:
        metadata = decoded(sample.metadata)  # A CSV file, and many a data set, keep it as JSON in a string.
        if not isinstance(metadata, dict):
            return None
        value = metadata.get(self._by)
        if value is None or isinstance(value, str):
            return value
        return json.dumps(value)  # TOML's keys are text.

    def _unknown(self, sample: Sample) -> UnknownRoute:
        value = self._value(sample)
        if value is None:
            return UnknownRoute(f"{self.name} routes by {self._by!r}, and the item's metadata has no such key")
        known = f"{', '.join(map(repr, self._routes)):.500}"
        return UnknownRoute(f"its {self._by} is {value!a:.100}, and {self.name} has routes for {known}")


def _loose(value: str) -> str:
    """A spreadsheet turns true into TRUE, and a column of numbers often turns 2 into 2.0."""
    text = value.strip().casefold()
    whole = text.removesuffix(".0")
    return whole if whole.isdecimal() else text
