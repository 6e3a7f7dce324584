"""LoRA adapters on a frozen base, whose matrices may stay in bfloat16."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def add_lora(body: Any, rank: int) -> Any:
    """In place, so the model goes on running through its own modules.

    The adapters, the norms and the residual stream are float32. Under autocast the products would round the base's
    matrices anyway, so it computes what a float32 copy of them does.
    """
    import peft  # Late, since it is slow to import.

    is_transposed = any(isinstance(module, Conv1D) for module in body.modules())  # As in GPT-2.
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed)
    adapters = peft.LoraModel(body, config, "default")
    for weight in body.parameters():
        if weight.requires_grad or weight.ndim == 1:
            weight.data = weight.data.float()
    for module in body.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _, __, embedded: embedded.float())
        elif hasattr(module, "cast_input_dtype_enabled"):  # It would widen each input, for autocast to round again.
            module.cast_input_dtype_enabled = False
    return adapters
