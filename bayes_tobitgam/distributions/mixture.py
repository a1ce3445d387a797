"""Errors from a mixture of two normals: a core component, and a wider one that may be shifted."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from ..utils.jit import jit_compile
from ..utils.root_finding import find_increasing_root
from ..utils.typing import FloatArray
from .base import ErrorDistribution, ErrorFamily, ShapeParameter
from .normal import NORMAL_FAMILY, compute_normal_row_derivatives

# Central differences in the three unconstrained shapes use a grid of 3 x 3 x 3 points.
_DIFFERENCE_STEP = 1e-4
_GRID_OFFSETS = np.array(list(product((-1, 0, 1), repeat=3))).T


def _build_stencils() -> FloatArray:
    """Return the matrix that maps a function's values on the grid to its derivatives.

    Its 13 columns give the value, the three first derivatives and the nine second derivatives.
    """
    coefficients = np.array([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]])
    rules = coefficients / _DIFFERENCE_STEP ** np.arange(3)[:, None]
    first_orders = list(np.eye(3, dtype=np.intp))
    second_orders = [left + right for left, right in product(first_orders, first_orders)]
    orders = [np.zeros(3, dtype=np.intp), *first_orders, *second_orders]
    return np.transpose([reduce(np.kron, rules[order]) for order in orders])


_STENCILS = _build_stencils()


class _TwoNormalMixture(ErrorDistribution):
    """A mixture of two normals, with mean zero and variance one."""

    @abstractmethod
    def compute_components(self) -> list[tuple[Any, Any, Any]]:
        """Return the weight, mean and standard deviation of each component, the core first."""

    def compute_log_density(self, z: FloatArray) -> FloatArray:
        return self._compute_log_mixture(
            lambda mean, sd: NORMAL_FAMILY.compute_log_density((z - mean) / sd) - np.log(sd)
        )

    def compute_log_tail(self, z: FloatArray, side: Any) -> FloatArray:
        log_tail = self._compute_log_mixture(
            lambda mean, sd: NORMAL_FAMILY.compute_log_tail((z - mean) / sd, side)
        )
        return np.minimum(log_tail, 0)

    def compute_log_cdf(self, z: FloatArray) -> FloatArray:
        return self.compute_log_tail(z, 1.0)

    def compute_log_sf(self, z: FloatArray) -> FloatArray:
        return self.compute_log_tail(z, -1.0)

    def compute_log_tail_moment(self, z: FloatArray) -> FloatArray:
        # The mean is zero, so either tail gives the integral. The nearer one is more precise.
        side = np.where(z > 0, -1.0, 1.0)
        total = 0.0
        with np.errstate(all="ignore"):
            log_tail = self.compute_log_tail(z, side)
            for weight, mean, sd in self.compute_components():
                component_z = (z - mean) / sd
                density_ratio = np.exp(NORMAL_FAMILY.compute_log_density(component_z) - log_tail)
                tail_ratio = np.exp(NORMAL_FAMILY.compute_log_tail(component_z, side) - log_tail)
                total += weight * (sd * density_ratio - side * mean * tail_ratio)
            return np.where(np.isinf(z), -np.inf, log_tail + np.log(total))

    def from_normal_score(self, score: FloatArray) -> FloatArray:
        return find_increasing_root(lambda z: self.to_normal_score(z) - score, score, np.ones(()))

    def sample_errors(self, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
        (core_weight, core_mean, core_sd), (_, wide_mean, wide_sd) = self.compute_components()
        is_core = rng.random(shape) < core_weight
        mean = np.where(is_core, core_mean, wide_mean)
        sd = np.where(is_core, core_sd, wide_sd)
        return mean + sd * rng.standard_normal(shape)

    def compute_variance(self) -> float:
        return 1.0

    def compute_log_mgf(self, t: FloatArray) -> FloatArray:
        return self._compute_log_mixture(lambda mean, sd: t * mean + (t * sd) ** 2 / 2)

    def compute_truncated_log_mgf(
        self, t: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        def compute_log_integral(mean: Any, sd: Any) -> FloatArray:
            """Return the log of the integral of exp(t z) from a to b under one component."""
            lower = (a - mean) / sd
            upper = (b - mean) / sd
            return t * mean + NORMAL_FAMILY.compute_truncated_log_mgf(t * sd, lower, upper, 0.0)

        return self._compute_log_mixture(compute_log_integral) - log_probability

    def compute_second_moment(
        self, shift: FloatArray, a: Any, b: Any, log_probability: Any
    ) -> FloatArray:
        total = np.zeros(())
        for weight, mean, sd in self.compute_components():
            lower = (a - mean) / sd
            upper = (b - mean) / sd
            component_log_probability = NORMAL_FAMILY.compute_log_probability(lower, upper)
            moment = sd**2 * NORMAL_FAMILY.compute_second_moment(
                (shift + mean) / sd, lower, upper, component_log_probability
            )
            total = total + weight * np.exp(component_log_probability - log_probability) * moment
        return total

    def _compute_log_mixture(
        self, compute_log_value: Callable[[Any, Any], FloatArray]
    ) -> FloatArray:
        """Return the log of a weighted sum over the components, given each one's log value."""
        log_terms = (
            np.log(weight) + compute_log_value(mean, sd)
            for weight, mean, sd in self.compute_components()
        )
        return reduce(np.logaddexp, log_terms)


@dataclass(frozen=True)
class NormalMixtureFamily(_TwoNormalMixture, ErrorFamily):
    """A mixture of a core and a wide normal component, standardized to mean 0 and variance 1.

    Attributes
    ----------
    weight
        The mixing weight of the wide component.
    width
        The wide component's standard deviation divided by the core's.
    shift
        The wide component's mean minus the core's, in standard deviations of the wide component.
    """

    weight: Any
    width: Any
    shift: Any

    title = "Mixture"
    # The constraints weight < 0.5 and width > 1 prevent label switching. The priors' central 95%
    # intervals are 0.03 to 0.38 for weight, 1.2 to 5.8 for width, and -2 to 2 for shift.
    shapes = (
        ShapeParameter("weight", lambda x: 0.5 / (1 + math.e ** (0.85 - x)), prior_sd=1.0),
        ShapeParameter("width", lambda x: 1 + math.e**x, prior_sd=0.8),
        ShapeParameter("shift", lambda x: 1.0 * x, prior_sd=1.0),
    )
    mgf_bound = math.inf

    def compute_components(self) -> list[tuple[Any, Any, Any]]:
        wide_weight = self.weight
        core_weight = 1 - self.weight
        separation = self.shift * self.width  # Between the means, in units of core_sd.
        core_sd = (
            core_weight + wide_weight * self.width**2 + wide_weight * core_weight * separation**2
        ) ** -0.5
        return [
            (core_weight, -wide_weight * separation * core_sd, core_sd),
            (wide_weight, core_weight * separation * core_sd, self.width * core_sd),
        ]

    def compute_core_location_scale(self) -> tuple[Any, Any]:
        _, mean, sd = self.compute_components()[0]
        return mean, np.log(sd)

    def compute_normal_components(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        weights, means, sds = map(np.array, zip(*self.compute_components(), strict=True))
        return np.log(weights), means, sds

    def convolve_with_normal(self, normal_fraction: FloatArray) -> ErrorDistribution:
        return _ConvolvedMixture(self, normal_fraction) if np.any(normal_fraction) else self

    def differentiate_log_density(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        log_density = self.compute_log_density(z)
        # The density's first and second derivatives, each divided by the density.
        first_ratio = np.zeros(())
        second_ratio = np.zeros(())
        for weight, mean, sd in self.compute_components():
            component_z = (z - mean) / sd
            responsibility = (
                weight / sd * np.exp(NORMAL_FAMILY.compute_log_density(component_z) - log_density)
            )
            first_ratio = first_ratio - responsibility * component_z / sd
            second_ratio = second_ratio + responsibility * (component_z**2 - 1) / sd**2
        return first_ratio, second_ratio - first_ratio**2

    @classmethod
    def compute_analytic_derivatives(
        cls, unconstrained_shapes: FloatArray, *row_arrays: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each row's log-likelihood, gradient and Hessian.

        Finite differences in the shapes are applied only to the components' parameters, so the
        rows are evaluated once.
        """
        lo, hi, eta, log_sigma = row_arrays
        sigma = np.exp(log_sigma)
        component_derivatives = cls._differentiate_components(unconstrained_shapes)
        log_likelihood, row_terms = _compute_row_terms(
            lo, hi, eta, sigma, component_derivatives[..., 0].copy()
        )
        gradient_map, hessian_map = _build_chain_rule_matrices(component_derivatives)
        gradient = gradient_map @ row_terms[:6]
        hessian = (hessian_map @ row_terms).reshape(5, 5, -1)
        hessian -= gradient * gradient[:, None]
        # Up to here, eta is in units of sigma.
        gradient[0] /= sigma
        hessian[0] /= sigma
        hessian[:, 0] /= sigma
        return log_likelihood, gradient, hessian

    def build_pymc_log_density(self, z: Any) -> Any:
        return self._build_pymc_log_mixture(
            lambda mean, sd: NORMAL_FAMILY.compute_log_density((z - mean) / sd) - np.log(sd)
        )

    def build_pymc_log_tail(self, z: Any, side: Any) -> Any:
        return self._build_pymc_log_mixture(
            lambda mean, sd: NORMAL_FAMILY.build_pymc_log_tail((z - mean) / sd, side)
        )

    @classmethod
    def _differentiate_components(cls, unconstrained_shapes: FloatArray) -> FloatArray:
        """Return the components' parameters with their derivatives in the unconstrained shapes.

        The axes are: log weight, mean or log SD; the component; and the columns of `_STENCILS`.
        """
        grid = unconstrained_shapes[:, None] + _DIFFERENCE_STEP * _GRID_OFFSETS
        pairs = zip(cls.shapes, grid, strict=True)
        family = cls(**{shape.name: shape.constrain(values) for shape, values in pairs})
        log_weights, means, sds = family.compute_normal_components()
        return np.array([log_weights, means, np.log(sds)]) @ _STENCILS

    def _build_pymc_log_mixture(self, build_log_value: Callable[[Any, Any], Any]) -> Any:
        """Return `_compute_log_mixture` as a PyTensor expression."""
        import pytensor.tensor as pt

        core_term, wide_term = (
            pt.log(weight) + build_log_value(mean, sd)
            for weight, mean, sd in self.compute_components()
        )
        return wide_term + pt.softplus(core_term - wide_term)


@dataclass(frozen=True)
class _ConvolvedMixture(_TwoNormalMixture):
    """The `NormalConvolution` of a mixture of two normals, which is again such a mixture."""

    family: NormalMixtureFamily
    normal_fraction: FloatArray

    def compute_components(self) -> list[tuple[Any, Any, Any]]:
        components = self.family.iter_convolution_components(self.normal_fraction)
        return [(np.exp(log_weight), mean, sd) for log_weight, mean, sd, _ in components]

    def select_rows(self, rows: Any) -> ErrorDistribution:
        if self.normal_fraction.shape[-1] == 1:
            return self
        return _ConvolvedMixture(self.family, self.normal_fraction[..., rows])


def _build_chain_rule_matrices(component_derivatives: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the matrices that map `_compute_row_terms` to the likelihood's gradient and Hessian.

    The five parameters are eta (in units of sigma), log sigma and the three unconstrained shapes.
    The gradient uses the first six row terms, and the flattened Hessian all ten. Both results are
    divided by the likelihood. The argument comes from `_differentiate_components`.
    """
    # The axes are: log weight, mean or log SD; the component; and the parameters.
    first = np.zeros((3, 2, 5))
    second = np.zeros((3, 2, 5, 5))
    first[..., 2:] = component_derivatives[..., 1:4]
    second[..., 2:, 2:] = component_derivatives[..., 4:].reshape(3, 2, 3, 3)
    # On the response's scale, a component has mean eta + sigma * mean, and SD sigma * sd.
    first[1, :, 0] = 1.0
    first[1, :, 1] = component_derivatives[1, :, 0]
    first[2, :, 1] = 1.0
    second[1, :, 1, 1:] = first[1, :, 1:]
    second[1, :, 1:, 1] = first[1, :, 1:]
    # The row terms measure a component's mean in units of its SD.
    sds = np.exp(component_derivatives[2, :, :1])
    first[1] /= sds
    second[1] /= sds[..., None]
    products = np.einsum("aki,bkj->abkij", first, first)
    symmetrized = products + products.swapaxes(0, 1)
    first_order_coefficients = second + np.array(
        [products[0, 0], symmetrized[0, 1], symmetrized[0, 2] + products[1, 1]]
    )
    hessian_coefficients = np.array([*first_order_coefficients, symmetrized[1, 2], products[2, 2]])
    return first.reshape(6, 5).T, hessian_coefficients.reshape(10, 25).T


@jit_compile
def _compute_row_terms(
    lo: FloatArray, hi: FloatArray, eta: FloatArray, sigma: FloatArray, components: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each row's log-likelihood, and the ten terms of which its derivatives are composed.

    The terms alternate between the two components. First come their responsibilities, and then the
    responsibilities times each of the four derivatives from `compute_normal_row_derivatives`.
    `components` contains the log weights, the means and the log SDs.
    """
    log_likelihood = np.empty(len(lo))
    terms = np.empty((10, len(lo)))
    core_log_weight, wide_log_weight = components[0]
    means = components[1]
    sds = np.exp(components[2])
    for row in range(len(lo)):
        core = compute_normal_row_derivatives(
            lo[row], hi[row], eta[row] + sigma[row] * means[0], sigma[row] * sds[0]
        )
        wide = compute_normal_row_derivatives(
            lo[row], hi[row], eta[row] + sigma[row] * means[1], sigma[row] * sds[1]
        )
        core_log_odds = core[0] + core_log_weight - wide[0] - wide_log_weight
        odds = math.exp(-abs(core_log_odds))  # Of the less probable component.
        log_likelihood[row] = wide[0] + wide_log_weight + max(core_log_odds, 0.0) + math.log1p(odds)
        terms[0, row] = (1.0 if core_log_odds > 0 else odds) / (1 + odds)
        terms[1, row] = (odds if core_log_odds > 0 else 1.0) / (1 + odds)
        for k in range(1, 5):
            terms[2 * k, row] = terms[0, row] * core[k]
            terms[2 * k + 1, row] = terms[1, row] * wide[k]
    return log_likelihood, terms
