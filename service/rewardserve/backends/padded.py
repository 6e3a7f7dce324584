"""The padded backend, for any model that transformers can run. Items of like length share a forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.model.arrays import Floats, Ints
from rewardserve.model.heads import Heads
from rewardserve.model.rendered import Rendered

# Padding is worth its cost while it is less than that of one more pass, counted here in tokens.
_PASS_COST = {"cpu": 48, "cuda": 2048}


@dataclass
class PaddedBackend:
    backbone: Backbone
    heads: Heads
    alone: bool = False
    """For a model whose scores change with padding."""

    def describe(self) -> dict[str, Any]:
        dtype = str(self.backbone.dtype).removeprefix("torch.")
        return {"path": "single" if self.alone else "padded", "dtype": dtype, "batch_invariant": False}

    def run(self, items: Sequence[Rendered]) -> list[Floats]:
        """For each item, [its positions, the heads' outputs]."""
        results: dict[Rendered, Floats] = {}
        for group in self._groups(items):
            features = self.backbone.run_padded(group)
            outputs = self.heads(torch.cat(features)).cpu().split([len(rows) for rows in features])
            for item, rows in zip(group, outputs, strict=True):
                results[item] = rows.numpy()
        return [results[item] for item in items]

    def run_on(self, ids: Ints, past: Any) -> tuple[Floats, Any]:
        features, past = self.backbone.run_on(ids, past)
        return self.heads(features).cpu().numpy(), past

    def _groups(self, items: Sequence[Rendered]) -> Iterator[list[Rendered]]:
        # Below zero, even items of one length are kept apart.
        allowance = -1 if self.alone else _PASS_COST[self.backbone.device.type]
        group: list[Rendered] = []
        padding = 0
        for item in sorted(items, key=lambda item: -len(item.ids)):
            if group:
                padding += len(group[0].ids) - len(item.ids)
                if padding > allowance:
                    yield group
                    group = []
                    padding = 0
            group.append(item)
        yield group
