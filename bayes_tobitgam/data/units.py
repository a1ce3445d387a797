"""Units of measurement: parsing their spellings, and converting values by SI prefixes."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..exceptions import DataError, TobitGAMError
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import format_value, format_values
from . import columns

_PREFIXED = r"[fpnumdck]?(?:g|l|m|mol|eq|bq|ci|s)"
_AMOUNT = rf"(?:{_PREFIXED}|m?iu|m?u|b?au|cfu|mpn|pfu|cop(?:y|ies)|cp|gc|cells|col|org|counts?|#)"
# The chemical species or weight basis of a concentration, as in "mg/L as N" or "mg/kg dw".
_BASIS = "n|p|c|s|si|no3|no2|nh3|nh4|po4|caco3|dw|ww|fw|dry|wet|lipid|creatinine"
_SPECIES = rf"(?:[-(]?(?:as)?(?:{_BASIS})\)?)?"
# Matched in lower case without spaces. No unit is one letter: those are agencies' qualifiers.
_KNOWN_UNIT = re.compile(
    rf"(?:log(?:10)?)?{_AMOUNT}{_SPECIES}(?:/|per)\d*(?:{_PREFIXED}|[cdk]?m[23]|d|day|h|min){_SPECIES}"
    r"|[fpnumk]g|[pnumck]m|[um]l|[pnum]?mol|%|pp[mbtq]v?|[nf]tu|fnu|iu|cfu|mpn|copies|bq|°c"
)
# Qualifiers that spell a unit or its prefix, such as ML (minimum level) and NM (not measured).
_QUALIFIER = re.compile(r"ul|[UM]L|[KNPU]M|[FNPU]G|[CDFKMNP] .*")

_PREFIX_EXPONENTS = dict(zip("fpnumcdkM", (-15, -12, -9, -6, -3, -2, -1, 3, 6), strict=True))
# One side of a ratio, such as "mg", "100ml", "m3" or "kgdw".
_FACTOR = re.compile(
    r"(?P<count>10*)?(?P<prefix>[fpnumcdkM])?(?P<base>mol|eq|bq|ci|iu|g|l|m|s|u)(?P<power>[23])?"
    rf"(?:[-(]*(?:as)?(?P<species>{_BASIS})\)?)?"
)
# "ppt" is absent, since it means both parts per thousand and parts per trillion.
_FRACTIONS = {"ppm": ("ppm", 0), "ppb": ("ppm", -3), "ppmv": ("ppmv", 0), "ppbv": ("ppmv", -3)}

_PREFIX_SYMBOLS = {
    "femto": "f",
    "pico": "p",
    "nano": "n",
    "micro": "u",
    "milli": "m",
    "centi": "c",
    "deci": "d",
    "kilo": "k",
}
_BASE_SYMBOLS = {
    "gram": "g",
    "gramme": "g",
    "liter": "l",
    "litre": "l",
    "meter": "m",
    "metre": "m",
    "mole": "mol",
    "equivalent": "eq",
}
_LONG_NAME = re.compile(
    rf"\b(?P<cubic>cubic +)?(?P<prefix>{'|'.join(_PREFIX_SYMBOLS)})?"
    rf"(?P<base>{'|'.join(_BASE_SYMBOLS)})s?\b",
    re.IGNORECASE | re.ASCII,
)
_FRACTION_SYMBOLS = {"parts/million": "ppm", "parts/billion": "ppb"}
# A concentration that is written without a slash, such as "mg.L-1", "MG_L" or "mgL".
_SLASHLESS_RATIO = re.compile(
    r"(?!gl$)([pnuµμm]?(?:g|mol|eq))(?:[._·]([dmuµμ]?l|k?g)(?:-1|⁻¹)?|([dm]?l|kg))", re.IGNORECASE
)


class Unit(NamedTuple):
    """A unit, as `10 ** exponent` times its `dimension`. Units of one dimension convert."""

    dimension: str
    exponent: int


@lru_cache(maxsize=1024)
def parse_unit(text: str) -> Unit:
    """Return the unit that `text` names. An unknown one equals only other spellings of it."""
    text = abbreviate_unit(text)
    key = _normalize_spelling(text)
    if key in _FRACTIONS:
        return Unit(*_FRACTIONS[key])
    if key.startswith("log"):
        return Unit(key, 0)
    numerator, *denominators = key.split("/")
    divisors = [_parse_factor(factor) for factor in denominators]
    if text.startswith(("MBq", "Mbq")):
        numerator = f"M{numerator[1:]}"
    elif text.startswith("M") and _parse_factor(numerator).exponent:
        # MG/L is milligrams, but the M of ML/d, Mg/ha or MIU may be mega.
        is_concentration = bool(divisors) and divisors[0].dimension.startswith(("l1", "g1", "m1"))
        if not is_concentration or numerator == "miu":
            return Unit(f"M{key[1:]}", 0)
    dividend = _parse_factor(numerator)
    # The species may follow either side: "mg N/L" is "mg/L as N".
    bases_and_species = [factor.dimension.partition(" ") for factor in (dividend, *divisors)]
    bases, _, species = zip(*bases_and_species, strict=True)
    dimension = "/".join(bases) + " " + "".join(species)
    return Unit(dimension, dividend.exponent - sum(factor.exponent for factor in divisors))


def is_known_unit(text: str) -> bool:
    """Return whether `text` is recognized as a unit of measurement."""
    text = abbreviate_unit(text)
    numerator = _normalize_spelling(text).split("/")[0]
    is_ratio = "/" in text and len(numerator) > 1 and _FACTOR.fullmatch(numerator) is not None
    return is_ratio or text in ("g", "m", "l", "L") or normalize_unit_name(text) is not None


def is_unit_dependent(value: object) -> bool:
    """Return whether `value` is a scalar that a change of unit alters: finite and non-zero."""
    return isinstance(value, float) and value != 0 and bool(np.isfinite(value))


def abbreviate_unit(text: str) -> str:
    """Return `text` with symbols for long names, and with a slash in a ratio."""
    if match := _SLASHLESS_RATIO.fullmatch(text):
        return f"{match[1]}/{match[2] or match[3]}"
    text = re.sub(r"\s+per\s+", "/", text, flags=re.IGNORECASE)
    return _FRACTION_SYMBOLS.get(text.casefold(), _LONG_NAME.sub(_abbreviate_long_name, text))


def _abbreviate_long_name(match: re.Match[str]) -> str:
    """Return the symbol for a match of `_LONG_NAME`, such as "mg" for "Milligrams"."""
    prefix = _PREFIX_SYMBOLS[match["prefix"].lower()] if match["prefix"] else ""
    power = "3" if match["cubic"] else ""
    return prefix + _BASE_SYMBOLS[match["base"].lower()] + power


def _parse_factor(text: str) -> Unit:
    """Return one side of a ratio as a unit, whose dimension is its base and its species."""
    match = _FACTOR.fullmatch(text)
    if match is None:
        return Unit(text, 0)
    power = int(match["power"] or 1)
    exponent = _PREFIX_EXPONENTS.get(match["prefix"], 0) * power + len(match["count"] or "1") - 1
    base = f"{match['base']}{power}"
    if base == "m3":
        base = "l1"
        exponent += 3
    return Unit(f"{base} {match['species'] or ''}", exponent)


def _normalize_spelling(text: str) -> str:
    """Return `text` in lower case without spaces, with one spelling of each symbol."""
    key = re.sub(r"^(\S+) +(\w+?)(-1|⁻¹)$", r"\1/\2", text.casefold()).replace(" ", "")
    for spelling, standard in (
        ("μ", "u"),
        ("mcg", "ug"),
        ("cp/", "copies/"),
        ("³", "3"),
        ("²", "2"),
    ):
        key = key.replace(spelling, standard)
    return key


def normalize_unit_name(text: str) -> str | None:
    """Return the standard spelling of the unit `text`, or None if it is not a known unit."""
    key = _normalize_spelling(text)
    if not _KNOWN_UNIT.fullmatch(key) or _QUALIFIER.fullmatch(text):
        return None
    # Exports write mg/l as MG/L, but these two really are mega.
    return f"M{key[1:]}" if text.startswith(("MBq", "MIU")) else key


@dataclass(frozen=True)
class RowUnits:
    """Each row's unit, as a code into `names`. The code is -1 where no unit is stated."""

    index: pd.Index
    codes: IntArray
    names: list[str]

    @classmethod
    def from_column(cls, column: pd.Series) -> "RowUnits":
        """Return the units that the cells of `column` name."""
        codes, cells = columns.factorize_cells(column)
        return cls(column.index, codes, [str(cell) for cell in cells])

    def rank_units(self) -> list[str]:
        """Return the distinct units, most frequent first, each in its most frequent spelling."""
        row_counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.names))
        spelling_counts: Counter[str] = Counter()
        unit_counts: Counter[Unit] = Counter()
        for name, row_count in zip(self.names, row_counts.tolist(), strict=True):
            spelling_counts[name] += row_count
            unit_counts[parse_unit(name)] += row_count
        spellings: dict[Unit, str] = {}
        # Ties are broken alphabetically, so that the order of the rows has no effect.
        for name in sorted(+spelling_counts, key=lambda name: (-spelling_counts[name], name)):
            spellings.setdefault(parse_unit(name), name)
        return [spellings[unit] for unit in sorted(spellings, key=lambda unit: -unit_counts[unit])]

    def encode_units(self, categories: dict[Unit, int]) -> IntArray:
        """Return a code for each row, equal for equal units. Add new units to `categories`."""
        codes = [categories.setdefault(parse_unit(name), len(categories)) for name in self.names]
        return np.array([*codes, -1])[self.codes]

    def merge(self, other: "RowUnits", message: str, remedy: str) -> "RowUnits":
        """Return these units with blanks filled from `other`. A disagreement is a `DataError`."""
        categories: dict[Unit, int] = {}
        differs = self.encode_units(categories) != other.encode_units(categories)
        columns.reject_rows(
            self.index, differs & (self.codes >= 0) & (other.codes >= 0), message, remedy
        )
        uses_other = (self.codes < 0) & (other.codes >= 0)
        codes = np.where(uses_other, other.codes + len(self.names), self.codes)
        return RowUnits(self.index, codes, self.names + other.names)


@dataclass(frozen=True)
class UnitConversion:
    """The options `units` and `target_unit`, and the units of the table that was fitted.

    `table_units` are those of the whole table, most frequent first. `select_target` narrows them
    to one dimension and sets a default `target`, so the groups of one table get the same targets.
    """

    column: str | None
    target: str | None
    is_target_explicit: bool
    table_units: list[str] = field(default_factory=list)

    @classmethod
    def from_options(cls, units: object, target_unit: object) -> "UnitConversion | None":
        """Return the conversion that the options request, or None. Raise if either is invalid."""
        if not (units is None or units is False or (isinstance(units, str) and units.strip())):
            raise TobitGAMError(
                "units= must be the name of the column with each row's unit, or False to ignore "
                f"such a column; got {format_value(units)}."
            )
        if not (target_unit is None or (isinstance(target_unit, str) and target_unit.strip())):
            raise TobitGAMError(
                f'target_unit= must be a unit, such as "mg/L"; got {format_value(target_unit)}.'
            )
        column = units.strip() if isinstance(units, str) else None
        target = target_unit.strip() if isinstance(target_unit, str) else None
        if column is None and target is None:
            return None
        return cls(column, target, is_target_explicit=target is not None)

    def with_table_units(self, row_units: RowUnits) -> "UnitConversion":
        """Return the conversion with the units of a whole table."""
        table_units = row_units.rank_units()
        if table_units:
            return replace(self, table_units=table_units)
        if self.column is not None:
            raise DataError(
                f"The column of units={format_value(self.column)} is blank. Fill it in."
            )
        raise DataError(
            f"target_unit={format_value(self.target)} needs each row's unit, and the results state "
            "none. Name the column of units with units=."
        )

    def select_target(self, row_units: RowUnits) -> "UnitConversion":
        """Return the conversion for one model's rows, which may be a group of the whole table."""
        candidates = [self.target] if self.target else row_units.rank_units() or self.table_units
        dimension = parse_unit(candidates[0]).dimension
        convertible = [name for name in self.table_units if parse_unit(name).dimension == dimension]
        if not convertible:
            raise DataError(
                f"target_unit={format_value(self.target)} does not convert by an SI prefix from "
                f"the data's units: {format_values(self.table_units)}. Choose one of those units."
            )
        target = self.target or convertible[0]
        if not row_units.rank_units():
            return replace(self, target=target)
        return replace(self, target=target, table_units=convertible)

    def validate_scalar(self, name: str, value: object) -> None:
        """Raise if `value` is a number whose meaning depends on the default target unit."""
        if is_unit_dependent(value) and len(self.table_units) > 1 and not self.is_target_explicit:
            raise DataError(
                f"The unit of {name}={value:g} is ambiguous, since the data's units are "
                f"{format_values(self.table_units)}. State it with target_unit= when building the "
                f"model or, where a column is accepted, pass {name}= as one, in each row's unit."
            )

    def convert_values(
        self, values: FloatArray, row_units: RowUnits, strict: bool = True
    ) -> FloatArray:
        """Return `values` in the target unit. Unless `strict`, keep an inconvertible value."""
        exponents = [self._get_exponent(name) for name in row_units.names]
        row_exponents = np.array([*exponents, self._get_blank_exponent(row_units)])[row_units.codes]
        needs_unit = np.isfinite(values) & (values != 0)
        if strict:
            self._reject_rows(row_units, np.flatnonzero(needs_unit & np.isnan(row_exponents)))
        rows = needs_unit & (np.nan_to_num(row_exponents) != 0)
        products, codes = np.unique(values[rows] * 10.0 ** row_exponents[rows], return_inverse=True)
        converted = values.copy()
        # Rounding to 15 digits preserves ties: 9 ug/L must equal a limit of 0.009 mg/L.
        converted[rows] = np.array([float(f"{value:.15g}") for value in products.tolist()])[codes]
        return converted

    def _get_exponent(self, name: str) -> float:
        """Return the power of ten that converts the unit `name` to its target, or NaN."""
        unit = parse_unit(name)
        for target in map(parse_unit, [self.target] if self.target else self.table_units):
            if target.dimension == unit.dimension:
                return unit.exponent - target.exponent
        return np.nan

    def _get_blank_exponent(self, row_units: RowUnits) -> float:
        """Return the exponent for rows that state no unit: NaN, unless only one unit is in use."""
        stated_units = row_units.rank_units()
        # Rows that state no unit at all might equally be in the target unit.
        candidates = self.table_units + (stated_units or ([self.target] if self.target else []))
        if len(set(map(parse_unit, candidates))) > 1:
            return np.nan
        return self._get_exponent(candidates[0])

    def _reject_rows(self, row_units: RowUnits, rows: IntArray) -> None:
        """Raise a `DataError` for `rows`, if any: their unit is missing or does not convert."""
        if not rows.size:
            return
        code = row_units.codes[rows[0]]
        is_invalid = np.zeros(len(row_units.index), dtype=bool)
        is_invalid[rows[row_units.codes[rows] == code]] = True
        if code < 0:
            source = f"the column {format_value(self.column)}" if self.column else "its result"
            message = "The unit is missing"
            remedy = f"More than one unit is possible, so state each row's unit in {source}."
        else:
            message = (
                f"The unit {format_value(row_units.names[code])} does not convert to "
                f"{format_value(self.target)} by an SI prefix,"
            )
            remedy = "Convert or drop those rows. For several analytes, use fit_many."
        columns.reject_rows(row_units.index, is_invalid, message, remedy)
