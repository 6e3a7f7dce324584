"""The command's own process. It keeps the port, the rules and the swap, and starts and watches the others."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from ctypes import c_int64
from dataclasses import replace
from functools import partial
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from rewardserve.api.server import handle_stop, listen
from rewardserve.api.service import with_policy
from rewardserve.api.traffic import Traffic
from rewardserve.channel import Channel
from rewardserve.concurrency import together
from rewardserve.config import Config, ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.engine.protocol import Parcel
from rewardserve.engine.proxy import EngineProxy
from rewardserve.errors import Overloaded, RewardserveError, SetupError
from rewardserve.processes.child import SPAWN, Child
from rewardserve.processes.front import Common
from rewardserve.rewards.coordinator import Coordinator
from rewardserve.rewards.lineup import Lineup
from rewardserve.rewards.loading import read_settings
from rewardserve.rewards.protocol import ScoreBatch
from rewardserve.rewards.voting import Answer
from rewardserve.wire import ScaleMove

log = logging.getLogger(__name__)

_ENGINE = "rewardserve.processes.engine:main"
_FRONT = "rewardserve.processes.front:main"


class _Follower:
    """A front's catalog. One that dies holds up no swap, and its successor starts on the newest version."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def prepare(self, version: int, changes: Lineup) -> list[str]:
        with suppress(Overloaded):
            return list(await self._channel.call("prepare", version, changes))
        return []

    async def finish_swap(self) -> None:
        with suppress(Overloaded):
            await self._channel.call("finish_swap")


class Supervisor:
    def __init__(self, config: Config, fronts: int, metrics_folder: Path) -> None:
        config, policy = with_policy(config)
        self._policy = Parcel(policy)
        self._options = config.server
        self._settings = read_settings(config)
        self._front_count = fronts
        traffic = Traffic.new(fronts, partial(SPAWN.RawArray, c_int64))
        self._common = Common(config, traffic, SPAWN.RawValue(c_int64), metrics_folder, os.getpid())
        self._engine: Child | None = None
        self._open_fronts: deque[Child] = deque()

    async def serve(self, listener: socket.socket, on_listening: Callable[[str], None]) -> bool:
        """Until SIGTERM or SIGINT, and then until all that was accepted is answered. False if an engine was lost."""
        traffic = self._common.traffic
        try:
            fronts = await self._start()
            for stop in (signal.SIGTERM, signal.SIGINT):
                signal.signal(stop, lambda number, _: handle_stop(traffic, number))
            on_listening(listen(listener))
            async with asyncio.TaskGroup() as tasks:
                watchers = [tasks.create_task(self._keep_front(number, front)) for number, front in enumerate(fronts)]
                watchers.append(tasks.create_task(self._watch_engine()))
                accepting = tasks.create_task(self._accept(listener))
                while not traffic.drained:
                    await asyncio.sleep(0.05)
                accepting.cancel()
                await asyncio.gather(*map(_close, self._open_fronts))
                healthy = await self._coordinator.healthy()
                for watcher in watchers:
                    watcher.cancel()
            return healthy
        finally:
            for child in multiprocessing.active_children():
                child.kill()
                child.join(10)  # So that the device's memory is free when the command ends.

    def score(self, number: int, samples: Sequence[Sample], options: ScoreOptions) -> Awaitable[ScoreBatch]:
        """Called by a front."""
        return self._coordinator.score(number, samples, options)

    def reload(self, name: str) -> Awaitable[dict[str, ScaleMove | None]]:
        """Called by a front."""
        return self._coordinator.reload(name)

    def equal_answers(self, question: str, replies: list[str]) -> Awaitable[list[Answer]]:
        """Called by a front."""
        return self._coordinator.equal_answers(question, replies)

    async def _start(self) -> list[Child]:
        if any(settings.source() for settings in self._settings.values()):
            arguments = self._options, self._common.metrics_folder
            self._engine = await Child.start("the engine's process", _ENGINE, arguments, self._options.log_level, None)
            self._common = replace(self._common, engine_pid=self._engine.pid)
            log.info("the engine's process has started", extra={"fields": {"pid": self._engine.pid}})
        engines = EngineProxy(self._engine.channel) if self._engine else None
        self._coordinator = Coordinator(self._common.config, self._settings, engines, self._common.version)
        fronts = [await self._start_front(number) for number in range(self._front_count)]
        try:
            await self._coordinator.load()
            await together(map(self._open_front, fronts))
        except Overloaded as error:
            raise SetupError(f"{error} while the server started; was there too little memory?") from None
        return fronts

    async def _start_front(self, number: int) -> Child:
        common = replace(self._common, traffic=self._common.traffic.of_front(number))
        engines_end, fronts_end = socket.socketpair()
        with engines_end, fronts_end:
            if self._engine:
                self._engine.hand_over(engines_end)
            return await Child.start(f"front {number}", _FRONT, (common, fronts_end), self._options.log_level, self)

    async def _open_front(self, front: Child) -> None:
        await front.channel.call("set_up", self._policy)
        await self._coordinator.add(front.pid, _Follower(front.channel))
        await front.channel.call("open")
        self._open_fronts.append(front)
        log.info("%s is open", front.name, extra={"fields": {"pid": front.pid}})

    async def _keep_front(self, number: int, front: Child) -> None:
        while True:
            await front.watch(self._options.stuck_seconds)
            log.error("%s has died, and is replaced", front.name)
            self._open_fronts.remove(front)
            self._common.traffic.of_front(number).forget_front()
            mark_process_dead(front.pid, str(self._common.metrics_folder))
            self._coordinator.remove(front.pid)
            front = await self._replace_front(number)

    async def _replace_front(self, number: int) -> Child:
        while True:
            front = None
            try:
                front = await self._start_front(number)
                await self._open_front(front)
            except (OSError, RewardserveError) as error:
                log.error("front %d did not start: %s", number, error)
            else:
                return front
            if front:
                front.kill()
                self._coordinator.remove(front.pid)
            await asyncio.sleep(1)

    async def _watch_engine(self) -> None:
        if self._engine:
            await self._engine.watch(self._options.stuck_seconds)
            log.error("the engine's process has died; restart the server")

    async def _accept(self, listener: socket.socket) -> None:
        """Fronts get connections in turn. If they all accepted, the first to wake would take a whole burst."""
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # The caller has left already, or there are too many open files.
                await asyncio.sleep(0.01)
                continue
            with connection:
                await self._hand_over(connection)

    async def _hand_over(self, connection: socket.socket) -> None:
        """Offers it to each front in turn, until one takes it."""
        while True:
            for _ in range(len(self._open_fronts)):
                self._open_fronts.rotate()
                taken = self._open_fronts[0].hand_over(connection)
                if taken:
                    return
            await asyncio.sleep(0.005)


async def _close(front: Child) -> None:
    with suppress(Overloaded):  # It has died.
        await front.channel.call("close")
