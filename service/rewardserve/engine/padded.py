"""The padded path, for any model that transformers can run. Items of like length share a forward pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.budgets import Budgets
from rewardserve.engine.work import NonFinite, Task
from rewardserve.model.arrays import Floats
from rewardserve.model.heads import Heads

# Padding is worth its cost while it is less than that of one more pass, counted here in tokens.
_PASS_COST = {"cpu": 48, "cuda": 2048}


class PaddedRunner:
    overlaps = False
    cached_tokens = 0

    def __init__(self, backbone: Backbone, heads: Heads, budgets: Budgets, alone: bool = False) -> None:
        """`alone` is for a model whose scores change with padding."""
        self.backbone, self.heads, self.budgets, self.alone = backbone, heads, budgets, alone

    def describe(self) -> dict[str, Any]:
        return {"path": "single" if self.alone else "padded"}

    def batch(self, budget: int) -> "PaddedBatch":
        return PaddedBatch(self, budget)


class PaddedBatch:
    def __init__(self, runner: PaddedRunner, budget: int) -> None:
        self.tasks: list[Task] = []
        self.tokens = 0
        self._runner, self._budget = runner, budget
        self._outputs: dict[Task, Floats] = {}

    @property
    def full(self) -> bool:
        return self.tokens >= self._budget

    def add(self, task: Task) -> bool:
        self.tasks.append(task)
        self.tokens += len(task.item.ids)
        return True

    def start(self) -> None:
        for group in self._groups():
            features = self._runner.backbone.run_padded([task.item for task in group])
            outputs = self._runner.heads(torch.cat(features)).cpu().split([len(rows) for rows in features])
            self._outputs.update(zip(group, (rows.numpy() for rows in outputs), strict=True))

    def finish(self) -> None:
        if not all(np.isfinite(outputs).all() for outputs in self._outputs.values()):
            raise NonFinite

    def settle(self) -> None:
        for task, outputs in self._outputs.items():
            task.job.computed_tokens += len(task.item.ids)
            task.settle(outputs)

    def discard(self) -> None:
        self._outputs.clear()

    def _groups(self) -> Iterator[list[Task]]:
        allowance = -1 if self._runner.alone else _PASS_COST[self._runner.backbone.device.type]
        group: list[Task] = []
        padding = 0
        for task in sorted(self.tasks, key=lambda task: -len(task.item.ids)):
            padding += len(group[0].item.ids) - len(task.item.ids) if group else 0
            if group and padding > allowance:
                yield group
                group, padding = [], 0
            group.append(task)
        yield group
