"""One process's part of a step, in as many passes as its memory calls for."""

import gc
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from rewardserve.errors import SetupError
from rewardserve.model.arrays import Ints
from rewardtrain.course import Course
from rewardtrain.layers import Layers
from rewardtrain.objective import MEANS
from rewardtrain.plan import passes_of, shares_of

log = logging.getLogger(__name__)


class Passes:
    def __init__(
        self, course: Course, budget: float, layers: Layers | None, accelerator: Accelerator, sharded: bool
    ) -> None:
        self._course = course
        self._budget = budget
        self._layers = layers
        self._accelerator = accelerator
        self._sharded = sharded
        self._tokens = course.sizes["tokens"]
        self._filler = [int(self._tokens.argmin())]
        self._running: list[int] = []
        self._largest_fitted = 0
        """The tokens of the largest pass whose backward has fitted."""
        self._is_exchanging = False
        self._is_first_step = True

    def learn(self, model: Any, step: Ints) -> Tensor:
        """Leaves the gradient of the step's mean loss in the weights of every process. Gives this one's tally."""
        # Processes take the mean of their gradients, and we want the mean over terms.
        terms = int(self._course.sizes["terms"][step].sum())
        scale = self._accelerator.num_processes / terms
        tally = self._until_it_fits(model, lambda: self._learn(model, self._plan(step), scale))
        if self._is_first_step:  # The optimizer takes its memory only now, so what has fitted may not fit again.
            self._is_first_step = False
            self._largest_fitted = 0
        return tally

    @torch.no_grad()
    def measure(self, model: Any, step: Ints) -> Tensor:
        return self._until_it_fits(model, lambda: self._measure(model, self._plan(step)))

    def _plan(self, step: Ints) -> list[list[int]]:
        shares = shares_of(step, self._tokens, self._accelerator.num_processes)
        passes = passes_of(shares[self._accelerator.process_index], self._tokens, self._budget)
        if not self._sharded:
            return passes
        # Every pass gathers the weights from all processes, so each must make as many.
        most = max(len(passes_of(share, self._tokens, self._budget)) for share in shares)
        return passes + [[]] * (most - len(passes))

    def _learn(self, model: Any, passes: list[list[int]], scale: float) -> Tensor:
        replicated = self._accelerator.num_processes > 1 and not self._sharded
        total = self._empty_tally()
        # DDP exchanges gradients during the last backward, so that one cannot be tried again. If it is of a size
        # that has not yet fitted, an empty pass follows it.
        if replicated and (not passes or self._size(passes[-1]) > self._largest_fitted):
            passes = [*passes, []]
        for count, numbers in enumerate(passes, start=1):
            exchanges = replicated and count == len(passes)
            with model.no_sync() if replicated and not exchanges else nullcontext():
                loss, tally = self._forward(model, numbers)
                self._is_exchanging = exchanges
                self._accelerator.backward(loss * scale)
            self._is_exchanging = False
            self._largest_fitted = max(self._largest_fitted, self._size(numbers))
            total += tally
        return total

    def _measure(self, model: Any, passes: list[list[int]]) -> Tensor:
        total = self._empty_tally()
        for numbers in passes:
            _, tally = self._forward(model, numbers)
            total += tally
        return total

    def _forward(self, model: Any, numbers: list[int]) -> tuple[Tensor, Tensor]:
        """With no example, the other processes still wait for this one's gradients, so it must make some."""
        self._running = numbers or self._filler
        loss, tally = model(self._course.load(self._running))
        if not numbers:
            return loss * 0, self._empty_tally()
        return loss, tally

    def _until_it_fits(self, model: Any, run: Callable[[], Tensor]) -> Tensor:
        while True:
            try:
                return run()
            except torch.OutOfMemoryError:
                if self._sharded or self._is_exchanging:
                    raise
            self._ask_for_less()
            model.zero_grad()  # A backward that failed has added a part of its gradient, so the step starts again.
            gc.collect()
            torch.cuda.empty_cache()

    def _ask_for_less(self) -> None:
        size = self._size(self._running)
        self._largest_fitted = 0
        if len(self._running) > 1:
            self._budget = size // 2
            log.warning("a pass of %d tokens ran out of memory, so passes now have at most %d", size, self._budget)
        elif self._layers and self._layers.can_recompute:
            self._layers.recompute()
            log.warning("one row of %d tokens ran out of memory, so gradient checkpointing is now on", size)
        else:
            line = self._course.sizes["line"][self._running[0]]
            raise SetupError(
                f"the row on line {line} has {size} tokens, too many for the device's memory even alone; "
                "lower --max-length, or use --lora-rank or --fsdp"
            )

    def _size(self, numbers: list[int]) -> int:
        return int(self._tokens[numbers].sum())

    def _empty_tally(self) -> Tensor:
        return torch.zeros(len(MEANS), 2, device=self._accelerator.device)
