"""The registry of error families, and the specification of the one that a model uses."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import log_gamma, logistic, mixture, normal, student_t
from .base import ErrorFamily, ShapeParameter
from .transforms import ResponseTransform

ERROR_FAMILIES: dict[str, type[ErrorFamily]] = {
    "normal": normal.NormalFamily,
    "student_t": student_t.StudentTFamily,
    "logistic": logistic.LogisticFamily,
    "mixture": mixture.NormalMixtureFamily,
    "gamma": log_gamma.GammaFamily,
    "weibull": log_gamma.WeibullFamily,
}


@dataclass(frozen=True)
class FamilySpec:
    """The error family that a model uses.

    Attributes
    ----------
    name
        A key of `ERROR_FAMILIES`.
    fixed_shapes
        The values of the shape parameters that the user fixed, by name.
    log_of_base
        The natural log of the transform's base, if the response's shape depends on it; otherwise 1.
    """

    name: str = "normal"
    fixed_shapes: dict[str, float] = field(default_factory=dict)
    log_of_base: float = 1.0

    @classmethod
    def from_transform(
        cls, name: str, fixed_shapes: dict[str, float], transform: ResponseTransform
    ) -> "FamilySpec":
        """Return the specification of the family `name`, for a response under `transform`."""
        if ERROR_FAMILIES[name].response_shape_exponent:
            return cls(name, fixed_shapes, transform.log_of_base)
        return cls(name, fixed_shapes)

    @property
    def family_class(self) -> type[ErrorFamily]:
        """The class that implements the family."""
        return ERROR_FAMILIES[self.name]

    @property
    def is_normal(self) -> bool:
        """Whether the errors are normal."""
        return self.name == "normal"

    @property
    def estimated_shapes(self) -> list[ShapeParameter]:
        """The shape parameters that are not fixed."""
        return [shape for shape in self.family_class.shapes if shape.name not in self.fixed_shapes]

    @property
    def breakdown_point(self) -> float:
        """The proportion of rows that can be arbitrary outliers without sigma diverging."""
        return self.family_class.compute_breakdown_point(**self.fixed_shapes)

    def compute_response_shape(self, log_sigma: Any) -> Any:
        """Return the shape parameter of a gamma or Weibull response, at `log_sigma`."""
        exponent = self.family_class.response_shape_exponent
        return (self.log_of_base * np.exp(log_sigma)) ** -exponent

    def constrain_shapes(self, unconstrained_shapes: Iterable[Any]) -> dict[str, Any]:
        """Return every shape by name, given an unconstrained value for each estimated one."""
        pairs = zip(self.estimated_shapes, unconstrained_shapes, strict=True)
        shapes = self.fixed_shapes | {shape.name: shape.constrain(value) for shape, value in pairs}
        if self.family_class.is_sigma_dependent:
            shapes["shape"] = self.compute_response_shape(0.0)
        return shapes

    def build_distribution(self, unconstrained_shapes: Iterable[Any]) -> ErrorFamily:
        """Return the error distribution, given an unconstrained value for each estimated shape."""
        return self.family_class(**self.constrain_shapes(unconstrained_shapes))
