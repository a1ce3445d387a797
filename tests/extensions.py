"""A custom error family and a custom smooth, for testing the two extension protocols."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayes_tobitgam.design.terms.base import Penalty
from bayes_tobitgam.design.terms.smooth import SmoothBlock
from bayes_tobitgam.distributions.base import ErrorFamily, ShapeParameter
from bayes_tobitgam.distributions.normal import NORMAL_FAMILY


@dataclass(frozen=True)
class TwoNormals(ErrorFamily):
    """A zero-mean normal mixture. The minor component has offset `shift` and SD `width`."""

    shift: Any
    width: Any

    title = "Two-normal"
    shapes = (
        ShapeParameter("shift", lambda unconstrained: 2 + unconstrained, 1.0),
        ShapeParameter("width", lambda unconstrained: 2**unconstrained, 0.7),
    )
    mgf_bound = np.inf

    def _compute_components(self, z):
        """Return each component's weight, location, scale and standardized `z`."""
        locations = -self.shift / 4, 3 * self.shift / 4
        components = zip((0.75, 0.25), locations, (1.0, self.width), strict=True)
        return [
            (weight, location, scale, (z - location) / scale)
            for weight, location, scale in components
        ]

    def compute_log_density(self, z):
        components = self._compute_components(z)
        return np.logaddexp(
            *(np.log(p / s) + NORMAL_FAMILY.compute_log_density(u) for p, _, s, u in components)
        )

    def compute_log_cdf(self, z):
        return np.logaddexp(
            *(np.log(p) + special.log_ndtr(u) for p, _, _, u in self._compute_components(z))
        )

    def compute_log_sf(self, z):
        return np.logaddexp(
            *(np.log(p) + special.log_ndtr(-u) for p, _, _, u in self._compute_components(z))
        )

    def compute_log_tail_moment(self, z):
        side = np.where(z > 0, -1, 1)
        components = self._compute_components(z)
        moments = (
            p
            * (s * np.exp(NORMAL_FAMILY.compute_log_density(u)) - side * m * special.ndtr(side * u))
            for p, m, s, u in components
        )
        with np.errstate(divide="ignore"):
            return np.log(sum(moments).clip(0))

    def from_normal_score(self, score):
        z = 0 * score * self.shift
        step = 32.0
        for _ in range(55):
            z = z + step * np.sign(score - self.to_normal_score(z))
            step /= 2
        return z

    def compute_variance(self):
        return sum(p * (m**2 + s**2) for p, m, s, _ in self._compute_components(0.0))

    def differentiate_log_density(self, z):
        gradient = density_curvature = 0.0
        for p, _, s, u in self._compute_components(z):
            responsibility = np.exp(
                np.log(p / s) + NORMAL_FAMILY.compute_log_density(u) - self.compute_log_density(z)
            )
            gradient = gradient - responsibility * u / s
            density_curvature = density_curvature + responsibility * (u**2 - 1) / s**2
        return gradient, density_curvature - gradient**2

    def build_pymc_log_density(self, z):
        import pytensor.tensor as pt

        components = self._compute_components(z)
        return pt.logaddexp(
            *(pt.log(p / s) + NORMAL_FAMILY.compute_log_density(u) for p, _, s, u in components)
        )

    def build_pymc_log_tail(self, z, side):
        import pytensor.tensor as pt

        components = self._compute_components(z)
        return pt.logaddexp(
            *(np.log(p) + NORMAL_FAMILY.build_pymc_log_tail(u, side) for p, _, _, u in components)
        )


@dataclass(frozen=True)
class Cosines(SmoothBlock):
    """A cosine basis on [0, 1], whose prior variances decay as a power of the frequency."""

    means: Any

    function_name = "cosines"
    usage = "cosines(x), optionally with kappa=10"
    option_names = ("kappa",)

    @classmethod
    def from_data(cls, smooth, unique_values, basis_options, variable_values, weights):
        uncentered = cls(
            smooth, np.zeros(cls.count_coefficients(smooth, unique_values, basis_options))
        )
        return cls(
            smooth, np.average(uncentered.compute_columns(variable_values), axis=0, weights=weights)
        )

    def evaluate_basis(self, values, derivative):
        angular_frequencies = np.pi * np.arange(1, len(self.means) + 1)
        basis = angular_frequencies**derivative * np.cos(
            values[0][:, None] * angular_frequencies + derivative * np.pi / 2
        )
        return basis if derivative else basis - self.means

    @property
    def penalty(self):
        frequencies = np.arange(1.0, len(self.means) + 1)
        scale_indices = np.zeros(len(frequencies), dtype=np.intp)
        return Penalty(
            scale_indices, [self.label], {"decay": 3.0}, lambda decay: frequencies**decay
        )

    @property
    def covariate_ranges(self):
        return [(0.0, 1.0)]

    def to_state(self):
        return None, {"means": self.means}

    @classmethod
    def from_state(cls, smooth, state):
        return cls(smooth, state[1]["means"])
