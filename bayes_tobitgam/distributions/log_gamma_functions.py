"""Functions of the logarithm of a gamma variable, for its families and their PyTensor operation.

Throughout, G is a gamma variable with the given `shape` and unit scale, and `log_ratio` is
``log(G / shape)``. In that variable nothing underflows at a small shape or cancels at a large one.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from ..utils.jit import jit_compile
from ..utils.typing import FloatArray
from .base import LOG_SQRT_TWO_PI
from .normal import compute_normal_lower_tail

MAX_LOG_RATIO = 300.0  # The log density is constant above this, so that nothing overflows.
_MIN_STIRLING_SHAPE = 1e3  # Above this shape, one term of Stirling's series has an error of 3e-12.
_MIN_NORMAL_SHAPE = 1e8  # Above this shape, the skewness is below 1e-4 and the tails are normal.
_MAX_TERM_COUNT = 200_000  # The series needs at most about 9 * sqrt(shape) terms.
_MAX_NEWTON_ITERATIONS = 100
_DIGAMMA_SHIFT = 6  # After this many steps of the recurrence, the series has an error of 1e-10.


def compute_mean_log_ratio(shape: Any) -> Any:
    """Return ``digamma(shape) - log(shape)``, for an array or a PyTensor variable.

    The asymptotic series (DLMF 5.11.2) avoids the cancellation, and its gradient needs no trigamma.
    """
    shape = np.asarray(shape) if np.isscalar(shape) else shape
    shifted = shape + _DIGAMMA_SHIFT
    square = shifted**-2
    series = square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))
    # One reduction keeps the gradient below the 32 operands that PyTensor 2 can add in Python.
    recurrence = (1 / (shape[..., None] + np.arange(_DIGAMMA_SHIFT))).sum(axis=-1)
    return np.log1p(_DIGAMMA_SHIFT / shape) - 0.5 / shifted - series - recurrence


def compute_stirling_error(shape: Any) -> FloatArray:
    """Return ``log(gamma(shape))`` minus Stirling's approximation to it."""
    approximation = (shape - 0.5) * np.log(shape) - shape + LOG_SQRT_TWO_PI
    difference = special.gammaln(shape) - approximation
    return np.where(shape < _MIN_STIRLING_SHAPE, difference, 1 / (12 * shape))


def compute_log_gamma_density(log_ratio: FloatArray, shape: Any) -> FloatArray:
    """Return the log density of ``sqrt(shape) * log_ratio``."""
    log_ratio = np.minimum(log_ratio, MAX_LOG_RATIO)
    log_constant = compute_stirling_error(shape) + LOG_SQRT_TWO_PI
    return shape * (log_ratio - np.expm1(log_ratio)) - log_constant


def build_pymc_log_gamma_density(log_ratio: Any, shape: Any) -> Any:
    """Return `compute_log_gamma_density` as a PyTensor expression."""
    import pytensor.tensor as pt

    log_ratio = pt.minimum(log_ratio, MAX_LOG_RATIO)
    log_constant = pt.switch(
        pt.lt(shape, _MIN_STIRLING_SHAPE),
        pt.gammaln(shape) - (shape - 0.5) * pt.log(shape) + shape,
        LOG_SQRT_TWO_PI + 1 / (12 * shape),
    )
    return shape * (log_ratio - pt.expm1(log_ratio)) - log_constant


@jit_compile
def compute_log_gamma_tails(
    log_ratio: FloatArray, shape: FloatArray, side: FloatArray
) -> FloatArray:
    """Return the log probability below each `log_ratio` where `side` is 1, and above it where -1.

    The arguments are vectors of one length.
    """
    log_tails = np.empty(len(log_ratio))
    for row in range(len(log_ratio)):
        log_tails[row] = _compute_log_tail(log_ratio[row], shape[row], side[row])[0]
    return log_tails


@jit_compile
def compute_log_gamma_quantiles(
    log_tail: FloatArray, shape: FloatArray, side: FloatArray
) -> FloatArray:
    """Return the `log_ratio` at which `compute_log_gamma_tails` equals `log_tail`.

    Both log tails are concave, so Newton's method converges monotonically from a bound that lies
    beyond the quantile.
    """
    quantiles = np.empty(len(log_tail))
    for row in range(len(log_tail)):
        k = shape[row]
        target = log_tail[row]
        if not target > -math.inf:
            quantiles[row] = side[row] * target  # NaN propagates.
            continue
        deviation = math.sqrt(-2 * target / k)  # From Chernoff's bound on either tail.
        if side[row] < 0:
            log_ratio = math.log1p(deviation - target / k)
        else:
            log_ratio = (target + math.lgamma(k + 1)) / k - math.log(k)
            if deviation < 1:
                log_ratio = max(log_ratio, math.log1p(-deviation))
        for _ in range(_MAX_NEWTON_ITERATIONS):
            value, log_density = _compute_log_tail(log_ratio, k, side[row])
            step = side[row] * (value - target) * math.exp(value - log_density)
            log_ratio -= step
            if not abs(value - target) > 1e-8 * (1 - target):
                break
        quantiles[row] = log_ratio
    return quantiles


@jit_compile
def _compute_log_tail(log_ratio: float, shape: float, side: float) -> tuple[float, float]:
    """Return the log tail probability on `side` of `log_ratio`, and the log density there."""
    if math.isnan(log_ratio) or not 0 < shape < math.inf:
        return math.nan, math.nan
    if math.isinf(log_ratio):
        return (0.0 if side * log_ratio > 0 else -math.inf), -math.inf
    log_ratio = min(log_ratio, MAX_LOG_RATIO)
    half_deviance = shape * (math.expm1(log_ratio) - log_ratio)
    if shape < _MIN_STIRLING_SHAPE:
        log_density = shape * (math.log(shape) - 1) - math.lgamma(shape) - half_deviance
    else:
        log_density = 0.5 * math.log(shape) - LOG_SQRT_TWO_PI - 1 / (12 * shape) - half_deviance
    if shape > _MIN_NORMAL_SHAPE:
        signed_root = math.copysign(math.sqrt(2 * half_deviance), log_ratio)
        return compute_normal_lower_tail(side * signed_root)[0], log_density

    x = shape * math.exp(log_ratio)
    is_lower = x < shape + 1
    ratio = _sum_lower_series(x, shape) if is_lower else _evaluate_upper_fraction(x, shape)
    log_tail = min(log_density + math.log(ratio), -1e-300)
    if is_lower == (side > 0):
        return log_tail, log_density
    return math.log(-math.expm1(log_tail)), log_density


@jit_compile
def _sum_lower_series(x: float, shape: float) -> float:
    """Return ``P(G < x)`` over the density of ``log(G)``, by its power series (DLMF 8.7.1)."""
    term = 1 / shape
    total = term
    for n in range(1, _MAX_TERM_COUNT):
        term *= x / (shape + n)
        total += term
        if term < 1e-16 * total:
            break
    return total


@jit_compile
def _evaluate_upper_fraction(x: float, shape: float) -> float:
    """Return ``P(G > x)`` over the density of ``log(G)``, by Legendre's continued fraction.

    The fraction is summed as the series of the differences between its convergents.
    """
    denominator = x + 1 - shape
    denominator_ratio = 1 / denominator
    difference = denominator_ratio
    total = difference
    for n in range(1, _MAX_TERM_COUNT):
        denominator += 2
        scaled_numerator = n * (shape - n) * denominator_ratio
        denominator_ratio = 1 / (denominator + scaled_numerator)
        difference *= -scaled_numerator * denominator_ratio
        total += difference
        if abs(difference) < 1e-16 * total:
            break
    return total
