"""Faster products for inference, swapped in by their type, so that one set serves every architecture."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rewardserve.backends.cpu import onednn
from rewardserve.model.classifiers import head_modules


class PrepackedLinear(nn.Module):
    def __init__(self, product: nn.Module) -> None:
        super().__init__()
        self._product = onednn.prepacked(*weight_and_bias(product))

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


def swap_products(model: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> None:
    """Cannot be undone, and the model has no backward pass afterwards."""
    for parent, name in list(product_places(model)):
        setattr(parent, name, replacement(getattr(parent, name)))


def product_places(model: Any) -> Iterator[tuple[nn.Module, str]]:
    """Where the matrix products are, as (parent, name). A classifier's head is left as it is."""
    in_head: set[nn.Module] = set()
    if isinstance(model, PreTrainedModel):
        for head in head_modules(model).values():
            in_head.update(head.modules())
    for parent in model.modules():
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D) and child not in in_head:
                yield parent, name


def weight_and_bias(product: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The weight is [outputs, inputs], which GPT-2 stores the other way round."""
    weight = product.get_parameter("weight").detach()
    if isinstance(product, Conv1D):
        weight = weight.T.contiguous()
    bias = dict(product.named_parameters()).get("bias")
    if bias is None:
        return weight, None
    return weight, bias.detach().clone()
