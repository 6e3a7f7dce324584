"""`--quantize`: a cheaper backbone, which must first show how far its scores are from the exact ones."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.cpu import int8
from rewardserve.data.sample import Sample
from rewardserve.engine.engine import Engine
from rewardserve.errors import ItemError, SetupError, TooLong
from rewardserve.model.arrays import Floats
from rewardserve.model.heads import Heads
from rewardserve.model.probes import PROBES, rollout_probes
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.scores import Values, aggregated, error_within_groups, position_values

# transformers in bfloat16, which many serve with, is at 0.13 to 0.18 by the same measure.
ERROR_BOUND = 0.2
_GROUPS = {"short": rollout_probes(8, range(2, 8)), "long": rollout_probes(3, range(32, 45, 2))}


class ErrorMeter:
    """Made while the backbone is still exact."""

    @torch.inference_mode()
    def __init__(self, backbone: Backbone, heads: Heads, renderers: Mapping[str, Renderer]) -> None:
        int8.check_fit(backbone)
        self._renderers = renderers
        self._columns = dict(zip(renderers, heads.columns, strict=True))
        self._items = {}
        for name, renderer in renderers.items():
            for length, groups in _GROUPS.items():
                self._items[name, length] = [_last_steps(renderer, sample) for group in groups for sample in group]
        self.calibration = _calibration(list(renderers.values()))
        self._exact = {}
        backbone.pack(True)
        for length in _GROUPS:  # Rewards that render alike share their tokens.
            items = [item for name in renderers for item in self._items[name, length]]
            outputs = iter(heads(backbone(items)).split([len(item.positions) for item in items]))
            for name in renderers:
                rows = [next(outputs).numpy() for _ in self._items[name, length]]
                self._exact[name, length] = self._scores(name, rows)
        backbone.pack(False)

    async def measure(self, name: str, engine: Engine) -> dict[str, Any]:
        """For `/models`. Refuses a reward that is above the bound."""
        errors = {}
        for length, groups in _GROUPS.items():
            outputs = []
            for item in self._items[name, length]:
                done = await asyncio.wrap_future(engine.submit([item]))
                outputs.append(done.items[0])
            exact = self._exact[name, length]
            members = np.arange(len(exact)).reshape(len(groups), -1)
            errors[length] = error_within_groups(self._scores(name, outputs), exact, members)
        error = float(np.max(list(errors.values())))
        if not error <= ERROR_BOUND:
            raise SetupError(
                f"{name}: int8 moves its scores by {error:.3f} of their spread among one prompt's completions, and "
                f"the bound is {ERROR_BOUND}; serve it without --quantize"
            )
        return {"type": "int8", "error": error, "bound": ERROR_BOUND, **errors}

    def _scores(self, name: str, outputs: Sequence[Floats | ItemError]) -> Values:
        spec = self._renderers[name].spec
        scores = []
        for rows in outputs:
            if isinstance(rows, ItemError):
                scores.append(np.nan)
            else:
                values = position_values(spec, rows[:, self._columns[name]])
                scores.append(aggregated(spec, values))
        return np.array(scores)


def _calibration(renderers: Sequence[Renderer]) -> int8.Calibration:
    """From other texts than those on which the error is measured."""
    sequences = []
    for renderer in renderers:
        sequences += [renderer.render(sample, truncate="completion").ids for sample in PROBES]
    return int8.Calibration(sequences, renderers[0].control_ids)


def _last_steps(renderer: Renderer, sample: Sample) -> Rendered:
    """With as many of its last steps as fit. Cut at their ends, the long groups would all be the same few items."""
    steps = sample.text.split("\n\n")
    while len(steps) > 1:
        try:
            return renderer.render(replace(sample, completion="\n\n".join(steps)))
        except TooLong:
            del steps[: 1 + len(steps) // 4]
    return renderer.render(replace(sample, completion=steps[-1]), truncate="completion")
