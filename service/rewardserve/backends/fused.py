"""One decoder for all the rotary architectures and both devices, with few passes over memory.

It is transformers' arithmetic, rearranged: products that share an input become one, and the residual stays in
float32 whatever the products' type. Only the `Kernels` differ between a CPU and a GPU.

Shapes: T tokens, E the hidden size; H heads, G key/value heads, D a head's width.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rewardserve.backends.attention import Layer
from rewardserve.backends.backbone import Backbone
from rewardserve.backends.rotations import Rotations

WIDE = torch.bfloat16
"""What an input runs in if it overflows float16: the same two bytes, with float32's range."""

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
# float16 has all its digits from 2**-14 on, and ends below 2**16.
_FLOAT16_LEAST_PEAK = 2**-11
_FLOAT16_LIMIT = 2**16


class Unfit(Exception):
    """These weights cannot run in the fused layer."""


class Norm(NamedTuple):
    gain: Tensor
    epsilon: float

    def to(self, device: torch.device) -> "Norm":
        return Norm(self.gain.to(device), self.epsilon)


class Rotary(NamedTuple):
    """What happens to queries and keys between their product and attention."""

    heads: int
    key_heads: int
    turns: Tensor
    """[positions, D]: the cosine and the sine of each pair of channels."""
    norm: Norm | None
    """Of each head. Its gain is [2, D], for queries and for keys."""
    query_gains: Tensor | None = None
    """[positions]: Ministral sharpens the attention of late tokens."""


class Kernels(Protocol):
    """One batch's work. Between products it computes in float32, and an overflow must come out as a NaN."""

    ids: Tensor
    dtype: torch.dtype
    """Of the products, and of the keys and values in the store."""

    def product(self, linear: Any, x: Tensor) -> Tensor: ...

    def add_norm(
        self,
        residual_TE: Tensor,
        update_TE: Tensor | None,
        update_norm: Norm | None,
        norm: Norm | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """Adds the update to the residual in place, and gives the sum, after any `norm`."""

    def norm_in_place(self, x: Tensor, norm: Norm) -> None:
        """`x` may be some of a matrix's columns."""

    def attend(self, layer: Layer, rotary: Rotary, qkv: Tensor) -> Tensor:
        """Turns queries and keys, stores keys and values, and gives [T, H * D]."""

    def gate(self, gate_up: Tensor, activation: str) -> Tensor: ...


class FusedDecoder(nn.Module):
    def __init__(self, backbone: Backbone, positions: int, paired_channels: bool) -> None:
        """Takes the backbone's layers away one by one, since two copies of a large model may not fit."""
        super().__init__()
        body = backbone.body
        config = backbone.config
        _check_fit(backbone)
        rotations = Rotations(backbone, positions, paired_channels)
        self.embeddings = nn.Embedding(1, 1)  # Gemma's own would scale its rows in half precision.
        self.embeddings.weight = body.embed_tokens.weight
        self._embedding_scale = float(getattr(body.embed_tokens, "scalar_embed_scale", 1))
        self.layers = nn.ModuleList()
        for attends in backbone.survey.attending:
            self.layers.append(_FusedLayer(body.layers.pop(0), config, attends, rotations))
        self._norm = _norm(body.norm, config.rms_norm_eps)

    def forward(self, kernels_on: Callable[[torch.device], Kernels]) -> Tensor:
        """[T, E], in float32, on the last layer's device."""
        kernels_on = cache(kernels_on)
        ids = kernels_on(self.embeddings.weight.device).ids
        residual = self.embeddings(ids).float()
        if self._embedding_scale != 1:
            residual *= self._embedding_scale
        # The output of attention or of the MLP is added to the residual by the norm that follows it.
        update: Tensor | None = None
        update_norm: Norm | None = None
        layer: Any
        for layer in self.layers:
            kernels = kernels_on(layer.device)
            if layer.device != residual.device:
                residual = residual.to(layer.device)
                if update is not None:
                    update = update.to(layer.device)
                if update_norm:
                    update_norm = update_norm.to(layer.device)
            with torch.cuda.device_of(residual):  # Triton launches on the current device.
                x = kernels.add_norm(residual, update, update_norm, layer.attention_norm, kernels.dtype)
                qkv = kernels.product(layer.qkv, x)
                for columns, norm in layer.norms_across_heads:
                    kernels.norm_in_place(qkv[:, columns], norm)
                update = kernels.product(layer.out, kernels.attend(layer.attends, layer.rotary, qkv))
                x = kernels.add_norm(residual, update, layer.after_attention, layer.mlp_norm, kernels.dtype)
                gated = kernels.gate(kernels.product(layer.gate_up, x), layer.activation)
                update = kernels.product(layer.down, gated)
                update_norm = layer.after_mlp
        with torch.cuda.device_of(residual):
            return kernels.add_norm(residual, update, update_norm, self._norm.to(residual.device), torch.float32)


class _FusedLayer(nn.Module):
    """A stock layer's weights, as the kernels take them."""

    def __init__(self, stock: Any, config: Any, attends: Layer, rotations: Rotations) -> None:
        super().__init__()
        attention = stock.self_attn
        mlp = stock.mlp
        epsilon = config.rms_norm_eps
        self.attends = attends
        self.activation = _activation(config)
        self.device = mlp.down_proj.weight.device
        self.attention_norm, self.after_attention, self.mlp_norm, self.after_mlp = _layer_norms(stock, epsilon)

        self.qkv = joined(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        self.gate_up = joined(mlp, "gate_up_proj", "gate_proj", "up_proj")
        self.out = attention.o_proj
        self.down = mlp.down_proj

        heads = config.num_attention_heads
        key_heads = config.num_key_value_heads
        _reorder_channels(self.qkv, heads + key_heads, rotations.order)
        head_norm, self.norms_across_heads = _query_and_key_norms(attention, epsilon, rotations.order)
        is_turned = bool(getattr(attention, "use_rope", True))
        turns = rotations.turns(attends.number, is_turned, self.device)
        self.rotary = Rotary(heads, key_heads, turns, head_norm, rotations.query_gains(self.device))


def _layer_norms(stock: Any, epsilon: float) -> list[Norm | None]:
    """Those before and after attention, and before and after the MLP."""
    if not hasattr(stock, "post_feedforward_layernorm"):  # Llama names the MLP's norm for what comes before it.
        return [_norm(stock.input_layernorm, epsilon), None, _norm(stock.post_attention_layernorm, epsilon), None]
    norms: list[Norm | None] = []
    for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        name = f"{place}_layernorm"
        if hasattr(stock, name):
            norms.append(_norm(getattr(stock, name), epsilon))
        else:  # OLMo has only two of Gemma's four.
            norms.append(None)
    return norms


def _reorder_channels(qkv: nn.Linear, heads: int, order: list[int]) -> None:
    """In place, within each of the product's first `heads`."""
    for weight in qkv.parameters():
        by_head = weight.data.unflatten(0, (-1, len(order)))[:heads]
        by_head.copy_(by_head[:, order])


def _query_and_key_norms(
    attention: Any, epsilon: float, order: list[int]
) -> tuple[Norm | None, list[tuple[slice, Norm]]]:
    """Any norm of each head, and any norms across all heads, with their columns of the joined product."""
    if not hasattr(attention, "q_norm"):
        return None, []
    q_gain = _norm(attention.q_norm, epsilon).gain.view(-1, len(order))[:, order]
    k_gain = _norm(attention.k_norm, epsilon).gain.view(-1, len(order))[:, order]
    if len(q_gain) == 1:
        return Norm(torch.cat([q_gain, k_gain]), epsilon), []
    # As in OLMo.
    q_columns = slice(q_gain.numel())
    k_columns = slice(q_gain.numel(), q_gain.numel() + k_gain.numel())
    return None, [(q_columns, Norm(q_gain.flatten(), epsilon)), (k_columns, Norm(k_gain.flatten(), epsilon))]


def _activation(config: Any) -> str:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    if name not in _ACTIVATIONS:
        raise Unfit(f"it has no kernel for the activation {name}")
    return _ACTIVATIONS[name]


def _check_fit(backbone: Backbone) -> None:
    for name, module in backbone.body.layers.named_modules():
        if name.endswith("_proj") and type(module) is not nn.Linear:
            raise Unfit(f"its products are {type(module).__name__}s")
    if backbone.dtype != torch.float16:
        return
    for name, weight in backbone.body.named_parameters():
        peak = float(torch.linalg.vector_norm(weight, torch.inf))
        too_small = weight.ndim > 1 and 0 < peak < _FLOAT16_LEAST_PEAK
        if too_small or not peak < _FLOAT16_LIMIT:
            raise Unfit(f"{name} is beyond float16's range")


def _norm(stock: Any, epsilon: float) -> Norm:
    """Its gain is measured, since Gemma's is 1 + weight and the others' is the weight."""
    stock.float()
    return Norm(stock(torch.ones_like(stock.weight)) * (1 + epsilon) ** 0.5, epsilon)


def joined(stock: nn.Module, *names: str) -> nn.Linear:
    """The named products as one. Names that the module lacks are skipped, since Phi's products are joined already."""
    products = [getattr(stock, name) for name in names if hasattr(stock, name)]
    product = nn.Linear(products[0].in_features, 1, bias=False, device="meta")
    product.weight = nn.Parameter(torch.cat([part.weight for part in products]), requires_grad=False)
    if products[0].bias is not None:
        product.bias = nn.Parameter(torch.cat([part.bias for part in products]), requires_grad=False)
    return product
