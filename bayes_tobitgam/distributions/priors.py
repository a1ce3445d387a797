"""The families of priors, under PyMC's names and with PyMC's parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from ..utils.typing import BoolArray, FloatArray, IntArray
from .prior_kernel import PriorKernel

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_EDGE_SCALE = 0.25  # Of the logistic noise in `SoftUniformPrior`.


@dataclass(frozen=True)
class PriorDistribution(ABC):
    """Independent priors of one family.

    Each field is a parameter of the family: a number, or an array with an entry for each element.
    """

    family: ClassVar[str]  # The name in PyMC and PreliZ, in `PRIOR_FAMILIES` and in saved files.

    @property
    def parameters(self) -> dict[str, Any]:
        """The family's parameters, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def kernel(self) -> PriorKernel:
        """The log density of the value, or of its log or logit if it is bounded."""
        raise NotImplementedError(f"A {self.family} prior cannot be put on a variance parameter.")

    def compute_log_density(self, x: FloatArray) -> FloatArray:
        """Return the normalized log density of each element."""
        log_density: FloatArray = self.kernel.compute_log_density(x)
        return log_density

    @abstractmethod
    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        """Return the quantiles at `probabilities`."""

    def to_pymc(self, size: int | None = None) -> Any:
        """Return the same distribution as an unnamed PyMC one, with `size` elements if given."""
        import pymc as pm

        parameters = {name: np.float64(value) for name, value in self.parameters.items()}
        return getattr(pm, self.family).dist(**parameters, size=size)

    def to_spec(self) -> dict[str, Any]:
        """Return the family and the parameters as JSON, which `restore_distribution` reads."""
        parameters = {name: np.asarray(value).tolist() for name, value in self.parameters.items()}
        return {"family": self.family} | parameters

    def format_description(self, digits: int = 3) -> str:
        """Return the family and parameters of a single element, as in "Normal(mu=0, sigma=1)"."""
        arguments = [
            f"{name}={float(f'{value:.{digits}g}'):.10g}" for name, value in self.parameters.items()
        ]
        return f"{self.family}({', '.join(arguments)})"


@dataclass(frozen=True)
class FlatPrior(PriorDistribution):
    """The improper uniform prior."""

    family = "Flat"

    @property
    def kernel(self) -> PriorKernel:
        return PriorKernel()

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        return np.where(probabilities < 0.5, -np.inf, np.inf)


@dataclass(frozen=True)
class NormalPrior(PriorDistribution):
    """The normal distribution."""

    family = "Normal"
    mu: Any
    sigma: Any

    @property
    def kernel(self) -> PriorKernel:
        constant = -np.log(self.sigma) - _LOG_SQRT_TWO_PI
        return PriorKernel(constant, center=self.mu, precision=1 / self.sigma**2)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        quantiles: FloatArray = self.mu + self.sigma * special.ndtri(probabilities)
        return quantiles


@dataclass(frozen=True)
class StudentTPrior(PriorDistribution):
    """Student's t distribution."""

    family = "StudentT"
    nu: Any
    mu: Any
    sigma: Any

    def compute_log_density(self, x: FloatArray) -> FloatArray:
        width = self.sigma * np.sqrt(self.nu)
        log_normalizer = np.log(width) + special.betaln(0.5, self.nu / 2)
        return -(self.nu + 1) / 2 * np.log1p(((x - self.mu) / width) ** 2) - log_normalizer

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        quantiles: FloatArray = self.mu + self.sigma * special.stdtrit(self.nu, probabilities)
        return quantiles


@dataclass(frozen=True)
class SoftUniformPrior(PriorDistribution):
    """A uniform variable between `lower` and `upper`, plus logistic noise.

    The density has a flat top and exponential tails, and is smooth and strictly log-concave.
    """

    family = "SoftUniform"
    lower: Any
    upper: Any

    @property
    def sd(self) -> Any:
        """The standard deviation."""
        return np.sqrt((self.upper - self.lower) ** 2 / 12 + (math.pi * _EDGE_SCALE) ** 2 / 3)

    @property
    def kernel(self) -> PriorKernel:
        width = self.upper - self.lower
        return PriorKernel(
            np.log(-np.expm1(-width / _EDGE_SCALE) / width),
            edge_rate=1 / _EDGE_SCALE,
            lower=self.lower,
            lower_weight=1.0,
            upper=self.upper,
            upper_weight=1.0,
        )

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        width = (self.upper - self.lower) / _EDGE_SCALE
        ratio = np.expm1(-probabilities * width) / np.expm1((probabilities - 1) * width)
        return self.lower + _EDGE_SCALE * (probabilities * width + np.log(ratio))

    def to_pymc(self, size: int | None = None) -> Any:
        import pymc as pm
        import pytensor.tensor as pt

        def compute_logp(x: Any, *_: Any) -> Any:
            """Return the log density."""
            return self.kernel.compute_log_density(x, pt.expm1, pt.softplus)

        def draw_values(lower: Any, upper: Any, rng: Any, size: Any) -> Any:
            """Return random draws."""
            return rng.logistic(rng.uniform(lower, upper, size), _EDGE_SCALE)

        return pm.CustomDist.dist(
            np.float64(self.lower),
            np.float64(self.upper),
            logp=compute_logp,
            random=draw_values,
            support_point=lambda variable, size, lower, upper: (lower + upper) / 2,
            class_name=self.family,
            size=size,
        )


@dataclass(frozen=True)
class BetaPrior(PriorDistribution):
    """The beta distribution."""

    family = "Beta"
    alpha: Any
    beta: Any

    @property
    def kernel(self) -> PriorKernel:
        constant = -special.betaln(self.alpha, self.beta)
        return PriorKernel(constant, edge_rate=1.0, lower_weight=self.alpha, upper_weight=self.beta)

    def compute_log_density(self, x: FloatArray) -> FloatArray:
        powers = special.xlogy(self.alpha - 1, x) + special.xlog1py(self.beta - 1, -x)
        return powers - special.betaln(self.alpha, self.beta)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        return special.betaincinv(self.alpha, self.beta, probabilities)


@dataclass(frozen=True)
class ScalePrior(PriorDistribution):
    """A prior on positive numbers."""

    @property
    @abstractmethod
    def scale(self) -> Any:
        """A typical value."""

    @property
    def vanishes_at_zero(self) -> bool:
        """Whether the density tends to zero with the value, so that its mode is positive."""
        return False

    @cached_property
    def density_kernel(self) -> PriorKernel:
        """The log density of the value itself, as a function of the value's logarithm."""
        return self.kernel.remove_log_jacobian()

    @abstractmethod
    def divide_by_unit(self, unit: float) -> Self:
        """Return the prior of ``x / unit``."""

    @abstractmethod
    def compute_cdf(self, x: float) -> float:
        """Return the probability of a value below `x`."""

    def compute_log_density(self, x: FloatArray) -> FloatArray:
        log_density: FloatArray = self.density_kernel.compute_log_density(np.log(x))
        return log_density


@dataclass(frozen=True)
class HalfNormalPrior(ScalePrior):
    """The absolute value of a normal variable with mean zero."""

    family = "HalfNormal"
    sigma: Any

    @property
    def scale(self) -> Any:
        return self.sigma

    @property
    def kernel(self) -> PriorKernel:
        constant = math.log(2 / math.sqrt(math.pi)) - 1
        return PriorKernel(constant, np.log(math.sqrt(2) * self.sigma), slope=1.0, exp_rate=2.0)

    def divide_by_unit(self, unit: float) -> Self:
        return replace(self, sigma=self.sigma / unit)

    def compute_cdf(self, x: float) -> float:
        return float(2 * special.ndtr(x / self.sigma) - 1)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        return NormalPrior(0.0, self.sigma).compute_quantiles((1 + probabilities) / 2)


@dataclass(frozen=True)
class HalfStudentTPrior(ScalePrior):
    """The absolute value of a Student-t variable with median zero."""

    family = "HalfStudentT"
    nu: Any
    sigma: Any

    @property
    def scale(self) -> Any:
        return self.sigma

    @property
    def kernel(self) -> PriorKernel:
        log_width = np.log(self.sigma * np.sqrt(self.nu))
        return PriorKernel(
            math.log(2) - special.betaln(0.5, self.nu / 2),
            center=log_width,
            slope=1.0,
            edge_rate=2.0,
            upper=log_width,
            upper_weight=(self.nu + 1) / 2,
        )

    def divide_by_unit(self, unit: float) -> Self:
        return replace(self, sigma=self.sigma / unit)

    def compute_cdf(self, x: float) -> float:
        return float(2 * special.stdtr(self.nu, x / self.sigma) - 1)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        return StudentTPrior(self.nu, 0.0, self.sigma).compute_quantiles((1 + probabilities) / 2)


@dataclass(frozen=True)
class HalfCauchyPrior(ScalePrior):
    """The half-Cauchy distribution with scale `beta`."""

    family = "HalfCauchy"
    beta: Any

    @property
    def scale(self) -> Any:
        return self.beta

    @property
    def kernel(self) -> PriorKernel:
        return HalfStudentTPrior(1.0, self.beta).kernel

    def divide_by_unit(self, unit: float) -> Self:
        return replace(self, beta=self.beta / unit)

    def compute_cdf(self, x: float) -> float:
        return 2 / math.pi * math.atan(x / self.beta)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        quantiles: FloatArray = self.beta * np.tan(math.pi / 2 * probabilities)
        return quantiles


@dataclass(frozen=True)
class ExponentialPrior(ScalePrior):
    """The exponential distribution with rate `lam`."""

    family = "Exponential"
    lam: Any

    @property
    def scale(self) -> Any:
        return 1 / self.lam

    @property
    def kernel(self) -> PriorKernel:
        return GammaPrior(1.0, self.lam).kernel

    def divide_by_unit(self, unit: float) -> Self:
        return replace(self, lam=self.lam * unit)

    def compute_cdf(self, x: float) -> float:
        return -math.expm1(-self.lam * x)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        quantiles: FloatArray = -np.log1p(-probabilities) / self.lam
        return quantiles


@dataclass(frozen=True)
class GammaPrior(ScalePrior):
    """The gamma distribution with shape `alpha` and rate `beta`."""

    family = "Gamma"
    alpha: Any
    beta: Any

    @property
    def scale(self) -> Any:
        return self.alpha / self.beta

    @property
    def vanishes_at_zero(self) -> bool:
        return bool(self.alpha > 1)

    @property
    def kernel(self) -> PriorKernel:
        constant = -special.gammaln(self.alpha) - 1
        return PriorKernel(constant, -np.log(self.beta), slope=self.alpha, exp_rate=1.0)

    def divide_by_unit(self, unit: float) -> Self:
        return replace(self, beta=self.beta * unit)

    def compute_cdf(self, x: float) -> float:
        return float(special.gammainc(self.alpha, self.beta * x))

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        return special.gammaincinv(self.alpha, probabilities) / self.beta


@dataclass(frozen=True)
class InverseGammaPrior(ScalePrior):
    """The inverse gamma distribution with shape `alpha` and scale `beta`."""

    family = "InverseGamma"
    alpha: Any
    beta: Any

    @property
    def scale(self) -> Any:
        return self.beta / self.alpha

    @property
    def vanishes_at_zero(self) -> bool:
        return True

    @property
    def kernel(self) -> PriorKernel:
        constant = -special.gammaln(self.alpha) - 1
        return PriorKernel(constant, np.log(self.beta), slope=-self.alpha, exp_rate=-1.0)

    def divide_by_unit(self, unit: float) -> Self:
        return replace(self, beta=self.beta / unit)

    def compute_cdf(self, x: float) -> float:
        return float(special.gammaincc(self.alpha, self.beta / x))

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore", over="ignore"):  # A tiny alpha has infinite quantiles.
            return self.beta / special.gammainccinv(self.alpha, probabilities)


@dataclass(frozen=True)
class LogNormalPrior(ScalePrior):
    """The distribution whose logarithm is normal with mean `mu` and SD `sigma`."""

    family = "LogNormal"
    mu: Any
    sigma: Any

    @property
    def scale(self) -> Any:
        return np.exp(self.mu)

    @property
    def vanishes_at_zero(self) -> bool:
        return True

    @property
    def kernel(self) -> PriorKernel:
        return NormalPrior(self.mu, self.sigma).kernel

    def divide_by_unit(self, unit: float) -> Self:
        return replace(self, mu=self.mu - math.log(unit))

    def compute_cdf(self, x: float) -> float:
        return float(special.ndtr((math.log(x) - self.mu) / self.sigma))

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        return np.exp(NormalPrior(self.mu, self.sigma).compute_quantiles(probabilities))


@dataclass(frozen=True)
class ScalePriorVector:
    """Independent priors on the elements of tau, of any families.

    Attributes
    ----------
    elements
        Each element's prior.
    user_keys
        By the index of each element whose prior the user gave, the name under which it was given.
    """

    elements: tuple[ScalePrior, ...]
    user_keys: Mapping[int, str]

    @classmethod
    def from_spec(cls, spec: list[dict[str, Any]]) -> Self:
        """Return the priors that `to_spec` described, without their keys."""
        return cls(tuple(map(restore_distribution, spec)), {})

    def to_spec(self) -> list[dict[str, Any]]:
        """Return each element's family and parameters as JSON."""
        return [element.to_spec() for element in self.elements]

    @cached_property
    def scale(self) -> FloatArray:
        """A typical value of each element."""
        return np.array([element.scale for element in self.elements], np.float64)

    @cached_property
    def vanishes_at_zero(self) -> BoolArray:
        """Whether each element's density tends to zero with its value."""
        return np.array([element.vanishes_at_zero for element in self.elements], bool)

    @cached_property
    def kernel(self) -> PriorKernel:
        """The log density of the elements' logarithms."""
        return PriorKernel.concatenate([element.kernel for element in self.elements])

    @cached_property
    def density_kernel(self) -> PriorKernel:
        """The log density of the elements themselves, as a function of their logarithms."""
        return self.kernel.remove_log_jacobian()

    def select_elements(self, indices: IntArray | slice) -> "ScalePriorVector":
        """Return the priors at `indices`, without their keys, for a fit that gives a start."""
        selected = np.arange(len(self.elements))[indices]
        return ScalePriorVector(tuple(self.elements[index] for index in selected), {})

    def divide_by_unit(self, units: FloatArray) -> Self:
        """Return the priors of ``x / units``."""
        pairs = zip(self.elements, units, strict=True)
        return replace(self, elements=tuple(prior.divide_by_unit(unit) for prior, unit in pairs))

    def stack_elements(self, indices: IntArray) -> ScalePrior:
        """Return one prior with array parameters, for elements of the same family."""
        selected = [self.elements[index] for index in indices]
        arrays = {
            name: np.array([prior.parameters[name] for prior in selected])
            for name in selected[0].parameters
        }
        return replace(selected[0], **arrays)


COEFFICIENT_FAMILIES = (NormalPrior, StudentTPrior)
SCALE_FAMILIES = (
    HalfNormalPrior,
    HalfStudentTPrior,
    HalfCauchyPrior,
    ExponentialPrior,
    GammaPrior,
    InverseGammaPrior,
    LogNormalPrior,
)
PRIOR_FAMILIES: dict[str, type[PriorDistribution]] = {
    prior.family: prior
    for prior in (*COEFFICIENT_FAMILIES, *SCALE_FAMILIES, BetaPrior, SoftUniformPrior, FlatPrior)
}
STANDARD_NORMAL_PRIOR = NormalPrior(0.0, 1.0)


def restore_distribution(spec: Mapping[str, Any]) -> Any:
    """Return the prior that `PriorDistribution.to_spec` described."""
    parameters = {name: np.float64(value) for name, value in spec.items() if name != "family"}
    return PRIOR_FAMILIES[spec["family"]](**parameters)
