"""Vectorized root finding for increasing functions."""

from collections.abc import Callable

import numpy as np

from .typing import FloatArray

_MAX_ITERATIONS = 120  # A smooth function needs about six. A discontinuity needs bisection.
_LAST_UNRESTRICTED_ITERATION = 8  # After it, each secant step must be at most half the previous.
_TOLERANCE = 1e-10  # Relative to `x_scale`.


def find_increasing_root(
    function: Callable[[FloatArray], FloatArray], start: FloatArray, x_scale: FloatArray
) -> FloatArray:
    """Return the root of each element of an increasing `function`, searching from `start`.

    The method is the secant method, safeguarded by bisection. `x_scale` is the distance over which
    the function increases by about 1.
    """
    x, value = np.broadcast_arrays(start, function(start))
    upper = np.full_like(value, np.inf)
    lower = -upper
    max_secant_step = upper
    max_step = 4 * x_scale
    step = -value * x_scale
    with np.errstate(all="ignore"):
        for iteration in range(_MAX_ITERATIONS):
            lower = np.where(value < 0, x, lower)
            upper = np.where(value > 0, x, upper)
            step = np.where(step * value < 0, step, -np.sign(value) * max_step)
            step = step.clip(-max_step, max_step)
            # Bisect if the secant step leaves the bracket, or is shrinking too slowly.
            is_rejected = (x + step < lower) | (x + step > upper) | (np.abs(step) > max_secant_step)
            step = np.where(is_rejected & np.isfinite(upper - lower), (lower + upper) / 2 - x, step)
            is_active = np.abs(step) > np.maximum(_TOLERANCE * x_scale, 1e-15 * np.abs(x))
            if not is_active.any():
                break
            x = np.where(is_active, x + step, x)
            new_value = function(x)
            max_step = 2 * max_step
            if iteration > _LAST_UNRESTRICTED_ITERATION:
                max_secant_step = np.abs(step) / 2
            step = np.where(is_active, step * new_value / (value - new_value), 0.0)
            value = np.where(is_active, new_value, 0.0)
    return x
