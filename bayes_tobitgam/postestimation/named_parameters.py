"""The parameters under the names and in the units of their tables, as functions of a vector."""

from typing import NamedTuple

import numpy as np

from ..fitting.state import FitState
from ..model.covariance import (
    compute_reported_correlations,
    compute_reported_scales,
    to_ar_variance_fraction,
)
from ..model.layout import LOG_SIGMA_INDEX
from ..utils.typing import FloatArray

COEFFICIENT_TABLE = "coefficients"


class ParameterName(NamedTuple):
    """A parameter's row `name` in the `table` that the result's method of that name returns."""

    table: str
    name: str


def list_parameter_names(state: FitState) -> list[ParameterName]:
    """Return the names of the linear coefficients, and then of the other parameters."""
    return list(compute_named_parameters(state, state.approximation.parameters[:, None]))


def compute_named_parameters(
    state: FitState, parameters: FloatArray
) -> dict[ParameterName, FloatArray]:
    """Return each parameter's value, given a parameter vector in each column of `parameters`.

    The vectors may omit the random effects. Sigma is listed with the scales.
    """
    design = state.design
    layout = design.layout
    if len(parameters) < layout.size:
        layout = layout.marginal_layout
    coefficient_names = [design.column_names[index] for index in design.linear_indices]
    coefficients = design.unscaling_matrix[design.linear_indices] @ parameters[layout.columns]
    scale_names = [*design.scale_names, *design.correlation_names, "sigma"]
    scales = [
        *compute_reported_scales(layout, parameters),
        *compute_reported_correlations(layout, parameters),
        np.exp(parameters[LOG_SIGMA_INDEX]),
    ]
    shapes = {
        name: np.full(parameters.shape[1], float(value))
        for name, value in layout.family_spec.fixed_shapes.items()
    }
    estimated_shapes = layout.family_spec.estimated_shapes
    for shape, unconstrained in zip(estimated_shapes, parameters[layout.shapes], strict=True):
        shapes[shape.name] = shape.constrain(unconstrained)
    tables = {
        COEFFICIENT_TABLE: dict(zip(coefficient_names, coefficients, strict=True)),
        "scales": dict(zip(scale_names, scales, strict=True)),
        "error_parameters": shapes,
    }
    if layout.has_ar:
        unconstrained_share, log_range = parameters[layout.ar]
        tables["autocorrelation"] = {
            "share": to_ar_variance_fraction(unconstrained_share),
            "range": state.model_frame.time_scale_factor * np.exp(log_range),
        }
    return {
        ParameterName(table, name): values
        for table, rows in tables.items()
        for name, values in rows.items()
    }
