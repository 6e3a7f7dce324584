"""The rewards that one front offers, and its part in a swap."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.engine.protocol import Engines, EngineStatus, LoadedModel
from rewardserve.errors import InvalidRequest, UnknownModel, about_reward
from rewardserve.rewards.lineup import Lineup
from rewardserve.rewards.loading import parts_first
from rewardserve.rewards.protocol import Reward, RewardSettings, ScoreBatch

if TYPE_CHECKING:
    from rewardserve.rewards.models.reward import ModelReward


ScoreShared = Callable[[int, Sequence[Sample], ScoreOptions], Awaitable[ScoreBatch]]


@dataclass
class _SharedReward:
    """A stand-in for a reward that the coordinator runs."""

    name: str
    kind: str
    settings: RewardSettings
    number: int
    fingerprint: str
    run: ScoreShared

    def describe(self) -> dict[str, Any]:
        return {}

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
        return await self.run(self.number, samples, options)


class Catalog:
    """A request finds its reward once and holds it, so a swap cannot give it two versions."""

    def __init__(self, score_shared: ScoreShared, engines: Engines | None, version: c_int64) -> None:
        """`version` is the number of the last swap."""
        self._score_shared = score_shared
        self._engines = engines
        self._version = version
        self._rewards: dict[str, Reward] = {}
        self._lineup = Lineup({}, {}, {})
        self._prepared: dict[int, tuple[dict[str, Reward], Lineup]] = {}
        self._held: dict[int, Reward] = {}
        self._rendering = ThreadPoolExecutor(4, "render")
        self.default: str | None = None

    @property
    def rewards(self) -> Mapping[str, Reward]:
        self._follow_version()
        return self._rewards

    def find(self, name: str | None) -> Reward:
        rewards = self.rewards
        wanted = self.default if name is None else name
        if wanted is None:
            raise InvalidRequest(f"model: say which reward to use, one of {', '.join(rewards)}")
        if wanted in rewards:
            return rewards[wanted]
        # vLLM's clients name a model by its path.
        same_path = [reward for reward in rewards.values() if getattr(reward.settings, "path", None) == name]
        if len(same_path) != 1:
            raise UnknownModel(f"there is no model {name!a:.200}; this server has {', '.join(rewards)}")
        return same_path[0]

    def hold(self, request: int, reward: Reward) -> None:
        """Its weights stay loaded until the request is released."""
        self._held[request] = reward

    def release(self, request: int) -> None:
        self._held.pop(request, None)

    async def backbones(self) -> dict[str, EngineStatus]:
        """Each backbone's status, under the name of its first reward."""
        version = self._version.value
        self._follow_version()
        first_names: dict[int, str] = {}
        for name, model in self._lineup.models.items():
            first_names.setdefault(model.engine, name)
        status: Mapping[int, EngineStatus] = {}
        if self._engines and first_names:
            status = await self._engines.status()
        if version != self._version.value:  # An engine that a swap has just freed must not pass for dead.
            return await self.backbones()
        return {name: status.get(engine, EngineStatus(alive=False)) for engine, name in first_names.items()}

    async def prepare(self, version: int, changes: Lineup) -> list[str]:
        """Builds what will be served from that version on, and gives the rewards that are new in it."""
        old = self.rewards
        lineup = self._lineup | changes
        new = await asyncio.get_running_loop().run_in_executor(self._rendering, self._build, lineup, changes, old)
        rewards = {name: new.get(name) or old[name] for name in lineup.settings}
        self._prepared = {version: (rewards, lineup)}
        only_one = len(lineup.settings) == 1
        defaults = (name for name, settings in lineup.settings.items() if settings.default or only_one)
        self.default = next(defaults, None)
        return list(new)

    async def finish_swap(self) -> None:
        """Returns once no request holds a reward of an earlier version."""
        while any(reward is not self.rewards[reward.name] for reward in self._held.values()):
            await asyncio.sleep(0.01)
        self._follow_version()

    def _follow_version(self) -> None:
        """All the fronts read one number, so no caller can see the new weights and then the old."""
        if self._version.value in self._prepared:
            self._rewards, self._lineup = self._prepared.pop(self._version.value)

    def _build(self, lineup: Lineup, changes: Lineup, old: Mapping[str, Reward]) -> dict[str, Reward]:
        new: dict[str, Reward] = {}
        for name in parts_first(lineup.settings):
            settings = lineup.settings[name]
            if name in changes.shared:
                new[name] = _SharedReward(name, settings.type, settings, *changes.shared[name], self._score_shared)
            elif name in changes.settings or not new.keys().isdisjoint(settings.part_names()):
                parts = {part: new.get(part) or old[part] for part in settings.part_names()}
                with about_reward(name):
                    model = None
                    if name in changes.models:
                        model = self._model(name, settings, changes.models[name])
                    new[name] = settings.build(name, model, parts)
        return new

    def _model(self, name: str, settings: RewardSettings, loaded: LoadedModel) -> "ModelReward":
        from rewardserve.rewards.models.reward import ModelReward  # Late: a server of rules needs no transformers.

        assert self._engines is not None
        return ModelReward(name, settings, loaded, self._engines, self._rendering)
