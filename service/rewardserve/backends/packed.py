"""The packed backend: a flat batch of runs goes in, and every token's head outputs come out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.tree import Run
from rewardserve.model.arrays import Floats


class Forward(Protocol):
    """One way from runs to features. It owns the store of keys and values."""

    name: str
    store: Tensor

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        """[tokens, features], valid until the next call. Leaves each token's keys and values in its slot."""


@dataclass
class PackedBackend:
    forward: Forward
    heads: Callable[[Tensor], Tensor]
    wide: Forward | None = None
    """For an input that overflows `forward`. It shares the store, but cannot read the other's slots."""
    fused: bool = False
    batch_invariant: bool = False
    writes: bool = False
    """Whether the heads are a judge's, and are read only at each run's end."""

    @property
    def overlaps(self) -> bool:
        """Whether the next batch can be prepared while one runs."""
        return self.forward.store.is_cuda

    def describe(self) -> dict[str, Any]:
        return {
            "path": "packed",
            "attention": self.forward.name,
            "fused": self.fused,
            "dtype": str(self.forward.store.dtype).removeprefix("torch."),
            "batch_invariant": self.batch_invariant,
        }

    @torch.inference_mode()
    def reserve(self, slots: int) -> None:
        """Has a CPU take their memory now, and not during the first requests."""
        self.forward.store[:, :, :slots] = 0

    def start(self, runs: Sequence[Run], wide: bool = False) -> Callable[[], Floats]:
        """Begins the pass. The result waits for it, and not for passes that are started after it."""
        forward = self.wide if wide and self.wide else self.forward
        features = forward(runs)
        if self.writes:
            features = features[torch.from_numpy(np.cumsum([len(run.ids) for run in runs]) - 1)]
        outputs = self.heads(features)
        if not outputs.is_cuda:
            return outputs.numpy
        on_host = outputs.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(outputs.device).record_event()

        def wait() -> Floats:
            copied.synchronize()
            return on_host.numpy()

        return wait


class BlockForward:
    """transformers' own layers, with dense blocks for attention. It runs anywhere."""

    name = "blocks"

    def __init__(self, backbone: Backbone, store: Tensor) -> None:
        self._backbone, self.store = backbone, store

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        return self._backbone.run_packed(BlockAttention(runs, self.store.device, self.store))


def make_store(backbone: Backbone, slots: int) -> Tensor:
    """[layers, 2, slots, heads, width]. On a CPU, a slot takes no memory until it is first used."""
    layers, heads, width = backbone.token_shape
    shape = layers, 2, slots, heads, width
    if backbone.device.type == "cuda":
        return torch.empty(shape, dtype=backbone.dtype, device=backbone.device)
    # NumPy asks Linux for huge pages, which makes that first use far cheaper.
    memory = np.empty(math.prod(shape) * backbone.dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(memory).view(backbone.dtype).view(shape).to(backbone.device)
