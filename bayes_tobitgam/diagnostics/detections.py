"""The rule for a series that has too few detected values to support a trend."""

import numpy as np

from ..data.response import Response
from ..fitting.state import FitState
from ..utils.typing import BoolArray, IntArray

# With fewer, the test of a linear trend finds a change of three sigma in under 10% of simulated
# series, against 40% with this many. See `benchmarks/few_detections.py`.
MIN_TREND_DETECTIONS = 4
FEW_DETECTIONS_STATUS = "too few detections"


def flag_detected_rows(response: Response) -> BoolArray:
    """Return the mask of the rows that are exact or interval-censored."""
    masks = response.censoring_masks
    return masks["exact"] | masks["interval"]


def count_detections(state: FitState, rows: IntArray | slice = slice(None)) -> float:
    """Return the number of detected values in `rows`, counting frequency weights."""
    is_detected = flag_detected_rows(state.model_frame.response)[rows]
    if state.has_sandwich_covariance:  # A survey weight adds no observation.
        return float(np.count_nonzero(is_detected))
    return float(state.model_frame.row_weights[rows] @ is_detected)


def has_few_detections(state: FitState) -> bool:
    """Return whether the model has a covariate, and too few detections to estimate its effect."""
    return bool(state.model_frame.covariates) and count_detections(state) < MIN_TREND_DETECTIONS


def describe_few_detections(state: FitState) -> str:
    """Return the message for a fit that `has_few_detections`."""
    return (
        f"Too few detections to support a trend or another effect: {count_detections(state):g}, "
        f"where at least {MIN_TREND_DETECTIONS} are needed. Do not rely on the estimates, or read "
        "a large p as no trend."
    )
