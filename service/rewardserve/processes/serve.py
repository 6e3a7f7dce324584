"""The life of a server, in one process or in several."""

import asyncio
import ctypes
import gc
import logging
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

import uvloop

from rewardserve.api.app import create_app
from rewardserve.api.logs import log_as_json
from rewardserve.api.monitoring.metrics import Metrics
from rewardserve.api.monitoring.recorder import check_folder
from rewardserve.api.server import Server, bind, listen
from rewardserve.api.service import Service, with_policy
from rewardserve.api.traffic import Traffic
from rewardserve.config import Config, ServerOptions
from rewardserve.engine.protocol import Engines
from rewardserve.processes.child import usable_cores
from rewardserve.processes.supervisor import Supervisor
from rewardserve.rewards.catalog import Catalog
from rewardserve.rewards.coordinator import Coordinator
from rewardserve.rewards.loading import read_settings

log = logging.getLogger(__name__)

_MOST_FRONTS = 8
_SHARED_MEMORY = "/dev/shm"


def serve(config: Config, on_listening: Callable[[str], None] = lambda url: log.info("listening on %s", url)) -> None:
    """Serves until SIGTERM or SIGINT, then answers what it has accepted and returns."""
    log_as_json(config.server.log_level)
    listener = bind(config.server)  # Before the slow part, so that a port in use is reported at once.
    check_folder(config.server)
    fronts = count_fronts(config.server)
    if fronts:
        # The counts are in mapped files, and on a full disk a write to one would kill its front.
        in_memory = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix="rewardserve-", dir=in_memory) as metrics_folder:
            supervisor = Supervisor(config, fronts, Path(metrics_folder))
            healthy = uvloop.run(supervisor.serve(listener, on_listening))
    else:
        service, coordinator = load_here(config)
        server = Server(create_app(service, config.server), service.traffic)
        for stop in (signal.SIGTERM, signal.SIGINT):  # uvicorn sets these only once it runs.
            signal.signal(stop, server.handle_exit)
        on_listening(listen(listener))
        server.run([listener])
        healthy = asyncio.run(coordinator.healthy())
    if not healthy:
        os._exit(1)  # A normal exit would wait for a stuck thread.


def count_fronts(options: ServerOptions) -> int:
    """A GPU needs several to keep it busy, and leaves the cores to them. On a CPU, the model needs the cores."""
    if options.fronts is not None:
        return options.fronts
    cores = usable_cores()
    warranted = max(1, cores // 2 - 1) if _may_use_a_gpu(options.device) else cores // 8
    return min(warranted, _MOST_FRONTS)


def _may_use_a_gpu(device: str) -> bool:
    """A guess, since asking torch would load it into this process. A wrong one costs only speed."""
    if device not in ("auto", "spread"):
        return device != "cpu"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def load_here(config: Config) -> tuple[Service, Coordinator]:
    """The whole server in this process, made of the same parts."""
    config, policy = with_policy(config)
    settings = read_settings(config)
    metrics = Metrics()
    version = ctypes.c_int64()
    engines: Engines | None = None
    if any(reward_settings.source() for reward_settings in settings.values()):
        gc.disable()  # Until the first load has ended.
        from rewardserve.engine.host import EngineHost  # Late: a server of rules never imports torch.

        engines = EngineHost(config.server, metrics.batch)
    coordinator = Coordinator(config, settings, engines, version)

    async def load() -> Catalog:
        await coordinator.load()
        catalog = Catalog(coordinator.score, engines, version)
        await coordinator.add(os.getpid(), catalog)
        return catalog

    catalog = asyncio.run(load())
    service = Service(catalog, coordinator, metrics, Traffic.new(), policy, config.server)
    return service, coordinator
