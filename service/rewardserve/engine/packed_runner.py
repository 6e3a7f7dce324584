"""The packed path: a batch is the tokens that the prefix cache does not have yet, with no padding."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from rewardserve.backends.budgets import Budgets
from rewardserve.backends.packed import PackedBackend
from rewardserve.backends.tree import Run
from rewardserve.engine.cache import PrefixCache
from rewardserve.engine.work import NonFinite, Task
from rewardserve.model.arrays import Floats, Ints

_UNUSED_IDS = count(2**32)
# Its last state, its next, and one for its prompt. One that lost its state would run its whole input again.
_STATES_OF_A_WRITER = 3


class PackedRunner:
    def __init__(self, backend: PackedBackend, budgets: Budgets, width: int) -> None:
        """`width` is the number of the heads' outputs."""
        self.backend, self.budgets = backend, budgets
        self.overlaps, self.can_widen = backend.overlaps, backend.wide is not None
        self.cache = PrefixCache(budgets.slots, budgets.cache_tokens)
        # Every head's output at every cached token, so a cached token never runs again, whoever reads it.
        self.outputs = np.empty((budgets.slots, width), dtype=np.float32)

    @property
    def cached_tokens(self) -> int:
        return self.cache.used

    def describe(self) -> dict[str, Any]:
        return self.backend.describe() | {"cache_tokens": self.cache.keep}

    def batch(self, budget: int) -> "PackedBatch":
        return PackedBatch(self, budget)


class PackedBatch:
    def __init__(self, runner: PackedRunner, budget: int) -> None:
        self.tasks: list[Task] = []
        self.tokens = self.repeated = 0
        self._runner, self._budget, self._context = runner, budget, 0
        self._runs: dict[Task, Run] = {}
        self._completed: list[Task] = []
        self._wait: Callable[[], Floats] | None = None
        store = runner.backend.forward.store
        self._most_states, self._resumable = store.most_states, set(store.states)

    @property
    def full(self) -> bool:
        crowded = self._context >= self._runner.budgets.context_tokens
        return crowded or max(self.tokens, len(self.tasks)) >= self._budget

    def add(self, task: Task) -> bool:
        cache, ids = self._runner.cache, task.ids
        if task.claim is None and not self._is_short_of_states(task):
            key = _with_room_to_write(task) if self._runner.backend.writes else ids
            # No id is negative, so keys and values of the two types never meet in the tree.
            task.claim = cache.claim(~key if task.wide else key)
        if task.claim is None:
            return False
        self.tasks.append(task)
        path = task.claim.path[: len(ids)]
        [missing] = (~cache.ready[path]).nonzero()
        if len(missing):
            first, stop = int(missing[0]), int(missing[-1]) + 1
            start = self._resumed(path, first)
            end = min(stop, start + self._budget - self.tokens)
            # Ready from now, so that later tasks of this batch share these tokens.
            cache.ready[path[start:end]] = True
            # It goes on from its end, or has left another input where its first new token is.
            forks = *[end] * (end < stop or task.item.writes > 1), *task.item.forks, first
            self._runs[task] = Run(ids[start:end], path[:end], forks)
            if self._most_states:
                self._resumable.update(path[start:end].tolist())
            self.repeated += min(end, first) - start
            self.tokens += end - start
            self._context += end
            if end < stop:
                return False
        self._completed.append(task)
        return True

    def _is_short_of_states(self, task: Task) -> bool:
        is_limited = self._most_states and task.item.writes > 1
        return bool(is_limited) and _STATES_OF_A_WRITER * (self._runner.cache.claims + 1) > self._most_states

    def _resumed(self, path: Ints, start: int) -> int:
        """A hybrid model goes on only from a token whose state is kept, or which is in this batch."""
        while self._most_states and start and path[start - 1] not in self._resumable:
            start -= 1
        return start

    def start(self) -> None:
        if self._runs:
            self._wait = self._runner.backend.start(list(self._runs.values()), self.tasks[0].wide)

    def finish(self) -> None:
        if self._wait:
            if not np.isfinite(computed := self._wait()).all():
                raise NonFinite
            read = [run.path[-1 if self._runner.backend.writes else run.start :] for run in self._runs.values()]
            self._runner.outputs[np.concatenate(read)] = computed

    def settle(self) -> None:
        for task, run in self._runs.items():
            task.job.computed_tokens += len(run.ids)
        for task in self._completed:
            if task.claim and self._runner.backend.writes:
                task.write(self._runner.outputs[self._runs[task].path[-1]])
            elif task.claim:
                task.settle(self._runner.outputs[task.claim.path[task.item.positions]])

    def discard(self) -> None:
        for run in self._runs.values():
            self._runner.cache.ready[run.path[run.start :]] = False


def _with_room_to_write(task: Task) -> Ints:
    """Its last token, where alone the head is read, and those that it may write get slots that nothing shares."""
    return np.concatenate([task.ids[:-1], np.full(task.item.writes - len(task.written), next(_UNUSED_IDS))])
