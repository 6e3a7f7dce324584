"""A server on loopback for one program alone: an offline command, or a replica on Ray."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    """For offline commands, which so take the same way as any caller. Only their own client knows its key."""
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
    process = SPAWN.Process(target=_serve, args=(with_options(config, **_LOOPBACK), theirs), name="rewardserve")
    with theirs:
        process.start()
    try:
        report: str | RewardserveError = SetupError("the server's process has died; was there too little memory?")
        with suppress(EOFError):
            report = ours.recv()
        if isinstance(report, RewardserveError):
            raise report
        yield report
    finally:
        process.terminate()
        process.join(30)
        process.kill()


def with_options(config: Config, **options: object) -> Config:
    return config.model_copy(update={"server": config.server.model_copy(update=options)})


def _serve(config: Config, parent: Connection) -> None:
    follow_parent()
    try:
        serve(config, on_listening=parent.send)
    except RewardserveError as error:
        parent.send(error)
