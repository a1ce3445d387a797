"""Random intercepts and slopes. Each row stores its group's index instead of indicator columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...exceptions import DataError
from ...formula.syntax import FormulaNode
from ...utils.typing import FloatArray
from ..variables import Variable, VariableValues
from .base import Penalty, TermBlock
from .linear import LinearBlock, encode_linear_terms
from .mixed import RandomEffectTerm

MAX_EFFECTS_PER_TERM = 8  # A term has a correlation for each pair of effects.
# A covariate's distance from zero, in standard deviations. Beyond it, the covariate is nearly
# collinear with the intercept.
_MAX_STANDARDIZED_MEAN = 10.0
_COLLINEARITY_TOLERANCE = 1e-10  # A centered column's norm, relative to the original's.


@dataclass(frozen=True)
class RandomEffect(TermBlock):
    """A random intercept or slope, with one coefficient for each group.

    Attributes
    ----------
    is_re_call
        Whether the formula wrote it as re(), which determines its label.
    slope, column_index
        The linear term and the index of its column that the effect multiplies. `slope` is None
        for an intercept.
    time_origins
        The origin that is subtracted from each date in `slope`.
    centering
        A coefficient for each effect in the same correlated set, including this one. The model is
        fitted on this effect's column minus that combination of the set's columns. It is empty if
        the column is not centered.
    """

    group_variable: Variable
    is_re_call: bool
    slope: LinearBlock | None = None
    column_index: int = 0
    time_origins: tuple[tuple[FormulaNode, float], ...] = ()
    centering: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        """The name of the column that the effect multiplies, which is "1" for an intercept."""
        return "1" if self.slope is None else self.slope.coefficient_names[self.column_index]

    @property
    def label(self) -> str:
        group = self.group_variable
        return group.label if self.is_re_call else f"{self.name}|{group.expression.label}"

    @property
    def coefficient_names(self) -> list[str]:
        return [f"{self.label}[{level}]" for level in self.group_variable.levels]

    @property
    def penalty(self) -> Penalty:
        return Penalty(np.zeros(len(self.group_variable.levels), dtype=np.intp), [self.label])

    @property
    def numeric_variables(self) -> list[Variable]:
        """The numeric and time variables that the effect multiplies."""
        variables = self.slope.variables if self.slope else ()
        return [variable for variable in variables if variable.kind != "factor"]

    def compute_values(self, variable_values: VariableValues) -> FloatArray:
        """Return the effect's column before centering."""
        if self.slope is None:
            return np.ones(len(variable_values[self.group_variable.node]))
        shifted_times = {node: variable_values[node] - origin for node, origin in self.time_origins}
        return self.slope.compute_columns(variable_values | shifted_times)[:, self.column_index]


CorrelatedEffects = tuple[RandomEffect, ...]


def build_random_effects(
    terms: Sequence[RandomEffectTerm],
    variables: Mapping[FormulaNode, Variable],
    variable_values: VariableValues,
    weights: FloatArray,
) -> tuple[CorrelatedEffects, ...]:
    """Return the terms' effects in correlated sets, after checking that each is identified."""
    effect_sets: list[CorrelatedEffects] = []
    for term in terms:
        effects = _encode_effects(term, variables, variable_values)
        effect_sets += [effects] if term.is_correlated else [(effect,) for effect in effects]
    _check_effects_identified(effect_sets, variable_values)
    for effects in effect_sets:
        _check_not_saturated(effects, variable_values, weights)
    return tuple(_center_effects(effects, variable_values, weights) for effects in effect_sets)


def build_centering_matrix(effects: Sequence[RandomEffect]) -> FloatArray:
    """Return M, such that the fitted columns are ``Z @ M`` and the reported effects ``M @ u``."""
    matrix = np.eye(len(effects))
    for index, effect in enumerate(effects):
        if effect.centering:
            matrix[:, index] -= effect.centering
    return matrix


def compute_centered_columns(
    effects: Sequence[RandomEffect], variable_values: VariableValues
) -> FloatArray:
    """Return the columns on which a set of correlated effects is fitted."""
    columns = np.column_stack([effect.compute_values(variable_values) for effect in effects])
    if any(effect.centering for effect in effects):
        return columns @ build_centering_matrix(effects)
    return columns


def _encode_effects(
    term: RandomEffectTerm,
    variables: Mapping[FormulaNode, Variable],
    variable_values: VariableValues,
) -> CorrelatedEffects:
    """Return an effect for each column that the same expression would give as fixed terms."""
    group = variables[term.group]
    effects = [RandomEffect(group, term.is_re_call)] if term.has_intercept else []
    for slope in encode_linear_terms(term.slopes, variables, has_intercept=term.has_intercept):
        if len(effects) + slope.coefficient_count > MAX_EFFECTS_PER_TERM:
            raise DataError(
                f"The groups of {group.expression} would each have over {MAX_EFFECTS_PER_TERM} "
                "random effects. Use fewer slopes; for a factor f within g, write (1 | g/f)."
            )
        time_nodes = [variable.node for variable in slope.variables if variable.kind == "time"]
        time_origins = tuple(
            (node, float(variable_values[node].min() + variable_values[node].max()) / 2)
            for node in time_nodes
        )
        for column_index in range(slope.coefficient_count):
            effects.append(RandomEffect(group, term.is_re_call, slope, column_index, time_origins))
    return tuple(effects)


def _center_effects(
    effects: CorrelatedEffects, variable_values: VariableValues, weights: FloatArray
) -> CorrelatedEffects:
    """Return the effects, with each slope's column regressed on those that are marginal to it.

    An unstructured covariance describes the same model under any change of basis, but its prior
    does not. This basis does not change when a covariate is shifted, so neither does the fit.
    """
    if len(effects) == 1:
        return effects
    columns = np.column_stack([effect.compute_values(variable_values) for effect in effects])
    columns *= np.sqrt(weights)[:, None]
    norms = np.linalg.norm(columns, axis=0)
    columns /= norms
    centered = list(effects)
    for index, effect in enumerate(effects):
        marginal = [other for other in range(len(effects)) if _is_marginal(effects, other, index)]
        if not marginal:
            continue
        coefficients = np.zeros(len(effects))
        coefficients[marginal] = np.linalg.lstsq(columns[:, marginal], columns[:, index])[0]
        if np.linalg.norm(columns[:, index] - columns @ coefficients) < _COLLINEARITY_TOLERANCE:
            raise DataError(
                f"The random slope {effect.label} is collinear with the other effects in its "
                "brackets, so its variance is not identified. Remove it."
            )
        centering = coefficients * norms[index] / norms
        centered[index] = replace(effect, centering=tuple(centering.tolist()))
    return tuple(centered)


def _is_marginal(effects: CorrelatedEffects, candidate_index: int, slope_index: int) -> bool:
    """Return whether shifting a covariate can add the candidate's column to the slope's.

    Examples of such pairs are 1 and x, f and x:f, and x and I(x**2).
    """
    candidate = effects[candidate_index]
    slope = effects[slope_index]
    if not slope.numeric_variables or candidate.slope == slope.slope:
        return False
    if not candidate.numeric_variables:
        return True
    if candidate_index >= slope_index:
        return False
    return _get_numeric_columns(candidate) <= _get_numeric_columns(slope)


def _get_numeric_columns(effect: RandomEffect) -> set[str]:
    """Return the names of the numeric data columns that an effect reads."""
    return {name for variable in effect.numeric_variables for name in variable.column_names}


def _check_effects_identified(
    effect_sets: Sequence[CorrelatedEffects], variable_values: VariableValues
) -> None:
    """Raise DataError if the fitted rows cannot identify some effect's variance."""
    effects = [effect for effect_set in effect_sets for effect in effect_set]
    groups_with_intercept = {effect.group_variable for effect in effects if effect.slope is None}
    uncorrelated_effects = [effect_set[0] for effect_set in effect_sets if len(effect_set) == 1]
    for effect in effects:
        values = effect.compute_values(variable_values)
        group = effect.group_variable
        if len(group.levels) == len(values):
            raise DataError(
                f"Every group of {effect.label} has one row, so its standard deviation is "
                "confounded with sigma. Remove the term, or check the column."
            )
        if effect.slope is None:
            continue
        has_intercept = group in groups_with_intercept
        group_codes = variable_values[group.node].astype(np.intp)
        value_by_group = np.empty(len(group.levels))
        value_by_group[group_codes] = values  # Keeps one value from each group.
        if not values.any() or (has_intercept and (value_by_group[group_codes] == values).all()):
            raise DataError(
                f"{effect.name} does not change within any group of {group.expression}, so its "
                "random slope is not identified. Move it outside the brackets, as a linear term."
            )
        is_far_from_zero = abs(values.mean()) > _MAX_STANDARDIZED_MEAN * values.std()
        if is_far_from_zero and has_intercept and effect in uncorrelated_effects:
            center = float(f"{values.mean():.4g}")
            raise DataError(
                f"The slope {effect.label} is uncorrelated with the intercept at {effect.name} = "
                "0, which is so far from the data that their variances are not identified. Let "
                f"them correlate, as in (1 + {effect.name} | {group.expression}), or center the "
                f"covariate, as in I({effect.name} {'-' if center > 0 else '+'} {abs(center):g})."
            )


def _check_not_saturated(
    effects: CorrelatedEffects, variable_values: VariableValues, weights: FloatArray
) -> None:
    """Raise DataError if a correlated set has an effect for each row of each group."""
    group = effects[0].group_variable
    if len(effects) == 1 or weights.sum() > len(effects) * len(group.levels):
        return
    effect_columns = [effect.compute_values(variable_values) for effect in effects]
    rows = np.column_stack([variable_values[group.node], *effect_columns])
    design_point_count = len(np.unique(rows[:, 1:], axis=0))
    has_no_replicates = len(np.unique(rows, axis=0)) == weights.sum()
    if design_point_count <= len(effects) and has_no_replicates:
        raise DataError(
            f"The groups of {group.expression} have a random effect for each of their rows, so "
            "the effects are confounded with sigma. Use fewer slopes."
        )
