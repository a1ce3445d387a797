"""Parsing laboratory results into bounds, without building a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..exceptions import DataError
from ..utils.validation import require_choice
from . import columns
from .censoring import DECIMAL_MARKS, CensoringIndicators, parse_flag_column, require_ordered_limits
from .codes import CodeVocabulary, validate_codes
from .lab_text import parse_value_column
from .response_validation import check_censoring_plausibility
from .tables import to_series


def parse_results(
    values: Any,
    *,
    flags: Any = None,
    limit: Any = None,
    upper: Any = None,
    decimal: str | None = None,
    codes: Mapping[Any, str] | None = None,
) -> pd.DataFrame:
    """Parse laboratory results into bounds `lo` and `hi`, for ``interval(lo, hi) ~ ...``.

    Parameters
    ----------
    values : array-like
        A Series, list or array of results such as ``3.2``, ``"<0.05"``, ``"0.5 U"`` or ``"ND"``.
    flags : array-like, optional
        A flag for each result, such as ``"<"`` or ``"Not Detected"``.
    limit, upper : float or array-like, optional
        The lower and upper limit, for results that state none: a scalar, or one for each result.
        Pass one column as both if it holds the limit of whichever side was censored.
    decimal : {".", ","}, optional
        The decimal mark, if the results do not determine it.
    codes : dict, optional
        Additional words and flags, each mapped to "left", "right", "exact" or "missing".

    Returns
    -------
    pandas.DataFrame
        `lo` and `hi`, on the index of `values`. Equal bounds are an exact value, -inf or inf is an
        open end, and two NaNs are a missing result.

    Raises
    ------
    DataError
        If a result cannot be read, is ambiguous, or contradicts its flag.

    Examples
    --------
    >>> import bayes_tobitgam as tg
    >>> tg.parse_results(["3.2", "<0.05", "ND", ">100"], limit=0.02)
          lo    hi
    0    3.2  3.20
    1   -inf  0.05
    2   -inf  0.02
    3  100.0   inf
    """
    require_choice("decimal", decimal, DECIMAL_MARKS)
    vocabulary = CodeVocabulary(validate_codes(codes))
    results = _validate_column(values, "values")
    parsed_flags = None
    if flags is not None:
        parsed_flags = parse_flag_column(_align_column(results, flags, "flags"), vocabulary)
    lower_column = _broadcast_limit(results, limit, "limit")
    upper_column = _broadcast_limit(results, upper, "upper")
    parsed_values = parse_value_column(results, vocabulary, decimal, has_flags=flags is not None)
    lower_limits = columns.parse_numeric_column(lower_column)
    upper_limits = columns.parse_numeric_column(upper_column)
    is_limit_shared = pd.api.types.is_list_like(limit) and np.array_equal(
        lower_limits, upper_limits, equal_nan=True
    )
    indicators = CensoringIndicators.from_parsed_values(
        parsed_values,
        parsed_flags,
        lower_limits,
        upper_limits,
        relative_tolerance=columns.get_relative_tolerance(results, lower_column, upper_column),
        is_limit_shared=is_limit_shared,
    )
    require_ordered_limits(results.index, indicators.lower, indicators.upper)
    check_censoring_plausibility(indicators, vocabulary)
    lo, hi = indicators.compute_bounds()
    return pd.DataFrame({"lo": lo, "hi": hi}, index=results.index, copy=False)


def _validate_column(values: Any, name: str) -> pd.Series:
    """Return the argument `name` as a Series. Raise DataError unless it is one-dimensional."""
    if not pd.api.types.is_list_like(values) or getattr(values, "ndim", 1) != 1:
        raise DataError(
            f"{name}= must be one column: a Series, a list or an array; got a "
            f"{type(values).__name__}."
        )
    return to_series(values)


def _broadcast_limit(results: pd.Series, limit: Any, name: str) -> pd.Series:
    """Return a limit for each of `results`, from None, a scalar or a column."""
    if limit is None or isinstance(limit, int | float | np.number):
        return pd.Series(np.nan if limit is None else limit, index=results.index, name=name)
    return _align_column(results, limit, name)


def _align_column(results: pd.Series, values: Any, name: str) -> pd.Series:
    """Return the argument `name` as a Series on the index of `results`."""
    column = _validate_column(values, name)
    if len(column) != len(results):
        raise DataError(f"{name}= has {len(column):,} cells for {len(results):,} results.")
    if isinstance(values, pd.Series) and not values.index.equals(results.index):
        raise DataError(
            f"{name}= has a different index from the results. Take both from one table, or pass "
            f"{name}.to_numpy() to match them by position."
        )
    return column.set_axis(results.index).rename(name if column.name is None else column.name)
