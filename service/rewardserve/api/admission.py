"""Who may send a body, and how much of it is held in memory."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.requests import Request

from rewardserve.api.traffic import Traffic
from rewardserve.config import ServerOptions
from rewardserve.errors import InvalidRequest, Overloaded, Stalled, TooLarge, Unauthorized

# For probes, Prometheus and a browser. None of them holds a caller's text.
OPEN_PATHS = frozenset({"/", "/health", "/ready", "/metrics", "/docs", "/redoc", "/openapi.json"})
# An upload has stalled once it has not brought so many more bytes for so long.
_PROGRESS_BYTES = 2**16
_STALL_SECONDS, _CROWDED_STALL_SECONDS = 20, 3


class Admission:
    def __init__(self, options: ServerOptions, traffic: Traffic) -> None:
        self._key = options.api_key.get_secret_value().encode() if options.api_key else None
        self._queue_bytes = options.queue_mb * 2**20
        self._body_mb = min(options.max_body_mb, options.queue_mb)
        self._traffic = traffic

    @asynccontextmanager
    async def body(self, http: Request) -> AsyncIterator[bytes]:
        """It counts against the queue until the block ends. None is read of a caller that has shown no key."""
        if http.scope["path"] in OPEN_PATHS:
            yield b""
            return
        self._check_caller(http)
        self._check_size(int(http.headers.get("content-length", 0)))
        chunks: list[bytes] = []
        size = 0
        try:
            async with self._while_it_moves(lambda: size):
                async for chunk in http.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._traffic.add_bytes(len(chunk))
                    self._check_size(size)
                    if chunk and self._traffic.held_bytes > self._queue_bytes:
                        raise Overloaded("the queue is full")
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._traffic.add_bytes(-size)

    @asynccontextmanager
    async def _while_it_moves(self, received: Callable[[], int]) -> AsyncIterator[None]:
        """Ends an upload that stalls or drips, and soon if others need its room. Our own pauses do not count."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look(at_last_progress: int, still: int) -> None:
            nonlocal timer
            if received() >= at_last_progress + _PROGRESS_BYTES:
                at_last_progress, still = received(), 0
            crowds = received() > _PROGRESS_BYTES and self._traffic.held_bytes > self._queue_bytes / 2
            if still >= (_CROWDED_STALL_SECONDS if crowds else _STALL_SECONDS):
                deadline.reschedule(0)
            else:
                timer = loop.call_later(1, look, at_last_progress, still + 1)

        timer = loop.call_later(1, look, 0, 1)
        try:
            async with asyncio.timeout(None) as deadline:
                yield
        except TimeoutError:
            raise Stalled("the body stopped arriving; send it again") from None
        finally:
            timer.cancel()

    def _check_caller(self, http: Request) -> None:
        if self._key:
            scheme, _, key = http.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._key):
                raise Unauthorized("send the server's API key as Authorization: Bearer KEY")
        elif http.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            # Any page that the user opens could otherwise call a server on their own machine.
            raise InvalidRequest("a page of another site cannot call this server")

    def _check_size(self, size: int) -> None:
        if size > self._body_mb * 2**20:
            raise TooLarge(f"the body is over {self._body_mb} MiB; split the request")
