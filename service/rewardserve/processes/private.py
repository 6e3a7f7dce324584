"""A server on loopback for one program alone: an offline command, or a replica on Ray."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from pydantic import SecretStr

from rewardserve.api.app import create_app
from rewardserve.api.server import in_thread
from rewardserve.client import Client
from rewardserve.config import Config
from rewardserve.errors import RewardserveError, SetupError
from rewardserve.processes.child import SPAWN, follow_parent
from rewardserve.processes.serve import count_fronts, load_here, serve

_LOOPBACK = {"host": "127.0.0.1", "port": 0}


@contextmanager
def private_server(config: Config) -> Iterator[Client]:
    """Lets an offline command score through HTTP, as any caller does. Only the client that it gives knows the key."""
    key = secrets.token_hex(16)
    config = with_options(config, **_LOOPBACK, api_key=SecretStr(key), log_level="warning", record=None)
    if count_fronts(config.server):
        server = child_server(config)
    else:
        service, _ = load_here(config)
        server = in_thread(create_app(service, config.server), config.server, service.traffic)
    with server as url, Client(url, api_key=key) as client:
        yield client


@contextmanager
def child_server(config: Config) -> Iterator[str]:
    """Gives its URL. It ends with the block, or with this process."""
    ours, theirs = SPAWN.Pipe(duplex=False)
    config = with_options(config, **_LOOPBACK)
    process = SPAWN.Process(target=_serve, args=(config, theirs), name="rewardserve")
    with theirs:
        process.start()
    try:
        yield _wait_for_url(ours)
    finally:
        process.terminate()
        process.join(30)
        process.kill()


def with_options(config: Config, **options: object) -> Config:
    server = config.server.model_copy(update=options)
    return config.model_copy(update={"server": server})


def _wait_for_url(child: Connection) -> str:
    """The child sends its URL once it listens, or else the error that stopped it."""
    try:
        report: str | RewardserveError = child.recv()
    except EOFError:
        raise SetupError("the server's process has died; was there too little memory?") from None
    if isinstance(report, RewardserveError):
        raise report
    return report


def _serve(config: Config, parent: Connection) -> None:
    follow_parent()
    try:
        serve(config, on_listening=parent.send)
    except RewardserveError as error:
        parent.send(error)
