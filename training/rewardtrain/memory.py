"""How many tokens a pass has. On a GPU it is an estimate, and a pass that still runs out is split."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rewardserve.backends.backbone import Backbone
from rewardserve.model.rendered import Rendered
from rewardtrain.layers import Layers, autocast, layers_of
from rewardtrain.settings import Settings

# The rest is for the allocator's gaps, and for the keys that each completion gathers from its prompt.
_USABLE = 0.85
# Passes of these sizes keep each device busy, so larger ones would only take memory.
_CPU_TOKENS = 512
_MOST_GPU_TOKENS = 32_768
_PROBE_TOKENS = 16
# The logits in bfloat16, and in float32 their log-softmax and two gradients.
_BYTES_FOR_EACH_LOGIT = 14
_FLOAT32_BYTES = 4
_BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class Needs:
    """In bytes, beyond the weights as they are loaded."""

    fixed: float
    token: float
    recomputed_token: float

    def tokens_in(self, free: float, recomputed: bool) -> int:
        room = _USABLE * free - self.fixed
        per_token = self.recomputed_token if recomputed else self.token
        return int(max(1, room // per_token))


def size_passes(
    objective: nn.Module, backbone: Backbone, layers: Layers, settings: Settings, largest: int, processes: int
) -> int:
    """Also turns gradient checkpointing on, if the `largest` example needs it."""
    free = free_memory(backbone.device)
    if free is None:
        return settings.pass_tokens or max(_CPU_TOKENS, largest)  # The largest sets the peak of memory in any case.
    layers.recompute(False)
    needs = needs_of(objective, backbone, settings, processes)
    is_cramped = layers.can_recompute and needs.tokens_in(free, recomputed=False) < largest
    layers.recompute(settings.gradient_checkpointing or is_cramped)
    return settings.pass_tokens or min(needs.tokens_in(free, layers.is_recomputed), _MOST_GPU_TOKENS)


def needs_of(objective: nn.Module, backbone: Backbone, settings: Settings, processes: int) -> Needs:
    """The activations are measured, on the backend that the backbone is set up for."""
    trained = sum(weight.numel() for weight in objective.parameters() if weight.requires_grad)
    short = _kept_for_backward(backbone, _PROBE_TOKENS, settings)
    long = _kept_for_backward(backbone, 2 * _PROBE_TOKENS, settings)

    # From here on, bytes for each token.
    activations = (long - short) / _PROBE_TOKENS
    layers = max(1, len(layers_of(backbone)))
    working = 2 * activations / layers  # One layer's activations, and their gradients.
    layer_inputs = _FLOAT32_BYTES * backbone.config.hidden_size * layers
    logits = 0
    if settings.lm_weight:
        logits = _BYTES_FOR_EACH_LOGIT * backbone.config.vocab_size
    return Needs(
        fixed=trained * _bytes_per_trained_weight(settings, processes),
        token=activations + working + logits,
        recomputed_token=layer_inputs + working + logits,
    )


def _bytes_per_trained_weight(settings: Settings, processes: int) -> float:
    """Beyond the weight as it is loaded."""
    needed: float = 3 * _FLOAT32_BYTES  # Its gradient, and AdamW's two moments.
    if settings.fsdp:  # It shards those, and the weight too.
        needed = (needed + _FLOAT32_BYTES) / processes - _FLOAT32_BYTES
    elif processes > 1:  # DDP keeps a copy of the gradient.
        needed += _FLOAT32_BYTES
    if settings.bf16:  # Autocast's copy of the weight.
        needed += _BFLOAT16_BYTES
    return needed


def free_memory(device: torch.device) -> float | None:
    """None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free = torch.tensor(torch.cuda.mem_get_info(device)[0], device=device)
    if torch.distributed.is_initialized():  # Under FSDP, all must plan the same passes.
        torch.distributed.all_reduce(free, torch.distributed.ReduceOp.MIN)
    return float(free)


def _kept_for_backward(backbone: Backbone, tokens: int, settings: Settings) -> int:
    storages = {}

    def note(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage  # Which keeps it alive, so that no other gets its id.

    item = Rendered(np.ones(tokens, np.int64), np.array([tokens - 1]))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)), autocast(backbone.device, settings):
        backbone([item])
    return sum(storage.nbytes() for storage in storages.values())
