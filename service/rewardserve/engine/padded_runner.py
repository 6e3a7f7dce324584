"""The padded path: a batch is whole items, and nothing is kept, but for a judge while it writes."""

from typing import Any

import numpy as np

from rewardserve.backends.budgets import Budgets
from rewardserve.backends.padded import PaddedBackend
from rewardserve.engine.work import NonFinite, Task
from rewardserve.model.arrays import Floats, Ints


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
        self.tokens = self.repeated = 0
        self._backend, self._budget = backend, budget
        self._new: dict[Task, Ints] = {}
        self._outputs: dict[Task, Floats] = {}

    @property
    def full(self) -> bool:
        return self.tokens >= self._budget

    def add(self, task: Task) -> bool:
        self.tasks.append(task)
        self._new[task] = task.ids[-1:] if task.past is not None else task.ids if task.tokens else task.item.ids
        self.tokens += len(self._new[task])
        return True

    def start(self) -> None:
        if whole := [task for task in self.tasks if task.item.writes == 1]:
            self._outputs = dict(zip(whole, self._backend.run([task.item for task in whole]), strict=True))
        for task, ids in self._new.items():
            if task.item.writes > 1:
                self._outputs[task], task.past = self._backend.run_on(ids, task.past)

    def finish(self) -> None:
        if not all(np.isfinite(outputs).all() for outputs in self._outputs.values()):
            raise NonFinite

    def settle(self) -> None:
        for task, outputs in self._outputs.items():
            task.job.computed_tokens += len(self._new[task])
            if task.item.writes > 1:
                task.write(outputs[0])
            else:
                task.settle(outputs)

    def discard(self) -> None:
        self._outputs.clear()
        for task in self.tasks:
            task.release()
