"""The padded path: a batch is whole items, and nothing is kept."""

from typing import Any

import numpy as np

from rewardserve.backends.budgets import Budgets
from rewardserve.backends.padded import PaddedBackend
from rewardserve.engine.work import NonFinite, Task
from rewardserve.model.arrays import Floats


class PaddedRunner:
    overlaps = can_widen = False
    cached_tokens = 0

    def __init__(self, backend: PaddedBackend, budgets: Budgets) -> None:
        self.backend, self.budgets = backend, budgets

    def describe(self) -> dict[str, Any]:
        return self.backend.describe()

    def batch(self, budget: int) -> "PaddedBatch":
        return PaddedBatch(self.backend, budget)


class PaddedBatch:
    def __init__(self, backend: PaddedBackend, budget: int) -> None:
        self.tasks: list[Task] = []
        self.tokens = 0
        self._backend, self._budget = backend, budget
        self._outputs: list[Floats] = []

    @property
    def full(self) -> bool:
        return self.tokens >= self._budget

    def add(self, task: Task) -> bool:
        self.tasks.append(task)
        self.tokens += len(task.item.ids)
        return True

    def start(self) -> None:
        self._outputs = self._backend.run([task.item for task in self.tasks])

    def finish(self) -> None:
        if not all(np.isfinite(outputs).all() for outputs in self._outputs):
            raise NonFinite

    def settle(self) -> None:
        for task, outputs in zip(self.tasks, self._outputs, strict=True):
            task.job.computed_tokens += len(task.item.ids)
            task.settle(outputs)

    def discard(self) -> None:
        self._outputs.clear()
