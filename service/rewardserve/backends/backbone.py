"""A transformers model as a backbone and a head, and the two ways to run the backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rewardserve.backends.architectures import abilities_of
from rewardserve.backends.attention import IMPLEMENTATION, Attention, to_device
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.tree import Run, fold
from rewardserve.model.arrays import Ints
from rewardserve.model.classifiers import linear_head
from rewardserve.model.rendered import Rendered


class Backbone(nn.Module):
    """Gives the features that a head reads.

    Where a classifier's head is one linear layer on the last hidden state, `body` is the model under it.
    Any other head, such as BERT's pooler, stays inside `body`, whose features are then its logits.
    """

    def __init__(self, model: PreTrainedModel, spread: bool = False) -> None:
        """A `spread` model lies on several devices, and runs just as transformers has set it up."""
        super().__init__()
        self.spread = spread
        self.whole = model.base_model is not model and linear_head(model) is None
        self.body: Any = model if self.whole else getattr(model.base_model, "language_model", model.base_model)
        self.config = self.body.config.get_text_config()
        self._plain_implementation = self.body.config._attn_implementation
        self.packed = False
        self.attention: Callable[[Sequence[Run], torch.device], Attention] = BlockAttention
        """What `forward` attends with, once it is packed."""

    @property
    def packable(self) -> bool:
        return abilities_of(self.config.model_type).shares_prefixes and not self.whole and not self.spread

    @property
    def device(self) -> torch.device:
        return torch.device(self.body.get_input_embeddings().weight.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.body.get_input_embeddings().weight.dtype
        return dtype

    @property
    def token_shape(self) -> tuple[int, int, int]:
        """The (layers, heads, width) of one token's keys, or of its values."""
        heads = self.config.num_attention_heads
        width = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return self.config.num_hidden_layers, getattr(self.config, "num_key_value_heads", heads), width

    def pack(self, packed: bool) -> None:
        """Chooses between `run_packed` and `run_padded`: each needs its own attention."""
        self.body.set_attn_implementation(IMPLEMENTATION if packed else self._plain_implementation)
        self.packed = packed

    def forward(self, items: Sequence[Rendered]) -> Tensor:
        """[all items' positions, features], with nothing kept between calls."""
        if not self.packed:
            return torch.cat(self.run_padded(items))
        runs, paths = fold([item.needed_ids for item in items])
        read = [path[item.positions] for item, path in zip(items, paths, strict=True)]
        [rows] = to_device([np.concatenate(read)], self.device)
        return self.run_packed(self.attention(runs, self.device)).index_select(0, rows)

    def run_packed(self, batch: Attention) -> Tensor:
        """[tokens, features]"""
        # Given ids, GPT-2 looks through them for padding, which makes the host wait for the device.
        embeddings = self.body.get_input_embeddings()(batch.ids[None])
        output = self.body(inputs_embeds=embeddings, position_ids=batch.positions[None], use_cache=False, tree=batch)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def run_padded(self, items: Sequence[Rendered]) -> list[Tensor]:
        """[positions, features] for each item. Padding goes on the right, where it moves no position."""
        inputs = {
            "input_ids": self._pad([item.ids for item in items], getattr(self.config, "pad_token_id", None)),
            "attention_mask": self._pad([np.ones_like(item.ids) for item in items]),
        }
        if type_ids := [item.type_ids for item in items if item.type_ids is not None]:
            inputs["token_type_ids"] = self._pad(type_ids)
        no_cache = {"use_cache": False} if getattr(self.config, "use_cache", False) else {}
        output = self.body(**inputs, **no_cache)
        features: Tensor = output.logits if self.whole else output.last_hidden_state
        if features.ndim == 2:  # A whole sequence classifier has chosen its own position.
            return list(features.split(1))
        return [row[torch.from_numpy(item.positions)] for row, item in zip(features, items, strict=True)]

    def run_on(self, ids: Ints, past: Any) -> tuple[Tensor, Any]:
        """[1, features] at the last of the `ids` that follow `past`, and transformers' cache with them added."""
        output = self.body(input_ids=self._pad([ids]), past_key_values=past, use_cache=True)
        return output.last_hidden_state[0, -1:], output.past_key_values

    def _pad(self, rows: list[Ints], value: int | None = None) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, value or 0).to(self.device)
