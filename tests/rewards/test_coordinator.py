"""The order of a swap, where a front starts in the middle of it."""

import asyncio
from ctypes import c_int64
from types import SimpleNamespace

from rewardserve.rewards.coordinator import Coordinator
from rewardserve.rewards.loading import read_settings
from tests.support.servers import configure


class Engines:
    def __init__(self):
        self.loads, self.unloaded = 0, set()

    async def load(self, sources):
        self.loads += 1
        spec = SimpleNamespace(kind="bt", choices=())
        return {"only": SimpleNamespace(engine=self.loads, spec=spec, fingerprint="", facts={}, calibration=None)}

    async def probe(self, model, aggregate):
        return [0.0]

    async def unload(self, engines):
        self.unloaded |= engines


class SlowFront:
    def __init__(self):
        self.prepared, self.go = [], asyncio.Event()

    async def prepare(self, version, changes):
        self.prepared.append((version, changes.models["only"].engine))
        await self.go.wait()


def test_a_front_that_a_swap_overtakes_starts_on_the_new_weights():
    async def run():
        engines, front = Engines(), SlowFront()
        config = configure("anywhere")
        coordinator = Coordinator(config, read_settings(config), engines, c_int64())
        await coordinator.load()
        joining = asyncio.create_task(coordinator.add(1, front))
        await asyncio.sleep(0)
        await coordinator.reload("only")
        front.go.set()
        await joining
        return front.prepared, engines.unloaded

    assert asyncio.run(run()) == ([(0, 1), (1, 2)], {1})
