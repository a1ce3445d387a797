"""Normal errors: the family, and scalar functions for use in compiled loops.

The family and its constants are defined in `base`, whose convolutions need them.
"""

import math

from ..utils.jit import jit_compile
from .base import (
    LOG_SQRT_TWO_PI,
    NARROW_INTERVAL_WIDTH,
    NORMAL_FAMILY,
    NORMAL_TAIL_CUTOFF,
    NormalFamily,
)

__all__ = [
    "LOG_SQRT_TWO_PI",
    "NORMAL_FAMILY",
    "NORMAL_TAIL_CUTOFF",
    "NormalFamily",
    "compute_normal_interval",
    "compute_normal_lower_tail",
    "compute_normal_row_derivatives",
]


@jit_compile
def compute_normal_lower_tail(z: float) -> tuple[float, float]:
    """Return the standard normal log CDF at `z` and its derivative, the inverse Mills ratio."""
    log_density = -0.5 * z * z - LOG_SQRT_TWO_PI
    if z > NORMAL_TAIL_CUTOFF:
        probability = 0.5 * math.erfc(-z * math.sqrt(0.5))
        return math.log(probability), math.exp(log_density) / probability
    inverse_mills_ratio = -z
    for numerator in range(8, 0, -1):  # Laplace's continued fraction.
        inverse_mills_ratio = numerator / inverse_mills_ratio - z
    return log_density - math.log(inverse_mills_ratio), inverse_mills_ratio


@jit_compile
def compute_normal_interval(a: float, b: float) -> tuple[float, float, float]:
    """Return the log probability of ``a < z < b``, and each end's density over that probability."""
    # Reflect the interval into the lower tail, where the CDF has full relative precision.
    if a > -b:
        lower = -b
        upper = -a
    else:
        lower = a
        upper = b
    log_probability = compute_normal_lower_tail(upper)[0]
    log_probability += math.log(-math.expm1(compute_normal_lower_tail(lower)[0] - log_probability))
    log_normalizer = log_probability + LOG_SQRT_TWO_PI
    density_ratio_a = math.exp(-0.5 * a * a - log_normalizer)
    density_ratio_b = math.exp(-0.5 * b * b - log_normalizer)
    return log_probability, density_ratio_a, density_ratio_b


@jit_compile
def compute_normal_row_derivatives(
    lo: float, hi: float, mean: float, scale: float
) -> tuple[float, float, float, float, float]:
    """Return a row's log-likelihood, and four derivatives of its likelihood L, each divided by L.

    With m the mean in units of `scale` and s the log scale, they are dL/dm, dL/ds, d2L/dm ds and
    d2L/ds2. The remaining one, d2L/dm2, equals dL/ds.
    """
    a = (lo - mean) / scale
    b = (hi - mean) / scale
    if lo == hi or (b - a) * (1 + abs(a)) < NARROW_INTERVAL_WIDTH:
        z = (a + b) / 2
        log_width = 0.0 if lo == hi else math.log(hi - lo)
        log_likelihood = log_width - math.log(scale) - z * z / 2 - LOG_SQRT_TWO_PI
        return log_likelihood, z, z * z - 1, z * (z * z - 3), z * z * (z * z - 4) + 1
    # An infinite end contributes nothing. It is set to zero to avoid inf * 0.
    if math.isinf(a):
        log_likelihood, density_ratio_b = compute_normal_lower_tail(b)
        density_ratio_a = 0.0
        a = 0.0
    elif math.isinf(b):
        log_likelihood, density_ratio_a = compute_normal_lower_tail(-a)
        density_ratio_b = 0.0
        b = 0.0
    else:
        log_likelihood, density_ratio_a, density_ratio_b = compute_normal_interval(a, b)
    curvature_a = (a * a - 1) * density_ratio_a
    curvature_b = (b * b - 1) * density_ratio_b
    return (
        log_likelihood,
        density_ratio_a - density_ratio_b,
        a * density_ratio_a - b * density_ratio_b,
        curvature_a - curvature_b,
        a * curvature_a - b * curvature_b,
    )
