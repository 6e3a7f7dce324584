"""The fused layer's passes on a GPU: launched kernel by kernel, or replayed from a graph for every size of batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from rewardserve.backends.attention import Columns, pinned
from rewardserve.backends.budgets import Budgets
from rewardserve.backends.cuda.attention import TILE_FIELDS, choose_tiling, plan_tiles
from rewardserve.backends.cuda.graphs import Capture
from rewardserve.backends.cuda.kernels import TOKEN_STEP, TritonKernels
from rewardserve.backends.fused import FusedDecoder, Rotary
from rewardserve.backends.store import Store
from rewardserve.backends.tree import Run
from rewardserve.model.arrays import ints

# The least of the cards that we support, for Triton's interpreter.
_LEAST_SHARED_MEMORY = 99 * 1024
_LARGEST_STEP = 512


def fix_the_order_of_products() -> None:
    """For the whole process. With few rows, cuBLAS would otherwise split each sum, and round it differently."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)


def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return _LEAST_SHARED_MEMORY
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def batch_sizes(most_tokens: int) -> list[int]:
    """Rising. From 512 tokens on, a batch is padded by an eighth at most."""
    sizes = [TOKEN_STEP]
    while sizes[-1] < most_tokens:
        step = 2 ** sizes[-1].bit_length() // 16
        sizes.append(sizes[-1] + min(max(step, TOKEN_STEP), _LARGEST_STEP))
    return sizes


class TritonForward:
    """Padding has no tile, and leaves its keys and values in the store's last slot."""

    name = "triton"

    def __init__(self, decoder: FusedDecoder, store: Store, budgets: Budgets) -> None:
        self._decoder = decoder
        self.store = store
        self.sizes = batch_sizes(budgets.batch_tokens)
        rotary: Rotary = decoder.layers[0].rotary  # type: ignore[assignment]
        width = rotary.turns.shape[1]
        least_memory = min(map(shared_memory, store.devices))
        self._tiling = choose_tiling(rotary.heads, rotary.key_heads, width, store.dtype.itemsize, least_memory)

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        tokens, size, inputs = self.prepare(runs)
        return self.run(inputs, size)[:tokens]

    def prepare(self, runs: Sequence[Run], least_size: int = 0) -> tuple[int, int, Tensor]:
        """The tokens, the size that they are padded to, and the inputs on the host."""
        columns = Columns.of(runs)
        tokens = len(columns.ids)
        size = self._size_for(tokens, least_size)
        plan = plan_tiles(runs, self._tiling)
        inputs = np.zeros(3 * size + len(plan), dtype=np.int32)
        padded = inputs[: 3 * size].reshape(3, size)
        padded[:, :tokens] = columns
        padded[2, tokens:] = self.store.slots - 1  # The padding's slots.
        inputs[3 * size :] = plan
        return tokens, size, pinned(inputs, self.store.devices[0])

    def run(self, inputs: Tensor, size: int) -> Tensor:
        def kernels_on(device: torch.device) -> TritonKernels:
            return TritonKernels(inputs.to(device, non_blocking=True), size, self.store, self._tiling)

        features: Tensor = self._decoder(kernels_on)
        return features

    def _size_for(self, tokens: int, least_size: int) -> int:
        for size in self.sizes:
            if size >= max(tokens, least_size):
                return size
        return math.ceil(tokens / TOKEN_STEP) * TOKEN_STEP


class GraphedTritonForward:
    name = "triton+graphs"

    def __init__(self, eager: TritonForward, budgets: Budgets, capture: Capture[None]) -> None:
        self._eager = eager
        self.store = eager.store
        largest = eager.sizes[-1]
        # Enough for any batch: each token may be a tile, and the last run may go past the budget of context.
        room = (3 + TILE_FIELDS) * largest + 1 + budgets.context_tokens + budgets.slots
        # All the graphs read `_inputs` and write `_features`, so their number costs no memory.
        self._inputs = torch.zeros(room, dtype=torch.int32, device=self.store.devices[0])
        one_token = [Run(ints([0]), ints([self.store.slots - 1]))]
        self._features = eager(one_token).repeat(largest, 1)
        self._replays: dict[int, Callable[[], None]] = {}
        for size in reversed(eager.sizes):  # Smaller graphs then fit in the memory of the first.
            _, _, inputs = eager.prepare(one_token, size)
            self._send(inputs)
            self._replays[size] = capture(partial(_run_into, self._features, eager, self._inputs, size))

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        tokens, size, inputs = self._eager.prepare(runs)
        if size not in self._replays or len(inputs) > len(self._inputs):  # The check at load keeps to no budget.
            return self._eager(runs)
        self._send(inputs)
        self._replays[size]()
        return self._features[:tokens]

    def _send(self, inputs: Tensor) -> None:
        self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)


def _run_into(features: Tensor, eager: TritonForward, inputs: Tensor, size: int) -> None:
    features[:size].copy_(eager.run(inputs, size))
