"""Parsing laboratory results that are written as text, such as "<0.05", "0.5 U" or "ND".

Each distinct cell is parsed once. An ambiguous cell is an error.
"""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

import numpy as np
import pandas as pd

from ..exceptions import DataError
from ..utils.typing import FloatArray
from ..utils.validation import format_value
from . import columns
from .codes import (
    EXACT_STATUSES,
    LEFT_CENSORED_STATUSES,
    NEUTRAL_STATUSES,
    QUALIFIER_CONTEXT,
    RESULT_CONTEXT,
    CensoringStatus,
    CodeVocabulary,
    StatusArray,
)
from .number_formats import (
    MIC_PAIR_HINT,
    MIC_PAIR_PATTERN,
    NUMBER_PATTERN,
    TITER_PATTERN,
    find_ambiguous_point_number,
    infer_decimal_mark,
    is_date_like_titer,
    parse_localized_number,
)
from .units import normalize_unit_name

# A cell's status, its number (as text until the decimal mark is known) and its unit. It is a plain
# tuple, since a column may have millions of distinct cells.
_ParsedCell = tuple[CensoringStatus, str | float, str]

CODE_MEANINGS_HINT = 'where the meaning is "left", "right", "exact" or "missing".'
_MAX_CELL_LENGTH = 200
_UNSPECIFIED = CensoringStatus.UNSPECIFIED  # A global is faster to look up than an enum member.
_BLANK_CELL: _ParsedCell = (CensoringStatus.UNSPECIFIED, math.nan, "")
_MISSING_CELL: _ParsedCell = (CensoringStatus.MISSING, math.nan, "")
SYMBOL_VARIANTS = str.maketrans("＜＞≦≧⩽⩾−\u00a0\u2009\u202f\t", "<>≤≥≤≥-    ")
_STATUS_BY_SIGN = {
    **dict.fromkeys(("", "=", "=="), CensoringStatus.UNSPECIFIED),
    **dict.fromkeys(("<", "<=", "=<", "≤"), CensoringStatus.LEFT),
    **dict.fromkeys((">", ">=", "=>", "≥"), CensoringStatus.RIGHT),
}
# An optional sign, a number and an optional suffix, as in <0.5 mg/L.
_SIGNED_NUMBER = re.compile(rf"([<>=≤≥]*) *({NUMBER_PATTERN}) *(.*)")
# A qualifier before the number, as in ND(0.5), ND <0.5 or BLQ<(1.0).
_QUALIFIED_NUMBER = re.compile(
    r"([<>*]? ?[A-Za-z][A-Za-z ./]*?) *([<>]?) *(?:\( *(.+?) *\)|(?<![.])([0-9].*))"
)


@dataclass(frozen=True)
class ParsedValues:
    """A column of results, parsed.

    Attributes
    ----------
    values
        Each row's number, or NaN if it has none.
    status
        Each row's `CensoringStatus`, according to its text.
    decimal, unit
        The column's decimal mark and unit, if its text shows them.
    distinct_cells
        The status, number and unit of each distinct cell.
    titer_matches
        The match of `TITER_PATTERN` for each cell that is written as a ratio, such as 1:40.
    """

    column: pd.Series
    values: FloatArray
    status: StatusArray
    decimal: str | None = None
    unit: str | None = None
    distinct_cells: list[_ParsedCell] = field(default_factory=list)
    titer_matches: dict[str, re.Match[str]] = field(default_factory=dict)

    @cached_property
    def has_inline_censoring(self) -> bool:
        """Whether the text of any result marks it as censored."""
        censored_statuses = (*LEFT_CENSORED_STATUSES, CensoringStatus.RIGHT)
        return any((self.status == status).any() for status in censored_statuses)

    @property
    def number_strings(self) -> list[str]:
        """The distinct numbers that are written as text."""
        return [number for _, number, _ in self.distinct_cells if isinstance(number, str)]


def parse_value_column(
    series: pd.Series,
    vocabulary: CodeVocabulary,
    decimal: str | None,
    has_flags: bool,
    strict: bool = True,
    allows_mixed_units: bool = False,
) -> ParsedValues:
    """Return the number and censoring status of each result in `series`.

    Unless `strict`, an invalid cell is missing, and units and decimal marks may be mixed.
    """
    if columns.is_numeric_column(series):
        values = columns.parse_numeric_column(series)
        parsed = ParsedValues(series, values, np.zeros(len(series), dtype=np.int8))
    elif strict:
        parsed = _parse_text_strictly(series, vocabulary, decimal, allows_mixed_units)
    else:
        parsed = _parse_text_leniently(series, vocabulary, decimal)
    for sentinel, status in vocabulary.get_sentinel_statuses(has_flags).items():
        tolerance = columns.get_relative_tolerance(series)
        is_sentinel = np.isclose(parsed.values, sentinel, rtol=tolerance, atol=0)
        is_sentinel &= np.isin(parsed.status, NEUTRAL_STATUSES)
        parsed.values[is_sentinel] = np.nan
        parsed.status[is_sentinel] = status
    return parsed


def require_unambiguous_decimals(parsed: ParsedValues) -> None:
    """Raise DataError if the point in numbers such as 1.200 may separate thousands.

    That is so if every point could be such a separator, and other results are whole numbers.
    """
    if parsed.decimal is not None:
        return
    ambiguous_number = find_ambiguous_point_number(parsed.number_strings)
    if not ambiguous_number:
        return
    min_decimal_value = min(
        abs(parse_localized_number(text, ".") or 0) for text in parsed.number_strings if "." in text
    )
    for status, number, _ in parsed.distinct_cells:
        value = columns.parse_plain_number(number) or 0
        is_integer = "." not in number if isinstance(number, str) else value % 1 == 0
        # A limit such as <1 is written without decimals even if the results have them.
        is_limit = status == CensoringStatus.RIGHT or (
            status in LEFT_CENSORED_STATUSES and value <= min_decimal_value
        )
        if is_integer and not is_limit:
            raise DataError(
                f"{describe_column(parsed.column)} has {format_value(ambiguous_number)} beside "
                'whole numbers, so its point may mark decimals or thousands. Pass decimal="." for '
                'decimals, or decimal="," for thousands.'
            )


def require_unambiguous_titers(parsed: ParsedValues) -> None:
    """Raise DataError if cells that were read as titers may be dates, fractions or MICs."""
    if not parsed.titer_matches:
        return
    if all(map(is_date_like_titer, parsed.titer_matches.values())):
        problem = (
            "which may be a titer, a date, a fraction or the MICs of two drugs. For titers, use "
            f'column.str.replace("/", ":"). For MICs, {MIC_PAIR_HINT}.'
        )
    elif ((parsed.values > 0) & (parsed.values < 1)).any():
        problem = (
            "which is written as a titer, beside numbers between 0 and 1. Those may be fractions, "
            "or titers that a spreadsheet has converted. Write every cell in one notation."
        )
    else:
        return
    cell = next(iter(parsed.titer_matches))
    codes, cells = columns.factorize_cells(parsed.column)
    row = format_value(parsed.column.index[codes == cells.index(cell)][0])
    raise DataError(
        f"{describe_column(parsed.column)} has {format_value(cell)} in row {row}, {problem}"
    )


def describe_column(series: pd.Series) -> str:
    """Return the phrase that names `series` at the start of an error message."""
    return "The column" if series.name is None else f"Column {format_value(series.name)}"


def _parse_text_strictly(
    series: pd.Series, vocabulary: CodeVocabulary, decimal: str | None, allows_mixed_units: bool
) -> ParsedValues:
    """Return the parsed column. Raise DataError for a cell that is invalid or ambiguous."""
    codes, cells = columns.factorize_cells(series)

    def reject_cell(code: int, problem: str) -> NoReturn:
        """Raise DataError for the first row that has the cell `cells[code]`."""
        row = format_value(series.index[codes == code][0])
        cell = format_value(cells[code])
        raise DataError(f"{describe_column(series)} has {cell} in row {row}, {problem}")

    parser = _CellParser(vocabulary)
    parsed_cells = [
        parser.parse_cell(cell) or reject_cell(code, _explain_invalid_cell(cell))
        for code, cell in enumerate(cells)
    ]
    statuses, numbers, units = zip(*parsed_cells, _BLANK_CELL, strict=True)
    distinct_units = [unit for unit in dict.fromkeys(units) if unit]
    if len(distinct_units) > 1 and not allows_mixed_units:
        first_cell = format_value(cells[units.index(distinct_units[0])])
        reject_cell(
            units.index(distinct_units[1]),
            f"whose unit differs from that of {first_cell}. Convert the values to one unit, or "
            "pass target_unit= to the model.",
        )
    if decimal is None:
        decimal, ambiguous_number = infer_decimal_mark(
            number for number in numbers if isinstance(number, str)
        )
        if ambiguous_number is not None:
            reject_cell(
                numbers.index(ambiguous_number),
                'where the decimal mark is ambiguous. Pass decimal="." or decimal=",".',
            )
    decimal_mark = decimal or "."
    values = _parse_numbers(numbers, decimal_mark)
    if None in values:
        reject_cell(
            values.index(None),
            f'which is not a number with decimal="{decimal_mark}". Correct the cell.',
        )
    return ParsedValues(
        column=series,
        values=np.array(values)[codes],
        status=np.array(statuses, dtype=np.int8)[codes],
        decimal=decimal,
        unit=distinct_units[0] if distinct_units else None,
        distinct_cells=parsed_cells,
        titer_matches=parser.titer_matches,
    )


def _parse_text_leniently(
    series: pd.Series, vocabulary: CodeVocabulary, decimal: str | None
) -> ParsedValues:
    """Return the parsed column, in which an invalid cell is missing."""
    codes, cells = columns.factorize_cells(series)
    parser = _CellParser(vocabulary)
    parsed_cells = [parser.parse_cell(cell) or _MISSING_CELL for cell in cells]
    statuses, numbers, _ = zip(*parsed_cells, _BLANK_CELL, strict=True)
    decimal = decimal or infer_decimal_mark(text for text in numbers if isinstance(text, str))[0]
    return ParsedValues(
        column=series,
        values=np.array(_parse_numbers(numbers, decimal or "."), dtype=np.float64)[codes],
        status=np.array(statuses, dtype=np.int8)[codes],
        decimal=decimal,
        distinct_cells=parsed_cells,
        titer_matches=parser.titer_matches,
    )


def _parse_numbers(numbers: tuple[str | float, ...], decimal: str) -> list[float | None]:
    """Return `numbers` as floats, with None for text that is invalid with the mark `decimal`."""
    return [
        parse_localized_number(number, decimal) if isinstance(number, str) else number
        for number in numbers
    ]


def _explain_invalid_cell(cell: object) -> str:
    """Return the clause of an error message that says why `cell` is invalid, and the remedy."""
    if not isinstance(cell, str):
        return f"which is a {type(cell).__name__} and not a result. Correct the cell."
    if len(cell) > _MAX_CELL_LENGTH:
        return f"which is longer than the limit of {_MAX_CELL_LENGTH} characters. Correct the cell."
    if MIC_PAIR_PATTERN.fullmatch(cell.translate(SYMBOL_VARIANTS)):
        return (
            "which is the notation for the MICs of two drugs in combination. If that is what it "
            f"holds, {MIC_PAIR_HINT}. Otherwise correct the cell."
        )
    return (
        "which is not a result such as 3.2, <0.05, 0.5 U or ND. Correct the cell, remove a unit "
        "that is not known, or map a word or qualifier with codes={word: meaning}, "
        f"{CODE_MEANINGS_HINT}"
    )


class _CellParser:
    """A parser of one column's cells, which caches their suffixes and records their titers."""

    def __init__(self, vocabulary: CodeVocabulary) -> None:
        self._vocabulary = vocabulary
        self._suffix_cache: dict[str, tuple[CensoringStatus, str] | None] = {}
        self.titer_matches: dict[str, re.Match[str]] = {}

    def parse_cell(self, cell: object) -> _ParsedCell | None:
        """Return the status, number and unit of `cell`, or None if it is not a result."""
        if not isinstance(cell, str):
            value = None if isinstance(cell, bool) else columns.parse_plain_number(cell)
            return None if value is None else (_UNSPECIFIED, value, "")
        if len(cell) > _MAX_CELL_LENGTH:
            return None
        if cell.isascii() and cell.replace(".", "", 1).isdigit():  # The fast path, for most cells.
            return _UNSPECIFIED, cell, ""
        text = cell if cell.isascii() else cell.translate(SYMBOL_VARIANTS)
        parsed_cell = self._parse_signed_number(text)
        if parsed_cell is not None:
            return parsed_cell
        status = self._vocabulary.get_status(cell, RESULT_CONTEXT)
        if status is not None:
            return None if status in EXACT_STATUSES else (status, math.nan, "")
        titer = TITER_PATTERN.fullmatch(text)
        if titer is not None:
            self.titer_matches[cell] = titer
            return self._parse_signed_number(titer["sign"] + titer["number"])
        return self._parse_qualified_number(text)

    def _parse_signed_number(self, text: str) -> _ParsedCell | None:
        """Return the parsed form of text such as "<0.5" or "0.5 U mg/L", or None."""
        match = _SIGNED_NUMBER.fullmatch(text)
        if not match or match[1] not in _STATUS_BY_SIGN:
            return None
        sign, number, suffix = match.groups()
        if not suffix:
            return _STATUS_BY_SIGN[sign], number, ""
        if suffix not in self._suffix_cache:
            self._suffix_cache[suffix] = self._parse_suffix(suffix)
        parsed_suffix = self._suffix_cache[suffix]
        if parsed_suffix is None:
            return None
        qualifier_status, unit = parsed_suffix
        status = _combine_statuses(qualifier_status, _STATUS_BY_SIGN[sign])
        return None if status is None else (status, number, unit)

    def _parse_qualified_number(self, text: str) -> _ParsedCell | None:
        """Return the parsed form of text such as "ND(0.5)" or "ND <0.5", or None."""
        match = _QUALIFIED_NUMBER.fullmatch(text)
        if match is None:
            return None
        qualifier, sign, parenthesized_number, plain_number = match.groups()
        qualifier_status = self._vocabulary.get_status(qualifier, QUALIFIER_CONTEXT)
        parsed_cell = self._parse_signed_number(sign + (parenthesized_number or plain_number))
        if parsed_cell is None or qualifier_status is None:
            return None
        sign_status, number, unit = parsed_cell
        status = _combine_statuses(qualifier_status, sign_status)
        return None if status is None else (status, number, unit)

    def _parse_suffix(self, text: str) -> tuple[CensoringStatus, str] | None:
        """Return the status and unit of a qualifier, a unit, or both in either order; or None."""
        words = text.split()
        splits = [(" ".join(words[:i]), " ".join(words[i:])) for i in range(len(words), -1, -1)]
        for qualifier, unit in splits + [split[::-1] for split in splits]:
            status: CensoringStatus | None = CensoringStatus.UNSPECIFIED
            if qualifier:
                status = self._vocabulary.get_status(qualifier.strip(",()[] "), QUALIFIER_CONTEXT)
            unit_name = normalize_unit_name(unit.rstrip(",")) if unit else ""
            if status is not None and unit_name is not None:
                return status, unit_name
        return None


def _combine_statuses(qualifier: CensoringStatus, sign: CensoringStatus) -> CensoringStatus | None:
    """Return the status that a qualifier and a sign give together, or None if they conflict."""
    if qualifier in (CensoringStatus.UNSPECIFIED, CensoringStatus.EXACT):
        return sign
    if sign == CensoringStatus.UNSPECIFIED:
        return qualifier
    if qualifier in (CensoringStatus.ESTIMATED, CensoringStatus.ACCEPTED):
        return sign
    if qualifier in LEFT_CENSORED_STATUSES and sign != CensoringStatus.LEFT:
        return None
    if qualifier == CensoringStatus.RIGHT and sign != CensoringStatus.RIGHT:
        return None
    return qualifier
