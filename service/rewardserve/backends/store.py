"""What a backbone's layers keep of each token, so that later tokens can follow it."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

Kept = tuple[Tensor, ...]
"""One layer's keys and values, with a row for each token."""


@dataclass
class Store:
    """Each layer's tensors lie on that layer's device, and have a row for each slot."""

    layers: Mapping[int, Kept]
    slots: int
    dtype: torch.dtype
    devices: list[torch.device]
    most_states: int = 0
    states: OrderedDict[int, dict[int, tuple[Tensor, Tensor]]] = field(default_factory=OrderedDict)
    """For a few slots, each recurrent layer's state after that token. The least recently used come first."""

    def view(self, dtype: torch.dtype) -> "Store":
        layers = _converted(self.layers, lambda tensor: tensor.view(dtype))
        return replace(self, layers=layers, dtype=dtype)

    def fill(self, slots: int, value: float) -> None:
        for kept in self.layers.values():
            for tensor in kept:
                tensor[:slots] = value


def room_for(slots: int, layers: Mapping[int, Kept]) -> dict[int, Kept]:
    """Empty tensors like the layers', with a row for each slot. On a CPU, a slot takes no memory until it is used."""
    return _converted(layers, lambda tensor: _empty(tensor, slots))


def keep(store: Store | None, layer: int, slots_T: Tensor, *tensors: Tensor) -> Kept:
    """Writes a batch's rows, and gives all of that layer's. Without a store, slots are the batch's own rows."""
    if store is None:
        return tensors
    return tuple(stored.index_copy_(0, slots_T, new) for stored, new in zip(store.layers[layer], tensors, strict=True))


def _converted(layers: Mapping[int, Kept], convert: Callable[[Tensor], Tensor]) -> dict[int, Kept]:
    """Layers that share their keys and values go on sharing them."""
    distinct = {id(kept): kept for kept in layers.values()}
    converted = {key: tuple(map(convert, kept)) for key, kept in distinct.items()}
    return {number: converted[id(kept)] for number, kept in layers.items()}


def _empty(like: Tensor, rows: int) -> Tensor:
    shape = rows, *like.shape[1:]
    if not like.is_cpu:
        return like.new_empty(shape)
    # NumPy asks Linux for huge pages, which makes a slot's first use far cheaper.
    memory = np.empty(math.prod(shape) * like.dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(shape).to(like.device)
