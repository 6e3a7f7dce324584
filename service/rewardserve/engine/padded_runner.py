"""Runs the padded backend: a batch is whole items, and nothing is kept, except for a judge while it writes."""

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
        self.backend = backend
        self.budgets = budgets

    def describe(self) -> dict[str, Any]:
        return self.backend.describe()

    def batch(self, budget: int) -> "PaddedBatch":
        return PaddedBatch(self.backend, budget)


class PaddedBatch:
    def __init__(self, backend: PaddedBackend, budget: int) -> None:
        self.tasks: list[Task] = []
        self.tokens = self.repeated = 0
        self._backend = backend
        self._budget = budget
        self._new_ids: dict[Task, Ints] = {}
        self._outputs: dict[Task, Floats] = {}

    @property
    def full(self) -> bool:
        return self.tokens >= self._budget

    def add(self, task: Task) -> bool:
        self.tasks.append(task)
        if task.past is not None:
            ids = task.ids[-1:]
        elif task.tokens:  # A judge whose `past` was dropped runs again what it has written.
            ids = task.ids
        else:
            ids = task.item.ids
        self._new_ids[task] = ids
        self.tokens += len(ids)
        return True

    def start(self) -> None:
        one_pass_tasks = [task for task in self.tasks if task.item.writes == 1]
        if one_pass_tasks:
            outputs = self._backend.run([task.item for task in one_pass_tasks])
            self._outputs = dict(zip(one_pass_tasks, outputs, strict=True))
        for task, ids in self._new_ids.items():
            if task.item.writes > 1:
                self._outputs[task], task.past = self._backend.run_on(ids, task.past)

    def finish(self) -> None:
        if not all(np.isfinite(outputs).all() for outputs in self._outputs.values()):
            raise NonFinite

    def settle(self) -> None:
        for task, outputs in self._outputs.items():
            task.job.computed_tokens += len(self._new_ids[task])
            if task.item.writes > 1:
                task.write(outputs[0])
            else:
                task.settle(outputs)

    def discard(self) -> None:
        self._outputs.clear()
        for task in self.tasks:
            task.release()
