"""With a frozen backbone, a row's features never change. So they are computed once, by the serving engine."""

import tempfile
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from rewardserve.backends.budgets import Footprint, plan_budgets, share_memory
from rewardserve.backends.weights import Weights
from rewardserve.config import EngineOptions
from rewardserve.engine.startup import model_thread, start_engine
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.heads import Heads
from rewardserve.model.rendered import Rendered

_ITEMS_AT_ONCE = 128


class StoredFeatures(nn.Module):
    """Stands in for the backbone. Features lie in a temporary file, since an orm's can outgrow memory."""

    def __init__(self, weights: Weights, items: Sequence[Rendered]) -> None:
        super().__init__()
        self._device, width = weights.backbone.device, weights.backbone.config.hidden_size
        longest = max(len(item.ids) for item in items)
        options = EngineOptions(queue_tokens=_ITEMS_AT_ONCE * longest)
        needs = Footprint.of(weights.backbone)
        budgets = plan_budgets(options, self._device.type, needs, share_memory(options, self._device, [needs]), longest)
        if budgets.slots < longest:
            raise SetupError(f"there is memory for rows of {budgets.slots} tokens; set --max-length")
        items = sorted(items, key=lambda item: item.ids.tobytes())  # Neighbours share the longest prefixes.
        ends = np.cumsum([len(item.positions) for item in items])
        with tempfile.TemporaryFile() as file, model_thread() as worker:
            heads = Heads([(nn.Identity(), width)], self._device)
            engine = worker.submit(start_engine, weights, heads, budgets, worker, options.queue_tokens).result()
            for start in tqdm(range(0, len(items), _ITEMS_AT_ONCE), "backbone", disable=None):
                for features in engine.submit(items[start : start + _ITEMS_AT_ONCE]).result().items:
                    if isinstance(features, ItemError):
                        raise features
                    file.write(features.tobytes())
            file.flush()
            stored = np.memmap(file, np.float32, "r", shape=(int(ends[-1]), width))
        self._features = dict(zip(items, np.split(stored, ends[:-1]), strict=True))

    def forward(self, items: Sequence[Rendered]) -> Tensor:
        return torch.from_numpy(np.concatenate([self._features[item] for item in items])).to(self._device)
