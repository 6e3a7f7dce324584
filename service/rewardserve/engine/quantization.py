"""`--quantize`: a cheaper backbone, which must first show how far its scores are from the exact ones."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.cpu import int8
from rewardserve.data.sample import prompt_groups
from rewardserve.engine.engine import Engine
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.arrays import Floats
from rewardserve.model.heads import Heads
from rewardserve.model.probes import PROBES, long_probes
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.scores import Values, aggregated, error_within_groups, position_values

ERROR_BOUND = 0.1


class ErrorMeter:
    """Made while the backbone is still exact."""

    @torch.inference_mode()
    def __init__(self, backbone: Backbone, heads: Heads, renderers: Mapping[str, Renderer]) -> None:
        int8.check_fit(backbone)
        self._renderers, self._columns = renderers, dict(zip(renderers, heads.columns, strict=True))
        long_groups = long_probes()
        self._groups: dict[str, Any] = {
            "short": prompt_groups(PROBES),
            "long": len(PROBES) + np.arange(sum(map(len, long_groups))).reshape(len(long_groups), -1),
        }
        samples = [*PROBES, *(sample for group in long_groups for sample in group)]
        self._items = {
            name: [renderer.render(sample, truncate="completion") for sample in samples]
            for name, renderer in renderers.items()
        }
        short = [item.ids for items in self._items.values() for item in items[: len(PROBES)]]
        self.calibration = int8.Calibration(short, next(iter(renderers.values())).control_ids)
        self._exact = {}
        backbone.pack(True)
        for name, items in self._items.items():
            outputs = heads(backbone(items)).split([len(item.positions) for item in items])
            self._exact[name] = self._scores(name, [rows.numpy() for rows in outputs])
        backbone.pack(False)

    async def measure(self, name: str, engine: Engine) -> dict[str, Any]:
        """For `/models`. Refuses a reward that is above the bound."""
        outputs = [(await asyncio.wrap_future(engine.submit([item]))).items[0] for item in self._items[name]]
        scores, exact = self._scores(name, outputs), self._exact[name]
        errors = {length: error_within_groups(scores, exact, groups) for length, groups in self._groups.items()}
        error = float(np.max(list(errors.values())))
        if not error <= ERROR_BOUND:
            raise SetupError(
                f"{name}: int8 moves its scores by {error:.3f} of their spread among one prompt's completions, and "
                f"the bound is {ERROR_BOUND}; serve it without --quantize"
            )
        return {"type": "int8", "error": error, "bound": ERROR_BOUND, **errors}

    def _scores(self, name: str, outputs: Sequence[Floats | ItemError]) -> Values:
        spec, columns = self._renderers[name].spec, self._columns[name]
        return np.array(
            [
                np.nan if isinstance(rows, ItemError) else aggregated(spec, position_values(spec, rows[:, columns]))
                for rows in outputs
            ]
        )
