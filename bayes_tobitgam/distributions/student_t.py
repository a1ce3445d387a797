"""Student-t errors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ..utils.typing import FloatArray
from .base import ShapeParameter, SymmetricFamily
from .student_t_functions import build_pymc_student_t_log_density, compute_student_t_log_cdf

_NORMAL_COMPONENT_COUNT = 48


@dataclass(frozen=True)
class StudentTFamily(SymmetricFamily):
    """Student's t distribution with `df` degrees of freedom and unit scale."""

    df: Any

    title = "Student-t"
    # An estimated df exceeds 1, so that the mean exists. Its prior's central 95% is 1.8 to 85.
    shapes = (ShapeParameter("df", lambda x: 1 + 8 * math.e**x, prior_sd=1.2),)

    def compute_log_density(self, z: FloatArray) -> FloatArray:
        log_constant = -special.betaln(self.df / 2, 0.5) - 0.5 * np.log(self.df)
        return log_constant - (self.df + 1) / 2 * np.log1p(z * z / self.df)

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        z, df = np.broadcast_arrays(z, self.df)
        log_cdf: FloatArray = compute_student_t_log_cdf(
            z.astype(np.float64).ravel(), df.astype(np.float64).ravel()
        )
        return log_cdf.reshape(z.shape)

    def compute_log_tail_moment(self, z: FloatArray) -> FloatArray:
        value_at_zero = self.compute_log_density(np.zeros(1)) + np.log(self.df / (self.df - 1))
        return value_at_zero - (self.df - 1) / 2 * np.log1p(z * z / self.df)

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        tail_probability = special.ndtr(-np.abs(score)).clip(1e-300)
        return -np.sign(score) * special.stdtrit(self.df, tail_probability)

    def sample_errors(self, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
        return rng.standard_t(self.df, shape)

    def compute_variance(self) -> Any:
        return np.where(self.df > 2, self.df / np.maximum(self.df - 2, 1e-9), np.inf)

    def has_mean(self) -> bool:
        return bool(self.df > 1)

    @classmethod
    def compute_breakdown_point(cls, **fixed_shapes: float) -> float:
        return 1 / (fixed_shapes.get("df", 1) + 1)

    def differentiate_log_density(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        weight = (self.df + 1) / (self.df + z * z)
        return -weight * z, -weight * (self.df - z * z) / (self.df + z * z)

    def compute_normal_components(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the log weights, means and standard deviations of an approximating mixture.

        A t variable is normal with a gamma-distributed precision. The components are the trapezoid
        rule's nodes in the log of that precision.
        """
        precision_sd = np.sqrt(2 / np.asarray(self.df, dtype=np.float64))
        first_node = -np.minimum(8 * precision_sd + 30 / self.df, 32)
        last_node = np.log1p(8 * precision_sd + 4 * precision_sd**2)
        log_precisions = np.linspace(first_node, last_node, _NORMAL_COMPONENT_COUNT)
        log_weights = self.df / 2 * (log_precisions - np.expm1(log_precisions))
        log_weights = log_weights - np.log(np.exp(log_weights).sum(axis=0))
        return log_weights, np.zeros_like(log_precisions), np.exp(-log_precisions / 2)

    def build_pymc_log_density(self, z: Any) -> Any:
        return build_pymc_student_t_log_density(z, self.df)

    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        """Return the log tail probability through `StudentTLogCdfOp`.

        The log CDF of `pm.StudentT` cancels to log(0) far out in either tail, and its gradient is
        slow.
        """
        import pytensor.tensor as pt

        from .student_t_op import StudentTLogCdfOp

        z, df = pt.broadcast_arrays(side * z, self.df)
        return StudentTLogCdfOp()(z.ravel(), df.ravel()).reshape(z.shape)
