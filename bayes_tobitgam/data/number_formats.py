"""Notations for numbers: decimal marks, titers such as 1:40, and two drugs' MICs such as 8/4.

An MIC is a minimum inhibitory concentration.
"""

import re
from collections.abc import Iterable

import numpy as np

from ..utils.typing import FloatArray

# This is deliberately permissive: `parse_localized_number` validates the separators.
NUMBER_PATTERN = (
    r"[-+]?(?:[0-9]+|(?=[.,][0-9]))(?:[.,'’][0-9]+| [0-9]{3}(?![0-9]))*\.?(?:[eE][-+]?[0-9]+)?"
)
TITER_PATTERN = re.compile(
    rf"(?P<sign>[<>=≤≥]*) *1 *(?P<separator>[:/]) *(?=[1-9])(?P<number>{NUMBER_PATTERN})"
)
MIC_PAIR_PATTERN = re.compile(
    rf"[<>=≤≥]* *{NUMBER_PATTERN} */ *{NUMBER_PATTERN}(?: *[^\d/]+/[^\d/]+)?"
)
MIC_PAIR_HINT = (
    "keep the first drug's concentration, since the second is fixed or in a fixed ratio to it: "
    'column.astype("string").str.split("/").str[0]'
)

_MIN_DILUTION_FACTOR = 1.8
DILUTION_STEP_TOLERANCE = 0.15  # In steps: panels round 0.125 to 0.12, and 0.0156 to 0.015.


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """Return the pattern of a valid number with the given decimal mark and thousands separator."""
    grouped = rf"[1-9][0-9]{{0,2}}([{thousands}'’ ])[0-9]{{3}}(?:\1[0-9]{{3}})*"
    return re.compile(rf"[-+]?(?:[0-9]*|{grouped})(?:[{decimal}][0-9]*)?(?:[eE][-+]?[0-9]+)?")


# By decimal mark: the pattern of a valid number, and its translation to Python's notation.
_VALID_NUMBER = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_TRANSLATION = {".": str.maketrans("", "", ",'’ "), ",": str.maketrans(",", ".", ".'’ ")}


def parse_localized_number(text: str, decimal: str) -> float | None:
    """Return the value of `text` with the decimal mark `decimal`, or None if it is invalid."""
    if decimal == "." and text.replace(".", "", 1).isdigit():  # The fast path, for most numbers.
        return float(text)
    if not _VALID_NUMBER[decimal].fullmatch(text):
        return None
    return float(text.translate(_TRANSLATION[decimal]))


def infer_decimal_mark(numbers: Iterable[str]) -> tuple[str | None, str | None]:
    """Return a column's decimal mark, and a number that is ambiguous if there is one.

    The mark is None if no number has a comma or several points. "1,234" has a thousands separator
    only beside a number that must have a decimal point. "1.234" beside decimal commas may be a
    typing error, so it remains ambiguous.
    """
    punctuated = [text for text in numbers if "," in text or "." in text]
    if not any("," in text or text.count(".") > 1 for text in punctuated):
        return None, None
    first_requiring: dict[str, str] = {}  # By mark, the first number that is valid only with it.
    first_ambiguous: dict[str, str] = {}  # By the mark it contains, the first valid with both.
    for text in punctuated:
        valid_marks = [mark for mark in ".," if _VALID_NUMBER[mark].fullmatch(text)]
        if len(valid_marks) == 2:
            first_ambiguous.setdefault("," if "," in text else ".", text)
        elif valid_marks:
            first_requiring.setdefault(valid_marks[0], text)
    if "," in first_requiring:
        return ",", first_requiring.get(".", first_ambiguous.get("."))
    if "." in first_requiring:
        return ".", None
    return ".", first_ambiguous.get(",")


def has_decimal_comma(numbers: Iterable[str]) -> bool:
    """Return whether any of `numbers` has a comma that cannot be a thousands separator."""
    return any("," in text and not _VALID_NUMBER["."].fullmatch(text) for text in numbers)


def find_ambiguous_point_number(numbers: Iterable[str]) -> str | None:
    """Return a number such as "1.234" if no other shows whether a point marks decimals."""
    first_ambiguous = None
    for text in numbers:
        if "," in text or "." in text:
            if "," in text or not _VALID_NUMBER[","].fullmatch(text):
                return None
            first_ambiguous = first_ambiguous or text
    return first_ambiguous


def is_date_like_titer(titer: re.Match[str]) -> bool:
    """Return whether a match of `TITER_PATTERN` is also a date, as 1/20 and 1/2015 are."""
    if titer["separator"] != "/" or titer["sign"] in ("<", ">") or not titer["number"].isdigit():
        return False
    denominator = int(titer["number"])
    return denominator <= 31 or 1900 <= denominator <= 2100


def is_dilution_series(values: FloatArray) -> bool:
    """Return whether the distinct values lie on a geometric grid, as 4, 8 and 32 do."""
    distinct_values = np.unique(values)
    if len(distinct_values) < 2 or distinct_values[0] <= 0:
        return False
    log_ratios = np.diff(np.log(distinct_values))
    if log_ratios.min() < np.log(_MIN_DILUTION_FACTOR):
        return False
    steps = log_ratios / log_ratios.min()
    return bool((np.abs(steps - steps.round()) <= DILUTION_STEP_TOLERANCE * steps.round()).all())
