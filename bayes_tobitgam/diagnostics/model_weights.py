"""Stacking weights for several models (Yao, Vehtari, Simpson and Gelman, 2018)."""

import numpy as np
from scipy.optimize import minimize

from ..utils.typing import FloatArray

_MIN_RELATIVE_DENSITY = 1e-12  # It bounds the gradient where a model's weight is zero.


def compute_stacking_weights(scores: FloatArray, counts: FloatArray) -> FloatArray:
    """Return the weights of the mixture of models that has the highest held-out score.

    `scores` has a log predictive density for each row and model, and `counts` each row's weight.
    """
    scores = np.nan_to_num(scores, nan=-1e300, neginf=-1e300)
    densities = np.exp(scores - scores.max(axis=1, keepdims=True)).clip(_MIN_RELATIVE_DENSITY)
    proportions = counts / counts.sum()

    def evaluate_loss(weights: FloatArray) -> tuple[float, FloatArray]:
        """Return the loss and its gradient. Adding the weights' sum puts the minimum at sum 1."""
        mixture = densities @ weights
        loss = weights.sum() - proportions @ np.log(mixture)
        return loss, 1 - (proportions / mixture) @ densities

    model_count = scores.shape[1]
    optimum = minimize(
        evaluate_loss,
        np.full(model_count, 1 / model_count),
        jac=True,
        method="L-BFGS-B",
        bounds=[(_MIN_RELATIVE_DENSITY, 1.0)] * model_count,
        options={"ftol": 1e-15, "gtol": 1e-10},
    )
    weights: FloatArray = np.where(optimum.x > 2 * _MIN_RELATIVE_DENSITY, optimum.x, 0.0)
    return weights / weights.sum()
