"""Faster modules for inference, swapped in by their shape, so that one set serves every architecture."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.cpu import onednn
from rewardserve.backends.fused import fuse_layers
from rewardserve.errors import SetupError
from rewardserve.model.classifiers import head_modules


class PrepackedLinear(nn.Module):
    def __init__(self, product: nn.Module) -> None:
        super().__init__()
        self._product = onednn.prepacked(*weight_and_bias(product))

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


def tune(backbone: Backbone, quantize: Callable[[Backbone], None] | None = None) -> None:
    """There is no way back, and no backward pass afterwards."""
    on_onednn = onednn.suits(backbone.body.get_input_embeddings().weight)
    if quantize and not (on_onednn and backbone.packable):
        raise SetupError("--quantize int8 needs an x86 CPU, --dtype float32 and a model on the packed path")
    if backbone.spread:
        return
    if backbone.device.type == "cuda" and backbone.packable:
        compile_layers(backbone)
    elif on_onednn:
        if backbone.packable:
            fuse_layers(backbone)
        if quantize:
            quantize(backbone)
        swap_products(backbone, PrepackedLinear)


def compile_layers(backbone: Backbone, backend: str = "inductor") -> None:
    """Fuses the elementwise work on each side of attention. The layers share their code, so it compiles once."""
    for layer in next(child for child in backbone.body.children() if isinstance(child, nn.ModuleList)):
        layer.compile(backend=backend, dynamic=True)


def swap_products(backbone: Backbone, replacement: Callable[[nn.Module], nn.Module]) -> None:
    for parent, name in list(product_places(backbone)):
        setattr(parent, name, replacement(getattr(parent, name)))


def product_places(backbone: Backbone) -> Iterator[tuple[nn.Module, str]]:
    """Where the matrix products are, as (parent, name). A head is left as it is."""
    in_head = {module for head in head_modules(backbone.body).values() for module in head.modules()}
    for parent in backbone.body.modules():
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D) and child not in in_head:
                yield parent, name


def weight_and_bias(product: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The weight is [outputs, inputs], which GPT-2 stores the other way round."""
    weight = product.get_parameter("weight").detach()
    if isinstance(product, Conv1D):
        weight = weight.T.contiguous()
    bias = dict(product.named_parameters()).get("bias")
    return weight, None if bias is None else bias.detach().clone()
