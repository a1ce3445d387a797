"""Interval tables: their construction, conversion to draws, and a check for non-finite values.

Every table of estimates has the columns in `ESTIMATE_COLUMNS`. It may also have numbered columns:
one for each draw, or for each point of a quantile curve.
"""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..exceptions import TobitGAMError, emit_warning
from ..fitting.state import FitState
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_count, format_value
from .quantities import MEAN_KINDS, QUANTILE_KINDS

ESTIMATE_COLUMNS = ["estimate", "se", "lower", "upper"]
_DRAW_DIMENSIONS = ("chain", "draw", "row")


def require_probability(prob: object, name: str = "prob") -> None:
    """Raise unless `prob`, the argument called `name`, lies strictly between 0 and 1."""
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise TobitGAMError(
            f"{name} must lie between 0 and 1, such as 0.95; got {format_value(prob)}."
        )


def build_interval_table(values: FloatArray, index: pd.Index | None = None) -> pd.DataFrame:
    """Return `values` as a table with `ESTIMATE_COLUMNS`, and then numbered columns of draws."""
    columns = [*ESTIMATE_COLUMNS, *range(values.shape[1] - len(ESTIMATE_COLUMNS))]
    return pd.DataFrame(values, index=index, columns=columns, copy=False)


def replace_estimates(values: FloatArray, estimates: FloatArray) -> FloatArray:
    """Return `values` with these `estimates`, and each interval extended to contain its estimate.

    The leading columns of `values` are `ESTIMATE_COLUMNS`. It is modified in place.
    """
    values[:, 0] = estimates
    values[:, 2] = np.minimum(values[:, 2], estimates)
    values[:, 3] = np.maximum(values[:, 3], estimates)
    return values


def expand_to_all_rows(values: FloatArray, mask: BoolArray) -> FloatArray:
    """Return an array with `values` in the rows where `mask` is true, and NaN in the others."""
    if mask.all():
        return values
    expanded = np.full((len(mask), values.shape[1]), np.nan)
    expanded[mask] = values
    return expanded


def count_named_columns(table: pd.DataFrame) -> int:
    """Return the number of columns that precede the numbered ones."""
    return sum(not isinstance(name, int) for name in table.columns)


def drop_numbered_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` without its draws or quantile curves."""
    return table.iloc[:, : count_named_columns(table)].copy()


def get_numbered_values(table: pd.DataFrame) -> FloatArray:
    """Return a copy of the draws or quantile curves."""
    values: FloatArray = table.iloc[:, count_named_columns(table) :].to_numpy(float, copy=True)
    return values


def replace_numbered_values(table: pd.DataFrame, values: FloatArray) -> pd.DataFrame:
    """Return `table` with `values` in its numbered columns."""
    numbered = pd.DataFrame(values, table.index, copy=False)
    combined = pd.concat([drop_numbered_columns(table), numbered], axis=1)
    return combined.rename_axis(columns=table.columns.name)


def convert_table_to_draws(table: pd.DataFrame, state: FitState) -> Any:
    """Return the draw columns of `table` as an `xarray.DataArray` on chain, draw and row.

    The index and label columns become coordinates.
    """
    import xarray as xr

    chain_count, draw_count = state.draw_shape
    is_draw = [isinstance(name, int) for name in table.columns]
    values = table.loc[:, is_draw].to_numpy().T.reshape(chain_count, draw_count, len(table))
    labels = {
        name: table[name]
        for name in table.columns
        if isinstance(name, str) and name not in (*ESTIMATE_COLUMNS, "p_positive")
    }
    index = table.index
    for level, name in enumerate(index.names):
        if name is not None:
            duplicate_count = index.names[:level].count(name)
            labels[str(name) + "_" * duplicate_count] = index.get_level_values(level)
    if index.nlevels > 1:
        index = pd.Index([", ".join(map(str, key)) for key in index])
    coords: dict[str, Any] = {"chain": np.arange(chain_count), "draw": np.arange(draw_count)}
    coords["row"] = index.to_numpy() if index.is_unique else np.arange(len(index))
    for name, column in labels.items():
        coordinate_name = f"{name}_" if name in _DRAW_DIMENSIONS else name
        coords[coordinate_name] = ("row", column.to_numpy())
    return xr.DataArray(values, coords, _DRAW_DIMENSIONS, str(table.columns.name or "estimate"))


def warn_if_nonfinite(state: FitState, table: pd.DataFrame) -> None:
    """Warn if an estimate, se, interval bound or draw in `table` is infinite or NaN.

    A row that is NaN throughout has no estimate by design, as for a missing covariate.
    """
    names = table.columns.get_level_values(-1)
    is_value = np.array([name in ESTIMATE_COLUMNS or isinstance(name, int) for name in names])
    values = (table if is_value.all() else table.loc[:, is_value]).to_numpy(dtype=float)
    is_finite = np.isfinite(values)
    if is_finite.all():
        return
    is_affected = ~is_finite.all(axis=1) & ~np.isnan(values).all(axis=1)
    if not is_affected.any():
        return
    columns = names[is_value][~is_finite[is_affected].all(axis=0)]
    labels = [name for name in ESTIMATE_COLUMNS if name in columns]
    draw_count = sum(isinstance(name, int) for name in columns)
    if draw_count:
        labels = [format_count(draw_count, "draw")]
    emit_warning(
        f"The result is infinite or undefined in {format_count(is_affected.sum(), 'row')} "
        f"({', '.join(labels)}). {_describe_nonfinite_cause(state, table.columns.name)}"
    )


def _describe_nonfinite_cause(state: FitState, kind: object) -> str:
    """Return the reason that this `kind` of estimate can be non-finite, with its remedy."""
    layout = state.design.layout
    if layout.hurdle_count and kind in QUANTILE_KINDS:
        return (
            "The quantile lies at the hurdle in some draws, and a ratio to zero is undefined. "
            'Use scale="difference", or kind="mean".'
        )
    family_spec = layout.family_spec
    distribution = family_spec.build_distribution(state.approximation.parameters[layout.shapes])
    mgf_bound = distribution.mgf_bound
    has_heavy_tail = mgf_bound < np.inf if state.transform.is_log else mgf_bound == 0
    if has_heavy_tail and kind == "new":
        return (
            f'With errors="{family_spec.name}", the tail is too heavy for a new value to have '
            "a standard deviation. Use the interval."
        )
    if has_heavy_tail and (kind is None or kind in MEAN_KINDS):
        return (
            f'With errors="{family_spec.name}", the tail is too heavy for a mean to exist at '
            'some plausible parameter values. Use kind="median", or fit with errors="mixture".'
        )
    if state.has_sandwich_covariance:
        return (
            "The sandwich variance of robust=True or cluster= is based on too few rows or "
            "clusters, so the interval overflows. Fit fewer terms, or fit without that option."
        )
    return (
        "The estimate is so weakly identified that it overflows. Fit fewer terms, use "
        'prior="smooth", or stay within the range of the fitted covariates.'
    )
