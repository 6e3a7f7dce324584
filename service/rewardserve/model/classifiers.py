"""transformers' classifiers: which one a model has, and where its head is."""

from functools import cache
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification


def classifier_for(config: Any, per_token: bool, is_encoder: bool) -> Any:
    """Some decoders have no token classifier, and their sequence classifier holds the same linear head."""
    kind = config.__class__
    if per_token and (is_encoder or kind in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING):
        return AutoModelForTokenClassification
    if is_encoder or kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or kind not in MODEL_MAPPING:
        return AutoModelForSequenceClassification
    return _generic_classifier(kind)


@cache
def _generic_classifier(config_class: type[PreTrainedConfig]) -> type:
    """For a decoder that has neither, such as Gemma 4. transformers makes its own decoders' in just this way."""
    bare: Any = MODEL_MAPPING[config_class]
    name = bare.__name__.removesuffix("Model") + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, bare.__base__), {"config_class": config_class})


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, what stands between a classifier's last hidden state and its logits."""
    if model.base_model is model:
        return {}
    modules = {name: child for name, child in model.named_children() if child is not model.base_model}
    pooler = getattr(model.base_model, "pooler", None)
    if isinstance(pooler, nn.Module):
        modules[f"{model.base_model_prefix}.pooler"] = pooler
    return {name: module for name, module in modules.items() if list(module.parameters())}


def linear_head(model: PreTrainedModel) -> nn.Linear | None:
    """A classifier's head, if it is one linear layer that reads the hidden state of a known position."""
    modules = head_modules(model)
    # Of the sequence classifiers, those whose layer is named "score" read the last token. Others pool.
    head = modules.get("score")
    if head is None and "TokenClass" in type(model).__name__:
        head = modules.get("classifier")
    if isinstance(head, nn.Linear) and len(modules) == 1:
        return head
    return None
