"""How a backbone's layers run in training: in which precision, compiled or not, and kept or computed again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rewardtrain.settings import Settings


def autocast(device: torch.device, settings: Settings) -> AbstractContextManager[Any]:
    if settings.bf16:
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


class Layers:
    """Wraps each layer's `forward`, so that FSDP's hooks stay outside, and the weights keep their names.

    transformers' own checkpointing would lie inside what is compiled, where the break at attention undoes compiling.
    """

    def __init__(self, backbone: nn.Module) -> None:
        self._plain = {layer: layer.forward for layer in layers_of(backbone)}
        self._compiler: str | None = None
        self.is_recomputed = False

    @property
    def can_recompute(self) -> bool:
        return bool(self._plain) and not self.is_recomputed

    def recompute(self, is_on: bool = True) -> None:
        """While it is on, only each layer's input is kept for the backward pass."""
        self.is_recomputed = is_on
        self._wrap()

    def compile(self, compiler: str | None) -> None:
        """Fuses the elementwise work on each side of attention. With no `compiler`, undoes that."""
        self._compiler = compiler
        if compiler:
            # DDP would cut each graph at its buckets, and a layer is small enough as it is.
            torch._dynamo.config.optimize_ddp = False
            # Validation, sharding and LoRA's first layer each need graphs of their own, and torch stops at eight.
            torch._dynamo.config.recompile_limit = 32
        self._wrap()

    def _wrap(self) -> None:
        for layer, plain in self._plain.items():
            forward = plain
            if self._compiler:
                forward = torch.compile(forward, backend=self._compiler, dynamic=True)
            if self.is_recomputed:
                forward = partial(_recomputed, forward)
            layer.forward = forward


def _recomputed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    # With dropout off, there are no random numbers to repeat.
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False, preserve_rng_state=False)
