"""Results of a dilution series, each of which stands for the interval of one dilution step.

A titer is the last dilution that reacts, so the true value lies in the step above it. An MIC
(minimum inhibitory concentration) is the first that inhibits, so it lies in the step below.
"""

import re
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from ..exceptions import TobitGAMError, emit_warning
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_count, format_value, require_choice
from .censoring import CensoringIndicators, LimitSide
from .columns import factorize_cells, reject_rows
from .lab_text import SYMBOL_VARIANTS
from .number_formats import DILUTION_STEP_TOLERANCE

DEFAULT_DILUTION_FACTOR = 2
_MIN_SERIES_LENGTH = 4  # Fewer distinct values may skip alternate steps by chance.
_INEQUALITY = re.compile(r"=?[<>]=?|[≤≥]")
_INCLUSIVE_SIGNS = {"<=", "=<", "≤", ">=", "=>", "≥"}


@dataclass(frozen=True)
class Dilution:
    """The convention by which a dilution series is read.

    Attributes
    ----------
    kind
        "titer" or "mic".
    factor
        The ratio of successive dilutions.
    """

    kind: str
    factor: float

    @classmethod
    def from_options(cls, dilution: str | None, dilution_factor: object) -> "Dilution | None":
        """Return the convention for the arguments of `TobitGAM`, or None if there is none."""
        require_choice("dilution", dilution, (None, "titer", "mic"))
        if not isinstance(dilution_factor, Real) or not 1 < float(dilution_factor) < np.inf:
            raise TobitGAMError(
                "dilution_factor= must be the ratio of successive dilutions, a number above 1; got "
                f"{format_value(dilution_factor)}."
            )
        if dilution is not None:
            return cls(dilution, float(dilution_factor))
        if dilution_factor != DEFAULT_DILUTION_FACTOR:
            raise TobitGAMError(
                f'dilution_factor={format_value(dilution_factor)} requires dilution="titer" or '
                'dilution="mic".'
            )
        return None

    @property
    def is_titer(self) -> bool:
        """Whether a result is the lower end of its step, and not the upper."""
        return self.kind == "titer"

    def compute_bounds(
        self, indicators: CensoringIndicators, lo: FloatArray, hi: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return (lo, hi, lower, upper) on the true values, given the bounds on the results."""
        is_exact = lo == hi
        reject_rows(
            indicators.parsed_values.column.index,
            is_exact & (lo <= 0),
            "The result is zero or negative, which no dilution can be,",
            "If it stands for a result below the first dilution, pass that dilution as lower=.",
        )
        is_strict, is_inclusive = _classify_inequalities(indicators)
        # A censored row's bound is its number, unless the sign moves it across that number's step.
        multiplier = self.factor if self.is_titer else 1 / self.factor
        is_left_moved = (lo == -np.inf) & (is_inclusive if self.is_titer else is_strict)
        is_right_moved = (hi == np.inf) & (is_strict if self.is_titer else is_inclusive)
        # The same then holds for every row that has that number as its limit.
        lower = indicators.lower
        upper = indicators.upper
        lower = np.where(np.isin(lower, hi[is_left_moved]), lower * multiplier, lower)
        upper = np.where(np.isin(upper, lo[is_right_moved]), upper * multiplier, upper)
        lo = np.where(is_right_moved | (is_exact & (not self.is_titer)), lo * multiplier, lo)
        hi = np.where(is_left_moved | (is_exact & self.is_titer), hi * multiplier, hi)
        return lo, hi, lower, upper

    def find_rows_beyond_limit(self, indicators: CensoringIndicators, side: LimitSide) -> BoolArray:
        """Return which unmarked results have their whole step beyond the limit on `side`."""
        exceedance = indicators.compute_limit_exceedance(side)
        return exceedance > 0 if side == self._measured_limit_side else exceedance >= 0

    def warn_if_limit_ambiguous(self, name: str, indicators: CensoringIndicators) -> None:
        """Warn if unmarked results reach a limit and none passes it: they may be censored."""
        side = self._measured_limit_side
        exceedance = indicators.compute_limit_exceedance(side)
        tie_count = (exceedance == 0).sum()
        if tie_count and not (exceedance > 0).any():
            sign = "<" if self.is_titer else ">"
            emit_warning(
                f"{format_value(name)} has {format_count(tie_count, 'value')} equal to {side}=, "
                f'and none beyond it. With dilution="{self.kind}" they are taken as measured. If '
                f'any is censored, mark it with "{sign}" or censored=.'
            )

    def warn_if_not_series(self, name: str, values: FloatArray) -> None:
        """Warn unless the measured `values` lie on a geometric grid whose ratio is `factor`."""
        distinct_values, counts = np.unique(values[values > 0], return_counts=True)
        if len(distinct_values) < 2:
            return
        most_frequent = distinct_values[counts.argmax()]
        steps = np.log(distinct_values / most_frequent) / np.log(self.factor)
        is_off_grid = np.abs(steps - steps.round()) > DILUTION_STEP_TOLERANCE
        common_step = np.gcd.reduce(steps.round().astype(np.int64))
        if is_off_grid.any():
            emit_warning(
                f"{format_value(name)} has values such as {distinct_values[is_off_grid][0]:g} and "
                f"{most_frequent:g}, which are not in one {self.factor:g}-fold series. Check "
                "dilution_factor=, or omit dilution= if the values were interpolated."
            )
        elif common_step > 1 and len(distinct_values) >= _MIN_SERIES_LENGTH:
            emit_warning(
                f"The values of {format_value(name)} are in {self.factor**common_step:g}-fold "
                f"steps, but dilution_factor={self.factor:g}. Pass the ratio that the assay used."
            )

    @property
    def _measured_limit_side(self) -> LimitSide:
        """The side on which a result that equals the limit has its step inside the limit."""
        return "lower" if self.is_titer else "upper"


def _classify_inequalities(indicators: CensoringIndicators) -> tuple[BoolArray, BoolArray]:
    """Return which rows have a strict sign, and which an inclusive one, in their text or flag."""
    signs = _read_inequality_signs(indicators.parsed_values.column)
    if indicators.flags is not None:
        signs = np.where(signs == "", _read_inequality_signs(indicators.flags.column), signs)
    return np.isin(signs, ["<", ">"]), np.isin(signs, list(_INCLUSIVE_SIGNS))


def _read_inequality_signs(column: pd.Series) -> np.ndarray:
    """Return the inequality sign in each cell of `column`, or "" if it has none."""
    codes, cells = factorize_cells(column)
    matches = (_INEQUALITY.search(str(cell).translate(SYMBOL_VARIANTS)) for cell in cells)
    signs = [match[0] if match else "" for match in matches]
    return np.array([*signs, ""])[codes]
