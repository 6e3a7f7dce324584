"""The fastest way through a backbone that gives plain transformers' features and gradients."""

import logging
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.block_attention import BlockAttention
from rewardserve.backends.check import MOST_FOR_EXPERTS, jostled
from rewardserve.backends.cuda import varlen
from rewardserve.model.rendered import Rendered
from rewardtrain.layers import Layers, autocast, layers_of
from rewardtrain.settings import Settings

log = logging.getLogger(__name__)

COMPILER = "inductor"
# Relative errors, for features and for gradients. In bfloat16 both sides round: SmolLM2's then differ by 0.01 and 0.04.
_FLOAT32_TOLERANCES = [1e-4, 1e-2]
_BFLOAT16_TOLERANCES = [0.06, 0.2]
_MOST_FOR_EXPERTS = [MOST_FOR_EXPERTS, 0.7]


class _Backend(NamedTuple):
    name: str
    attention: Any
    compiler: str | None


def choose_backend(backbone: Backbone, layers: Layers, probes: list[Rendered], settings: Settings) -> str:
    """Sets the backbone up for the fastest backend that passes the check, and gives its name."""
    if not backbone.packable:
        return "padded"
    backends = _packed_backends(backbone, settings)
    one_by_one = [[item] for item in probes]
    expected = _features_and_gradients(backbone, one_by_one, settings)
    tolerances = _BFLOAT16_TOLERANCES if settings.bf16 else _FLOAT32_TOLERANCES
    if settings.bf16 and backbone.has_experts:
        # Any rounding sends some tokens to other experts, so as much error is allowed as rounding alone causes.
        with jostled(backbone, torch.bfloat16):
            rounding_gaps = _gaps(_features_and_gradients(backbone, one_by_one, settings), expected)
        allowance = np.fmin(rounding_gaps, _MOST_FOR_EXPERTS)
        tolerances = np.maximum(tolerances, allowance).tolist()

    backbone.pack(True)
    for backend in backends:
        backbone.attention = backend.attention
        layers.compile(backend.compiler)
        try:
            gaps = _gaps(_features_and_gradients(backbone, [probes], settings), expected)
            problem = _compare(gaps, tolerances)
        except Exception as error:  # A kernel or a compiler that this machine lacks can fail in any way.
            problem = f"failed its check: {error}"
        if not problem:
            return backend.name
        log.warning("the %s path is not used, since it %s", backend.name, problem)
    backbone.pack(False)
    return "padded"


def _packed_backends(backbone: Backbone, settings: Settings) -> list[_Backend]:
    """The fastest first."""
    blocks = _Backend("blocks", BlockAttention, None)
    # FlashAttention gives no gradient through a sink.
    has_sinks = any(hasattr(module, "sinks") for module in backbone.modules())
    if not varlen.has_flash_kernel(backbone, autocast=bool(settings.bf16)) or has_sinks:
        return [blocks]
    flash = partial(varlen.VarlenAttention.of, varlen.flash_kernel())
    return [_Backend("compiled varlen", flash, COMPILER), _Backend("varlen", flash, None), blocks]


def _features_and_gradients(backbone: Backbone, batches: list[list[Rendered]], settings: Settings) -> list[Tensor]:
    """The features, and the gradient of each matrix in the first layer, which has come back through all the others."""
    with autocast(backbone.device, settings):
        features = torch.cat([backbone(batch) for batch in batches]).float()
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(features.shape, generator=generator).to(features.device)
    first_layer = layers_of(backbone)[0]
    matrices = [weight for weight in first_layer.parameters() if weight.requires_grad and weight.ndim > 1]
    gradients = torch.autograd.grad(features, matrices, direction)
    return [features.detach(), *gradients]


def _gaps(actual: list[Tensor], expected: list[Tensor]) -> list[float]:
    """The relative error of the features, and the greatest among the gradients."""
    gaps = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-12) for a, b in zip(actual, expected, strict=True)])
    return [float(gaps[0]), float(gaps[1:].max())]


def _compare(gaps: list[float], tolerances: list[float]) -> str | None:
    for what, gap, tolerance in zip(("features", "gradients"), gaps, tolerances, strict=True):
        if not gap <= tolerance:  # NaN fails too.
            return f"is off the plain {what} by {gap:.2g} of their size"
    return None
