"""Validating a response against its limits, and expanding rounded values into intervals.

Everything here is in the response's units, before any transform. `lo` and `hi` are the bounds on
each value, and `lower` and `upper` are each row's limits.

Where no text or flag marks censoring, the limit alone says whether a value is censored. A blank
limit then means "measured" only in a sparse column: one that is filled in on the censored rows
alone. A dense column also gives a limit to uncensored rows, so a blank in it is an error.
"""

from typing import Any

import numpy as np
import pandas as pd

from ..exceptions import DataError
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_count, format_value
from .censoring import CensoringIndicators, LimitSide
from .columns import reject_rows
from .response import Response


def find_dense_limit_columns(
    indicators: CensoringIndicators, column_by_side: dict[LimitSide, str]
) -> list[str]:
    """Return the columns of limits that give a limit to some uncensored row."""
    return [
        name
        for side, name in column_by_side.items()
        if (_is_within_limits(indicators) & np.isfinite(indicators.get_limit(side))).any()
    ]


def check_empty_limit_columns(
    indicators: CensoringIndicators, column_by_side: dict[LimitSide, str]
) -> None:
    """Raise DataError for an empty column of limits, unless the other side's column is sparse."""
    empty_columns = [
        name
        for side, name in column_by_side.items()
        if not np.isfinite(indicators.get_limit(side)).any()
    ]
    if not empty_columns:
        return
    dense_columns = find_dense_limit_columns(indicators, column_by_side)
    if len(empty_columns) + len(dense_columns) == len(column_by_side):
        check_missing_limits(indicators, column_by_side, dense_columns=empty_columns)


def check_missing_limits(
    indicators: CensoringIndicators, column_by_side: dict[LimitSide, str], dense_columns: list[str]
) -> None:
    """Raise DataError for blank limits in a column that is dense here, or is in `dense_columns`."""
    for side, name in column_by_side.items():
        is_missing = np.isnan(indicators.get_limit(side))
        if not is_missing.any():
            continue
        if name in dense_columns or name in find_dense_limit_columns(indicators, column_by_side):
            is_missing &= _is_within_limits(indicators)
            reject_rows(
                indicators.parsed_values.column.index,
                is_missing,
                f"The limit {format_value(name)} is blank for "
                f"{format_count(is_missing.sum(), 'value')}, which may or may not be censored,",
                "Fill in the limits, writing -inf (lower) or inf (upper) for no limit, or mark the "
                "censored rows with censored=.",
            )


def _is_within_limits(indicators: CensoringIndicators) -> BoolArray:
    """Return which rows have an exact value that is not at or beyond a known limit."""
    is_within: BoolArray = (
        indicators.is_exact
        & ~(indicators.compute_limit_exceedance("lower") >= 0)
        & ~(indicators.compute_limit_exceedance("upper") >= 0)
    )
    return is_within


def require_nonnegative_response(index: pd.Index, name: str, values: FloatArray) -> None:
    """Raise DataError for negative `values`, to which the square root cannot be applied."""
    remedy = "A negative value has no square root. Correct it, or remove transform=."
    reject_rows(index, values < 0, f"{name} is negative", remedy)


def validate_truncated_response(
    index: pd.Index, name: str, lo: FloatArray, hi: FloatArray, lower: FloatArray, upper: FloatArray
) -> None:
    """Raise DataError for rows that are censored, or not inside the truncation bounds."""
    is_outside = (lo < lower) | (hi > upper) | (hi <= lower) | (lo >= upper)
    is_present = np.isfinite(lo) | np.isfinite(hi)
    reject_rows(
        index,
        (is_outside | np.isinf(hi - lo)) & is_present,
        f"{name} is censored, or at or beyond its limit,",
        "With truncated=True no such row can have been recorded. Drop those rows or correct the "
        "limit; or if they are censored, remove truncated=.",
    )


def check_hurdle_overlap(
    index: pd.Index, name: str, lo: FloatArray, hi: FloatArray, hurdle: float
) -> None:
    """Raise DataError for rows whose bounds include values on both sides of `hurdle`."""
    reject_rows(
        index,
        (lo < hurdle) & (hurdle < hi) & (np.isfinite(lo) | np.isfinite(hi)),
        f"{name} may lie on either side of the hurdle at {hurdle:g}",
        "Pass the highest limit of such non-detects as lower=, or remove hurdle=.",
    )


def require_both_hurdle_outcomes(name: str, response: Response) -> None:
    """Raise DataError unless some rows are at the hurdle and some are above it."""
    is_at_hurdle = response.censoring_masks["left"]
    if is_at_hurdle.all() or not is_at_hurdle.any():
        quantifier = "Every" if is_at_hurdle.any() else "No"
        raise DataError(
            f"{quantifier} value of {name} is at the hurdle, {response.transform.min_value:g}, so "
            "the probability of exceeding it cannot be estimated. Check lower=; if only the rows "
            "above it were recorded, use truncated=True in place of hurdle=."
        )


def find_limit_resolutions(
    lo: FloatArray, hi: FloatArray, resolutions: FloatArray, is_marked: bool
) -> list[float]:
    """Return the resolutions that apply at the lower limit and at the upper limit.

    They are those of the smallest and largest exact values, since a value that rounds to a limit
    is recorded as censored. If text or flags mark the censoring (`is_marked`) and an exact value
    equals a limit, then censoring preceded rounding, and the resolution on that side is zero.
    """
    is_exact = lo == hi
    values = lo[is_exact]
    if not len(values):
        return [0.0, 0.0]
    resolutions = np.nan_to_num(resolutions[is_exact])
    sides = [(values.argmin(), hi[lo == -np.inf]), (values.argmax(), lo[hi == np.inf])]
    return [
        0.0 if is_marked and np.isin(values, limits).any() else float(resolutions[extreme_row])
        for extreme_row, limits in sides
    ]


def adjust_limits_for_rounding(
    lower: Any, upper: Any, limit_resolutions: list[float]
) -> tuple[FloatArray, FloatArray]:
    """Return both limits moved inward, to the edge of the interval that rounds to each."""
    return (
        _compute_rounding_edge(lower, limit_resolutions[0]),
        -_compute_rounding_edge(-upper, limit_resolutions[1]),
    )


def expand_rounded_values(
    index: pd.Index,
    lo: FloatArray,
    hi: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
    *,
    resolutions: FloatArray,
    limit_resolutions: list[float],
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return (lo, hi, lower, upper), with each exact value as the interval that rounds to it."""
    is_exact = lo == hi
    is_left = (lo == -np.inf) & (hi < np.inf)
    is_right = (hi == np.inf) & (lo > -np.inf)
    reject_rows(
        index,
        is_exact & (~(resolutions >= 0) | np.isinf(resolutions)),
        "The resolution is blank or negative",
        "Set each measured row's resolution to its rounding step, or to 0 if it was not rounded.",
    )
    lower, upper = adjust_limits_for_rounding(lower, upper, limit_resolutions)
    left_censored_hi, right_censored_lo = adjust_limits_for_rounding(hi, lo, limit_resolutions)
    # The interval of a value that was reported as inside a limit does not cross that limit.
    min_values = _fill_with_common_limit(lower, left_censored_hi[is_left])
    max_values = _fill_with_common_limit(upper, right_censored_lo[is_right])
    rounded_lo = lo - resolutions / 2
    rounded_hi = hi + resolutions / 2
    rounded_lo = np.where(min_values <= lo, np.fmax(rounded_lo, min_values), rounded_lo)
    rounded_hi = np.where(max_values >= hi, np.fmin(rounded_hi, max_values), rounded_hi)
    lo = np.select([is_exact, is_right], [rounded_lo, right_censored_lo], lo)
    hi = np.select([is_exact, is_left], [rounded_hi, left_censored_hi], hi)
    return lo, hi, lower, upper


def _compute_rounding_edge(limit: Any, resolution: float) -> FloatArray:
    """Return the largest value that rounds to `limit` or below, and at least `limit` itself."""
    edge = (np.floor(limit / resolution + 1e-6) + 0.5) * resolution if resolution else limit
    return np.where(edge > limit, edge, limit)


def _fill_with_common_limit(limits: FloatArray, censored_limits: FloatArray) -> FloatArray:
    """Return `limits` with NaN replaced by the censored rows' limit, if that limit is constant."""
    if len(np.unique(censored_limits)) != 1:
        return limits
    return np.where(np.isnan(limits), censored_limits[0], limits)
