"""JSON over kept-alive connections, with jittered retries up to a deadline."""

import asyncio
import json
import logging
import os
import random
import threading
import time
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson

from rewardserve.errors import Overloaded

log = logging.getLogger(__name__)


_TRANSIENT = frozenset({408, 429, 502, 503, 504})
_TRANSIENT_ERRORS = (
    aiohttp.ClientConnectionError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientHttpProxyError,
    TimeoutError,
)
_FIRST_WAIT = 0.1
_LONGEST_WAIT = 5.0
_WARNING_GAP = 30


class Unavailable(Overloaded):
    """The server gave no usable answer before the deadline."""


class Reply(NamedTuple):
    status: int
    body: bytes


class Transport:
    """Calls run on a thread of its own, so it serves sync callers, any event loop and forked processes alike."""

    def __init__(
        self, url: str, api_key: str | None, deadline: float, timeout: float, connections: int, foreign: bool = False
    ) -> None:
        """A `foreign` server's 5xx may all be transient, and it may lie behind the environment's proxy."""
        self.url = url.rstrip("/")
        self._deadline = deadline
        self._timeout = timeout
        self._most_connections = connections
        self._transient = _TRANSIENT
        self._proxy = None
        if foreign:
            self._transient = _TRANSIENT.union(range(500, 600))
            self._proxy = _proxy_for(url)
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._by_process: dict[int, _Connections] = {}
        self._quiet_until = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_process": {}, "_quiet_until": 0.0}

    def run[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """`call` may be awaited only inside such work."""
        return asyncio.run_coroutine_threadsafe(work, self._connections().loop)

    def close(self) -> None:
        connections = self._by_process.pop(os.getpid(), None)
        if connections:
            connections.close()

    async def call(self, route: str, body: object = None, method: str = "POST", timeout: float = 0) -> Reply:
        """`timeout` is for a call that needs longer than the others."""
        connections = self._connections()
        data = None if body is None else as_json(body)
        limits = aiohttp.ClientTimeout(total=max(timeout, self._timeout), sock_connect=min(10, self._timeout))
        options: dict[str, Any] = {
            "data": data,
            "headers": self._headers,
            "proxy": self._proxy,
            "timeout": limits,
            "allow_redirects": False,
        }
        wait = _FIRST_WAIT
        async with connections.slots:  # Held while it backs off, so that a full server sees fewer callers.
            give_up = None
            while True:
                least = 0.0
                try:
                    async with connections.session().request(method, self.url + route, **options) as response:
                        if response.status not in self._transient:
                            return Reply(response.status, await response.read())
                        least = _seconds_asked(response.headers.get("Retry-After", ""))
                        problem = f"status {response.status}{_reason(await response.read())}"
                except _TRANSIENT_ERRORS as error:
                    problem = type(error).__name__
                give_up = give_up or time.monotonic() + self._deadline  # From now, so a time-out is tried again.
                left = give_up - time.monotonic()
                if left <= 0:
                    raise Unavailable(f"no answer in {self._deadline:g} seconds; the last try gave {problem}")
                self._warn(problem, left)
                await asyncio.sleep(min(left, least + random.uniform(0, wait)))
                wait = min(2 * wait, _LONGEST_WAIT)

    def _warn(self, problem: str, left: float) -> None:
        """Or else a mistyped URL would look like a slow server."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_GAP
            place = urlsplit(self.url).netloc.rpartition("@")[2]  # The rest might hold a key.
            log.warning("a call to %s gave %s; trying again for up to %.0f seconds", place, problem, left)

    def _connections(self) -> "_Connections":
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, _Connections(self._most_connections))


class _Connections:
    """One process's event loop and connections. They end when it is closed or dropped."""

    def __init__(self, connections: int) -> None:
        self.loop = asyncio.new_event_loop()
        self.slots = asyncio.Semaphore(connections)
        self._sessions: list[aiohttp.ClientSession] = []
        thread = threading.Thread(target=_serve, args=(self.loop, self._sessions), name="client", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self.loop, thread)

    def session(self) -> aiohttp.ClientSession:
        if not self._sessions:
            self._sessions.append(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        return self._sessions[0]


def _serve(loop: asyncio.AbstractEventLoop, sessions: list[aiohttp.ClientSession]) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # On leaving, it cancels the calls that are left.
        runner.get_loop().run_forever()
        for session in sessions:
            runner.run(session.close())


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    if thread.is_alive():  # In a forked process it is not.
        loop.call_soon_threadsafe(loop.stop)
        if thread is not threading.current_thread():
            thread.join(1)


def as_json(value: object) -> bytes:
    return json.dumps(value, default=_plain).encode()  # Surrogates go as escapes.


def _proxy_for(url: str) -> str | None:
    """Only for HTTPS: a judge on plain HTTP is on the user's own network."""
    parts = urlsplit(url)
    if parts.scheme != "https" or proxy_bypass(parts.netloc):
        return None
    return getproxies().get("https")


def _seconds_asked(retry_after: str) -> float:
    """The header has seconds, or a date."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0


def _plain(value: Any) -> Any:
    """Trainers keep their columns in NumPy arrays."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


def _reason(body: bytes) -> str:
    """Only our own server's words are passed on. Another's might quote a key."""
    try:
        error = orjson.loads(body)["error"]
        return f" ({error['message']})" if error["type"] == Overloaded.type else ""
    except (ValueError, LookupError, TypeError):
        return ""
