"""Who goes next. Jobs take turns of one batch's worth of tokens, so a huge one cannot starve small ones."""

import time
from collections import deque
from collections.abc import Iterable

from rewardserve.engine.work import Batch, Job, Task


class FairQueue:
    """`add` may be called from any thread, and the rest from one."""

    def __init__(self, turn_tokens: int) -> None:
        # A turn is long so that a group's completions run while their prompt is still cached.
        self._turn_tokens = turn_tokens
        self._arrivals: deque[Job] = deque()
        self._jobs: deque[Job] = deque()

    def __bool__(self) -> bool:
        return bool(self._jobs or self._arrivals)

    def add(self, job: Job) -> None:
        self._arrivals.append(job)

    def resume(self, tasks: Iterable[Task]) -> None:
        """Judges that are writing go first: each needs one token, and holds its slots until it is done."""
        for task in tasks:
            if task.paused:
                task.paused = False
                task.job.waiting.appendleft(task)
                self._jobs.appendleft(task.job)

    def fill(self, batch: Batch) -> None:
        jobs = self._jobs
        while self._arrivals:
            jobs.append(self._arrivals.popleft())
        while jobs and not batch.full:
            job = jobs[0]
            if job.future.done() or not job.waiting:
                for task in jobs.popleft().waiting:
                    task.close()
                job.waiting.clear()
            elif job.turn_tokens >= self._turn_tokens:
                job.turn_tokens = 0
                jobs.rotate(-1)
            else:
                served = self._serve(job, batch)
                if served:
                    continue
                if batch.tasks:
                    return
                promoted = self._promote_claimant()
                if not promoted:
                    return

    def release_claims(self) -> None:
        for job in self._jobs:
            for task in job.waiting:
                task.release()

    def _serve(self, job: Job, batch: Batch) -> bool:
        """Whether the batch took all that was left of the job's next task."""
        task = job.waiting[0]
        job.started = job.started or time.perf_counter()
        # A turn is counted in new tokens, or jobs that take each other's recurrent states might never advance.
        before = batch.tokens - batch.repeated
        taken = task.closed or batch.add(task)
        new_tokens = batch.tokens - batch.repeated - before
        if taken:
            job.waiting.popleft()
            new_tokens = max(new_tokens, 1)  # Cached items use up a turn too.
        job.turn_tokens += new_tokens
        return taken

    def _promote_claimant(self) -> bool:
        """The first job finds no room in the cache, so one that is part-way through an item must go on."""
        claimant = next((job for job in self._jobs if job.waiting and job.waiting[0].claim), None)
        if claimant is None:
            return False
        claimant.turn_tokens = 0
        self._jobs.remove(claimant)
        self._jobs.appendleft(claimant)
        return True
