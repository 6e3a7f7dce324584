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
from rewardtrain.course import Course
from rewardtrain.frozen import StoredFeatures
from rewardtrain.layers import Layers
from rewardtrain.lora import add_lora
from rewardtrain.matmul import use_onednn
from rewardtrain.memory import size_passes
from rewardtrain.objective import LanguageHead, Objective
from rewardtrain.paths import choose_path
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
    base, spec, device = start.folder, start.spec, arguments.device
    labels = dict(enumerate(spec.classes or spec.objectives or ["score"]))
    dtype = torch.bfloat16 if settings.lora_rank and settings.bf16 else torch.float32
    model = load_model(base, classifier_class(spec, base), device, dtype, new_head=True, id2label=labels)
    model.config.label2id = {name: index for index, name in labels.items()}
    if spec.kind == "bt":
        model.config.get_text_config().pad_token_id = spec.pad_token_id
    backbone, head = Backbone(unmapped(model)), linear_head(model) or nn.Identity()
    if start.earlier and start.earlier.head:
        start.keep_head(model, head)
    language = _language_head(start, model).to(device) if settings.lm_weight else None
    adapters = add_lora(model.base_model, settings.lora_rank) if settings.lora_rank else None
    # torch's default, MKL, leaves an AMD CPU's AVX-512 unused. With AVX2 alone it is a little ahead.
    if device.type == "cpu" and not settings.bf16 and onednn.AVX512:
        use_onednn(model.base_model)
    objective = Objective(backbone, head, spec, settings, course.length_slope, language).eval()
    layers = Layers(backbone)
    if settings.gradient_checkpointing and not layers.can_recompute:
        raise SetupError(f"{settings.model} has no layers that --gradient-checkpointing knows")
    layers.recompute(settings.gradient_checkpointing)
    path = choose_path(backbone, layers, probe_items(base.tokenizer, base.max_length, device), settings)
    largest = int(course.sizes["tokens"].max())
    tokens = size_passes(objective, backbone, layers, settings, largest, arguments.world_size)
    checkpointing = ", with gradient checkpointing" * layers.is_recomputed
    log.info("on the %s path, in passes of up to %d tokens%s", path, tokens, checkpointing)

    whole: dict[str, torch.Tensor] = {}

    def gather() -> None:
        for name, weight in model.state_dict().items() if settings.fsdp else ():
            whole[name] = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).cpu()

    def save(output: Path) -> None:
        if adapters:  # In bfloat16, a weight would round most of its change away.
            model.to("cpu").float()
            adapters.merge_and_unload()
        vars(model.config).pop("auto_map", None)  # It is a stock model now.
        model.save_pretrained(output, state_dict=whole or None)
        base.tokenizer.save_pretrained(output)
        native.write_spec(output, spec)

    return Trainee(objective, save, gather, layers, tokens)


def frozen_head(start: Start, settings: Settings, course: Course, arguments: TrainingArguments) -> Trainee:
    base, spec, device = start.folder, start.spec, arguments.device
    if type(base) is not Folder:
        raise SetupError(f"{base.source} is no stock model, so a head cannot name it as its backbone")
    weights = Weights(base, start.earlier.model_class if start.earlier else AutoModel, device, EngineOptions())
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
    own = None if getattr(model.config, "tie_word_embeddings", False) else saved(start.folder, "lm_head.weight")
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return LanguageHead(model.get_input_embeddings(), own, cap)
