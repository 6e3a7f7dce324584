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
        self._course, self._budget, self._layers = course, budget, layers
        self._accelerator, self._sharded, self._tokens = accelerator, sharded, course.sizes["tokens"]
        self._filler = [int(self._tokens.argmin())]
        self._running: list[int] = []
        self._has_run = 0
        """The tokens of the largest pass whose backward has fitted."""
        self._is_exchanging, self._is_first = False, True

    def learn(self, model: Any, step: Ints) -> Tensor:
        """Leaves the gradient of the step's mean loss in the weights of every process. Gives this one's tally."""
        # Processes take the mean of their gradients, and we want the mean over terms.
        scale = self._accelerator.num_processes / int(self._course.sizes["terms"][step].sum())
        tally = self._until_it_fits(model, lambda: self._learn(model, self._plan(step), scale))
        if self._is_first:  # The optimizer takes its memory only now, so what has fitted may not fit again.
            self._is_first, self._has_run = False, 0
        return tally

    @torch.no_grad()
    def measure(self, model: Any, step: Ints) -> Tensor:
        def tally() -> Tensor:
            return sum((self._forward(model, numbers)[1] for numbers in self._plan(step)), self._nothing())

        return self._until_it_fits(model, tally)

    def _plan(self, step: Ints) -> list[list[int]]:
        shares = shares_of(step, self._tokens, self._accelerator.num_processes)
        own = passes_of(shares[self._accelerator.process_index], self._tokens, self._budget)
        if not self._sharded:
            return own
        # Every pass gathers the weights from all processes, so each must make as many.
        return own + [[]] * (max(len(passes_of(share, self._tokens, self._budget)) for share in shares) - len(own))

    def _learn(self, model: Any, passes: list[list[int]], scale: float) -> Tensor:
        replicated, tally = self._accelerator.num_processes > 1 and not self._sharded, self._nothing()
        # DDP exchanges gradients during the last backward, which so cannot be tried again. If that one is of a size
        # that has not yet fitted, an empty pass follows it.
        if replicated and (not passes or self._size(passes[-1]) > self._has_run):
            passes = [*passes, []]
        for count, numbers in enumerate(passes, start=1):
            exchanges = replicated and count == len(passes)
            with model.no_sync() if replicated and not exchanges else nullcontext():
                loss, own = self._forward(model, numbers)
                self._is_exchanging = exchanges
                self._accelerator.backward(loss * scale)
            self._is_exchanging, self._has_run = False, max(self._has_run, self._size(numbers))
            tally += own
        return tally

    def _forward(self, model: Any, numbers: list[int]) -> tuple[Tensor, Tensor]:
        """With no example, the other processes still wait for this one's gradients, so it must make some."""
        self._running = numbers or self._filler
        loss, tally = model(self._course.load(self._running))
        return (loss, tally) if numbers else (loss * 0, self._nothing())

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
        size, self._has_run = self._size(self._running), 0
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

    def _nothing(self) -> Tensor:
        return torch.zeros(len(MEANS), 2, device=self._accelerator.device)
