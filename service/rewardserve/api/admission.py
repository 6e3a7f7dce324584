"""Who may send a body, and how much of it is held in memory."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from rewardserve.api.traffic import Traffic
from rewardserve.config import ServerOptions
from rewardserve.errors import InvalidRequest, Overloaded, TooLarge, Unauthorized

# For probes, Prometheus and a browser. None of them holds a caller's text.
OPEN_PATHS = frozenset({"/", "/health", "/ready", "/metrics", "/docs", "/redoc", "/openapi.json"})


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
        chunks, size = [], 0
        try:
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
