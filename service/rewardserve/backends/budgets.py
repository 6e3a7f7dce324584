"""How one server-wide memory cap becomes each backbone's batch and cache sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.config import EngineOptions
from rewardserve.errors import SetupError

MIB = 2**20
# Larger batches are no faster, and make small requests wait longer.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_LEAST_CPU_CACHE = 256 * MIB
_MOST_CACHED_TOKENS = 2**21
# The host's bookkeeping for a cached token, at its worst. It is what bounds the cache of a tiny model.
_INDEX_BYTES = 256
_MOST_CONTEXT = 2**20
# Enough for two judges to write at once, and for a long input to go on from its last chunk.
_LEAST_STATES = 6


class Footprint(NamedTuple):
    """A backbone's needs, in bytes. On several devices, each counts as needing what the fullest does."""

    weights: int
    activations: int
    """For each token of a batch."""
    layer_keys: int
    """For each token's keys and values in one layer."""
    slot: int
    """For all that the layers keep of a token."""
    state: int = 0
    """For a hybrid model's recurrent layers, after one token."""

    @classmethod
    def of(cls, backbone: Backbone, devices: int = 1) -> "Footprint":
        config = backbone.config
        value_bytes = devices * backbone.dtype.itemsize
        weights = sum(weight.nbytes for weight in backbone.parameters())
        if not backbone.packable:
            activations = 32 * getattr(config, "hidden_size", 1024)
            return cls(weights, activations * value_bytes, layer_keys=0, slot=0)
        survey = backbone.survey
        activations = 16 * config.hidden_size + 4 * _inner_width(config)
        return cls(
            weights=weights,
            activations=activations * value_bytes,
            layer_keys=devices * survey.layer_bytes,
            slot=devices * survey.slot_bytes,
            state=devices * survey.state_bytes,
        )


def _inner_width(config: Any) -> int:
    dense: int = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    experts = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    expert_width = getattr(config, "moe_intermediate_size", None) or dense
    # Each of a token's experts gets a copy of it.
    return max(dense, experts * (expert_width + config.hidden_size))


@dataclass(frozen=True)
class Budgets:
    """All but `states` are counted in tokens."""

    batch_tokens: int
    context_tokens: int
    """The most that the runs of a batch attend to, summed."""
    cache_tokens: int
    """What the cache keeps for later."""
    slots: int
    """What the cache can hold while inputs are running, and so the longest input."""
    states: int = 0
    """How many recurrent states it keeps."""


class Memory(NamedTuple):
    """One backbone's share, in bytes, once all the weights are loaded."""

    spare: int
    """What its batches and its cache may use."""
    free: int
    """On the devices."""


def share_memory(options: EngineOptions, devices: Sequence[torch.device], needs: Sequence[Footprint]) -> Memory:
    free = len(devices) * min(map(_free_memory, devices))
    weights = sum(footprint.weights for footprint in needs)
    # By default half, since the device is often shared with a trainer.
    spare = free // 2
    if options.max_memory_mb is not None:
        spare = options.max_memory_mb * MIB - weights
    if spare <= 0:
        raise SetupError(f"max_memory_mb is {options.max_memory_mb}, and the weights take {weights // MIB} MiB")
    return Memory(spare // len(needs), free // len(needs))


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return int(free)
    return int(psutil.virtual_memory().available)


def plan_budgets(options: EngineOptions, device: str, needs: Footprint, memory: Memory, max_length: int) -> Budgets:
    """Of the spare bytes, an eighth is for activations, an eighth for gathered keys, and the rest for the cache."""
    spare = max(0, memory.spare - _LEAST_STATES * needs.state)
    eighth = spare // 8
    batch_tokens = options.batch_tokens or max(1, min(_BATCH_TOKENS[device], eighth // needs.activations))
    context_tokens = max(1, min(_MOST_CONTEXT, eighth // max(needs.layer_keys, 1)))

    token_bytes = needs.slot + _INDEX_BYTES
    if needs.state:  # A hybrid model's states get as much memory as its keys and values.
        token_bytes += needs.slot
    affordable = spare * 3 // 4 // token_bytes
    if options.cache_mb is None:
        wanted = _default_cache_bytes(device, needs, memory, token_bytes) // token_bytes
    else:
        wanted = options.cache_mb * MIB // token_bytes
        if wanted > affordable:
            room = affordable * token_bytes // MIB
            raise SetupError(f"cache_mb is {options.cache_mb}, and there is room for {room}; raise max_memory_mb")
    if not affordable:
        raise SetupError("there is no memory left for the prefix cache; raise max_memory_mb")
    cache_tokens = min(affordable, wanted)
    # Two batches are under way at once, and the longest input must fit beside them.
    slots = min(affordable, max(wanted, max_length + 2 * batch_tokens))

    states = 0
    if needs.state:
        states = _LEAST_STATES + cache_tokens * needs.slot // needs.state
    return Budgets(batch_tokens, context_tokens, cache_tokens, slots, states)


def _default_cache_bytes(device: str, needs: Footprint, memory: Memory, token_bytes: int) -> int:
    if device == "cpu":
        return max(needs.weights, _LEAST_CPU_CACHE)
    # A quarter, so that the card has room for a second version during a swap.
    return min(memory.free // 4, _MOST_CACHED_TOKENS * token_bytes)
