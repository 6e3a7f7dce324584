"""From checkpoints to running models. Those on the same weights share one backbone, engine and cache."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.budgets import spare_memory
from rewardserve.config import EngineOptions
from rewardserve.engine import allocator
from rewardserve.engine.startup import Launcher, model_thread
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import Checkpoint, load_model
from rewardserve.model.device import choose_device, choose_dtype
from rewardserve.model.heads import Heads
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.rewards.models.reward import ModelReward
from rewardserve.rewards.protocol import RewardSettings
from rewardserve.rewards.quantized import quantize

log = logging.getLogger(__name__)


class Backbones:
    def __init__(self, options: EngineOptions, settings: Mapping[str, RewardSettings]) -> None:
        self.options, self.settings, self.worker = options, settings, model_thread()
        self.tokenizing: Executor = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "tokenize")
        self._share: int | None = None

    def load(self, checkpoints: Mapping[str, Checkpoint]) -> dict[str, ModelReward]:
        """Batches wait meanwhile: transformers changes torch's process-wide defaults while it loads."""
        return self.worker.submit(self._load, checkpoints).result()

    def release_memory(self) -> None:
        allocator.release_freed_memory()
        self.worker.submit(torch.cuda.empty_cache)

    def _load(self, checkpoints: Mapping[str, Checkpoint]) -> dict[str, ModelReward]:
        stamps = [checkpoint.stamps for checkpoint in checkpoints.values()]
        device = choose_device(self.options.device)
        sharing: dict[object, dict[str, Checkpoint]] = defaultdict(dict)
        for name, checkpoint in checkpoints.items():
            sharing[tuple(checkpoint.folder.weight_files), checkpoint.model_class][name] = checkpoint
        groups = [_Group(group, self, device) for group in sharing.values()]
        if self._share is None:  # New weights get the budgets of those that they replace.
            weights = sum(group.launcher.needs.weights for group in groups)
            self._share = spare_memory(self.options, device, weights) // len(groups)
        models = {model.name: model for group in groups for model in group.start(self._share)}
        if stamps != [checkpoint.stamps for checkpoint in checkpoints.values()]:
            raise SetupError("the weights were written to while they were being loaded")
        return {name: models[name] for name in checkpoints}


class _Group:
    """The models on one backbone."""

    def __init__(self, checkpoints: dict[str, Checkpoint], host: Backbones, device: torch.device) -> None:
        self._checkpoints, self._host = checkpoints, host
        # Hashed while the model loads.
        self._fingerprints = host.tokenizing.map(attrgetter("fingerprint"), checkpoints.values())
        first = next(iter(checkpoints.values()))
        folder = first.folder
        self._renderers = {}
        for name, checkpoint in checkpoints.items():
            if (limit := getattr(host.settings[name], "max_length", None) or folder.max_length) > folder.max_length:
                raise SetupError(f"max_length is {limit}, and {folder.source} takes at most {folder.max_length}")
            self._renderers[name] = Renderer(folder.tokenizer, checkpoint.spec, limit)
        dtype = choose_dtype(host.options.dtype, device)
        spread = host.options.device == "spread"
        placement: dict[str, Any] = {"device_map": "auto"} if spread else {}
        load = partial(load_model, folder, first.model_class, device, dtype, **placement)
        model = load()
        self._heads = Heads([(each.load_head(model), each.spec.outputs) for each in checkpoints.values()])
        self._facts = {"device": "spread" if spread else str(device), "dtype": str(dtype).removeprefix("torch.")}
        self.launcher = Launcher(folder, Backbone(model, spread), reload=lambda: Backbone(load(), spread))

    def start(self, spare: int) -> Iterator[ModelReward]:
        host, options = self._host, self._host.options
        errors: dict[str, Any] = {}

        def measured(backbone: Backbone) -> None:
            errors.update(quantize(backbone, self._heads, self._renderers))

        longest = max(renderer.max_length for renderer in self._renderers.values())
        engine = self.launcher.start(
            self._heads, options, spare, longest, host.worker, measured if options.quantize else None
        )
        for (name, checkpoint), columns in zip(self._checkpoints.items(), self._heads.columns, strict=True):
            renderer, slots = self._renderers[name], engine.runner.budgets.slots
            if slots < renderer.max_length:
                log.warning("%s: memory limits an item to %d tokens; see --max-memory-mb", name, slots)
                renderer.max_length = slots
            facts: dict[str, Any] = {"family": checkpoint.family, **self._facts}
            facts |= {"quantization": errors[name]} if errors else {}
            facts |= {"moments": checkpoint.moments} if checkpoint.moments else {}
            facts |= {"regression": True} if checkpoint.folder.is_regression else {}
            identity = name, checkpoint.spec.kind, host.settings[name], next(self._fingerprints)
            yield ModelReward(*identity, renderer, host.tokenizing, engine, columns, facts)
