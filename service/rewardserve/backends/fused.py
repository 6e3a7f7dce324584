"""One decoder layer for all the rotary architectures, with few passes over memory. For float32 on a CPU.

It is the same arithmetic as transformers' layer, rearranged: a norm's gain moves into the weights that follow
it, products that share an input become one, and the rest works in place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rewardserve.backends.attention import Attention, Layer
from rewardserve.backends.backbone import Backbone


class FusedLayer(nn.Module):
    def __init__(self, stock: Any, attends: Layer, epsilon: float) -> None:
        super().__init__()
        attention, mlp, width = stock.self_attn, stock.mlp, stock.self_attn.head_dim
        self._attends, self._epsilon, self._width = attends, epsilon, width
        self._heads = [product.out_features // width for product in (attention.q_proj, attention.k_proj)]
        # Gemma also norms what each half gives, and names the MLP's own norm differently.
        sandwiched = hasattr(stock, "pre_feedforward_layernorm")
        mlp_norm = stock.pre_feedforward_layernorm if sandwiched else stock.post_attention_layernorm
        self.after_attention = stock.post_attention_layernorm if sandwiched else nn.Identity()
        self.after_mlp = stock.post_feedforward_layernorm if sandwiched else nn.Identity()

        self.qkv = _joined([attention.q_proj, attention.k_proj, attention.v_proj], self._gain(stock.input_layernorm))
        self.gate_up = _joined([mlp.gate_proj, mlp.up_proj], self._gain(mlp_norm))
        self.out, self.down = attention.o_proj, mlp.down_proj
        self.activation = mlp.act_fn
        # RoPE turns channel i with i + D/2. Side by side, they are a complex number, and RoPE is one product.
        # Queries and keys are reordered alike, so their dot products do not change.
        paired = torch.arange(width).view(2, -1).T.flatten()
        for weight in self.qkv.parameters():
            by_head = weight.data.unflatten(0, (-1, width))[: sum(self._heads)]
            by_head.copy_(by_head[:, paired])
        self._head_gains = None
        if hasattr(attention, "q_norm"):
            gains = torch.stack([self._gain(attention.q_norm), self._gain(attention.k_norm)])
            self._head_gains = gains[:, paired].repeat_interleave(torch.tensor(self._heads), dim=0)

    def forward(self, hidden: Tensor, *, position_embeddings: Sequence[Tensor], tree: Attention, **_: Any) -> Tensor:
        x = hidden[0]
        qkv = self.qkv(x * self._inverse_rms(x)).view(len(x), -1, self._width)
        qk = qkv[:, : sum(self._heads)]
        if self._head_gains is not None:
            qk.mul_(self._inverse_rms(qk)).mul_(self._head_gains)
        turn = torch.complex(*(part[0, :, None, : self._width // 2] for part in position_embeddings))
        torch.view_as_complex(qk.unflatten(-1, (-1, 2))).mul_(turn)
        attended = tree(self._attends, *qkv.split([*self._heads, self._heads[1]], dim=1))
        x = self.after_attention(self.out(attended.flatten(1))).add_(x)
        gate, up = self.gate_up(x * self._inverse_rms(x)).chunk(2, dim=-1)
        output: Tensor = self.after_mlp(self.down(self.activation(gate).mul_(up))).add_(x)
        return output[None]

    def _inverse_rms(self, x: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return length.square_().div_(x.shape[-1]).add_(self._epsilon).rsqrt_()

    def _gain(self, norm: Any) -> Tensor:
        """Measured, since Gemma's gain is 1 + weight and the others' is the weight."""
        ones = torch.ones_like(norm.weight)
        gain: Tensor = norm(ones) / self._inverse_rms(ones)
        return gain


def _joined(products: list[nn.Linear], input_gain: Tensor) -> nn.Linear:
    joined = nn.Linear(len(input_gain), 1, bias=False)
    joined.weight = nn.Parameter(torch.cat([product.weight for product in products]).mul_(input_gain), False)
    if products[0].bias is not None:
        joined.bias = nn.Parameter(torch.cat([product.bias for product in products]), False)
    return joined


class _Listener:
    """Notes how each stock layer asks to attend, so that no rule about windows or caps is written again here."""

    ids = positions = torch.zeros(1, dtype=torch.int64)

    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def __call__(self, layer: Layer, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor) -> Tensor:
        self.layers.append(layer)
        return q_THD


def fuse_layers(backbone: Backbone) -> None:
    """Afterwards the backbone runs on the packed path only. GPT-2 has another kind of layer, and keeps it."""
    backbone.pack(True)
    if hasattr(backbone.body, "rotary_emb"):
        backbone.run_packed(listener := _Listener())
        for number, attends in enumerate(listener.layers):
            stock = backbone.body.layers[number]
            backbone.body.layers[number] = FusedLayer(stock, attends, backbone.config.rms_norm_eps)
