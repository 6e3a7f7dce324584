"""From a model's files to a running engine, on the fastest path that passes the check at load."""

import gc
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.budgets import Budgets, Footprint, plan_budgets
from rewardserve.backends.cpu.products import tune
from rewardserve.backends.cuda import varlen as cuda
from rewardserve.backends.parity import ParityCheck
from rewardserve.backends.tree import fold
from rewardserve.config import EngineOptions
from rewardserve.engine import allocator
from rewardserve.engine.engine import Engine
from rewardserve.engine.packed import BlockForward, Forward, PackedRunner, make_store
from rewardserve.engine.padded import PaddedRunner
from rewardserve.engine.work import Runner
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import unmapped
from rewardserve.model.files import Folder
from rewardserve.model.heads import Heads
from rewardserve.model.rendered import Rendered

log = logging.getLogger(__name__)


def model_thread() -> ThreadPoolExecutor:
    """For all of torch's work, loading too: each further thread would get its own OpenMP team."""
    allocator.keep_freed_memory()
    return ThreadPoolExecutor(1, "model")


class Launcher:
    """Starts in two steps, since budgets can only be set once every backbone's weights are loaded."""

    def __init__(self, folder: Folder, backbone: Backbone, reload: Callable[[], Backbone]) -> None:
        self.backbone, self.needs, self._folder, self._reload = backbone, Footprint.of(backbone), folder, reload

    @torch.inference_mode()
    def start(
        self,
        heads: Heads,
        options: EngineOptions,
        spare: int,
        max_length: int,
        worker: Executor,
        quantize: Callable[[Backbone], None] | None = None,
    ) -> Engine:
        budgets = plan_budgets(options, self.backbone.device.type, self.needs, spare, max_length)
        check = ParityCheck(self.backbone, self._folder.tokenizer, self._folder.max_length, bool(quantize))
        tune(self.backbone, quantize)
        unmapped(self.backbone)  # Only now, since tuning has replaced most of them.
        runner = (self._packed if self.backbone.packable else self._padded)(heads, budgets, check)
        if runner is None:
            if quantize:
                raise SetupError(f"{self._folder.source}: quantized, it is too far from the plain forward")
            log.warning("%s: loading it again, with transformers' own modules", self._folder.source)
            del self.backbone.body
            gc.collect()  # A model holds cycles, and two copies may not fit.
            self.backbone = unmapped(self._reload())
            runner = self._packed(heads, budgets, check) or self._padded(heads, budgets, check)
        runner = runner or PaddedRunner(self.backbone, heads, budgets, alone=True)
        allocator.release_freed_memory()
        return Engine(runner, worker, options.queue_tokens)

    def _packed(self, heads: Heads, budgets: Budgets, check: ParityCheck) -> Runner | None:
        if self.backbone.packable:
            self.backbone.pack(True)
            if forward := choose_forward(self.backbone, budgets, check):
                return PackedRunner(forward, heads, budgets, overlaps=self.backbone.device.type == "cuda")
            self.backbone.pack(False)
        return None

    def _padded(self, heads: Heads, budgets: Budgets, check: ParityCheck) -> Runner | None:
        return PaddedRunner(self.backbone, heads, budgets) if check.passes("padded", self.backbone) else None


def choose_forward(backbone: Backbone, budgets: Budgets, check: ParityCheck) -> Forward | None:
    def passes(forward: Forward) -> bool:
        return check.passes(forward.name, partial(_in_two_batches, forward))

    store = make_store(backbone, budgets.slots + 1)  # The last slot is for a graph's padding.
    store[:, :, : budgets.cache_tokens] = 0  # Takes the cache's memory now, and not during the first requests.
    if cuda.has_flash_kernel(backbone) and passes(eager := cuda.VarlenForward(backbone, store, cuda.flash_kernel())):
        sizes = [size for size in cuda.GRAPH_SIZES if size.context <= budgets.context_tokens]
        graphed = cuda.GraphedForward(eager, cuda.graph_capture(), sizes)
        return graphed if passes(graphed) else eager
    return blocks if passes(blocks := BlockForward(backbone, store)) else None


def _in_two_batches(forward: Forward, items: Sequence[Rendered]) -> Tensor:
    """The second batch reads what the first left in the cache."""
    runs, paths = fold([item.ids for item in items])
    features = torch.cat([forward(part) for part in (runs[:1], runs[1:]) if part])
    return features[torch.from_numpy(np.concatenate(paths))]
