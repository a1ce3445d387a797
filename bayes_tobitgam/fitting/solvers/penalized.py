"""The posterior mode, scales and covariance of a model with no random effects or AR term."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from ...model.bounds import FoldAssignment, ResponseBounds
from ...model.layout import LOG_SIGMA_INDEX, ParameterLayout
from ...model.likelihood import CensoredData
from ...model.normal_approximation import NormalApproximation
from ...model.prior import Prior
from ...utils.typing import BoolArray, FloatArray, IntArray
from .general_likelihood import GeneralObjective
from .laplace import NEWTON_DECREMENT_TOLERANCE, LaplaceMarginalLikelihood, optimize_mode_and_scales
from .mle import MAPOptimizer, MLESolver
from .newton import ObjectiveFunction, OptimizationError, QuadraticApproximation
from .normal_likelihood import NormalObjective
from .reparameterization import Reparameterization

# The final Newton step squares the Newton decrement, so a held-out log-likelihood is accurate to
# about 0.01.
_FOLD_DECREMENT_TOLERANCE = 0.05
# The initial variance of a smooth of log sigma. It is small so as not to overfit single rows.
_INITIAL_SMOOTH_VARIANCE = 0.01


class LikelihoodObjective(Protocol):
    """A likelihood in its internal parameterization, whose last parameter determines sigma.

    The natural coordinates, (beta, log sigma), are the internal ones of a `Reparameterization`.
    """

    is_penalty_sigma_scaled: bool  # Whether the mean's coefficients are in units of sigma.
    has_reml_correction: bool  # Whether sigma's estimate allows for the coefficients, as in REML.

    def build_objective(self, rows: BoolArray | None) -> ObjectiveFunction:
        """Return the log-likelihood function of `rows`, or of all rows if None."""

    def compute_reml_correction(self, marginal: LaplaceMarginalLikelihood) -> FloatArray | float:
        """Return the coefficients of the linear REML adjustment to the objective.

        The optimizer calls this method after each iteration. It raises `OptimizationError` if sigma
        is diverging to zero or infinity.
        """

    def to_natural(self, parameters: FloatArray) -> FloatArray:
        """Return `parameters` in natural coordinates."""

    def to_natural_deltas(self, parameters: FloatArray, deltas: FloatArray) -> FloatArray:
        """Multiply `deltas` in place by the Jacobian of `to_natural`, and return them."""


def build_solver(
    data: CensoredData, prior: Prior, find_map: MAPOptimizer = None
) -> "MLESolver | PenalizedSolver":
    """Return a fitted solver: the faster, compiled `MLESolver` if the model allows it."""
    if data.layout.is_homoscedastic_normal and prior.is_flat and not prior.scale_count:
        return MLESolver(data, find_map)
    return PenalizedSolver(data, prior, find_map)


class PenalizedSolver:
    """A solver whose constructor fits the model to all rows, or raises `OptimizationError`.

    The resulting mode is also the starting point for each training set.
    """

    def __init__(self, data: CensoredData, prior: Prior, find_map: MAPOptimizer) -> None:
        self._data = data
        self._prior = prior
        self._find_map = find_map
        self._objective: LikelihoodObjective
        # Olsen's coordinates tie each tau to sigma, which only a weak prior on tau can ignore.
        if data.layout.is_homoscedastic_normal and not prior.tau.user_keys:
            self._reparameterization = Reparameterization.from_data(data, prior)
            self._objective = NormalObjective(self._reparameterization)
            check_mode_exists(data, prior, slice(None))
            parameters = np.append(np.zeros(len(prior.is_unpenalized)), 1.0)
            log_precisions = np.zeros(prior.scale_count)
        else:
            # The objective is not concave, so Newton's method starts from the normal fit.
            start = _compute_initial_parameters(data, prior)
            self._reparameterization = Reparameterization.from_data(data, prior)
            self._objective = GeneralObjective(self._reparameterization)
            parameters, variances = self._reparameterization.to_internal(start)
            # A scale that started much nearer zero would take many steps to recover.
            log_precisions = np.minimum(-np.log(variances), np.log(100 * data.bounds.sum_weights()))
        for penalty in prior.parametric_penalties:
            log_precisions[penalty.scale_indices] = -2 * np.log(
                prior.tau.scale[penalty.scale_indices]
            )
        # For each tau, 1 if the objective divides its coefficients by sigma, else 0.
        self._sigma_exponents = self._reparameterization.is_mean_scale * float(
            self._objective.is_penalty_sigma_scaled
        )
        self._optimum = self._find_optimum(None, parameters, log_precisions)

    def compute_estimate(self) -> tuple[NormalApproximation, FloatArray]:
        """Return the normal approximation at the mode, and each coefficient's edf.

        The covariance includes the uncertainty of the scales.
        """
        optimum = self._optimum
        reparameterization = self._reparameterization
        is_mean_coefficient = reparameterization.is_mean_coefficient
        total_weight = self._data.bounds.sum_weights()
        parameters = self._compute_parameters(optimum, slice(None))
        covariance_factor = self._compute_covariance_factor(optimum)
        edf = optimum.edf[:LOG_SIGMA_INDEX].clip(0, 1)
        residual_df = max(total_weight - float(edf @ is_mean_coefficient), 1.0)
        # The degrees of freedom that the estimate of sigma does not already allow for.
        uncorrected_df = 0
        if not self._objective.has_reml_correction:
            uncorrected_df = int(is_mean_coefficient[reparameterization.unpenalized].sum())
        inflation = (total_weight / max(total_weight - uncorrected_df, 1)) ** 0.5
        conditional_column_count = optimum.covariance_factor.shape[1]
        approximation = NormalApproximation(
            parameters, covariance_factor, None, residual_df, inflation, conditional_column_count
        )
        return approximation, reparameterization.to_original_order(edf)

    def compute_cv_log_likelihood(self, folds: FoldAssignment) -> FloatArray:
        """Return each row's log-likelihood under the fit that holds out its fold."""
        log_likelihood = np.zeros(len(folds.codes))
        for fold in range(folds.fold_count):
            is_held_out = folds.codes == fold
            try:
                log_likelihood[is_held_out] = self._compute_held_out_log_likelihood(is_held_out)
            except OptimizationError as error:
                error.fold = fold
                raise
        return log_likelihood

    def _compute_held_out_log_likelihood(self, is_held_out: BoolArray) -> FloatArray:
        """Return the log-likelihood of each held-out row, under a fit to the other rows."""
        is_training = ~is_held_out
        check_mode_exists(self._data, self._prior, is_training)
        start = self._optimum.quadratic_model.parameters
        optimum = self._find_optimum(is_training, start, self._optimum.rho)
        parameters = self._compute_parameters(optimum, is_training)
        return self._data[is_held_out].compute_row_log_likelihood(parameters)

    def _find_optimum(
        self, rows: BoolArray | None, start: FloatArray, log_precisions: FloatArray
    ) -> LaplaceMarginalLikelihood:
        """Return the marginal likelihood of `rows` (all, if None) at its optimum."""
        objective = self._objective
        reparameterization = self._reparameterization
        prior = reparameterization.prior
        log_likelihood = objective.build_objective(rows)
        unpenalized = np.r_[reparameterization.unpenalized, LOG_SIGMA_INDEX]
        unpenalized_block = np.ix_(unpenalized, unpenalized)

        def evaluate_log_posterior(parameters: FloatArray) -> QuadraticApproximation | None:
            """Return the expansion of the log-likelihood plus the unpenalized parameters' prior.

            The prior's Hessian is Gauss-Newton's, which omits the curvature of `to_natural`.
            """
            quadratic = log_likelihood(parameters)
            if quadratic is None:
                return None
            natural = objective.to_natural(parameters[unpenalized])
            log_prior, prior_gradient, precision_factor = prior.evaluate_unpenalized(natural)
            jacobian = objective.to_natural_deltas(
                parameters[unpenalized], np.eye(len(unpenalized))
            )
            precision_factor = precision_factor @ jacobian
            quadratic.gradient[unpenalized] += prior_gradient @ jacobian
            quadratic.information[unpenalized_block] += precision_factor.T @ precision_factor
            return replace(quadratic, value=quadratic.value + log_prior)

        tolerance = NEWTON_DECREMENT_TOLERANCE
        if rows is not None and isinstance(objective, GeneralObjective):
            tolerance = _FOLD_DECREMENT_TOLERANCE
        row_indices = None if rows is None else np.flatnonzero(rows)
        optimum = optimize_mode_and_scales(
            evaluate_log_posterior,
            start,
            log_precisions,
            prior,
            compute_log_scale_factors=self._compute_log_scale_factors,
            total_weight=self._data.bounds.sum_weights(row_indices),
            compute_reml_correction=objective.compute_reml_correction,
            tolerance=tolerance,
        )
        if prior.is_flat and isinstance(objective, GeneralObjective):
            objective.check_predictors_identified(optimum)
        return optimum

    def _compute_parameters(
        self, optimum: LaplaceMarginalLikelihood, rows: BoolArray | slice
    ) -> FloatArray:
        """Return the mode in the original coordinates, from `find_map` if there is one."""
        parameters = self._reparameterization.to_original(
            self._objective.to_natural(optimum.mode), self._compute_variances(optimum)
        )
        if self._find_map is None:
            return parameters
        is_mle = self._prior.is_flat and not self._prior.scale_count
        return self._find_map(self._data[rows], self._prior, None if is_mle else parameters)

    def _compute_covariance_factor(self, optimum: LaplaceMarginalLikelihood) -> FloatArray:
        """Return a factor of the covariance of all parameters, in the original coordinates."""
        is_fully_penalized = np.isin(
            self._reparameterization.prior.scale_indices, self._prior.fully_penalized_scales
        )
        mode_factor, log_precision_factor = optimum.compute_joint_factors(
            np.append(is_fully_penalized, False)
        )
        mode_factor = self._objective.to_natural_deltas(optimum.mode, mode_factor)
        log_variance_factor = (
            2 * self._sigma_exponents[:, None] * mode_factor[LOG_SIGMA_INDEX] - log_precision_factor
        )
        variance_factor = self._compute_variances(optimum)[:, None] * log_variance_factor
        return self._reparameterization.to_original_deltas(mode_factor, variance_factor)

    def _compute_variances(self, optimum: LaplaceMarginalLikelihood) -> FloatArray:
        """Return each tau**2, in natural coordinates."""
        return np.exp(2 * self._compute_log_scale_factors(optimum.mode) - optimum.rho)

    def _compute_log_scale_factors(self, parameters: FloatArray) -> FloatArray:
        """Return, for each tau, log(sigma) if its coefficients are divided by sigma, else 0."""
        log_sigma = self._objective.to_natural(parameters[LOG_SIGMA_INDEX:])[LOG_SIGMA_INDEX]
        return self._sigma_exponents * float(log_sigma)


def check_mode_exists(data: CensoredData, prior: Prior, rows: BoolArray | slice) -> None:
    """Raise `OptimizationError` if `prior` is flat and the mean has no MLE on `rows`.

    A penalty cannot prevent the unpenalized terms from diverging.
    """
    if prior.is_flat:
        subset = replace(data, bounds=compute_initial_bounds(data))[rows]
        subset = subset.select_rows_above_hurdle()
        # The constructor raises `OptimizationError` if no MLE exists.
        MLESolver(CensoredData.from_design_matrix(subset.x[:, subset.layout.mean], subset.bounds))


def compute_initial_bounds(data: CensoredData) -> ResponseBounds:
    """Return the bounds for the normal fit that provides initial values and units.

    Extreme rows are clipped if the error distribution is robust to that proportion of outliers.
    """
    bounds = data.bounds
    breakdown_point = data.layout.family_spec.breakdown_point
    if not breakdown_point:
        return bounds
    is_extreme = bounds.is_extreme
    if not 0 < bounds.row_weights @ is_extreme <= breakdown_point * bounds.sum_weights():
        return bounds
    if data.random_design is not None:
        # A group of mostly extreme rows has a large random intercept, which clipping would hide.
        for codes in data.random_design.indices.T:
            if (np.bincount(codes, is_extreme) > np.maximum(np.bincount(codes) / 2, 1)).any():
                return bounds
    return bounds.clip_extremes()


def _compute_initial_parameters(data: CensoredData, prior: Prior) -> FloatArray:
    """Return initial parameters, from a fit of the same mean with homoscedastic normal errors."""
    layout = data.layout
    data = data.select_rows_above_hurdle()
    mean_indices: IntArray = np.r_[layout.mean]
    mean_scales, scale_codes = np.unique(prior.scale_indices[mean_indices], return_inverse=True)
    mean_scales = mean_scales[1:]  # The first is -1, which marks the unpenalized coefficients.
    unpenalized_count = int(prior.is_unpenalized[layout.mean].sum())
    prior_rows = slice(0 if prior.is_flat else unpenalized_count)
    normal_layout = ParameterLayout((layout.mean_count,), scale_count=len(mean_scales))
    normal_data = CensoredData(
        data.x[:, layout.mean], compute_initial_bounds(data), None, normal_layout
    )
    normal_prior = replace(
        prior,
        scale_indices=scale_codes - 1,
        precision_factor=prior.precision_factor[prior_rows, :unpenalized_count],
        whitened_mean=prior.whitened_mean[prior_rows],
        tau=prior.tau.select_elements(mean_scales),
        parametric_penalties=(),
        coefficient_priors=(),
    )
    normal_fit, _ = build_solver(normal_data, normal_prior).compute_estimate()
    start = np.zeros(layout.size)
    start[layout.variances] = _INITIAL_SMOOTH_VARIANCE
    fitted_indices = np.r_[mean_indices, layout.variances.start + mean_scales, LOG_SIGMA_INDEX]
    start[fitted_indices] = normal_fit.parameters
    return start
