"""A small logistic regression, for what length alone explains."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.model.arrays import sigmoid

# Keeps the fit finite where it explains every outcome.
_RIDGE = 1e-3
_NEWTON_STEPS = 100


def fit_logistic(design: NDArray[Any], outcomes: NDArray[Any], counts: NDArray[Any] | float = 1) -> NDArray[Any]:
    """A coefficient for each column of `design`, by Newton's method."""
    coefficients = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = sigmoid(design @ coefficients)
        variances = counts * chances * (1 - chances)
        hessian = (design.T * variances) @ design + _RIDGE * np.eye(len(coefficients))
        gradient = design.T @ (counts * (chances - outcomes)) + _RIDGE * coefficients
        coefficients -= np.clip(np.linalg.solve(hessian, gradient), -1, 1)
    return coefficients
