"""The two things that can be trained, and how each is saved: a whole model, or a head on a frozen one."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModel, TrainingArguments

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.check import probe_items
from rewardserve.backends.cpu import onednn
from rewardserve.backends.weights import Weights
from rewardserve.config import EngineOptions
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import classifier_class, load_model, unmapped
from rewardserve.model.classifiers import linear_head
from rewardserve.model.files import Folder
from rewardserve.model.formats import native
from rewardserve.model.heads import saved
from rewardtrain.backend_choice import choose_backend
from rewardtrain.course import Course
from rewardtrain.frozen import StoredFeatures
from rewardtrain.layers import Layers
from rewardtrain.lora import add_lora
from rewardtrain.matmul import use_onednn
from rewardtrain.memory import size_passes
from rewardtrain.objective import LanguageHead, Objective
from rewardtrain.settings import Settings
from rewardtrain.start import Start

log = logging.getLogger(__name__)


class Trainee(NamedTuple):
    objective: Objective
    save: Callable[[Path], None]
    gather: Callable[[], None] = lambda: None
    """Before `save`, on every process: brings together the weights that FSDP has sharded."""
    layers: Layers | None = None
    pass_tokens: float = math.inf


def whole_model(start: Start, settings: Settings, course: Course, arguments: TrainingArguments) -> Trainee:
    device = arguments.device
    model = _load_classifier(start, settings, device)
    backbone = Backbone(unmapped(model))
    head = linear_head(model) or nn.Identity()
    if start.earlier and start.earlier.head:
        start.keep_head(model, head)
    language = None
    if settings.lm_weight:
        language = _language_head(start, model).to(device)
    adapters = None
    if settings.lora_rank:
        adapters = add_lora(model.base_model, settings.lora_rank)
    # torch's default, MKL, leaves an AMD CPU's AVX-512 unused. With AVX2 alone it is a little ahead.
    if device.type == "cpu" and not settings.bf16 and onednn.AVX512:
        use_onednn(model.base_model)
    objective = Objective(backbone, head, start.spec, settings, course.length_slope, language).eval()

    layers = Layers(backbone)
    if settings.gradient_checkpointing and not layers.can_recompute:
        raise SetupError(f"{settings.model} has no layers that --gradient-checkpointing knows")
    layers.recompute(settings.gradient_checkpointing)
    probes = probe_items(start.folder.tokenizer, start.folder.max_length, device)
    backend = choose_backend(backbone, layers, probes, settings)
    largest = int(course.sizes["tokens"].max())
    tokens = size_passes(objective, backbone, layers, settings, largest, arguments.world_size)
    checkpointing = ", with gradient checkpointing" if layers.is_recomputed else ""
    log.info("on the %s path, in passes of up to %d tokens%s", backend, tokens, checkpointing)

    saver = _Saver(start, model, adapters, settings.fsdp)
    return Trainee(objective, saver.save, saver.gather, layers, tokens)


def _load_classifier(start: Start, settings: Settings, device: torch.device) -> Any:
    spec = start.spec
    labels = dict(enumerate(spec.classes or spec.objectives or ["score"]))
    dtype = torch.bfloat16 if settings.lora_rank and settings.bf16 else torch.float32
    model_class = classifier_class(spec, start.folder)
    model = load_model(start.folder, model_class, device, dtype, new_head=True, id2label=labels)
    model.config.label2id = {name: index for index, name in labels.items()}
    if spec.kind == "bt":
        model.config.get_text_config().pad_token_id = spec.pad_token_id
    return model


class _Saver:
    """Writes a whole model as a stock transformers folder."""

    def __init__(self, start: Start, model: Any, adapters: Any, sharded: bool) -> None:
        self._start = start
        self._model = model
        self._adapters = adapters
        self._sharded = sharded
        self._gathered: dict[str, torch.Tensor] = {}

    def gather(self) -> None:
        if not self._sharded:
            return
        for name, weight in self._model.state_dict().items():
            if hasattr(weight, "full_tensor"):
                self._gathered[name] = weight.full_tensor().cpu()
            else:
                self._gathered[name] = weight.cpu()

    def save(self, output: Path) -> None:
        if self._adapters:  # In bfloat16, a weight would round most of its change away.
            self._model.to("cpu").float()
            self._adapters.merge_and_unload()
        vars(self._model.config).pop("auto_map", None)  # It is a stock model now.
        self._model.save_pretrained(output, state_dict=self._gathered or None)
        self._start.folder.tokenizer.save_pretrained(output)
        native.write_spec(output, self._start.spec)


def frozen_head(start: Start, settings: Settings, course: Course, arguments: TrainingArguments) -> Trainee:
    base = start.folder
    spec = start.spec
    device = arguments.device
    if type(base) is not Folder:
        raise SetupError(f"{base.source} is no stock model, so a head cannot name it as its backbone")
    model_class = start.earlier.model_class if start.earlier else AutoModel
    weights = Weights(base, model_class, device, EngineOptions())
    model = weights.model
    assert model is not None
    # A bias cancels in a pair's difference, and transformers' sequence classifiers have none.
    head = nn.Linear(model.config.get_text_config().hidden_size, spec.outputs, bias=spec.kind != "bt", device=device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    start.keep_head(model, head)
    objective = Objective(StoredFeatures(weights, course), head, spec, settings, course.length_slope)
    return Trainee(objective, lambda output: native.write_head(output, spec, head, base))


def _language_head(start: Start, model: Any) -> LanguageHead:
    if start.folder.is_encoder:
        raise SetupError("--lm-weight needs a causal language model")
    own_weight = None
    if not getattr(model.config, "tie_word_embeddings", False):
        own_weight = saved(start.folder, "lm_head.weight")
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return LanguageHead(model.get_input_embeddings(), own_weight, softcap)
