"""The variables of a formula, with the encoding that new data must share with the fitted rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import (
    ColumnKind,
    Level,
    build_date_parser,
    check_near_duplicate_levels,
    encode_levels,
    encode_observed_levels,
    find_near_duplicate_levels,
    get_raw_column,
    infer_column_date_order,
    infer_column_kind,
    is_datetime_column,
    normalize_level_name,
    parse_datetime_column,
    parse_plain_number,
    read_column,
)
from ..data.dates import DateOrder
from ..exceptions import DataError
from ..formula.expressions import (
    contains_comparison,
    evaluate_expression,
    find_expression_columns,
    find_text_compared_columns,
)
from ..formula.syntax import FormulaNode, is_call_to, parse_call_options
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_value, format_values

DAYS_PER_PERIOD = {"year": 365.2425, "week": 7.0, "day": 1.0}
_MICROSECONDS_PER_YEAR = DAYS_PER_PERIOD["year"] * 86_400e6

# Each variable's encoded values: numbers, years since 1970, or level indices. NaN is missing.
VariableValues = dict[FormulaNode, FloatArray]


@dataclass(frozen=True)
class Variable:
    """A numeric, time or factor variable, and its encoding as floats.

    Attributes
    ----------
    node
        The variable as the formula writes it. It is the key in `VariableValues`.
    levels
        A factor's levels, starting with the base level.
    time_zone, date_order
        A time variable's zone, and the order of day and month in its text.
    """

    node: FormulaNode
    kind: ColumnKind
    levels: tuple[Level, ...] = ()
    time_zone: Any = None
    date_order: DateOrder | None = None

    @property
    def label(self) -> str:
        """The name that tables show."""
        return self.node.label

    @property
    def expression(self) -> FormulaNode:
        """The node without an enclosing C() or re()."""
        return get_variable_expression(self.node)

    @property
    def column_names(self) -> list[str]:
        """The data columns that the variable reads."""
        return find_variable_columns(self.node)

    @property
    def has_comparison(self) -> bool:
        """Whether the variable has a comparison, as I(x > 3) does, and so has no derivative."""
        return contains_comparison(self.expression)

    @property
    def is_grouping(self) -> bool:
        """Whether the variable groups random effects or AR series. New rows may lack a group."""
        return self.node.kind == "call" and self.node.value == "re"

    @property
    def is_local_time(self) -> bool:
        """Whether the variable is a time that follows daylight saving, as a daily cycle does."""
        return self.kind == "time" and bool(self.node.keywords)

    @classmethod
    def from_data(
        cls,
        node: FormulaNode,
        data: pd.DataFrame,
        as_factor: bool = False,
        date_order: DateOrder | None = None,
    ) -> "Variable":
        """Return the variable for `node`, with its kind, levels and zone inferred from `data`."""
        variable = cls(node, "factor" if as_factor or parse_factor_call(node) else "number")
        if node.kind == "name" and variable.column_names and not as_factor:
            variable = cls(node, infer_column_kind(get_raw_column(data, node.value)))
        if variable.kind == "factor":
            _, levels = encode_levels(variable._read_series(data))
            return replace(variable, levels=tuple(levels))
        if variable.kind == "time":
            series = variable._read_series(data)
            if not date_order:
                date_order = infer_column_date_order(series)
            time_zone = parse_datetime_column(series, date_order).tz
            return replace(variable, time_zone=time_zone, date_order=date_order)
        return variable

    @classmethod
    def encode_series(cls, series: pd.Series) -> tuple["Variable", FloatArray]:
        """Return the variable for a single column, and its encoded values."""
        data = series.to_frame(str(series.name))
        variable = cls.from_data(FormulaNode("name", str(series.name)), data)
        return variable, variable.encode_values(data)

    def encode_values(self, data: pd.DataFrame) -> FloatArray:
        """Return the value in each row of `data`, encoded as in `VariableValues`."""
        if self.kind == "factor":
            return self._encode_factor(data)
        if self.kind == "time":
            times = self.read_times(data)
            microseconds = times.as_unit("us").to_numpy("datetime64[us]").astype(np.int64)
            return np.where(times.isna(), np.nan, microseconds / _MICROSECONDS_PER_YEAR)
        advice = f" If it is a factor, write C({self.node})." if self.node.kind == "name" else ""
        return evaluate_expression(self.node, data, advice)

    def decode_values(self, values: FloatArray) -> pd.Index:
        """Return encoded values in their original form: numbers, datetimes or levels."""
        if self.kind == "factor":
            return pd.Index(self.levels)[values.astype(np.intp)]
        if self.kind == "number":
            return pd.Index(values)
        milliseconds = np.round(values * _MICROSECONDS_PER_YEAR / 1e3).astype("datetime64[ms]")
        times = pd.DatetimeIndex(milliseconds).as_unit("us")
        if self.time_zone is None:
            return times
        if self.is_local_time:
            return self._localize_times(times)
        return times.tz_localize("UTC").tz_convert(self.time_zone)

    def read_times(self, data: pd.DataFrame) -> pd.DatetimeIndex:
        """Return the times in the fitted zone. For a local time, the zone is then removed."""
        times = parse_datetime_column(self._read_series(data), self.date_order)
        if times.tz is None:
            if self.time_zone is None or self.is_local_time:
                return times
            return self._localize_times(times)
        if self.time_zone is None:
            raise DataError(
                f"{self.label} was fitted without a time zone, but the new rows have one. "
                "Remove it with .dt.tz_localize(None)."
            )
        times = times.tz_convert(self.time_zone)
        return times.tz_localize(None) if self.is_local_time else times

    def with_levels_from(self, data: pd.DataFrame) -> "Variable":
        """Return a copy whose levels are those that occur in `data`."""
        _, levels = encode_observed_levels(self._read_series(data).dropna())
        return replace(self, levels=tuple(levels))

    def with_inferred_time_zone(self, data: pd.DataFrame) -> "Variable":
        """Return a copy with the zone that explains the UTC offsets in a text column.

        Text records only offsets, but conversion to local time needs the zone.
        """
        series = self._read_series(data)
        if is_datetime_column(series):
            return self
        return replace(self, time_zone=build_date_parser(series).infer_timezone(self.date_order))

    def check_near_duplicate_levels(self, data: pd.DataFrame, rows: BoolArray) -> None:
        """Check `rows` for levels that are equal after normalization. C() disables the check."""
        column_names = find_text_compared_columns(self.expression)
        if self.kind == "factor" and (self.node.kind == "name" or self.is_grouping):
            needs_check = len(self.column_names) > 1 or find_near_duplicate_levels(self.levels)
            column_names = self.column_names if needs_check else []
        for name in column_names:
            remedy = f"write C({self.node}) or " if self.node.kind == "name" else ""
            check_near_duplicate_levels(read_column(data, name)[rows], remedy)

    def restrict_to_rows(
        self, values: FloatArray, rows: BoolArray, may_be_constant: bool
    ) -> tuple["Variable", FloatArray]:
        """Return the variable and its values in `rows` alone.

        A factor loses its unused levels, and its base level moves to index 0.
        """
        if not rows.all():
            values = values[rows]
        if values.min() == values.max() and not may_be_constant:
            label = self.expression.label if self.is_grouping else self.label
            constant = format_value(self.decode_values(values[:1])[0])
            raise DataError(
                f"{label} is constant: it is {constant} in every fitted row, so its effect is "
                "confounded with the intercept. Remove it."
            )
        if self.kind != "factor":
            return self, values
        codes = values.astype(np.intp)
        used_codes = np.flatnonzero(np.bincount(codes)).tolist()
        factor_call = parse_factor_call(self.node)
        base_level = factor_call[1] if factor_call else None
        if base_level is not None:
            used_codes.sort(key=lambda code: str(self.levels[code]) != base_level)
            if str(self.levels[used_codes[0]]) != base_level:
                raise DataError(
                    f"In {self.label}, no fitted row has that base level. "
                    f"Choose one of {format_values([self.levels[code] for code in used_codes])}."
                )
        new_codes = np.empty(len(self.levels))
        new_codes[used_codes] = np.arange(len(used_codes))
        used_levels = tuple(self.levels[code] for code in used_codes)
        return replace(self, levels=used_levels), new_codes[codes]

    def _localize_times(self, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        """Return naive `times` in the fitted zone, reading an ambiguous one as standard time."""
        is_dst = np.zeros(len(times), dtype=bool)
        return times.tz_localize(self.time_zone, ambiguous=is_dst, nonexistent="shift_forward")

    def _read_series(self, data: pd.DataFrame) -> pd.Series:
        """Return the variable's values before encoding."""
        if self.expression.kind == "name":
            return read_column(data, self.expression.value)
        if self.is_grouping:
            return _join_group_labels([read_column(data, name) for name in self.column_names])
        return pd.Series(evaluate_expression(self.expression, data), index=data.index)

    def _encode_factor(self, data: pd.DataFrame) -> FloatArray:
        """Return each row's index in `levels`, or NaN for a missing value or a new group."""
        series = self._read_series(data)
        codes, data_levels = encode_levels(series)
        fitted_indices = {str(level): index for index, level in enumerate(self.levels)}
        level_indices = [fitted_indices.get(str(level), np.nan) for level in data_levels]
        # A missing value has the code -1, which selects the appended NaN.
        values = np.array([*level_indices, np.nan])[codes]
        unseen_codes = np.unique(codes[np.isnan(values) & (codes >= 0)])
        unseen_levels = [data_levels[code] for code in unseen_codes]
        if self.is_grouping and not isinstance(series.dtype, pd.CategoricalDtype):
            _check_respelled_groups(self.expression.label, self.levels, unseen_levels)
        if unseen_levels and not self.is_grouping:
            raise DataError(
                f"{self.label} was not fitted with {format_values(unseen_levels)}, so the model "
                f"has no coefficient for it. The fitted levels are {format_values(self.levels)}. "
                "Drop those rows, or refit with data that include them."
            )
        return values


def parse_factor_call(node: FormulaNode) -> tuple[FormulaNode, str | None] | None:
    """Return the expression and base level of C(x, base=...) or re(x); None for other nodes."""
    if is_call_to(node, "re"):
        return node.arguments[0], None
    if not is_call_to(node, "C"):
        return None
    base = parse_call_options(node, 1, 'C(site) or C(site, base="A")', "base").get("base")
    base_level = None if base is None else base.label.strip("'\"")
    return node.arguments[0], base_level


def get_variable_expression(node: FormulaNode) -> FormulaNode:
    """Return the expression inside C() or re(), or else `node` itself."""
    factor_call = parse_factor_call(node)
    return factor_call[0] if factor_call else node


def build_group_node(expression: FormulaNode) -> FormulaNode:
    """Return the node of the variable that groups by a column, or by several joined as a:b."""
    return FormulaNode("call", "re", (expression,))


def build_local_time_node(node: FormulaNode) -> FormulaNode:
    """Return the node for a column in local time. It prints as `node` does, but is unequal."""
    return replace(node, keywords=(("clock", node),))


def find_variable_columns(node: FormulaNode) -> list[str]:
    """Return the data columns that a variable reads."""
    expression = get_variable_expression(node)
    if is_call_to(node, "re") and expression.kind == "operator":
        return [
            name
            for operand in expression.arguments
            for name in find_variable_columns(build_group_node(operand))
        ]
    return find_expression_columns(expression)


def _join_group_labels(columns: list[pd.Series]) -> pd.Series:
    """Return each row's labels joined as a:b, or None if one is missing.

    Colons within a label are escaped, so that different combinations get different results.
    """
    codes, levels_by_column = zip(*map(encode_levels, columns), strict=True)
    combinations, combination_indices = np.unique(codes, axis=1, return_inverse=True)
    names_by_column = [
        [str(level).replace("\\", "\\\\").replace(":", "\\:") for level in levels]
        for levels in levels_by_column
    ]
    labels: list[str | None] = []
    for combination in combinations.T.tolist():
        if min(combination) < 0:
            labels.append(None)
        else:
            pairs = zip(names_by_column, combination, strict=True)
            labels.append(":".join(names[code] for names, code in pairs))
    row_labels = np.array(labels, dtype=object)[combination_indices.ravel()]
    return pd.Series(row_labels, index=columns[0].index)


def _check_respelled_groups(
    label: str, fitted_levels: tuple[Level, ...], unseen_levels: list[Level]
) -> None:
    """Raise DataError if an unseen group equals a fitted one after normalization.

    Writing and reading a file can turn the group "007" into 7, which would count as a new group.
    """
    if not unseen_levels:
        return
    fitted_by_key = {_normalize_group_label(level): level for level in fitted_levels}
    for level in unseen_levels:
        key = _normalize_group_label(level)
        if key in fitted_by_key:
            raise DataError(
                f"In {label}, {format_value(level)} is not a known group, but resembles "
                f"{format_value(fitted_by_key[key])}. If they are one group, write it the same "
                'way. If it is a new one, use .astype("category").'
            )


def _normalize_group_label(level: Level) -> object:
    """Return the number that `level` spells, or else its normalized name."""
    number = parse_plain_number(level)
    return normalize_level_name(level) if number is None else number
