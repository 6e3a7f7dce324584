"""What every request passes first: admission, its log line and metrics, and a watch for a caller that leaves."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rewardserve.api.admission import OPEN_PATHS, Admission
from rewardserve.api.errors import error_response
from rewardserve.api.logs import request_id
from rewardserve.api.monitoring.metrics import Metrics
from rewardserve.api.traffic import Traffic
from rewardserve.config import ServerOptions
from rewardserve.errors import RewardserveError
from rewardserve.rewards.catalog import Catalog

log = logging.getLogger(__name__)


# nginx's status for a caller that left. Only the metrics and the log see it.
_CALLER_LEFT = 499
_CALLERS_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
# Most calls are over before a watcher could save anything, and a task for each would slow them.
_UNWATCHED_SECONDS = 0.2


class Gate:
    def __init__(
        self, app: ASGIApp, options: ServerOptions, metrics: Metrics, traffic: Traffic, catalog: Catalog
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._traffic = traffic
        self._catalog = catalog
        self._admission = Admission(options, traffic)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began = time.perf_counter()
        status = 500
        http = Request(scope, receive)
        state = scope["state"] = {}
        call_id = _id_of(http)
        request_id.set(call_id)

        async def record(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"].append((b"x-request-id", call_id.encode()))
                if "fingerprint" in state:
                    message["headers"].append((b"x-fingerprint", state["fingerprint"].encode()))
            await send(message)

        try:
            await self._admit(http, record)
        except ClientDisconnect:
            status = _CALLER_LEFT
        except RewardserveError as error:
            await error_response(http, error)(scope, receive, record)
        except Exception as error:
            log.exception("a request failed")
            unforeseen = RewardserveError(f"{type(error).__name__}; the server's log has its place, under {call_id}")
            await error_response(http, unforeseen)(scope, receive, record)
        self._report(scope, status, time.perf_counter() - began, state.get("error"))

    def _report(self, scope: Scope, status: int, seconds: float, error: str | None) -> None:
        # The route's pattern and not the URL, so that no caller can add a label to the metrics.
        route = getattr(scope.get("route"), "path_format", "other")
        self._metrics.request(route, status, seconds, error)
        level = logging.INFO if status >= 400 else logging.DEBUG
        if log.isEnabledFor(level):
            fields = {"route": route, "status": status, "seconds": round(seconds, 4), "error": error}
            log.log(level, "request", extra={"fields": fields})

    async def _admit(self, http: Request, send: Send) -> None:
        async def replay() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            return await http.receive()

        async with self._admission.body(http) as body:
            unread = [body]
            # Counted before the check, or another process could see the server as drained between the two.
            self._traffic.add_requests(1)
            try:
                if http.scope["path"] not in OPEN_PATHS:
                    self._traffic.check_open()
                await self._app(http.scope, replay, send)
            finally:
                self._traffic.add_requests(-1)
                self._catalog.release(id(http.scope["state"]))


def _id_of(http: Request) -> str:
    """The caller's own id for the request if that is fit for a log, or else a new one."""
    callers_id = http.headers.get("x-request-id", "")
    if _CALLERS_ID.fullmatch(callers_id):
        return callers_id
    return secrets.token_hex(8)


async def while_connected[T](request: Request, work: Awaitable[T]) -> T:
    """Drops the work if the caller leaves. Once the body is read, that is the only message still to come."""
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        await request.receive()
        deadline.reschedule(0)

    def start_watching() -> None:
        watchers.append(asyncio.create_task(watch()))

    timer = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, start_watching)
    try:
        async with asyncio.timeout(None) as deadline:
            return await work
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
