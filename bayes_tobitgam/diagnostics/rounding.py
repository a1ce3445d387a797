"""Detection of values that were rounded so coarsely that the fit must allow for it."""

from dataclasses import dataclass

import numpy as np

from ..data.number_formats import is_dilution_series
from ..fitting.state import FitState
from ..utils.typing import FloatArray

_MIN_TIED_FRACTION = 0.5


@dataclass(frozen=True)
class DetectedRounding:
    """The spacing of tied values. `min_step` is their smallest gap, in the response's units.

    `dilution_factor` is the ratio of successive values, if they are a geometric series.
    """

    min_step: float
    mean_step_in_sigmas: float
    dilution_factor: float | None


def detect_rounding(state: FitState) -> DetectedRounding | None:
    """Return the steps between the measured values, if most are tied and the fit ignores that."""
    response = state.model_frame.response
    transform = response.transform
    rows = response.censoring_masks["exact"]
    values = transform.inverse_transform(response.lo[rows])
    has_resolution = not rows.any() and state.model_frame.response_spec.resolution is not None
    if has_resolution:
        # resolution= centers an interval on each value, which does not describe a dilution.
        rows = state.model_frame.bounds.is_uncensored
        lower, upper = transform.inverse_transform(np.array([response.lo, response.hi])[:, rows])
        widths = upper - lower
        if not len(widths):
            return None
        # An interval that was cut at a limit is not centered on its value.
        has_full_width = np.isclose(widths, widths.max())
        values = (lower + upper)[has_full_width] / 2
        rows = np.flatnonzero(rows)[has_full_width]
    distinct_values, value_codes, counts = np.unique(
        values, return_inverse=True, return_counts=True
    )
    if len(distinct_values) < 2:
        return None
    is_tied = counts[value_codes] > 1
    if is_tied.mean() < _MIN_TIED_FRACTION:
        return None
    dilution_factor = _find_dilution_factor(distinct_values[counts > 1])
    if has_resolution and dilution_factor is None:
        return None

    def compute_nearest_gaps(values: np.ndarray) -> np.ndarray:
        """Return the gap from each row's value to the nearest other one of the sorted `values`."""
        gaps = np.diff(values, prepend=-np.inf, append=np.inf)
        nearest: np.ndarray = np.minimum(gaps[1:], gaps[:-1])[value_codes]
        return nearest

    predictor = state.build_censored_data().linear_predictor
    log_sigma = predictor.compute_log_noise_scale(state.uncertainty.parameters)
    inverse_sigma = np.exp(-np.broadcast_to(log_sigma, response.lo.shape)[rows])
    steps_in_sigmas = (
        compute_nearest_gaps(transform.transform_values(distinct_values)) * inverse_sigma * is_tied
    )
    return DetectedRounding(
        float(compute_nearest_gaps(distinct_values)[is_tied].min()),
        float(steps_in_sigmas.mean()),
        dilution_factor,
    )


def _find_dilution_factor(values: FloatArray) -> float | None:
    """Return the common ratio of the sorted `values`, if they are a geometric series with gaps."""
    if len(values) < 3 or not is_dilution_series(values):
        return None
    gaps = np.diff(np.log(values))
    return float(np.exp(gaps.sum() / np.round(gaps / gaps.min()).sum()))
