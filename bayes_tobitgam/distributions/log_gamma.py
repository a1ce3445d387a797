"""Errors under which a log-transformed response has a gamma or a Weibull distribution.

In both, the standardized error is ``sqrt(shape) * (log(G) - E[log(G)])``, where G is a gamma
variable with that shape. For a Weibull response G is exponential, and sigma is a pure scale. For a
gamma response, G is proportional to the response itself, so sigma determines its shape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ..utils.typing import FloatArray
from .base import ErrorFamily
from .log_gamma_functions import (
    MAX_LOG_RATIO,
    build_pymc_log_gamma_density,
    compute_log_gamma_density,
    compute_log_gamma_quantiles,
    compute_log_gamma_tails,
    compute_mean_log_ratio,
    compute_stirling_error,
)

# Beyond this log probability the upper tail is exponential, and a difference of two is imprecise.
_FAR_TAIL_LOG_PROBABILITY = -1e7
# Outside this range of log ratios, the Weibull's log CDF is the log ratio or zero, to 1e-13.
_WEIBULL_CDF_RANGE = (-30.0, 6.0)


class _LogGammaFamily(ErrorFamily):
    """The standardized logarithm of a gamma variable with the given `shape`."""

    shape: Any

    mgf_bound = np.inf

    def compute_log_density(self, z: FloatArray) -> FloatArray:
        return compute_log_gamma_density(self._to_log_ratio(z), self.shape)

    def differentiate_log_density(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        log_ratio = np.minimum(self._to_log_ratio(z), MAX_LOG_RATIO)
        return -np.sqrt(self.shape) * np.expm1(log_ratio), -np.exp(log_ratio)

    def compute_log_tail_moment(self, z: FloatArray) -> FloatArray:
        # The mean is zero, so either tail gives the integral. In the nearer one, z has one sign.
        finite_z = np.where(np.isinf(z), 0.0, z)
        a = np.where(finite_z > 0, finite_z, -np.inf)
        b = np.where(finite_z > 0, np.inf, finite_z)
        log_probability = self.compute_log_probability(a, b)
        with np.errstate(over="ignore", invalid="ignore"):
            tail_mean = self.compute_expectation(np.abs, a, b, log_probability)
        tail_mean = np.where(log_probability < _FAR_TAIL_LOG_PROBABILITY, abs(finite_z), tail_mean)
        return np.where(np.isinf(z), -np.inf, log_probability + np.log(tail_mean))

    def sample_errors(self, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
        # G is a gamma variable with shape + 1, times a power of a uniform one. This cannot be zero.
        log_ratio = np.log(rng.gamma(self.shape + 1, size=shape) / self.shape)
        return self._from_log_ratio(log_ratio - rng.exponential(size=shape) / self.shape)

    def compute_variance(self) -> Any:
        return self.shape * special.polygamma(1, self.shape)

    def compute_log_mgf(self, t: FloatArray) -> FloatArray:
        power = t * np.sqrt(self.shape)  # exp(t z) is proportional to this power of G.
        tilted_shape = self.shape + power
        return (
            (tilted_shape - 0.5) * np.log1p(power / self.shape)
            - power * (1 + compute_mean_log_ratio(self.shape))
            + compute_stirling_error(tilted_shape)
            - compute_stirling_error(self.shape)
        )

    def compute_truncated_log_mgf(
        self, t: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        """Return the closed form: exponential tilting by ``exp(t z)`` increases G's shape."""
        if np.isinf(a).all() and np.isinf(b).all():
            return self.compute_log_mgf(t)
        tilted = GammaFamily(self.shape + t * np.sqrt(self.shape))
        shift = np.log(tilted.shape / self.shape)
        tilted_log_probability = tilted.compute_log_probability(
            tilted._from_log_ratio(self._to_log_ratio(a) - shift),
            tilted._from_log_ratio(self._to_log_ratio(b) - shift),
        )
        log_mgf = self.compute_log_mgf(t) + (tilted_log_probability - log_probability)
        is_far = (a > 0) & (log_probability < _FAR_TAIL_LOG_PROBABILITY)
        decay_rate = -self.differentiate_log_density(np.where(is_far, a, 1e3))[0]
        return np.where(is_far, t * (a + 1 / decay_rate), log_mgf)

    def _to_log_ratio(self, z: Any) -> Any:
        """Return ``log(G / shape)`` for the standardized error `z`, which may be a tensor."""
        return z / self.shape**0.5 + compute_mean_log_ratio(self.shape)

    def _from_log_ratio(self, log_ratio: FloatArray) -> FloatArray:
        """Return the standardized error at which ``log(G / shape)`` is `log_ratio`."""
        return np.sqrt(self.shape) * (log_ratio - compute_mean_log_ratio(self.shape))


@dataclass(frozen=True)
class GammaFamily(_LogGammaFamily):
    """The errors of a gamma response. In natural logs, sigma is its coefficient of variation.

    Attributes
    ----------
    shape
        The gamma's shape, for each row or for all of them. `FamilySpec` gives its value at a sigma
        of 1, and `bind_log_sigma` its value at any other.
    """

    shape: Any

    title = "Gamma"
    response_shape_exponent = 2
    is_sigma_dependent = True

    def bind_log_sigma(self, log_sigma: Any) -> "GammaFamily":
        return GammaFamily(self.shape * np.exp(-self.response_shape_exponent * log_sigma))

    def select_rows(self, rows: Any) -> "GammaFamily":
        if np.ndim(self.shape) == 0 or self.shape.shape[-1] == 1:
            return self
        return GammaFamily(self.shape[..., rows])

    def compute_log_tail(self, z: FloatArray, side: Any) -> FloatArray:
        return self._apply_to_elements(compute_log_gamma_tails, self._to_log_ratio(z), side)

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        return self.compute_log_tail(z, 1.0)

    def compute_log_sf(self, z: FloatArray) -> FloatArray:
        return self.compute_log_tail(z, -1.0)

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        log_tail = special.log_ndtr(-np.abs(score))
        side = np.where(score > 0, -1.0, 1.0)
        log_ratio = self._apply_to_elements(compute_log_gamma_quantiles, log_tail, side)
        return self._from_log_ratio(log_ratio)

    def build_pymc_log_density(self, z: Any) -> Any:
        return build_pymc_log_gamma_density(self._to_log_ratio(z), self.shape)

    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        """Return the log tail probability through `LogGammaTailOp`.

        PyTensor's incomplete gamma functions underflow in the tails, and have slow gradients.
        """
        import pytensor.tensor as pt

        from .log_gamma_op import LogGammaTailOp

        arrays = pt.broadcast_arrays(self._to_log_ratio(z), self.shape, pt.as_tensor(side))
        return LogGammaTailOp()(*(array.ravel() for array in arrays)).reshape(arrays[0].shape)

    def _apply_to_elements(
        self, function: Callable[..., FloatArray], values: FloatArray, side: Any
    ) -> FloatArray:
        """Return a compiled `function` of `values`, `shape` and `side`, broadcast together."""
        arrays = np.broadcast_arrays(values, self.shape, side)
        vectors = (array.astype(np.float64).ravel() for array in arrays)
        return function(*vectors).reshape(arrays[0].shape)


@dataclass(frozen=True)
class WeibullFamily(_LogGammaFamily):
    """The errors of a Weibull response: the minimum extreme value distribution, with mean zero.

    In natural logs, sigma is the reciprocal of the Weibull's shape, like the scale of `survreg`.
    """

    shape = 1.0  # Of G, and not of the response.

    title = "Weibull"
    response_shape_exponent = 1

    def compute_log_density(self, z: FloatArray) -> FloatArray:
        log_ratio = np.minimum(self._to_log_ratio(z), MAX_LOG_RATIO)
        return log_ratio - np.exp(log_ratio)

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        log_ratio = self._to_log_ratio(z)
        log_cdf = np.log(-np.expm1(-np.exp(np.clip(log_ratio, *_WEIBULL_CDF_RANGE))))
        return np.where(log_ratio < _WEIBULL_CDF_RANGE[0], log_ratio, log_cdf)

    def compute_log_sf(self, z: FloatArray) -> FloatArray:
        log_sf = -np.exp(np.minimum(self._to_log_ratio(z), MAX_LOG_RATIO))
        return np.where(z == np.inf, -np.inf, log_sf)

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        # Below a score of -8, the cumulative hazard equals the CDF.
        log_cumulative_hazard = np.log(-special.log_ndtr(-np.maximum(score, -8)))
        log_ratio = np.where(score < -8, special.log_ndtr(score), log_cumulative_hazard)
        return self._from_log_ratio(log_ratio)

    def build_pymc_log_density(self, z: Any) -> Any:
        return self._to_log_ratio(z) + self.build_pymc_log_tail(z, -1.0)

    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        import pytensor.tensor as pt

        log_ratio = self._to_log_ratio(z)
        log_cdf = pt.log1mexp(-pt.exp(pt.clip(log_ratio, *_WEIBULL_CDF_RANGE)))
        log_cdf = pt.switch(pt.lt(log_ratio, _WEIBULL_CDF_RANGE[0]), log_ratio, log_cdf)
        return pt.switch(pt.gt(side, 0), log_cdf, -pt.exp(pt.minimum(log_ratio, MAX_LOG_RATIO)))

    def _to_log_ratio(self, z: Any) -> Any:
        return z - np.euler_gamma
