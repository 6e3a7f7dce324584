"""The fused layer on a CPU. In float32 it works in place. In half precision it rounds where the GPU's kernels do."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rewardserve.backends.attention import Layer
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.fused import FusedDecoder, Norm, Rotary
from rewardserve.backends.store import Store
from rewardserve.backends.tree import Run

_ACTIVATIONS: dict[str, Any] = {"silu": functional.silu, "gelu_tanh": partial(functional.gelu, approximate="tanh")}


class CpuForward:
    name = "blocks"

    def __init__(self, decoder: FusedDecoder, store: Store) -> None:
        """The decoder's channels must be paired."""
        self._decoder = decoder
        self.store = store

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        features: Tensor = self._decoder(partial(CpuKernels, runs, self.store))
        return features


class CpuKernels:
    def __init__(self, runs: Sequence[Run], store: Store, device: torch.device) -> None:
        self._attention = BlockAttention(runs, store, device)
        self.ids = self._attention.ids
        self.dtype = store.dtype

    def product(self, linear: Any, x: Tensor) -> Tensor:
        if x.dtype == torch.float32 or x.dtype == linear.weight.dtype == torch.bfloat16:
            y: Tensor = linear(x)
            return y
        # Few CPUs have float16 units. Those of a GPU also sum in float32.
        bias = None if linear.bias is None else linear.bias.float()
        return functional.linear(x.float(), linear.weight.float(), bias).to(x.dtype)

    def add_norm(
        self,
        residual_TE: Tensor,
        update_TE: Tensor | None,
        update_norm: Norm | None,
        norm: Norm | None,
        dtype: torch.dtype,
    ) -> Tensor:
        if update_TE is not None:
            if update_norm:
                update_TE = _normed(update_TE.float(), update_norm)
            residual_TE += update_TE
        if norm:
            return _normed(residual_TE, norm).to(dtype)
        return residual_TE.to(dtype)

    def norm_in_place(self, x: Tensor, norm: Norm) -> None:
        x.copy_(_normed(x.float(), norm))

    def attend(self, layer: Layer, rotary: Rotary, qkv: Tensor) -> Tensor:
        positions = self._attention.positions
        heads = [rotary.heads, rotary.key_heads, rotary.key_heads]
        qk_heads = heads[:2]
        qkv = qkv.float().view(len(qkv), sum(heads), -1)
        qk = qkv[:, : sum(qk_heads)]
        if rotary.norm:
            qk *= _inverse_rms(qk, rotary.norm.epsilon)
            for part, gain in zip(qk.split(qk_heads, dim=1), rotary.norm.gain, strict=True):
                part *= gain
        turns = rotary.turns.index_select(0, positions).view(len(qk), 1, -1, 2)
        pairs = torch.view_as_complex(qk.unflatten(-1, (-1, 2)))
        pairs *= torch.view_as_complex(turns)
        if rotary.query_gains is not None:
            qk[:, : rotary.heads] *= rotary.query_gains[positions, None, None]
        if self.dtype != torch.float32:  # A softmax would make a finite weight of an infinite key.
            qkv = qkv.to(self.dtype).nan_to_num_(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)
        return self._attention(layer, *qkv.split(heads, dim=1)).flatten(1)

    def gate(self, gate_up: Tensor, activation: str) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        gated: Tensor = _ACTIVATIONS[activation](gate).mul_(up)
        return gated.to(self.dtype)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    return (x * _inverse_rms(x, norm.epsilon)).mul_(norm.gain)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
