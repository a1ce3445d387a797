"""Validation of the columns in `normalize=`, and of the other columns that depend on them.

A column computed from a normalized one must be replaced with it. Any column is trivially a function
of one whose values are all distinct, so each test of dependence also requires a regularity that
unrelated columns would not show.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd

from ..data import columns
from ..data.columns import is_numeric_column, parse_numeric_column
from ..exceptions import DataError, TobitGAMError
from ..fitting.state import FitState
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import format_value, format_values
from .predictions import PredictionOptions

_MIN_ROW_COUNT = 10
_MAX_TURNING_POINTS = 10
_ROWS_PER_TURNING_POINT = 5
_MAX_VARIATION_RATIO = 0.28  # Ten rows in monotone order give 0.27; a random order gives about 1.
_POLYNOMIAL_DEGREE = 4
_ROWS_PER_COEFFICIENT = 3
_MAX_RESIDUAL_VARIANCE_FRACTION = 0.002
_MAX_REGRESSION_ROWS = 2_000
# A threshold depends on a column if their rank correlation and its z statistic exceed these.
_MAX_RANK_CORRELATION = 0.8
_MAX_RANK_CORRELATION_Z = 3.5


@dataclass(frozen=True)
class NormalizedColumns:
    """The normalized columns' names, and whether they include `multiply_by` and the limits.

    Here "limits" are the columns that supply each row's threshold or censoring limits.
    """

    names: list[str]
    has_normalized_multipliers: bool
    has_normalized_limits: bool

    @classmethod
    def from_arguments(
        cls,
        state: FitState,
        data: pd.DataFrame,
        normalize: Any,
        prediction: PredictionOptions,
        multiply_by: Any,
        weights: Any,
        group_codes: IntArray,
    ) -> "NormalizedColumns":
        """Return the validated columns. Raise if a column that depends on them is not listed."""
        names = _read_column_names(data, normalize)
        variables = state.model_frame.covariates
        covariates = [name for variable in variables for name in variable.column_names]
        limits = [
            columns.resolve_column_name(data, name)
            for name in prediction.get_limit_column_names(state)
        ]
        row_arguments = {"multiply_by": multiply_by, "weights": weights}
        argument_columns = {
            argument: columns.resolve_column_name(data, value)
            for argument, value in row_arguments.items()
            if isinstance(value, str)
        }
        used_columns = list(dict.fromkeys([*covariates, *limits, *argument_columns.values()]))
        if not set(names).intersection(used_columns):
            raise DataError(
                f"The model does not use {format_values(names)}, so normalizing it changes "
                f"nothing. It uses {format_values(used_columns, 30)}."
            )
        # Random effects are separable from a group-level covariate, so their groups may stay.
        fixed_covariates = [
            name
            for variable in variables
            if not variable.is_grouping
            for name in variable.column_names
        ]
        for column in used_columns:
            if column in names or column not in data:
                continue
            if column in limits:
                trend_columns = _find_trend_columns(state, data, group_codes)
                normalizable = [name for name in fixed_covariates if name not in trend_columns]
                _require_independent_limit(data, column, names, normalizable)
                if prediction.threshold is not None:
                    _require_uncorrelated_threshold(data, column, names, group_codes)
                for sources in _iter_joint_sources(data, column, names, trend_columns):
                    raise _build_dependence_error(column, sources, names)
            elif column in fixed_covariates or column not in covariates:
                _require_independent_column([data, state.model_frame.data], column, names)
        for argument, value in row_arguments.items():
            if np.ndim(value) == 1 and len(value) == len(data):
                values = columns.resolve_row_values(data, value, argument)
                _require_independent_values(data, values, argument, names)
        has_normalized_limits = bool(set(limits).intersection(names))
        if has_normalized_limits:
            _require_all_limits_normalized(data, limits, names)
        return cls(names, argument_columns.get("multiply_by") in names, has_normalized_limits)


def _read_column_names(data: pd.DataFrame, normalize: Any) -> list[str]:
    """Return the names in `normalize`, as `data` spells them."""
    names = [normalize] if isinstance(normalize, str) else normalize
    if not isinstance(names, list | tuple) or not names or set(map(type, names)) != {str}:
        raise TobitGAMError(
            'normalize= takes the name of a column, such as "flow", or a list of names; got '
            f"{format_value(normalize)}."
        )
    return [
        str(columns.read_column(data, columns.resolve_column_name(data, name)).name)
        for name in names
    ]


def _require_all_limits_normalized(data: pd.DataFrame, limits: list[str], names: list[str]) -> None:
    """Raise if a non-constant column in `limits` is not among the normalized `names`."""
    for column in limits:
        if column not in names and columns.read_column(data, column).nunique() > 1:
            raise DataError(
                f"The limits {format_values(limits)} must be normalized together. "
                f"Use normalize={[*names, column]}."
            )


def _require_independent_column(tables: list[pd.DataFrame], column: str, names: list[str]) -> None:
    """Raise if `column` is a function of normalized columns in every table that has them."""
    for sources in _list_source_sets(names):
        candidates = [data for data in tables if {column, *sources} <= set(data)]
        # Replicated rows are no evidence of a functional relation.
        distinct = (data[[column, *sources]].drop_duplicates() for data in candidates)
        if all(is_function_of(data[column], data[sources]) for data in distinct):
            raise _build_dependence_error(column, sources, names)


def _find_trend_columns(state: FitState, data: pd.DataFrame, group_codes: IntArray) -> list[str]:
    """Return the covariate columns that are times, or are constant within each `by` group.

    Normalizing one of them would remove the trend or group difference being estimated.
    """
    trend_columns = []
    for variable in state.model_frame.covariates:
        if variable.is_grouping:
            continue
        for name in variable.column_names:
            if variable.kind == "time" or data[name].groupby(group_codes).nunique().max() == 1:
                trend_columns.append(name)
    return trend_columns


def _require_independent_limit(
    data: pd.DataFrame, column: str, names: list[str], covariates: list[str]
) -> None:
    """Raise if a threshold or limit is a function of normalized columns and up to one covariate."""
    values = data[column]
    for sources in _list_source_sets(names):
        # Rounding a source breaks the exact test, but not the regression.
        if is_function_of(values, data[sources]) or is_smooth_function_of(values, data[sources]):
            raise _build_dependence_error(column, sources, names)
    for sources in _iter_joint_sources(data, column, names, covariates):
        raise _build_dependence_error(column, sources, sources)


def _iter_joint_sources(
    data: pd.DataFrame, column: str, names: list[str], covariates: list[str]
) -> Iterator[list[str]]:
    """Yield `names` plus each covariate that determines `column` with them, but not alone."""
    values = data[column]
    for covariate in dict.fromkeys(covariates):
        if covariate in (*names, column) or is_function_of(values, data[[covariate]]):
            continue
        sources = [*names, covariate]
        is_determined = is_smooth_function_of(values, data[sources])
        if is_determined and not is_smooth_function_of(values, data[[covariate]]):
            yield sources


def _require_uncorrelated_threshold(
    data: pd.DataFrame, column: str, names: list[str], group_codes: IntArray
) -> None:
    """Raise if a threshold has a strong within-group rank correlation with a normalized column."""
    if not is_numeric_column(data[column]):
        return
    threshold_ranks = _compute_centered_ranks(data[column], group_codes)
    residual_df = len(data) - (group_codes.max() + 1)
    for name in names:
        if not is_numeric_column(data[name]):
            continue
        ranks = _compute_centered_ranks(data[name], group_codes)
        norm_product = np.linalg.norm(threshold_ranks) * np.linalg.norm(ranks)
        if norm_product == 0:
            continue
        correlation = threshold_ranks @ ranks / norm_product
        z = abs(correlation) * np.sqrt(residual_df)
        if abs(correlation) > _MAX_RANK_CORRELATION and z > _MAX_RANK_CORRELATION_Z:
            raise DataError(
                f"The threshold {format_value(column)} has a rank correlation of "
                f"{correlation:.2f} with {format_value(name)}, so it cannot keep its own values "
                "when that column is replaced. Replace them together, with "
                f"normalize={[*names, column]}."
            )


def _compute_centered_ranks(column: pd.Series, group_codes: IntArray) -> FloatArray:
    """Return ranks within each group, centered and divided by its size; zero where missing."""
    grouped = pd.Series(parse_numeric_column(column)).groupby(group_codes)
    counts = grouped.transform("count")
    ranks = (grouped.rank() - (counts + 1) / 2) / counts
    return ranks.fillna(0).to_numpy()


def _require_independent_values(
    data: pd.DataFrame, values: pd.Series, argument: str, names: list[str]
) -> None:
    """Raise if the `values` passed as `argument` are a function of normalized columns."""
    for sources in _list_source_sets(names):
        if is_function_of(values, data[sources]):
            raise DataError(
                f"{argument} is a function of {format_values(sources)}, and must be replaced with "
                f"it. Make it a column, and pass its name both in {argument} and in normalize=."
            )


def _list_source_sets(names: list[str]) -> list[list[str]]:
    """Return each normalized column alone, and then all of them together."""
    source_sets = [[name] for name in names]
    return [*source_sets, names] if len(names) > 1 else source_sets


def _build_dependence_error(column: str, sources: list[str], names: list[str]) -> DataError:
    """Return the error that `column` depends on `sources`, and should be listed with `names`."""
    return DataError(
        f"{format_value(column)} is a function of {format_values(sources)}, so it cannot keep its "
        "own values when those are replaced. Replace them together, with "
        f"normalize={[*names, column]}."
    )


def is_function_of(values: pd.Series, sources: pd.DataFrame) -> bool:
    """Return whether `values` is a non-constant function of the columns of `sources`."""
    if sources.shape[1] > 1:
        return is_smooth_function_of(values, sources)
    return _is_piecewise_monotone(values, sources.iloc[:, 0])


def _is_piecewise_monotone(values: pd.Series, source: pd.Series) -> bool:
    """Return whether `source` determines `values`, with few changes of direction."""
    row_count = len(values)
    if row_count < _MIN_ROW_COUNT:
        return False
    source_ranks = pd.factorize(source, sort=True)[0]
    order = np.argsort(source_ranks, kind="stable")
    ranks = pd.factorize(values, sort=True)[0][order]
    steps = np.diff(ranks)
    if not steps.any() or steps[np.diff(source_ranks[order]) == 0].any():
        return False
    turning_point_count = np.count_nonzero(np.diff(np.sign(steps[steps != 0])))
    if turning_point_count > min(_MAX_TURNING_POINTS, row_count // _ROWS_PER_TURNING_POINT - 1):
        return False
    # The expected total variation under a random order, from Gini's mean difference.
    expected_variation = 2 * np.sort(ranks) @ np.arange(1 - row_count, row_count, 2) / row_count
    return bool(np.abs(steps).sum() <= _MAX_VARIATION_RATIO * expected_variation)


def is_smooth_function_of(values: pd.Series, sources: pd.DataFrame) -> bool:
    """Return whether a polynomial in the numeric `sources` reproduces `values` almost exactly.

    It is tried on the original scale, and with every positive column on the log scale.
    """
    numeric_sources = [column for _, column in sources.items() if is_numeric_column(column)]
    if not numeric_sources or not is_numeric_column(values):
        return False
    matrix = np.column_stack(
        [parse_numeric_column(column) for column in (values, *numeric_sources)]
    )
    matrix = np.unique(matrix[np.isfinite(matrix).all(axis=1)], axis=0)
    if len(matrix) < _MIN_ROW_COUNT or np.ptp(matrix[:, 0]) == 0:
        return False
    matrix = matrix[:: 1 + len(matrix) // _MAX_REGRESSION_ROWS]
    log_matrix = np.log(matrix, out=matrix.copy(), where=(matrix > 0).all(axis=0))
    return _is_polynomial_relation(matrix) or _is_polynomial_relation(log_matrix)


def _is_polynomial_relation(matrix: FloatArray) -> bool:
    """Return whether a polynomial in the other columns leaves almost no residual in the first."""
    standardized = (matrix - matrix.mean(axis=0)) / matrix.std(axis=0).clip(1e-300)
    response = standardized[:, 0]
    factors = [np.ones(len(matrix)), *standardized.T[1:]]
    for degree in range(1, _POLYNOMIAL_DEGREE + 1):
        monomials = list(combinations_with_replacement(factors, degree))
        if len(monomials) * _ROWS_PER_COEFFICIENT > len(matrix):
            break
        design = np.column_stack([np.prod(monomial, axis=0) for monomial in monomials])
        residuals = response - design @ np.linalg.lstsq(design, response)[0]
        if residuals.var() < _MAX_RESIDUAL_VARIANCE_FRACTION * response.var():
            return True
    return False
