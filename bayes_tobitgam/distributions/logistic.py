"""Logistic errors, as in R's `survreg`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ..utils.typing import FloatArray
from .base import SymmetricFamily


def _build_normal_components() -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the log weights, means and standard deviations of an approximating normal mixture.

    A logistic variable is normal with a random scale, which is twice a Kolmogorov variable (Andrews
    and Mallows, 1974). The components are the trapezoid rule's nodes in the log of that scale.
    """
    scales = np.geomspace(0.6, 7.5, 16)
    k = np.arange(1, 40)[:, None]
    weights = scales**2 * (-((-1.0) ** k) * k**2 * np.exp(-((k * scales) ** 2) / 2)).sum(axis=0)
    return np.log(weights / weights.sum()), np.zeros_like(scales), scales


_NORMAL_COMPONENTS = _build_normal_components()


@dataclass(frozen=True)
class LogisticFamily(SymmetricFamily):
    """The standard logistic distribution. Sigma is the scale: 0.55 standard deviations."""

    title = "Logistic"
    mgf_bound = 1.0

    def compute_log_density(self, z: FloatArray) -> FloatArray:
        return -np.abs(z) - 2 * np.log1p(np.exp(-np.abs(z)))

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        return np.minimum(z, 0) - np.log1p(np.exp(-np.abs(z)))

    def compute_log_tail_moment(self, z: FloatArray) -> FloatArray:
        abs_z = np.minimum(np.abs(z), 1e30)
        odds = np.exp(-np.minimum(abs_z, 50))
        return np.log(abs_z / (1 + odds) + np.log1p(odds) / odds) - np.abs(z)

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        return special.log_ndtr(score) - special.log_ndtr(-score)

    def sample_errors(self, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
        return rng.logistic(size=shape)

    def compute_variance(self) -> float:
        return math.pi**2 / 3

    def compute_log_mgf(self, t: FloatArray) -> FloatArray:
        is_finite = t < 1
        return np.where(is_finite, -np.log(np.sinc(np.where(is_finite, t, 0.0))), np.inf)

    def differentiate_log_density(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        gradient = -np.tanh(z / 2)
        return gradient, (gradient**2 - 1) / 2

    def compute_normal_components(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        return _NORMAL_COMPONENTS

    def build_pymc_log_density(self, z: Any) -> Any:
        return z + 2 * self.build_pymc_log_tail(z, -1.0)

    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        import pytensor.tensor as pt

        return -pt.softplus(-side * z)
