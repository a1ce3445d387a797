"""The error distributions as PyMC distributions, for the reference and the whitened models."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from ..distributions.base import ErrorFamily, build_pymc_log_probability
from ..distributions.families import FamilySpec
from ..distributions.transforms import RESPONSE_TRANSFORMS, ResponseTransform

IDENTITY_TRANSFORM = RESPONSE_TRANSFORMS[None]


def build_symbolic_distribution(family_spec: FamilySpec, unconstrained_shapes: Any) -> ErrorFamily:
    """Return the error distribution with its shape parameters as float64 tensors.

    `unconstrained_shapes` is a vector of the estimated ones, and is unused if there are none.
    """
    shape_count = len(family_spec.estimated_shapes)
    shapes = family_spec.constrain_shapes(unconstrained_shapes[j] for j in range(shape_count))
    return family_spec.family_class(
        **{name: pt.cast(value, "float64") for name, value in shapes.items()}
    )


def build_response_distribution(
    distribution: Any,
    mu: Any,
    sigma: Any,
    side: Any = 1.0,
    transform: ResponseTransform = IDENTITY_TRANSFORM,
) -> Any:
    """Return the PyMC distribution of ``side * (mu + sigma * error)``, in the response's units.

    A `side` of -1 turns a right-censored row into a left-censored one.
    """
    family = type(distribution)

    def logp(value: Any, mu: Any, sigma: Any, side: Any, *shapes: Any) -> Any:
        """Return the log density, including the log Jacobian of `transform`."""
        transformed = transform_response_tensor(value, transform)
        z = (side * transformed - mu) / sigma
        log_density = family(*shapes).build_pymc_log_density(z) - pt.log(sigma)
        if transform.is_log:
            log_density -= pt.log(transform.log_of_base * value)
        elif transform.name:  # The square-root transform.
            log_density -= pt.log(2 * transformed)
        return log_density

    def logcdf(value: Any, mu: Any, sigma: Any, side: Any, *shapes: Any, **_: Any) -> Any:
        """Return the log of the distribution function."""
        z = (side * transform_response_tensor(value, transform) - mu) / sigma
        return family(*shapes).build_pymc_log_tail(z, side)

    return pm.CustomDist.dist(
        *_collect_parameters(distribution, mu, sigma, side),
        logp=logp,
        logcdf=logcdf,
        random=_build_random_function(family, transform),
        class_name=family.__name__,
    )


def build_interval_distribution(
    distribution: Any,
    mu: Any,
    sigma: Any,
    hi: Any,
    transform: ResponseTransform = IDENTITY_TRANSFORM,
) -> Any:
    """Return a PyMC distribution whose `logp` is the log probability of an interval.

    The interval runs from the observed value, in the response's units, to `hi`, which is on the
    transformed scale.
    """
    family = type(distribution)

    def logp(value: Any, mu: Any, sigma: Any, hi: Any, *shapes: Any) -> Any:
        """Return the log probability of the interval from `value` to `hi`."""
        z_lo = (transform_response_tensor(value, transform) - mu) / sigma
        z_hi = (hi - mu) / sigma
        return build_pymc_log_probability(family(*shapes), z_lo, z_hi)

    return pm.CustomDist.dist(
        *_collect_parameters(distribution, mu, sigma, hi),
        logp=logp,
        random=_build_random_function(family, transform),
        class_name=family.__name__,
    )


def transform_response_tensor(value: Any, transform: ResponseTransform) -> Any:
    """Return the tensor `value` on the transformed scale."""
    if not transform.is_log:
        return pt.sqrt(value) if transform.name else value
    log_value = pt.log(value) / transform.log_of_base
    return pt.maximum(log_value, transform.transformed_floor) if transform.has_floor else log_value


def _collect_parameters(distribution: Any, mu: Any, sigma: Any, extra: Any) -> list[Any]:
    """Return mu, sigma, `extra` and then the distribution's shapes, as float64 tensors."""
    if isinstance(distribution, ErrorFamily):
        distribution = distribution.bind_log_sigma(pt.log(sigma))
    parameters = (mu, sigma, extra, *vars(distribution).values())
    return [pt.cast(value, "float64") for value in parameters]


def _build_random_function(family: Any, transform: ResponseTransform) -> Callable[..., Any]:
    """Return the `random` argument of `pm.CustomDist` for the class `family`."""

    def draw_response(mu: Any, sigma: Any, _: Any, *shapes: Any, rng: Any, size: Any) -> Any:
        """Return latent draws, before censoring, in the response's units."""
        errors = family(*shapes).sample_errors(size or np.broadcast(mu, sigma).shape, rng)
        return transform.inverse_transform(mu + sigma * errors)

    return draw_response
