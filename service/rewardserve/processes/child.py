"""A process that the supervisor starts, from both sides."""

import asyncio
import logging
import multiprocessing
import os
import pkgutil
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Self

import uvloop

from rewardserve.api.logs import log_as_json
from rewardserve.channel import Channel
from rewardserve.lifeline import die_with

log = logging.getLogger(__name__)

# A fork would copy the supervisor's threads' locks, and every socket that it holds.
SPAWN = multiprocessing.get_context("spawn")
# A child may be busy for this long, however low `stuck_seconds` is.
_LEAST_PATIENCE = 5


class Ends(NamedTuple):
    channel: socket.socket
    door: socket.socket
    """Through which the supervisor hands over connections."""


class Child:
    def __init__(self, name: str, process: Any, channel: Channel, door: socket.socket) -> None:
        self.name = name
        self._process = process
        self.channel = channel
        self._door = door
        self.pid: int = process.pid
        door.setblocking(False)

    @classmethod
    async def start(cls, name: str, main: str, arguments: tuple[Any, ...], log_level: str, handler: object) -> Self:
        """`main` is module:function. It is awaited there, with its `Ends` and the `arguments`."""
        our_channel, their_channel = socket.socketpair()
        our_door, their_door = socket.socketpair()
        with their_channel, their_door:
            ends = Ends(their_channel, their_door)
            process = SPAWN.Process(target=_run, args=(main, ends, arguments, log_level), name=name)
            process.start()
        channel = await Channel(name, handler).connect(our_channel)
        return cls(name, process, channel, our_door)

    def hand_over(self, connection: socket.socket) -> bool:
        """False if it is dead, or has too many waiting."""
        try:
            socket.send_fds(self._door, [b"."], [connection.fileno()])
        except OSError:
            return False
        return True

    async def watch(self, stuck_seconds: float) -> None:
        """Returns once the process has ended. It is ended if it stops answering."""
        pinging = asyncio.create_task(self._ping(max(stuck_seconds, _LEAST_PATIENCE)))
        try:
            await self.channel.closed.wait()
        finally:
            pinging.cancel()
            self.kill()
        await asyncio.to_thread(self._process.join, 10)  # Or else it would linger as a zombie.

    def kill(self) -> None:
        self._process.kill()
        self._door.close()

    async def _ping(self, patience: float) -> None:
        while not self.channel.closed.is_set():
            reply = self.channel.call("ping")
            waited = 0
            try:
                # Counted in steps, since a supervisor that was itself paused must not blame its children.
                while waited == 0 or not reply.done():
                    await asyncio.sleep(1)
                    waited += 1
                    if waited > patience and not reply.done():
                        log.error("%s has not answered for %d seconds, and is ended", self.name, waited)
                        self.kill()
                        return
            finally:
                was_pending = reply.cancel()
                if not was_pending:
                    reply.exception()  # Or else asyncio would log a failure as never retrieved.


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def follow_parent() -> None:
    """Leaves the terminal's process group, so that Ctrl-C reaches only the parent, and ends when the parent does."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    os.setsid()
    die_with(parent.sentinel)


def on_arrival(door: socket.socket, take: Callable[[socket.socket], Coroutine[Any, Any, Any]]) -> None:
    """Runs `take` on each connection that is handed over, in a task of its own."""
    loop = asyncio.get_running_loop()
    tasks = set()  # The loop holds its tasks only weakly.

    def receive() -> None:
        while True:
            try:
                message, descriptors, _, _ = socket.recv_fds(door, 1, 1)
            except BlockingIOError:
                return
            if not message:  # The supervisor has closed its end.
                loop.remove_reader(door)
                return
            for descriptor in descriptors:
                task = loop.create_task(take(socket.socket(fileno=descriptor)))
                tasks.add(task)
                task.add_done_callback(tasks.discard)

    door.setblocking(False)
    loop.add_reader(door, receive)


def _run(main: str, ends: Ends, arguments: tuple[Any, ...], log_level: str) -> None:
    follow_parent()
    # systemd and Slurm signal every process of a job. The supervisor ends this one, after the drain.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: None)
    log_as_json(log_level)
    try:
        uvloop.run(pkgutil.resolve_name(main)(ends, *arguments))
    except BaseException:
        log.exception("%s failed", multiprocessing.current_process().name)
    os._exit(0)  # A normal exit would wait for a stuck thread.
