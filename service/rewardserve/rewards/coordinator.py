"""What exists once for the whole server, however many fronts it has: rules, remote judges, votes and reloads."""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from ctypes import c_int64
from itertools import count
from typing import Protocol

from rewardserve.config import Config, ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.engine.protocol import Engines, LoadedModel
from rewardserve.errors import Overloaded, SetupError, about_reward
from rewardserve.rewards.fingerprints import fingerprint
from rewardserve.rewards.lineup import Lineup, Shared
from rewardserve.rewards.loading import read_again
from rewardserve.rewards.protocol import Reward, RewardSettings, ScoreBatch
from rewardserve.rewards.scale import Probed, checked_move
from rewardserve.rewards.voting import AnswerReader
from rewardserve.wire import ScaleMove

log = logging.getLogger(__name__)

_LOGGED_FACTS = ("family", "path", "attention", "dtype", "device")


class Follower(Protocol):
    """A front's catalog."""

    async def prepare(self, version: int, changes: Lineup) -> list[str]: ...

    async def finish_swap(self) -> None: ...


class Coordinator:
    def __init__(
        self, config: Config, settings: Mapping[str, RewardSettings], engines: Engines | None, version: c_int64
    ) -> None:
        """A server with no model has no `engines`."""
        self._config = config
        self._engines = engines
        self._version = version
        self._lineup = Lineup(dict(settings), {}, {})
        self._running: dict[int, Reward] = {}
        """The rewards that have no model and no parts. Their limits, such as `workers`, are the server's."""
        self._numbers = count()
        self._followers: dict[int, Follower] = {}
        self._swapping = asyncio.Lock()
        """Held for a whole reload."""
        self._switching = asyncio.Lock()
        """Held while the followers move to a new version."""
        self.equal_answers = AnswerReader().equal_answers

    async def load(self) -> None:
        lineup = await self._start(self._lineup.settings)
        self._lineup = lineup
        for name, shared in lineup.shared.items():
            fields = {"kind": lineup.settings[name].type, "fingerprint": shared.fingerprint}
            log.info("serving %s", name, extra={"fields": fields})
        for name, model in lineup.models.items():
            fields = {"kind": model.spec.kind, "fingerprint": fingerprint(lineup.settings[name], model.fingerprint)}
            fields |= {key: model.facts[key] for key in _LOGGED_FACTS if key in model.facts}
            log.info("serving %s", name, extra={"fields": fields})

    async def score(self, number: int, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
        return await self._running[number].score(samples, options)

    async def healthy(self) -> bool:
        status = await self._engines.status() if self._engines else {}
        return all(engine in status and status[engine].alive for engine in _engines_of(self._lineup.models.values()))

    async def add(self, pid: int, follower: Follower) -> None:
        """Several followers can prepare at once. If a swap happens meanwhile, the follower prepares again."""
        while pid not in self._followers:
            version = self._version.value
            await follower.prepare(version, self._lineup)
            async with self._switching:
                if version == self._version.value:
                    self._followers[pid] = follower

    def remove(self, pid: int) -> None:
        self._followers.pop(pid, None)

    async def reload(self, name: str) -> dict[str, ScaleMove | None]:
        """Gives the rewards that are new. If it raises, nothing has changed. It goes on if its caller leaves."""
        return await asyncio.shield(self._reload(name))

    async def _reload(self, name: str) -> dict[str, ScaleMove | None]:
        """Renews a reward, its parts, the models that share their backbones, and all that is made of those."""
        async with self._swapping:
            old = self._lineup
            changes = await self._start(self._read_again(name))
            try:
                moves = {model_name: await self._check(model_name, changes) for model_name in changes.models}
                renewed = await self._switch_to(changes)
            except Exception:
                await self._stop(changes)
                raise
            await asyncio.gather(*(follower.finish_swap() for follower in self._followers.values()))
            await self._stop(old.only(changes.settings))
            return {reward_name: moves.get(reward_name) for reward_name in renewed}

    def _read_again(self, name: str) -> dict[str, RewardSettings]:
        models = self._lineup.models
        fresh: dict[str, RewardSettings] = {}
        waiting = [name]
        while waiting:
            name = waiting.pop()
            if name in fresh:
                continue
            fresh[name] = read_again(self._config, self._lineup.settings | fresh, name)
            waiting += fresh[name].part_names()
            if name in models:
                waiting += [other for other, model in models.items() if model.engine == models[name].engine]
        return {name: fresh[name] for name in self._lineup.settings if name in fresh}

    async def _start(self, settings: dict[str, RewardSettings]) -> Lineup:
        sources = {}
        for name, reward_settings in settings.items():
            source = reward_settings.source()
            if source:
                sources[name] = source
        rules = {}
        for name, reward_settings in settings.items():
            if name not in sources and not reward_settings.part_names():
                with about_reward(name):
                    rules[name] = await asyncio.to_thread(reward_settings.build, name, None, {})
        models: dict[str, LoadedModel] = {}
        if self._engines and sources:
            models = await self._engines.load(sources)
        shared = {name: Shared(next(self._numbers), rule.fingerprint) for name, rule in rules.items()}
        self._running |= {shared[name].number: rule for name, rule in rules.items()}
        return Lineup(settings, models, shared)

    async def _stop(self, lineup: Lineup) -> None:
        for shared in lineup.shared.values():
            del self._running[shared.number]
        if self._engines and lineup.models:
            await self._engines.unload(_engines_of(lineup.models.values()))

    async def _check(self, name: str, changes: Lineup) -> ScaleMove | None:
        assert self._engines
        model, settings = changes.models[name], changes.settings[name]
        old, old_settings = self._lineup.models[name], self._lineup.settings[name]
        if model.spec.kind != old.spec.kind:
            raise SetupError(f"{name} is a {old.spec.kind}, and its path now holds a {model.spec.kind}")
        scores = await self._engines.probe(model, settings.aggregate)
        if not scores:
            raise SetupError(f"{name} gives no finite score for ordinary text")
        if model.spec.choices:  # A judge's own scores come from other questions.
            return None
        old_scores: list[float] = []
        with suppress(Overloaded):  # The old engine may be dead.
            old_scores = await self._engines.probe(old, old_settings.aggregate)
        with about_reward(name):
            return checked_move(Probed(old_settings, old, old_scores), Probed(settings, model, scores))

    async def _switch_to(self, changes: Lineup) -> list[str]:
        async with self._switching:
            version = self._version.value + 1
            followers = self._followers.values()
            renewed = await asyncio.gather(*(follower.prepare(version, changes) for follower in followers))
            self._lineup |= changes
            self._version.value = version
        return max(renewed, key=len, default=[])  # A front that has died gives none.


def _engines_of(models: Iterable[LoadedModel]) -> set[int]:
    return {model.engine for model in models}
