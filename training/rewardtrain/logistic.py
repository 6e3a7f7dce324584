"""A small logistic regression, for what length alone explains."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.model.arrays import sigmoid

# Keeps the fit finite where it explains every outcome.
_RIDGE = 1e-3


def fit_logistic(design: NDArray[Any], outcomes: NDArray[Any], counts: NDArray[Any] | float = 1) -> NDArray[Any]:
    """A coefficient for each column of `design`, by Newton's method."""
    found = np.zeros(design.shape[1])
    for _ in range(100):
        chances = sigmoid(design @ found)
        curvature = design.T * (counts * chances * (1 - chances)) @ design + _RIDGE * np.eye(len(found))
        slope = design.T @ (counts * (chances - outcomes)) + _RIDGE * found
        found -= np.clip(np.linalg.solve(curvature, slope), -1, 1)
    return found
