"""With a frozen backbone, a row's features never change. So they are computed once, by the serving engine."""

import tempfile
from collections.abc import Sequence
from itertools import islice

import numpy as np
from torch import Tensor, nn
from tqdm import tqdm

from rewardserve.backends.attention import to_device
from rewardserve.backends.budgets import Budgets, Footprint, plan_budgets, share_memory
from rewardserve.backends.weights import Weights
from rewardserve.config import EngineOptions
from rewardserve.engine.startup import model_thread, start_engine
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.heads import Heads
from rewardtrain.course import Course
from rewardtrain.examples import Example

_ITEMS_AT_ONCE = 128


class StoredFeatures(nn.Module):
    """Stands in for the backbone. Features lie in a temporary file, since an orm's can outgrow memory."""

    def __init__(self, weights: Weights, course: Course) -> None:
        super().__init__()
        self._device = weights.backbone.device
        width = weights.backbone.config.hidden_size
        longest = int(course.sizes["longest"].max())
        options = EngineOptions(queue_tokens=_ITEMS_AT_ONCE * longest)
        budgets = _budgets(weights, options, longest)

        order = np.argsort(course.sizes["place"], kind="stable")  # Examples of one question share a prefix.
        self._reads = course.sizes["reads"]
        self._ends = np.empty(len(order), np.int64)
        self._ends[order] = np.cumsum(self._reads[order], dtype=np.int64)
        items = (item for number in tqdm(order, "backbone", disable=None) for item in course.examples[number].items)

        with tempfile.TemporaryFile(dir=course.examples.path.parent) as file, model_thread() as worker:
            heads = Heads([(nn.Identity(), width)], self._device)
            engine = worker.submit(start_engine, weights, heads, budgets, worker, options.queue_tokens).result()
            while chunk := list(islice(items, _ITEMS_AT_ONCE)):
                for features in engine.submit(chunk).result().items:
                    if isinstance(features, ItemError):
                        raise features
                    file.write(features.tobytes())
            file.flush()
            self._stored = np.memmap(file, np.float32, "r", shape=(int(self._ends.max()), width))

    def forward(self, examples: Sequence[Example]) -> Tensor:
        pieces = []
        for example in examples:
            end = self._ends[example.number]
            start = end - self._reads[example.number]
            pieces.append(self._stored[start:end])
        [features] = to_device([np.concatenate(pieces)], self._device)
        return features


def _budgets(weights: Weights, options: EngineOptions, longest: int) -> Budgets:
    device = weights.backbone.device
    needs = Footprint.of(weights.backbone)
    memory = share_memory(options, [device], [needs])
    budgets = plan_budgets(options, device.type, needs, memory, longest)
    if budgets.slots < longest:
        raise SetupError(f"there is memory for rows of {budgets.slots} tokens; set --max-length")
    return budgets
