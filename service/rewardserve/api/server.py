"""The port, and uvicorn's settings."""

import ipaddress
import os
import resource
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import uvicorn
from fastapi import FastAPI

from rewardserve.api.traffic import Traffic
from rewardserve.config import ServerOptions
from rewardserve.errors import SetupError

_BACKLOG = 16_384
_INTERRUPTED_STATUS = 128 + signal.SIGINT  # As a shell reports it.


def uvicorn_config(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        access_log=False,
        proxy_headers=False,
        log_config=None,
        # Rollout workers connect all at once, and then leave their connections idle for a whole training step.
        backlog=_BACKLOG,
        timeout_keep_alive=600,
        timeout_graceful_shutdown=30,
    )


def handle_stop(traffic: Traffic, number: int) -> None:
    """A second Ctrl-C does not wait."""
    if traffic.closing and number == signal.SIGINT:
        os._exit(_INTERRUPTED_STATUS)
    traffic.close()


class Server(uvicorn.Server):
    """When told to stop, it keeps its port until it has answered what it accepted, so that /ready can say no."""

    def __init__(self, app: FastAPI, traffic: Traffic) -> None:
        super().__init__(uvicorn_config(app))
        self._traffic = traffic

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        handle_stop(self._traffic, sig)

    async def on_tick(self, counter: int) -> bool:
        should_exit = await super().on_tick(counter)
        return should_exit or self._traffic.drained


@contextmanager
def in_thread(app: FastAPI, options: ServerOptions, traffic: Traffic) -> Iterator[str]:
    listener = bind(options)
    url = listen(listener)
    server = Server(app, traffic)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(30)


def check_exposure(options: ServerOptions) -> None:
    try:
        resolved = socket.getaddrinfo(options.host or "0.0.0.0", None)
    except OSError as error:
        raise SetupError(f"cannot listen on {options.host}: {error.strerror}") from None
    addresses = {socket_address[0] for *_, socket_address in resolved}
    private = all(ipaddress.ip_address(address).is_loopback for address in addresses)
    if not (private or options.api_key or options.allow_anonymous):
        raise SetupError(
            f"others can reach {options.host}, so set REWARDSERVE_API_KEY, or pass --allow-anonymous for clients "
            "that cannot send a key"
        )


def bind(options: ServerOptions) -> socket.socket:
    check_exposure(options)
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((options.host, options.port))
    except OSError as error:
        listener.close()
        raise SetupError(f"cannot listen on {options.host} port {options.port}: {error.strerror}") from None
    return listener


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The usual 1,024 files are fewer than one rollout step's connections.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def listen(listener: socket.socket) -> str:
    """Gives its URL."""
    allow_many_connections()
    listener.listen(_BACKLOG)
    host, port = listener.getsockname()[:2]
    if ":" in host:  # IPv6.
        host = f"[{host}]"
    return f"http://{host}:{port}"
