"""The interfaces of error distributions and families, and the standard normal family.

An `ErrorDistribution` is the distribution of a standardized error ``z = (y - eta) / sigma``. An
`ErrorFamily` is one that a model can be fitted with. `NormalFamily` is defined here because every
family uses it, to form its convolution with a normal variable.

Throughout, `a` and `b` are the lower and upper ends of an interval of z, and `log_probability` is
the log probability of that interval.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from scipy import special

from ..utils.typing import BoolArray, FloatArray

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
NORMAL_TAIL_CUTOFF = -30.0  # erfc underflows a little below this z.
# Below this standardized width, an interval's probability is its midpoint's density times its
# width, to a relative 1e-11. A difference of distribution functions is less precise there.
NARROW_INTERVAL_WIDTH = 1e-5

_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(64)
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
_LOG_DECAY_CUTOFF = 30.0  # An integrand is truncated where its logarithm has fallen by this much.
# An upper tail's integral is found by subtraction if the lower tail has under this part of the MGF.
_MAX_SUBTRACTED_FRACTION = 0.9
_QUANTILE_NEWTON_ITERATIONS = 4


class ErrorDistribution(ABC):
    """The distribution of a standardized error.

    Its mean, if it has one, is zero. It need not be symmetric. Observations run along the last
    axis of an argument, and a parameter may have a leading axis for draws.
    """

    @abstractmethod
    def compute_log_density(self, z: FloatArray) -> FloatArray:
        """Return the log density at `z`."""

    @abstractmethod
    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        """Return the log probability of a value below `z`."""

    @abstractmethod
    def compute_log_sf(self, z: FloatArray) -> FloatArray:
        """Return the log probability of a value above `z`."""

    @abstractmethod
    def compute_log_tail_moment(self, z: FloatArray) -> FloatArray:
        """Return the log of the integral of ``t f(t)`` above `z`; it is -inf at either infinity."""

    @abstractmethod
    def from_normal_score(self, score: FloatArray) -> FloatArray:
        """Return the quantile at the probability that `score` has under the standard normal."""

    @abstractmethod
    def compute_variance(self) -> Any:
        """Return the variance, which may be infinite."""

    def compute_log_mgf(self, t: FloatArray) -> FloatArray:
        """Return the log moment-generating function ``log E[exp(t z)]``, which may be infinite."""
        return self._integrate_log_mgf(t, -np.inf, np.inf, 0.0)

    def compute_median(self) -> FloatArray | float:
        """Return the median."""
        return self.from_normal_score(np.zeros(1))

    def sample_errors(self, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
        """Return an array of random errors with the given `shape`."""
        return self.from_normal_score(rng.standard_normal(shape))

    def compute_log_tail(self, z: FloatArray, side: FloatArray) -> FloatArray:
        """Return the log probability below `z` where `side` is 1, and above it where it is -1."""
        return np.where(side > 0, self.compute_log_cdf(z), self.compute_log_sf(z))

    def to_normal_score(self, z: FloatArray) -> FloatArray:
        """Return the standard normal quantile at the cumulative probability of `z`."""
        side = np.where(z > 0, -1.0, 1.0)
        return side * special.ndtri_exp(self.compute_log_tail(z, side))

    def compute_log_probability(
        self, a: FloatArray, b: FloatArray, width: FloatArray | None = None
    ) -> FloatArray:
        """Return ``log(F(b) - F(a))`` for ``a < b``, either of which may be infinite.

        `width` is ``b - a``, if the caller can compute it without cancellation.
        """
        side, inner_end, outer_end = orient_to_nearer_tail(a, b)
        log_probability = self.compute_log_tail(inner_end, side)
        if not np.isfinite(outer_end).any():
            return log_probability
        is_narrow = self.is_narrow_interval(a, b)
        with np.errstate(divide="ignore", invalid="ignore"):
            log_tail_ratio = self.compute_log_tail(outer_end, side) - log_probability
            log_probability = log_probability + np.log(-np.expm1(log_tail_ratio))
            if not is_narrow.any():
                return log_probability
            midpoint = np.where(is_narrow, a / 2 + b / 2, 0.0)
            log_width = np.log(b - a if width is None else width)
            midpoint_rule = self.compute_log_density(midpoint) + log_width
            return np.where(is_narrow, midpoint_rule, log_probability)

    def is_narrow_interval(self, a: FloatArray, b: FloatArray) -> BoolArray:
        """Return whether the density is nearly constant from a to b, so that F(b) - F(a) cancels.

        Far out in a polynomial tail, that holds for a width proportional to the distance.
        """
        with np.errstate(invalid="ignore"):
            is_short: BoolArray = np.less(b - a, NARROW_INTERVAL_WIDTH * (1 + np.abs(a)))
            if not is_short.any():
                return is_short
            a = np.where(is_short, a, 0.0)
            b = np.where(is_short, b, 0.0)
            log_density_change = np.abs(self.compute_log_density(b) - self.compute_log_density(a))
            return is_short & (log_density_change < NARROW_INTERVAL_WIDTH)

    def compute_truncated_log_mgf(
        self, t: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        """Return ``log E[exp(t z) | a < z < b]``."""
        by_quadrature = self._integrate_log_mgf(t, a, b, log_probability)
        if not np.isinf(b).any():
            return by_quadrature
        # An exponential upper tail can extend beyond the quadrature's range. Where b is infinite,
        # the integral below a is therefore subtracted from the untruncated MGF.
        log_mgf = self.compute_log_mgf(t)
        finite_a = np.where(np.isinf(a), 0.0, a)
        log_cdf = self.compute_log_cdf(finite_a)
        lower_log_mgf = self._integrate_log_mgf(t, -np.inf, finite_a, log_cdf)
        lower_fraction = np.exp(lower_log_mgf + log_cdf - log_mgf) * np.isfinite(a)
        log_upper_fraction = np.log1p(-lower_fraction.clip(0, _MAX_SUBTRACTED_FRACTION))
        by_subtraction = log_mgf + log_upper_fraction - log_probability
        can_subtract = np.isinf(b) & (lower_fraction < _MAX_SUBTRACTED_FRACTION)
        return np.where(can_subtract, by_subtraction, by_quadrature)

    def compute_second_moment(
        self, shift: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        """Return ``E[(shift + z)**2 | a < z < b]``."""
        moment = self.compute_expectation(lambda z: (shift + z) ** 2, a, b, log_probability)
        return np.where(np.isinf(b) & np.isinf(self.compute_variance()), np.inf, moment)

    def compute_expectation(
        self, function: Callable[..., Any], a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        """Return ``E[function(z) | a < z < b]``, for a function that grows slowly."""
        lower, upper = self._find_integration_limits(a, b, log_probability)
        return self._integrate(
            lambda z, log_density: function(z) * np.exp(log_density - log_probability), lower, upper
        )

    def select_rows(self, rows: Any) -> "ErrorDistribution":
        """Return the distribution of the selected rows."""
        return self

    def _integrate_log_mgf(self, t: FloatArray, a: Any, b: Any, log_probability: Any) -> FloatArray:
        """Return ``log E[exp(t z) | a < z < b]`` by quadrature."""
        lower, upper = self._find_integration_limits(a, b, log_probability)
        lower = np.maximum(lower, np.minimum(upper, 0) - _LOG_DECAY_CUTOFF / t)
        integral = self._integrate(
            lambda z, log_density: np.exp(t * (z - upper) + log_density - log_probability),
            lower,
            upper,
        )
        return np.log(integral) + t * upper

    def _find_integration_limits(
        self, a: Any, b: Any, log_probability: Any
    ) -> tuple[FloatArray, FloatArray]:
        """Return the limits of the part of an interval that has non-negligible probability."""
        score = special.ndtri_exp(np.asarray(log_probability - 2 * _LOG_DECAY_CUTOFF))
        low_quantile = self.from_normal_score(score)
        high_quantile = self.from_normal_score(-score)
        lower = np.where((a < low_quantile) & (low_quantile < b), low_quantile, a)
        upper = np.where((a < high_quantile) & (high_quantile < b), high_quantile, b)
        return lower, np.where(np.isinf(upper), np.maximum(lower, 0) + 2 * _LOG_DECAY_CUTOFF, upper)

    def _integrate(self, integrand: Callable[..., Any], a: FloatArray, b: FloatArray) -> FloatArray:
        """Return the integral of ``integrand(z, log_density)`` from `a` to `b`.

        The Gauss-Legendre rule is applied in asinh(z), in which the center and tails are smooth.
        """
        start = np.arcsinh(a)
        half_width = (np.arcsinh(b) - start) / 2
        total = 0.0
        for node, weight in zip(_LEGENDRE_NODES, _LEGENDRE_WEIGHTS, strict=True):
            half_exponential = np.exp(start + half_width * (node + 1)) / 2
            z = half_exponential - 0.25 / half_exponential  # sinh
            jacobian = half_exponential + 0.25 / half_exponential  # cosh
            total += weight * jacobian * integrand(z, self.compute_log_density(z))
        return half_width * total


@dataclass(frozen=True)
class ShapeParameter:
    """A shape parameter of an error family.

    Attributes
    ----------
    name
        The name of the family's field.
    constrain
        Maps an unconstrained number to the parameter. It must also accept a PyTensor variable.
    prior_sd
        The standard deviation of the unconstrained number's zero-mean normal prior, which applies
        under both ``prior="flat"`` and ``prior="smooth"``.
    """

    name: str
    constrain: Callable[[Any], Any]
    prior_sd: float


class ErrorFamily(ErrorDistribution):
    """An error distribution that can be fitted: a dataclass with a field for each of its `shapes`.

    In the ``build_pymc_`` methods, z and those fields are PyTensor variables.

    Attributes
    ----------
    title
        The family's name in summaries.
    shapes
        Its shape parameters.
    mgf_bound
        ``E[exp(t z)]`` is finite for t below this. Means under a log transform depend on it.
    response_shape_exponent
        If it is not zero, the family describes a response that has a shape parameter of its own,
        and requires a log transform. That shape is sigma, in natural logs, to minus this power.
    is_sigma_dependent
        Whether the standardized error's distribution depends on sigma. If so, the family has a
        field `shape` for the response's shape, and `bind_log_sigma` must be called before use.
    """

    title: ClassVar[str]
    shapes: ClassVar[tuple[ShapeParameter, ...]] = ()
    mgf_bound: ClassVar[float] = 0.0
    response_shape_exponent: ClassVar[int] = 0
    is_sigma_dependent: ClassVar[bool] = False

    @abstractmethod
    def differentiate_log_density(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the first and second derivatives of the log density."""

    @abstractmethod
    def build_pymc_log_density(self, z: Any) -> Any:
        """Return `compute_log_density` as a PyTensor expression."""

    @abstractmethod
    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        """Return `compute_log_tail` as a PyTensor expression."""

    def bind_log_sigma(self, log_sigma: Any) -> "ErrorFamily":
        """Return the distribution at `log_sigma`, which may be a PyTensor variable."""
        return self

    def select_rows(self, rows: Any) -> "ErrorFamily":
        return self

    def has_mean(self) -> bool:
        """Return whether the mean exists."""
        return True

    def compute_log_mgf(self, t: FloatArray) -> FloatArray:
        if not self.mgf_bound:
            return np.full_like(t, np.inf)
        return np.where(t < self.mgf_bound, super().compute_log_mgf(t), np.inf)

    def compute_core_location_scale(self) -> tuple[Any, Any]:
        """Return the location and log scale of the component that the data identify best.

        A family overrides this if its shapes can move either far from zero. It must also work on
        PyTensor variables.
        """
        return 0.0, 0.0

    def compute_normal_components(self) -> tuple[FloatArray, FloatArray, FloatArray] | None:
        """Return the family as a mixture of normals, or None if it is not one.

        The log weights, means and standard deviations run along a new first axis. They make random
        effects and AR terms much faster to fit.
        """
        return None

    @classmethod
    def compute_analytic_derivatives(
        cls, unconstrained_shapes: FloatArray, *row_arrays: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray] | None:
        """Return the result of `compute_row_derivatives` in closed form, or None if there is none.

        `row_arrays` are lo, hi, eta and log sigma.
        """
        return None

    @classmethod
    def compute_breakdown_point(cls, **fixed_shapes: float) -> float:
        """Return the proportion of rows that can be arbitrary outliers without sigma diverging."""
        return 0.0

    def convolve_with_normal(self, normal_fraction: FloatArray) -> ErrorDistribution:
        """Return the distribution of ``sqrt(1 - f) * error + sqrt(f) * standard_normal``.

        Here f is `normal_fraction`.
        """
        return NormalConvolution(self, normal_fraction) if np.any(normal_fraction) else self

    def iter_convolution_components(
        self, normal_fraction: FloatArray
    ) -> Iterator[tuple[Any, Any, Any, ErrorDistribution]]:
        """Yield the distribution from `convolve_with_normal` as the components of a mixture.

        Each has a log weight, a shift, a scale and a standardized distribution. Unless the family
        is a mixture of normals, the components are the nodes of a Gauss-Hermite rule over the
        narrower of the two summands, in which the other's density is smooth.
        """
        components = self.compute_normal_components()
        if components is not None:
            for log_weight, mean, sd in zip(*components, strict=True):
                shift = mean * (1 - normal_fraction) ** 0.5
                scale = ((1 - normal_fraction) * sd**2 + normal_fraction) ** 0.5
                yield log_weight, shift, scale, NORMAL_FAMILY
            return
        log_weights = np.log(_HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum())
        error_scale = (1 - normal_fraction).clip(1e-30) ** 0.5
        normal_scale = normal_fraction.clip(1e-30) ** 0.5
        is_normal_narrower = normal_fraction < 0.5
        errors = self.from_normal_score(_HERMITE_NODES.reshape(-1, *[1] * normal_fraction.ndim))
        for node, error, log_weight in zip(_HERMITE_NODES, errors, log_weights, strict=True):
            normal_node_log_weight = np.where(is_normal_narrower, log_weight, -np.inf)
            yield normal_node_log_weight, node * normal_scale, error_scale, self
            error_node_log_weight = np.where(is_normal_narrower, -np.inf, log_weight)
            yield error_node_log_weight, error * error_scale, normal_scale, NORMAL_FAMILY


class SymmetricFamily(ErrorFamily):
    """A family that is symmetric about zero, so that one function gives both tails."""

    def compute_log_sf(self, z: FloatArray) -> FloatArray:
        return self.compute_log_cdf(-z)

    def compute_log_tail(self, z: FloatArray, side: FloatArray) -> FloatArray:
        return self.compute_log_cdf(side * z)

    def compute_median(self) -> float:
        return 0.0


@dataclass(frozen=True)
class NormalFamily(SymmetricFamily):
    """The standard normal distribution."""

    title = "Normal"
    mgf_bound = math.inf

    def compute_log_density(self, z: Any) -> Any:
        return -0.5 * z * z - LOG_SQRT_TWO_PI

    # The log density uses only operators, so it also accepts PyTensor variables.
    build_pymc_log_density = compute_log_density
    # The integral of t f(t) above z equals f(z).
    compute_log_tail_moment = compute_log_density

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        return special.log_ndtr(z)

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        return score

    def to_normal_score(self, z: FloatArray) -> FloatArray:
        return z

    def compute_variance(self) -> float:
        return 1.0

    def differentiate_log_density(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        return -z, np.full_like(z, -1.0)

    def compute_log_mgf(self, t: FloatArray) -> FloatArray:
        return t**2 / 2

    def compute_truncated_log_mgf(
        self, t: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        """Return the closed form: exponential tilting by ``exp(t z)`` shifts a normal by t."""
        if np.isinf(a).all() and np.isinf(b).all():
            return t**2 / 2
        return t**2 / 2 + (self.compute_log_probability(a - t, b - t) - log_probability)

    def compute_second_moment(
        self, shift: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        def compute_boundary_term(end: Any) -> FloatArray:
            """Return the term that integration by parts leaves at one end of the interval."""
            z = np.clip(end, -1e6, 1e6)
            return (2 * shift + z) * np.exp(self.compute_log_density(z) - log_probability)

        return shift**2 + 1 + compute_boundary_term(a) - compute_boundary_term(b)

    def compute_normal_components(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        return np.zeros(1), np.zeros(1), np.ones(1)

    def convolve_with_normal(self, normal_fraction: FloatArray) -> ErrorDistribution:
        return self

    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        """Return the log tail probability from erfc, or in the far tail a continued fraction.

        The log CDF of `pm.Normal` calls erfcx, which is slower, and in PyMC 5 prevents caching the
        compiled code on disk.
        """
        import pytensor.tensor as pt

        # Each branch gets only values at which it is finite, or the gradient of both would be NaN.
        central_z = pt.maximum(side * z, NORMAL_TAIL_CUTOFF)
        tail_z = pt.minimum(side * z, NORMAL_TAIL_CUTOFF)
        inverse_mills_ratio = -tail_z - 1 / (tail_z + 2 / (tail_z + 3 / tail_z))
        tail_value = self.compute_log_density(tail_z) - pt.log(inverse_mills_ratio)
        central_value = pt.log(pt.erfc(-central_z * 0.5**0.5) / 2)
        return pt.switch(side * z < NORMAL_TAIL_CUTOFF, tail_value, central_value)


NORMAL_FAMILY = NormalFamily()


@dataclass(frozen=True)
class NormalConvolution(ErrorDistribution):
    """An error plus an independent normal variable, as when a random intercept is integrated out.

    Attributes
    ----------
    family
        The distribution of the error.
    normal_fraction
        The normal variable's fraction of the squared scale, for each row or for all of them.
    """

    family: ErrorFamily
    normal_fraction: FloatArray

    def compute_log_density(self, z: FloatArray) -> FloatArray:
        return self._compute_log_mixture(
            z, lambda component, u, scale: component.compute_log_density(u) - np.log(scale)
        )

    def compute_log_tail(self, z: FloatArray, side: Any) -> FloatArray:
        log_tail = self._compute_log_mixture(
            z, lambda component, u, _: component.compute_log_tail(u, side)
        )
        return np.minimum(log_tail, 0)

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        return self.compute_log_tail(z, 1.0)

    def compute_log_sf(self, z: FloatArray) -> FloatArray:
        return self.compute_log_tail(z, -1.0)

    def compute_log_tail_moment(self, z: FloatArray) -> FloatArray:
        total = np.zeros(1)
        components = self.family.iter_convolution_components(self.normal_fraction)
        for log_weight, shift, scale, component in components:
            component_z = (z - shift) / scale
            log_moment = component.compute_log_tail_moment(component_z)
            total = total + scale * np.exp(log_weight + log_moment)
            if np.any(shift):
                total += shift * np.exp(log_weight + component.compute_log_sf(component_z))
        with np.errstate(divide="ignore"):
            return np.log(total.clip(0))

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        """Return the quantile by Newton's method.

        The starting value is the root sum of squares of the two summands' quantiles, each measured
        from its median.
        """
        side = np.where(score > 0, -1.0, 1.0)
        target_log_tail = special.log_ndtr(-np.abs(score))
        error_median = self.family.compute_median()
        error_deviation = self.family.from_normal_score(score) - error_median
        fraction = self.normal_fraction
        deviation = np.sqrt((1 - fraction) * error_deviation**2 + fraction * score**2)
        z = (1 - fraction) * error_median - side * deviation
        for _ in range(_QUANTILE_NEWTON_ITERATIONS):
            log_tail = self.compute_log_tail(z, side)
            mills_ratio = np.exp(log_tail - self.compute_log_density(z))
            step = side * (log_tail - target_log_tail) * mills_ratio
            z = z - step.clip(-1 - np.abs(z), 1 + np.abs(z))
        return z

    def compute_variance(self) -> Any:
        return (1 - self.normal_fraction) * self.family.compute_variance() + self.normal_fraction

    def compute_log_mgf(self, t: FloatArray) -> FloatArray:
        error_log_mgf = self.family.compute_log_mgf(t * np.sqrt(1 - self.normal_fraction))
        return error_log_mgf + t**2 * self.normal_fraction / 2

    def compute_median(self) -> FloatArray | float:
        return 0.0 if isinstance(self.family, SymmetricFamily) else super().compute_median()

    def select_rows(self, rows: Any) -> ErrorDistribution:
        if self.normal_fraction.shape[-1] == 1:
            return self
        return NormalConvolution(self.family.select_rows(rows), self.normal_fraction[..., rows])

    def _compute_log_mixture(
        self,
        z: FloatArray,
        compute_log_value: Callable[[ErrorDistribution, FloatArray, FloatArray], FloatArray],
    ) -> FloatArray:
        """Return the log of the weighted sum of a value over the mixture's components.

        `compute_log_value` takes a component, `z` standardized for that component, and its scale.
        """
        components = self.family.iter_convolution_components(self.normal_fraction)
        log_terms = (
            log_weight + compute_log_value(component, (z - shift) / scale, scale)
            for log_weight, shift, scale, component in components
        )
        return reduce(np.logaddexp, log_terms)


def orient_to_nearer_tail(
    a: FloatArray, b: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the side of the tail nearer to an interval, and the interval's inner and outer ends.

    The side is 1 for the lower tail and -1 for the upper. A difference of that tail's probabilities
    has the smaller rounding error.
    """
    is_upper = a > -b
    return np.where(is_upper, -1.0, 1.0), np.where(is_upper, a, b), np.where(is_upper, b, a)


def compute_truncated_normal_scores(
    a: FloatArray, b: FloatArray, log_levels: FloatArray, distribution: ErrorDistribution
) -> FloatArray:
    """Return the normal scores of quantiles of `distribution` truncated to ``a < z < b``.

    `log_levels` are the logarithms of the quantile levels within that interval.
    """
    side, _, outer_end = orient_to_nearer_tail(a, b)
    log_fraction = np.where(side > 0, log_levels, np.log(-np.expm1(log_levels) + 1e-300))
    log_tail = np.logaddexp(
        distribution.compute_log_tail(outer_end, side),
        log_fraction + distribution.compute_log_probability(a, b),
    )
    return side * special.ndtri_exp(np.minimum(log_tail, -1e-300))


def build_pymc_log_probability(distribution: Any, a: Any, b: Any) -> Any:
    """Return ``log(F(b) - F(a))`` as a PyTensor expression, for finite `a` and `b`."""
    import pytensor.tensor as pt

    # Each branch gets only values at which it is finite, or the gradient of both would be NaN.
    is_narrow = pt.lt(b - a, NARROW_INTERVAL_WIDTH)
    width = pt.switch(is_narrow, b - a, 1.0)
    midpoint = pt.switch(is_narrow, a + width / 2, 0.0)
    midpoint_rule = distribution.build_pymc_log_density(midpoint) + pt.log(width)
    b = pt.switch(is_narrow, a + 1, b)
    side = pt.switch(a > -b, -1.0, 1.0)
    inner_log_tail = distribution.build_pymc_log_tail(pt.switch(a > -b, a, b), side)
    outer_log_tail = distribution.build_pymc_log_tail(pt.switch(a > -b, b, a), side)
    tail_difference = inner_log_tail + pt.log1mexp(outer_log_tail - inner_log_tail)
    return pt.switch(is_narrow, midpoint_rule, tail_difference)
