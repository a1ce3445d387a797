"""Conversion of PyMC's and PreliZ's distributions to this package's priors."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from ..exceptions import TobitGAMError
from . import priors
from .priors import PriorDistribution

CUSTOM_PRIOR_REMEDY = "For any other prior, extend the model that to_pymc() returns."

# By the name of PyMC's operator, the prior for that operator's parameters.
_PYMC_CONSTRUCTORS: dict[str, Callable[..., PriorDistribution]] = {
    "normal": priors.NormalPrior,
    "t": priors.StudentTPrior,
    "halfnormal": lambda _, sigma: priors.HalfNormalPrior(sigma),  # Its location is always zero.
    "halfstudentt": priors.HalfStudentTPrior,
    "halfcauchy": priors.HalfCauchyPrior,
    "exponential": lambda scale: priors.ExponentialPrior(1 / scale),
    "gamma": lambda alpha, scale: priors.GammaPrior(alpha, 1 / scale),
    "invgamma": priors.InverseGammaPrior,
    "lognormal": priors.LogNormalPrior,
    "beta": priors.BetaPrior,
}
_USER_FAMILIES = (*priors.COEFFICIENT_FAMILIES, *priors.SCALE_FAMILIES, priors.BetaPrior)


def convert_distribution(value: Any, subject: str) -> PriorDistribution | None:
    """Return a PyMC or PreliZ distribution as a prior, or None if `value` is neither.

    `subject` names the parameter in error messages. Neither library is imported to test `value`.
    """
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, PriorDistribution):
        prior = value
    elif package == "pytensor":
        prior = _convert_pymc(value, subject)
    elif package == "preliz":
        prior = _convert_preliz(value, subject)
    else:
        return None
    for name, parameter in prior.parameters.items():
        if not np.isfinite(parameter) or (parameter <= 0 and name != "mu"):
            requirement = "finite" if name == "mu" else "finite and positive"
            raise TobitGAMError(
                f"In Priors, {subject} has the prior {prior.format_description()}, whose {name} "
                f"must be {requirement}."
            )
    return prior


def _convert_pymc(variable: Any, subject: str) -> PriorDistribution:
    """Return the prior for an unnamed PyMC distribution with constant scalar parameters."""
    operator: Any = getattr(variable.owner, "op", None)
    if not hasattr(operator, "dist_params"):
        raise _build_family_error("a PyTensor expression", subject)
    family = type(operator).__name__.removesuffix("RV")
    if operator.name not in _PYMC_CONSTRUCTORS:
        raise _build_family_error(family, subject)
    if variable.name is not None:
        raise TobitGAMError(
            f"In Priors, {subject} has the model variable {variable.name!r}. Pass an unnamed "
            "distribution, as in pm.Normal.dist(0, 1)."
        )
    if variable.ndim:
        raise _build_shape_error(family, subject)
    values = [_evaluate_constant(value, subject) for value in operator.dist_params(variable.owner)]
    with np.errstate(divide="ignore"):
        return _PYMC_CONSTRUCTORS[operator.name](*values)


def _evaluate_constant(parameter: Any, subject: str) -> np.float64:
    """Return the value of a PyTensor expression of constants."""
    from pytensor.compile import Mode
    from pytensor.graph.basic import Constant
    from pytensor.graph.traversal import graph_inputs

    if not all(isinstance(root, Constant) for root in graph_inputs([parameter])):
        raise TobitGAMError(
            f"In Priors, the prior of {subject} depends on another variable, but its parameters "
            f"must be numbers. {CUSTOM_PRIOR_REMEDY}"
        )
    if isinstance(parameter, Constant):
        value = parameter.data
    else:
        value = parameter.eval(mode=Mode(linker="py", optimizer=None))
    # PyMC 5 computes some parameters in single precision, whose decimal text has no added digits.
    return np.float64(str(value[()]))


def _convert_preliz(distribution: Any, subject: str) -> PriorDistribution:
    """Return the prior for a PreliZ distribution, whose attributes are PyMC's parameters."""
    family = type(distribution).__name__
    prior_class = priors.PRIOR_FAMILIES.get(family)
    if prior_class not in _USER_FAMILIES:
        raise _build_family_error(family, subject)
    if not distribution.is_frozen:
        raise TobitGAMError(
            f"In Priors, the {family} prior of {subject} has no parameters. Give them, or set "
            "them with preliz.maxent."
        )
    values = [getattr(distribution, field.name) for field in fields(prior_class)]
    if any(np.ndim(value) for value in values):
        raise _build_shape_error(family, subject)
    return prior_class(*map(np.float64, values))


def _build_family_error(family: str, subject: str) -> TobitGAMError:
    """Return the error for a distribution of an unsupported family."""
    names = ", ".join(prior_class.family for prior_class in _USER_FAMILIES)
    return TobitGAMError(
        f"In Priors, the prior of {subject} is {family}, which is not supported. The families are "
        f"{names}. {CUSTOM_PRIOR_REMEDY}"
    )


def _build_shape_error(family: str, subject: str) -> TobitGAMError:
    """Return the error for a distribution that is not scalar."""
    return TobitGAMError(
        f"In Priors, the {family} prior of {subject} is an array, but must be a scalar. For "
        "different priors on several parameters, name each in a dict."
    )
