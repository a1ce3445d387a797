"""The Laplace marginal likelihood of the scales, under a quadratic model of the log-likelihood.

With l the log-likelihood at the mode b, H its information and P the diagonal penalty, it is

    l - b'Pb / 2 + log|P| / 2 - log|H + P| / 2 + the scales' log prior

(Wood, 2011). Each scale tau enters as rho, the log of its penalty in the objective's coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...model.prior import Prior
from ...utils.typing import BoolArray, FloatArray
from .newton import (
    ObjectiveFunction,
    OptimizationError,
    QuadraticApproximation,
    compute_inverse_factor,
    run_line_search,
)

NEWTON_DECREMENT_TOLERANCE = 1e-6  # The mode is then within 0.001 standard errors.
_MAX_ITERATIONS = 300  # Most fits take about five.
_MAX_SCALE_ITERATIONS = 90  # After this many, the scales and the REML correction are fixed.
_SCALE_STEPS_PER_ITERATION = 3  # More would extrapolate one quadratic model too far.
_GRADIENT_TOLERANCE = 1e-4  # In effective degrees of freedom (edf).
_MIN_SCALE_EDF = 1e-4  # A scale whose coefficients have a smaller edf is treated as zero.
_MAX_RHO_STEP = 3.0  # The criterion is far from quadratic over longer steps.
_MIN_RHO = -30.0  # A smaller penalty is lost in the rounding error of the information.


@dataclass(frozen=True)
class PenalizedQuadraticModel:
    """A quadratic model of the log posterior, and the structure of the penalty to subtract.

    Attributes
    ----------
    quadratic
        The expansion of the unpenalized log posterior at `parameters`.
    scale_indicators
        A 0/1 matrix with a row for each parameter, whose columns mark each scale's coefficients.
    log_units
        For each scale, the log of the unit in which the objective measures its coefficients.
    """

    quadratic: QuadraticApproximation
    parameters: FloatArray
    prior: Prior
    scale_indicators: FloatArray
    log_units: FloatArray

    def compute_penalty(self, rho: FloatArray) -> tuple[FloatArray, FloatArray, float]:
        """Return the diagonal of P, the Jacobian of its logarithm in `rho`, and log|P|."""
        indicators = self.scale_indicators
        penalty = indicators @ np.exp(rho)
        log_determinant = float((indicators @ rho).sum())
        if not self.prior.parametric_penalties:
            return penalty, indicators, log_determinant
        # Parametric penalties are differentiated by central differences.
        steps = 1e-5 * np.vstack([0 * rho, np.eye(len(rho)), -np.eye(len(rho))])
        log_precisions = np.log(self.prior.compute_relative_precision(np.exp(-(rho + steps) / 2)))
        log_precisions = np.pad(log_precisions, ((0, 0), (0, 1)))  # Sigma is not penalized.
        (center,), forward, backward = np.split(log_precisions, [1, len(rho) + 1])
        jacobian = indicators + (forward - backward).T / 2e-5
        return penalty * np.exp(center), jacobian, log_determinant + center.sum()


class LaplaceMarginalLikelihood:
    """The log marginal likelihood, mode and covariance at `rho`, the log prior precisions."""

    def __init__(self, model: PenalizedQuadraticModel, rho: FloatArray) -> None:
        self.quadratic_model = model
        self.rho = rho
        self.penalty, self._log_penalty_jacobian, log_penalty_determinant = model.compute_penalty(
            rho
        )
        penalized = model.quadratic.apply_penalty(model.parameters, self.penalty)
        self.covariance_factor = compute_inverse_factor(penalized.information)
        self.newton_step = self._multiply_by_covariance(penalized.gradient)
        self.newton_decrement = float(penalized.gradient @ self.newton_step)
        self.mode = model.parameters + self.newton_step

        self._log_variances = 2 * model.log_units - rho
        log_prior, prior_gradient, self._prior_curvature = model.prior.evaluate_scales(
            self._log_variances
        )
        laplace_terms = (
            self.newton_decrement
            + log_penalty_determinant
            + 2 * np.log(self.covariance_factor.diagonal()).sum()
        )
        self.value = penalized.value + laplace_terms / 2 + log_prior

        # A coefficient's edf is one, minus its penalty times its posterior variance.
        self.edf = 1 - self.penalty * np.vecdot(self.covariance_factor, self.covariance_factor)
        self._scale_edf = self.edf @ np.abs(self._log_penalty_jacobian)
        self._penalized_squares = self.penalty * self.mode**2
        data_gradient = (self.edf - self._penalized_squares) @ self._log_penalty_jacobian / 2
        self._gradient = data_gradient + prior_gradient

        # A scale is not free if it is at a bound, and the gradient points beyond that bound.
        self._is_free = np.where(
            self._gradient > 0, self._scale_edf > _MIN_SCALE_EDF, rho > _MIN_RHO
        )
        # The gradient vanishes with the edf, so below an edf of one the tolerance is relative.
        tolerance = _GRADIENT_TOLERANCE * np.minimum(np.maximum(self._scale_edf, 1e-9), 1.0)
        self.is_stationary = bool((np.abs(self._gradient) < tolerance)[self._is_free].all())

    def take_newton_step(self, damping: float) -> "LaplaceMarginalLikelihood":
        """Return the criterion after one Newton step in rho, or `self` if step halving fails."""
        is_free = self._is_free
        jacobian = self._log_penalty_jacobian
        cross = self._cross_information
        curvature = (jacobian.T * (self.edf + self._penalized_squares) / 2) @ jacobian
        curvature += np.diag(self._prior_curvature)
        curvature -= cross.T @ self._multiply_by_covariance(cross) + self._fisher_information
        inverse_factor = _compute_regularized_inverse_factor(curvature[is_free][:, is_free])
        step = np.zeros(len(self.rho))
        step[is_free] = inverse_factor @ (inverse_factor.T @ self._gradient[is_free])
        # Toward tau = 0 the criterion flattens exponentially, and Newton steps stay near one.
        step[(step > 0.8) & (self._scale_edf < 0.2)] = _MAX_RHO_STEP
        step *= damping / max(1.0, np.abs(step).max() / _MAX_RHO_STEP)
        for _ in range(12):
            candidate = LaplaceMarginalLikelihood(self.quadratic_model, self.rho + step)
            if candidate.value >= self.value - 1e-12 * (1 + abs(self.value)):
                return candidate
            step /= 2
        return self

    def compute_joint_factors(self, is_fully_penalized: BoolArray) -> tuple[FloatArray, FloatArray]:
        """Return the mode's rows and rho's rows of a factor of their joint covariance.

        `is_fully_penalized` marks the coefficients of terms whose penalty has no null space. They
        get extra variance: otherwise the term's interval would vanish along with its scale.
        """
        rho_factor, mode_deltas = self._compute_rho_sensitivity()
        extra_stds = self._compute_boundary_stds(rho_factor) * is_fully_penalized
        mode_factor = np.hstack(
            [self.covariance_factor, np.diag(extra_stds)[:, extra_stds > 0], mode_deltas]
        )
        padding = np.zeros((len(rho_factor), mode_factor.shape[1] - len(rho_factor)))
        return mode_factor, np.hstack([padding, rho_factor])

    def _compute_rho_sensitivity(self) -> tuple[FloatArray, FloatArray]:
        """Return a factor of rho's covariance, and the mode's change along each of its columns."""
        # Near zero the data's information on rho vanishes as tau**4, and so must the prior's,
        # unless the prior keeps tau away from zero.
        tau_prior = self.quadratic_model.prior.tau
        relative_variances = np.exp(self._log_variances) / tau_prior.scale**2
        max_information = np.where(tau_prior.vanishes_at_zero, np.inf, relative_variances**2)
        prior_information = np.minimum(self._prior_curvature, max_information)
        rho_factor = _compute_regularized_inverse_factor(
            self._fisher_information + np.diag(prior_information)
        )
        return rho_factor, -self._multiply_by_covariance(self._cross_information) @ rho_factor

    def _compute_boundary_stds(self, rho_factor: FloatArray) -> FloatArray:
        """Return each coefficient's extra SD if its scale were one standard error above zero."""
        model = self.quadratic_model
        inflation = model.scale_indicators @ (np.linalg.norm(rho_factor, axis=1) - 1).clip(0)
        extra_variance = inflation / np.where(self.penalty, self.penalty, 1.0)
        information = model.quadratic.information.diagonal()
        return np.sqrt(extra_variance / (1 + extra_variance * information))

    def _multiply_by_covariance(self, vectors: FloatArray) -> FloatArray:
        """Return the inverse of H + P times `vectors`."""
        return self.covariance_factor @ (self.covariance_factor.T @ vectors)

    @property
    def _cross_information(self) -> FloatArray:
        """The Jacobian of P @ b in rho, with a column for each scale."""
        return self._log_penalty_jacobian * (self.penalty * self.mode)[:, None]

    @cached_property
    def _fisher_information(self) -> FloatArray:
        """Rho's information: half the blockwise sums of squares of I - P^.5 (H + P)^-1 P^.5."""
        loadings = np.sqrt(self.penalty)[:, None] * self.covariance_factor
        influence = np.eye(len(loadings)) - loadings @ loadings.T
        return self._log_penalty_jacobian.T @ influence**2 @ self._log_penalty_jacobian / 2


def optimize_mode_and_scales(
    log_posterior: ObjectiveFunction,
    parameters: FloatArray,
    rho: FloatArray,
    prior: Prior,
    compute_log_scale_factors: Callable[[FloatArray], FloatArray],
    total_weight: float,
    compute_reml_correction: Callable[[LaplaceMarginalLikelihood], FloatArray | float],
    tolerance: float = NEWTON_DECREMENT_TOLERANCE,
) -> LaplaceMarginalLikelihood:
    """Return the marginal likelihood at its optimum, starting from `parameters` and `rho`.

    A Newton step in the parameters alternates with steps in the scales, which read no rows. After
    each iteration, `compute_reml_correction` returns a linear term to add to the unpenalized
    `log_posterior`, or raises `OptimizationError`. `tolerance` applies to the Newton decrement.
    """
    scale_indices = np.append(prior.scale_indices, -1)
    scale_indicators = (scale_indices[:, None] == range(len(rho))).astype(np.float64)
    quadratic = log_posterior(parameters)
    if quadratic is None:
        raise OptimizationError("not_converged")
    correction: FloatArray | float = 0.0
    for iteration in range(_MAX_ITERATIONS):
        model = PenalizedQuadraticModel(
            quadratic=replace(quadratic, gradient=quadratic.gradient + correction),
            parameters=parameters,
            prior=prior,
            scale_indicators=scale_indicators,
            log_units=compute_log_scale_factors(parameters),
        )
        marginal = LaplaceMarginalLikelihood(model, rho)
        # Far from the mode, the quadratic model is uninformative about the scales.
        is_near_mode = marginal.newton_decrement < 0.05 * total_weight
        are_scales_fixed = iteration >= _MAX_SCALE_ITERATIONS
        if is_near_mode and not are_scales_fixed:
            # The two kinds of step can oscillate. Damping starts at iteration 30, which a fit
            # that converges without it never reaches.
            marginal = _take_scale_steps(marginal, damping=0.3 ** (iteration // 30))
        # If rho is the same object, no step could increase the criterion.
        are_scales_converged = marginal.is_stationary or marginal.rho is rho or are_scales_fixed
        rho = marginal.rho

        # After 12 iterations the correction is a running average, so that it cannot oscillate.
        update_weight = 0.0 if are_scales_fixed else 1 / max(1, iteration / 2 - 5)
        previous_correction = correction
        correction = correction + update_weight * (compute_reml_correction(marginal) - correction)
        if (
            is_near_mode
            and are_scales_converged
            and marginal.newton_decrement < tolerance
            # A change of 0.01 moves sigma by far less than its standard error.
            and np.abs(correction - previous_correction).max() < 1e-2
        ):
            return marginal
        if marginal.newton_decrement > 1e-3 * NEWTON_DECREMENT_TOLERANCE:
            parameters, quadratic = run_line_search(
                log_posterior,
                parameters,
                step=marginal.newton_step,
                current_value=quadratic.value,
                penalty=marginal.penalty,
                linear_term=previous_correction,
            )
    raise OptimizationError("not_converged")


def _take_scale_steps(
    marginal: LaplaceMarginalLikelihood, damping: float
) -> LaplaceMarginalLikelihood:
    """Return the criterion after one iteration's Newton steps in rho."""
    for _ in range(_SCALE_STEPS_PER_ITERATION):
        if marginal.is_stationary:
            break
        marginal = marginal.take_newton_step(damping)
    return marginal


def _compute_regularized_inverse_factor(matrix: FloatArray) -> FloatArray:
    """Return a factor of the inverse of `matrix`, with its eigenvalues first made positive."""
    scales = np.sqrt(np.abs(matrix.diagonal())) + 1e-30
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / scales / scales[:, None])
    eigenvalues = np.maximum(np.abs(eigenvalues), 1e-4)
    inverse_factor: FloatArray = eigenvectors / np.sqrt(eigenvalues) / scales[:, None]
    return inverse_factor
