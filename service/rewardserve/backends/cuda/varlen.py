"""transformers' own layers on a GPU, compiled, with torch's FlashAttention and CUDA graphs for small batches.

Nothing here makes the host wait for the device. The two calls that need a GPU, `varlen_attn` and `capture`,
are passed in, so that all the rest runs in tests on a CPU.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from rewardserve.backends.attention import Columns, Layer, to_device
from rewardserve.backends.backbone import Backbone
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.cuda.graphs import Capture
from rewardserve.backends.packed import StockForward
from rewardserve.backends.store import Store, keep
from rewardserve.backends.tree import Run
from rewardserve.model.arrays import Ints, ints
from rewardserve.model.device import has_fast_kernels

Kernel = Callable[..., Any]
# FlashAttention's limit, which Gemma 4's global layers are past.
_WIDEST_HEAD = 256


class Size(NamedTuple):
    tokens: int
    context: int
    runs: int


# Each graph gathers all the keys that it has room for, so larger batches go without.
GRAPH_SIZES = tuple(Size(tokens, context=8 * tokens + 1024, runs=32) for tokens in (64, 192, 384, 768, 1536, 3072))


def flash_kernel() -> Kernel:
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        # One split keeps the order of a sum, and so a score, the same in every batch.
        return partial(varlen_attn, enable_gqa=True, num_splits=1)
    return varlen_attn  # torch 2.11 hands grouped heads to FlashAttention unasked.


def has_flash_kernel(backbone: Backbone, autocast: bool = False) -> bool:
    softcap = getattr(backbone.config, "attn_logit_softcapping", None)
    return has_fast_kernels(backbone.device) and (autocast or backbone.dtype != torch.float32) and not softcap


def can_record(backbone: Backbone) -> bool:
    """A graph lies on one device, and replays only what has the same shapes in every batch."""
    return len(backbone.devices) == 1 and not backbone.is_recurrent and backbone.survey.head_width <= _WIDEST_HEAD


def compile_layers(backbone: Backbone, backend: str = "inductor") -> None:
    """Fuses the elementwise work on each side of attention. The layers share their code, so it compiles once."""
    layers = next(child for child in backbone.body.children() if isinstance(child, nn.ModuleList))
    for layer in layers:
        layer.compile(backend=backend, dynamic=True)


@dataclass
class VarlenAttention:
    """Each run is a sequence whose queries are the last of its keys, as the kernel aligns them.

    With a `store`, keys and values outlive the batch. Without one, slots are the batch's own rows, as in training.
    """

    kernel: Kernel
    store: Store | None
    most_queries: int
    most_keys: int
    ids: Tensor
    positions: Tensor
    slots: Tensor
    key_slots: Tensor
    query_edges: Tensor
    key_edges: Tensor
    runs: Sequence[Run] = field(default=(), init=False)

    def __post_init__(self) -> None:
        self.query_edges = self.query_edges.int()
        self.key_edges = self.key_edges.int()

    @classmethod
    def of(cls, kernel: Kernel, runs: Sequence[Run], store: Store | None, device: torch.device) -> Self:
        most_queries = max(len(run.ids) for run in runs)
        most_keys = max(len(run.slots) for run in runs)
        attention = cls(kernel, store, most_queries, most_keys, *to_device(_arrays(runs), device))
        attention.runs = runs
        return attention

    @cached_property
    def _blocks(self) -> BlockAttention:
        return BlockAttention(self.runs, self.store, self.ids.device)

    def __call__(self, layer: Layer, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor) -> Tensor:
        # Under autocast, the rotation has left queries and keys in float32.
        q_THD = q_THD.to(v_TGD.dtype)
        k_TGD = k_TGD.to(v_TGD.dtype)
        if q_THD.shape[-1] > _WIDEST_HEAD:
            return self._blocks(layer, q_THD, k_TGD, v_TGD)
        stored = keep(self.store, layer.number, self.slots, k_TGD, v_TGD)
        k, v = (tensor.index_select(0, self.key_slots) for tensor in stored)
        bounds = self.query_edges, self.key_edges, self.most_queries, self.most_keys
        reach = layer.window - 1 if layer.window else -1
        attend = partial(self.kernel, q_THD.contiguous(), k, v, *bounds, scale=layer.scale, window_size=(reach, 0))
        if layer.sinks is not None:
            return _with_sinks(attend, layer.sinks)
        output: Tensor = attend()
        return output


def _with_sinks(attend: Kernel, sinks_H: Tensor) -> Tensor:
    """Scales by the real keys' share of the weight. The kernel gives no gradient through that, so it cannot train."""
    output, log_totals_HT = attend(return_aux=AuxRequest(lse=True))
    share_TH = torch.sigmoid(log_totals_HT.T - sinks_H)
    scaled: Tensor = (output * share_TH[..., None]).to(output.dtype)
    return scaled


def _arrays(runs: Sequence[Run]) -> list[Ints]:
    """In the order of VarlenAttention's tensors."""
    key_slots = np.concatenate([run.slots for run in runs])
    query_edges = ints(np.cumsum([0, *(len(run.ids) for run in runs)]))
    key_edges = ints(np.cumsum([0, *(len(run.slots) for run in runs)]))
    return [*Columns.of(runs), key_slots, query_edges, key_edges]


class VarlenForward(StockForward):
    def __init__(self, backbone: Backbone, store: Store, kernel: Kernel) -> None:
        super().__init__("varlen", backbone, partial(VarlenAttention.of, kernel), store)
        self._kernel = kernel

    def run(self, most_queries: int, most_keys: int, tensors: Sequence[Tensor]) -> Tensor:
        return self.backbone.run_packed(VarlenAttention(self._kernel, self.store, most_queries, most_keys, *tensors))


class GraphedForward:
    """Pads a small batch to the nearest size that has a graph. The padding lives in the store's last slot."""

    name = "varlen+graphs"

    def __init__(self, eager: VarlenForward, capture: Capture[Tensor], sizes: Sequence[Size] = GRAPH_SIZES) -> None:
        self._eager = eager
        self._capture = capture
        self._sizes = sizes
        self.store = eager.store
        self._scratch = eager.store.slots - 1

    @cached_property
    def _graphs(self) -> dict[Size, tuple[Tensor, Callable[[], Tensor]]]:
        """Each graph's inputs and its replay. The check at load makes the first call, and so sees a failure."""
        graphs = {}
        for size in sorted(self._sizes, reverse=True):  # Smaller graphs then fit in the memory of the first.
            arrays = self._padded([Run(ints([0]), ints([self._scratch]))], size)
            [inputs] = to_device([np.concatenate(arrays)], self._eager.backbone.device)
            tensors = inputs.split([len(array) for array in arrays])
            replay = self._capture(partial(self._eager.run, size.tokens, size.context, tensors))
            graphs[size] = inputs, replay
        return graphs

    def __call__(self, runs: Sequence[Run]) -> Tensor:
        tokens = sum(len(run.ids) for run in runs)
        context = sum(len(run.slots) for run in runs)
        for size, (inputs, replay) in reversed(self._graphs.items()):
            # The padding is one more run, of at least one token, with a key for each of its queries.
            padding = size.tokens - tokens
            if padding > 0 and context + padding <= size.context and len(runs) < size.runs:
                [padded] = to_device([np.concatenate(self._padded(runs, size))], inputs.device)
                inputs.copy_(padded)
                return replay()[:tokens]
        return self._eager(runs)

    def _padded(self, runs: Sequence[Run], size: Size) -> list[Ints]:
        ids, positions, slots, key_slots, query_edges, key_edges = _arrays(runs)
        padding = size.tokens - len(ids)
        return [
            _extend(ids, size.tokens, 0),
            _extend(positions, size.tokens, 0),
            _extend(slots, size.tokens, self._scratch),
            _extend(key_slots, size.context, self._scratch),
            _extend(query_edges, size.runs + 1, size.tokens),
            _extend(key_edges, size.runs + 1, len(key_slots) + padding),
        ]


def _extend(array: Ints, length: int, value: int) -> Ints:
    return np.concatenate([array, np.full(length - len(array), value)])
