"""The unpadded backend: transformers' embeddings, pooling and head around one flat sequence."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardserve.backends.attention import to_device
from rewardserve.backends.cuda.varlen import Kernel
from rewardserve.backends.encoders.attention import EachAlone, Edges
from rewardserve.backends.padded import PaddedBackend
from rewardserve.model.arrays import Floats, Ints, ints
from rewardserve.model.rendered import Rendered


@dataclass
class UnpaddedBackend(PaddedBackend):
    kernel: Kernel | None = None

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"path": "unpadded", "attention": "varlen" if self.kernel else "blocks"}

    def run(self, items: Sequence[Rendered]) -> list[Floats]:
        counts = [len(self._read_positions(item)) for item in items]
        outputs = self.heads(self.features(items)).cpu().split(counts)
        return [rows.numpy() for rows in outputs]

    def features(self, items: Sequence[Rendered]) -> Tensor:
        """[all items' positions, features]"""
        inputs, attention = self._inputs(items)
        body = self.backbone.body
        final_norm = getattr(body.base_model, "final_norm", None)
        with ExitStack() as hooks:
            if final_norm:  # ModernBERT runs on its own layers.
                hook = final_norm.register_forward_hook(lambda _, __, hidden: self._pooled(hidden, attention))
                hooks.enter_context(hook)
            output = body(**inputs, tree=attention)
        features: Tensor = output.logits if self.backbone.whole else output.last_hidden_state
        return features.flatten(1)

    def _inputs(self, items: Sequence[Rendered]) -> tuple[dict[str, Tensor], EachAlone]:
        """The items end to end on the device, and the attention that keeps them apart."""
        reads = [self._read_positions(item) for item in items]
        token_edges = ints(np.cumsum([0, *(len(item.ids) for item in items)]))
        read_edges = ints(np.cumsum([0, *map(len, reads)]))
        arrays = [
            np.concatenate([item.ids for item in items]),
            np.concatenate([self._position_ids(item.ids) for item in items]),
            np.concatenate([_type_ids(item) for item in items]),
            np.concatenate([start + read for start, read in zip(token_edges[:-1], reads, strict=True)]),
            token_edges,
            read_edges,
        ]
        on_device = to_device(arrays, self.backbone.device)
        ids, positions, type_ids, read_rows, device_token_edges, device_read_edges = on_device
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        if any(item.type_ids is not None for item in items):
            inputs["token_type_ids"] = type_ids[None]
        attention = EachAlone(
            self.kernel,
            tokens=Edges(token_edges.tolist(), device_token_edges.int()),
            reads=Edges(read_edges.tolist(), device_read_edges.int()),
            read_rows=read_rows,
        )
        return inputs, attention

    @property
    def _pools(self) -> bool:
        return type(self.backbone.body).__name__.endswith("ForSequenceClassification")

    def _pooled(self, hidden: Tensor, attention: EachAlone) -> Tensor:
        """As sequences of one token each, which the classifier's own pooling leaves as they are."""
        if self._pools and self.backbone.config.classifier_pooling == "mean":
            return torch.stack([hidden[:, rows].mean(1) for rows in attention.tokens.slices])
        return hidden[0, attention.read_rows, None]

    def _read_positions(self, item: Rendered) -> Ints:
        return ints([0]) if self._pools else item.positions

    def _position_ids(self, ids: Ints) -> Ints:
        """RoBERTa's positions start after its pad id, and skip the tokens that have that id."""
        if "roberta" not in self.backbone.config.model_type:
            return np.arange(len(ids))
        pad: int = self.backbone.config.pad_token_id
        return ints(np.where(ids == pad, pad, pad + np.cumsum(ids != pad)))


def _type_ids(item: Rendered) -> Ints:
    return np.zeros_like(item.ids) if item.type_ids is None else item.type_ids
