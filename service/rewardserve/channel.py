"""Calls between two of the server's processes, over a socket pair that no other process can reach.

Each call has a number, and only the reply that names it is taken for its own. When one side dies, the other's calls
fail at once, and the work that it was doing for that side is dropped.
"""

import asyncio
import inspect
import logging
import pickle
import socket
import struct
import sys
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any, Self

from rewardserve.errors import Overloaded, RewardserveError

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_CALL, _CANCEL, _RETURN, _RAISE = range(4)
_PICKLE_FRAMES_PER_LEVEL = 4

_Work = asyncio.Future[Any] | Future[Any]


class Channel(asyncio.Protocol):
    def __init__(self, peer: str, handler: object = None) -> None:
        """`peer` names the other side. It calls the handler's methods, which give a value or something to await."""
        self._handler = handler
        self._peer = peer
        self._loop = asyncio.get_running_loop()
        self._numbers = count()
        self.closed = asyncio.Event()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._working: dict[int, _Work] = {}
        self._unread = bytearray()
        self._unsent: list[bytes] = []

    async def connect(self, end: socket.socket) -> Self:
        """The handler may be called before this returns."""
        await self._loop.create_unix_connection(lambda: self, sock=end)
        return self

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Cancelling the result cancels the other side's work."""
        if self.closed.is_set():
            raise self._gone()
        number = next(self._numbers)
        self._send(_CALL, number, (method, arguments))
        reply = self._loop.create_future()
        self._waiting[number] = reply
        reply.add_done_callback(partial(self._forget, number))
        return reply

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(self._gone())
        for work in list(self._working.values()):
            work.cancel()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        start = 0
        while len(unread) - start >= _LENGTH.size:
            [length] = _LENGTH.unpack_from(unread, start)
            body_start = start + _LENGTH.size
            end = body_start + length
            if end > len(unread):
                break
            self._receive(*pickle.loads(unread[body_start:end]))
            start = end
        del unread[:start]

    def _receive(self, kind: int, number: int, content: Any) -> None:
        if kind == _CALL:
            self._begin(number, *content)
        elif kind == _CANCEL:
            if number in self._working:
                self._working[number].cancel()
        elif number in self._waiting and not self._waiting[number].done():
            reply = self._waiting[number]
            if kind == _RETURN:
                reply.set_result(content)
            else:
                reply.set_exception(content)

    def _begin(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            work = getattr(self._handler, method)(*arguments)
        except Exception as error:
            self._fail(number, error)
            return
        if isinstance(work, Future):  # Another thread finishes it.
            self._working[number] = work
            work.add_done_callback(lambda done: self._loop.call_soon_threadsafe(self._answer, number, done))
        elif inspect.isawaitable(work):
            task = asyncio.ensure_future(work)
            self._working[number] = task
            task.add_done_callback(partial(self._answer, number))
        else:
            self._send(_RETURN, number, work)

    def _answer(self, number: int, work: _Work) -> None:
        del self._working[number]
        if work.cancelled():
            self._send(_RAISE, number, Overloaded("the work was dropped"))
            return
        try:
            self._send(_RETURN, number, work.result())
        except Exception as error:
            self._fail(number, error)

    def _fail(self, number: int, error: Exception) -> None:
        if not isinstance(error, RewardserveError):
            log.exception("a call from %s failed", self._peer)
            error = RewardserveError(f"{type(error).__name__}; the server's log has its place")
        self._send(_RAISE, number, error)

    def _forget(self, number: int, reply: asyncio.Future[Any]) -> None:
        del self._waiting[number]
        if reply.cancelled():
            self._send(_CANCEL, number, None)

    def _send(self, kind: int, number: int, content: Any) -> None:
        data = _pickled((kind, number, content))
        if not self._unsent:  # All the messages of one turn of the loop go out in one write.
            self._loop.call_soon(self._flush)
        self._unsent += (_LENGTH.pack(len(data)), data)

    def _flush(self) -> None:
        data = b"".join(self._unsent)
        self._unsent.clear()
        if not self._transport.is_closing():
            self._transport.write(data)

    def _gone(self) -> Overloaded:
        return Overloaded(f"{self._peer} has died")


def _pickled(message: object) -> bytes:
    try:
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except RecursionError:  # Whatever JSON could be parsed must reach its reward, which has its own limit.
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(_PICKLE_FRAMES_PER_LEVEL * limit)
        try:
            return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        finally:
            sys.setrecursionlimit(limit)
