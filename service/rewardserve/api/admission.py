"""Who may send a body, and how much of it is held in memory."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request

from rewardserve.api import pages
from rewardserve.api.traffic import Traffic
from rewardserve.config import ServerOptions
from rewardserve.errors import InvalidRequest, Overloaded, Stalled, TooLarge, Unauthorized

# For probes, Prometheus and a browser. None of them holds a caller's text.
OPEN_PATHS = frozenset({"/health", "/ready", "/metrics", "/openapi.json", *pages.PATHS})
# An upload has stalled once it takes too many seconds to bring this many more bytes.
_PROGRESS_BYTES = 2**16
_STALL_SECONDS = 20
# For a large upload, while the queue is over half full.
_CROWDED_STALL_SECONDS = 3


@dataclass(eq=False, slots=True)
class _Upload:
    task: asyncio.Task[object] | None
    size: int = 0
    size_at_last_progress: int = 0
    still_seconds: int = 0
    stalled: bool = False


class Admission:
    def __init__(self, options: ServerOptions, traffic: Traffic) -> None:
        self._key = options.api_key.get_secret_value().encode() if options.api_key else None
        self._queue_bytes = options.queue_mb * 2**20
        self._body_mb = min(options.max_body_mb, options.queue_mb)
        self._traffic = traffic
        self._uploads: set[_Upload] = set()
        self._watch: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def body(self, http: Request) -> AsyncIterator[bytes]:
        """The body counts against the queue until the block ends. It is not read until the key is checked."""
        if http.scope["path"] in OPEN_PATHS:
            yield b""
            return
        self._check_caller(http)
        self._check_size(int(http.headers.get("content-length", 0)))
        upload = _Upload(asyncio.current_task())
        try:
            yield await self._read(http, upload)
        finally:
            self._traffic.add_bytes(-upload.size)

    async def _read(self, http: Request, upload: _Upload) -> bytes:
        chunks = []
        self._uploads.add(upload)
        if self._watch is None:
            self._watch_in_a_second()
        try:
            async for chunk in http.stream():
                chunks.append(chunk)
                upload.size += len(chunk)
                self._traffic.add_bytes(len(chunk))
                self._check_size(upload.size)
                if chunk and self._traffic.held_bytes > self._queue_bytes:
                    raise Overloaded("the queue is full")
        except asyncio.CancelledError:
            if upload.stalled and upload.task:
                other_cancellations = upload.task.uncancel()
                if not other_cancellations:
                    raise Stalled("the body stopped arriving; send it again") from None
            raise
        finally:
            self._uploads.remove(upload)
        return b"".join(chunks)

    def _watch_in_a_second(self) -> None:
        self._watch = asyncio.get_running_loop().call_later(1, self._end_stalled)

    def _end_stalled(self) -> None:
        """One timer serves all uploads, since a timer for each would slow small calls.

        It counts its ticks and not the clock's seconds, so that a pause of the server's is not held against a caller.
        """
        crowded = self._traffic.held_bytes > self._queue_bytes / 2
        for upload in self._uploads:
            upload.still_seconds += 1
            if upload.size >= upload.size_at_last_progress + _PROGRESS_BYTES:
                upload.size_at_last_progress = upload.size
                upload.still_seconds = 0
            is_in_the_way = crowded and upload.size > _PROGRESS_BYTES
            allowed_seconds = _CROWDED_STALL_SECONDS if is_in_the_way else _STALL_SECONDS
            if upload.task and upload.still_seconds >= allowed_seconds:
                upload.stalled = upload.task.cancel()
        self._watch = None
        if self._uploads:
            self._watch_in_a_second()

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
