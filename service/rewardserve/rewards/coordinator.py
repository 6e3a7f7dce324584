"""What exists once for the whole server, however many fronts it has: rules, remote judges, and the swap of weights."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from ctypes import c_int64
from typing import Any, Protocol

from rewardserve.engine.protocol import Engines, LoadedModel
from rewardserve.errors import InvalidRequest, SetupError, about_reward
from rewardserve.rewards.protocol import Reward, RewardSettings

log = logging.getLogger(__name__)


class Follower(Protocol):
    """A front's catalog."""

    async def prepare(self, version: int, models: Mapping[str, LoadedModel]) -> list[str]: ...

    async def finish_swap(self) -> None: ...


class Coordinator:
    def __init__(self, settings: Mapping[str, RewardSettings], engines: Engines | None, version: c_int64) -> None:
        """A server with no model has no `engines`."""
        self._settings, self._engines, self._version = settings, engines, version
        self._sources = {name: source for name, each in settings.items() if (source := each.source())}
        self._models: dict[str, LoadedModel] = {}
        self.shared: dict[str, Reward] = {}
        """The rewards that have no model and no parts. Their limits, such as `workers`, are the server's."""
        self._followers: dict[int, Follower] = {}
        self._swapping, self._switching = asyncio.Lock(), asyncio.Lock()

    async def load(self) -> None:
        if self._engines:
            self._models = await self._engines.load(self._sources, probe=False)
        for name, settings in self._settings.items():
            if name not in self._sources and not settings.part_names():
                with about_reward(name):
                    self.shared[name] = settings.build(name, None, {})
                log.info("serving %s", name, extra=_shown(settings.type, self.shared[name].fingerprint, {}))
        for name, model in self._models.items():
            log.info("serving %s", name, extra=_shown(model.spec.kind, model.fingerprint, model.facts))

    async def healthy(self) -> bool:
        status = await self._engines.status() if self._engines else {}
        return all(model.engine in status and status[model.engine].alive for model in self._models.values())

    async def add(self, pid: int, follower: Follower) -> None:
        """Several can prepare at once. One that a swap overtakes prepares again."""
        while pid not in self._followers:
            version = self._version.value
            await follower.prepare(version, self._models)
            async with self._switching:
                if version == self._version.value:
                    self._followers[pid] = follower

    def remove(self, pid: int) -> None:
        self._followers.pop(pid, None)

    async def reload(self, name: str) -> list[str]:
        """Gives the rewards that are new. If it raises, nothing has changed. It goes on if its caller leaves."""
        return await asyncio.shield(self._reload(name))

    async def _reload(self, name: str) -> list[str]:
        """Renews the models under a reward, those that share their backbones, and all that is made of them."""
        async with self._swapping:
            old = _engines_of(self._models[each] for each in self._under(name) if each in self._models)
            if not old or not self._engines:
                raise InvalidRequest(f"{name} has no weights to load")
            sources = {each: self._sources[each] for each, model in self._models.items() if model.engine in old}
            models = await self._engines.load(sources, probe=True)
            try:
                renewed = await self._switch_to(models)
            except Exception:
                await self._engines.unload(_engines_of(models.values()))
                raise
            await asyncio.gather(*(follower.finish_swap() for follower in self._followers.values()))
            await self._engines.unload(old)
            return renewed

    async def _switch_to(self, models: Mapping[str, LoadedModel]) -> list[str]:
        for name, model in models.items():
            kind = self._models[name].spec.kind
            if model.spec.kind != kind:
                raise SetupError(f"{name} is a {kind}, and its path now holds a {model.spec.kind}")
        async with self._switching:
            version = self._version.value + 1
            renewed = await asyncio.gather(
                *(follower.prepare(version, models) for follower in self._followers.values())
            )
            self._models |= models
            self._version.value = version
        return max(renewed, key=len, default=[])  # A front that has died gives none.

    def _under(self, name: str) -> set[str]:
        return {name}.union(*map(self._under, self._settings[name].part_names()))


def _engines_of(models: Iterable[LoadedModel]) -> set[int]:
    return {model.engine for model in models}


def _shown(kind: str, fingerprint: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {key: facts[key] for key in ("family", "path", "attention", "dtype", "device") if key in facts}
    return {"fields": {"kind": kind, "fingerprint": fingerprint} | chosen}
