"""The likelihood for any error distribution and model of sigma, from the rows' derivatives."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...model.layout import LOG_SIGMA_INDEX
from ...model.likelihood import compute_row_derivatives
from ...utils.lazy_matrix import MatrixLike, RowSelection, compute_r_factor, iter_matrix_chunks
from ...utils.typing import BoolArray, FloatArray, IntArray
from .laplace import LaplaceMarginalLikelihood
from .newton import ObjectiveFunction, OptimizationError, QuadraticApproximation
from .reparameterization import Reparameterization

# The largest step in any row's log sigma. The quadratic model is unreliable beyond it.
_MAX_LOG_SIGMA_STEP = 1.5
# If log sigma or its standard error exceeds this, sigma is diverging to zero or infinity.
_MAX_ABS_LOG_SIGMA = 12.0
# Where the hurdle's predictor diverges, Newton's method stops at a standard error near 1,000.
_MAX_HURDLE_STANDARD_ERROR = 100.0


class _LikelihoodSums(NamedTuple):
    """The log-likelihood of a set of rows, and its derivatives."""

    value: float
    gradient: FloatArray
    half_information: FloatArray  # The information is this matrix plus its transpose.
    row_curvatures: FloatArray  # Each row's negative second derivative in eta.

    def subtract(self, other: "_LikelihoodSums") -> "_LikelihoodSums":
        """Return the sums without the rows of `other`."""
        return _LikelihoodSums(*map(operator.sub, self, other))


class GeneralObjective:
    """A `LikelihoodObjective` in the internal coordinates of a `Reparameterization`.

    `predictor_indices` lists the indices of the parameters of eta, then of log sigma, then of each
    shape parameter or of the hurdle. `hurdle_matrices` is empty if the model has no hurdle.
    """

    is_penalty_sigma_scaled = False

    def __init__(self, reparameterization: Reparameterization) -> None:
        self._reparameterization = reparameterization
        prior = reparameterization.prior
        layout = reparameterization.layout
        original_indices = reparameterization.original_indices
        self.has_reml_correction = not prior.is_flat or prior.scale_count > 0

        def find_internal_indices(block: slice) -> IntArray:
            """Return the internal indices of a slice of the original parameters."""
            return np.flatnonzero(
                (block.start <= original_indices) & (original_indices < block.stop)
            )

        mean_indices = np.flatnonzero(reparameterization.is_mean_coefficient)
        log_sigma_indices = find_internal_indices(layout.log_sigma)
        self.hurdle_indices = find_internal_indices(layout.hurdle)
        self.shape_indices = find_internal_indices(layout.shapes)
        self.predictor_indices = [
            mean_indices,
            np.append(log_sigma_indices, len(original_indices)),
            *self.shape_indices[:, None],
        ]

        x = reparameterization.censored_data.x
        transform = reparameterization.transform
        self.mean_matrix = x @ transform[:, mean_indices]
        self.log_sigma_matrix = np.ones((len(x), len(log_sigma_indices) + 1))
        if len(log_sigma_indices):
            self.log_sigma_matrix[:, :LOG_SIGMA_INDEX] = x @ transform[:, log_sigma_indices]
        self.hurdle_matrices = []
        if layout.hurdle_count:
            self.hurdle_matrices.append(x @ transform[:, self.hurdle_indices])
            self.predictor_indices.append(self.hurdle_indices)
        self.bounds = reparameterization.censored_data.bounds.standardize(
            reparameterization.response_center, reparameterization.response_scale
        )

        self._training_rows: IntArray | None = None  # None means all rows.
        self._previous_log_sigma: FloatArray | None = None  # After the last iteration.
        self._row_curvatures = np.empty(0)  # From the latest evaluation.
        # The parameters and sums of the latest evaluation on all rows, where each fold starts.
        self._full_data_cache: tuple[FloatArray, _LikelihoodSums] | None = None

    def build_objective(self, rows: BoolArray | None) -> ObjectiveFunction:
        """Return the log-likelihood of `rows`. This invalidates any earlier objective."""
        self._training_rows = None if rows is None else np.flatnonzero(rows)
        self._previous_log_sigma = None
        return self._evaluate_likelihood

    def compute_reml_correction(self, marginal: LaplaceMarginalLikelihood) -> FloatArray:
        """Return a gradient term by which sigma allows for each row's leverage, as in REML."""
        covariance_factor = marginal.covariance_factor
        parameters = marginal.quadratic_model.parameters
        mean_indices, log_sigma_indices = self.predictor_indices[:2]
        self._previous_log_sigma = self._select_log_sigma_matrix() @ parameters[log_sigma_indices]
        if np.abs(self._previous_log_sigma).max() > _MAX_ABS_LOG_SIGMA:
            raise OptimizationError("divergent_log_sigma")
        correction = np.zeros(len(covariance_factor))
        if not self.has_reml_correction:
            return correction

        leverage = self._row_curvatures.clip(0)
        for rows, matrices in self._iter_predictor_matrices(self._training_rows):
            loadings = matrices[0] @ covariance_factor[mean_indices]
            leverage[rows] *= np.vecdot(loadings, loadings)
        mean_edf = marginal.edf[:LOG_SIGMA_INDEX] @ self._reparameterization.is_mean_coefficient
        correction[log_sigma_indices] = mean_edf / leverage.sum() * leverage @ self.log_sigma_matrix

        # The correction applies to the scale of the distribution's core, which depends on the
        # shapes too. Applied to sigma alone, it could inflate sigma where no data constrain it.
        steps = 1e-5 * np.eye(len(self.shape_indices))
        family_spec = self._reparameterization.layout.family_spec
        shapes = parameters[self.shape_indices, None]
        forward = family_spec.build_distribution(shapes + steps).compute_core_location_scale()[1]
        backward = family_spec.build_distribution(shapes - steps).compute_core_location_scale()[1]
        correction[self.shape_indices] = correction[LOG_SIGMA_INDEX] * (forward - backward) / 2e-5
        return correction

    def check_predictors_identified(self, marginal: LaplaceMarginalLikelihood) -> None:
        """Raise `OptimizationError` if a row's hurdle predictor or log sigma is not identified.

        Under flat priors, either can have a finite estimate with an unbounded standard error.
        """
        for x in self.hurdle_matrices:
            hurdle_factor = marginal.covariance_factor[self.hurdle_indices]
            if _compute_max_standard_error(x, hurdle_factor) > _MAX_HURDLE_STANDARD_ERROR:
                raise OptimizationError("separation")
        x = self._select_log_sigma_matrix()
        log_sigma_factor = marginal.covariance_factor[self.predictor_indices[1]]
        if _compute_max_standard_error(x, log_sigma_factor) > _MAX_ABS_LOG_SIGMA:
            raise OptimizationError("divergent_log_sigma")

    @staticmethod
    def to_natural(parameters: FloatArray) -> FloatArray:
        """Return `parameters`, which are already in natural coordinates."""
        return parameters

    @staticmethod
    def to_natural_deltas(parameters: FloatArray, deltas: FloatArray) -> FloatArray:
        """Return `deltas`, which are already in natural coordinates."""
        return deltas

    def _evaluate_likelihood(self, parameters: FloatArray) -> QuadraticApproximation | None:
        """Return the log-likelihood's expansion, or None if not finite or the step is too long."""
        log_sigma = self._select_log_sigma_matrix() @ parameters[self.predictor_indices[1]]
        if self._previous_log_sigma is None:
            self._previous_log_sigma = log_sigma
        if np.abs(log_sigma - self._previous_log_sigma).max() > _MAX_LOG_SIGMA_STEP:
            return None
        rows = self._training_rows
        cache = self._full_data_cache
        if rows is not None and cache is not None and np.array_equal(parameters, cache[0]):
            # Subtraction is faster, since there are fewer held-out rows than training rows.
            held_out_rows = np.delete(np.arange(len(self.bounds)), rows)
            held_out_sums = self._sum_rows(parameters, held_out_rows)
            sums = None if held_out_sums is None else cache[1].subtract(held_out_sums)
        else:
            sums = self._sum_rows(parameters, rows)
        if sums is None:
            return None
        if rows is None:
            self._full_data_cache = (parameters, sums)
        self._row_curvatures = sums.row_curvatures
        information = sums.half_information + sums.half_information.T
        return QuadraticApproximation(
            sums.value, sums.gradient.copy(), information, is_concave=False
        )

    def _sum_rows(
        self, parameters: FloatArray, row_indices: IntArray | None
    ) -> _LikelihoodSums | None:
        """Return the sums over `row_indices`, or None if any term is not finite."""
        family_spec = self._reparameterization.layout.family_spec
        indices = self.predictor_indices
        shapes = parameters[self.shape_indices]
        value = 0.0
        gradient = np.zeros(len(parameters))
        half_information = np.zeros((len(parameters), len(parameters)))
        row_curvatures = np.zeros(len(self.bounds))
        for rows, matrices in self._iter_predictor_matrices(row_indices):
            eta = matrices[0] @ parameters[indices[0]]
            log_sigma = matrices[1] @ parameters[indices[1]]
            hurdle_predictor = None
            if self.hurdle_matrices:
                hurdle_predictor = matrices[-1] @ parameters[self.hurdle_indices]
            bounds = self.bounds[rows]
            with np.errstate(all="ignore"):
                derivatives = compute_row_derivatives(
                    family_spec, shapes, bounds, eta, log_sigma, hurdle_predictor
                )
                values, gradients, hessians = (array * bounds.row_weights for array in derivatives)
            if not (np.isfinite(values).all() and np.isfinite(hessians).all()):
                return None
            value += values.sum()
            row_curvatures[rows] = -hessians[0, 0]
            for i, x in enumerate(matrices):
                gradient[indices[i]] += gradients[i] @ x
                # The hurdle has no cross derivatives with the other predictors.
                is_hurdle = i >= 2 and hurdle_predictor is not None
                for j in range(i if is_hurdle else 0, i + 1):
                    block = (x.T * hessians[i, j]) @ matrices[j]
                    divisor = 2 if i == j else 1
                    half_information[indices[i][:, None], indices[j]] -= block / divisor
        return _LikelihoodSums(value, gradient, half_information, row_curvatures)

    def _iter_predictor_matrices(
        self, row_indices: IntArray | None
    ) -> Iterator[tuple[RowSelection, list[FloatArray]]]:
        """Yield each chunk of rows, with a design matrix for each of `predictor_indices`."""
        for rows, x in iter_matrix_chunks(self.mean_matrix, row_indices):
            shape_matrices = [np.ones((len(x), 1))] * len(self.shape_indices)
            hurdle_matrices = [matrix[rows] for matrix in self.hurdle_matrices]
            yield rows, [x, self.log_sigma_matrix[rows], *shape_matrices, *hurdle_matrices]

    def _select_log_sigma_matrix(self) -> FloatArray:
        """Return the training rows of `log_sigma_matrix`."""
        if self._training_rows is None:
            return self.log_sigma_matrix
        return self.log_sigma_matrix[self._training_rows]


def _compute_max_standard_error(x: MatrixLike, covariance_factor: FloatArray) -> float:
    """Return the largest standard error of `x @ beta`, given a factor of beta's covariance."""
    # The R factor has only as many columns as `x`, which keeps the product small.
    loadings = x @ compute_r_factor(covariance_factor.T).T
    return float(np.linalg.norm(loadings, axis=1).max())
