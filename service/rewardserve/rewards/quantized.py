"""`--quantize`: a cheaper backbone, which must first show how far its scores are from the exact ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.cpu import int8
from rewardserve.config import ScoreOptions
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.heads import Heads
from rewardserve.model.probes import PROBES
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.rewards.models.readout import Values, read_out

ERROR_BOUND = 0.1
"""The RMS change in the probes' scores, as a share of their standard deviation."""


def quantize(backbone: Backbone, heads: Heads, renderers: Mapping[str, Renderer]) -> dict[str, dict[str, Any]]:
    """Gives each reward's error, and refuses one above the bound."""
    probes = {
        name: [renderer.render(sample, truncate="completion") for sample in PROBES]
        for name, renderer in renderers.items()
    }
    everything = [item for items in probes.values() for item in items]

    def scores() -> dict[str, Values]:
        outputs = iter(heads(backbone(everything)).split([len(item.positions) for item in everything]))
        return {
            name: np.array([_score(renderers[name], item, next(outputs)[:, columns]) for item in items])
            for (name, items), columns in zip(probes.items(), heads.columns, strict=True)
        }

    exact: dict[str, Values] = {}
    int8.quantize(backbone, next(iter(renderers.values())).control_ids, calibrate=lambda: exact.update(scores()))
    errors = {name: relative_error(rounded, exact[name]) for name, rounded in scores().items()}
    for name, error in errors.items():
        if not error <= ERROR_BOUND:
            raise SetupError(
                f"{name}: int8 moves its scores by {error:.3f} of their standard deviation, and the bound is "
                f"{ERROR_BOUND}; serve it without --quantize"
            )
    return {name: {"type": "int8", "error": error, "bound": ERROR_BOUND} for name, error in errors.items()}


def relative_error(scores: Values, exact: Values) -> float:
    return float(np.sqrt(np.mean((scores - exact) ** 2)) / max(exact.std(), 1e-30))


def _score(renderer: Renderer, item: Rendered, outputs: torch.Tensor) -> float:
    score = read_out(renderer.spec, item, outputs.numpy(), ScoreOptions(details=False))
    return np.nan if isinstance(score, ItemError) else score.value
