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
_CPU_TOKENS, _MOST_GPU_TOKENS = 512, 32_768
_PROBE_TOKENS = 16
# The logits in bfloat16, and in float32 their log-softmax and two gradients.
_BYTES_FOR_EACH_LOGIT = 14


@dataclass(frozen=True)
class Needs:
    """In bytes, beyond the weights as they are loaded."""

    fixed: float
    token: float
    recomputed_token: float

    def tokens_in(self, free: float, recomputed: bool) -> int:
        room = _USABLE * free - self.fixed
        return int(max(1, room // (self.recomputed_token if recomputed else self.token)))


def size_passes(
    objective: nn.Module, backbone: Backbone, layers: Layers, settings: Settings, largest: int, processes: int
) -> int:
    """Also turns gradient checkpointing on, if the `largest` example needs it."""
    if (free := free_memory(backbone.device)) is None:
        return settings.pass_tokens or max(_CPU_TOKENS, largest)  # That one sets the peak of memory in any case.
    layers.recompute(False)
    needs = needs_of(objective, backbone, settings, processes)
    is_cramped = layers.can_recompute and needs.tokens_in(free, recomputed=False) < largest
    layers.recompute(settings.gradient_checkpointing or is_cramped)
    return settings.pass_tokens or min(needs.tokens_in(free, layers.is_recomputed), _MOST_GPU_TOKENS)


def needs_of(objective: nn.Module, backbone: Backbone, settings: Settings, processes: int) -> Needs:
    """The activations are measured, on the path that the backbone is on."""
    trained = sum(weight.numel() for weight in objective.parameters() if weight.requires_grad)
    # For each trained weight: its gradient and AdamW's two moments. FSDP shards those and the weight too, and DDP
    # keeps a copy of the gradient.
    kept = 16 / processes - 4 if settings.fsdp else 12 + 4 * (processes > 1)
    short, long = (_kept_for_backward(backbone, times * _PROBE_TOKENS, settings) for times in (1, 2))
    token, layers = (long - short) / _PROBE_TOKENS, max(1, len(layers_of(backbone)))
    logits = _BYTES_FOR_EACH_LOGIT * backbone.config.vocab_size * bool(settings.lm_weight)
    working = 2 * token / layers  # One layer's activations, and their gradients.
    inputs = 4 * backbone.config.hidden_size * layers
    casts = 2 * bool(settings.bf16)
    return Needs(trained * (kept + casts), token + working + logits, inputs + working + logits)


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
