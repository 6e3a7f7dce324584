"""Asks a backbone's own layers how they attend and what they keep, so that no rule about that is written again."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from rewardserve.backends.attention import Layer
from rewardserve.backends.recurrence import Rule
from rewardserve.backends.store import Kept


class Survey:
    """Stands in for attention and the recurrence in a pass of one token."""

    def __init__(self, device: torch.device) -> None:
        self.ids = self.positions = torch.zeros(1, dtype=torch.int64, device=device)
        self.attending: list[Layer] = []
        self.kept: dict[int, Kept] = {}
        """By each layer's number. A layer that reuses another's keys and values has the very same tuple."""
        self._states: list[Kept] = []

    def __call__(self, layer: Layer, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor) -> Tensor:
        self.attending.append(layer)
        storage = k_TGD.untyped_storage()
        reused = (kept for kept in self.kept.values() if kept[0].untyped_storage() is storage)
        self.kept[layer.number] = next(reused, (k_TGD, v_TGD))
        return q_THD

    def recur(self, rule: Rule, x_TC: Tensor) -> Tensor:
        lengths_B = torch.ones(1, dtype=torch.int64, device=x_TC.device)
        outputs, state = rule(x_TC[None], lengths_B, None)
        self._states.append(state)
        return outputs[0]

    @property
    def head_width(self) -> int:
        """That of the widest head in any layer."""
        return max((self.kept[layer.number][0].shape[-1] for layer in self.attending), default=0)

    @property
    def layer_bytes(self) -> int:
        """The most that one layer keeps of a token."""
        return max((_bytes([kept]) for kept in self.kept.values()), default=0)

    @property
    def slot_bytes(self) -> int:
        return _bytes(self.kept.values())

    @property
    def state_bytes(self) -> int:
        return _bytes(self._states)


def _bytes(layers: Iterable[Kept]) -> int:
    """On the device that has the most of them."""
    distinct = {id(tensor): tensor for kept in layers for tensor in kept}
    sizes: Counter[torch.device] = Counter()
    for tensor in distinct.values():
        sizes[tensor.device] += tensor.nbytes
    return max(sizes.values(), default=0)
