"""Tree attention as a few dense blocks. It works on any device, and under autograd."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rewardserve.backends.attention import Columns, Layer, to_device
from rewardserve.backends.blocks import Tiling, plan_groups
from rewardserve.backends.cpu import onednn
from rewardserve.backends.store import Store, keep
from rewardserve.backends.tree import Run

# Taller blocks waste more scores above the diagonal, and make fewer calls. On a GPU, calls are what costs.
_CPU_TILING = Tiling(rows=256, call_cost=2**13)
_GPU_TILING = Tiling(rows=2048, call_cost=2**20)
# Below this many scores, SDPA's one call beats oneDNN's calls for each head. Without AVX-512, it always does.
_ONEDNN_SCORES = 20_000


class _DeviceGroup(NamedTuple):
    key_rows: Tensor
    """The rows of [slots * G, D] that give the group's keys, head by head."""
    blocks: list[tuple[slice, slice, Tensor]]
    """Each block's rows, columns and mask."""


class BlockAttention:
    """With a `store`, keys and values outlive the batch. Without one, slots are the batch's own rows."""

    def __init__(self, runs: Sequence[Run], store: Store | None, device: torch.device) -> None:
        self.ids, self.positions, self._slots = to_device(Columns.of(runs), device)
        self._runs = runs
        self._store = store
        self._plans: dict[tuple[int | None, int], list[_DeviceGroup]] = {}

    def __call__(self, layer: Layer, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor) -> Tensor:
        _, heads, width = k_TGD.shape
        kind = (layer.window, heads)
        if kind not in self._plans:
            self._plans[kind] = self._plan(layer.window, heads, like=v_TGD)
        stored = keep(self._store, layer.number, self._slots, k_TGD, v_TGD)
        keys, values = (tensor.reshape(-1, width) for tensor in stored)
        outputs = []
        for key_rows, blocks in self._plans[kind]:
            k_GCD, v_GCD = (tensor.index_select(0, key_rows).view(heads, -1, width) for tensor in (keys, values))
            for rows, columns, mask in blocks:
                outputs.append(_attend(layer, q_THD[rows], k_GCD[:, columns], v_GCD[:, columns], mask))
        return torch.cat(outputs)

    def _plan(self, window: int | None, heads: int, like: Tensor) -> list[_DeviceGroup]:
        """The batch's groups, on the device of `like`, with masks of its type."""
        tiling = _CPU_TILING if like.is_cpu else _GPU_TILING
        plan = []
        for group in plan_groups(self._runs, window, tiling):
            key_rows_GC = group.slots * heads + np.arange(heads)[:, None]
            [key_rows] = to_device([key_rows_GC.ravel()], like.device)
            blocks = []
            for rows, columns, hidden in group.blocks:
                mask = np.where(hidden, np.float32("-inf"), np.float32(0))
                blocks.append((rows, columns, torch.from_numpy(mask).to(like, non_blocking=True)))
            plan.append(_DeviceGroup(key_rows, blocks))
        return plan


def _attend(layer: Layer, q_NHD: Tensor, k_GCD: Tensor, v_GCD: Tensor, mask: Tensor) -> Tensor:
    """`mask` is added to the scores of the last keys."""
    score_count = len(q_NHD) * k_GCD.shape[1]
    if onednn.AVX512 and score_count >= _ONEDNN_SCORES and onednn.suits(q_NHD):
        return _attend_by_key_head(onednn.linear, layer, q_NHD, k_GCD, v_GCD, mask)
    if layer.softcap or layer.sinks is not None:  # SDPA has neither.
        return _attend_by_key_head(functional.linear, layer, q_NHD, k_GCD, v_GCD, mask)
    unmasked = k_GCD.shape[1] - mask.shape[1]
    full_mask = functional.pad(mask, (unmasked, 0))
    q_HND = q_NHD.transpose(0, 1)
    output = functional.scaled_dot_product_attention(
        q_HND[None], k_GCD[None], v_GCD[None], full_mask, scale=layer.scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _attend_by_key_head(
    linear: Callable[[Tensor, Tensor], Tensor], layer: Layer, q_NHD: Tensor, k_GCD: Tensor, v_GCD: Tensor, mask: Tensor
) -> Tensor:
    key_heads = len(k_GCD)
    unmasked = k_GCD.shape[1] - mask.shape[1]
    outputs = []
    for key_head, q in enumerate(q_NHD.chunk(key_heads, dim=1)):
        scores = linear(q * layer.scale, k_GCD[key_head])
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        scores[..., unmasked:] += mask[:, None]
        if layer.sinks is not None:
            sinks = layer.sinks.chunk(key_heads)[key_head].to(scores.dtype)
            sink_scores = sinks[:, None].expand(len(q), -1, 1)
            weights = torch.cat([scores, sink_scores], dim=-1).softmax(-1)[..., :-1]
        elif scores.requires_grad:
            weights = torch.softmax(scores, -1)
        else:
            weights = torch.softmax(scores, -1, out=scores)
        outputs.append(linear(weights, v_GCD[key_head].T))
    return torch.cat(outputs, dim=1)
