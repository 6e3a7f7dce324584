"""A transformers model as a backbone and a head, and the two ways to run the backbone."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rewardserve.backends.architectures import Abilities, abilities_of
from rewardserve.backends.attention import IMPLEMENTATION, Attention, OnEachDevice, to_device
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.delta_net import adapt_delta_nets
from rewardserve.backends.recurrence import Recurrence, Recurs
from rewardserve.backends.store import Store, room_for
from rewardserve.backends.survey import Survey
from rewardserve.backends.tree import Run, fold
from rewardserve.model.arrays import Ints
from rewardserve.model.classifiers import linear_head
from rewardserve.model.rendered import Rendered

MakeAttention = Callable[[Sequence[Run], Store | None, torch.device], Attention]


class Backbone(nn.Module):
    """Gives the features that a head reads.

    Where a classifier's head is one linear layer on the last hidden state, `body` is the model under it.
    Any other head, such as BERT's pooler, stays inside `body`, whose features are then its logits.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        placements = set(getattr(model, "hf_device_map", {}).values())
        partly_on_cpu = "cpu" in placements and len(placements) > 1
        self.offloaded = "disk" in placements or partly_on_cpu
        """Some weights did not fit on the devices, so it runs just as transformers has set it up."""
        self.whole = model.base_model is not model and linear_head(model) is None
        """Whether `body` includes the head."""
        self.body: Any
        if self.whole:
            self.body = model
        else:
            self.body = getattr(model.base_model, "language_model", model.base_model)
        self.config = self.body.config.get_text_config()
        self._plain_implementation = self.body.config._attn_implementation
        self.packed = False
        self.attention: MakeAttention = BlockAttention
        """What `forward` attends with, once it is packed."""
        self.abilities = Abilities() if self.offloaded else abilities_of(self.config.model_type)
        self.packable = self.abilities.shares_prefixes and not self.whole
        self.is_recurrent = False
        if self.packable:
            self.is_recurrent = adapt_delta_nets(self.body)

    @property
    def device(self) -> torch.device:
        return torch.device(self.body.get_input_embeddings().weight.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.body.get_input_embeddings().weight.dtype
        return dtype

    @property
    def has_experts(self) -> bool:
        return any(hasattr(module, "experts") for module in self.modules())

    @cached_property
    def devices(self) -> list[torch.device]:
        """In the layers' order."""
        if self.offloaded:
            return [self.device]
        weight_devices = [weight.device for weight in self.body.parameters()]
        return list(dict.fromkeys([self.device, *weight_devices]))

    @cached_property
    def survey(self) -> Survey:
        survey = Survey(self.device)
        was_packed = self.packed
        try:
            self.pack(True)
            with torch.no_grad():
                self.run_packed(survey, survey if self.is_recurrent else None)
        finally:
            self.pack(was_packed)
        return survey

    def make_store(self, slots: int, most_states: int = 0) -> Store:
        return Store(room_for(slots, self.survey.kept), slots, self.dtype, self.devices, most_states)

    def pack(self, packed: bool) -> None:
        """Chooses between `run_packed` and `run_padded`: each needs its own attention."""
        self.body.set_attn_implementation(IMPLEMENTATION if packed else self._plain_implementation)
        self.packed = packed

    def forward(self, items: Sequence[Rendered]) -> Tensor:
        """[all items' positions, features], with nothing kept between calls."""
        if not self.packed:
            return torch.cat(self.run_padded(items))
        runs, item_slots = fold([item.needed_ids for item in items])
        read_slots = [slots[item.positions] for item, slots in zip(items, item_slots, strict=True)]
        [rows] = to_device([np.concatenate(read_slots)], self.device)
        return self.run_tree(runs, self.attention).index_select(0, rows)

    def run_tree(self, runs: Sequence[Run], attention: MakeAttention, store: Store | None = None) -> Tensor:
        """[tokens, features]. With a `store`, what the layers keep of each token outlives the batch."""
        recurrence = Recurrence(runs, self.device, store) if self.is_recurrent else None
        features = self.run_packed(OnEachDevice(partial(attention, runs, store), self.device), recurrence)
        if recurrence:
            recurrence.remember()
        return features

    def run_packed(self, batch: Attention, recurrence: Recurs | None = None) -> Tensor:
        """[tokens, features]"""
        inputs: dict[str, Any] = {}
        if recurrence:
            inputs["recurrence"] = recurrence
        if getattr(self.config, "hidden_size_per_layer_input", 0):  # Each of its layers has embeddings of its own.
            inputs["input_ids"] = batch.ids[None]
        else:  # Given ids, GPT-2 looks through them for padding, which makes the host wait for the device.
            inputs["inputs_embeds"] = self.body.get_input_embeddings()(batch.ids[None])
        output = self.body(**inputs, position_ids=batch.positions[None], use_cache=False, tree=batch)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def run_padded(self, items: Sequence[Rendered]) -> list[Tensor]:
        """[positions, features] for each item. Padding goes on the right, where it moves no position."""
        inputs: dict[str, Any] = {
            "input_ids": self._pad([item.ids for item in items], getattr(self.config, "pad_token_id", None)),
            "attention_mask": self._pad([np.ones_like(item.ids) for item in items]),
        }
        type_ids = [item.type_ids for item in items if item.type_ids is not None]
        if type_ids:
            inputs["token_type_ids"] = self._pad(type_ids)
        if getattr(self.config, "use_cache", False):
            inputs["use_cache"] = False
        output = self.body(**inputs)
        features: Tensor = output.logits if self.whole else output.last_hidden_state
        if features.ndim == 2:  # A whole sequence classifier has chosen its own position.
            return list(features.split(1))
        return [row[torch.from_numpy(item.positions)] for row, item in zip(features, items, strict=True)]

    def run_on(self, ids: Ints, past: Any) -> tuple[Tensor, Any]:
        """[1, features] at the last of the `ids` that follow `past`, and transformers' cache with them added."""
        output = self.body(input_ids=self._pad([ids]), use_cache=True, **{self._cache_name: past})
        return output.last_hidden_state[0, -1:], getattr(output, self._cache_name)

    @cached_property
    def _cache_name(self) -> str:
        """transformers has renamed it, and a trainer may pin a version from before that."""
        return "cache" if "cache" in inspect.signature(self.body.forward).parameters else "past_key_values"

    def _pad(self, rows: list[Ints], value: int | None = None) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value or 0).to(self.device)
