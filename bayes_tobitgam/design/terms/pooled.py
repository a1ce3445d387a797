"""s(x, by=g, pool=True): each group's deviation from a shared curve, as random effects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ...formula.syntax import FormulaNode
from ...model.layout import RandomEffectShape
from ...utils.typing import FloatArray, IntArray
from ..variables import Variable, VariableValues
from .base import Penalty, TermBlock
from .curve import SplineBlock
from .smooth import BasisOptions, BoundSmooth, SmoothTerm

# One group's rows seldom support a larger basis, and the cost is quadratic in its dimension.
_DEFAULT_POOLED_KAPPA = 10
# The scales of the intercept, the slope and the non-linear columns, as tables name them.
_SCALE_NAMES = ("level", "slope", "wiggle")


@dataclass(frozen=True)
class PooledSmoothTerm:
    """A pooled smooth in a formula.

    `smooth_term` is the smooth without its `by`, and `group` is the grouping variable.
    `has_intercept` and `has_slope` are false if another term has those effects for the groups.
    """

    smooth_term: SmoothTerm
    group: FormulaNode
    has_intercept: bool = True
    has_slope: bool = True

    @property
    def label(self) -> str:
        """The term's normalized text."""
        unpooled_label = replace(self.smooth_term, by=self.group.arguments[0]).label
        return unpooled_label.removesuffix(")") + ", pool=True)"


@dataclass(frozen=True)
class PooledSmoothBlock(TermBlock):
    """Each group's random effects: an intercept, and a coefficient per column of `spline_block`."""

    term: PooledSmoothTerm
    group_variable: Variable
    spline_block: SplineBlock

    @classmethod
    def from_data(
        cls,
        term: PooledSmoothTerm,
        smooth: BoundSmooth,
        group_variable: Variable,
        variable_values: VariableValues,
        weights: FloatArray,
    ) -> Self:
        """Return the block, with one penalized basis built from the rows of all groups."""
        basis_options = BasisOptions(_DEFAULT_POOLED_KAPPA, "quantile", is_penalized=True)
        unique_values = smooth.find_unique_values(variable_values)
        spline_block = SplineBlock.from_data(
            smooth, unique_values, basis_options, variable_values, weights
        )
        return cls(term, group_variable, spline_block)

    @property
    def label(self) -> str:
        return self.term.label

    @cached_property
    def shape(self) -> RandomEffectShape:
        """The dimensions and covariance structure of the effects, which are uncorrelated."""
        included_types = self._effect_types[self._effect_types >= 0]
        _, scale_indices = np.unique(included_types, return_inverse=True)
        group_count = len(self.group_variable.levels)
        return RandomEffectShape(
            group_count, tuple(scale_indices.tolist()), is_correlated=False, centering=None
        )

    @property
    def coefficient_names(self) -> list[str]:
        return [
            f"{self.label}[{level}, {effect_number}]"
            for effect_number in range(1, self.shape.effect_count + 1)
            for level in self.group_variable.levels
        ]

    @cached_property
    def penalty(self) -> Penalty:
        scale_names = [
            f"{self.label}, {_SCALE_NAMES[effect_type]}"
            for effect_type in np.unique(self._effect_types)
            if effect_type >= 0
        ]
        return Penalty(np.repeat(self.shape.scale_indices, self.shape.group_count), scale_names)

    def compute_values(self, variable_values: VariableValues, derivative: int = 0) -> FloatArray:
        """Return the values that a group's effects multiply in each row, or their derivative."""
        spline_columns = self.spline_block.compute_columns(variable_values, derivative)
        intercept = np.full(len(spline_columns), derivative == 0)
        return np.column_stack([intercept, spline_columns])[:, self._effect_types >= 0]

    @cached_property
    def _effect_types(self) -> IntArray:
        """The index in `_SCALE_NAMES` of the intercept and each spline column; -1 if excluded."""
        # The spline's scale index is -1 for its linear column and 0 for its penalized columns.
        effect_types = np.append(0, self.spline_block.scale_indices + 2)
        is_included = np.array([self.term.has_intercept, self.term.has_slope, True])
        return np.where(is_included[effect_types], effect_types, -1)
