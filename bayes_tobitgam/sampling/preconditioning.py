"""Coordinates in which the posterior of a model with independent rows is nearly standard normal.

Let s be sigma divided by its value at the mode. The coefficients, in the solver's internal
parameterization, are linear in

    position = [1, w, z * s, b],

where log s is proportional to w, z is the unpenalized coefficients whitened given the others, and
b is the penalized coefficients, rotated so that the information is diagonal within each scale. The
sampler's point has four segments: w, the standardized log scales, z, and the whitened b.

Here sigma and the intercept are those of the error distribution's core (a mixture's narrow
component). Those of the whole distribution would follow a long, curved ridge as the wide component
moved beyond a censoring limit.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..distributions.prior_kernel import PriorKernel
from ..fitting.solvers.general_likelihood import GeneralObjective
from ..fitting.solvers.newton import OptimizationError, compute_inverse_factor
from ..fitting.solvers.reparameterization import Reparameterization
from ..model.bounds import ResponseBounds
from ..model.layout import LOG_SIGMA_INDEX, ParameterLayout
from ..model.likelihood import CensoredData
from ..model.normal_approximation import NormalApproximation
from ..model.parameter_blocks import build_parameter_blocks
from ..model.prior import Prior
from ..utils.lazy_matrix import compute_r_factor
from ..utils.typing import BoolArray, FloatArray, IntArray
from .arrays import (
    CensoredRowArrays,
    CoefficientPriorArrays,
    Container,
    DesignArrays,
    ExactNormalArrays,
    HurdleArrays,
    IndependentModelArrays,
    IntervalRowArrays,
    LikelihoodArrays,
    LogTauArrays,
    PenalizedArrays,
    Predictors,
    RowArrays,
    map_arrays,
)

_FINITE_DIFFERENCE_STEP = 1e-6
_COEFFICIENTS = slice(LOG_SIGMA_INDEX)  # All internal parameters but log sigma.


class Preconditioner:
    """The sampler's coordinates for a model without random effects or an AR term.

    Attributes
    ----------
    arrays
        The inputs of the whitened PyMC model.
    point_size
        The number of coordinates that NUTS samples.
    draw_size
        The length of a stored draw, which is ``[position, log tau, log sigma]``.
    """

    def __init__(self, data: CensoredData, prior: Prior, mode: NormalApproximation) -> None:
        self._reparameterization = Reparameterization.from_data(data, prior)
        self.layout = data.layout
        self.prior = self._reparameterization.prior
        objective = GeneralObjective(self._reparameterization)
        self._shape_indices = objective.shape_indices

        internal_mode, variances = self._reparameterization.to_internal(mode.parameters)
        core_mode = internal_mode + self._compute_core_shift(internal_mode)
        core_jacobian = self._compute_core_jacobian(internal_mode)
        log_sigma_sd, drift = self._regress_on_log_sigma(mode, core_jacobian)

        penalty = np.append(self.prior.compute_precisions(variances), 0.0)
        information = self._compute_information(objective, internal_mode, penalty, core_jacobian)
        whitening = DenseWhitening.from_information(
            information, self.prior.scale_indices, penalty[_COEFFICIENTS], self.prior
        )
        self._position_matrix = np.column_stack(
            [
                whitening.compute_origin(core_mode[_COEFFICIENTS]),
                whitening.compute_origin(drift[_COEFFICIENTS]),
                whitening.directions,
            ]
        )

        unpenalized_count = len(self._reparameterization.unpenalized_basis)
        penalized_count = len(self._position_matrix) - unpenalized_count
        segment_sizes = [1, prior.scale_count, unpenalized_count, penalized_count]
        self.point_size = sum(segment_sizes)
        self.draw_size = self.point_size + 2

        shape_matrix = None
        if len(self._shape_indices):
            shape_matrix = self._position_matrix[self._shape_indices]
        design = self._build_design_arrays(objective)
        self.arrays = IndependentModelArrays(
            segment_ends=np.cumsum(segment_sizes),
            log_sigma=np.array([core_mode[LOG_SIGMA_INDEX], log_sigma_sd]),
            log_tau=self._build_log_tau_arrays(variances, mode),
            penalized=whitening.build_penalized_arrays(
                core_mode[_COEFFICIENTS], self.prior.scale_indices, penalty[_COEFFICIENTS]
            ),
            coefficient_prior=self._build_coefficient_prior_arrays(),
            prior_kernel=build_kernel_matrix(self.layout, self.prior),
            shape_matrix=shape_matrix,
            hurdle=self._build_hurdle_arrays(objective),
            exact_normal=self._build_exact_normal_arrays(objective.bounds, design),
            likelihood=self._build_likelihood_arrays(objective, design),
        )

    @property
    def graph_signature(self) -> object:
        """The properties that determine the model's graph, besides its arrays' names and ranks."""
        return self.layout.family_spec

    def to_parameters(self, draws: FloatArray) -> FloatArray:
        """Return the model's parameter vectors, given stored draws along the last axis."""
        columns = draws.reshape(-1, draws.shape[-1]).T
        position_size = self._position_matrix.shape[1]
        position, log_tau, log_sigma = np.split(columns, [position_size, LOG_SIGMA_INDEX])
        internal = np.vstack([self._position_matrix @ position, log_sigma])
        internal[0] -= self._compute_core_shift(internal)[0]
        parameters = self._reparameterization.to_original(internal, np.exp(2 * log_tau))
        return np.ascontiguousarray(parameters.T).reshape(*draws.shape[:-1], -1)

    def compute_relative_precision(self, tau: Any) -> Any:
        """Return each penalized coefficient's prior precision, relative to that of its scale.

        It differs from 1 only under a parametric penalty, whose coefficients are not rotated.
        """
        first_penalized = self._reparameterization.unpenalized.stop
        return self.prior.compute_relative_precision(tau)[first_penalized:]

    def _compute_core_shift(self, internal: FloatArray) -> FloatArray:
        """Return the change from the distribution's intercept and log sigma to its core's."""
        distribution = self.layout.family_spec.build_distribution(internal[self._shape_indices])
        location, log_scale = distribution.compute_core_location_scale()
        shift = np.zeros_like(internal)
        shift[0] = np.exp(internal[LOG_SIGMA_INDEX]) * location
        shift[LOG_SIGMA_INDEX] = log_scale
        return shift

    def _compute_core_jacobian(self, internal: FloatArray) -> FloatArray:
        """Return the Jacobian of the map to the core's parameters, by forward differences."""
        column = internal[:, None]
        steps = _FINITE_DIFFERENCE_STEP * np.eye(len(internal))
        differences = self._compute_core_shift(column + steps) - self._compute_core_shift(column)
        return np.eye(len(internal)) + differences / _FINITE_DIFFERENCE_STEP

    def _regress_on_log_sigma(
        self, mode: NormalApproximation, core_jacobian: FloatArray
    ) -> tuple[float, FloatArray]:
        """Return the SD of the core's log sigma, and each parameter's expected change per SD."""
        factor = mode.covariance_factor
        loadings = (
            factor[LOG_SIGMA_INDEX]
            + core_jacobian[LOG_SIGMA_INDEX, self._shape_indices] @ factor[self.layout.shapes]
        )
        log_sigma_sd = float(np.linalg.norm(loadings))
        change, _ = self._reparameterization.to_internal_delta(factor @ loadings / log_sigma_sd)
        return log_sigma_sd, core_jacobian @ change

    def _compute_information(
        self,
        objective: GeneralObjective,
        internal_mode: FloatArray,
        penalty: FloatArray,
        core_jacobian: FloatArray,
    ) -> FloatArray:
        """Return the core coefficients' posterior information at the mode, minus the penalty."""
        quadratic = objective.build_objective(None)(internal_mode)
        if quadratic is None:
            raise OptimizationError("not_converged")
        unpenalized = slice(len(self._reparameterization.unpenalized_basis))
        precision_factor = self.prior.precision_factor
        quadratic.information[unpenalized, unpenalized] += precision_factor.T @ precision_factor
        information = quadratic.apply_penalty(internal_mode, penalty).information - np.diag(penalty)
        inverse_jacobian = np.linalg.inv(core_jacobian)
        return (inverse_jacobian.T @ information @ inverse_jacobian)[_COEFFICIENTS, _COEFFICIENTS]

    def _build_design_arrays(self, objective: GeneralObjective) -> DesignArrays:
        """Return the design matrices of the mean and of log sigma, as functions of `position`."""
        mean_indices, log_sigma_indices, *_ = objective.predictor_indices
        mean_matrix = objective.mean_matrix @ self._position_matrix[mean_indices]
        log_sigma_matrix = None
        if self.layout.log_sigma_count:
            log_sigma_matrix = (
                objective.log_sigma_matrix[:, _COEFFICIENTS]
                @ self._position_matrix[log_sigma_indices[_COEFFICIENTS]]
            )
        return DesignArrays(mean_matrix, log_sigma_matrix)

    def _build_hurdle_arrays(self, objective: GeneralObjective) -> HurdleArrays | None:
        """Return the hurdle's arrays, or None if the model has no hurdle."""
        if not objective.hurdle_matrices:
            return None
        (hurdle_matrix,) = objective.hurdle_matrices
        signs = np.where(objective.bounds.lo > -np.inf, 1.0, -1.0)[:, None]
        return HurdleArrays(
            matrix=signs * hurdle_matrix @ self._position_matrix[objective.hurdle_indices],
            weights=objective.bounds.row_weights,
        )

    def _build_exact_normal_arrays(
        self, bounds: ResponseBounds, design: DesignArrays
    ) -> ExactNormalArrays | None:
        """Return the exact rows' sufficient statistics, or None if the model has none."""
        is_exact = bounds.is_exact
        if not (self.layout.is_homoscedastic_normal and is_exact.any()):
            return None
        weights = bounds.row_weights[is_exact]
        residual_matrix = design.mean_matrix[is_exact]
        residual_matrix[:, 0] -= bounds.lo[is_exact]
        return ExactNormalArrays(
            r_factor=compute_r_factor(residual_matrix, weights),
            total_weight=np.array(weights.sum()),
        )

    def _build_likelihood_arrays(
        self, objective: GeneralObjective, design: DesignArrays
    ) -> LikelihoodArrays[DesignArrays]:
        """Return the rows whose likelihood is evaluated one by one."""
        bounds = objective.bounds
        if bounds.truncation_bounds is not None:
            rows, bounds = _append_truncation_rows(bounds, bool(objective.hurdle_matrices))
            design = _select_rows(design, rows)
        is_exact = bounds.is_exact & (not self.layout.is_homoscedastic_normal)
        return split_rows_by_censoring(bounds, design, is_exact)

    def _build_coefficient_prior_arrays(self) -> CoefficientPriorArrays | None:
        """Return the unpenalized coefficients' prior, or None if it is flat."""
        arrays = build_coefficient_prior_arrays(self.prior)
        if arrays is None:
            return None
        position_columns = arrays.matrix @ self._position_matrix[: arrays.matrix.shape[1]]
        return replace(arrays, matrix=np.hstack([arrays.matrix[:, :1], position_columns]))

    def _build_log_tau_arrays(
        self, variances: FloatArray, mode: NormalApproximation
    ) -> LogTauArrays | None:
        """Return the standardization of the log scales, or None if the model has none."""
        if not self.prior.scale_count:
            return None
        standard_errors = np.linalg.norm(mode.covariance_factor, axis=1)
        _, variance_errors = self._reparameterization.to_internal_delta(standard_errors)
        # If a variance's mode is zero, its posterior lies about one standard error above.
        typical_variances = np.maximum(
            variances, np.minimum(variance_errors, self.prior.tau.scale**2)
        )
        return LogTauArrays(
            center=0.5 * np.log(typical_variances),
            sd=(0.5 * variance_errors / typical_variances).clip(1e-3, 1.0),
        )


@dataclass(frozen=True)
class DenseWhitening:
    """Directions in which the dense coefficients are nearly independent, unpenalized ones first.

    Attributes
    ----------
    covariance_factor
        A factor of the unpenalized coefficients' covariance, given the penalized ones.
    regression_matrix
        The slopes of the unpenalized coefficients' conditional mean in the penalized ones.
    rotation
        The rotation of the penalized coefficients that makes each scale's information diagonal.
    diagonal_information
        The information on each rotated penalized coefficient.
    """

    covariance_factor: FloatArray
    regression_matrix: FloatArray
    rotation: FloatArray
    diagonal_information: FloatArray

    @classmethod
    def from_information(
        cls, information: FloatArray, scale_indices: IntArray, penalty: FloatArray, prior: Prior
    ) -> "DenseWhitening":
        """Return the whitening for an `information` matrix that excludes the diagonal `penalty`.

        `scale_indices` is negative for an unpenalized coefficient. Coefficients under a parametric
        penalty are not rotated.
        """
        unpenalized_count = int((scale_indices < 0).sum())
        unpenalized = slice(unpenalized_count)
        penalized = slice(unpenalized_count, None)
        factor = compute_inverse_factor(information[unpenalized, unpenalized])
        regression_matrix = -factor @ (factor.T @ information[unpenalized, penalized])
        schur_complement = (
            information[penalized, penalized]
            + information[penalized, unpenalized] @ regression_matrix
        )
        rotation = np.eye(len(schur_complement))
        diagonal_information = schur_complement.diagonal().copy()
        parametric_scales = {
            scale
            for parametric_penalty in prior.parametric_penalties
            for scale in prior.scale_indices[parametric_penalty.coefficient_indices]
        }
        for scale in set(scale_indices[penalized]) - parametric_scales:
            # The information on this scale's coefficients, with the others integrated out.
            in_scale = scale_indices[penalized] == scale
            other_precision = schur_complement[np.ix_(~in_scale, ~in_scale)] + np.diag(
                penalty[penalized][~in_scale]
            )
            cross = schur_complement[np.ix_(~in_scale, in_scale)]
            block = np.ix_(in_scale, in_scale)
            marginal = schur_complement[block] - cross.T @ np.linalg.solve(other_precision, cross)
            diagonal_information[in_scale], rotation[block] = np.linalg.eigh(marginal)
        return cls(factor, regression_matrix, rotation, diagonal_information.clip(0))

    @property
    def directions(self) -> FloatArray:
        """A column for each whitened unpenalized coefficient and each rotated penalized one."""
        zeros = np.zeros(self.regression_matrix.shape[::-1])
        return np.block(
            [
                [self.covariance_factor, self.regression_matrix @ self.rotation],
                [zeros, self.rotation],
            ]
        )

    def compute_origin(self, mode: FloatArray) -> FloatArray:
        """Return the coefficients at which the coordinate along every direction is zero."""
        unpenalized, penalized = np.split(mode, [len(self.covariance_factor)])
        return np.append(unpenalized - self.regression_matrix @ penalized, 0 * penalized)

    def build_penalized_arrays(
        self, mode: FloatArray, scale_indices: IntArray, penalty: FloatArray
    ) -> PenalizedArrays | None:
        """Return the penalized coefficients' arrays, or None if there are no such coefficients."""
        unpenalized_count = len(self.covariance_factor)
        if unpenalized_count == len(mode):
            return None
        penalized = slice(unpenalized_count, None)
        precision = self.diagonal_information + penalty[penalized]
        return PenalizedArrays(
            information=self.diagonal_information,
            information_vector=precision * (self.rotation.T @ mode[penalized]),
            scale_indices=scale_indices[penalized],
        )


def build_kernel_matrix(layout: ParameterLayout, prior: Prior) -> FloatArray:
    """Return the matrix of the `PriorKernel` of all unconstrained variance parameters."""
    kernels = [block.kernel for block in build_parameter_blocks(layout, prior)]
    return PriorKernel.concatenate(kernels).to_matrix()


def build_coefficient_prior_arrays(prior: Prior) -> CoefficientPriorArrays | None:
    """Return the prior whose `x` is the unpenalized coefficients, or None if it is flat."""
    if not len(prior.precision_factor):
        return None
    df_kernel = None
    if prior.df_prior:
        df_kernel = prior.df_prior.distribution.untruncated.kernel.to_matrix()
    return CoefficientPriorArrays(*prior.build_student_t_rows(), df_kernel)


def split_rows_by_censoring(
    bounds: ResponseBounds, predictors: Predictors, is_exact: BoolArray
) -> LikelihoodArrays[Predictors]:
    """Return `predictors` and the response for the exact, the censored and the interval rows.

    `is_exact` selects the exact rows to include.
    """
    side = np.where(np.isinf(bounds.hi), -1.0, 1.0)
    value = np.where(side < 0, -bounds.lo, bounds.hi)
    weights = bounds.weights
    is_interval = bounds.is_uncensored & ~bounds.is_exact
    exact = None
    if is_exact.any():
        exact = _select_rows(RowArrays(predictors, value, weights), is_exact)
    censored = _select_rows(
        CensoredRowArrays(predictors, value, weights, side), ~bounds.is_uncensored
    )
    interval = None
    if is_interval.any():
        interval = _select_rows(
            IntervalRowArrays(predictors, value, weights, bounds.lo), is_interval
        )
    return LikelihoodArrays(exact, censored, interval)


def _select_rows(container: Container, rows: IntArray | BoolArray) -> Container:
    """Return a copy of `container` with each array indexed by `rows`."""
    return map_arrays(lambda _, array: array[rows], container)


def _append_truncation_rows(
    bounds: ResponseBounds, has_hurdle: bool
) -> tuple[IntArray, ResponseBounds]:
    """Return row indices and untruncated bounds that have the same likelihood as `bounds`.

    A truncated row's likelihood is divided by the probability of its truncation interval, which is
    equivalent to an extra row for that interval with a negative weight. Rows that do not pass the
    hurdle are dropped.
    """
    assert bounds.truncation_bounds is not None
    rows = np.flatnonzero((bounds.lo > -np.inf) | (not has_hurdle))
    truncated_rows = rows[np.isfinite(bounds.truncation_bounds[rows]).any(axis=1)]
    lo, hi = np.hstack(
        [[bounds.lo[rows], bounds.hi[rows]], bounds.truncation_bounds[truncated_rows].T]
    )
    weights = np.append(bounds.row_weights[rows], -bounds.row_weights[truncated_rows])
    return np.append(rows, truncated_rows), ResponseBounds(lo, hi, weights)
