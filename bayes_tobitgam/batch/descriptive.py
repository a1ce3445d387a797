"""Model-free summaries and comparisons of a censored column, by group."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import special

from ..data import columns
from ..data.nonparametric import (
    OneSidedSample,
    compute_kaplan_meier,
    compute_mean_bounds,
    compute_peto_statistic,
    compute_ros_mean,
)
from ..data.response_spec import ResponseSpec
from ..data.tables import Table
from ..exceptions import DataError, TobitGAMError, emit_warning
from ..formula.syntax import FormulaNode
from ..postestimation.tables import require_probability
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import format_count, format_value, format_values
from .execution import GroupKey, validate_group_columns
from .fit_many import build_specification, split_rows

_MAX_TOTAL_WEIGHT = 10_000_000  # A row is repeated as often as its weight says.
_MAX_TEST_GROUPS = 1_000
_MIN_TEST_DETECTIONS = 5
_UNRANKED_ROWS = (
    "interval-censored rows, or non-detects together with a right-censored row that another value "
    "exceeds"
)


def describe_censored(
    data: Table,
    column: str,
    *,
    by: str | list[str] | None = None,
    quantiles: Sequence[float] = (0.25, 0.5, 0.75),
    lower: float | str | None = None,
    upper: float | str | None = None,
    censored: str | None = None,
    weights: str | None = None,
    decimal: str | None = None,
    codes: Mapping[Any, str] | None = None,
    units: str | Literal[False] | None = None,
    target_unit: str | None = None,
    dilution: str | None = None,
    dilution_factor: float = 2,
) -> pd.DataFrame:
    """Summarize a censored column with no model: counts, limits, means and quantiles.

    Parameters
    ----------
    data : table
        A pandas, Polars or Arrow table, or a dict of columns.
    column : str
        The name of a column of numbers or laboratory results, or ``"interval(lo, hi)"``.
    by : str or list of str, optional
        The column, or columns, whose values name the groups.
    quantiles : sequence of float, default (0.25, 0.5, 0.75)
        The levels of the Kaplan-Meier quantiles.
    lower, upper, censored : optional
        The limits and the column of flags, as in `TobitGAM`.
    weights : str, optional
        The name of a column of whole-number frequencies.
    decimal, codes, units, target_unit, dilution, dilution_factor : optional
        As in `TobitGAM`.

    Returns
    -------
    pandas.DataFrame
        A row for each group. `rows` is the sum of the counts `exact`, `left`, `right` and
        `interval`, and `dropped` counts missing results. `min_limit` and `max_limit` are the range
        of the censored rows' limits. `km_mean`, `km_q25`, `km_median` and so on are Kaplan-Meier
        estimates, and `ros_mean` is from robust regression on order statistics; each is NaN where
        the data do not determine it. The sample's mean lies between `min_mean` and `max_mean`
        whatever the censored values are. `unit` follows if the data state one.

    Examples
    --------
    >>> import bayes_tobitgam as tg
    >>> data = {"lead": ["<1", "<1", 1.4, "<2", 2.5, 3.1, 4.0, 7.2]}
    >>> tg.describe_censored(data, "lead")[["left", "km_median", "min_mean", "max_mean"]]
          left  km_median  min_mean  max_mean
    lead     3       1.95     2.275     2.775
    """
    levels = _validate_quantiles(quantiles)
    by_columns = [] if by is None else validate_group_columns(by)
    options: dict[str, Any] = {"lower": lower, "upper": upper, "censored": censored}
    options |= {"weights": weights, "decimal": decimal, "codes": codes}
    options |= {"units": units, "target_unit": target_unit}
    options |= {"dilution": dilution, "dilution_factor": dilution_factor}
    samples = _read_samples(data, column, by_columns, options, is_pooled=False)
    rows = []
    unranked_keys = []
    for key, sample in samples.items():
        one_sided = OneSidedSample.from_bounds(sample.lo, sample.hi)
        if one_sided is None:
            unranked_keys.append(key)
        rows.append(_describe_sample(sample, one_sided, levels))
    if unranked_keys:
        emit_warning(
            f"The Kaplan-Meier estimates are NaN for {format_values(unranked_keys)}, because of "
            f"{_UNRANKED_ROWS}. Fit a model to such data."
        )
    if len(by_columns) > 1:
        index = pd.MultiIndex.from_tuples(list(samples), names=by_columns)
    else:
        index = pd.Index(list(samples), name=by_columns[0] if by_columns else None)
    table = pd.DataFrame(rows, index=index)
    return table if table["unit"].notna().any() else table.drop(columns="unit")


def test_groups(
    data: Table,
    column: str,
    *,
    by: str | list[str],
    lower: float | str | None = None,
    upper: float | str | None = None,
    censored: str | None = None,
    weights: str | None = None,
    decimal: str | None = None,
    codes: Mapping[Any, str] | None = None,
    units: str | Literal[False] | None = None,
    target_unit: str | None = None,
    dilution: str | None = None,
    dilution_factor: float = 2,
) -> pd.Series:
    """Test whether a censored column has one distribution in all groups, by the Peto-Peto test.

    The test uses only ranks, and takes the rows as independent. The limits may differ by group.

    Parameters
    ----------
    data : table
        A pandas, Polars or Arrow table, or a dict of columns.
    column : str
        The name of a column of numbers or laboratory results, or ``"interval(lo, hi)"``.
    by : str or list of str
        The column, or columns, whose values name the groups.
    lower, upper, censored : optional
        The limits and the column of flags, as in `TobitGAM`.
    weights : str, optional
        The name of a column of whole-number frequencies.
    decimal, codes, units, target_unit, dilution, dilution_factor : optional
        As in `TobitGAM`.

    Returns
    -------
    pandas.Series
        The chi-squared `statistic`, its `df` and `p`.

    Raises
    ------
    DataError
        If there is only one group or no detection, or if rows are interval-censored.

    Examples
    --------
    >>> import bayes_tobitgam as tg
    >>> data = tg.load_dataset("labour")
    >>> tg.test_groups(data, "hours", by="city", lower=0).round(2)
    statistic    0.23
    df           1.00
    p            0.63
    dtype: float64
    """
    by_columns = validate_group_columns(by)
    options: dict[str, Any] = {"lower": lower, "upper": upper, "censored": censored}
    options |= {"weights": weights, "decimal": decimal, "codes": codes}
    options |= {"units": units, "target_unit": target_unit}
    options |= {"dilution": dilution, "dilution_factor": dilution_factor}
    samples_by_key = _read_samples(data, column, by_columns, options, is_pooled=True)
    samples = [sample for sample in samples_by_key.values() if len(sample.lo)]
    if not 2 <= len(samples) <= _MAX_TEST_GROUPS:
        raise DataError(
            f"test_groups needs 2 to {_MAX_TEST_GROUPS:,} groups with results, and by= gives "
            f"{len(samples):,}. Check {format_values(by_columns)}."
        )
    dropped_count = sum(sample.dropped_count for sample in samples_by_key.values())
    if dropped_count:
        emit_warning(
            f"Dropped {format_count(dropped_count, 'row')} with a missing result or weight."
        )
    pooled = OneSidedSample.from_bounds(
        np.concatenate([sample.lo for sample in samples]),
        np.concatenate([sample.hi for sample in samples]),
    )
    if pooled is None:
        raise DataError(
            f"The Peto-Peto test cannot rank {format_value(column)}, which has {_UNRANKED_ROWS}. "
            "Fit TobitGAM with the groups as a factor, and call test() on the fit."
        )
    statistic = 0.0
    df = 0
    if pooled.is_event.any():
        group_ends = np.cumsum([len(sample.lo) for sample in samples])
        group_indices = np.split(np.arange(group_ends[-1]), group_ends[:-1])
        statistic, df = compute_peto_statistic(pooled, group_indices)
    if not df:
        raise DataError(
            f"No detected value of {format_value(column)} is known to differ from a value in "
            "another group, so the groups cannot be compared. Use describe_censored."
        )
    detection_count = pooled.is_event.sum()
    if detection_count < _MIN_TEST_DETECTIONS:
        emit_warning(
            f"{format_value(column)} has only {format_count(detection_count, 'detected value')}, "
            "so the chi-squared approximation to p is unreliable."
        )
    return pd.Series({"statistic": statistic, "df": df, "p": special.chdtrc(df, statistic)})


# Otherwise pytest would collect the function from any test module that imports it by name.
test_groups.__test__ = False  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Sample:
    """One group's bounds, with each row repeated by its weight and the missing ones dropped."""

    lo: FloatArray
    hi: FloatArray
    dropped_count: int
    unit: str | None


def _validate_quantiles(quantiles: Any) -> FloatArray:
    """Return the distinct levels in `quantiles`, which may be one number."""
    levels = list(quantiles) if pd.api.types.is_list_like(quantiles) else [quantiles]
    for level in levels:
        require_probability(level, "Each of quantiles")
    return np.unique(np.array(levels, dtype=np.float64))


def _read_samples(
    table: Table, column: str, by_columns: list[str], options: dict[str, Any], is_pooled: bool
) -> dict[GroupKey, _Sample]:
    """Return each group's sample, read with the `options` of `TobitGAM`.

    If `is_pooled`, the groups will be compared, so all of them must have one unit.
    """
    if not isinstance(column, str):
        raise TobitGAMError(f"column must be a column's name; got a {type(column).__name__}.")
    data = columns.read_table(table, "data")
    column = column.strip()
    is_interval = column not in data and column.startswith("interval(")
    response_text = column if is_interval else FormulaNode("name", column)
    specification = build_specification(f"{response_text} ~ 1", options)
    data = columns.add_column_aliases(data, [*specification.column_names, *by_columns])
    for name in by_columns:
        columns.check_near_duplicate_levels(columns.read_column(data, name))
    group_indices = split_rows(data, by_columns) if by_columns else {column: np.arange(len(data))}
    unit_headers = list(specification.detect_units(data, [] if is_pooled else by_columns))
    frequencies = _read_frequencies(data, specification.weights_column)

    response_spec = specification.response_spec.with_table_units(data)
    unit_scopes = [np.arange(len(data))] if is_pooled else list(group_indices.values())
    lo = np.full(len(data), np.nan)
    hi = np.full(len(data), np.nan)
    row_units = np.full(len(data), None)
    for rows in _merge_by_target_unit(response_spec, data, unit_scopes):
        subset = data.take(rows)
        spec, response = response_spec.with_target_unit(subset).read_response(subset)
        lo[rows] = response.lo
        hi[rows] = response.hi
        row_units[rows] = spec.unit if spec.conversion is None else spec.conversion.target
    if unit_headers:
        row_units = data[unit_headers[0]].to_numpy()

    samples = {}
    for key, rows in group_indices.items():
        complete_rows = rows[~np.isnan(lo[rows] + frequencies[rows])]
        repeated_rows = np.repeat(complete_rows, frequencies[complete_rows].astype(np.intp))
        samples[key] = _Sample(
            lo[repeated_rows],
            hi[repeated_rows],
            dropped_count=len(rows) - len(complete_rows),
            unit=next((unit for unit in row_units[complete_rows] if isinstance(unit, str)), None),
        )
    return samples


def _read_frequencies(data: pd.DataFrame, weights_column: str | None) -> FloatArray:
    """Return the number of observations in each row, or NaN where its weight is missing."""
    if weights_column is None:
        return np.ones(len(data))
    weights = columns.read_weights(data, weights_column)
    columns.reject_rows(
        data.index,
        np.abs(weights - weights.round()) > 1e-12 * weights,
        f"{weights_column} is not a whole number",
        "Here weights= must be frequencies. For survey weights, fit TobitGAM with robust=True.",
    )
    if np.nansum(weights) > _MAX_TOTAL_WEIGHT:
        raise DataError(
            f"The weights in {format_value(weights_column)} add up to {np.nansum(weights):,.0f}, "
            f"and the limit is {_MAX_TOTAL_WEIGHT:,}. Fit TobitGAM, which has no such limit."
        )
    return weights.round()


def _merge_by_target_unit(
    spec: ResponseSpec, data: pd.DataFrame, group_indices: list[IntArray]
) -> list[IntArray]:
    """Return the row indices of each set of groups whose units convert to the same one."""
    if spec.conversion is None:
        return [np.arange(len(data))]
    indices_by_target = defaultdict(list)
    for rows in group_indices:
        conversion = spec.conversion.select_target(spec.read_row_units(data.take(rows)))
        indices_by_target[conversion.target].append(rows)
    return [np.sort(np.concatenate(indices)) for indices in indices_by_target.values()]


def _describe_sample(
    sample: _Sample, one_sided: OneSidedSample | None, levels: FloatArray
) -> dict[str, Any]:
    """Return one row of `describe_censored`."""
    lo = sample.lo
    hi = sample.hi
    is_left = lo == -np.inf
    is_right = hi == np.inf
    limits = np.append(hi[is_left], lo[is_right])
    km_mean = np.nan
    ros_mean = np.nan
    min_mean = np.nan
    max_mean = np.nan
    km_quantiles = np.full(len(levels), np.nan)
    if one_sided is not None:
        km_mean, km_quantiles = compute_kaplan_meier(one_sided, levels)
    if len(lo):
        ros_mean = compute_ros_mean(lo, hi)
        is_nonnegative = (hi[is_left] > 0).all() and (lo[~is_left] >= 0).all()
        min_mean, max_mean = compute_mean_bounds(lo, hi, min_value=0 if is_nonnegative else -np.inf)
    quantile_names = ["km_median" if level == 0.5 else f"km_q{100 * level:g}" for level in levels]
    return {
        "rows": len(lo),
        "exact": (lo == hi).sum(),
        "left": is_left.sum(),
        "right": is_right.sum(),
        "interval": ((lo != hi) & ~is_left & ~is_right).sum(),
        "dropped": sample.dropped_count,
        "min_limit": limits.min() if limits.size else np.nan,
        "max_limit": limits.max() if limits.size else np.nan,
        "km_mean": km_mean,
        **dict(zip(quantile_names, km_quantiles, strict=True)),
        "ros_mean": ros_mean,
        "min_mean": min_mean,
        "max_mean": max_mean,
        "unit": sample.unit,
    }
