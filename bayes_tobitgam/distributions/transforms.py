"""Transforms from the response's units to the scale on which the model is additive."""

import math
from dataclasses import dataclass

import numpy as np

from ..utils.typing import FloatArray
from .base import ErrorDistribution

LOG_OF_ZERO = -1_000.0  # A finite value whose exponential is zero, for a hurdle at zero.


@dataclass(frozen=True)
class ResponseTransform:
    """The identity, the square root, or a logarithm.

    Attributes
    ----------
    name
        The transform's key in `RESPONSE_TRANSFORMS`.
    log_of_base
        For a logarithm, the natural log of its base: the inverse is ``exp(log_of_base * x)``. It
        is zero for the other transforms.
    min_value
        The smallest possible response: zero under the square root, or a hurdle. Every transformed
        value below `transformed_floor` maps to it.
    rounding_gap
        The width of the range above `min_value` in which, because of rounding, no value lies.
    """

    name: str | None
    log_of_base: float = 0.0
    min_value: float = -math.inf
    rounding_gap: float = 0.0

    @property
    def is_log(self) -> bool:
        """Whether the transform is a logarithm."""
        return bool(self.log_of_base)

    @property
    def has_floor(self) -> bool:
        """Whether `min_value` is finite."""
        return self.min_value > -math.inf

    @property
    def transformed_floor(self) -> float:
        """The transformed value at or below which the response equals `min_value`."""
        return float(self.transform_values(np.array(self.min_value)))

    def transform_values(self, values: FloatArray) -> FloatArray:
        """Return responses, or bounds on them, on the transformed scale.

        A bound below `min_value`, or at zero under a logarithm with no floor, becomes -inf.
        """
        transformed = values
        if self.has_floor:
            transformed = np.maximum(values, self.min_value + self.rounding_gap)
        if self.is_log:
            with np.errstate(divide="ignore"):
                transformed = np.log(np.maximum(transformed, 0.0))
            if self.has_floor:
                transformed = np.maximum(transformed, LOG_OF_ZERO)
            transformed = transformed / self.log_of_base
        elif self.name == "sqrt":
            transformed = np.sqrt(transformed)
        if self.has_floor:
            return np.where(values < self.min_value, -np.inf, transformed)
        return transformed

    def inverse_transform(self, transformed: FloatArray) -> FloatArray:
        """Return transformed values in the response's units."""
        with np.errstate(over="ignore"):
            if self.is_log:
                values = np.exp(self.log_of_base * transformed)
            elif self.name == "sqrt":
                values = np.maximum(transformed, 0.0) ** 2
            else:
                values = transformed
        if self.has_floor:
            return np.where(transformed <= self.transformed_floor, self.min_value, values)
        return values

    def compute_log_jacobian(self, transformed: FloatArray) -> FloatArray:
        """Return the term to add to a log density to convert it to the response's units."""
        if self.name == "sqrt":
            return -np.log(2 * np.maximum(transformed, 1e-300))
        if not self.is_log:
            return np.zeros_like(transformed)
        return -self.log_of_base * transformed - math.log(self.log_of_base)

    def compute_interval_mean(
        self,
        eta: FloatArray,
        sigma: FloatArray,
        distribution: ErrorDistribution,
        a: FloatArray,
        b: FloatArray,
        log_probability: FloatArray,
    ) -> FloatArray:
        """Return the mean response, given that the standardized error is between `a` and `b`.

        That interval must lie above any floor. `log_probability` is its log probability.
        """
        if self.is_log:
            log_mgf = distribution.compute_truncated_log_mgf(
                self.log_of_base * sigma, a, b, log_probability
            )
            return self.inverse_transform(eta + log_mgf / self.log_of_base)
        if self.name == "sqrt":
            return sigma**2 * distribution.compute_second_moment(eta / sigma, a, b, log_probability)
        moment_above_a = np.exp(distribution.compute_log_tail_moment(a) - log_probability)
        moment_above_b = np.exp(distribution.compute_log_tail_moment(b) - log_probability)
        return eta + sigma * (moment_above_a - moment_above_b)

    def compute_response_sd(
        self, eta: FloatArray, sigma: FloatArray, distribution: ErrorDistribution
    ) -> FloatArray:
        """Return the standard deviation of a response, in the response's units."""
        if self.has_floor:
            return self._compute_floored_sd(eta, sigma, distribution)
        if not self.is_log:
            return sigma * np.sqrt(distribution.compute_variance())
        with np.errstate(over="ignore", invalid="ignore"):
            log_first_moment = distribution.compute_log_mgf(self.log_of_base * sigma)
            log_second_moment = distribution.compute_log_mgf(2 * self.log_of_base * sigma)
            mean = np.exp(self.log_of_base * eta + log_first_moment)
            sd = mean * np.sqrt(np.expm1(log_second_moment - 2 * log_first_moment))
        return np.where(np.isinf(log_second_moment), np.inf, sd)

    def format_label(self, name: str) -> str:
        """Return the label of the transformed response `name`, such as ``log(y)``."""
        return f"{self.name}({name})" if self.name else name

    def _compute_floored_sd(
        self, eta: FloatArray, sigma: FloatArray, distribution: ErrorDistribution
    ) -> FloatArray:
        """Return the standard deviation of a response with a point mass at `min_value`."""

        def compute_excess_powers(z: FloatArray) -> FloatArray:
            """Return the response's excess over `min_value`, and its square."""
            excess = self.inverse_transform(eta + sigma * z) - self.min_value
            return np.array([excess, excess**2])

        floor_z = (self.transformed_floor - eta) / sigma
        log_probability = distribution.compute_log_sf(floor_z)
        conditional_moments = distribution.compute_expectation(
            compute_excess_powers, floor_z, np.inf, log_probability
        )
        first_moment, second_moment = np.exp(log_probability) * conditional_moments
        return np.sqrt(second_moment - first_moment**2)


RESPONSE_TRANSFORMS = {
    None: ResponseTransform(None),
    "log": ResponseTransform("log", log_of_base=1.0),
    "log10": ResponseTransform("log10", log_of_base=math.log(10)),
    "log2": ResponseTransform("log2", log_of_base=math.log(2)),
    "sqrt": ResponseTransform("sqrt", min_value=0.0),
}
