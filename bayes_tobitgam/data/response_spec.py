"""The specification of a response, which reads its bounds and limits from a table's columns."""

from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np
import pandas as pd

from ..distributions.transforms import ResponseTransform
from ..exceptions import DataError, TobitGAMError, emit_warning
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_count, format_value, format_values
from .censoring import (
    LIMIT_SIDES,
    CensoringIndicators,
    LimitSide,
    parse_flag_column,
    require_ordered_limits,
    subtract_with_tolerance,
)
from .codes import CensoringStatus, CodeVocabulary
from .columns import (
    factorize_cells,
    get_relative_tolerance,
    is_numeric_column,
    parse_numeric_column,
    read_column,
    reject_rows,
    resolve_column_name,
)
from .dilutions import Dilution
from .lab_text import ParsedValues, parse_value_column
from .limits import (
    adjust_limits_for_rounding,
    check_empty_limit_columns,
    check_hurdle_overlap,
    check_missing_limits,
    expand_rounded_values,
    find_dense_limit_columns,
    find_limit_resolutions,
    require_nonnegative_response,
    validate_truncated_response,
)
from .number_formats import is_dilution_series
from .response import Response
from .response_validation import (
    check_censoring_plausibility,
    check_sentinel_limits,
    check_sentinel_values,
    check_unused_limits,
)
from .units import RowUnits, UnitConversion, parse_unit

# A scalar, the name of a column, or None.
LimitSpec = float | str | None


@dataclass(frozen=True)
class ResponseSpec:
    """How a table records the response, and what was inferred from the first table read.

    Attributes
    ----------
    value_columns
        The column of results, or the two columns of an interval's ends.
    censored
        The column of flags.
    has_inline_censoring
        Whether the results' text marks censoring, as in "<0.05". It is None until a table has been
        read. The plausibility checks run on that first table only: not on its subsets or new rows.
    unit
        The unit that is written in the results' text, if they are not converted.
    dense_limit_columns
        The columns of limits that the first table filled in for uncensored rows too.
    limit_resolutions
        The resolutions at the lower and upper limits. See `limits.find_limit_resolutions`.
    conversion
        If it is set, each column is in its row's unit and each scalar is in the target unit.
    detected_units
        Without a conversion, the fitted rows' units, by the column that states them.
    dilution
        If it is set, each result stands for one step of a dilution series.
    """

    value_columns: tuple[str, ...]
    lower: LimitSpec
    upper: LimitSpec
    censored: str | None
    transform: ResponseTransform
    decimal: str | None = None
    codes: dict[str, str] = field(default_factory=dict)
    has_inline_censoring: bool | None = None
    unit: str | None = None
    dense_limit_columns: list[str] = field(default_factory=list)
    resolution: LimitSpec = None
    is_truncated: bool = False
    has_hurdle: bool = False
    limit_resolutions: list[float] = field(default_factory=list)
    conversion: UnitConversion | None = None
    detected_units: dict[str, list[str]] = field(default_factory=dict)
    dilution: Dilution | None = None

    def __post_init__(self) -> None:
        """Raise if the options are invalid or inconsistent."""
        if not isinstance(self.censored, str | None):
            raise TobitGAMError(
                "censored= must be the name of a column of flags; got a "
                f"{type(self.censored).__name__}. Add the flags to the data first."
            )
        if (
            isinstance(self.lower, float)
            and isinstance(self.upper, float)
            and self.lower >= self.upper
        ):
            raise DataError(
                "The lower limit is not below the upper limit. Check that "
                f"lower={self.lower:g} and upper={self.upper:g} are not swapped."
            )
        if self._is_interval and (self.censored is not None or self.codes or self.decimal):
            raise TobitGAMError(
                "interval() takes two numeric columns, which already determine the censoring: "
                "remove censored=, codes= and decimal=."
            )
        if self.dilution is None:
            return
        conflicts = {
            "interval()": self._is_interval,
            "resolution=": self.resolution is not None,
            "truncated=True": self.is_truncated,
            "hurdle=": self.has_hurdle,
        }
        for option, is_set in conflicts.items():
            if is_set:
                raise TobitGAMError(f"dilution= cannot be combined with {option}. Remove one.")

    @property
    def name(self) -> str:
        """The response as it is written in the formula."""
        if len(self.value_columns) == 1:
            return self.value_columns[0]
        return f"interval({', '.join(self.value_columns)})"

    @property
    def limit_columns(self) -> list[str]:
        """The names of the columns of limits."""
        return [name for name in (self.lower, self.upper) if isinstance(name, str)]

    @property
    def columns(self) -> list[str]:
        """The names of all columns that the response is read from."""
        options = (self.censored, self.resolution, self._unit_column)
        option_columns = [option for option in options if isinstance(option, str)]
        return [*self.value_columns, *self.limit_columns, *option_columns]

    def read_response(self, data: pd.DataFrame) -> tuple["ResponseSpec", Response]:
        """Return a spec that reads further rows in the same way as `data`, and the response."""
        self._validate_detected_units(data)
        if self._is_interval:
            return self._read_interval_response(data)
        indicators = self.read_censoring_indicators(data)
        require_ordered_limits(data.index, indicators.lower, indicators.upper)
        spec = self.resolve_censoring(indicators) if self.has_inline_censoring is None else self
        if spec.lower != self.lower:
            return spec.read_response(data)
        spec = spec._with_text_format(indicators.parsed_values)
        if self.transform.name == "sqrt":
            exact_values = np.where(indicators.is_exact, indicators.values, 0)
            require_nonnegative_response(data.index, self.name, exact_values)
        lo, hi = indicators.compute_bounds()
        if not spec._is_censoring_marked:
            if self.is_truncated:
                validate_truncated_response(
                    data.index, self.name, lo, hi, indicators.lower, indicators.upper
                )
            lo, hi = spec._censor_at_limits(indicators)
        if self.dilution is not None:
            bounds_and_limits = self.dilution.compute_bounds(indicators, lo, hi)
            return spec, spec._build_response(data, *bounds_and_limits)
        spec = spec._with_limit_resolutions(data, lo, hi)
        return spec, spec._build_response(data, lo, hi, indicators.lower, indicators.upper)

    def read_censoring_indicators(
        self, data: pd.DataFrame, strict: bool = True
    ) -> CensoringIndicators:
        """Return each row's censoring indicators. Unless `strict`, invalid cells are missing."""
        columns = [read_column(data, name) for name in (*self.value_columns, *self.limit_columns)]
        lower, upper = self._read_limits(data, strict)
        vocabulary = CodeVocabulary(self.codes)
        parsed_values = parse_value_column(
            columns[0],
            vocabulary,
            self.decimal,
            has_flags=self.censored is not None,
            strict=strict,
            allows_mixed_units=self.conversion is not None,
        )
        if self.conversion is not None:
            row_units = self.read_row_units(data)
            values = self.conversion.convert_values(parsed_values.values, row_units, strict)
            parsed_values = replace(parsed_values, values=values, unit=None)
        flags = None
        if self.censored is not None:
            flags = parse_flag_column(read_column(data, self.censored), vocabulary, strict)
        return CensoringIndicators.from_parsed_values(
            parsed_values,
            flags,
            lower,
            upper,
            relative_tolerance=get_relative_tolerance(*columns),
            is_limit_shared=self._is_limit_shared,
        )

    def read_quantity(
        self, data: pd.DataFrame, source: LimitSpec, name: str, strict: bool = True
    ) -> FloatArray:
        """Return a limit, threshold or resolution for each row, in the unit of the results.

        `source` is a scalar or a column's name, and `name` is the parameter that received it.
        """
        values = read_limit(data, source, strict)
        if self.conversion is None:
            return values
        if isinstance(source, str):
            return self.conversion.convert_values(values, self.read_row_units(data), strict)
        self.conversion.validate_scalar(name, source)
        return values

    def read_row_units(self, data: pd.DataFrame) -> RowUnits:
        """Return each row's unit, from the column of units or from the text of its result."""
        row_units = RowUnits(data.index, np.full(len(data), -1), [])
        header = self._unit_column
        if header and resolve_column_name(data, header) in data:
            row_units = RowUnits.from_column(read_column(data, resolve_column_name(data, header)))
        if self._is_interval or self.name not in data or is_numeric_column(data[self.name]):
            return row_units
        column = read_column(data, self.name)
        parsed_values = parse_value_column(
            column, CodeVocabulary(self.codes), self.decimal, has_flags=True, strict=False
        )
        cell_units = pd.Series([unit for _, _, unit in parsed_values.distinct_cells])
        cell_unit_codes, unit_names = factorize_cells(cell_units)
        row_unit_codes = np.append(cell_unit_codes, -1)[factorize_cells(column)[0]]
        return row_units.merge(
            RowUnits(data.index, row_unit_codes, unit_names),
            f"The unit written in {format_value(self.name)} differs from that in "
            f"{format_value(header)}",
            "Correct one of them.",
        )

    def resolve_censoring(self, indicators: CensoringIndicators) -> "ResponseSpec":
        """Return the spec with the censoring conventions inferred from a whole table.

        Raise DataError if the table seems to be misread.
        """
        spec = replace(self, has_inline_censoring=indicators.parsed_values.has_inline_censoring)
        check_censoring_plausibility(indicators, CodeVocabulary(self.codes))
        if self.dilution is not None:
            is_measured = indicators.is_exact.copy()
            if not spec._is_censoring_marked:
                self.dilution.warn_if_limit_ambiguous(self.name, indicators)
                for side in LIMIT_SIDES:
                    is_measured &= ~self.dilution.find_rows_beyond_limit(indicators, side)
            self.dilution.warn_if_not_series(self.name, indicators.values[is_measured])
        if spec._is_censoring_marked:
            check_unused_limits(indicators)
            return spec
        if self.lower is None and self.transform.has_floor:
            spec = replace(spec, lower=self.transform.min_value)
        if spec.lower is None and self.upper is None:
            raise DataError(
                f"No censoring is declared for {format_value(self.name)}, and a forgotten limit "
                "would bias the fit. Pass lower= or upper= (a number or a column), or censored= (a "
                "column of flags). If nothing is censored, pass lower=-math.inf."
            )
        if self._is_limit_shared:
            raise DataError(
                f"{format_value(self.lower)} is both lower= and upper=, but nothing indicates on "
                "which side a row is censored. Pass censored= (a column of flags), or a column for "
                "each side."
            )
        check_empty_limit_columns(indicators, self._limit_column_by_side)
        if isinstance(self.lower, str):
            check_sentinel_limits(indicators, self.lower)
        dense_columns = find_dense_limit_columns(indicators, self._limit_column_by_side)
        return replace(spec, dense_limit_columns=dense_columns)

    def resolve_interval_censoring(self, data: pd.DataFrame) -> "ResponseSpec":
        """Return the spec as `resolve_censoring` does, for `interval()`. Skip invalid cells."""
        lo, hi = (self.read_quantity(data, name, name, strict=False) for name in self.value_columns)
        lower, upper = self._read_limits(data, strict=False)
        is_left = ~np.isfinite(lo)
        is_right = ~np.isfinite(hi)
        status = np.select(
            [is_left, is_right],
            [CensoringStatus.LEFT, CensoringStatus.RIGHT],
            CensoringStatus.UNSPECIFIED,
        )
        column = pd.Series(np.where(is_right, lo, hi), data.index, name=self.name)
        parsed_values = ParsedValues(column, column.to_numpy(), status.astype(np.int8))
        indicators = CensoringIndicators.from_parsed_values(
            parsed_values, None, lower, upper, relative_tolerance=0.0, is_limit_shared=False
        )
        check_sentinel_values(
            indicators,
            remedy="write the limit in its place, or leave both ends blank for a missing result",
        )
        return replace(self, has_inline_censoring=False)

    def with_table_units(self, data: pd.DataFrame) -> "ResponseSpec":
        """Return the spec with the units of a whole table, unless they are already resolved."""
        if self.conversion is None or self.conversion.table_units:
            return self
        # Reading these columns raises if they are absent.
        if self.conversion.column is not None:
            read_column(data, self.conversion.column)
        read_column(data, self.value_columns[0])
        conversion = self.conversion.with_table_units(self.read_row_units(data))
        # A placeholder such as -999 can be recognized only before it is converted.
        replace(self, conversion=None)._check_sentinels(data)
        return replace(self, conversion=conversion)

    def with_target_unit(self, data: pd.DataFrame) -> "ResponseSpec":
        """Return the spec with the target unit of the model that is fitted to `data`."""
        spec = self.with_table_units(data)
        if spec.conversion is None:
            return spec
        return replace(spec, conversion=spec.conversion.select_target(spec.read_row_units(data)))

    def with_hurdle_threshold(self) -> "ResponseSpec":
        """Return the spec with the hurdle in its transform. A value that rounds to it is at it."""
        if not (self.has_hurdle and isinstance(self.lower, float)):
            return self
        limit_resolutions = self.limit_resolutions or [0.0, 0.0]
        threshold, _ = adjust_limits_for_rounding(self.lower, np.inf, limit_resolutions)
        rounding_gap = float(threshold) - self.lower
        transform = replace(self.transform, min_value=self.lower, rounding_gap=rounding_gap)
        return replace(self, transform=transform)

    def compute_truncation_bounds(self, response: Response) -> FloatArray | None:
        """Return each row's transformed truncation bounds, of shape (n, 2), or None."""
        if self.has_hurdle:
            return np.tile([self.transform.transformed_floor, np.inf], (len(response), 1))
        if not self.is_truncated:
            return None
        return np.column_stack([np.fmax(response.lower, -np.inf), np.fmin(response.upper, np.inf)])

    @property
    def _is_interval(self) -> bool:
        """Whether the response is written as `interval(lo, hi)`."""
        return len(self.value_columns) == 2

    @property
    def _is_censoring_marked(self) -> bool:
        """Whether flags or text mark the censored rows. Otherwise the limits determine them."""
        return self.censored is not None or bool(self.has_inline_censoring)

    @property
    def _is_limit_shared(self) -> bool:
        """Whether one column is both `lower` and `upper`."""
        return isinstance(self.lower, str) and self.lower == self.upper

    @property
    def _limit_column_by_side(self) -> dict[LimitSide, str]:
        """The name of the column of limits, for each side that has one."""
        limits = zip(LIMIT_SIDES, (self.lower, self.upper), strict=True)
        return {side: limit for side, limit in limits if isinstance(limit, str)}

    @property
    def _unit_column(self) -> str | None:
        """The name of the column that `units=` declares, if any."""
        return None if self.conversion is None else self.conversion.column

    def _read_limits(
        self, data: pd.DataFrame, strict: bool = True
    ) -> tuple[FloatArray, FloatArray]:
        """Return each row's lower and upper limit, in the unit of the results."""
        lower = self.read_quantity(data, self.lower, "lower", strict)
        upper = self.read_quantity(data, self.upper, "upper", strict)
        return lower, upper

    def _read_interval_response(self, data: pd.DataFrame) -> tuple["ResponseSpec", Response]:
        """Return the result of `read_response` for a response written as `interval(lo, hi)`."""
        lower, upper = self._read_limits(data)
        require_ordered_limits(data.index, lower, upper)
        lo, hi = self._read_interval_bounds(data)
        spec = self.resolve_interval_censoring(data) if self.has_inline_censoring is None else self
        spec = spec._with_limit_resolutions(data, lo, hi)
        return spec, spec._build_response(data, lo, hi, lower, upper)

    def _read_interval_bounds(self, data: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
        """Return the bounds (lo, hi) from the columns of `interval()`. A blank is unbounded."""
        lo_column, hi_column = (read_column(data, name) for name in self.value_columns)
        lo, hi = (self.read_quantity(data, name, name) for name in self.value_columns)
        lo[np.isnan(lo)] = -np.inf
        hi[np.isnan(hi)] = np.inf
        tolerance = get_relative_tolerance(lo_column, hi_column)
        is_exact = (lo == hi) | (subtract_with_tolerance(lo, hi, tolerance) == 0)
        reject_rows(
            lo_column.index,
            np.where(is_exact, np.isinf(lo), lo > hi),
            f"The ends of {self.name} enclose no value",
            "Pass the lower end first, and leave an unbounded end blank.",
        )
        return lo, np.where(is_exact, lo, hi)

    def _censor_at_limits(self, indicators: CensoringIndicators) -> tuple[FloatArray, FloatArray]:
        """Return the bounds (lo, hi) of plain numbers, censored if at or beyond their limits."""
        check_missing_limits(indicators, self._limit_column_by_side, self.dense_limit_columns)
        is_left, is_right = self._find_rows_at_limits(indicators)
        lo = np.where(is_left, -np.inf, np.where(is_right, indicators.upper, indicators.values))
        hi = np.where(is_right, np.inf, np.where(is_left, indicators.lower, indicators.values))
        return lo, hi

    def _find_rows_at_limits(self, indicators: CensoringIndicators) -> tuple[BoolArray, BoolArray]:
        """Return which plain numbers are left-censored by their limits, and which right."""
        if self.dilution is not None:
            return (
                self.dilution.find_rows_beyond_limit(indicators, "lower"),
                self.dilution.find_rows_beyond_limit(indicators, "upper"),
            )
        lower_exceedance = indicators.compute_limit_exceedance("lower")
        upper_exceedance = indicators.compute_limit_exceedance("upper")
        beyond_count = ((lower_exceedance > 0) | (upper_exceedance > 0)).sum()
        if beyond_count:
            emit_warning(
                f"{format_count(beyond_count, 'value')} of {format_value(self.name)} lay beyond "
                "the limit, and will be treated as censored at it. If they were measured, mark the "
                "censored rows with censored= instead."
            )
        return lower_exceedance >= 0, upper_exceedance >= 0

    def _build_response(
        self,
        data: pd.DataFrame,
        lo: FloatArray,
        hi: FloatArray,
        lower: FloatArray,
        upper: FloatArray,
    ) -> Response:
        """Return the response after applying the hurdle, the resolution and the transform."""
        index = data.index
        min_value = self.transform.min_value
        if self.is_truncated:
            validate_truncated_response(index, self.name, lo, hi, lower, upper)
        if self.transform.name == "sqrt":
            require_nonnegative_response(index, self.name, hi)
        if self.has_hurdle:
            check_hurdle_overlap(index, self.name, lo, hi, min_value)
            lo = np.where(hi <= min_value, -np.inf, lo)
            hi = np.maximum(hi, min_value)
        if self.resolution:
            lo, hi, lower, upper = expand_rounded_values(
                index,
                lo,
                hi,
                lower,
                upper,
                resolutions=self.read_quantity(data, self.resolution, "resolution"),
                limit_resolutions=self.limit_resolutions,
            )
        if self.transform.has_floor:
            lower = np.maximum(lower, min_value)
            if not self.has_hurdle:
                lo = np.where(lo <= min_value, -np.inf, lo)
        elif self.transform.is_log:
            reject_rows(
                index,
                hi <= 0,
                f"{self.name} is zero or negative, or censored at such a limit,",
                "Such a value has no logarithm. If these are non-detects, mark them and pass "
                "their positive limit with lower=; if they are true zeros, use hurdle= or another "
                "transform.",
            )
        lo, hi, lower, upper = map(self.transform.transform_values, (lo, hi, lower, upper))
        is_left = lo == -np.inf
        is_right = hi == np.inf
        is_unbounded = is_left & is_right
        lo = np.where(is_unbounded, np.nan, lo)
        hi = np.where(is_unbounded, np.nan, hi)
        lower = np.where(is_left, hi, lower)
        upper = np.where(is_right, lo, upper)
        return Response(lo, hi, lower, upper, self.transform)

    def _with_limit_resolutions(
        self, data: pd.DataFrame, lo: FloatArray, hi: FloatArray
    ) -> "ResponseSpec":
        """Return the spec with `limit_resolutions` inferred from `data`, unless already set."""
        if not self.resolution or self.limit_resolutions:
            return self
        is_marked = (self._is_censoring_marked or self._is_interval) and not self.has_hurdle
        resolutions = self.read_quantity(data, self.resolution, "resolution")
        limit_resolutions = find_limit_resolutions(lo, hi, resolutions, is_marked)
        return replace(self, limit_resolutions=limit_resolutions).with_hurdle_threshold()

    def _with_text_format(self, parsed_values: ParsedValues) -> "ResponseSpec":
        """Return the spec with the decimal mark, unit and inline censoring that the text shows."""
        if self.unit and parsed_values.unit and parsed_values.unit != self.unit:
            raise DataError(
                f"{self.name} was fitted in {self.unit}, but these rows are in "
                f"{parsed_values.unit}. Convert them, or build the model with target_unit=."
            )
        return replace(
            self,
            has_inline_censoring=self.has_inline_censoring or parsed_values.has_inline_censoring,
            decimal=self.decimal or parsed_values.decimal,
            unit=self.unit or parsed_values.unit,
        )

    def _check_sentinels(self, data: pd.DataFrame) -> None:
        """Raise DataError if a placeholder such as -999 would be read as a result or a limit."""
        if self._is_interval:
            self.resolve_interval_censoring(data)
            return
        indicators = self.read_censoring_indicators(data, strict=False)
        check_sentinel_values(
            indicators, remedy='pass codes={{{number}: "left"}}, or "right" or "missing"'
        )
        is_marked = bool(self.censored) or indicators.parsed_values.has_inline_censoring
        if isinstance(self.lower, str) and not is_marked:
            check_sentinel_limits(indicators, self.lower)

    def _validate_detected_units(self, data: pd.DataFrame) -> None:
        """Raise if new rows state a unit that no fitted row had, and nothing converts it."""
        for header, fitted_names in self.detected_units.items():
            if header not in data or not fitted_names:
                continue
            fitted_units = set(map(parse_unit, fitted_names))
            row_units = RowUnits.from_column(read_column(data, header))
            is_new = [parse_unit(name) not in fitted_units for name in row_units.names]
            has_result = data[list(self.value_columns)].notna().any(axis=1).to_numpy()
            reject_rows(
                data.index,
                np.array([*is_new, False])[row_units.codes] & has_result,
                f"{self.name} was fitted in {format_values(fitted_names)}, but "
                f"{format_value(header)} has a different unit",
                f'Build the model with units="{header}" to convert it.',
            )


def validate_limit(name: str, limit: object) -> LimitSpec:
    """Return the option `name` as a float, a column's name or None. Raise if it is none of them."""
    if limit is None:
        return None
    if isinstance(limit, str):
        return limit.strip()
    if isinstance(limit, Real) and not isinstance(limit, bool) and not np.isnan(float(limit)):
        # A float32 limit means the decimal that it prints as.
        return float(str(limit)) if isinstance(limit, np.floating) else float(limit)
    detail = " that is NaN" if isinstance(limit, float) else ""
    raise TobitGAMError(
        f"{name} must be a number, or the name of a column with a limit per row; "
        f"got a {type(limit).__name__}{detail}."
    )


def read_limit(data: pd.DataFrame, limit: LimitSpec, strict: bool = True) -> FloatArray:
    """Return each row's untransformed limit: NaN if it is blank, or invalid and not `strict`."""
    if not isinstance(limit, str):
        return np.full(len(data), np.nan if limit is None else limit)
    column = read_column(data, resolve_column_name(data, limit))
    return parse_numeric_column(column if strict else pd.to_numeric(column, errors="coerce"))


def warn_if_limits_substituted(name: str, response: Response) -> None:
    """Warn if many exact values are tied at the minimum, as non-detects without flags would be."""
    exact_values = response.lo[response.censoring_masks["exact"]]
    tie_count = (exact_values == exact_values.min(initial=np.inf)).sum()
    if tie_count < max(5, 0.05 * len(response)):
        return
    values, counts = np.unique(exact_values, return_counts=True)
    limits = response.hi[response.censoring_masks["left"]]
    # Above a marked limit, the lowest dilution of a series may well be the most frequent.
    if (limits <= values[0]).any() and is_dilution_series(
        response.transform.inverse_transform(np.union1d(values, limits))
    ):
        return
    # Rounded data have ties everywhere, so the minimum must have far more than its neighbors. If
    # some rows are marked as censored, it is compared with every other value, and with those rows.
    other_counts = counts[1:] if limits.size else counts[1:4]
    if not other_counts.size:
        return
    if tie_count >= 3 * other_counts.max() and tie_count > (limits == values[0]).sum():
        minimum = response.transform.inverse_transform(values[:1])[0]
        emit_warning(
            f"{tie_count:,} values of {format_value(name)} are tied at the minimum, {minimum:.6g}, "
            "and look like substituted limits. They are fitted as measured. If they are "
            "non-detects, declare them with lower= or censored=."
        )
