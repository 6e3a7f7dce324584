"""Attention over a prefix tree, plugged into unmodified transformers backbones.

Shapes: T tokens in the batch, N queries and C keys in a block; H heads, G key/value heads, D a head's width.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from rewardserve.backends.tree import Run
from rewardserve.model.arrays import Ints

# transformers gives special treatment to names that hold "flash", "sdpa" or "/".
IMPLEMENTATION = "rewardserve_tree"


class Layer(NamedTuple):
    """How one layer attends."""

    number: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """[H]: for each head, the score of one more key, whose value is zero."""


class Attention(Protocol):
    """One batch's tokens, and how they attend to their ancestors."""

    ids: Tensor
    positions: Tensor

    def __call__(self, layer: Layer, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor) -> Tensor:
        """Gives [T, H, D]."""


class Columns(NamedTuple):
    """A batch's runs, end to end."""

    ids: Ints
    positions: Ints
    slots: Ints

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Columns":
        return cls(
            ids=np.concatenate([run.ids for run in runs]),
            positions=np.concatenate([np.arange(run.start, len(run.slots)) for run in runs]),
            slots=np.concatenate([run.slots[run.start :] for run in runs]),
        )


class OnEachDevice:
    """For layers that lie on several devices, each of which needs its own copy of the batch's plan."""

    def __init__(self, make: Callable[[torch.device], Attention], first: torch.device) -> None:
        self._attention_on = cache(make)
        attention = self._attention_on(first)
        self.ids = attention.ids
        self.positions = attention.positions

    def __call__(self, layer: Layer, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor) -> Tensor:
        attention = self._attention_on(q_THD.device)
        return attention(layer, q_THD, k_TGD, v_TGD)


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array as a host tensor. For a GPU it is pinned, so that copying it does not wait for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(arrays: Sequence[NDArray[Any]], device: torch.device) -> Sequence[Tensor]:
    """The arrays as tensors on the device, sent in a single copy."""
    joined = pinned(np.concatenate(arrays), device).to(device, non_blocking=True)
    on_device: Sequence[Tensor] = joined.split([len(array) for array in arrays])
    return on_device


def _tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    tree: Attention,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module.layer_idx, scaling, sliding_window, softcap, s_aux)
    q_THD, k_TGD, v_TGD = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return tree(layer, q_THD, k_TGD, v_TGD)[None], None


# Compiled layers stop at attention, whose plan is plain Python and new for each batch.
AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(_tree_attention))
