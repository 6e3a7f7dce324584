"""Runs the jobs of one backbone, a batch at a time, and keeps a failure to the request that caused it."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future

import psutil
import torch

from rewardserve.engine import allocator
from rewardserve.engine.protocol import EngineStatus, Outputs, check_size
from rewardserve.engine.queue import FairQueue
from rewardserve.engine.work import Batch, Job, NonFinite, Runner, Task
from rewardserve.errors import NonFiniteScore, Overloaded, RewardserveError
from rewardserve.model.rendered import Rendered

log = logging.getLogger(__name__)

# How often freed memory goes back to the kernel. Seldom, since the next batch must fault it in again.
_RELEASE_SECONDS = 20


class Engine:
    def __init__(self, runner: Runner, worker: Executor, queue_tokens: int) -> None:
        """`worker` has one thread. Engines that share it take turns, a batch each."""
        self.runner = runner
        self.batch_tokens = runner.budgets.batch_tokens
        self.queue_tokens = queue_tokens
        self.queued_tokens = 0
        self.busy_since: float | None = None
        """When the running batch began, by `time.monotonic`."""
        self.on_batch: Callable[[int, float], None] = lambda tokens, seconds: None
        self._worker = worker
        self._queue = FairQueue(self.batch_tokens)
        self._jobs: dict[Future[Outputs], Job] = {}
        self._running: list[Batch] = []
        self._stepping = False
        self._released = time.monotonic()
        self._failure: str | None = None
        self._lock = threading.Lock()

    @property
    def alive(self) -> bool:
        return self._failure is None

    @property
    def idle(self) -> bool:
        if not self.alive:
            return True
        return not self._stepping and not self._queue

    def status(self) -> EngineStatus:
        cache_tokens = self.runner.describe().get("cache_tokens", 0)
        return EngineStatus(
            alive=self.alive,
            queued_tokens=self.queued_tokens,
            queue_tokens=self.queue_tokens,
            cached_tokens=self.runner.cached_tokens,
            cache_tokens=cache_tokens,
            device_memory_bytes=_device_memory(),
        )

    def abandon(self, failure: str) -> None:
        """Fails the jobs that are waiting, and all that come later."""
        with self._lock:
            was_alive = self.alive
            self._failure = self._failure or failure
            jobs = list(self._jobs.values())
        if was_alive:
            log.error(failure, exc_info=sys.exception())
        for job in jobs:
            job.fail(Overloaded(failure))

    def submit(self, items: Sequence[Rendered]) -> Future[Outputs]:
        future = self.enqueue(items)
        self.wake()
        return future

    def enqueue(self, items: Sequence[Rendered]) -> Future[Outputs]:
        """An idle engine leaves it waiting until `wake`."""
        job = Job(items)
        if not items:
            job.future.set_result(Outputs([], 0))
            return job.future
        check_size(job.tokens, self.queue_tokens)
        with self._lock:
            if self._failure:
                raise Overloaded(self._failure)
            if self.queued_tokens + job.tokens > self.queue_tokens:
                raise Overloaded(f"the queue is full, with {self.queued_tokens} tokens waiting")
            self.queued_tokens += job.tokens
            self._jobs[job.future] = job
            job.future.add_done_callback(self._forget)
            self._queue.add(job)
        return job.future

    def wake(self) -> None:
        with self._lock:
            if self._queue and not self._stepping:
                self._stepping = True
                self._worker.submit(self._step)

    def _forget(self, future: Future[Outputs]) -> None:
        with self._lock:
            self.queued_tokens -= self._jobs.pop(future).tokens

    def _step(self) -> None:
        try:
            with torch.inference_mode():
                self._advance()
        except BaseException:
            self.abandon("the model's worker has died")
            return
        finally:
            self.busy_since = None
        if time.monotonic() - self._released >= _RELEASE_SECONDS:
            allocator.release_freed_memory()
            self._released = time.monotonic()
        with self._lock:
            self._stepping = bool(self._queue or self._running)
            if self._stepping:
                self._worker.submit(self._step)

    def _advance(self) -> None:
        """Starts a batch of whatever is waiting now. There is no timer: batches grow while the last one runs."""
        began = time.monotonic()
        self.busy_since = began
        batch = self.runner.batch(self.batch_tokens)
        self._queue.fill(batch)
        try:
            if batch.tasks:
                self._running.append(batch)
                batch.start()
            # Where the device runs on its own, the newest batch keeps it busy while the next is prepared.
            left_running = 1 if self.runner.overlaps and batch.tasks else 0
            while len(self._running) > left_running:
                oldest = self._running[0]
                oldest.finish()
                self.on_batch(oldest.tokens, time.monotonic() - began)  # First, so that a reply's batch is counted.
                oldest.settle()
                self._queue.resume(oldest.tasks)
                del self._running[0]
        except Exception as error:
            log.warning("a batch failed, so its items run one by one: %s", _name(error))
        else:
            return
        self._recover()  # Outside the handler, whose traceback holds the failed batch's memory.

    def _recover(self) -> None:
        """A NaN can leak to others through a shared prefix, so nothing from a failed batch is trusted."""
        failed = self._running
        self._running = []
        for batch in failed:
            batch.discard()
        tasks = dict.fromkeys(task for batch in failed for task in batch.tasks)
        # Each task then has the whole cache to itself, which it needs if it must claim again as a wide one.
        self._queue.release_claims()
        for task in tasks:
            task.release()
        for task in tasks:
            self._run_alone(task)

    def _run_alone(self, task: Task) -> None:
        budget = self.batch_tokens
        while task.wanted:
            self.busy_since = time.monotonic()
            batch = self.runner.batch(budget)
            batch.add(task)
            try:
                batch.start()
                batch.finish()
                batch.settle()
            except Exception as error:
                batch.discard()
                if isinstance(error, NonFinite) and self.runner.can_widen and not task.wide:
                    log.warning("an item overflowed float16, and runs in bfloat16; if many do, use --dtype bfloat16")
                    task.release()
                    task.wide = True
                elif isinstance(error, NonFinite):
                    task.settle(NonFiniteScore("the model gave a NaN or an infinity"))
                elif not _out_of_memory(error):
                    log.exception("an item failed")
                    task.job.fail(RewardserveError(f"the model failed: {_name(error)}"))
                elif 1 < batch.tokens <= budget:
                    budget = batch.tokens // 2
                else:
                    task.job.fail(Overloaded("the device is out of memory"))
        task.close()


def _device_memory() -> int:
    if not torch.cuda.is_initialized():
        return psutil.Process().memory_info().rss
    return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))


def _out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _name(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
