"""The B-spline basis of one covariate (the paper's equation 4), and its roughness penalty.

A basis is stored as a cubic in each interval between breakpoints:
`polynomials[interval, power, function]` is the coefficient of `u**power`, where the position `u`
runs from 0 to 1 within the interval. The loops over rows are compiled.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...utils.jit import jit_compile
from ...utils.typing import BoolArray, FloatArray

KNOT_PLACEMENTS = ("quantile", "uniform")

# A covariate counts as skewed if its 10% and 90% quantiles' distances from the median differ by
# more than this ratio. Samples from a symmetric distribution seldom do.
_MAX_SYMMETRIC_TAIL_RATIO = 1.5
_MIN_VALUES_FOR_SKEWNESS = 10
# The smallest argument of the shifted logarithm, as a fraction of the distance from the minimum
# to the median. It keeps the logarithm of the minimum near those of the other values.
_MIN_LOG_SHIFT_FRACTION = 0.02


@dataclass(frozen=True)
class BSplineBasis:
    """The B-splines of one covariate.

    `breakpoints` are the boundary and interior knots. For a cyclic spline they span one period.
    """

    breakpoints: FloatArray
    degree: int
    is_cyclic: bool = False

    @classmethod
    def from_unique_values(
        cls, unique_values: FloatArray, kappa: int, knot_placement: str, period: float | None
    ) -> "BSplineBasis":
        """Return a basis of `kappa` functions for sorted unique values, or phases if cyclic."""
        if period:
            degree = 3
            breakpoint_count = kappa + 1
            unique_values = np.append(unique_values, unique_values[0] + period)
        else:
            degree = min(3, kappa - 1)
            breakpoint_count = kappa - degree + 1
        breakpoints: FloatArray
        if knot_placement == "uniform":
            breakpoints = np.linspace(unique_values[0], unique_values[-1], breakpoint_count)
        else:
            breakpoints = compute_quantile_knots(unique_values, breakpoint_count)
        return cls(breakpoints, degree, is_cyclic=bool(period))

    @property
    def kappa(self) -> int:
        """The basis dimension."""
        interval_count = len(self.breakpoints) - 1
        return interval_count if self.is_cyclic else interval_count + self.degree

    @property
    def domain(self) -> tuple[float, float]:
        """The fitted range, or one cycle that starts at a multiple of the period."""
        lower = self.breakpoints[0]
        upper = self.breakpoints[-1]
        start = lower
        if self.is_cyclic:
            period = upper - lower
            start = np.floor(lower / period + 1e-9) * period
        return start, upper + (start - lower)

    @cached_property
    def polynomials(self) -> FloatArray:
        """The basis functions as piecewise polynomials."""
        return compute_spline_polynomials(self.breakpoints, self.degree, self.is_cyclic, self.kappa)

    def evaluate_basis(
        self, x: FloatArray, derivative: int = 0, polynomials: FloatArray | None = None
    ) -> FloatArray:
        """Return the basis functions, or their derivative, at `x`.

        Outside the fitted range they are extended linearly, or periodically if cyclic. Pass
        `polynomials` to evaluate linear combinations of the basis functions instead.
        """
        if polynomials is None:
            polynomials = self.polynomials
        values = np.empty((len(x), polynomials.shape[2]))
        evaluate_spline_polynomials(
            self.breakpoints, self.is_cyclic, polynomials, x, derivative, values, 0
        )
        return values

    def compute_gram(self, x: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the Gram matrix: the weighted mean over `x` of each product of two functions."""
        return compute_spline_gram(self.breakpoints, self.is_cyclic, self.polynomials, x, weights)

    def build_null_space_basis(self) -> FloatArray:
        """Return the B-spline coefficients of a constant and, unless cyclic, of a line."""
        if self.is_cyclic:
            return np.ones((self.kappa, 1))
        # A line's coefficients are proportional to running means of the knots (Greville sites).
        knot_indices = np.arange(1 - self.degree, self.kappa).clip(0, len(self.breakpoints) - 1)
        width = self.breakpoints[-1] - self.breakpoints[0]
        scaled_knots = (self.breakpoints[knot_indices] - self.breakpoints[0]) / width
        line = np.convolve(scaled_knots, np.ones(self.degree), "valid")
        return np.column_stack([np.ones(self.kappa), line])

    def split_by_penalty(
        self, gram: FloatArray, unique_values: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the B-spline coefficients of the penalty's null space and of a penalized basis.

        The null space is a constant and, unless cyclic, a line. The two bases are orthogonal over
        the fitted rows, whose Gram matrix is `gram`. In the penalized basis, the integrated
        squared second derivative is proportional to the coefficients' sum of squares, and the
        columns are sorted by decreasing variance.
        """
        null_basis = self.build_null_space_basis()
        for line in null_basis.T[1:]:  # Center and scale the line in place.
            line -= gram.sum(axis=0) @ line
            line /= np.sqrt(line @ gram @ line)
        penalty_rank = self.kappa - null_basis.shape[1]
        if not penalty_rank:
            return null_basis, np.empty((self.kappa, 0))
        _, singular_values, right_vectors = np.linalg.svd(
            self._build_penalty_factor(unique_values), full_matrices=False
        )
        penalized_basis = right_vectors[:penalty_rank].T / singular_values[:penalty_rank]
        penalized_basis -= null_basis @ (null_basis.T @ gram @ penalized_basis)
        variances, rotation = np.linalg.eigh(penalized_basis.T @ gram @ penalized_basis)
        penalized_basis = penalized_basis @ rotation[:, ::-1] / np.sqrt(variances.sum())
        # Fix each eigenvector's arbitrary sign, so that it does not depend on rounding error.
        signs = np.where(np.arange(1, self.kappa + 1) ** 2 @ penalized_basis < 0, -1, 1)
        return null_basis, penalized_basis * signs

    def _build_penalty_factor(self, unique_values: FloatArray) -> FloatArray:
        """Return D, such that ``|D @ b|**2`` is proportional to the roughness of the spline `b`.

        Its rows are weighted second derivatives at the two Gauss-Legendre nodes of each interval.
        A line has no curvature whatever the intervals' lengths, so they are measured on a scale
        that reduces the covariate's skewness.
        """
        nodes = 0.5 + np.array([[-0.5], [0.5]]) / np.sqrt(3)
        breakpoints = self.breakpoints
        if not self.is_cyclic:
            breakpoints = _reduce_skewness(breakpoints, unique_values)
        lengths = np.diff(breakpoints)[:, None] / (breakpoints[-1] - breakpoints[0])
        curvatures = 2 * self.polynomials[:, 2] + 6 * nodes[:, :, None] * self.polynomials[:, 3]
        weighted_curvatures: FloatArray = curvatures / lengths**1.5
        return weighted_curvatures.reshape(-1, self.kappa)


def compute_phases(x: FloatArray, period: float) -> FloatArray:
    """Return `x` modulo `period`, rounded so that equal phases of two cycles compare equal."""
    return np.round(x / period, 9) % 1.0 * period


def is_outside_range(x: FloatArray, lower: float, upper: float) -> BoolArray:
    """Return whether each value is outside `[lower, upper]` by more than rounding error."""
    tolerance = 1e-9 * (upper - lower)
    return (x < lower - tolerance) | (x > upper + tolerance)


def _reduce_skewness(x: FloatArray, unique_values: FloatArray) -> FloatArray:
    """Return `x` on a shifted log scale if the sorted `unique_values` are skewed, or else `x`."""
    if len(unique_values) < _MIN_VALUES_FOR_SKEWNESS:
        return x
    last_index = len(unique_values) - 1
    lower, median, upper = (unique_values[round(level * last_index)] for level in (0.1, 0.5, 0.9))
    if upper - median < median - lower:  # Reflect a left-skewed covariate.
        return -_reduce_right_skewness(-x, -unique_values[-1], -upper, -median, -lower)
    return _reduce_right_skewness(x, unique_values[0], lower, median, upper)


def _reduce_right_skewness(
    x: FloatArray, minimum: float, lower: float, median: float, upper: float
) -> FloatArray:
    """Return ``log(x - origin)`` if the deciles `lower` and `upper` show skewness, or else `x`."""
    excess_ratio = (upper - median) / (median - lower) / _MAX_SYMMETRIC_TAIL_RATIO
    if excess_ratio <= 1:
        return x
    # This origin brings the tail ratio on the log scale to about the one that counts as symmetric.
    origin = lower - (median - lower) / (excess_ratio - 1)
    max_origin = minimum - _MIN_LOG_SHIFT_FRACTION * (median - minimum)
    return np.log(x - min(origin, max_origin))


@jit_compile
def compute_quantile_knots(sorted_values: FloatArray, knot_count: int) -> FloatArray:
    """Return knots at equally spaced quantiles, from the minimum to the maximum."""
    knots = np.empty(knot_count)
    for index in range(knot_count):
        rank, remainder = divmod(index * (len(sorted_values) - 1), knot_count - 1)
        knots[index] = sorted_values[rank]
        if remainder:
            gap = sorted_values[rank + 1] - sorted_values[rank]
            knots[index] += gap * (remainder / (knot_count - 1))
    return knots


@jit_compile
def _get_knot(breakpoints: FloatArray, is_cyclic: bool, index: int) -> float:
    """Return a knot of the sequence that repeats the boundaries, or is periodic if cyclic."""
    interval_count = len(breakpoints) - 1
    if is_cyclic:
        period = breakpoints[-1] - breakpoints[0]
        return float(breakpoints[index % interval_count] + index // interval_count * period)
    return float(breakpoints[min(max(index, 0), interval_count)])


@jit_compile
def compute_spline_polynomials(
    breakpoints: FloatArray, degree: int, is_cyclic: bool, kappa: int
) -> FloatArray:
    """Return the B-splines as piecewise polynomials, by de Boor's recurrence.

    In a cyclic basis, the last functions wrap around and are added to the first.
    """
    polynomials = np.zeros((len(breakpoints) - 1, 4, kappa))
    for interval in range(len(polynomials)):
        start = breakpoints[interval]
        length = breakpoints[interval + 1] - breakpoints[interval]
        # The functions that are nonzero in this interval, indexed by function and power.
        active = np.zeros((4, 4))
        active[0, 0] = 1.0
        for order in range(1, degree + 1):
            for j in range(order - 1, -1, -1):
                left_knot = _get_knot(breakpoints, is_cyclic, interval + j + 1 - order)
                span = _get_knot(breakpoints, is_cyclic, interval + j + 1) - left_knot
                for power in range(order, -1, -1):
                    increment = active[j, power] * ((start - left_knot) / span)
                    if power:
                        increment += active[j, power - 1] * (length / span)
                    active[j + 1, power] += increment
                    active[j, power] -= increment
        for j in range(degree + 1):
            for power in range(4):
                polynomials[interval, power, (interval + j) % kappa] += active[j, power]
    return polynomials


@jit_compile
def _find_interval(
    breakpoints: FloatArray, is_cyclic: bool, x: float
) -> tuple[int, float, float, float]:
    """Return the index and length of the interval nearest to `x`, and two relative distances.

    They are the position within the interval and the signed distance outside the fitted range,
    both in units of the interval's length.
    """
    lower = breakpoints[0]
    upper = breakpoints[len(breakpoints) - 1]
    if is_cyclic:
        x -= (upper - lower) * np.floor((x - lower) / (upper - lower))
    if x < lower:
        clipped = lower
    elif x > upper:
        clipped = upper
    else:
        clipped = x
    interval = 0
    for index in range(1, len(breakpoints) - 1):
        interval += breakpoints[index] <= clipped
    length = breakpoints[interval + 1] - breakpoints[interval]
    excess = 0.0 if is_cyclic or x == clipped else (x - clipped) / length
    return interval, length, (clipped - breakpoints[interval]) / length, excess


@jit_compile
def evaluate_spline_polynomials(
    breakpoints: FloatArray,
    is_cyclic: bool,
    polynomials: FloatArray,
    x: FloatArray,
    derivative: int,
    out: FloatArray,
    start: int,
) -> None:
    """Write the functions, or their first or second derivative, into `out` from column `start`.

    Outside the fitted range, functions that are not cyclic are extended linearly.
    """
    for row in range(len(x)):
        interval, length, u, excess = _find_interval(breakpoints, is_cyclic, x[row])
        # The monomials 1, u, u**2 and u**3, differentiated or extended along their tangents.
        if derivative == 0:
            constant = 1.0
            linear = u + excess
            quadratic = u * (u + 2 * excess)
            cubic = u * u * (u + 3 * excess)
        elif derivative == 1:
            constant = 0.0
            linear = 1 / length
            quadratic = 2 * u / length
            cubic = 3 * u * u / length
        else:
            constant = 0.0
            linear = 0.0
            quadratic = 0.0 if excess else 2 / length / length
            cubic = 3 * u * quadratic
        for j in range(np.uintp(polynomials.shape[2])):
            out[row, np.uintp(start) + j] = (
                constant * polynomials[interval, 0, j]
                + linear * polynomials[interval, 1, j]
                + quadratic * polynomials[interval, 2, j]
                + cubic * polynomials[interval, 3, j]
            )


@jit_compile
def compute_spline_gram(
    breakpoints: FloatArray,
    is_cyclic: bool,
    polynomials: FloatArray,
    x: FloatArray,
    weights: FloatArray,
) -> FloatArray:
    """Return the weighted mean of each product of two functions, from each interval's moments."""
    kappa = polynomials.shape[2]
    moments = np.zeros((len(polynomials), 7))  # A product of two cubics has degree 6.
    total_weight = 0.0
    for row in range(len(x)):
        interval, _, u, _ = _find_interval(breakpoints, is_cyclic, x[row])
        weighted_power = weights[row]
        total_weight += weighted_power
        for power in range(7):
            moments[interval, power] += weighted_power
            weighted_power *= u
    gram = np.zeros((kappa, kappa))
    for interval in range(len(polynomials)):
        for first in range(interval, interval + min(4, kappa)):
            for second in range(interval, interval + min(4, kappa)):
                i = first % kappa
                j = second % kappa
                product = 0.0
                for m in range(4):
                    for n in range(4):
                        product += (
                            polynomials[interval, m, i]
                            * polynomials[interval, n, j]
                            * moments[interval, m + n]
                        )
                gram[i, j] += product / total_weight
    return gram
