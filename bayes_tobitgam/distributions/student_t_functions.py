"""Functions of Student's t distribution that the family and its PyTensor operation both use."""

import math
from typing import Any

import numpy as np

from ..utils.jit import jit_compile
from ..utils.typing import FloatArray

_MAX_FRACTION_TERMS = 200  # The continued fraction usually converges in under 20 terms.


def build_pymc_student_t_log_density(z: Any, df: Any) -> Any:
    """Return the log density at `z` as a PyTensor expression."""
    import pytensor.tensor as pt

    log_constant = pt.gammaln((df + 1) / 2) - pt.gammaln(df / 2) - pt.log(df * math.pi) / 2
    return log_constant - (df + 1) / 2 * pt.log1p(z * z / df)


@jit_compile
def compute_student_t_log_cdf(z: FloatArray, df: FloatArray) -> FloatArray:
    """Return the log CDF at each element of the vector `z`, with the matching element of `df`.

    It evaluates the continued fraction of the incomplete beta function (DLMF 8.17.22). The
    coefficients are cached while `df` is unchanged, which makes it several times as fast as SciPy.
    """
    log_cdf = np.empty(len(z))
    # Index 0 is for the probability between zero and z, and index 1 for the tail beyond z.
    coefficients = np.empty((2, _MAX_FRACTION_TERMS))
    cached_counts = np.zeros(2, np.intp)
    log_constant = 0.0
    for row in range(len(z)):
        nu = df[row]
        z_squared = z[row] * z[row]
        if row == 0 or nu != df[row - 1]:
            cached_counts[0] = 0
            cached_counts[1] = 0
            log_constant = (
                math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2
            )
        if not z_squared < math.inf:
            log_cdf[row] = 0.0 if z[row] > 0 else z[row] * math.inf  # NaN propagates.
            continue

        # Use whichever of the two continued fractions converges faster at z.
        is_tail = int(z_squared * (nu + 5) > 6 * nu)
        if is_tail:
            a = nu / 2
            b = 0.5
            x = nu / (nu + z_squared)
        else:
            a = 0.5
            b = nu / 2
            x = z_squared / (nu + z_squared)

        numerator = 1.0
        previous_numerator = 0.0
        denominator = 1.0
        previous_denominator = 1.0
        error = 1.0
        for n in range(1, _MAX_FRACTION_TERMS):
            if n > cached_counts[is_tail]:
                cached_counts[is_tail] = n
                m = n // 2
                product = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
                coefficients[is_tail, n] = product / ((a + n - 1) * (a + n))
            term = coefficients[is_tail, n] * x
            next_numerator = numerator + term * previous_numerator
            next_denominator = denominator + term * previous_denominator
            previous_numerator = numerator
            previous_denominator = denominator
            numerator = next_numerator
            denominator = next_denominator
            error *= abs(term)
            if error < 1e-15 * abs(numerator * previous_denominator):
                break
            if abs(denominator) < 1e-50:  # Rescale to avoid underflow.
                numerator *= 1e50
                previous_numerator *= 1e50
                denominator *= 1e50
                previous_denominator *= 1e50
                error *= 1e100

        log_density = log_constant - (nu + 1) / 2 * math.log1p(z_squared / nu)
        ratio = z[row] * numerator / denominator
        if not is_tail:
            log_cdf[row] = math.log(0.5 + math.exp(log_density) * ratio)
        elif ratio < 0:
            log_cdf[row] = log_density + math.log(-ratio / nu)
        else:
            log_cdf[row] = math.log1p(-math.exp(log_density) * ratio / nu)
    return log_cdf
