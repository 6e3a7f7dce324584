"""What we are timed against. Both get token ids, so only rewardserve's times include tokenising."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from benchmarks.load import Timing, post_all
from benchmarks.models import checkpoint
from rewardserve.backends.cpu import onednn

Items = Sequence[dict[str, Any]]
"""As `/render` gives them."""


class PlainLoop:
    """transformers, one sequence at a time."""

    def __init__(self, kind: str) -> None:
        per_token = kind in ("orm", "prm")
        loader: Any = AutoModelForTokenClassification if per_token else AutoModelForSequenceClassification
        self._kind, self._model = kind, loader.from_pretrained(checkpoint(kind), dtype=torch.float32)
        layers = (module for module in self._model.base_model.modules() if isinstance(module, torch.nn.Linear))
        self.flop_per_token = 2 * sum(layer.weight.numel() for layer in layers)
        self._score({"token_ids": list(range(100, 200)), "positions": [0]})

    def time(self, requests: Sequence[Items]) -> Timing:
        began = time.perf_counter()
        replies = [{"scores": [self._score(item) for item in items]} for items in requests]
        return Timing(time.perf_counter() - began, [], replies)

    @torch.inference_mode()
    def _score(self, item: dict[str, Any]) -> float:
        types = {"token_type_ids": torch.tensor([item["token_type_ids"]])} if "token_type_ids" in item else {}
        logits = self._model(torch.tensor([item["token_ids"]]), use_cache=False, **types).logits[0]
        if self._kind == "orm":
            return float(logits[item["positions"][-1]].sigmoid())
        return float(logits[item["positions"]].softmax(-1)[:, 1].min() if self._kind == "prm" else logits)


def time_vllm(url: str, per_token: bool, requests: Sequence[Items], callers: int) -> Timing:
    route, task = ("/pooling", {"task": "token_classify"}) if per_token else ("/classify", {})
    bodies = [{"input": [item["token_ids"] for item in items], "use_activation": False, **task} for items in requests]
    return post_all(url + route, bodies, callers)


@torch.inference_mode()
def peak_flops() -> float:
    """The faster of torch's float32 product and ours, at a shape of the model's."""
    x, weight = torch.randn(1024, 576), torch.randn(1536, 576)
    products: list[Any] = [partial(torch.nn.functional.linear, weight=weight)]
    if onednn.AVAILABLE:
        products.append(onednn.prepacked(weight))
    seconds = np.empty((len(products), 100))
    for row, product in zip(seconds, products, strict=True):
        for n in range(len(row)):
            began = time.perf_counter()
            product(x)
            row[n] = time.perf_counter() - began
    return float(2 * len(x) * weight.numel() / np.median(seconds, axis=1).min())
