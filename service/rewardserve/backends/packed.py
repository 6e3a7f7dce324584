"""The packed backend: a flat batch of runs goes in, and every token's head outputs come out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rewardserve.backends.backbone import Backbone, MakeAttention
from rewardserve.backends.store import Store
from rewardserve.backends.tree import Run
from rewardserve.model.arrays import Floats


class Forward(Protocol):
    """One way from runs to features. It owns the store of keys and values."""

    name: str
    store: Store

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
        return self.forward.store.devices[0].type == "cuda"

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
        """Writes to this many slots, so that a CPU allocates their memory now and not during the first requests."""
        self.forward.store.fill(slots, 0)

    def start(self, runs: Sequence[Run], wide: bool = False) -> Callable[[], Floats]:
        """Begins the pass. The result waits for it, and not for passes that are started after it."""
        forward = self.wide if wide and self.wide else self.forward
        features = forward(runs)
        if self.writes:
            last_rows = np.cumsum([len(run.ids) for run in runs]) - 1
            features = features[torch.from_numpy(last_rows)]
        outputs = self.heads(features)
        if not outputs.is_cuda:
            return outputs.numpy
        on_host = outputs.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(outputs.device).record_event()

        def wait() -> Floats:
            copied.synchronize()
            return on_host.numpy()

        return wait


@dataclass
class StockForward:
    """transformers' own layers, with our attention."""

    name: str
    backbone: Backbone
    attention: MakeAttention
    store: Store

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        return self.backbone.run_tree(runs, self.attention, self.store)
