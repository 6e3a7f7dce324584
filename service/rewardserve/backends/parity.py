"""The check at load: does a fast path give the plain forward's numbers, for this model on this device?"""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import TokenizersBackend

from rewardserve.backends.backbone import Backbone
from rewardserve.model.arrays import ints
from rewardserve.model.probes import PROBES
from rewardserve.model.rendered import Rendered

log = logging.getLogger(__name__)

# Of the features' size. Rounding stays well below these; mixed-up attention is far above.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.int8: 2e-1}

Forward = Callable[[Sequence[Rendered]], Tensor]


class ParityCheck:
    """Made while the backbone is still on transformers' own attention, and before it is tuned."""

    @torch.no_grad()
    def __init__(
        self, backbone: Backbone, tokenizer: TokenizersBackend, max_length: int, quantized: bool = False
    ) -> None:
        sequences = [
            ints(tokenizer(f"{probe.prompt} {probe.completion}")["input_ids"][:max_length]) for probe in PROBES[1:4]
        ]
        self._items = [Rendered(ids, np.arange(len(ids))) for ids in sequences]
        self._expected = torch.cat([backbone([item]) for item in self._items]).float().cpu()
        self._tolerance = _TOLERANCE[torch.int8 if quantized else backbone.dtype]

    @torch.no_grad()
    def passes(self, path: str, forward: Forward) -> bool:
        """Runs inputs that share a prefix and differ in length as one batch. Says so if `path` is wrong."""
        try:
            gap = (forward(self._items).float().cpu() - self._expected).norm() / self._expected.norm()
        except Exception as error:  # A kernel that this device lacks can fail in any way.
            log.warning("the %s path failed its check, and is not used: %s", path, error)
            return False
        if not (agrees := bool(gap <= self._tolerance)):
            log.warning("the %s path is off the plain forward by %.2g of its size, and is not used", path, gap)
        return agrees
