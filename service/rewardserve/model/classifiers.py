"""Where the head is in one of transformers' classifiers."""

from torch import nn
from transformers import PreTrainedModel


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, what stands between a classifier's last hidden state and its logits."""
    if model.base_model is model:
        return {}
    modules = {name: child for name, child in model.named_children() if child is not model.base_model}
    if isinstance(pooler := getattr(model.base_model, "pooler", None), nn.Module):
        modules[f"{model.base_model_prefix}.pooler"] = pooler
    return {name: module for name, module in modules.items() if list(module.parameters())}


def linear_head(model: PreTrainedModel) -> nn.Linear | None:
    """A classifier's head, if it is one linear layer that reads the hidden state of a known position."""
    modules = head_modules(model)
    # Of the sequence classifiers, those whose layer is named "score" read the last token. Others pool.
    name = "score" if "score" in modules or "TokenClass" not in type(model).__name__ else "classifier"
    head = modules.get(name)
    return head if isinstance(head, nn.Linear) and len(modules) == 1 else None
