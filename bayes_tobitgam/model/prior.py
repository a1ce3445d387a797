"""The model's prior as arrays, on the transformed scale of the response, with its log density."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..distributions.priors import (
    STANDARD_NORMAL_PRIOR,
    FlatPrior,
    PriorDistribution,
    ScalePrior,
    ScalePriorVector,
    StudentTPrior,
)
from ..utils.typing import BoolArray, FloatArray, IntArray
from .coefficient_priors import CoefficientPrior, DegreesOfFreedomPrior
from .layout import LOG_SIGMA_INDEX, ParameterLayout

_FLAT_PRIOR = FlatPrior()
_EMPTY_SCALE_PRIOR = ScalePriorVector((), {})
_NORMAL_DF = 1e15  # To double precision, a Student-t with these degrees of freedom is normal.


@dataclass(frozen=True)
class ParametricPenalty:
    """A penalty whose relative precisions depend on estimated parameters.

    Attributes
    ----------
    coefficient_indices
        The coefficients to which it applies.
    scale_indices
        The elements of tau that are its parameters.
    relative_precision
        Maps those parameters to a multiplier of each coefficient's precision. It must also accept
        PyTensor variables.
    """

    coefficient_indices: IntArray
    scale_indices: IntArray
    relative_precision: Callable[..., Any]


@dataclass(frozen=True)
class Prior:
    """The joint prior of the coefficients and the variance parameters.

    Attributes
    ----------
    scale_indices
        For each coefficient, the index of its scale in tau, or -1 if it is unpenalized. A penalized
        coefficient is normal with mean zero and that scale, as modified by a parametric penalty.
    precision_factor, whitened_mean
        For the unpenalized coefficients b, ``precision_factor @ b - whitened_mean`` is standard
        normal. If the prior on sigma is flat, so is that on all of b except the shape parameters.
        In a row of `coefficient_priors`, this is the normal site, and not the prior itself.
    response_center, response_scale
        A location and a scale that standardize the response to order one.
    fully_penalized_scales
        The indices of the scales whose terms have no unpenalized part, so that their confidence
        bands depend on the penalized coefficients alone.
    parametric_penalties
        The penalties whose relative precisions depend on estimated parameters.
    sigma, tau, correlation, share, range
        The priors of the parameter blocks with those names. That of a block which the model lacks
        is never read. That of `range` is on its logarithm, unless it is a `ScalePrior`.
    coefficient_priors
        The priors that the user gave to unpenalized coefficients, and to df.
    site_log_normalizer
        What a log marginal likelihood gains when those priors replace their unnormalized sites. It
        is not saved.
    time_unit
        The factor that converts the AR term's range to the unit in which it is reported. A
        `ScalePrior` on the range is in that unit.
    """

    scale_indices: IntArray
    precision_factor: FloatArray
    whitened_mean: FloatArray
    response_center: float
    response_scale: float
    fully_penalized_scales: IntArray
    parametric_penalties: tuple[ParametricPenalty, ...] = ()
    sigma: ScalePrior | FlatPrior = _FLAT_PRIOR
    tau: ScalePriorVector = _EMPTY_SCALE_PRIOR
    correlation: PriorDistribution = _FLAT_PRIOR
    share: PriorDistribution = _FLAT_PRIOR
    range: PriorDistribution = STANDARD_NORMAL_PRIOR
    coefficient_priors: tuple[CoefficientPrior, ...] = ()
    site_log_normalizer: float = 0.0
    time_unit: float = 1.0

    @classmethod
    def build_flat(
        cls, layout: ParameterLayout, response_center: float = 0.0, response_scale: float = 1.0
    ) -> "Prior":
        """Return a prior with no penalty, which is flat in all but the shape parameters."""
        coefficient_count = layout.dense_coefficients.stop
        precision_factor = build_shape_precision_factor(layout, coefficient_count)
        return cls(
            scale_indices=np.full(coefficient_count, -1),
            precision_factor=precision_factor,
            whitened_mean=np.zeros(len(precision_factor)),
            response_center=response_center,
            response_scale=response_scale,
            fully_penalized_scales=np.empty(0, np.intp),
        )

    @cached_property
    def is_unpenalized(self) -> BoolArray:
        """Whether each coefficient is unpenalized."""
        return self.scale_indices < 0

    @property
    def is_flat(self) -> bool:
        """Whether the prior is flat on log sigma and the unpenalized coefficients."""
        return isinstance(self.sigma, FlatPrior)

    @property
    def scale_count(self) -> int:
        """The number of penalty scales and parameters: the elements of tau."""
        return len(self.tau.elements)

    @property
    def median_log_range(self) -> float:
        """The prior median of the log of the AR term's range, in the unit of the encoded times."""
        median = float(self.range.compute_quantiles(np.array(0.5)))
        return math.log(median / self.time_unit) if isinstance(self.range, ScalePrior) else median

    @property
    def df_prior(self) -> DegreesOfFreedomPrior | None:
        """The prior that the user gave to df, or None."""
        priors = self.coefficient_priors
        return next((prior for prior in priors if isinstance(prior, DegreesOfFreedomPrior)), None)

    def move_sites(self, rows: IntArray, means: FloatArray, sds: FloatArray) -> "Prior":
        """Return a copy with new sites in `rows`, given in standard scores under the old ones."""
        shifts = np.zeros(len(self.whitened_mean))
        shifts[rows] = means
        scales = np.ones(len(shifts))
        scales[rows] = sds
        coefficient_priors = tuple(
            replace(
                prior,
                site_means=prior.site_means + prior.site_sds * shifts[prior.indices],
                site_sds=prior.site_sds * scales[prior.indices],
            )
            for prior in self.coefficient_priors
        )
        return replace(
            self,
            precision_factor=self.precision_factor / scales[:, None],
            whitened_mean=(self.whitened_mean + shifts) / scales,
            coefficient_priors=coefficient_priors,
        )

    def build_student_t_rows(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return a factor, a mean and `df` that give the unpenalized coefficients' exact prior.

        Each element of ``factor @ b - mean`` is Student-t with `df` degrees of freedom. The row of
        a `df_prior` is zero, since that prior is of another family.
        """
        factor = self.precision_factor.copy()
        mean = self.whitened_mean.copy()
        df = np.full(len(mean), _NORMAL_DF)
        for prior in self.coefficient_priors:
            rows = prior.indices
            distribution = prior.distribution
            if isinstance(distribution, StudentTPrior):
                ratios = prior.site_sds / distribution.sigma
                factor[rows] *= ratios[:, None]
                mean[rows] *= ratios
                mean[rows] += (distribution.mu - prior.site_means) / distribution.sigma
                df[rows] = distribution.nu
            elif not prior.is_normal:
                factor[rows] = 0.0
                mean[rows] = 0.0
        return factor, mean, df

    def compute_relative_precision(self, tau: Any) -> Any:
        """Return each coefficient's multiplier from the parametric penalties, along the last axis.

        `tau` may be a PyTensor variable, so a matrix product replaces assignment by index.
        """
        coefficient_count = len(self.scale_indices)
        multipliers = np.ones(coefficient_count)
        for penalty in self.parametric_penalties:
            values = penalty.relative_precision(*(tau[..., j, None] for j in penalty.scale_indices))
            selection_matrix = penalty.coefficient_indices[:, None] == range(coefficient_count)
            multipliers = (values - 1) @ selection_matrix + multipliers
        return multipliers

    def compute_precisions(self, variances: FloatArray) -> FloatArray:
        """Return each coefficient's prior precision, or zero if it is unpenalized."""
        precisions = np.append(1 / variances, 0.0)[self.scale_indices]
        return precisions * self.compute_relative_precision(variances**0.5)

    def compute_penalized_sd(self, tau: Any) -> Any:
        """Return each penalized coefficient's prior standard deviation, along the last axis."""
        penalized_indices = np.flatnonzero(~self.is_unpenalized)
        scales = tau[..., self.scale_indices[penalized_indices]]
        return scales / self.compute_relative_precision(tau)[..., penalized_indices] ** 0.5

    def compute_scale_edf(self, edf: FloatArray, variances: FloatArray) -> FloatArray:
        """Return the effective degrees of freedom of each scale, given each coefficient's.

        A user's prior adds those of a conjugate prior that has its curvature at `variances`.
        """
        totals = np.bincount(self.scale_indices + 1, weights=edf, minlength=self.scale_count + 1)
        scale_edf = totals[1:].astype(np.float64)
        for penalty in self.parametric_penalties:
            scale_edf[penalty.scale_indices] = edf[penalty.coefficient_indices].sum()
        if self.tau.user_keys:
            indices = list(self.tau.user_keys)
            scale_edf[indices] += 2 * self.evaluate_scales(np.log(variances))[2][indices]
        return scale_edf

    def compute_standardization(self, layout: ParameterLayout) -> tuple[FloatArray, FloatArray]:
        """Return the shift and the matrix that undo the unpenalized coefficients' standardization.

        Those coefficients equal ``shift + matrix @ standardized``.
        """
        if self.is_flat:
            indices = np.flatnonzero(self.is_unpenalized)
            scales = np.where(indices < layout.mean_count, self.response_scale, 1.0)
            is_intercept = indices == 0
            return self.response_center * is_intercept, np.diag(scales)
        matrix = np.linalg.inv(self.precision_factor).astype(np.float64)
        return matrix @ self.whitened_mean, matrix

    def evaluate_unpenalized(self, values: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        """Return the log prior of the unpenalized coefficients and sigma, with its derivatives.

        `values` contains those coefficients, followed by log sigma. The results are the log
        density, its gradient, and a factor F of the information matrix ``F.T @ F``.
        """
        residuals = self.precision_factor @ values[:LOG_SIGMA_INDEX] - self.whitened_mean
        log_density = -0.5 * float(residuals @ residuals)
        gradient = np.append(-residuals @ self.precision_factor, 0.0)
        factor = np.zeros((len(residuals) + 1, len(values)))
        factor[:LOG_SIGMA_INDEX, :LOG_SIGMA_INDEX] = self.precision_factor
        if isinstance(self.sigma, ScalePrior):
            kernel = self.sigma.density_kernel
            log_sigma = values[LOG_SIGMA_INDEX]
            log_density += float(kernel.compute_log_density(log_sigma))
            gradient[LOG_SIGMA_INDEX], hessian = kernel.compute_derivatives(log_sigma)
            factor[LOG_SIGMA_INDEX, LOG_SIGMA_INDEX] = np.sqrt(-hessian)
        return log_density, gradient, factor

    def evaluate_scales(self, log_variances: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        """Return the log prior of tau, and minus its first two derivatives in each log(tau**2)."""
        kernel = self.tau.density_kernel
        log_tau = 0.5 * log_variances
        gradient, hessian = kernel.compute_derivatives(log_tau)
        return float(kernel.compute_log_density(log_tau).sum()), -0.5 * gradient, -0.25 * hessian


def build_shape_precision_factor(layout: ParameterLayout, unpenalized_count: int) -> FloatArray:
    """Return the rows of `Prior.precision_factor` for the error family's shape parameters.

    They are the last of the `unpenalized_count` unpenalized coefficients.
    """
    prior_sds = np.array([shape.prior_sd for shape in layout.family_spec.estimated_shapes])
    shape_count = len(prior_sds)
    selection_matrix = np.eye(shape_count, unpenalized_count, k=unpenalized_count - shape_count)
    return selection_matrix / prior_sds[:, None]
