"""The groups of a saved posterior that ArviZ reads: `posterior` and `sample_stats`.

`posterior` has the variables of `to_arviz`, in reported units. Converting those back to parameter
vectors is exact only to rounding error, so the archive also stores the vectors. For large draws it
stores only their entries after the coefficients, and the coefficients are read from `posterior`.
"""

from typing import Any

import numpy as np

from .design.matrix import Design
from .diagnostics.arviz_compat import add_arviz_stat_names
from .diagnostics.reported_draws import compute_reported_draws
from .fitting.state import FitState
from .model.parameter_blocks import build_parameter_blocks
from .utils.typing import FloatArray

MAX_DUPLICATED_BYTES = 4_000_000
_SAMPLE_DIMENSIONS = ("chain", "draw")


def build_arviz_groups(state: FitState, stats: dict[str, Any]) -> dict[str, Any]:
    """Return each group as an xarray Dataset, by name. A fit has no groups."""
    if state.draws is None:
        return {}
    import xarray as xr

    design = state.design
    layout = design.layout
    reported = compute_reported_draws(state, state.draws.values)
    column_names = np.array(design.column_names, dtype=object)
    labels: dict[str, Any] = {
        "coefficient": column_names[design.linear_indices],
        "basis": column_names[design.smooth_indices],
        "group": design.random_effect_names,
        "scale": design.scale_names,
        "pair": design.correlation_names,
    }
    # Each variable's indices in the parameter vector, and its dimension if it is not a scalar.
    locations: dict[str, tuple[Any, str | None]] = {
        "beta": (design.linear_indices, "coefficient"),
        "theta": (design.smooth_indices, "basis"),
        "u": (layout.random_effects, "group"),
    }
    for block in build_parameter_blocks(layout, state.prior):
        locations[block.name] = (block.indices, block.dimension)
    for index, shape in enumerate(layout.family_spec.estimated_shapes, layout.shapes.start):
        locations[shape.name] = (index, None)

    coordinates = {"chain": np.arange(reported.shape[0]), "draw": np.arange(reported.shape[1])}
    posterior = xr.Dataset(coords=coordinates, attrs={"formula": state.model_frame.formula.text})
    for name, (indices, dimension) in locations.items():
        if dimension is None:
            posterior[name] = (_SAMPLE_DIMENSIONS, reported[..., indices])
        elif len(labels[dimension]):
            posterior[name] = ((*_SAMPLE_DIMENSIONS, dimension), reported[..., indices])
            posterior.coords[dimension] = np.array(labels[dimension], dtype=object)
    groups = {"posterior": posterior}
    if stats:
        variables = {
            name: (_SAMPLE_DIMENSIONS, values)
            for name, values in add_arviz_stat_names(stats).items()
        }
        groups["sample_stats"] = xr.Dataset(variables, coordinates)
    return groups


def select_stored_draws(state: FitState) -> FloatArray | None:
    """Return the entries of the parameter vectors that are stored beside the group `posterior`."""
    if state.draws is None:
        return None
    draws = state.draws.values
    if draws.nbytes <= MAX_DUPLICATED_BYTES:
        return draws
    return draws[..., _list_non_coefficient_indices(state.design)]


def restore_draws(arrays: dict[str, Any], design: Design) -> FloatArray:
    """Return the parameter vectors, by chain and draw, from a saved posterior's `arrays`."""
    layout = design.layout
    stored: FloatArray = arrays["draws"]
    if stored.shape[-1] == layout.size:
        return stored
    draws = np.empty((*stored.shape[:2], layout.size))
    draws[..., _list_non_coefficient_indices(design)] = stored
    linear = design.linear_indices
    scaling_matrix = np.linalg.inv(design.unscaling_matrix[np.ix_(linear, linear)])
    draws[..., linear] = arrays["posterior/beta"] @ scaling_matrix.T
    if len(design.smooth_indices):
        draws[..., design.smooth_indices] = arrays["posterior/theta"]
    if layout.random_shapes:
        draws[..., layout.random_effects] = arrays["posterior/u"]
    for term in layout.random_terms:
        if term.centering:
            reported = draws[..., term.coefficients].reshape(
                *draws.shape[:2], term.effect_count, -1
            )
            centered = np.linalg.inv(term.centering) @ reported
            draws[..., term.coefficients] = centered.reshape(*draws.shape[:2], -1)
    return draws


def _list_non_coefficient_indices(design: Design) -> list[int]:
    """Return the indices of the error distribution's shapes and of the variance parameters."""
    layout = design.layout
    return [
        *range(layout.shapes.start, layout.shapes.stop),
        *range(layout.random_effects.stop, layout.size),
    ]
