"""A backbone's rotary embeddings as tables, for the fused layer."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rewardserve.backends.backbone import Backbone


class Rotations:
    """The kernels turn channel i with i + D/2, or with `paired_channels` the two side by side, as a complex number.

    Channels that the model leaves alone are paired too, and turned by nothing. Queries and keys are put in that
    `order` alike, so their dot products do not change.
    """

    def __init__(self, backbone: Backbone, positions: int, paired_channels: bool) -> None:
        self._backbone = backbone
        self._width = backbone.survey.head_width
        self._positions = torch.arange(positions, device=backbone.device)
        self._tables: dict[object, Tensor] = {}

        channels = np.arange(self._width)
        pairing = channels.reshape(2, -1).T.ravel() if paired_channels else channels
        self._pairing = pairing.tolist()
        cos, _ = self._waves(self._type_of(0))
        turned, unturned = np.split(channels, [cos.shape[1]])
        halves = np.concatenate([part.reshape(2, len(part) // 2) for part in (turned, unturned)], axis=1)
        self.order = halves.ravel()[self._pairing].tolist()

    def turns(self, layer: int, is_turned: bool, device: torch.device) -> Tensor:
        """[positions, D]: the cosine and the sine of each pair of channels. Layers share it where they can."""
        layer_type = self._type_of(layer)
        key = (layer_type, is_turned, device)
        if key not in self._tables:
            cos, sin = self._waves(layer_type)
            turned_pairs = cos.shape[1] // 2 if is_turned else 0
            padding = (0, self._width // 2 - turned_pairs)
            cos = functional.pad(cos[:, :turned_pairs], padding, value=1)
            sin = functional.pad(sin[:, :turned_pairs], padding)
            table = torch.cat([cos, sin], dim=1)
            self._tables[key] = table[:, self._pairing].contiguous().to(device)
        return self._tables[key]

    def query_gains(self, device: torch.device) -> Tensor | None:
        rope = self._backbone.config.rope_parameters
        if self._backbone.config.model_type != "ministral3":
            return None
        periods = self._positions.to(device) // rope["original_max_position_embeddings"]
        gains: Tensor = 1 + rope["llama_4_scaling_beta"] * periods.float().log1p()
        return gains

    def _type_of(self, layer: int) -> str | None:
        by_type = isinstance(self._backbone.body.rotary_emb.rope_type, dict)
        return self._backbone.config.layer_types[layer] if by_type else None

    def _waves(self, layer_type: str | None) -> tuple[Tensor, Tensor]:
        rotary_emb = self._backbone.body.rotary_emb
        positions = self._positions[None]
        if layer_type:
            cos, sin = rotary_emb(positions.float(), positions, layer_type)
        else:
            cos, sin = rotary_emb(positions.float(), positions)
        return cos[0], sin[0]
