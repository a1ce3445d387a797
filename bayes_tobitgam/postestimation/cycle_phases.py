"""Encoded values that set a model's cycles to given phases, independently of its trend."""

import numpy as np
import pandas as pd

from ..design.model_frame import ModelFrame
from ..design.terms.smooth import build_phase_node
from ..design.variables import Variable, VariableValues
from ..fitting.state import FitState
from ..formula.expressions import evaluate_expression
from ..formula.syntax import FormulaNode, is_call_to
from ..utils.typing import FloatArray, IntArray
from .extrapolation import MAX_CYCLE_GAP

_PHASE_COUNTS = (12, 24, 48, 96)
_MAX_DENSE_GAP = 0.1  # As a fraction of the period, so that monthly samples are dense.
# Each is coprime to every count, so it permutes the phases. Two cycles are then not in step.
_PHASE_STRIDES = (1, 5, 7, 11)


def find_cyclic_columns(model_frame: ModelFrame) -> set[str]:
    """Return the columns that a cyclic smooth, a sine or a cosine reads."""
    variables = [variable for variable, _ in _list_cyclic_margins(model_frame)]
    variables += [variable for variable, _ in _list_harmonics(model_frame)]
    return {name for variable in variables for name in variable.column_names}


def has_noncyclic_term(model_frame: ModelFrame, column: str) -> bool:
    """Return whether the mean depends on `column` other than through its cycles."""
    formula = model_frame.formula
    harmonic_nodes = {variable.node for variable, _ in _list_harmonics(model_frame)}
    cyclic_nodes = harmonic_nodes | {
        variable.node for variable, _ in _list_cyclic_margins(model_frame)
    }
    trend_nodes = {node for product in formula.linear_terms for node in product} - harmonic_nodes
    for term in [*formula.smooths, *(term.smooth_term for term in formula.pooled_terms)]:
        margins = zip(term.covariates, term.periods, strict=True)
        trend_nodes |= {node for node, period in margins if not period}
    return any(
        variable.node in trend_nodes or variable.node not in cyclic_nodes
        for variable in model_frame.covariates
        if column in variable.column_names and not variable.is_grouping
    )


def choose_phase_count(
    state: FitState, column_names: set[str], variable_values: VariableValues
) -> int:
    """Return how many phases represent the cycles, at the first row of `variable_values`.

    Neighboring phases must be within a few sigma, or a pooled median could fall between them.
    """
    count = _PHASE_COUNTS[0]
    values = {node: encoded[:1].repeat(count) for node, encoded in variable_values.items()}
    values |= encode_phases(state.model_frame, column_names, np.arange(count), count)
    predictor = state.design.build_linear_predictor(values, count)
    eta, log_sigma, _ = predictor.compute_distribution(state.approximation.parameters)
    required_count = np.ptp(eta) / np.exp(log_sigma.mean())
    return next((count for count in _PHASE_COUNTS if count >= required_count), _PHASE_COUNTS[-1])


def encode_phases(
    model_frame: ModelFrame, column_names: set[str], phase_indices: IntArray, phase_count: int
) -> VariableValues:
    """Return the values that put each row at its phase of every cycle in `column_names`.

    `phase_indices` lie below `phase_count`, and select among evenly spaced phases.
    """
    values: VariableValues = {}
    margins = [
        (variable, period)
        for variable, period in _list_cyclic_margins(model_frame)
        if column_names.intersection(variable.column_names)
    ]
    for index, (variable, period) in enumerate(margins):
        phases = _space_phases(model_frame.variable_values[variable.node], period, phase_count)
        stride = _PHASE_STRIDES[index % len(_PHASE_STRIDES)]
        values[build_phase_node(variable.node, period)] = phases[
            phase_indices * stride % phase_count
        ]
    harmonics = _list_harmonics(model_frame)
    for name in column_names:
        selected = [harmonic for harmonic in harmonics if harmonic[0].column_names == [name]]
        if selected:
            fitted = evaluate_expression(FormulaNode("name", name), model_frame.data)
            phases = _space_phases(fitted, max(period for _, period in selected), phase_count)
            data = pd.DataFrame({name: phases[phase_indices]})
            values |= {variable.node: variable.encode_values(data) for variable, _ in selected}
    return values


def _space_phases(fitted_values: FloatArray, period: float, phase_count: int) -> FloatArray:
    """Return the fitted phases that are nearest to evenly spaced ones.

    Those span the cycle, or its sampled arc if it has a long gap. Between the fitted phases, as
    between quarterly samples, the data do not constrain a cycle. Over 12 phases of a densely
    sampled cycle are exactly evenly spaced.
    """
    phases = np.unique(fitted_values % period)
    gaps = np.diff(phases, append=phases[0] + period)
    phases = np.roll(phases, -1 - gaps.argmax())
    positions = (phases - phases[0]) % period
    targets = np.arange(phase_count) * period / phase_count
    if phase_count > _PHASE_COUNTS[0] and gaps.max() <= _MAX_DENSE_GAP * period:
        return targets
    if gaps.max() > MAX_CYCLE_GAP * period:
        targets = np.linspace(0, positions[-1], phase_count)
    distances = np.abs(np.append(positions, period) - targets[:, None])
    nearest: FloatArray = phases[distances.argmin(axis=1) % len(phases)]
    return nearest


def _list_cyclic_margins(model_frame: ModelFrame) -> list[tuple[Variable, float]]:
    """Return each distinct covariate and period of the cyclic smooths."""
    smooths = [smooth for smooth, _ in model_frame.smooths_with_unique_values]
    margins = {
        (variable.node, period): (variable, period)
        for smooth in [*smooths, *model_frame.pooled_smooths]
        for variable, period in zip(smooth.variables, smooth.periods, strict=True)
        if period
    }
    return list(margins.values())


def _list_harmonics(model_frame: ModelFrame) -> list[tuple[Variable, float]]:
    """Return each sine or cosine of a linear function of one column, with its period."""
    harmonics = []
    for variable in model_frame.covariates:
        node = variable.node.arguments[0] if is_call_to(variable.node, "I") else variable.node
        if not (is_call_to(node, "sin") or is_call_to(node, "cos")):
            continue
        if len(variable.column_names) != 1:
            continue
        x = evaluate_expression(FormulaNode("name", variable.column_names[0]), model_frame.data)
        angles = evaluate_expression(node.arguments[0], model_frame.data)
        if abs(np.corrcoef(x, angles)[0, 1]) > 1 - 1e-9:
            harmonics.append((variable, float(2 * np.pi * np.ptp(x) / np.ptp(angles))))
    return harmonics
