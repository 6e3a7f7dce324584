"""The engine's process: every backbone, queue and cache, behind a channel for each front."""

import gc
from pathlib import Path

from rewardserve.api.monitoring.metrics import Metrics
from rewardserve.channel import Channel
from rewardserve.config import ServerOptions
from rewardserve.engine.proxy import EngineService
from rewardserve.processes.child import Ends, on_arrival


async def main(ends: Ends, options: ServerOptions, metrics_folder: Path) -> None:
    gc.disable()  # Until the first load has ended.
    from rewardserve.engine.host import EngineHost

    metrics = Metrics(metrics_folder)
    service = EngineService(EngineHost(options, metrics.batch))
    on_arrival(ends.door, lambda end: Channel("a front", service).connect(end))
    supervisor = await Channel("the supervisor", service).connect(ends.channel)
    await supervisor.closed.wait()
