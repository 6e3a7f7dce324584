"""The engine's process: every backbone, queue and cache, behind a channel for each front."""

import gc
from functools import partial
from pathlib import Path

from rewardserve.api.metrics import Metrics
from rewardserve.channel import Channel
from rewardserve.config import ServerOptions
from rewardserve.engine.proxy import EngineService
from rewardserve.processes.child import Ends, on_arrival


async def main(ends: Ends, options: ServerOptions, metrics_folder: Path) -> None:
    gc.disable()  # Until the first load has ended.
    from rewardserve.engine.host import EngineHost

    service = EngineService(EngineHost(options, Metrics(metrics_folder).batch))
    on_arrival(ends.door, partial(Channel.open, peer="a front", handler=service))
    supervisor = await Channel.open(ends.channel, "the supervisor", service)
    await supervisor.closed.wait()
