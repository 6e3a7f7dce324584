"""Attention in both directions within each item. A window reaches as far on each side."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rewardserve.backends.attention import Layer
from rewardserve.backends.cuda.varlen import Kernel

# The queries in one call of a windowed layer. Fewer waste fewer scores, and make more calls.
_ROWS_AT_ONCE = 256


class Edges(NamedTuple):
    """Where each item's rows begin, and where the last one's end."""

    on_host: list[int]
    on_device: Tensor

    @property
    def longest(self) -> int:
        return int(np.diff(self.on_host).max())

    @property
    def slices(self) -> list[slice]:
        return [slice(start, end) for start, end in pairwise(self.on_host)]


@dataclass
class EachAlone:
    kernel: Kernel | None
    """FlashAttention, where there is one."""
    tokens: Edges
    reads: Edges
    read_rows: Tensor
    """The tokens at which a head reads."""

    def __call__(self, layer: Layer, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, only_read: bool = False) -> Tensor:
        """With `only_read`, the queries are those of the `read_rows`, and the layer has no window."""
        queries = self.reads if only_read else self.tokens
        if self.kernel:
            reach = layer.window - 1 if layer.window else -1
            bounds = queries.on_device, self.tokens.on_device, queries.longest, self.tokens.longest
            inputs = (tensor.contiguous() for tensor in (q_THD, k_THD, v_THD))
            output: Tensor = self.kernel(*inputs, *bounds, scale=layer.scale, window_size=(reach, reach))
            return output
        outputs = []
        for rows, keys in zip(queries.slices, self.tokens.slices, strict=True):
            outputs += _attend(layer, q_THD[rows], k_THD[keys], v_THD[keys])
        return torch.cat(outputs)


def _attend(layer: Layer, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor) -> list[Tensor]:
    """One item's outputs, in parts."""

    def dense(rows: slice, keys: slice, seen: Tensor | None = None) -> Tensor:
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q_THD[rows], k_THD[keys], v_THD[keys]))
        return functional.scaled_dot_product_attention(q, k, v, seen, scale=layer.scale)[0].transpose(0, 1)

    if not layer.window:
        return [dense(slice(None), slice(None))]
    positions = torch.arange(len(q_THD), device=q_THD.device)
    parts = []
    for top in range(0, len(positions), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        keys = slice(max(0, top - layer.window), rows.stop + layer.window)
        seen = (positions[rows, None] - positions[keys]).abs() < layer.window
        parts.append(dense(rows, keys, seen))
    return parts
