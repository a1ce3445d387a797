"""The tables behind `plot_data`: the rows and the fit for each level of a grouping."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import encode_observed_levels
from ..exceptions import TobitGAMError
from ..fitting.state import FitState
from ..postestimation.tables import require_probability
from ..utils.typing import IntArray
from ..utils.validation import require_boolean
from .effect_curves import ALL_TERMS_PERIOD
from .group_curves import GroupCurve
from .plot_data import ScatterData, build_scatter_data, find_continuous_columns, select_covariate

MAX_PANELS = 60
MAX_CURVES = 500
_MAX_BOXES = 120


def split_row_indices(codes: IntArray) -> list[IntArray]:
    """Return the indices of the rows that have each code, from 0 to the largest."""
    return np.split(np.argsort(codes, stable=True), np.cumsum(np.bincount(codes))[:-1])


def require_drawable_count(count: int, panels: bool, remedy: str) -> None:
    """Raise if `count` panels, or else curves, are too many for one figure."""
    max_count = MAX_PANELS if require_boolean("panels", panels) else MAX_CURVES
    if count > max_count:
        noun = "panels" if panels else "curves"
        raise TobitGAMError(
            f"The plot would have {count:,} {noun}; the limit is {max_count}. {remedy}"
        )


def build_level_scatters(
    state: FitState, covariate: str | None, by: Any, panels: bool, prob: float
) -> list[ScatterData]:
    """Return the data against `covariate` for each level of `by`, titled with that level."""
    name = select_covariate(state, covariate)
    model_frame = state.model_frame
    if by is None:
        if require_boolean("panels", panels):
            raise TobitGAMError("panels=True draws a panel for each level of by=. Pass by= too.")
        return [build_covariate_scatter(state, name, prob, np.arange(len(model_frame)))]
    if isinstance(by, str) and by == name:
        raise TobitGAMError(f"by= and the covariate are both {name}. Omit by=, or name another.")
    codes, levels = encode_observed_levels(model_frame.read_row_argument(by, "by"))
    remedy = "Pass a by= with fewer levels. report() has a panel for each site's trend."
    require_drawable_count(len(levels), panels, remedy)
    prefix = f"{model_frame.display_labels(by)} " if isinstance(by, str) else ""
    return [
        replace(build_covariate_scatter(state, name, prob, rows), title=f"{prefix}{level}")
        for level, rows in zip(levels, split_row_indices(codes), strict=True)
    ]


def build_covariate_scatter(state: FitState, name: str, prob: float, rows: IntArray) -> ScatterData:
    """Return `rows` against the number, date or factor `name`, with the fit for those rows."""
    if name in find_continuous_columns(state):
        return build_scatter_data(state, name, prob, rows)
    require_probability(prob)
    model_frame = state.model_frame
    column = model_frame.data[name]
    x = encode_factor_axis(column)[rows]
    if len(x.categories) > _MAX_BOXES:
        raise TobitGAMError(
            f"{name} has {len(x.categories):,} levels, and a box plot has at most {_MAX_BOXES}. "
            "Use describe_censored() for a table of them."
        )
    estimates = []
    for code, indices in enumerate(split_row_indices(np.asarray(x.codes, np.intp))):
        if len(indices):
            level = pd.Index(column.iloc[rows[indices[:1]]])
            curve = GroupCurve(state, name, level, ALL_TERMS_PERIOD, rows[indices])
            estimates.append(curve.compute_band(prob).assign(x=x.categories[code]))
    scatter = ScatterData.from_response(
        model_frame.response[rows], model_frame.display_labels, name, x
    )
    return scatter.with_band(state, pd.concat(estimates, ignore_index=True))


def encode_factor_axis(column: pd.Series) -> pd.CategoricalIndex:
    """Return a factor's complete `column` as a categorical of its levels' names."""
    codes, levels = encode_observed_levels(column)
    return pd.CategoricalIndex(pd.Categorical.from_codes(codes, pd.Index(map(str, levels))))
