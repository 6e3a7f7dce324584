"""From a head's raw outputs to an item's score and its detail."""

import math
from typing import Any

from rewardserve.config import ScoreOptions
from rewardserve.errors import ItemError, NonFiniteScore
from rewardserve.model.arrays import Floats, Ints, softmax
from rewardserve.model.rendered import Rendered
from rewardserve.model.scores import Values, aggregated, position_values
from rewardserve.model.spec import Spec
from rewardserve.rewards.protocol import ItemScore


def read_out(spec: Spec, item: Rendered, outputs: Floats, options: ScoreOptions) -> ItemScore | ItemError:
    """`outputs` is [positions, the head's outputs]."""
    values = position_values(spec, outputs)
    score = aggregated(spec, values, options.aggregate)
    if not math.isfinite(score):
        return NonFiniteScore(f"the {options.aggregate} of its values is not finite")
    detail: dict[str, Any] = {}
    if options.details is not False:
        detail = _detail(spec, item.offsets, outputs, values)
    return ItemScore(score, item.truncated, detail, outputs=outputs)


def _detail(spec: Spec, offsets: Ints | None, outputs: Floats, values: Values) -> dict[str, Any]:
    if spec.objectives:
        return {"objectives": dict(zip(spec.objectives, outputs[-1].tolist(), strict=False))}
    if spec.kind in ("orm", "value"):
        key = "probs" if spec.kind == "orm" else "values"
        return {"tokens": {key: values, "offsets": offsets}}
    if spec.kind == "bt" or offsets is None:
        return {}
    by_class = [dict(zip(spec.classes, row, strict=True)) for row in softmax(outputs).tolist()]
    return {"steps": list(map(_step, offsets.tolist(), values.tolist(), by_class))}


def _step(span: list[int], score: float, probs: dict[str, float]) -> dict[str, Any]:
    label = max(probs, key=probs.__getitem__)
    return {"start": span[0], "end": span[1], "score": score, "label": label, "probs": probs}
