"""Parsing dates and times that are written as text, and distinguishing them from factor labels.

Each text is rewritten in ISO 8601, which pandas then parses.
"""

import re
from dataclasses import dataclass
from datetime import timezone, tzinfo
from functools import cached_property, lru_cache
from typing import Literal, NoReturn
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from ..exceptions import DataError
from ..utils.typing import BoolArray, IntArray
from ..utils.validation import format_value

DateOrder = Literal["day first", "month first"]

MONTH_NAMES = (
    "january february march april may june july august september october november december"
).split()
_CALENDAR_NAMES = [
    *MONTH_NAMES,
    *"monday tuesday wednesday thursday friday saturday sunday".split(),
]
# These also begin labels, as in W-1-15, so they indicate a date only beside a four-digit year.
_PERIOD_NAMES = "q qtr quarter h w wk week kw cw m month y year fy wy".split()
_FOREIGN_MONTH_NAMES = (
    "januar februar märz maerz mrz mai juni juli oktober dezember januari februari maart mrt mei "
    "augustus maj janvier février fevrier févr mars avril juin juillet août aout septembre octobre "
    "novembre décembre decembre enero febrero marzo abril mayo junio julio agosto septiembre "
    "octubre noviembre diciembre gennaio febbraio aprile maggio giugno luglio settembre ottobre "
    "dicembre janeiro fevereiro março maio junho julho setembro outubro novembro dezembro"
).split()
_MIN_ABBREVIATION_LENGTH = 3
_MIN_TWO_DIGIT_YEAR = 1950  # So 50 is 1950, and 49 is 2049.
_MIN_SWAPPED_DATES = 5  # Fewer dates may all fall on one side of the 12th by chance.

_ISO_DATETIME = re.compile(r"\d{4}([-/])\d\d?(\1\d\d?([T ]\d\d?(:\d\d[-+:.\d Z]*)?)?)?")
_ISO_DAY = re.compile(r"\d{4}[-/]\d\d?[-/](\d\d?)")
_UTC_OFFSET = re.compile(r":\d\d(?:\.\d+)?\s*(Z|[-+]\d\d(?::?\d\d)?)$")
_FREE_FORM_DATETIME = re.compile(
    r"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?
    (?P<date>\w+(?:[-/.,\s]+\w+){0,2}?)\.?
    (?:[T:,\s]+(?P<hour>\d\d?)(?P<minute_second>(?::\d\d){1,2}(?:\.\d+)?)\s*(?P<am_pm>[ap]m)?
    \s*(?:(?P<utc>Z|UTC|GMT)|(?P<offset>[-+]\d\d(?::?\d\d)?))?)?""",
    re.IGNORECASE | re.VERBOSE,
)
_DATE_FIELD = re.compile(r"(\d+)(?:st|nd|rd|th)?|([^\W\d]+)", re.IGNORECASE)
_TWO_DIGIT_YEAR = re.compile(r"(?!\d{4}).*\D(\d\d)")
_DATE_LIKE = re.compile(
    r"([A-Za-z]{3,9},? )?(\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}"
    r"|\d\d?(st|nd|rd|th)?[-/. ]*[A-Za-z]{3,9}[-/., ]*(\d\d|\d{4})|\d{4}[-/ ][A-Za-z]{3}[-/ ]\d\d?"
    r"|[A-Za-z]{3,9}[-./ ]+\d\d?(st|nd|rd|th)?[-,/ ]+\d{4})([T :,].*)?|\d{4}-(0\d|1[012])"
)
_FIRST_WORD = re.compile(r"[^\W\d_]+")
_FOUR_DIGIT_YEAR = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)")
_FULL_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}")
# An ordinal, or an integer that punctuation separates from a word: 2nd, 3. Corn, 5-FU, 2,4-D.
_NUMBERED_LABEL = re.compile(r"\(?\d+(?:(?:st|nd|rd|th)\b|(?:,\d)* *[-–.):=_] *[^\W\d_]).*")
_INTEGER_AND_WORD = re.compile(r"\d+ *([^\W\d_]{3}.*)")


@dataclass(frozen=True)
class DateTextParser:
    """A parser of one column of dates.

    `texts` are the distinct cells of `series`, and `codes` index them by row, with -1 for a blank.
    """

    series: pd.Series
    codes: IntArray
    texts: list[str]

    def parse_datetimes(self, order: DateOrder | None) -> pd.DatetimeIndex:
        """Return each row's datetime: in UTC if the texts have offsets, and otherwise naive."""
        order = order or self.infer_date_order()
        iso_texts = self._format_iso_texts(order)
        datetimes = _parse_iso([*iso_texts, ""])  # The last is for blanks, whose code is -1.
        has_offset = [bool(_UTC_OFFSET.search(text)) for text in iso_texts]
        is_invalid = datetimes.isna()[:-1]
        if is_invalid.any():
            self._raise_parse_error(is_invalid, order)
        if not any(has_offset):
            return datetimes.tz_localize(None)[self.codes]
        if not all(has_offset):
            self._raise_error(
                "mixes times with and without a time zone. Convert it with pd.to_datetime first."
            )
        return datetimes[self.codes]

    def infer_date_order(self) -> DateOrder | None:
        """Return the order of dates such as 14/01/2015, or None if no cell depends on it."""
        texts = self._non_iso_texts
        if not texts:
            return None
        day_first, month_first = self._parse_in_both_orders()
        needs_day_first = day_first.notna() & month_first.isna()
        needs_month_first = month_first.notna() & day_first.isna()
        if needs_day_first.any() and needs_month_first.any():
            self._raise_error(
                f"has the day first in {format_value(texts[needs_day_first.argmax()])}, but the "
                f"month first in {format_value(texts[needs_month_first.argmax()])}. Write every "
                "date in one order."
            )
        if needs_day_first.any():
            return "day first"
        if needs_month_first.any():
            return "month first"
        is_ambiguous = day_first.notna() & (day_first != month_first)
        if is_ambiguous.any():
            self._raise_error(
                f"has dates such as {format_value(texts[is_ambiguous.argmax()])}, and none shows "
                "whether the day or the month comes first. Convert it with "
                "pd.to_datetime(..., dayfirst=True), or dayfirst=False."
            )
        return None

    def infer_timezone(self, order: DateOrder | None) -> tzinfo:
        """Return a time zone that has each text's UTC offset, allowing for daylight saving time."""
        iso_texts = self._format_iso_texts(order)
        offset_texts = [_UTC_OFFSET.findall(text)[0] for text in iso_texts]
        offset_by_text = {
            text: pd.Timestamp(f"2000-01-01 00:00{text}").utcoffset() for text in set(offset_texts)
        }
        if len(set(offset_by_text.values())) == 1:
            return timezone(offset_by_text[offset_texts[0]])
        instants = _parse_iso(iso_texts)
        offsets = pd.to_timedelta([offset_by_text[text] for text in offset_texts])
        local_times = instants.tz_localize(None) + offsets
        # The shortest names, such as CET, come first because they imply no particular city.
        for name in sorted(available_timezones(), key=lambda name: (len(name), name)):
            zone = ZoneInfo(name)
            if instants[0].tz_convert(zone).utcoffset() != offsets[0]:
                continue
            if (instants.tz_convert(zone).tz_localize(None) == local_times).all():
                return zone
        self._raise_error(
            "has the offsets of more than one time zone, so the local time of a daily or weekly "
            "cycle is ambiguous. For each row's local time, remove the offsets; or use "
            "pd.to_datetime(..., utc=True)."
        )

    def check_day_month_swap(self) -> None:
        """Raise DataError if a spreadsheet seems to have swapped day and month in some rows.

        A spreadsheet that expects the other order converts the dates that are valid in it, and
        leaves the others as text. So no converted date has a day above 12, and all others do.
        """
        converted_texts = [text for text in self.texts if _ISO_DATETIME.fullmatch(text)]
        if min(len(converted_texts), len(self._non_iso_texts)) < _MIN_SWAPPED_DATES:
            return
        if any(int(match[1]) > 12 for match in map(_ISO_DAY.match, converted_texts) if match):
            return
        day_first, month_first = self._parse_in_both_orders()
        if (day_first.isna() != month_first.isna()).all():
            self._raise_error(
                f"has dates such as {format_value(converted_texts[0])} up to the 12th of each "
                f"month, and text such as {format_value(self._non_iso_texts[0])} after it, as when "
                "a spreadsheet has swapped day and month wherever it could. Read the original file "
                "as text, or correct those dates and convert the column with pd.to_datetime."
            )

    def check_two_digit_years(self) -> None:
        """Raise DataError if the century or the position of two-digit years is ambiguous."""
        matches = map(_FREE_FORM_DATETIME.fullmatch, self._non_iso_texts)
        dates = {match["date"] for match in matches if match}
        years = [_parse_year(match[1]) for match in map(_TWO_DIGIT_YEAR.fullmatch, dates) if match]
        if not years:
            return
        remedy = "Write the years in full, or convert it with pd.to_datetime(..., format=...)."
        if max(years) - min(years) > 80:
            self._raise_error(f"has two-digit years whose century is ambiguous. {remedy}")
        # Days of the month, misread as years, would range from about 2001 to about 2031.
        if 2001 <= min(years) <= 2007 and 2028 <= max(years) <= 2031:
            self._raise_error(f"has two-digit years that may come first or last. {remedy}")

    @cached_property
    def _non_iso_texts(self) -> list[str]:
        """The texts that are not in ISO 8601."""
        return [text for text in self.texts if not _ISO_DATETIME.fullmatch(text)]

    def _format_iso_texts(self, order: DateOrder | None) -> list[str]:
        """Return each of `texts` in ISO 8601, with "" for one that is not a date."""
        rewritten = {text: _format_iso_datetime(text, order) for text in self._non_iso_texts}
        return [rewritten.get(text, text) for text in self.texts]

    def _parse_in_both_orders(self) -> tuple[pd.DatetimeIndex, pd.DatetimeIndex]:
        """Return the non-ISO texts parsed with the day first, and with the month first."""
        day_first = [_format_iso_datetime(text, "day first") for text in self._non_iso_texts]
        month_first = [_format_iso_datetime(text, "month first") for text in self._non_iso_texts]
        return _parse_iso(day_first), _parse_iso(month_first)

    def _raise_error(self, problem: str) -> NoReturn:
        """Raise DataError with the column's name, followed by `problem`."""
        raise DataError(f"Column {format_value(self.series.name)} {problem}")

    def _raise_parse_error(self, is_invalid: BoolArray, order: DateOrder | None) -> NoReturn:
        """Raise DataError for the first row whose text is selected by `is_invalid`."""
        row = np.append(is_invalid, False)[self.codes].argmax()
        description = f"dates with the {order}" if order else "dates"
        self._raise_error(
            f"seems to hold {description}, but {format_value(self.texts[self.codes[row]])} in row "
            f"{format_value(self.series.index[row])} cannot be read as one. Write it as "
            "2024-01-31, convert the column with pd.to_datetime(..., format=...), or write "
            f"C({self.series.name}) if it is a factor."
        )


def is_date_like(text: str) -> bool:
    """Return whether `text` has the layout of a date, whether or not that date is valid."""
    return bool(_DATE_LIKE.fullmatch(text))


def has_label_prefix(text: str) -> bool:
    """Return whether the text starts with a word that no date starts with, as HK/1/68 does."""
    match = _FIRST_WORD.match(text)
    if match is None or _FULL_DATE.search(text):
        return False
    word = match[0].casefold()
    if _is_abbreviation(word, _CALENDAR_NAMES):
        return False
    if _FOUR_DIGIT_YEAR.search(text):
        return word not in _PERIOD_NAMES and not _is_abbreviation(word, _FOREIGN_MONTH_NAMES)
    return True


def find_numbered_labels(texts: list[str]) -> set[str]:
    """Return the distinct `texts` in which a number is followed by a name, and not by a unit.

    A unit recurs beside different numbers, whereas "1 Corn" and "2 Soy" have different words.
    """
    matches = [_INTEGER_AND_WORD.fullmatch(text) for text in texts]
    words = {match[1].casefold() for match in matches if match}
    if len(texts) > 1 and len(words) == len(texts):
        return set(texts)
    return {text for text in texts if _NUMBERED_LABEL.fullmatch(text)}


def _is_abbreviation(word: str, names: list[str]) -> bool:
    """Return whether `word` begins one of `names`, and is long enough to abbreviate it."""
    return len(word) >= _MIN_ABBREVIATION_LENGTH and any(name.startswith(word) for name in names)


def _parse_iso(texts: list[str]) -> pd.DatetimeIndex:
    """Return ISO 8601 `texts` as datetimes in UTC, with NaT for an invalid one."""
    return pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")


def _format_iso_datetime(text: str, order: DateOrder | None) -> str:
    """Return a date and its optional time in ISO 8601, or "" if `text` is not a date."""
    match = _FREE_FORM_DATETIME.fullmatch(text)
    if match is None:
        return ""
    date = _format_iso_date(match["date"], order)
    if not date or not match["hour"]:
        return date
    hour = int(match["hour"])
    if match["am_pm"] and hour <= 12:
        hour %= 12
        if match["am_pm"].lower() == "pm":
            hour += 12
    offset = "Z" if match["utc"] else match["offset"] or ""
    return f"{date} {hour:02}{match['minute_second']}{offset}"


@lru_cache(4096)  # Many times of day have the same date.
def _format_iso_date(text: str, order: DateOrder | None) -> str:
    """Return a date as YYYY-MM-DD, or "" if `text` is not a date."""
    fields = [digits or word.lower() for digits, word in _DATE_FIELD.findall(text)]
    words = [field for field in fields if not field.isdecimal()]
    if words and len(fields) == 2 and len(fields[1]) == 4:
        fields.insert(0, "1")  # A month, as in Jan 2015, is read as its first day.
    if len(fields) != 3:
        return ""
    if len(fields[0]) == 4 and fields[0].isdecimal():
        year, month, day = fields
    elif fields[0] in words or (not words and order == "month first"):
        month, day, year = fields
    else:
        day, month, year = fields
    if words == [month] and len(month) >= _MIN_ABBREVIATION_LENGTH:
        month = _find_month_number(month)
    if not (year.isdecimal() and month.isdecimal() and day.isdecimal() and len(year) in (2, 4)):
        return ""
    return f"{_parse_year(year):04}-{month:0>2}-{day:0>2}"


def _find_month_number(abbreviation: str) -> str:
    """Return the number of the month that starts with `abbreviation` as text, or "" for none."""
    for number, name in enumerate(MONTH_NAMES, start=1):
        if name.startswith(abbreviation):
            return str(number)
    return ""


def _parse_year(text: str) -> int:
    """Return the full year that two or four digits stand for."""
    if len(text) == 4:
        return int(text)
    return _MIN_TWO_DIGIT_YEAR + (int(text) - _MIN_TWO_DIGIT_YEAR) % 100
