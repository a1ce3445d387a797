"""Summaries and a rank test of a censored sample, with no model.

Every function takes `lo` and `hi`, the bounds on each value in the response's units, with no NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from ..utils.lazy_matrix import split_into_chunks
from ..utils.typing import BoolArray, FloatArray, IntArray

_PROBABILITY_TOLERANCE = 1e-9  # A cumulative probability this close to a level equals it.
_MIN_ROS_DETECTIONS = 3
_PLOTTING_POSITION_OFFSET = 0.375  # Blom's, which approximates the normal order statistics.


def compute_mean_bounds(
    lo: FloatArray, hi: FloatArray, weights: FloatArray | None = None, min_value: float = 0.0
) -> tuple[float, float]:
    """Return the smallest and largest sample mean that the bounds allow.

    No value is below `min_value`. A right-censored row makes the largest infinite. Any `weights`
    must be positive.
    """
    min_mean = np.average(np.maximum(lo, min_value), weights=weights)
    return float(min_mean), float(np.average(hi, weights=weights))


@dataclass(frozen=True)
class OneSidedSample:
    """A sample as right-censored survival times.

    Attributes
    ----------
    times
        Each row's value or limit, multiplied by `sign`.
    is_event
        Whether each row's rank is known. The others are right-censored at their time.
    sign
        -1 if the values are left-censored, which reflection turns into right-censoring; else 1.
    upper_limit
        If they are censored on both sides, the smallest upper limit; otherwise infinity. The
        right-censored rows exceed all others, so they are events that are tied at this limit.
    """

    times: FloatArray
    is_event: BoolArray
    sign: float
    upper_limit: float = np.inf

    @classmethod
    def from_bounds(cls, lo: FloatArray, hi: FloatArray) -> "OneSidedSample | None":
        """Return the sample, or None if it has intervals, or censoring that overlaps both ways."""
        is_left = lo == -np.inf
        is_right = hi == np.inf
        if ((lo != hi) & ~is_left & ~is_right).any():
            return None
        if not is_left.any():
            return cls(lo, ~is_right, 1.0)
        upper_limit = lo[is_right].min(initial=np.inf)
        if hi[~is_right].max() > upper_limit:
            return None
        # The next float ranks these rows above a value that was measured at the limit.
        values = np.where(is_right, np.nextafter(upper_limit, np.inf), hi)
        return cls(-values, ~is_left, -1.0, float(upper_limit))

    def estimate_survival(self) -> tuple[FloatArray, FloatArray]:
        """Return the distinct event times, and the Kaplan-Meier probability of exceeding each."""
        from scipy import stats

        sample = stats.CensoredData.right_censored(self.times, ~self.is_event)
        event_times = np.unique(self.times[self.is_event])
        return event_times, stats.ecdf(sample).sf.evaluate(event_times)


def compute_kaplan_meier(sample: OneSidedSample, levels: FloatArray) -> tuple[float, FloatArray]:
    """Return the Kaplan-Meier mean, and the quantiles at `levels`: NaN where they are censored.

    For the mean, any probability below the smallest detection is put at that detection, and any
    above the largest value is put at the largest limit.
    """
    if not sample.is_event.any():
        return np.nan, np.full(len(levels), np.nan)
    event_times, survival = sample.estimate_survival()
    last_time = sample.times.max() if sample.sign > 0 else event_times[-1]
    mean = -np.diff(survival, prepend=1.0) @ event_times + survival[-1] * last_time

    # Where the CDF is flat at a level, the quantile is the midpoint, as a sample's median is.
    time_levels = levels if sample.sign > 0 else 1 - levels
    values = np.append(sample.sign * event_times, np.nan)
    values[values > sample.upper_limit] = np.nan
    first = values[np.searchsorted(1 - survival, time_levels - _PROBABILITY_TOLERANCE)]
    last = values[np.searchsorted(1 - survival, time_levels + _PROBABILITY_TOLERANCE)]
    return float(sample.sign * mean), (first + last) / 2


def compute_ros_mean(lo: FloatArray, hi: FloatArray) -> float:
    """Return the mean by robust regression on order statistics, or NaN where it does not apply.

    A line through the detections' log-normal probability plot imputes the non-detects. It needs
    positive values, three detections, and no censoring other than on the left.
    """
    is_left = lo == -np.inf
    detections = np.sort(hi[lo == hi])
    if len(detections) + is_left.sum() < len(lo):
        return np.nan
    if not is_left.any():
        return float(detections.mean())
    if len(detections) < _MIN_ROS_DETECTIONS or hi.min() <= 0:
        return np.nan
    detected_positions, censored_positions = _compute_plotting_positions(detections, hi[is_left])
    slope, intercept = np.polyfit(special.ndtri(detected_positions), np.log(detections), 1)
    imputed = np.exp(intercept + slope * special.ndtri(censored_positions))
    return float(np.append(detections, imputed).mean())


def compute_peto_statistic(
    sample: OneSidedSample, group_indices: Sequence[IntArray]
) -> tuple[float, int]:
    """Return the Peto-Peto chi-squared statistic and its degrees of freedom.

    It is the log-rank test in which each event time has the weight of the pooled Kaplan-Meier
    survival just before it. `group_indices` lists the rows of each group, and covers every row.
    """
    event_times, survival = sample.estimate_survival()
    weights = np.append(1.0, survival[:-1])
    event_codes = np.searchsorted(event_times, sample.times[sample.is_event])
    event_counts = np.bincount(event_codes)
    row_weights = np.zeros(len(sample.times))
    row_weights[sample.is_event] = weights[event_codes]

    scores = np.array([row_weights[rows].sum() for rows in group_indices])
    covariance = np.zeros((len(scores), len(scores)))
    sorted_times = [np.sort(sample.times[rows]) for rows in group_indices]
    for chunk in split_into_chunks(len(event_times), len(scores)):
        at_risk = np.array(
            [len(times) - np.searchsorted(times, event_times[chunk]) for times in sorted_times]
        )
        total_at_risk = at_risk.sum(axis=0)
        proportions = at_risk / total_at_risk
        counts = event_counts[chunk]
        scores -= proportions @ (weights[chunk] * counts)
        # Each time's events are hypergeometric among the groups.
        tie_correction = (total_at_risk - counts) / np.maximum(total_at_risk - 1, 1)
        variances = weights[chunk] ** 2 * counts * tie_correction
        covariance += np.diag(proportions @ variances) - (proportions * variances) @ proportions.T

    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_informative = eigenvalues > 1e-10 * max(eigenvalues[-1], 1e-2)
    components = scores @ eigenvectors[:, is_informative]
    return float(components**2 @ (1 / eigenvalues[is_informative])), int(is_informative.sum())


def _compute_plotting_positions(
    detections: FloatArray, limits: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return Hirsch and Stedinger's plotting positions of sorted `detections`, and of non-detects.

    The distinct `limits` divide the detections into strata. Those of a stratum are spread between
    the probabilities of its ends, and the non-detects at a limit are spread below its probability.
    """
    distinct_limits, limit_counts = np.unique(limits, return_counts=True)
    strata = np.searchsorted(distinct_limits, detections, side="right")
    stratum_counts = np.bincount(strata, minlength=len(distinct_limits) + 1)
    # The number of rows that are known to lie below each limit.
    below_counts = np.cumsum(limit_counts + stratum_counts[:-1])
    ratios = below_counts / (below_counts + stratum_counts[1:])
    limit_probabilities = np.cumprod(ratios[::-1])[::-1]

    edges = np.concatenate([[0.0], limit_probabilities, [1.0]])
    detected = edges[strata] + np.diff(edges)[strata] * _spread_positions(stratum_counts)
    censored = np.repeat(limit_probabilities, limit_counts) * _spread_positions(limit_counts)
    return detected, censored


def _spread_positions(counts: IntArray) -> FloatArray:
    """Return the plotting positions within consecutive samples that have these `counts`."""
    ranks = np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts)
    denominators = np.repeat(counts, counts) + 1 - 2 * _PLOTTING_POSITION_OFFSET
    return (ranks - _PLOTTING_POSITION_OFFSET) / denominators
