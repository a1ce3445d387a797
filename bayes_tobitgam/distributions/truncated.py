"""The error distribution of truncated regression and of hurdle models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from ..utils.typing import FloatArray
from .base import ErrorDistribution, build_pymc_log_probability, compute_truncated_normal_scores
from .normal import NORMAL_FAMILY

NO_HURDLE_PROBIT = 40.0  # With this probit, every row passes the hurdle.


@dataclass(frozen=True)
class TruncatedHurdleNormal(ErrorDistribution):
    """A truncated standard normal, with a point mass at -inf for not passing a hurdle.

    Its moments are conditional on passing the hurdle.

    Attributes
    ----------
    lower, upper
        The standardized truncation bounds. In the ``build_pymc_`` methods they must be finite,
        however distant.
    hurdle
        The probit of the probability of passing the hurdle.
    """

    lower: Any
    upper: Any
    hurdle: Any = NO_HURDLE_PROBIT

    def compute_log_density(self, z: FloatArray) -> FloatArray:
        return NORMAL_FAMILY.compute_log_density(z) + self._compute_log_factor()

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        log_continuous_part = self._intersect_interval(-np.inf, z)[2] + self._compute_log_factor()
        log_cdf = np.logaddexp(log_ndtr(-self.hurdle), log_continuous_part).clip(max=0)
        return np.where(z > -np.inf, log_cdf, -np.inf)

    def compute_log_sf(self, z: FloatArray) -> FloatArray:
        log_sf = self._intersect_interval(z, np.inf)[2] + self._compute_log_factor()
        return np.where(z > -np.inf, log_sf, 0.0).clip(max=0)

    def compute_log_tail_moment(self, z: FloatArray) -> FloatArray:
        return self.compute_log_density(np.clip(z, self.lower, self.upper))

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        conditional_log_sf = log_ndtr(-score) - log_ndtr(self.hurdle)
        with np.errstate(divide="ignore"):
            log_levels = np.log1p(-np.exp(conditional_log_sf.clip(max=0)))
            z = compute_truncated_normal_scores(self.lower, self.upper, log_levels, NORMAL_FAMILY)
        passes_hurdle = (conditional_log_sf < 0) | (self.hurdle >= NO_HURDLE_PROBIT)
        return np.where(passes_hurdle, z.clip(self.lower, self.upper), -np.inf)

    def compute_variance(self) -> float:
        return np.inf

    def compute_truncated_log_mgf(
        self, t: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        return NORMAL_FAMILY.compute_truncated_log_mgf(t, *self._intersect_interval(a, b))

    def compute_second_moment(
        self, shift: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        return NORMAL_FAMILY.compute_second_moment(shift, *self._intersect_interval(a, b))

    def compute_expectation(
        self, function: Callable[..., Any], a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        return NORMAL_FAMILY.compute_expectation(function, *self._intersect_interval(a, b))

    def select_rows(self, rows: Any) -> ErrorDistribution:
        return TruncatedHurdleNormal(
            lower=_select_parameter_rows(self.lower, rows),
            upper=_select_parameter_rows(self.upper, rows),
            hurdle=_select_parameter_rows(self.hurdle, rows),
        )

    def build_pymc_log_density(self, z: Any) -> Any:
        """Return `compute_log_density` as a PyTensor expression."""
        return NORMAL_FAMILY.compute_log_density(z) + self._build_pymc_log_factor()

    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        """Return `compute_log_tail` as a PyTensor expression."""
        import pytensor.tensor as pt

        log_sf = (
            build_pymc_log_probability(NORMAL_FAMILY, pt.maximum(z, self.lower), self.upper)
            + self._build_pymc_log_factor()
        )
        return pt.switch(pt.gt(side, 0), pt.log1mexp(pt.minimum(log_sf, -1e-200)), log_sf)

    def _compute_log_factor(self) -> FloatArray:
        """Return the log ratio of the density to the standard normal's, between the bounds."""
        return log_ndtr(self.hurdle) - NORMAL_FAMILY.compute_log_probability(self.lower, self.upper)

    def _build_pymc_log_factor(self) -> Any:
        """Return `_compute_log_factor` as a PyTensor expression."""
        log_pass_probability = NORMAL_FAMILY.build_pymc_log_tail(self.hurdle, 1.0)
        log_normalizer = build_pymc_log_probability(NORMAL_FAMILY, self.lower, self.upper)
        return log_pass_probability - log_normalizer

    def _intersect_interval(self, a: Any, b: Any) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return `a` and `b` limited to the bounds, and the normal log probability between them."""
        a = np.maximum(a, self.lower)
        b = np.minimum(b, self.upper)
        with np.errstate(all="ignore"):
            return a, b, np.where(a < b, NORMAL_FAMILY.compute_log_probability(a, b), -np.inf)


def _select_parameter_rows(parameter: Any, rows: Any) -> Any:
    """Return a parameter's values for the selected rows, or the parameter if it is a scalar."""
    return parameter[..., rows] if np.ndim(parameter) else parameter
