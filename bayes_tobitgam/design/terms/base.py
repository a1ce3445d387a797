"""The interface of every term: a label, a name for each coefficient, and a penalty."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...model.predictors import MEAN_PREDICTOR, Predictor
from ...utils.typing import IntArray

UNPENALIZED = -1  # The scale index of a coefficient that has no penalty.


@dataclass(frozen=True)
class Penalty:
    """Independent zero-mean normal priors on a term's coefficients.

    Attributes
    ----------
    scale_indices
        For each coefficient, the index of its prior scale in `scale_names`, or -1 if it is
        unpenalized.
    scale_names
        The name of each scale.
    parameter_prior_scales
        The penalty's additional parameters: each name, with the scale of its half-Student-t prior.
        They are positive and dimensionless, and are estimated with the scales.
    relative_precision
        A function of those parameters that returns a multiplier for each coefficient's precision.
        It must use only operators that both NumPy and PyTensor support.
    """

    scale_indices: IntArray
    scale_names: Sequence[str] = ()
    parameter_prior_scales: Mapping[str, float] = field(default_factory=dict)
    relative_precision: Callable[..., Any] | None = None


class TermBlock:
    """The block of coefficients that belongs to one term."""

    @property
    @abstractmethod
    def label(self) -> str:
        """The term's name, which is unique within a model."""

    @property
    @abstractmethod
    def coefficient_names(self) -> list[str]:
        """The name of each coefficient."""

    @property
    @abstractmethod
    def penalty(self) -> Penalty:
        """The prior on the coefficients."""

    @property
    def coefficient_count(self) -> int:
        """The number of coefficients."""
        return len(self.penalty.scale_indices)

    @property
    def scale_names(self) -> list[str]:
        """The names of the penalty's scales, followed by those of its parameters."""
        penalty = self.penalty
        parameter_names = [f"{self.label}, {name}" for name in penalty.parameter_prior_scales]
        return [*penalty.scale_names, *parameter_names]

    @property
    def predictor(self) -> Predictor:
        """The predictor that the term adds to."""
        return MEAN_PREDICTOR
