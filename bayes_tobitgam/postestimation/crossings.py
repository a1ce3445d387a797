"""The point at which a trajectory first crosses a threshold, in each of the mixture's draws."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..design.variables import Variable
from ..exceptions import TobitGAMError, collect_warnings
from ..fitting.state import APPROXIMATE_DRAW_COUNT, FitState
from ..utils.typing import FloatArray
from ..utils.validation import format_value, require_choice
from .averages import estimate_averages, select_interval_scale
from .mixture_tables import compute_mixture_table, enable_draw_columns
from .predictions import PredictionOptions
from .requests import build_prediction_request
from .tables import ESTIMATE_COLUMNS, build_interval_table, get_numbered_values, require_probability
from .trajectories import Trajectory

CROSSING_KINDS = ("median", "mean", "geometric_mean")
_MIN_POINT_COUNT = 33
_MAX_POINT_COUNT = 101
_MAX_EVALUATIONS = 2_000_000  # Of a prediction, over all rows, points and draws.
_MAX_DRAW_STRIDE = 8  # It leaves 500 of a fit's draws.
_MAX_ROW_COUNT = 30_000  # Distinct rows, times their phases.


@dataclass(frozen=True)
class CrossingOptions:
    """The event to find and its interval, as `find_crossing` documents them."""

    threshold: float
    start: Any
    end: Any
    direction: str | None
    kind: str
    prob: float

    def __post_init__(self) -> None:
        """Raise if an option is invalid."""
        require_choice("kind", self.kind, CROSSING_KINDS)
        require_choice("direction", self.direction, [None, "below", "above"])
        require_probability(self.prob)
        if not isinstance(self.threshold, Real) or not np.isfinite(float(self.threshold)):
            raise TobitGAMError(
                "threshold must be a finite number, in the response's units; got "
                f"{format_value(self.threshold)}."
            )
        if pd.api.types.is_list_like(self.start) or pd.api.types.is_list_like(self.end):
            raise TobitGAMError("start= and end= must each be one value.")


def compute_crossing_table(
    state: FitState, trajectory: Trajectory, options: CrossingOptions
) -> pd.DataFrame:
    """Return each group's first crossing, with its interval, `p_crossed` and `direction`."""
    threshold = _transform_threshold(state, options.threshold)
    points = _build_grid(state, trajectory, options)
    estimates, draws = _compute_trajectory_draws(state, trajectory, points, options)
    is_falling = estimates[:, 0, 0] > threshold
    if options.direction is not None:
        is_falling[:] = options.direction == "below"
    signs = np.where(is_falling, 1.0, -1.0)[:, None, None]
    estimate = _find_first_zeros(points, signs * (estimates - threshold))[:, 0]
    crossings = _find_first_zeros(points, signs * (draws - threshold))
    tails = [0.5 - options.prob / 2, 0.5 + options.prob / 2]
    lower, upper = np.quantile(crossings, tails, axis=1, method="inverted_cdf")
    bounds = {
        "estimate": estimate,
        "lower": np.minimum(lower, estimate),
        "upper": np.maximum(upper, estimate),
    }
    last_point = min(bounds["upper"].max(), points[-1])
    trajectory.warn_if_extrapolating(state, np.array([points[0], last_point]))
    table = pd.DataFrame(
        {name: _decode_crossings(trajectory.variable, x, points) for name, x in bounds.items()}
    )
    table["p_crossed"] = np.isfinite(crossings).mean(axis=1)
    table["direction"] = np.where(is_falling, "below", "above")
    index = pd.Index(["crossing"]) if trajectory.group_index is None else trajectory.group_index
    return table.set_axis(index).rename_axis(columns=options.kind)


def _transform_threshold(state: FitState, threshold: float) -> float:
    """Return `threshold` on the transformed scale. Raise if no prediction can lie below it."""
    model_frame = state.model_frame
    transform = state.transform
    values = model_frame.response_spec.read_quantity(
        model_frame.data.iloc[:1], float(threshold), "threshold"
    )
    minimum = float(transform.inverse_transform(np.array(-np.inf)))
    if values[0] <= minimum:
        raise TobitGAMError(
            f"threshold must exceed {minimum:g}, the least value of this model's response; got "
            f"{format_value(threshold)}. Give it in the response's units, not transformed."
        )
    return float(transform.transform_values(values)[0])


def _build_grid(state: FitState, trajectory: Trajectory, options: CrossingOptions) -> FloatArray:
    """Return the encoded points from `start` to `end`, at least half within the fitted range."""
    (start,) = trajectory.encode_points(options.start, "start")
    (end,) = trajectory.encode_points(options.end, "end")
    if start >= end:
        raise TobitGAMError(
            f"start= must precede end=; got {format_value(options.start)} and "
            f"{format_value(options.end)}."
        )
    row_count = len(trajectory.data)
    if row_count > _MAX_ROW_COUNT:
        raise TobitGAMError(
            f"The crossing needs {row_count:,} distinct predictions at each point, and the limit "
            f"is {_MAX_ROW_COUNT:,}. Pass a sample of the rows as over=."
        )
    affordable_count = _MAX_EVALUATIONS // (row_count * APPROXIMATE_DRAW_COUNT)
    count = int(np.clip(affordable_count, _MIN_POINT_COUNT, _MAX_POINT_COUNT))
    # A smooth is linear beyond the fitted range, so it needs few points there.
    first, last = np.clip(trajectory.get_fitted_range(state), start, end)
    if not 0 < last - first < (end - start) / 2:
        return np.linspace(start, end, count)
    outer_points = np.linspace(start, end, count // 2)
    outer_points = outer_points[(outer_points < first) | (outer_points > last)]
    return np.union1d(outer_points, np.linspace(first, last, count - len(outer_points)))


def _compute_trajectory_draws(
    state: FitState, trajectory: Trajectory, points: FloatArray, options: CrossingOptions
) -> tuple[FloatArray, FloatArray]:
    """Return the transformed estimate and the mixture's draws, each by group, point and draw."""
    prediction = PredictionOptions(options.kind)
    compute = partial(
        _compute_trajectory_table,
        trajectory=trajectory,
        points=points,
        prediction=prediction,
        prob=options.prob,
    )
    request = build_prediction_request(state, compute, trajectory.data, prediction, options.prob)
    table = compute_mixture_table(enable_draw_columns(state), request)
    if state.draws:
        estimates = table["estimate"].to_numpy()
    else:
        # The draws gave the same warnings, and the standard errors are not used.
        with collect_warnings(), np.errstate(over="ignore", invalid="ignore"):
            estimates = compute(state)["estimate"].to_numpy()
    shape = (trajectory.aggregation.group_count, len(points), -1)
    transform_values = state.transform.transform_values
    draws = get_numbered_values(table)
    return transform_values(estimates).reshape(shape), transform_values(draws).reshape(shape)


def _compute_trajectory_table(
    state: FitState,
    trajectory: Trajectory,
    points: FloatArray,
    prediction: PredictionOptions,
    prob: float,
) -> pd.DataFrame:
    """Return one component's average prediction for each group and point.

    Over many rows, the draws are thinned, and each that remains fills several draw columns.
    """
    row_count = len(trajectory.data)
    draws = state.draws
    if draws:
        evaluation_count = row_count * len(points) * APPROXIMATE_DRAW_COUNT
        max_stride = _MAX_DRAW_STRIDE
        if not draws.is_approximate:
            max_stride = max(max_stride * len(draws.pooled) // APPROXIMATE_DRAW_COUNT, 1)
        stride = int(np.clip(evaluation_count // _MAX_EVALUATIONS, 1, max_stride))
        state = replace(state, draws=replace(draws, values=draws.pooled[None, ::stride]))
    averaging_set = trajectory.build_averaging_set(state, points)
    interval_scale = select_interval_scale(averaging_set, prediction)
    if prediction.kind == "median" and row_count == trajectory.aggregation.group_count:
        # One row's median needs no root finding.
        quantity = prediction.build_quantity(state, averaging_set.rows)
        averages = averaging_set.compute_group_means(quantity, interval_scale)
    else:
        averages = estimate_averages(averaging_set, prediction, prob).realized
    values = state.uncertainty.summarize_estimates(averages, prob, interval_scale)
    if draws:
        summary, thinned = np.hsplit(values, [len(ESTIMATE_COLUMNS)])
        values = np.hstack([summary, thinned[:, np.arange(len(draws.pooled)) // stride]])
    return build_interval_table(values)


def _find_first_zeros(points: FloatArray, distances: FloatArray) -> FloatArray:
    """Return where `distances`, by group, point and draw, first reach zero; or else infinity.

    They are interpolated linearly between `points`.
    """
    is_crossed = distances <= 0
    after_indices = is_crossed.argmax(axis=1)
    before_indices = np.maximum(after_indices - 1, 0)
    before, after = (
        np.take_along_axis(distances, indices[:, None], axis=1)[:, 0]
        for indices in (before_indices, after_indices)
    )
    with np.errstate(all="ignore"):
        fractions = np.nan_to_num(before / (before - after), nan=1.0).clip(0, 1)
    steps = points[after_indices] - points[before_indices]
    return np.where(is_crossed.any(axis=1), points[before_indices] + fractions * steps, np.inf)


def _decode_crossings(variable: Variable, crossings: FloatArray, points: FloatArray) -> pd.Index:
    """Return `crossings` as numbers or dates, missing where they are infinite.

    Dates are rounded to days if the search spans a year or more, from one midnight.
    """
    is_crossed = np.isfinite(crossings)
    decoded = variable.decode_values(np.where(is_crossed, crossings, points[0]))
    if variable.kind == "time" and points[-1] - points[0] > 0.99:
        start = variable.decode_values(points[:1])
        if (start == start.normalize()).all():
            decoded = (decoded + pd.Timedelta(hours=12)).normalize()
    return decoded.where(is_crossed)
