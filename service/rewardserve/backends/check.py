"""The checks at load: does a fast path give the plain forward's numbers, and the same bits in every batch?"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import TokenizersBackend

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.packed import Forward
from rewardserve.backends.tree import Run, fold
from rewardserve.model.arrays import Floats, ints
from rewardserve.model.heads import Heads
from rewardserve.model.probes import PROBES
from rewardserve.model.rendered import Rendered

log = logging.getLogger(__name__)

CHECK_SLOTS = 1024
"""The checks use no more of a store than this."""
# Of the features' size: a few units in the type's last place, or for float32, what we promise.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.int8: 2e-1}
# Multiplies the tolerance where there is no float32 reference, since both sides then round.
_BOTH_ROUNDED = 3
MOST_FOR_EXPERTS = 0.3
"""Of the features' size. If more were allowed for tokens that change their experts, a wrong kernel could pass."""
_LONGEST_PROBE = CHECK_SLOTS // 4


def probe_items(tokenizer: TokenizersBackend, max_length: int, device: torch.device) -> list[Rendered]:
    """Inputs that share a prefix and differ in length, read at every token."""
    texts = [f"{probe.prompt} {probe.completion}" for probe in PROBES]
    chosen = texts[1:4]
    # On a CPU a long one would cost a tenth of the start. On a GPU it spans several of the kernels' blocks.
    if device.type != "cpu":
        chosen.append("\n\n".join(texts))
    limit = min(max_length, _LONGEST_PROBE)
    sequences = [ints(tokenizer(text)["input_ids"][:limit]) for text in chosen]
    return [Rendered(ids, np.arange(len(ids))) for ids in sequences]


class ParityCheck:
    """Made while the backbone is still on transformers' own attention, and before it is tuned."""

    @torch.no_grad()
    def __init__(self, backbone: Backbone, tokenizer: TokenizersBackend, max_length: int) -> None:
        self._items = probe_items(tokenizer, max_length, backbone.device)
        self._dtype = backbone.dtype
        self._expected = self._one_by_one(backbone)
        self._allowance = 0.0
        if backbone.dtype == torch.float32:
            return
        if not _can_run_in_float32(backbone):
            self._allowance = _BOTH_ROUNDED * _TOLERANCE[backbone.dtype]
            return
        rounded = self._expected
        with _in_float32(backbone):
            self._expected = self._one_by_one(backbone)
        # Some models are more sensitive than others, and transformers' own rounding shows by how much.
        rounding_gap = float(np.nan_to_num(self._gap(rounded), posinf=0))
        self._allowance = 2 * rounding_gap
        if backbone.has_experts:
            with jostled(backbone, backbone.dtype):
                jostled_features = self._one_by_one(backbone)
            routing_gap = float(np.nan_to_num(self._gap(jostled_features)))
            self._allowance = max(self._allowance, min(routing_gap, MOST_FOR_EXPERTS))

    @torch.no_grad()
    def passes(
        self, name: str, forward: Callable[[Sequence[Rendered]], Tensor], dtype: torch.dtype | None = None
    ) -> bool:
        """Runs inputs that share a prefix and differ in length as one batch. Says so if they come out wrong."""
        dtype = dtype or self._dtype
        coarser = _TOLERANCE[dtype] / _TOLERANCE[self._dtype]
        try:
            gap = self._gap(forward(self._items))
        except Exception as error:  # A kernel that this device lacks can fail in any way.
            log.warning("the %s path failed its check, and is not used: %s", name, error)
            return False
        if not np.isfinite(gap):
            log.warning("the %s path gives no finite numbers in %s, and is not used", name, dtype)
            return False
        if gap > max(_TOLERANCE[dtype], coarser * self._allowance):
            log.warning("the %s path is off the plain forward by %.2g of its size, and is not used", name, gap)
            return False
        return True

    def passes_packed(self, forward: Forward, quantized: bool = False) -> bool:
        def in_two_batches(items: Sequence[Rendered]) -> Tensor:
            """The second reads what the first left in the store."""
            runs, item_slots = fold([item.ids for item in items])
            first, *rest = runs
            batches = [[first._replace(forks=[run.start for run in rest])], rest]
            features = torch.cat([forward(batch).clone() for batch in batches if batch])
            return features[torch.from_numpy(np.concatenate(item_slots))]

        dtype = torch.int8 if quantized else forward.store.dtype
        return self.passes(forward.name, in_two_batches, dtype)

    def heads_agree(self, plain: Heads, ours: Callable[[Tensor], Tensor]) -> bool:
        features = self._expected.to(plain.device)
        expected = plain(features)
        gap = float((ours(features) - expected).norm())
        if not gap <= _TOLERANCE[torch.float32] * float(expected.norm()):
            log.warning("the heads' kernel is off by %.2g, and the fused layer is not used", gap)
            return False
        return True

    def same_bits(self, begin: Callable[[Sequence[Run]], Callable[[], Floats]], sizes: Sequence[int]) -> bool:
        """Whether one input's outputs are the same alone, in chunks, and at every place in batches of these sizes."""

        def outputs_of(runs: Sequence[Run]) -> Floats:
            wait = begin(runs)
            return wait()

        ids = self._items[-1].ids
        slots = np.arange(len(ids))
        alone = outputs_of([Run(ids, slots)])
        cuts = sorted({0, 1, len(ids) // 3, len(ids) - 1, len(ids)})
        chunks = [outputs_of([Run(ids[start:end], slots[:end])]) for start, end in pairwise(cuts)]
        same = np.array_equal(np.concatenate(chunks), alone)
        for size in sizes:
            # Copies of the input fill the batch. They share their slots, into which they all write the same.
            lengths = [min(len(ids), size - start) for start in range(0, size, len(ids))]
            outputs = outputs_of([Run(ids[:length], slots[:length]) for length in lengths])
            same = same and np.array_equal(outputs, np.concatenate([alone[:length] for length in lengths]))
        if not same:
            log.warning("on this device, a score's last digits depend on its batch")
        return same

    def _one_by_one(self, backbone: Backbone) -> Tensor:
        return torch.cat([backbone([item]) for item in self._items]).float().cpu()

    def _gap(self, features: Tensor) -> float:
        """The error, as a share of the expected features' size."""
        error = features.float().cpu() - self._expected
        return float(error.norm() / self._expected.norm())


def jostled(backbone: Backbone, dtype: torch.dtype) -> RemovableHandle:
    """Moves the embeddings in this type's last places. Like any rounding, that gives some tokens other experts."""
    generator = torch.Generator().manual_seed(0)

    def jostle(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        noise = torch.randn(embedded.shape, generator=generator).to(embedded)
        return embedded + 2 * torch.finfo(dtype).eps * noise * embedded

    hook: RemovableHandle = backbone.body.get_input_embeddings().register_forward_hook(jostle)
    return hook


def _can_run_in_float32(backbone: Backbone) -> bool:
    plain_dtypes = (backbone.dtype, torch.float32)
    return backbone.packable and all(weight.dtype in plain_dtypes for weight in backbone.parameters())


@contextmanager
def _in_float32(backbone: Backbone) -> Iterator[None]:
    """Widens each module only while it runs, since the whole model may not fit in float32."""
    original_dtypes = {weight: weight.dtype for weight in backbone.parameters()}

    def widen(module: nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(torch.float32)

    def restore(module: nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(original_dtypes[weight])

    with ExitStack() as hooks:
        for module in backbone.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield
