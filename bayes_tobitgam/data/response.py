"""The response as bounds and limits for each row, independent of how the table recorded it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..distributions.transforms import ResponseTransform
from ..utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class Response:
    """A censored response, on the transformed scale.

    Attributes
    ----------
    lo, hi
        The bounds on each value: equal for an exact value, and NaN for a missing one.
    lower, upper
        Each row's censoring limits, with NaN where the data do not give one.
    """

    lo: FloatArray
    hi: FloatArray
    lower: FloatArray
    upper: FloatArray
    transform: ResponseTransform

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.lo)

    def __getitem__(self, rows: BoolArray | IntArray) -> "Response":
        """Return the response of the selected rows."""
        return Response(
            self.lo[rows], self.hi[rows], self.lower[rows], self.upper[rows], self.transform
        )

    @property
    def is_missing(self) -> BoolArray:
        """The rows with no response."""
        return np.isnan(self.lo)

    @cached_property
    def censoring_masks(self) -> dict[str, BoolArray]:
        """The rows of each censoring type: "exact", "left", "right" and "interval"."""
        is_exact = self.lo == self.hi
        is_left = self.lo == -np.inf
        is_right = self.hi == np.inf
        is_interval = ~(is_exact | is_left | is_right | self.is_missing)
        return {"exact": is_exact, "left": is_left, "right": is_right, "interval": is_interval}

    @property
    def censoring_types(self) -> np.ndarray:
        """The name of each row's censoring type, or "" for a missing response."""
        return np.select(list(self.censoring_masks.values()), list(self.censoring_masks), "")

    @cached_property
    def log_jacobian(self) -> FloatArray:
        """The transform's log Jacobian: zero in censored rows, whose probability has no units."""
        is_exact = self.censoring_masks["exact"]
        return np.where(is_exact, self.transform.compute_log_jacobian(self.lo), 0.0)

    @cached_property
    def representative_values(self) -> FloatArray:
        """One number per row: the value, the limit that censored it, or an interval's midpoint."""
        is_left = self.censoring_masks["left"]
        is_right = self.censoring_masks["right"]
        return np.where(is_left, self.hi, np.where(is_right, self.lo, self.lo / 2 + self.hi / 2))

    @cached_property
    def imputed_limits(self) -> tuple[FloatArray, FloatArray]:
        """The lower and upper limits, with unknown ones taken from the nearest censored row.

        Each is then moved outward, if necessary, so that it does not censor its row's value.
        """
        lower = _impute_limits(self.lower, self.censoring_masks["left"], default=-np.inf)
        upper = _impute_limits(self.upper, self.censoring_masks["right"], default=np.inf)
        values = self.representative_values
        return np.minimum(lower, values), np.maximum(upper, values)


def _impute_limits(limits: FloatArray, is_censored: BoolArray, default: float) -> FloatArray:
    """Return `limits` with each NaN taken from the nearest censored row, or else `default`."""
    censored_rows = np.flatnonzero(is_censored)
    if not censored_rows.size:
        return np.where(np.isnan(limits), default, limits)
    midpoints = (censored_rows[:-1] + censored_rows[1:]) / 2
    nearest_rows = censored_rows[np.searchsorted(midpoints, np.arange(len(limits)))]
    return np.where(np.isnan(limits), limits[nearest_rows], limits)
