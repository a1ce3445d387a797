"""The priors that a user gives to linear coefficients, and to the errors' degrees of freedom.

The solvers need a normal prior on these parameters, so each has a normal *site* that stands in for
its prior (see `fitting.prior_sites`). Sampling and export use the prior itself.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..distributions.priors import (
    HalfStudentTPrior,
    NormalPrior,
    PriorDistribution,
    ScalePrior,
    StudentTPrior,
)
from ..distributions.student_t import StudentTFamily
from ..utils.typing import FloatArray, IntArray

(_DF_SHAPE,) = StudentTFamily.shapes
MIN_DF = float(_DF_SHAPE.constrain(-math.inf))
_DF_UNIT = _DF_SHAPE.constrain(0.0) - MIN_DF  # The df is MIN_DF + _DF_UNIT * exp(coordinate).


@dataclass(frozen=True)
class CoefficientPrior:
    """One prior, which applies independently to each of some reported coefficients.

    Attributes
    ----------
    key
        The term or the coefficient, as the user named it.
    distribution
        The prior of each coefficient.
    indices
        The coefficients' indices among the unpenalized ones, and their rows in
        `Prior.precision_factor`.
    site_means, site_sds
        Each coefficient's normal site. A normal prior is its own site.
    """

    # How far from the estimate the likelihood's quadratic approximation is trusted.
    max_coordinate_step: ClassVar[float] = math.inf

    key: str
    distribution: PriorDistribution
    indices: IntArray
    site_means: FloatArray
    site_sds: FloatArray

    @property
    def variable_name(self) -> str:
        """The name of the free variable in the PyMC model."""
        return f"beta_{self.key}"

    @property
    def is_normal(self) -> bool:
        """Whether the sites equal the prior."""
        return isinstance(self.distribution, NormalPrior)

    def to_values(self, standardized: Any) -> Any:
        """Return the parameters' values, given their standard scores under the sites."""
        return self.site_means + self.site_sds * standardized

    def to_standardized(self, values: Any) -> Any:
        """Return the standard scores under the sites, for arrays or PyTensor variables."""
        return (values - self.site_means) / self.site_sds

    def compute_coordinate_log_density(self, coordinates: FloatArray) -> FloatArray:
        """Return the log prior density of the coordinate on which the sites are normal."""
        return self.distribution.compute_log_density(coordinates)

    def compute_coordinate_quantiles(self, probabilities: FloatArray) -> FloatArray:
        """Return the prior quantiles of that coordinate."""
        return self.distribution.compute_quantiles(probabilities)


@dataclass(frozen=True)
class DegreesOfFreedomPrior(CoefficientPrior):
    """The prior of df, whose site is on its unconstrained coordinate."""

    max_coordinate_step = 4.0
    distribution: "TruncatedPrior"

    @property
    def variable_name(self) -> str:
        return self.key

    def to_values(self, standardized: Any) -> Any:
        return _DF_SHAPE.constrain(super().to_values(standardized))

    def to_standardized(self, values: Any) -> Any:
        return super().to_standardized(_unconstrain_df(values))

    def compute_coordinate_log_density(self, coordinates: FloatArray) -> FloatArray:
        log_jacobian = math.log(_DF_UNIT) + coordinates
        return (
            self.distribution.compute_log_density(_DF_SHAPE.constrain(coordinates)) + log_jacobian
        )

    def compute_coordinate_quantiles(self, probabilities: FloatArray) -> FloatArray:
        quantiles = self.distribution.compute_quantiles(probabilities)
        coordinates: FloatArray = _unconstrain_df(quantiles.clip(MIN_DF + 1e-9, 1e9))
        return coordinates


@dataclass(frozen=True)
class TruncatedPrior(PriorDistribution):
    """The prior `untruncated`, restricted to the values above `MIN_DF`."""

    family = "Truncated"
    untruncated: ScalePrior

    @property
    def _excluded_probability(self) -> float:
        return self.untruncated.compute_cdf(MIN_DF)

    def compute_log_density(self, x: FloatArray) -> FloatArray:
        return self.untruncated.compute_log_density(x) - math.log1p(-self._excluded_probability)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        excluded = self._excluded_probability
        return self.untruncated.compute_quantiles(excluded + (1 - excluded) * probabilities)

    def to_pymc(self, size: int | None = None) -> Any:
        import pymc as pm

        prior: PriorDistribution = self.untruncated
        if isinstance(prior, HalfStudentTPrior):
            # PyMC has no CDF for it. Truncated above zero, the two distributions are the same.
            prior = StudentTPrior(prior.nu, 0.0, prior.sigma)
        return pm.Truncated.dist(prior.to_pymc(), lower=MIN_DF, size=size)

    def format_description(self, digits: int = 3) -> str:
        return f"{self.untruncated.format_description(digits)}, truncated at {MIN_DF:g}"


def _unconstrain_df(df: Any) -> Any:
    """Return the unconstrained coordinate of `df`, which may be a PyTensor variable."""
    return np.log((df - MIN_DF) / _DF_UNIT)
