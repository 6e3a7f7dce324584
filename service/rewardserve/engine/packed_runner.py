"""Runs the packed backend: a batch is the tokens that the prefix cache does not have yet, with no padding."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from rewardserve.backends.budgets import Budgets
from rewardserve.backends.packed import PackedBackend
from rewardserve.backends.tree import Run
from rewardserve.engine.cache import Claim, PrefixCache
from rewardserve.engine.work import NonFinite, Task
from rewardserve.model.arrays import Floats, Ints

# Beyond any vocabulary.
_UNUSED_IDS = count(2**32)
# A writing judge needs its last state, its next, and one for its prompt. Without them it runs its whole input again.
_STATES_OF_A_WRITER = 3


class PackedRunner:
    def __init__(self, backend: PackedBackend, budgets: Budgets, width: int) -> None:
        """`width` is the number of the heads' outputs."""
        self.backend = backend
        self.budgets = budgets
        self.overlaps = backend.overlaps
        self.can_widen = backend.wide is not None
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
        self._runner = runner
        self._budget = budget
        self._context = 0
        self._runs: dict[Task, Run] = {}
        self._completed: list[Task] = []
        self._wait: Callable[[], Floats] | None = None
        store = runner.backend.forward.store
        self._most_states = store.most_states
        self._resumable = set(store.states)

    @property
    def full(self) -> bool:
        crowded = self._context >= self._runner.budgets.context_tokens
        return crowded or max(self.tokens, len(self.tasks)) >= self._budget

    def add(self, task: Task) -> bool:
        ids = task.ids
        if task.claim is None and not self._is_short_of_states(task):
            task.claim = self._claim(task, ids)
        if task.claim is None:
            return False
        self.tasks.append(task)
        slots = task.claim.slots[: len(ids)]
        [missing] = (~self._runner.cache.ready[slots]).nonzero()
        if len(missing):
            stop = int(missing[-1]) + 1
            end = self._add_run(task, ids, slots, int(missing[0]), stop)
            if end < stop:
                return False
        self._completed.append(task)
        return True

    def _claim(self, task: Task, ids: Ints) -> Claim | None:
        key = _with_room_to_write(task) if self._runner.backend.writes else ids
        if task.wide:
            key = ~key  # No id is negative, so keys and values of the two types never meet in the tree.
        return self._runner.cache.claim(key)

    def _add_run(self, task: Task, ids: Ints, slots: Ints, first: int, stop: int) -> int:
        """Takes the tokens from `first` up to `stop`, or as many as the budget allows. Gives where the run ends."""
        start = self._resumed(slots, first)
        end = min(stop, start + self._budget - self.tokens)
        # Ready from now, so that later tasks of this batch share these tokens.
        self._runner.cache.ready[slots[start:end]] = True
        # It has left another input where its first new token is, so more may leave there.
        forks = (*task.item.forks, first)
        if end < stop or task.item.writes > 1:  # It will itself go on from the run's end.
            forks = (end, *forks)
        self._runs[task] = Run(ids[start:end], slots[:end], forks)
        if self._most_states:
            self._resumable.update(slots[start:end].tolist())
        self.repeated += min(end, first) - start
        self.tokens += end - start
        self._context += end
        return end

    def _is_short_of_states(self, task: Task) -> bool:
        if not self._most_states or task.item.writes <= 1:
            return False
        return _STATES_OF_A_WRITER * (self._runner.cache.claims + 1) > self._most_states

    def _resumed(self, slots: Ints, start: int) -> int:
        """A hybrid model goes on only from a token whose state is kept, or which is in this batch."""
        while self._most_states and start and slots[start - 1] not in self._resumable:
            start -= 1
        return start

    def start(self) -> None:
        if self._runs:
            self._wait = self._runner.backend.start(list(self._runs.values()), self.tasks[0].wide)

    def finish(self) -> None:
        if not self._wait:
            return
        computed = self._wait()
        if not np.isfinite(computed).all():
            raise NonFinite
        if self._runner.backend.writes:
            read_slots = [run.slots[-1:] for run in self._runs.values()]
        else:
            read_slots = [run.slots[run.start :] for run in self._runs.values()]
        self._runner.outputs[np.concatenate(read_slots)] = computed

    def settle(self) -> None:
        for task, run in self._runs.items():
            task.job.computed_tokens += len(run.ids)
        for task in self._completed:
            if not task.claim:
                continue
            if self._runner.backend.writes:
                last_slot = self._runs[task].slots[-1]
                task.write(self._runner.outputs[last_slot])
            else:
                read_slots = task.claim.slots[task.item.positions]
                task.settle(self._runner.outputs[read_slots])

    def discard(self) -> None:
        for run in self._runs.values():
            self._runner.cache.ready[run.slots[run.start :]] = False


def _with_room_to_write(task: Task) -> Ints:
    """A judge's key in the cache, in which its last token and those that it may write get slots that nothing shares.

    The last token must always run, since the head is read only at a run's end.
    """
    unshared = np.full(task.item.writes - len(task.written), next(_UNUSED_IDS))
    return np.concatenate([task.ids[:-1], unshared])
