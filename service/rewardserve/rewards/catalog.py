"""The rewards that one front offers, and its part in a swap of their weights."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64
from typing import TYPE_CHECKING

from rewardserve.engine.protocol import Engines, EngineStatus, LoadedModel
from rewardserve.errors import InvalidRequest, UnknownModel, about_reward
from rewardserve.rewards.loading import parts_first
from rewardserve.rewards.protocol import Reward, RewardSettings

if TYPE_CHECKING:
    from rewardserve.rewards.models.reward import ModelReward


class Catalog:
    """A request finds its reward once and holds it, so a swap cannot give it two versions."""

    def __init__(
        self,
        settings: Mapping[str, RewardSettings],
        shared: Mapping[str, Reward],
        engines: Engines | None,
        version: c_int64,
    ) -> None:
        """`shared` are the rewards that exist once for the whole server. `version` is the number of the last swap."""
        self._settings, self._engines, self._version = settings, engines, version
        self.default = next((name for name, each in settings.items() if each.default or len(settings) == 1), None)
        self._rewards, self._models = dict(shared), dict[str, LoadedModel]()
        self._prepared: dict[int, tuple[dict[str, Reward], dict[str, LoadedModel]]] = {}
        self._held: dict[int, Reward] = {}
        self._rendering = ThreadPoolExecutor(4, "render")

    @property
    def rewards(self) -> Mapping[str, Reward]:
        self._follow_version()
        return self._rewards

    def find(self, name: str | None) -> Reward:
        rewards = self.rewards
        if name is None and self.default is None:
            raise InvalidRequest(f"model: say which reward to use, one of {', '.join(rewards)}")
        if reward := rewards.get((self.default or "") if name is None else name):
            return reward
        # vLLM's clients name a model by its path.
        same_path = [each for each in rewards.values() if getattr(each.settings, "path", None) == name]
        if len(same_path) != 1:
            raise UnknownModel(f"there is no model {name!a:.200}; this server has {', '.join(rewards)}")
        return same_path[0]

    def hold(self, request: int, reward: Reward) -> None:
        """Its weights stay loaded until the request is released."""
        self._held[request] = reward

    def release(self, request: int) -> None:
        self._held.pop(request, None)

    async def backbones(self) -> dict[str, EngineStatus]:
        """Each under the name of its first reward."""
        version = self._version.value
        self._follow_version()
        first_names: dict[int, str] = {}
        for name, model in self._models.items():
            first_names.setdefault(model.engine, name)
        status = await self._engines.status() if self._engines and first_names else {}
        if version != self._version.value:  # An engine that a swap has just freed must not pass for dead.
            return await self.backbones()
        return {name: status.get(engine, EngineStatus(alive=False)) for engine, name in first_names.items()}

    async def prepare(self, version: int, models: Mapping[str, LoadedModel]) -> list[str]:
        """Builds what will be served from that version on, and gives the rewards that are new in it."""
        new = await asyncio.get_running_loop().run_in_executor(self._rendering, self._build, models, self.rewards)
        rewards = self._rewards | new
        self._prepared = {version: ({name: rewards[name] for name in self._settings}, self._models | dict(models))}
        return list(new)

    async def finish_swap(self) -> None:
        """Returns once no request holds a reward of an earlier version."""
        while any(reward is not self.rewards[reward.name] for reward in self._held.values()):
            await asyncio.sleep(0.01)
        self._follow_version()

    def _follow_version(self) -> None:
        """All the fronts read one number, so no caller can see the new weights and then the old."""
        if self._version.value in self._prepared:
            self._rewards, self._models = self._prepared.pop(self._version.value)

    def _build(self, models: Mapping[str, LoadedModel], old: Mapping[str, Reward]) -> dict[str, Reward]:
        new: dict[str, Reward] = {}
        for name in parts_first(self._settings):
            settings = self._settings[name]
            if name in old and name not in models and new.keys().isdisjoint(settings.part_names()):
                continue
            parts = {part: new.get(part) or old[part] for part in settings.part_names()}
            with about_reward(name):
                new[name] = settings.build(name, self._model(name, models[name]) if name in models else None, parts)
        return new

    def _model(self, name: str, loaded: LoadedModel) -> "ModelReward":
        from rewardserve.rewards.models.reward import ModelReward  # Late: a server of rules needs no transformers.

        assert self._engines is not None
        return ModelReward(name, self._settings[name], loaded, self._engines, self._rendering)
