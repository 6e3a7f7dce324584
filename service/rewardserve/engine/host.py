"""The engines of one server, in this process: loading them, running them, and freeing them."""

import asyncio
import atexit
import gc
import logging
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from operator import attrgetter

import torch

from rewardserve.backends.budgets import Memory, share_memory
from rewardserve.config import Aggregate, ServerOptions
from rewardserve.data.sample import Sample
from rewardserve.engine import allocator
from rewardserve.engine.engine import Engine
from rewardserve.engine.group import Group
from rewardserve.engine.protocol import EngineStatus, LoadedModel, ModelSource, Outputs
from rewardserve.engine.startup import model_thread
from rewardserve.errors import ItemError, Overloaded, RewardserveError, SetupError, about_reward
from rewardserve.model.calibration import read_calibration
from rewardserve.model.checkpoint import Checkpoint
from rewardserve.model.device import choose_device, devices_of
from rewardserve.model.formats import read_checkpoint, read_language_model
from rewardserve.model.probes import PROBES
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.scores import aggregated, position_values

log = logging.getLogger(__name__)
atexit.register(gc.unfreeze)  # Or else Triton lists its frozen objects as leaks, in the log.


class EngineHost:
    def __init__(self, options: ServerOptions, on_batch: Callable[[str, int, float], None]) -> None:
        """`on_batch` gets the name of the backbone's first reward, the batch's tokens, and its seconds."""
        self.engines: dict[int, Engine] = {}
        self._options = options
        self._on_batch = on_batch
        self._numbers = count()
        self._worker = model_thread()
        self._files = ThreadPoolExecutor(4, "files")
        self._share: Memory | None = None
        watch = partial(_watch, weakref.ref(self), options.stuck_seconds)
        threading.Thread(target=watch, name="watchdog", daemon=True).start()

    async def load(self, sources: Mapping[str, ModelSource]) -> dict[str, LoadedModel]:
        known = set(self.engines)
        try:
            return await self._load(sources)
        except RewardserveError as error:
            failure = type(error)(*error.args)
        except Exception as error:
            log.exception("loading failed")
            failure = SetupError(f"loading failed: {error!r}")
        finally:
            gc.enable()
        await self.unload(self.engines.keys() - known)  # Outside the handlers, whose traceback holds the weights.
        raise failure

    async def unload(self, engines: Collection[int]) -> None:
        while not all(self.engines[number].idle for number in engines):
            await asyncio.sleep(0.01)
        old = [weakref.ref(self.engines.pop(number)) for number in engines]
        await asyncio.wrap_future(self._worker.submit(_free_memory))
        if any(engine() for engine in old):
            log.warning("the old weights are still in use, and are freed later")

    async def probe(self, model: LoadedModel, aggregate: Aggregate | None) -> list[float]:
        items = await asyncio.get_running_loop().run_in_executor(self._files, _rendered_probes, model)
        outputs = await self.run(model.engine, items)
        scores = []
        for rows in outputs.items:
            if isinstance(rows, ItemError):
                return []
            values = position_values(model.spec, model.own_outputs(rows))
            scores.append(aggregated(model.spec, values, aggregate))
        return scores

    def submit(self, engine: int, items: Sequence[Rendered]) -> Future[Outputs]:
        if engine not in self.engines:
            raise Overloaded("the weights that the request was rendered for are gone")
        # Once this turn of the loop is over, so that calls which came together share a batch and one hand-over.
        asyncio.get_running_loop().call_soon(self.engines[engine].wake)
        return self.engines[engine].enqueue(items)

    def run(self, engine: int, items: Sequence[Rendered]) -> Awaitable[Outputs]:
        return asyncio.wrap_future(self.submit(engine, items))

    async def status(self) -> dict[int, EngineStatus]:
        return {number: engine.status() for number, engine in self.engines.copy().items()}

    def check_progress(self, stuck_seconds: float) -> None:
        """The engines share one thread, so all are lost if one is stuck."""
        engines = list(self.engines.values())
        now = time.monotonic()
        if any(now - (engine.busy_since or now) > stuck_seconds for engine in engines):
            for engine in engines:
                engine.abandon(f"the model's worker is stuck: a batch has taken over {stuck_seconds:g} seconds")

    async def _load(self, sources: Mapping[str, ModelSource]) -> dict[str, LoadedModel]:
        on_thread = asyncio.get_running_loop().run_in_executor
        checkpoints = {name: await on_thread(self._files, _read, name, source) for name, source in sources.items()}
        stamps = [checkpoint.stamps for checkpoint in checkpoints.values()]
        hashing = {
            name: self._files.submit(attrgetter("fingerprint"), checkpoint) for name, checkpoint in checkpoints.items()
        }
        # Batches wait meanwhile: transformers changes torch's process-wide defaults while it loads.
        groups = await on_thread(self._worker, self._start, sources, checkpoints)
        models = {}
        for number, group in groups.items():
            engine = self.engines[number]
            for name in group.names:
                files = await asyncio.wrap_future(hashing[name])
                models[name] = await group.describe(name, number, engine, files)
            engine.on_batch = partial(self._on_batch, group.names[0])
        if stamps != [checkpoint.stamps for checkpoint in checkpoints.values()]:
            raise SetupError("the checkpoint's files were written to while they were being loaded")
        return {name: models[name] for name in checkpoints}

    def _start(self, sources: Mapping[str, ModelSource], checkpoints: dict[str, Checkpoint]) -> dict[int, Group]:
        device = choose_device(self._options.device)
        sharing: dict[object, dict[str, Checkpoint]] = defaultdict(dict)
        for name, checkpoint in checkpoints.items():
            is_judge = bool(checkpoint.spec.choices)
            backbone = (tuple(checkpoint.folder.weight_files), checkpoint.model_class, is_judge)
            sharing[backbone][name] = checkpoint
        groups = {}
        for members in sharing.values():
            number = next(self._numbers)
            groups[number] = Group(members, sources, self._options, device)
        if self._share is None:  # New weights get the budgets of those that they replace.
            devices = devices_of(self._options.device, device)
            self._share = share_memory(self._options, devices, [group.needs for group in groups.values()])
        for number, group in groups.items():
            self.engines[number] = group.start(self._share, self._worker)
        _free_memory()
        return groups


def _read(name: str, source: ModelSource) -> Checkpoint:
    with about_reward(name):
        if source.choices:
            return read_language_model(source.path, source.choices)
        checkpoint = read_checkpoint(source.path, source.options, source.backbone)
        if source.options.standardize is False:
            return checkpoint
        calibration = read_calibration(checkpoint.own_folder)
        if calibration:
            return replace(checkpoint, calibration=calibration, moments=calibration.moments)
        if source.options.standardize and not _has_usable_moments(checkpoint):
            advice = "state them, or run rewardtrain calibrate"
            raise SetupError(f"standardize: {source.path} records no mean and std; {advice}")
        return checkpoint


def _has_usable_moments(checkpoint: Checkpoint) -> bool:
    if not checkpoint.moments:
        return False
    return checkpoint.moments[1] > 0


def _rendered_probes(model: LoadedModel) -> list[Rendered]:
    renderer = Renderer(model.tokenizer.value, model.spec, model.max_length)
    items = []
    for sample in PROBES:
        with suppress(ItemError):  # A low limit has no room for some.
            items.append(renderer.render(sample, truncate="completion"))
    return items or [renderer.render(Sample("", "4", reference="4"))]


def _free_memory() -> None:
    """Models hold cycles, so only a full collection frees one. What it leaves is long-lived, and not walked again."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    torch.cuda.empty_cache()
    allocator.release_freed_memory()


def _watch(host_ref: "weakref.ref[EngineHost]", stuck_seconds: float) -> None:
    while host := host_ref():
        host.check_progress(stuck_seconds)
        del host  # Or else this thread would keep it alive.
        time.sleep(min(1, stuck_seconds / 2))
