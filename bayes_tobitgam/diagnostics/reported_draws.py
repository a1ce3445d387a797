"""A posterior's draws in the units, and under the names, in which parameters are reported."""

import numpy as np

from ..fitting.state import FitState
from ..model.covariance import compute_reported_effects
from ..model.parameter_blocks import build_parameter_blocks
from ..utils.typing import FloatArray


def compute_reported_draws(state: FitState, draws: FloatArray) -> FloatArray:
    """Return `draws`, which are indexed by chain, draw and parameter, in their reported units."""
    design = state.design
    layout = design.layout
    coefficients, other_parameters = np.split(draws, [design.column_count], axis=-1)
    reported = np.dstack([coefficients @ design.unscaling_matrix.T, other_parameters])
    reported[..., layout.random_effects] = compute_reported_effects(layout, draws.T).T
    for index, shape in enumerate(layout.family_spec.estimated_shapes, layout.shapes.start):
        reported[..., index] = shape.constrain(draws[..., index])
    for block in build_parameter_blocks(layout, state.prior, state.model_frame.time_scale_factor):
        reported[..., block.indices] = block.compute_reported(draws.T).T
    return reported


def list_parameter_names(state: FitState) -> list[str]:
    """Return the name of each entry of the parameter vector."""
    design = state.design
    shape_names = [shape.name for shape in design.layout.family_spec.estimated_shapes]
    names = [*design.column_names, *shape_names, *design.random_effect_names]
    names_by_dimension = {
        "scale": [f"tau[{name}]" for name in design.scale_names],
        "pair": design.correlation_names,
    }
    for block in build_parameter_blocks(design.layout, state.prior):
        names += names_by_dimension[block.dimension] if block.dimension else [block.name]
    return names


def list_summary_indices(state: FitState) -> list[int]:
    """Return the index of every parameter but the basis coefficients and the groups' effects."""
    layout = state.design.layout
    omitted = np.r_[state.design.smooth_indices, layout.random_effects]
    return np.setdiff1d(np.arange(layout.size), omitted).tolist()
