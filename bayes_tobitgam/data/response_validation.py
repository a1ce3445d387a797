"""Plausibility checks on a whole table, which detect censoring that would be misread."""

import math
import re
from itertools import takewhile

import numpy as np

from ..exceptions import DataError, emit_warning
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_count, format_value
from .censoring import (
    LIMIT_SIDES,
    CensoringIndicators,
    LimitSide,
    require_unambiguous_flags,
    subtract_with_tolerance,
)
from .codes import CensoringStatus, CodeVocabulary
from .lab_text import describe_column, require_unambiguous_decimals, require_unambiguous_titers

_MIN_PATTERN_ROWS = 5  # Fewer rows are no evidence of a pattern.
_MIN_QUANTILE_ROWS = 20  # Enough values to estimate their range and upper quantiles.

# Tie probabilities, the proportion of pairs that are equal. Limits repeat; measurements seldom do.
_MIN_LIMIT_TIE_PROBABILITY = 0.2  # Below it, values are too varied to be a laboratory's few limits.
_STRICT_MIN_LIMIT_TIE_PROBABILITY = 0.1  # For when there are too few other values to compare with.
_TIE_PROBABILITY_TOLERANCE = 0.01  # A smaller difference can result from rounding alone.

# The AUC is the proportion of pairs in which the flagged value is the higher: 0.5 if unrelated.
_LOW_AUC = 0.4
_HIGH_AUC = 0.6
_AUC_CRITICAL_VALUE = 2.5  # In standard errors. Unrelated flags exceed it in under 1% of tables.

_MAX_SENTINEL_VALUE = -99  # A measured -9 may well be real, so only lower values are suspect.
_MAX_LIMIT_GAP_IN_RANGES = 3  # A limit that censors many rows is nearer to the measured values.
_SENTINEL_PATTERN = re.compile(r"-9|-?(99+|888+|777+)[89]?(\.9+)?|-9\.99+")

_NEIGHBOR_COUNT = 3  # Ties at a limit must outnumber those at this many values just inside it.
# Beside marked rows, rounding alone puts values at a limit, so heaping needs more evidence.
_MIN_HEAP_RATIO = 5  # To the largest tie count at any value near the limit.
_MIN_HEAP_PROPORTION = 0.02  # Of all rows.
_MIN_DISTINCT_VALUES = 10  # On a coarser scale, such as dilutions, any value may dominate.

_BOOLEAN_FLAG_HINT = (
    'If Y, True or 1 means detected, pass codes={"Y": "exact", "N": "left"}; if it means '
    'censored, pass codes={"Y": "left", "N": "exact"}. Write "right" for censoring from above.'
)
_SENTINEL_REMEDY = (
    'pass the limit with lower= or upper=, and pass codes={{{number}: "left"}}, or "right" or '
    '"missing"'
)


def check_censoring_plausibility(
    indicators: CensoringIndicators, vocabulary: CodeVocabulary
) -> None:
    """Raise DataError if the results, flags and limits together suggest a misread table."""
    flags = indicators.flags
    require_unambiguous_decimals(indicators.parsed_values)
    require_unambiguous_titers(indicators.parsed_values)
    if flags is not None:
        require_unambiguous_flags(flags)
        if flags.has_ambiguous_r_flag:
            raise DataError(
                f"{describe_column(flags.column)} has the flag R, which is a radiochemical "
                "non-detect among USGS remarks, and a rejected result elsewhere. Pass "
                'codes={"R": "left"} with the critical level as the lower limit, '
                'codes={"R": "exact"} to keep the values, or codes={"R": "missing"}.'
            )
    _check_blank_flags(indicators)
    check_sentinel_values(indicators, _SENTINEL_REMEDY)
    if flags is not None:
        evidence = _describe_misread_flags(indicators)
        if evidence is not None:
            raise DataError(
                f"{describe_column(flags.column)} may not mark left-censored rows: {evidence}. "
                f"{_BOOLEAN_FLAG_HINT}"
            )
    if flags is not None or indicators.parsed_values.has_inline_censoring:
        _check_values_within_limits(indicators)
        _check_non_detects_below_upper_limit(indicators)
        _check_non_detect_side(indicators, vocabulary)
        for side in LIMIT_SIDES:
            _check_heaping_at_limit(indicators, side)


def check_unused_limits(indicators: CensoringIndicators) -> None:
    """Warn or raise if values reach a limit on a side where no row is marked as censored.

    Such a limit was probably meant to censor them. It is an error if they are heaped at it.
    """
    is_quantified = indicators.is_quantified
    censored_masks = (indicators.is_left_censored, indicators.is_right_censored)
    for side, is_censored in zip(LIMIT_SIDES, censored_masks, strict=True):
        if is_censored.any() or not np.isfinite(indicators.get_limit(side)).any():
            continue
        exceedance = indicators.compute_limit_exceedance(side)
        beyond_count = (is_quantified & (exceedance >= 0)).sum()
        if beyond_count < 2:
            continue
        problem = (
            f"{describe_column(indicators.parsed_values.column)} has {beyond_count:,} values at or "
            f"beyond {side}=, but no text or flag marks any as censored"
        )
        _, tie_counts = np.unique(-exceedance[is_quantified & (exceedance < 0)], return_counts=True)
        if (is_quantified & (exceedance == 0)).sum() > tie_counts[:_NEIGHBOR_COUNT].max(initial=1):
            raise DataError(
                f"{problem}. Mark them if they are censored, or omit {side}= if they were measured."
            )
        emit_warning(f"{problem}, so they are taken as measured. If they are censored, mark them.")


def check_sentinel_values(indicators: CensoringIndicators, remedy: str) -> None:
    """Raise DataError if a number such as -999, far from all results, is a limit or a value.

    `remedy` is a template for the message, in which `{number}` stands for the sentinel.
    """
    numbers = indicators.values_or_limits
    if not indicators.is_exact.any():
        return
    is_low_sentinel = _find_low_sentinel_rows(indicators)
    is_candidate = indicators.is_left_censored | indicators.is_right_censored | is_low_sentinel
    is_measured = indicators.is_exact & ~is_low_sentinel
    if not is_candidate.any() or not is_measured.any():
        return
    values = numbers[is_measured]
    is_candidate &= ((numbers < values.min()) | (numbers > values.max())) & np.isfinite(numbers)
    is_candidate &= (numbers != indicators.lower) & (numbers != indicators.upper)
    # A limit that is written with a sign, as in >999, is an instrument's range.
    signed_statuses = [CensoringStatus.LEFT, CensoringStatus.RIGHT]
    is_candidate &= ~np.isin(indicators.parsed_values.status, signed_statuses) | (numbers < 0)
    candidates, row_counts = np.unique(numbers[is_candidate], return_counts=True)
    if not candidates.size:
        return
    for index in (0, -1):
        if _is_likely_sentinel(candidates[index], row_counts[index], values):
            number = f"{candidates[index]:.7g}"
            raise DataError(
                f"{describe_column(indicators.parsed_values.column)} has {number} in "
                f"{format_count(row_counts[index], 'row')}, far from every measured value. A "
                f"placeholder is not a limit or a result: {remedy.format(number=number)}. If it is "
                "a true limit, pass it as lower= or upper=."
            )


def check_sentinel_limits(indicators: CensoringIndicators, name: str) -> None:
    """Raise DataError if the lower limits in column `name` use a number such as -999 for unknown.

    As a limit, it would censor nothing.
    """
    is_exact = indicators.is_exact
    limits = indicators.lower[is_exact]
    negative_limits = np.unique(limits[(limits < 0) & np.isfinite(limits)])
    if not negative_limits.size or (indicators.values[is_exact] < 0).any():
        return
    if not all(map(_has_sentinel_digits, negative_limits)):
        return
    # If only the censored rows have real limits, the other rows are unambiguously measured.
    if ((limits >= 0) & (indicators.compute_limit_exceedance("lower")[is_exact] < 0)).any():
        sentinel = negative_limits[0]
        raise DataError(
            f"The limit {format_value(name)} is {sentinel:.7g} for "
            f"{format_count((limits == sentinel).sum(), 'value')}, which may or may not be "
            "censored. A placeholder is not a limit. Fill in the limits, writing -inf for no "
            "limit, or mark the censored rows with censored=."
        )


def _find_low_sentinel_rows(indicators: CensoringIndicators) -> BoolArray:
    """Return which rows have a number such as -999 that is below every other exact value."""
    numbers = indicators.values_or_limits
    low_values = np.unique(numbers[indicators.is_exact & (numbers <= _MAX_SENTINEL_VALUE)])
    sentinels = list(takewhile(_has_sentinel_digits, low_values))
    if not sentinels:
        return np.zeros(len(numbers), dtype=bool)
    is_sentinel = np.isin(numbers, sentinels)
    if indicators.flags is None and not indicators.parsed_values.has_inline_censoring:
        # A plain number beyond its limit is censored at that limit, so it is harmless.
        is_sentinel &= ~(indicators.compute_limit_exceedance("lower") >= 0)
    return is_sentinel


def _is_likely_sentinel(number: float, row_count: int, values: FloatArray) -> bool:
    """Return whether `number`, in `row_count` rows, is too far from the measured `values`."""
    min_value = values.min()
    max_value = values.max()
    value_range = max_value - min_value
    gap = max(min_value - number, number - max_value)
    is_only_negative = number < 0 <= min_value
    if _has_sentinel_digits(number):
        return bool(is_only_negative or (len(values) >= _MIN_PATTERN_ROWS and gap > value_range))
    # Measured values come close to a limit that censors many rows.
    if is_only_negative:
        max_gap = np.quantile(values, 0.25) - min_value
    else:
        max_gap = _MAX_LIMIT_GAP_IN_RANGES * value_range
    is_far = number < min(0, min_value) and row_count >= _MIN_PATTERN_ROWS and gap > max_gap
    return bool(is_far and len(np.unique(values)) >= _MIN_QUANTILE_ROWS)


def _has_sentinel_digits(number: float) -> bool:
    """Return whether `number` is written like a conventional placeholder, such as -999 or 8888."""
    return bool(_SENTINEL_PATTERN.fullmatch(f"{number:.7g}"))


def _check_blank_flags(indicators: CensoringIndicators) -> None:
    """Raise DataError if the flags mark only detections, so that blanks may be non-detects."""
    flags = indicators.flags
    if flags is None or (indicators.is_left_censored | indicators.is_right_censored).any():
        return
    is_blank = flags.is_ambiguous_blank
    if (is_blank & indicators.is_exact).any() or is_blank.sum() >= _MIN_PATTERN_ROWS:
        raise DataError(
            f"{describe_column(flags.column)} marks detections, and is blank in "
            f"{format_count(is_blank.sum(), 'row')}, so nothing would be censored. If a blank is a "
            'non-detect, add {"": "left"} to codes=; otherwise {"": "exact"} or {"": "missing"}.'
        )


def _describe_misread_flags(indicators: CensoringIndicators) -> str | None:
    """Return the evidence that flags with no side do not mean left-censored, or None."""
    is_flagged = (
        indicators.is_side_unspecified
        & indicators.is_left_censored
        & np.isfinite(indicators.values)
    )
    if not is_flagged.any():
        return None
    is_quantified = indicators.is_quantified
    is_at_lower = indicators.compute_limit_exceedance("lower") >= 0
    is_at_upper = indicators.compute_limit_exceedance("upper") >= 0
    are_flagged_at_limit = _is_majority(is_at_lower, among=is_flagged)
    are_unflagged_at_limit = is_quantified.sum() >= _MIN_PATTERN_ROWS and _is_majority(
        is_at_lower | is_at_upper, among=is_quantified
    )
    if are_flagged_at_limit and not are_unflagged_at_limit:
        return None
    if are_unflagged_at_limit and not are_flagged_at_limit:
        return "the rows that lie at or beyond their limit are the unflagged ones"
    flagged = np.sort(indicators.values[is_flagged])
    unflagged = np.sort(indicators.values[indicators.is_exact])
    if not unflagged.size:
        has_unflagged_rows = indicators.has_status(CensoringStatus.EXACT).any()
        if len(flagged) >= _MIN_PATTERN_ROWS and has_unflagged_rows:
            return "only the flagged rows have values"
        return None
    has_only_upper_limit = bool(
        np.isnan(indicators.lower).all() and np.isfinite(indicators.upper[is_flagged]).any()
    )
    return _compare_flagged_values(flagged, unflagged, has_only_upper_limit)


def _compare_flagged_values(
    flagged: FloatArray, unflagged: FloatArray, has_only_upper_limit: bool
) -> str | None:
    """Return the evidence that `flagged` values are not lower limits, or None. Both are sorted."""
    flagged_count = len(flagged)
    unflagged_count = len(unflagged)
    if (
        min(flagged_count, unflagged_count) >= _MIN_PATTERN_ROWS
        and flagged[-1] <= unflagged[0] == unflagged[-1]
        and _compute_tie_probability(flagged) < _MIN_LIMIT_TIE_PROBABILITY
    ):
        return "the unflagged values are all the same, as at an upper limit"
    if (
        unflagged_count < _MIN_PATTERN_ROWS
        and flagged_count >= _MIN_QUANTILE_ROWS
        and unflagged[-1] < flagged[0]
        and _compute_tie_probability(flagged) < _STRICT_MIN_LIMIT_TIE_PROBABILITY
    ):
        return "nearly all rows are flagged, with varied values above all the rest"
    auc = _compute_auc(flagged, unflagged)
    if has_only_upper_limit:
        resemble_lower_limits = auc < _LOW_AUC and (
            flagged_count == 1
            or _compute_tie_probability(flagged) > _compute_tie_probability(unflagged)
        )
        if not resemble_lower_limits:
            return (
                f"no lower limit is given for {format_count(flagged_count, 'value')} below upper="
            )
    # The Mann-Whitney standard error of the AUC, if the flags are unrelated to the values.
    standard_error = math.sqrt(
        (flagged_count + unflagged_count + 1) / (12 * flagged_count * unflagged_count)
    )
    if auc < max(_HIGH_AUC, 0.5 + _AUC_CRITICAL_VALUE * standard_error):
        return None
    if _is_upper_limit(flagged, unflagged):
        return "the other values run up to the flagged ones and stop there, as at an upper limit"
    if _is_earlier_lower_limit(flagged, unflagged):
        return None
    return f"flagged values are higher than the rest in {auc:.0%} of pairs, and no more tied"


def _compute_auc(flagged: FloatArray, unflagged: FloatArray) -> float:
    """Return the proportion of pairs in which the flagged value is higher. A tie counts half."""
    below_counts = np.searchsorted(unflagged, flagged, "left")
    below_or_equal_counts = np.searchsorted(unflagged, flagged, "right")
    return float((below_counts + below_or_equal_counts).mean() / (2 * len(unflagged)))


def _compute_tie_probability(values: FloatArray) -> float:
    """Return the proportion of pairs of `values` that are equal."""
    _, counts = np.unique(values, return_counts=True)
    return float(counts @ (counts - 1)) / max(1, len(values) * (len(values) - 1))


def _is_upper_limit(flagged: FloatArray, unflagged: FloatArray) -> bool:
    """Return whether `flagged` is one value, which `unflagged` approach but do not exceed."""
    median, upper_quantile = np.quantile(unflagged, [0.5, 0.95])
    is_close = flagged[0] - upper_quantile < (upper_quantile - median) / 2
    is_common_maximum = unflagged[-1] <= flagged[0] == flagged[-1]
    return bool(len(unflagged) >= _MIN_QUANTILE_ROWS and is_common_maximum and is_close)


def _is_earlier_lower_limit(flagged: FloatArray, unflagged: FloatArray) -> bool:
    """Return whether high `flagged` values resemble detection limits that were later lowered.

    Such non-detects exceed many measured values, but are still tied at their limits.
    """
    tie_difference = _compute_tie_probability(flagged) - _compute_tie_probability(unflagged)
    if abs(tie_difference) > _TIE_PROBABILITY_TOLERANCE:
        return tie_difference > 0
    # Limits that vary by sample lie close together, or several of them lie below every result.
    flagged_iqr = np.ptp(np.quantile(flagged, [0.25, 0.75]))
    unflagged_iqr = np.ptp(np.quantile(unflagged, [0.25, 0.75]))
    below_count = (flagged < unflagged[0]).sum()
    return bool(below_count >= _MIN_PATTERN_ROWS or 2 * flagged_iqr < unflagged_iqr)


def _check_values_within_limits(indicators: CensoringIndicators) -> None:
    """Raise DataError if most quantified values lie beyond their limit on one side."""
    is_quantified = indicators.is_quantified
    quantified_count = is_quantified.sum()
    if quantified_count < _MIN_PATTERN_ROWS:
        return
    for side, direction in zip(LIMIT_SIDES, ("below", "above"), strict=True):
        is_beyond = indicators.compute_limit_exceedance(side) > 0
        if not _is_majority(is_beyond, among=is_quantified):
            continue
        hint = ""
        if side == "lower":
            hint = indicators.format_right_censoring_hint(indicators.is_left_censored)
        raise DataError(
            f"{describe_column(indicators.parsed_values.column)} has "
            f"{(is_beyond & is_quantified).sum():,} of its {quantified_count:,} measured values "
            f"{direction} their {side} limit. {hint}Check the limit's side and unit. If it "
            "changed, pass a column of limits; if such values are estimates, flag them J."
        )


def _check_non_detects_below_upper_limit(indicators: CensoringIndicators) -> None:
    """Raise DataError if most left-censored rows are non-detects at or above their upper limit."""
    exceedance = subtract_with_tolerance(
        indicators.values_or_limits, indicators.upper, indicators.relative_tolerance
    )
    is_at_upper = exceedance >= 0
    if not _is_majority(is_at_upper, among=indicators.is_left_censored):
        return
    hint = indicators.format_right_censoring_hint(indicators.is_left_censored & is_at_upper)
    if hint:
        raise DataError(
            f"{describe_column(indicators.parsed_values.column)} has non-detects at or above their "
            f"upper limit. {hint}Otherwise correct the limit."
        )


def _check_non_detect_side(indicators: CensoringIndicators, vocabulary: CodeVocabulary) -> None:
    """Raise DataError if an ND with no number seems to be censored at the upper of two limits.

    It belongs at the limit that the measured values approach.
    """
    has_no_number = (
        indicators.is_left_censored & np.isnan(indicators.values) & np.isfinite(indicators.upper)
    )
    code = indicators.find_non_detect_code(has_no_number)
    if code is None or indicators.is_right_censored.any():
        return
    if not vocabulary.is_side_unspecified(str(code)):
        return
    is_comparable = indicators.is_exact & np.isfinite(indicators.lower)
    if not is_comparable.any():
        return
    min_lower_distance = -indicators.compute_limit_exceedance("lower")[is_comparable].max()
    upper_distances = -indicators.compute_limit_exceedance("upper")[is_comparable]
    is_near_upper = (upper_distances > 0) & (upper_distances < min_lower_distance)
    if is_near_upper.sum() >= 2 * _MIN_PATTERN_ROWS:
        raise DataError(
            f"{describe_column(indicators.parsed_values.column)} has non-detects, but its measured "
            "values run up to the upper limit and stay far from the lower limit. "
            f"{indicators.format_right_censoring_hint(has_no_number)}If it means below the lower "
            'limit, map it to "left".'
        )


def _check_heaping_at_limit(indicators: CensoringIndicators, side: LimitSide) -> None:
    """Raise DataError if far more measured values equal the limit than rounding can explain.

    Laboratories write the limit for a result that was detected but too low to quantify.
    """
    is_quantified = indicators.is_quantified
    distance = -indicators.compute_limit_exceedance(side)
    values_at_limit = indicators.values[is_quantified & (distance == 0)]
    _, limit_tie_counts = np.unique(values_at_limit, return_counts=True)
    heap_count = limit_tie_counts[limit_tie_counts >= _MIN_PATTERN_ROWS].sum()
    if heap_count < max(_MIN_PATTERN_ROWS, _MIN_HEAP_PROPORTION * len(distance)):
        return
    is_inside = is_quantified & (distance > 0)
    distances, tie_counts = np.unique(distance[is_inside], return_counts=True)
    if len(distances) < _MIN_DISTINCT_VALUES:
        return
    # Rows of lower precision are tied at the next round number, at most twice the limit.
    max_limit = np.abs(indicators.get_limit(side)[is_inside]).max()
    near_count = np.count_nonzero(distances <= max_limit * (1 + 1e-6))
    if heap_count >= _MIN_HEAP_RATIO * tie_counts[: max(near_count, _NEIGHBOR_COUNT)].max():
        raise DataError(
            f"{describe_column(indicators.parsed_values.column)} has "
            f"{(is_quantified & (distance <= 0)).sum():,} values at or beyond {side}=, but no text "
            f"or flag marks any of them as censored. {heap_count:,} are heaped at the limit, as "
            "when it is written for a result that was detected but not quantified. Mark them if "
            f"they are censored. If they were measured, flag them J, or omit {side}=."
        )


def _is_majority(mask: BoolArray, among: BoolArray) -> bool:
    """Return whether `mask` is true in more than half of the rows that `among` selects."""
    return bool(2 * (mask & among).sum() > among.sum())
