"""The packed path: a batch is the tokens that the prefix cache does not have yet, with no padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.budgets import Budgets
from rewardserve.backends.tree import Run
from rewardserve.engine.cache import PrefixCache
from rewardserve.engine.work import NonFinite, Task
from rewardserve.model.arrays import Floats
from rewardserve.model.heads import Heads


class Forward(Protocol):
    """The part of the packed path that depends on the device."""

    name: str

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        """[tokens, features]. Leaves each token's keys and values in its slot."""


def make_store(backbone: Backbone, slots: int) -> Tensor:
    """[layers, 2, slots, heads, width]. On a CPU, a slot takes no memory until it is first used."""
    layers, heads, width = backbone.token_shape
    shape = layers, 2, slots, heads, width
    if backbone.device.type == "cuda":
        return torch.empty(shape, dtype=backbone.dtype, device=backbone.device)
    # NumPy asks Linux for huge pages, which makes that first use far cheaper.
    memory = np.empty(math.prod(shape) * backbone.dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(memory).view(backbone.dtype).view(shape).to(backbone.device)


class BlockForward:
    name = "blocks"

    def __init__(self, backbone: Backbone, store: Tensor) -> None:
        self._backbone, self._store = backbone, store

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        return self._backbone.run_packed(BlockAttention(runs, self._store.device, self._store))


class PackedRunner:
    def __init__(self, forward: Forward, heads: Heads, budgets: Budgets, overlaps: bool) -> None:
        self.forward, self.heads, self.budgets, self.overlaps = forward, heads, budgets, overlaps
        self.cache = PrefixCache(budgets.slots, budgets.cache_tokens)
        # Every head's output at every cached token, so a cached token never runs again, whoever reads it.
        self.outputs = np.empty((budgets.slots, heads.width), dtype=np.float32)

    @property
    def cached_tokens(self) -> int:
        return self.cache.used

    def describe(self) -> dict[str, Any]:
        return {"path": "packed", "attention": self.forward.name, "cache_tokens": self.cache.keep}

    def batch(self, budget: int) -> "PackedBatch":
        return PackedBatch(self, budget)


class PackedBatch:
    def __init__(self, runner: PackedRunner, budget: int) -> None:
        self.tasks: list[Task] = []
        self.tokens = 0
        self._runner, self._budget, self._context = runner, budget, 0
        self._runs: dict[Task, Run] = {}
        self._completed: list[Task] = []
        self._wait: Callable[[], Floats] | None = None

    @property
    def full(self) -> bool:
        crowded = self._context >= self._runner.budgets.context_tokens
        return crowded or max(self.tokens, len(self.tasks)) >= self._budget

    def add(self, task: Task) -> bool:
        cache, ids = self._runner.cache, task.item.needed_ids
        task.claim = task.claim or cache.claim(ids)
        if task.claim is None:
            return False
        self.tasks.append(task)
        path = task.claim.path
        if len(missing := np.flatnonzero(~cache.ready[path])):
            start, stop = missing[0], missing[-1] + 1
            end = min(stop, start + self._budget - self.tokens)
            # Ready from now, so that later tasks of this batch share these tokens.
            cache.ready[path[start:end]] = True
            self._runs[task] = Run(ids[start:end], path[:end])
            self.tokens += int(end - start)
            self._context += int(end)
            if end < stop:
                return False
        self._completed.append(task)
        return True

    def start(self) -> None:
        if self._runs:
            self._wait = _fetch(self._runner.heads(self._runner.forward(list(self._runs.values()))))

    def finish(self) -> None:
        if self._wait:
            if not np.isfinite(computed := self._wait()).all():
                raise NonFinite
            self._runner.outputs[np.concatenate([run.path[run.start :] for run in self._runs.values()])] = computed

    def settle(self) -> None:
        for task, run in self._runs.items():
            task.job.computed_tokens += len(run.ids)
        for task in self._completed:
            if task.claim:
                task.settle(self._runner.outputs[task.claim.path[task.item.positions]])

    def discard(self) -> None:
        for run in self._runs.values():
            self._runner.cache.ready[run.path[run.start :]] = False


def _fetch(outputs: Tensor) -> Callable[[], Floats]:
    """Begins the copy to the host. The result waits for that copy, and not for batches started after it."""
    if not outputs.is_cuda:
        return outputs.numpy
    on_host = outputs.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(outputs.device).record_event()

    def wait() -> Floats:
        copied.synchronize()
        return on_host.numpy()

    return wait
