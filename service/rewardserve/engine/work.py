"""The units of work: a job is a request's items, a task is one of them, and a batch is one forward pass."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rewardserve.backends.budgets import Budgets
from rewardserve.engine.cache import Claim
from rewardserve.engine.protocol import Outputs
from rewardserve.errors import ItemError
from rewardserve.model.arrays import Floats, Ints
from rewardserve.model.next_token import SHARED_COLUMNS, NextToken
from rewardserve.model.rendered import Rendered


class Job:
    def __init__(self, items: Sequence[Rendered]) -> None:
        self.future: Future[Outputs] = Future()
        """Cancelling it drops the work that is left."""
        self.waiting = deque(Task(item, self, index) for index, item in enumerate(items))
        self.tokens = sum(len(item.ids) for item in items)
        self.computed_tokens = 0
        self.turn_tokens = 0
        self.arrived = time.perf_counter()
        self.started: float | None = None
        self._size = len(items)
        self._results: dict[int, Floats | ItemError] = {}

    def record(self, index: int, result: Floats | ItemError) -> None:
        self._results[index] = result
        if len(self._results) == self._size:
            results = [self._results[n] for n in range(self._size)]
            queue_seconds = (self.started or 0) - self.arrived
            with suppress(InvalidStateError):  # The caller may leave at any moment.
                self.future.set_result(Outputs(results, self.computed_tokens, queue_seconds))

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


@dataclass(slots=True, eq=False)
class Task:
    item: Rendered
    job: Job
    index: int
    claim: Claim | None = None
    """Its slots in the prefix cache, held from its first batch until it is closed."""
    wide: bool = False
    """It has overflowed, and now runs alone in the type with more range."""
    closed: bool = False
    written: list[Floats] = field(default_factory=list)
    """For a judge: a row for each token that it has written."""
    tokens: list[int] = field(default_factory=list)
    """The ids that it has written."""
    past: Any = None
    """On the padded backend, transformers' cache of all its tokens but the last."""
    paused: bool = False
    """It has written a token, and must be queued again for the next."""

    @property
    def ids(self) -> Ints:
        if self.tokens:
            return np.concatenate([self.item.ids, self.tokens])
        return self.item.needed_ids

    def write(self, row: Floats) -> None:
        token = NextToken.of(row[-SHARED_COLUMNS:])
        self.written.append(row.copy())
        self.tokens.append(token.likeliest)
        self.paused = not token.ends and len(self.written) < self.item.writes
        if not self.paused:
            self.settle(np.stack(self.written))

    @property
    def wanted(self) -> bool:
        return not self.closed and not self.job.future.done()

    def settle(self, result: Floats | ItemError) -> None:
        self.close()
        self.job.record(self.index, result)

    def release(self) -> None:
        if self.claim:
            self.claim.release()
        self.claim = self.past = None

    def close(self) -> None:
        self.release()
        self.closed = True


class NonFinite(Exception):
    """A batch gave a NaN or an infinity."""


class Batch(Protocol):
    tasks: list[Task]
    """Every task that has a part in the batch."""
    tokens: int
    repeated: int
    """Those of its tokens that are cached, and run again to find a recurrent state."""

    @property
    def full(self) -> bool: ...

    def add(self, task: Task) -> bool:
        """Takes as much of the task as there is room for. True if none of it is left."""

    def start(self) -> None:
        """Begins the forward pass. On a GPU it returns before the pass is over."""

    def finish(self) -> None:
        """Waits for the pass, and checks its outputs."""

    def settle(self) -> None:
        """Answers the tasks that it has completed."""

    def discard(self) -> None:
        """After a failure: forgets whatever the batch has computed."""


class Runner(Protocol):
    budgets: Budgets
    overlaps: bool
    """Whether the next batch can be prepared while one runs."""
    can_widen: bool
    """Whether a task that gives a NaN may have overflowed, and can run again as `wide`."""

    @property
    def cached_tokens(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """Which backend this is, for `/models`."""

    def batch(self, budget: int) -> Batch: ...
