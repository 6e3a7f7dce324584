"""From a head's raw outputs to a value at each position, and from those to one score."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.config import Aggregate
from rewardserve.model.arrays import Floats, sigmoid, softmax
from rewardserve.model.spec import Spec

Values = NDArray[np.float64]

_AGGREGATES: dict[Aggregate, Callable[[Values], Any]] = {
    "min": np.minimum.reduce,
    "mean": np.mean,
    "last": lambda values: values[-1],
    "product": np.prod,
    "weighted": lambda values: np.average(values, weights=np.arange(1, len(values) + 1)),
}


def default_aggregate(spec: Spec) -> Aggregate:
    return "min" if spec.kind == "prm" else "last"


def position_values(spec: Spec, outputs: Floats) -> Values:
    """`outputs` is [positions, the head's outputs]. A bt has one value."""
    if spec.objective_weights:
        objectives = outputs[-1, : len(spec.objectives)]
        return np.array([objectives @ np.array(spec.objective_weights)], dtype=np.float64)
    if spec.is_gated:
        _, adjusted, weights = np.split(outputs, 3, axis=1)
        return np.array([weights[0] @ adjusted[-1]], dtype=np.float64)
    if spec.kind == "prm":
        not_wrong = [n for n, name in enumerate(spec.classes) if name != "wrong"]
        values: Values = softmax(outputs)[:, not_wrong].sum(axis=1)
        return values
    logits = outputs[:, 0].astype(np.float64)
    return sigmoid(logits) if spec.kind == "orm" else logits


def aggregated(spec: Spec, values: Values, aggregate: Aggregate | None = None) -> float:
    """It may be infinite."""
    if len(values) == 1:
        return float(values[0])
    with np.errstate(over="ignore", invalid="ignore"):
        return float(_AGGREGATES[aggregate or default_aggregate(spec)](values))


def error_within_groups(scores: Values, exact: Values, groups: Iterable[Any]) -> float:
    """How far scores are off, as a share of their spread among one prompt's completions, which is what RL learns from.

    `groups` has each prompt's indices. An error that a whole group shares changes no advantage, and is left out.
    """
    variances = np.array([[np.var((scores - exact)[group]), np.var(exact[group])] for group in groups])
    error, spread = variances.sum(axis=0)
    return float(np.sqrt(error / max(spread, 1e-30)))
