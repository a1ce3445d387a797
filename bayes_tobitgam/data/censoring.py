"""Censoring indicators and bounds, from the text of the results and from a column of flags."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from ..exceptions import DataError
from ..utils.typing import BoolArray, FloatArray, IntArray
from ..utils.validation import format_value, format_values
from . import columns
from .codes import (
    EXACT_STATUSES,
    FLAG_CONTEXT,
    WQX_DISTINCTIVE_FLAGS,
    CensoringStatus,
    CodeVocabulary,
    StatusArray,
    is_null_flag,
    parse_boolean_flag,
    split_qualifiers,
)
from .lab_text import CODE_MEANINGS_HINT, ParsedValues, describe_column

LimitSide = Literal["lower", "upper"]

LIMIT_SIDES: tuple[LimitSide, LimitSide] = ("lower", "upper")
DECIMAL_MARKS = (None, ".", ",")
_USGS_REMARKS = {"<", ">", "E", "M", "A", "V", "S"}


@dataclass(frozen=True)
class ParsedFlags:
    """A column of flags, and the censoring status of each.

    Attributes
    ----------
    status
        Each row's `CensoringStatus`.
    has_ambiguous_r_flag
        Whether the flag R may mean a radiochemical non-detect, and not a rejected result.
    is_ambiguous_blank
        The blank rows of a column that marks detections, which may be its non-detects.
    ambiguous_flags
        Flags that have their default meaning in `status`, though the column does not confirm it.
    """

    column: pd.Series
    status: StatusArray
    has_ambiguous_r_flag: bool
    is_ambiguous_blank: BoolArray
    ambiguous_flags: list[columns.Level]


@dataclass(frozen=True)
class CensoringIndicators:
    """Each row's censoring status according to its text, flag and limits, before validation.

    Attributes
    ----------
    values
        Each row's number: NaN if the result is missing, or is a placeholder for a non-detect.
    is_side_unspecified
        The rows whose flag says that they are censored, but not on which side.
    lower, upper
        Each row's limits, with NaN where none is given.
    relative_tolerance
        The relative difference below which a value equals its limit.
    """

    parsed_values: ParsedValues
    flags: ParsedFlags | None
    values: FloatArray
    is_left_censored: BoolArray
    is_right_censored: BoolArray
    is_side_unspecified: BoolArray
    lower: FloatArray
    upper: FloatArray
    relative_tolerance: float

    @classmethod
    def from_parsed_values(
        cls,
        parsed_values: ParsedValues,
        flags: ParsedFlags | None,
        lower: FloatArray,
        upper: FloatArray,
        relative_tolerance: float,
        is_limit_shared: bool,
    ) -> "CensoringIndicators":
        """Return the indicators that combine the results' text with their flags.

        If `is_limit_shared`, one column is both `lower` and `upper`, and each row's limit applies
        to the side on which that row is censored.
        """
        values = parsed_values.values
        text_status = parsed_values.status
        flag_status = text_status if flags is None else flags.status

        def has_status(status: CensoringStatus) -> BoolArray:
            """Return which rows have `status` in their text or their flag."""
            mask: BoolArray = (text_status == status) | (flag_status == status)
            return mask

        is_present = ~has_status(CensoringStatus.MISSING)
        is_non_detect = has_status(CensoringStatus.UNDETECTED)
        is_left = is_present & (has_status(CensoringStatus.LEFT) | is_non_detect)
        is_right = is_present & has_status(CensoringStatus.RIGHT)
        is_side_unspecified = (
            is_present & (flag_status == CensoringStatus.CENSORED) & ~is_left & ~is_right
        )
        if is_limit_shared:
            lower = np.where(is_left, lower, np.nan)
            upper = np.where(is_right, upper, np.nan)
        if is_side_unspecified.any():
            is_at_upper = subtract_with_tolerance(values, upper, relative_tolerance) >= 0
            is_at_upper |= np.isnan(values) & np.isfinite(upper)
            # With a shared limit such a row gets both sides, so `compute_bounds` rejects it.
            is_left = is_left | (is_side_unspecified & (~is_at_upper | is_limit_shared))
            is_right = is_right | (is_side_unspecified & (is_at_upper | is_limit_shared))
        # Zero or -999 beside ND is not a limit.
        is_placeholder = is_non_detect & (values <= 0)
        return cls(
            parsed_values=parsed_values,
            flags=flags,
            values=np.where(is_present & ~is_placeholder, values, np.nan),
            is_left_censored=is_left,
            is_right_censored=is_right,
            is_side_unspecified=is_side_unspecified,
            lower=lower,
            upper=upper,
            relative_tolerance=relative_tolerance,
        )

    @cached_property
    def is_exact(self) -> BoolArray:
        """The rows with a finite value that neither text nor flag marks as censored."""
        is_censored = self.is_left_censored | self.is_right_censored
        is_exact: BoolArray = ~is_censored & np.isfinite(self.values)
        return is_exact

    @cached_property
    def is_estimated(self) -> BoolArray:
        """The results that a laboratory reports although they may lie beyond its limits."""
        is_accepted = self.has_status(CensoringStatus.ACCEPTED)
        return self.has_status(CensoringStatus.ESTIMATED) | is_accepted

    @property
    def is_quantified(self) -> BoolArray:
        """The exact results that are not estimates, and so should lie within their limits."""
        return self.is_exact & ~self.is_estimated

    @cached_property
    def values_or_limits(self) -> FloatArray:
        """Each row's value, or the limit at which it is censored.

        A limit that is written in the text, as in "<0.05", is kept. A flagged value may be a
        substitute such as half the limit, so its limit replaces it if the value lies beyond that.
        """
        numbers = self.values.copy()
        text_status = self.parsed_values.status
        is_censored_in_text = (
            (text_status == CensoringStatus.LEFT)
            | (text_status == CensoringStatus.UNDETECTED)
            | (text_status == CensoringStatus.RIGHT)
        )
        has_inline_limit = is_censored_in_text & ~np.isnan(numbers)
        left_rows = np.flatnonzero(self.is_left_censored & ~has_inline_limit)
        numbers[left_rows] = np.fmax(numbers[left_rows], self.lower[left_rows])
        right_rows = np.flatnonzero(self.is_right_censored & ~has_inline_limit)
        numbers[right_rows] = np.fmin(numbers[right_rows], self.upper[right_rows])
        return numbers

    def has_status(self, status: CensoringStatus) -> BoolArray:
        """Return which rows have `status` in their text or their flag."""
        mask: BoolArray = self.parsed_values.status == status
        return mask if self.flags is None else mask | (self.flags.status == status)

    def get_limit(self, side: LimitSide) -> FloatArray:
        """Return each row's limit on `side`."""
        return self.lower if side == "lower" else self.upper

    def compute_limit_exceedance(self, side: LimitSide) -> FloatArray:
        """Return how far each value lies beyond its limit on `side`: negative if within it."""
        if side == "lower":
            return -subtract_with_tolerance(self.values, self.lower, self.relative_tolerance)
        return subtract_with_tolerance(self.values, self.upper, self.relative_tolerance)

    def find_non_detect_code(self, rows: BoolArray) -> columns.Level | None:
        """Return the text or flag of the first non-detect among `rows`, or None."""
        non_detects = np.flatnonzero(rows & self.has_status(CensoringStatus.UNDETECTED))
        if not non_detects.size:
            return None
        row = non_detects[0]
        if self.flags is None or self.parsed_values.status[row] == CensoringStatus.UNDETECTED:
            return columns.to_level(self.parsed_values.column.iloc[row])
        return columns.to_level(self.flags.column.iloc[row])

    def format_right_censoring_hint(self, rows: BoolArray) -> str:
        """Return advice for non-detects above a limit, as in qPCR, if `rows` has any."""
        code = self.find_non_detect_code(rows)
        if code is None:
            return ""
        literal = f'"{code}"' if isinstance(code, str) else code
        return (
            f"If {format_value(code)} means above the limit, as for qPCR cycles, pass "
            f'codes={{{literal}: "right"}}, with the limit as upper=. '
        )

    def compute_bounds(self) -> tuple[FloatArray, FloatArray]:
        """Return the bounds (lo, hi) on each value. Raise DataError for a row that is invalid."""
        index = self.parsed_values.column.index
        columns.reject_rows(
            index,
            np.isinf(self.parsed_values.values),
            "The result is infinite",
            "Replace it with the limit at which it is censored.",
        )
        if self.flags is not None:
            self._require_one_side(index, self.flags)
        self._require_limits(index)
        lo = np.where(self.is_left_censored, -np.inf, self.values_or_limits)
        hi = np.where(self.is_right_censored, np.inf, self.values_or_limits)
        return lo, hi

    def _require_one_side(self, index: pd.Index, flags: ParsedFlags) -> None:
        """Raise DataError for rows whose side of censoring is ambiguous or contradictory."""
        has_both_sides = self.is_left_censored & self.is_right_censored
        has_either_side = self.is_left_censored | self.is_right_censored
        has_only_limits = np.isnan(self.values) & np.isfinite(self.lower) & np.isfinite(self.upper)
        columns.reject_rows(
            index,
            self.is_side_unspecified & (has_only_limits | has_both_sides),
            "The result could have been censored at either limit",
            'Flag such rows with "left" or "right".',
        )
        columns.reject_rows(
            index,
            has_both_sides | (has_either_side & np.isin(flags.status, EXACT_STATUSES)),
            "The result's text and its flag contradict each other",
            "Correct one of them, map the flags with codes=, or omit the flags.",
        )

    def _require_limits(self, index: pd.Index) -> None:
        """Raise DataError for censored rows that have no finite limit."""
        has_no_limit = ~np.isfinite(self.values_or_limits)
        for side, is_censored, note in (
            ("lower", self.is_left_censored, "; in parse_results, limit="),
            ("upper", self.is_right_censored, ""),
        ):
            is_invalid = is_censored & has_no_limit
            if is_invalid.any():
                hint = self.format_right_censoring_hint(is_invalid & np.isfinite(self.upper))
                columns.reject_rows(
                    index,
                    is_invalid,
                    "The result is censored but has no limit",
                    f"{hint}Pass a missing limit with {side}= (a number, or a column with one for "
                    f"every such row{note}).",
                )


def subtract_with_tolerance(
    values: FloatArray, limit: FloatArray, relative_tolerance: float
) -> FloatArray:
    """Return `values - limit`, with zero where they are equal within `relative_tolerance`."""
    with np.errstate(invalid="ignore"):
        difference = values - limit
    return np.where(np.abs(difference) < relative_tolerance * np.abs(values), 0.0, difference)


def require_ordered_limits(index: pd.Index, lower: FloatArray, upper: FloatArray) -> None:
    """Raise DataError for rows whose `lower` is not below their `upper`."""
    columns.reject_rows(
        index,
        (lower >= upper) | (lower == np.inf) | (upper == -np.inf),
        "The lower limit is not below the upper limit",
        "Check that lower= and upper= are not swapped.",
    )


def parse_flag_column(
    series: pd.Series, vocabulary: CodeVocabulary, strict: bool = True
) -> ParsedFlags:
    """Return each row's status. An unknown flag is an error if `strict`, and otherwise missing."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.cat.remove_unused_categories()
    codes, levels = columns.encode_levels(series)
    flags = [_format_flag(level) for level in levels]
    # The last status is that of a blank, whose code is -1.
    statuses = [vocabulary.get_status(flag, FLAG_CONTEXT) for flag in [*flags, ""]]
    ambiguous_flags = _find_ambiguous_flags(dict(zip(flags, statuses, strict=False)), vocabulary)
    unknown_flags = [
        level for level, status in zip(levels, statuses, strict=False) if status is None
    ]
    if unknown_flags and strict:
        row = format_value(series.index[codes == statuses.index(None)][0])
        raise DataError(
            f"{describe_column(series)} has flags that are unknown, or whose meaning differs "
            f"between agencies: {format_values([*unknown_flags, *ambiguous_flags], 20)} (see row "
            f"{row}). Map them with codes={{{unknown_flags[0]!r}: meaning}}, {CODE_MEANINGS_HINT}"
        )
    known_statuses = [CensoringStatus.MISSING if status is None else status for status in statuses]
    has_r_flag = not vocabulary.is_user_code("R") and any(flag.upper() == "R" for flag in flags)
    marks_detections = any(map(vocabulary.is_detection_flag, flags))
    return ParsedFlags(
        column=series,
        status=np.array(known_statuses, dtype=np.int8)[codes],
        has_ambiguous_r_flag=has_r_flag and _is_possibly_usgs(flags, codes),
        is_ambiguous_blank=(codes < 0) & (marks_detections and not vocabulary.is_user_code("")),
        ambiguous_flags=ambiguous_flags,
    )


def require_unambiguous_flags(flags: ParsedFlags) -> None:
    """Raise DataError if the column does not determine what one of its flags means."""
    if not flags.ambiguous_flags:
        return
    example = ", ".join(f"{flag!r}: meaning" for flag in flags.ambiguous_flags)
    raise DataError(
        f"{describe_column(flags.column)} has flags whose meaning differs between agencies: "
        f"{format_values(flags.ambiguous_flags, 20)}. Each marks a censored result in some "
        "conventions and a measured one in others, and the column's other flags do not show which "
        f"applies. Map them with codes={{{example}}}, {CODE_MEANINGS_HINT}"
    )


def _format_flag(level: columns.Level) -> str:
    """Return a flag as text, with one spelling of each number: 1.0, "1.0" and True are "1"."""
    number = columns.parse_plain_number(level)
    return str(level if number is None else columns.to_level(number))


def _find_ambiguous_flags(
    statuses: dict[str, CensoringStatus | None], vocabulary: CodeVocabulary
) -> list[columns.Level]:
    """Return the flags whose default meaning needs a context that this column does not give."""
    qualifiers = {qualifier for flag in statuses for qualifier in split_qualifiers(flag)}
    is_wqx = not qualifiers.isdisjoint(WQX_DISTINCTIVE_FLAGS)
    ambiguous_flags: list[columns.Level] = [
        code
        for flag, status in statuses.items()
        for code in vocabulary.find_ambiguous_codes(flag, status)
        if not (is_wqx and code.isalpha() and code.isupper())
    ]
    # Among numeric remark codes, 1 may mean quantified, as it does in French exports.
    is_numeric_code = "1" in statuses and vocabulary.has_numeric_flag_codes
    if is_numeric_code or not _is_boolean_column(statuses):
        # N is "presumptive evidence" beside U and J, but "not detected" in geochemical surveys.
        has_validation_codes = is_wqx or not qualifiers.isdisjoint({"U", "UJ", "J"})
        boolean_codes = ("Y", "1") if has_validation_codes else ("Y", "1", "N")
        ambiguous_flags += [
            1 if flag == "1" else flag
            for flag, status in statuses.items()
            if flag.upper() in boolean_codes
            and status is not None
            and not vocabulary.is_mapped_flag(flag)
        ]
    return list(dict.fromkeys(ambiguous_flags))


def _is_boolean_column(statuses: dict[str, CensoringStatus | None]) -> bool:
    """Return whether every flag is yes or no. Beside a "no", others may mark missing results."""
    values = {flag: parse_boolean_flag(flag) for flag in statuses if not is_null_flag(flag)}
    other_statuses = {statuses[flag] for flag, value in values.items() if value is None}
    if other_statuses == {CensoringStatus.MISSING}:
        return False in values.values()
    return not other_statuses


def _is_possibly_usgs(flags: list[str], codes: IntArray) -> bool:
    """Return whether the flags may be USGS remark codes, among which R is a non-detect.

    The USGS does not use J. If R is the only flag, it must be too frequent to mark rejections.
    """
    used_flags = {flags[code].upper() for code in np.unique(codes[codes >= 0])}
    if used_flags == {"R"}:
        return bool((codes >= 0).sum() >= max(5, len(codes) / 10))
    return "R" in used_flags and "J" not in used_flags and bool(used_flags & _USGS_REMARKS)
