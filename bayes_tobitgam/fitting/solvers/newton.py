"""The components of Newton's method that do not depend on the objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.linalg import lapack

from ...utils.typing import FloatArray

MAX_STEP_HALVINGS = 50  # The step is then below double precision.
MIN_RELATIVE_SIGMA = 1e-6  # In units of the response's scale. A smaller sigma is a perfect fit.
_MIN_EIGENVALUE = 1e-10  # In coordinates of order one, smaller values are rounding error.

FailureReason = Literal[
    "collinear",  # The likelihood is constant along a combination of the coefficients.
    "recession",  # Coefficients diverge along a direction of recession.
    "zero_sigma",  # Sigma converges to zero.
    "unidentified_sigma",  # The censoring bounds do not identify sigma.
    "infinite_sigma",  # Sigma diverges to infinity.
    "divergent_log_sigma",  # Log sigma diverges, or is not identified, in some rows.
    "separation",  # The hurdle's predictor diverges.
    "not_converged",  # The optimizer did not converge.
]


class OptimizationError(Exception):
    """The objective has no finite, unique maximum, or the optimizer did not converge to it.

    `direction`, if known, is that in which the coefficients diverge or are not identified. `fold`
    is the held-out fold, if the failure was in cross-validation.
    """

    def __init__(self, reason: FailureReason, direction: FloatArray | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.direction = direction
        self.fold: int | None = None


@dataclass(frozen=True)
class QuadraticApproximation:
    """The second-order expansion of an objective. `information` is the negative Hessian.

    Unless the objective `is_concave`, `information` may be indefinite until `apply_penalty`.
    """

    value: float
    gradient: FloatArray
    information: FloatArray
    is_concave: bool = True

    def apply_penalty(
        self, parameters: FloatArray, penalty: FloatArray
    ) -> "QuadraticApproximation":
        """Return a concave expansion of the objective minus `penalty @ parameters**2 / 2`."""
        value = self.value - float(penalty @ parameters**2) / 2
        information = self.information + np.diag(penalty)
        if not self.is_concave:
            information += _compute_definiteness_correction(information)
        return QuadraticApproximation(value, self.gradient - penalty * parameters, information)


# An objective returns None outside its domain.
ObjectiveFunction = Callable[[FloatArray], QuadraticApproximation | None]


def _compute_definiteness_correction(information: FloatArray) -> FloatArray | float:
    """Return the addend that replaces the eigenvalues of `information` by their absolute values."""
    _, error_code = lapack.dpotrf(information + _MIN_EIGENVALUE * np.eye(len(information)))
    if not error_code:
        return 0.0
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    increments = np.abs(eigenvalues).clip(_MIN_EIGENVALUE) - eigenvalues
    return (eigenvectors * increments) @ eigenvectors.T


def run_line_search(
    objective: ObjectiveFunction,
    parameters: FloatArray,
    step: FloatArray,
    current_value: float,
    penalty: FloatArray,
    linear_term: FloatArray | float,
) -> tuple[FloatArray, QuadraticApproximation]:
    """Return the next parameters and the expansion of `objective` there, by step halving.

    A step is accepted unless it decreases `objective(b) - penalty @ b**2 / 2 + linear_term @ b`.
    """
    for _ in range(MAX_STEP_HALVINGS):
        candidate = objective(parameters + step)
        penalty_change = step @ (penalty * (parameters + step / 2) - linear_term)
        if candidate is not None and candidate.value - penalty_change >= current_value:
            return parameters + step, candidate
        step = step / 2
    raise OptimizationError("not_converged")


def compute_inverse_factor(information: FloatArray) -> FloatArray:
    """Return the upper-triangular L with L @ L.T the inverse of positive definite `information`."""
    cholesky_factor, error_code = lapack.dpotrf(information)
    if error_code or not np.isfinite(cholesky_factor).all():
        raise OptimizationError("not_converged")
    inverse_factor: FloatArray = lapack.dtrtri(cholesky_factor)[0]
    return inverse_factor
