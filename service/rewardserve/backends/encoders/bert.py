"""The layer of BERT and RoBERTa, with one product for queries, keys and values, and no work that no head reads."""

from typing import Any

from torch import Tensor, nn

from rewardserve.backends.attention import Layer
from rewardserve.backends.encoders.attention import EachAlone
from rewardserve.backends.fused import joined


def fuse_layers(base: Any) -> None:
    """In place, and for good. An encoder with other layers keeps them."""
    if not hasattr(base, "encoder"):
        return
    layers = base.encoder.layer
    for number, stock in enumerate(layers):
        layers[number] = _FusedLayer(stock, number, is_last=number == len(layers) - 1)


class _FusedLayer(nn.Module):
    def __init__(self, stock: Any, number: int, is_last: bool) -> None:
        super().__init__()
        attention = stock.attention.self
        self._attends = Layer(number, attention.scaling, window=None, softcap=None)
        self._width = attention.attention_head_size
        if is_last:  # It needs queries only at the tokens that are read.
            self.query = attention.query
            self.projections = joined(attention, "key", "value")
        else:
            self.query = None
            self.projections = joined(attention, "query", "key", "value")
        self.after_attention = stock.attention.output
        self.up = stock.intermediate
        self.down = stock.output

    def forward(self, hidden: Tensor, *_: Any, tree: EachAlone, **__: Any) -> Tensor:
        """The last layer gives each token that is read as a sequence of its own, which pooling leaves as it is."""
        x = hidden[0]
        heads = hidden.shape[-1] // self._width
        projected = self.projections(x).view(len(x), -1, heads, self._width)
        if self.query:
            k, v = projected.unbind(1)
            x = x[tree.read_rows]
            q = self.query(x).view(len(x), heads, -1)
        else:
            q, k, v = projected.unbind(1)
        attended = tree(self._attends, q, k, v, only_read=bool(self.query)).flatten(1)
        x = self.after_attention.LayerNorm(self.after_attention.dense(attended).add_(x))
        output: Tensor = self.down.LayerNorm(self.down.dense(self.up(x)).add_(x))
        return output[:, None] if self.query else output[None]
