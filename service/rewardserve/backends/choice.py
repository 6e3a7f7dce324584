"""From weights to the fastest backend that passes the check at load."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.budgets import Budgets
from rewardserve.backends.check import CHECK_SLOTS, ParityCheck
from rewardserve.backends.cpu import int8, onednn
from rewardserve.backends.cpu.kernels import CpuForward
from rewardserve.backends.cpu.matmul import PrepackedLinear, swap_products
from rewardserve.backends.cuda import graphs, varlen
from rewardserve.backends.encoders import bert
from rewardserve.backends.encoders.backend import UnpaddedBackend
from rewardserve.backends.fused import WIDE, FusedDecoder
from rewardserve.backends.packed import Forward, PackedBackend, StockForward
from rewardserve.backends.padded import PaddedBackend
from rewardserve.backends.store import Store
from rewardserve.backends.weights import Weights
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import unmapped
from rewardserve.model.heads import Heads

log = logging.getLogger(__name__)

Backend = PackedBackend | PaddedBackend


@torch.inference_mode()
def choose_backend(
    weights: Weights, heads: Heads, budgets: Budgets, calibration: int8.Calibration | None = None
) -> Backend:
    """With a `calibration`, the products are quantized. If tuning fails in any way, the next backend is tried."""

    def attempt(dtype: torch.dtype) -> _Attempt:
        backbone, check = weights.take(dtype)
        return _Attempt(backbone, check, weights, heads, budgets, calibration)

    candidates: list[tuple[torch.dtype, Callable[[_Attempt], Backend | None]]]
    candidates = [(dtype, _Attempt.fused) for dtype in weights.fused_dtypes]
    if weights.backbone.abilities.runs_unpadded and len(weights.backbone.devices) == 1:
        candidates.append((weights.stock_dtype, _Attempt.unpadded))
    candidates.append((weights.stock_dtype, _Attempt.tuned))
    for dtype, build in candidates:
        try:
            backend = build(attempt(dtype))
        except SetupError:
            raise
        except Exception as error:
            log.warning("the %s layers failed in %s, and are not used: %s", build.__name__, dtype, error)
            continue
        if backend:
            return backend
    if calibration:
        raise SetupError(f"{weights.folder.source}: quantized, it is too far from the plain forward")
    return attempt(weights.stock_dtype).untouched()


@dataclass
class _Attempt:
    """One try at a backend, on an untouched backbone. It gives None if the result fails the check."""

    backbone: Backbone
    check: ParityCheck
    weights: Weights
    heads: Heads
    budgets: Budgets
    calibration: int8.Calibration | None

    def fused(self) -> Backend | None:
        """Our own layer."""
        store = self._store()
        on_triton = self.weights.on_triton
        positions = min(self.weights.folder.max_length, store.slots)
        decoder = FusedDecoder(self.backbone, positions, paired_channels=not on_triton)
        if not on_triton:
            self._tune_products(decoder, decoder.embeddings, lambda: CpuForward(decoder, store))
        unmapped(nn.ModuleList([decoder, self.backbone]))  # Only now, since tuning has replaced most of the weights.
        backend = self._on_triton(decoder, store) if on_triton else self._on_cpu(decoder, store)
        if backend and backend.wide and not self.check.passes_packed(backend.wide):
            return None
        return backend

    def unpadded(self) -> Backend | None:
        """An encoder's items end to end."""
        backbone = self.backbone
        backbone.pack(True)
        bert.fuse_layers(backbone.body.base_model)
        self._tune_products(backbone.body, backbone.body.get_input_embeddings(), self._blocks)
        unmapped(backbone)
        kernels: list[varlen.Kernel | None] = [None]
        if varlen.has_flash_kernel(backbone):
            kernels.insert(0, varlen.flash_kernel())
        for kernel in kernels:
            backend = UnpaddedBackend(backbone, self.heads, kernel=kernel)
            if self.check.passes("unpadded", backend.features):
                return backend
        return None

    def tuned(self) -> Backend | None:
        """transformers' own layers, compiled or with faster products."""
        backbone = self.backbone
        if backbone.device.type == "cuda" and backbone.packable:
            varlen.compile_layers(backbone)
        elif not backbone.offloaded:
            backbone.pack(backbone.packable)
            self._tune_products(backbone.body, backbone.body.get_input_embeddings(), self._blocks)
        unmapped(backbone)
        return self._packed() if backbone.packable else self._padded()

    def untouched(self) -> Backend:
        """transformers' own layers as they are. The last resort runs each item alone, and needs no check."""
        unmapped(self.backbone)
        return self._packed() or self._padded() or PaddedBackend(self.backbone, self.heads, alone=True)

    def _on_cpu(self, decoder: FusedDecoder, store: Store) -> PackedBackend | None:
        forward = CpuForward(decoder, store)
        wide = None
        if store.dtype == torch.float16:
            wide = CpuForward(decoder, store.view(WIDE))
        if not self._passes(forward):
            return None
        return PackedBackend(forward, self.heads, wide, fused=True)

    def _on_triton(self, decoder: FusedDecoder, store: Store) -> PackedBackend | None:
        # Imported late, since only a GPU's torch brings Triton.
        from rewardserve.backends.cuda.forward import GraphedTritonForward, TritonForward, fix_the_order_of_products
        from rewardserve.backends.cuda.heads import in_fixed_order

        if self.backbone.device.type == "cuda":
            fix_the_order_of_products()
        eager = TritonForward(decoder, store, self.budgets)
        if not self._passes(eager):
            return None
        forward: Forward = eager
        if len(store.devices) == 1:  # A graph lies on one device.
            forward = self._graphed(eager, lambda: GraphedTritonForward(eager, self.budgets, graphs.graph_capture()))
        wide = None
        if store.dtype == torch.float16:
            wide = TritonForward(decoder, store.view(WIDE), self.budgets)
        backend = PackedBackend(forward, in_fixed_order(self.heads), wide, fused=True)
        if not self.check.heads_agree(self.heads, backend.heads):
            return None
        backend.batch_invariant = self._is_batch_invariant(backend, eager.sizes)
        return backend

    def _is_batch_invariant(self, backend: PackedBackend, sizes: list[int]) -> bool:
        if self.heads.writes:
            # A judge's head is too large to read at every token of every size, so a few features stand in for it.
            backend = replace(backend, heads=lambda features: features[:, :8].float().clone())
        if not self.check.same_bits(backend.start, sizes):
            return False
        if not backend.wide:
            return True
        # The wide forward has no graphs and is seldom used, so a few sizes will do.
        return self.check.same_bits(partial(backend.start, wide=True), sizes[::8])

    def _packed(self) -> PackedBackend | None:
        if not self.backbone.packable:
            return None
        self.backbone.pack(True)
        blocks = self._blocks()
        if varlen.has_flash_kernel(self.backbone):
            eager = varlen.VarlenForward(self.backbone, blocks.store, varlen.flash_kernel())
            if self._passes(eager):
                if not varlen.can_record(self.backbone):
                    return PackedBackend(eager, self.heads)
                sizes = [size for size in varlen.GRAPH_SIZES if size.context <= self.budgets.context_tokens]
                forward = self._graphed(eager, lambda: varlen.GraphedForward(eager, graphs.graph_capture(), sizes))
                return PackedBackend(forward, self.heads)
        if self._passes(blocks):
            return PackedBackend(blocks, self.heads)
        self.backbone.pack(False)
        return None

    def _padded(self) -> PaddedBackend | None:
        if not self.check.passes("padded", self.backbone):
            return None
        return PaddedBackend(self.backbone, self.heads)

    def _graphed(self, eager: Forward, record: Callable[[], Forward]) -> Forward:
        try:
            graphed = record()
        except Exception as error:
            log.warning("the %s+graphs path cannot be recorded, and is not used: %s", eager.name, error)
            return eager
        if not self._passes(graphed):
            return eager
        return graphed

    def _tune_products(self, model: nn.Module, embeddings: Any, make_forward: Callable[[], Forward]) -> None:
        if self.calibration:
            int8.quantize(model, embeddings, make_forward(), self.calibration)
        if onednn.suits(embeddings.weight):
            swap_products(model, PrepackedLinear)

    def _passes(self, forward: Forward) -> bool:
        return self.check.passes_packed(forward, quantized=bool(self.calibration))

    def _blocks(self) -> StockForward:
        return StockForward("blocks", self.backbone, BlockAttention, self._store())

    def _store(self) -> Store:
        slots = max(self.budgets.slots, CHECK_SLOTS) + 1  # The last is for padding.
        return self.backbone.make_store(slots, self.budgets.states)
