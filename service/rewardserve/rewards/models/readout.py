"""From a head's raw outputs to an item's score and its detail."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.config import Aggregate, ScoreOptions
from rewardserve.errors import ItemError, NonFiniteScore
from rewardserve.model.arrays import Floats, sigmoid, softmax
from rewardserve.model.rendered import Rendered
from rewardserve.model.spec import Spec
from rewardserve.rewards.protocol import Score

Values = NDArray[np.float64]

_AGGREGATES: dict[Aggregate, Callable[[Values], Any]] = {
    "min": np.min,
    "mean": np.mean,
    "last": lambda values: values[-1],
    "product": np.prod,
    "weighted": lambda values: np.average(values, weights=np.arange(1, len(values) + 1)),
}


def default_aggregate(spec: Spec) -> Aggregate:
    return "min" if spec.kind == "prm" else "last"


def read_out(spec: Spec, item: Rendered, outputs: Floats, options: ScoreOptions) -> Score | ItemError:
    """`outputs` is [positions, the head's outputs]."""
    if spec.objectives:
        (_, _, weights), (values, adjusted, _) = outputs.reshape(2, 3, -1)
        objectives = dict(zip(spec.objectives, values.tolist(), strict=True))
        return Score(float(weights @ adjusted), item.truncated, {"objectives": objectives})
    if spec.kind == "bt":
        return Score(float(outputs[0, 0]), item.truncated, outputs=outputs)
    detail: dict[str, Any] = {}
    if spec.kind == "prm":
        probs = softmax(outputs)
        values = np.delete(probs, spec.classes.index("wrong"), axis=1).sum(axis=1)
        if options.details is not False and item.offsets is not None:
            detail["steps"] = list(map(_step, item.offsets.tolist(), values.tolist(), _by_class(spec, probs)))
    else:
        logits = outputs[:, 0].astype(np.float64)
        name, values = ("probs", sigmoid(logits)) if spec.kind == "orm" else ("values", logits)
        detail["tokens"] = {name: values, "offsets": item.offsets}
    with np.errstate(over="ignore", invalid="ignore"):
        score = float(_AGGREGATES[options.aggregate or default_aggregate(spec)](values))
    if not np.isfinite(score):
        return NonFiniteScore(f"the {options.aggregate} of its values is not finite")
    return Score(score, item.truncated, detail, outputs=outputs)


def _by_class(spec: Spec, probs: Values) -> list[dict[str, float]]:
    return [dict(zip(spec.classes, row, strict=True)) for row in probs.tolist()]


def _step(span: list[int], score: float, probs: dict[str, float]) -> dict[str, Any]:
    label = max(probs, key=probs.__getitem__)
    return {"start": span[0], "end": span[1], "score": score, "label": label, "probs": probs}
