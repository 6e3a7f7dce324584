"""The two ends of the way to engines that have a process of their own. Only ids and positions go there."""

from collections.abc import Awaitable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from rewardserve.channel import Channel
from rewardserve.config import Aggregate
from rewardserve.engine.protocol import EngineStatus, LoadedModel, ModelSource, Outputs
from rewardserve.errors import Overloaded
from rewardserve.model.arrays import Ints
from rewardserve.model.rendered import Rendered

if TYPE_CHECKING:
    from rewardserve.engine.host import EngineHost

_Item = tuple[bytes, bytes, bytes | None, int, tuple[int, ...]]


class EngineProxy:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def load(self, sources: Mapping[str, ModelSource]) -> dict[str, LoadedModel]:
        models: dict[str, LoadedModel] = await self._channel.call("load", sources)
        return models

    async def probe(self, model: LoadedModel, aggregate: Aggregate | None) -> list[float]:
        return list(await self._channel.call("probe", model, aggregate))

    async def unload(self, engines: Collection[int]) -> None:
        await self._channel.call("unload", engines)

    def run(self, engine: int, items: Sequence[Rendered]) -> Awaitable[Outputs]:
        return self._channel.call("run", engine, list(map(_packed, items)))

    async def status(self) -> dict[int, EngineStatus]:
        try:
            status: dict[int, EngineStatus] = await self._channel.call("status")
        except Overloaded:
            return {}
        return status


class EngineService:
    """What the proxy's calls reach."""

    def __init__(self, host: "EngineHost") -> None:
        self._host = host
        self.load = host.load
        self.unload = host.unload
        self.status = host.status
        self.probe = host.probe

    def ping(self) -> None:
        pass

    def run(self, engine: int, sent: list[_Item]) -> Future[Outputs]:
        return self._host.submit(engine, list(map(_unpacked, sent)))


def _packed(item: Rendered) -> _Item:
    types = None if item.type_ids is None else item.type_ids.tobytes()
    return item.ids.tobytes(), item.positions.tobytes(), types, item.writes, item.forks


def _unpacked(item: _Item) -> Rendered:
    ids, positions, types, writes, forks = item
    type_ids = _ints(types) if types else None
    return Rendered(_ints(ids), _ints(positions), type_ids=type_ids, writes=writes, forks=forks)


def _ints(data: bytes) -> Ints:
    return np.frombuffer(data, np.int64)
