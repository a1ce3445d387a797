"""One formula for the log density of every prior on a variance parameter.

The families differ only in its coefficients. So one vector can mix families, and the compiled
sampler, to which the coefficients are data, serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import expit

from ..utils.typing import FloatArray


@dataclass(frozen=True)
class PriorKernel:
    """A concave log density of an unconstrained coordinate u. With d = u - center, it is::

        constant + slope * d - precision * d**2 / 2 - expm1(exp_rate * d)
        - lower_weight * softplus(edge_rate * (lower - u))
        - upper_weight * softplus(edge_rate * (u - upper))

    Each field is a number, an array with an entry for each element, or a PyTensor variable.
    """

    constant: Any = 0.0
    center: Any = 0.0
    slope: Any = 0.0
    precision: Any = 0.0
    exp_rate: Any = 0.0
    edge_rate: Any = 0.0
    lower: Any = 0.0
    lower_weight: Any = 0.0
    upper: Any = 0.0
    upper_weight: Any = 0.0

    @classmethod
    def concatenate(cls, kernels: Sequence["PriorKernel"]) -> Self:
        """Return one kernel for the elements of all `kernels`."""
        no_elements = cls().to_matrix()[:, :0]
        return cls(*np.hstack([no_elements, *(kernel.to_matrix() for kernel in kernels)]))

    def to_matrix(self) -> FloatArray:
        """Return the coefficients, with a row for each field and a column for each element."""
        rows = np.broadcast_arrays(*vars(self).values())
        return np.array(rows, np.float64).reshape(len(rows), rows[0].size)

    def change_variable(self, origin: float, scale: float = 1.0) -> Self:
        """Return the kernel of ``origin + scale * u``."""
        return replace(
            self,
            constant=self.constant - np.log(scale),
            center=origin + scale * self.center,
            slope=self.slope / scale,
            precision=self.precision / scale**2,
            exp_rate=self.exp_rate / scale,
            edge_rate=self.edge_rate / scale,
            lower=origin + scale * self.lower,
            upper=origin + scale * self.upper,
        )

    def remove_log_jacobian(self) -> Self:
        """Return the log density of ``exp(u)``, as a function of u."""
        return replace(self, constant=self.constant - self.center, slope=self.slope - 1)

    def compute_log_density(
        self,
        u: Any,
        expm1: Callable[[Any], Any] = np.expm1,
        softplus: Callable[[Any], Any] = partial(np.logaddexp, 0.0),  # noqa: B008
    ) -> Any:
        """Return each element's log density. For a PyTensor `u`, pass PyTensor's functions."""
        deviation = u - self.center
        return (
            self.constant
            + deviation * (self.slope - self.precision * deviation / 2)
            - expm1(self.exp_rate * deviation)
            - self.lower_weight * softplus(self.edge_rate * (self.lower - u))
            - self.upper_weight * softplus(self.edge_rate * (u - self.upper))
        )

    def compute_derivatives(self, u: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the first and second derivatives of each element's log density."""
        deviation = u - self.center
        exponential = self.exp_rate * np.exp(self.exp_rate * deviation)
        below = expit(self.edge_rate * (self.lower - u))
        above = expit(self.edge_rate * (u - self.upper))
        lower_term = self.lower_weight * self.edge_rate * below
        upper_term = self.upper_weight * self.edge_rate * above
        gradient = self.slope - self.precision * deviation - exponential + lower_term - upper_term
        edge_curvature = self.edge_rate * (lower_term * (1 - below) + upper_term * (1 - above))
        return gradient, -self.precision - self.exp_rate * exponential - edge_curvature
