"""The models on one backbone, on their way from checkpoints to one engine."""

import logging
from collections.abc import Mapping
from concurrent.futures import Executor
from importlib.metadata import version
from typing import Any

import torch

from rewardserve.backends.budgets import Footprint, Memory, plan_budgets
from rewardserve.backends.weights import Weights
from rewardserve.config import EngineOptions
from rewardserve.engine.engine import Engine
from rewardserve.engine.int8_check import ErrorMeter
from rewardserve.engine.protocol import LoadedModel, ModelSource, Parcel
from rewardserve.engine.startup import start_engine
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import Checkpoint
from rewardserve.model.device import devices_of
from rewardserve.model.files import fingerprint
from rewardserve.model.heads import Heads, JudgeHeads
from rewardserve.model.rendering.renderer import Renderer

log = logging.getLogger(__name__)

_ARITHMETIC = ("dtype", "path", "attention", "fused")
_LIBRARIES = [version(name) for name in ("torch", "transformers", "tokenizers")]


class Group:
    """It starts in two steps, since budgets can only be set once every backbone's weights are loaded."""

    def __init__(
        self,
        checkpoints: Mapping[str, Checkpoint],
        sources: Mapping[str, ModelSource],
        options: EngineOptions,
        device: torch.device,
    ) -> None:
        self.names = list(checkpoints)
        self._checkpoints = checkpoints
        self._options = options
        self._device = device
        first = checkpoints[self.names[0]]
        folder = first.folder
        self._tokenizer = Parcel(folder.tokenizer)
        self._renderers = {}
        for name, checkpoint in checkpoints.items():
            limit = sources[name].options.max_length or folder.max_length
            if limit > folder.max_length:
                raise SetupError(f"max_length is {limit}, and {folder.source} takes at most {folder.max_length}")
            self._renderers[name] = Renderer(folder.tokenizer, checkpoint.spec, limit)
        self._weights = Weights(folder, first.model_class, device, options)
        self._heads = _load_heads(list(checkpoints.values()), self._weights)
        needs = Footprint.of(self._weights.backbone, len(devices_of(options.device, device)))
        self.needs = needs._replace(weights=needs.weights + self._heads.nbytes)
        self._meter: ErrorMeter | None = None

    def start(self, memory: Memory, worker: Executor) -> Engine:
        options = self._options
        longest = max(renderer.max_length for renderer in self._renderers.values())
        budgets = plan_budgets(options, self._device.type, self.needs, memory, longest)
        for name, renderer in self._renderers.items():
            if budgets.slots < renderer.max_length:
                log.warning("%s: memory limits an item to %d tokens; see --max-memory-mb", name, budgets.slots)
                renderer.max_length = budgets.slots
        calibration = None
        if options.quantize:
            self._meter = ErrorMeter(self._weights.backbone, self._heads, self._renderers)
            calibration = self._meter.calibration
        engine = start_engine(self._weights, self._heads, budgets, worker, options.queue_tokens, calibration)
        del self._weights  # Frees whatever the backend has not taken.
        return engine

    async def describe(self, name: str, number: int, engine: Engine, files: str) -> LoadedModel:
        """`files` is the fingerprint of the checkpoint's files."""
        checkpoint = self._checkpoints[name]
        renderer = self._renderers[name]
        facts = await self._facts(name, engine)
        arithmetic = [facts.get(key) for key in _ARITHMETIC], self._options.quantize, self._device.type, _LIBRARIES
        recipe = checkpoint.family, renderer.spec.model_dump_json(), renderer.max_length
        made_from = repr((files, recipe, arithmetic, checkpoint.calibration))
        return LoadedModel(
            engine=number,
            columns=self._heads.columns[self.names.index(name)],
            fingerprint=fingerprint([], made_from),
            spec=renderer.spec,
            tokenizer=self._tokenizer,
            max_length=renderer.max_length,
            facts=facts,
            calibration=checkpoint.calibration,
        )

    async def _facts(self, name: str, engine: Engine) -> dict[str, Any]:
        """For `/models`. Raises if int8 is too coarse for the model, or its calibration is of other weights."""
        checkpoint = self._checkpoints[name]
        facts: dict[str, Any] = {
            "family": checkpoint.family,
            "device": "spread" if self._options.device == "spread" else str(self._device),
            "batch_tokens": engine.batch_tokens,
            "queue_tokens": engine.queue_tokens,
            **engine.runner.describe(),
        }
        if self._meter:
            facts["quantization"] = await self._meter.measure(name, engine)
        if checkpoint.held_out is not None:
            facts["held_out"] = checkpoint.held_out
        if checkpoint.moments:
            facts["moments"] = checkpoint.moments
        calibration = checkpoint.calibration
        if calibration:
            calibration.check_weights(checkpoint.weights_fingerprint, checkpoint.own_folder)
            facts |= calibration.model_dump(include={"temperature"}, exclude_none=True)
        if checkpoint.folder.is_regression:
            facts["regression"] = True
        return facts


def _load_heads(checkpoints: list[Checkpoint], weights: Weights) -> Heads:
    model = weights.model
    assert model is not None
    # Where the features come out. On the first device, the heads would hold up the next batch.
    device = weights.backbone.devices[-1]
    first = checkpoints[0]
    if first.spec.choices:
        return JudgeHeads(first.folder, model, [checkpoint.spec.choices for checkpoint in checkpoints], device)
    return Heads([(checkpoint.load_head(model), checkpoint.spec.outputs) for checkpoint in checkpoints], device)
