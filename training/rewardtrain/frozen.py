"""With a frozen backbone, a row's features never change. So they are computed once, by the serving engine."""

import tempfile
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from rewardserve.backends.budgets import spare_memory
from rewardserve.config import EngineOptions
from rewardserve.engine.startup import Launcher, model_thread
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.heads import Heads
from rewardserve.model.rendered import Rendered

_ITEMS_AT_ONCE = 128


class StoredFeatures(nn.Module):
    """Stands in for the backbone. Features lie in a temporary file, since an orm's can outgrow memory."""

    def __init__(self, launcher: Launcher, items: Sequence[Rendered]) -> None:
        super().__init__()
        self._device, width = launcher.backbone.device, launcher.backbone.config.hidden_size
        longest = max(len(item.ids) for item in items)
        options = EngineOptions(queue_tokens=_ITEMS_AT_ONCE * longest)
        spare = spare_memory(options, self._device, launcher.needs.weights)
        items = sorted(items, key=lambda item: item.ids.tobytes())  # Neighbours share the longest prefixes.
        ends = np.cumsum([len(item.positions) for item in items])
        with tempfile.TemporaryFile() as file, model_thread() as worker:
            heads = Heads([(nn.Identity(), width)])
            engine = worker.submit(launcher.start, heads, options, spare, longest, worker).result()
            if (slots := engine.runner.budgets.slots) < longest:
                raise SetupError(f"there is memory for rows of {slots} tokens; set --max-length")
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
