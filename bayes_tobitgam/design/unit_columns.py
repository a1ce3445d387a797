"""Detecting columns of units that `units=` does not name, to prevent fitting mixed units."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd

from ..data import columns
from ..data.response_spec import ResponseSpec
from ..data.units import RowUnits, abbreviate_unit, is_known_unit, is_unit_dependent
from ..exceptions import DataError
from ..model.predictors import MEAN_PREDICTOR
from ..utils.typing import BoolArray, FloatArray, IntArray
from ..utils.validation import format_value, format_values
from .model_formula import Formula
from .variables import Variable

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_UNIT_WORDS = {"unit", "units", "uom"}
# These words do not distinguish the headers of different quantities.
_GENERIC_WORDS = {"code", "measure", "measurement", "name", "of", "text", "value"}
# These name a record and not a quantity: "sample_unit" is the unit of the result.
_RECORD_WORDS = {"analyte", "lab", "parameter", "sample", "test"}
_SAMPLE_SIZE = 50  # The cells inspected in a column whose header does not mention units.
_MIN_RANKED_ROWS = 10  # With fewer rows, the ranks of two columns may agree by chance.
_RANK_TOLERANCE = 0.02  # As a proportion of the rows. It allows for ties from rounding.


def validate_unit_columns(
    formula: Formula, spec: ResponseSpec, data: pd.DataFrame, by: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Return the response's units, by the undeclared column that states them.

    Raise DataError if the model would mix them. Units may differ between the groups of the
    columns `by`, and between the levels of a fixed factor.
    """
    unit_columns = dict(_iter_unit_columns(data, spec.columns))
    quantities = {header: _find_quantity_column(data, header, formula) for header in unit_columns}
    _validate_limit_units(spec, data, unit_columns, quantities)
    if spec.conversion is not None:
        return {}
    detected_units = {}
    for header, row_units in unit_columns.items():
        quantity = quantities[header]
        codes = np.where(_has_response(spec, data), row_units.encode_units({}), -1)
        if (
            quantity
            and quantity not in spec.columns
            and not _is_unconverted_copy(spec, data, quantity, codes)
        ):
            continue
        result_units = RowUnits(
            data.index, np.where(codes < 0, -1, row_units.codes), row_units.names
        )
        detected_units[header] = result_units.rank_units()
        group_keys = [columns.encode_levels(columns.read_column(data, name))[0] for name in by]
        if _is_unit_constant(group_keys, codes):
            continue
        if not any(
            _is_unit_constant(group_keys + keys, codes)
            for keys in _iter_factor_codes(formula, data)
        ):
            raise DataError(
                f"Column {format_value(header)} has the units "
                f"{format_values(detected_units[header])}, so {format_value(spec.name)} would be "
                f'fitted in a mixture of units. Pass units="{header}" to convert them, or '
                "units=False if the response is already in one unit."
            )
        _validate_scalars(spec, header, detected_units[header])
    return detected_units


def _validate_scalars(spec: ResponseSpec, header: str, unit_names: list[str]) -> None:
    """Raise if a scalar limit or resolution would apply to rows in each of `unit_names`."""
    options = {"lower": spec.lower, "upper": spec.upper, "resolution": spec.resolution}
    for name, value in options.items():
        if is_unit_dependent(value):
            raise DataError(
                f"The unit of {name}={value:g} is ambiguous, since column {format_value(header)} "
                f'has the units {format_values(unit_names)}. Pass units="{header}" and state it '
                f"with target_unit=, or pass {name}= as a column, in each row's unit. If the "
                "response is already in one unit, pass units=False."
            )


def _validate_limit_units(
    spec: ResponseSpec,
    data: pd.DataFrame,
    unit_columns: dict[str, RowUnits],
    quantities: dict[str, str | None],
) -> None:
    """Raise if a limit has a separate column of units that disagrees with the results'."""
    limit_headers = [name for name in unit_columns if quantities[name] in spec.limit_columns]
    result_units = [
        row_units
        for header, row_units in unit_columns.items()
        if quantities[header] in spec.value_columns
        or (quantities[header] is None and not _get_quantity_words(header))
    ]
    if limit_headers and spec.conversion is not None:
        result_units.append(spec.read_row_units(data))
    for header, row_units in product(limit_headers, result_units):
        row_units.merge(
            unit_columns[header],
            f"The limit's unit, in {format_value(header)}, differs from the result's",
            f"units= applies one unit to a whole row: convert {format_value(quantities[header])} "
            f"to each result's unit, and drop {format_value(header)}.",
        )


def _iter_unit_columns(data: pd.DataFrame, excluded: list[str]) -> Iterator[tuple[str, RowUnits]]:
    """Yield each column that holds units of measurement, and not, for example, hospital units."""
    for index, (header, dtype) in enumerate(zip(data.columns, data.dtypes, strict=True)):
        if dtype.kind not in "OU" or header in excluded:
            continue
        column = data.iloc[:, index]
        has_unit_header = bool(_split_words(header) & _UNIT_WORDS)
        sample = column.iloc[:: max(1, len(column) // _SAMPLE_SIZE)].tolist()
        if not has_unit_header and not any(map(_is_ratio_unit, sample)):
            continue
        with suppress(DataError):  # A column of lists or bytes holds no units.
            row_units = RowUnits.from_column(column)
            is_known = np.array([is_known_unit(name) for name in row_units.names], dtype=bool)
            is_known_row = is_known[row_units.codes[row_units.codes >= 0]]
            has_ratio = has_unit_header and any(map(_is_ratio_unit, row_units.names))
            if has_ratio or 2 * is_known_row.sum() > len(is_known_row):
                yield header, row_units


def _is_ratio_unit(cell: object) -> bool:
    """Return whether `cell` is a ratio of units. One word, such as "MGL", may be any code."""
    if not isinstance(cell, str) or cell.isalpha():
        return False
    return "/" in abbreviate_unit(cell) and is_known_unit(cell)


def _split_words(header: str) -> set[str]:
    """Return the words of a snake_case or CamelCase header, in lower case."""
    return {word.lower() for word in _WORD.findall(header)}


def _get_quantity_words(header: str) -> set[str]:
    """Return the words of a unit column's header that name its quantity."""
    quantity_words = _split_words(header) - _UNIT_WORDS - _GENERIC_WORDS
    return set() if quantity_words <= _RECORD_WORDS else quantity_words


def _find_quantity_column(data: pd.DataFrame, header: str, formula: Formula) -> str | None:
    """Return the column of numbers that `header` is named after, as flow_unit is after flow."""
    quantity_words = _get_quantity_words(header)
    for index, name in enumerate(data.columns):
        # CDISC appends a U, as in LBORRES and LBORRESU.
        is_match = header.lower() == f"{name.lower()}u"
        is_match |= bool(quantity_words) and _split_words(name) - _GENERIC_WORDS == quantity_words
        if is_match and _read_numbers(data.iloc[:, index]).notna().any():
            return str(name)
    # A covariate may have a longer name, as dose_per_day has beside dose_unit.
    for name in (*formula.response_columns, *formula.column_names):
        if quantity_words and quantity_words < _split_words(name):
            return name
    return None


def _read_numbers(column: pd.Series) -> pd.Series:
    """Return `column` as numbers, with NaN for any cell that is not one."""
    return pd.to_numeric(column.astype(object), errors="coerce")


def _has_response(spec: ResponseSpec, data: pd.DataFrame) -> BoolArray:
    """Return which rows have a result, or a flag that may stand for one."""
    names = list(spec.value_columns)
    if spec.censored and spec.limit_columns:
        names.append(spec.censored)
    masks = [columns.factorize_cells(columns.read_column(data, name))[0] >= 0 for name in names]
    has_response: BoolArray = np.logical_or.reduce(masks)
    return has_response


def _is_unconverted_copy(
    spec: ResponseSpec, data: pd.DataFrame, quantity: str, unit_codes: IntArray
) -> bool:
    """Return whether the response is a monotone function of `quantity`, unconverted."""
    source = _read_numbers(columns.read_column(data, quantity)).to_numpy(float)
    response = _read_numbers(columns.read_column(data, spec.value_columns[-1])).to_numpy(float)
    is_comparable = (unit_codes >= 0) & np.isfinite(source) & np.isfinite(response) & (source != 0)
    row_matches = _iter_row_matches(source[is_comparable], response[is_comparable])
    # Each unit is tested separately, since a rare one hardly affects an overall correlation.
    return any(
        (is_match.groupby(unit_codes[is_comparable]).mean() > 0.5).sum() > 1
        for is_match in row_matches
    )


def _iter_row_matches(source: FloatArray, response: FloatArray) -> Iterator[pd.Series]:
    """Yield masks of the rows that agree in value, in rank, and in reversed rank."""
    yield pd.Series(source == response)
    if len(source) < _MIN_RANKED_ROWS:
        return
    source_ranks = pd.Series(source).rank(pct=True)
    for ascending in (True, False):
        response_ranks = pd.Series(response).rank(pct=True, ascending=ascending)
        yield (source_ranks - response_ranks).abs() <= _RANK_TOLERANCE


def _iter_factor_codes(formula: Formula, data: pd.DataFrame) -> Iterator[list[IntArray]]:
    """Yield the level codes of each fixed term of the mean that has an intercept per level."""
    by_nodes = [(term.by,) for term in formula.smooths if term.by and term.predictor.is_mean]
    for nodes in (*formula.get_linear_terms(MEAN_PREDICTOR), *by_nodes):
        variables = [Variable.from_data(node, data) for node in nodes]
        if all(variable.kind == "factor" for variable in variables):
            level_codes = [variable.encode_values(data) for variable in variables]
            yield [np.nan_to_num(codes, nan=-1).astype(np.intp) for codes in level_codes]


def _is_unit_constant(keys: list[IntArray], unit_codes: IntArray) -> bool:
    """Return whether rows with equal `keys` have one unit. Rows with a code of -1 are ignored."""
    rows = pd.DataFrame(np.column_stack([np.zeros_like(unit_codes), *keys, unit_codes]))
    distinct = rows[(rows >= 0).all(axis=1)].drop_duplicates()
    return not distinct.iloc[:, :-1].duplicated().any()
