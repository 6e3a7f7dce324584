"""A front's process: HTTP, rendering and read-out for the connections that it is handed."""

import asyncio
import gc
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import uvicorn

from rewardserve.api.app import create_app
from rewardserve.api.monitoring.metrics import Metrics
from rewardserve.api.server import allow_many_connections, uvicorn_config
from rewardserve.api.service import Service
from rewardserve.api.traffic import Traffic
from rewardserve.channel import Channel
from rewardserve.config import Config
from rewardserve.engine.protocol import Engines, Parcel
from rewardserve.engine.proxy import EngineProxy
from rewardserve.model.rendering.policy import Policy
from rewardserve.processes.child import Ends, on_arrival
from rewardserve.rewards.catalog import Catalog
from rewardserve.rewards.lineup import Lineup


@dataclass(frozen=True)
class Common:
    """What a front has in common with the server's other processes."""

    config: Config
    traffic: Traffic
    version: c_int64
    metrics_folder: Path
    engine_pid: int


class _Server(uvicorn.Server):
    """It has no port and no signals of its own."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def take(self, connection: socket.socket) -> None:
        protocol: Any = self.config.http_protocol_class
        make = partial(protocol, config=self.config, server_state=self.server_state, app_state=self.lifespan.state)
        await asyncio.get_running_loop().connect_accepted_socket(make, connection)


class _Central:
    def __init__(self, supervisor: Channel) -> None:
        self.reload = partial(supervisor.call, "reload")
        self.equal_answers = partial(supervisor.call, "equal_answers")


class _Front:
    """What the supervisor calls, in this order."""

    def __init__(self, common: Common, engines: Engines, door: socket.socket) -> None:
        self.supervisor = Channel("the supervisor", self)
        self._common = common
        self._engines = engines
        self._door = door
        if common.engine_pid != os.getppid():  # The server has models.
            import_module("rewardserve.rewards.models.reward")  # Now, while the engine loads.

    def set_up(self, policy: Parcel[Policy | None]) -> None:
        common = self._common
        self._catalog = Catalog(partial(self.supervisor.call, "score"), self._engines, common.version)
        metrics = Metrics(common.metrics_folder, common.engine_pid)
        central = _Central(self.supervisor)
        service = Service(self._catalog, central, metrics, common.traffic, policy.value, common.config.server)
        app = create_app(service, common.config.server)
        self._server = _Server(uvicorn_config(app))

    async def prepare(self, version: int, changes: Lineup) -> list[str]:
        return await self._catalog.prepare(version, changes)

    async def open(self) -> None:
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))
        while not (self._server.started or self._serving.done()):
            await asyncio.sleep(0.001)
        gc.freeze()
        on_arrival(self._door, self._server.take)

    def ping(self) -> None:
        pass

    async def finish_swap(self) -> None:
        await self._catalog.finish_swap()
        gc.unfreeze()  # The old renderers hold cycles.
        gc.collect()
        gc.freeze()

    async def close(self) -> None:
        """Returns once the last replies have been sent."""
        self._server.should_exit = True
        await self._serving


async def main(ends: Ends, common: Common, to_engine: socket.socket) -> None:
    allow_many_connections()
    engine_channel = await Channel("the engine's process").connect(to_engine)
    front = _Front(common, EngineProxy(engine_channel), ends.door)
    await front.supervisor.connect(ends.channel)
    await front.supervisor.closed.wait()
