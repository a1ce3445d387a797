"""Orderings of the rows in which errors may be autocorrelated, and residuals for testing them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data import columns
from ..design.model_frame import ModelFrame
from ..design.variables import Variable
from ..formula.syntax import FormulaNode
from ..model.likelihood import compute_quantile_residuals
from ..utils.typing import FloatArray, IntArray
from .auxiliary_fits import get_time_series_choice
from .state import FitState

# A table is sorted by its response if the net proportion of steps in one direction is this high.
_MIN_SORTED_PROPORTION = 0.8
_MIN_SHARED_PAIRS = 0.8  # The proportion of adjacent pairs on which equivalent orderings agree.
_MIN_REPLICATE_PAIRS = 0.25  # The proportion of adjacent pairs; duplicate rows give up to 0.5.
_MIN_VISITS_PER_GROUP = 3  # Distinct times in the mean group.
_MAX_VISIT_COUNT = 7  # A number with more distinct values is left to the model's own detection.
_RESIDUAL_DRAW_COUNT = 5  # A statistic's median over this many draws has little Monte Carlo error.
_TABLE_ORDER_LABEL = "the table's order"

# By label: the time's node, or None if the time is not a column, and each row's time.
_TimeIndexes = dict[str, tuple[FormulaNode | None, FloatArray]]


@dataclass(frozen=True)
class RowOrdering:
    """The fitted rows, sorted by group and then by time.

    Attributes
    ----------
    name
        The label in messages, such as "week within patient".
    row_indices
        The indices that sort the rows.
    time
        The time covariate, or None if it is not a column, as for the input row order.
    group_variable
        The factor whose levels are separate series, or None for a single series.
    """

    name: str
    row_indices: IntArray
    time: FormulaNode | None
    group_variable: Variable | None = None

    def format_ar_formula(self, model_frame: ModelFrame) -> str:
        """Return the model's formula with an ar() term for this ordering."""
        return format_ar_formula(model_frame, self.time, self.group_variable)


def format_ar_formula(
    model_frame: ModelFrame, time: FormulaNode | None, grouping: Variable | None
) -> str:
    """Return the model's formula with an ar() term in `time`, within the levels of `grouping`."""
    by = "" if grouping is None else f", by={grouping.expression}"
    return f"{model_frame.formula.text.strip()} + ar({time or 'time'}{by})"


def find_row_orderings(
    state: FitState, time: Any, group: Any, rng: np.random.Generator
) -> dict[str, RowOrdering]:
    """Return the orderings to test for autocorrelation, by name.

    Rows are sorted by each time from `_find_times`, both overall and within each factor and
    `group`. `rng` breaks ties.
    """
    model_frame = state.model_frame
    groupings = [
        (variable, model_frame.variable_values[variable.node].astype(np.intp))
        for variable in model_frame.group_variables
    ]
    user_groupings = []
    if group is not None:
        group_node = FormulaNode("name", group if isinstance(group, str) else "group")
        user_groupings = [(Variable(group_node, "factor"), read_group_codes(model_frame, group))]
    groupings += user_groupings
    time_indexes = _find_times(state, time, [codes for _, codes in groupings])
    tie_breaker = rng.random(len(model_frame))
    orderings: dict[str, RowOrdering] = {}
    for label, (node, times) in time_indexes.items():
        orderings |= _build_time_orderings(
            model_frame, label, node, times, tie_breaker, *user_groupings
        )
    for grouping, codes in groupings:
        for label, (_, times) in time_indexes.items():
            if series := orderings.get(format_ordering_name(label, grouping)):
                orderings = _drop_replicate_orderings(orderings, series, codes, times)
        if _TABLE_ORDER_LABEL in time_indexes:
            orderings = _drop_duplicate_table_orders(orderings, grouping, codes)
    return orderings


def _build_time_orderings(
    model_frame: ModelFrame,
    label: str,
    time: FormulaNode | None,
    times: FloatArray,
    tie_breaker: FloatArray,
    *extra_groupings: tuple[Variable, IntArray],
) -> dict[str, RowOrdering]:
    """Return the orderings by `times`: over all rows, and within each factor and extra grouping.

    Ties are sorted by the random `tie_breaker`, since a table that is sorted by its response would
    otherwise appear autocorrelated.
    """
    rows = np.lexsort([tie_breaker, times])
    groupings = [
        (variable, model_frame.variable_values[variable.node])
        for variable in model_frame.variables.values()
        if variable.kind == "factor"
    ]
    orderings = {label: RowOrdering(label, rows, time)}
    for factor, codes in [*groupings, *extra_groupings]:
        name = format_ordering_name(label, factor)
        grouped_rows = rows[np.argsort(codes[rows], stable=True)]
        orderings[name] = RowOrdering(name, grouped_rows, time, factor)
    return orderings


def read_group_codes(model_frame: ModelFrame, group: Any) -> IntArray:
    """Return each fitted row's integer code for the `group` argument."""
    return columns.encode_observed_levels(model_frame.read_row_argument(group, "group"))[0]


def is_sorted_by_response(model_frame: ModelFrame) -> bool:
    """Return whether the rows appear sorted by response or censoring, and therefore not by time.

    True if the response is nearly monotone (see `_MIN_SORTED_PROPORTION`), or if the censoring
    indicator changes only once or twice along the rows.
    """
    steps = np.sign(np.diff(model_frame.response.representative_values))
    is_monotone = abs(steps.sum()) >= _MIN_SORTED_PROPORTION * np.abs(steps).sum()
    censoring_change_count = np.diff(model_frame.response.censoring_masks["exact"]).sum()
    return bool(is_monotone or censoring_change_count in (1, 2))


def draw_independent_residuals(state: FitState, rng: np.random.Generator) -> FloatArray:
    """Return residuals that are independent standard normals if the model is correct.

    The shape is (`_RESIDUAL_DRAW_COUNT`, rows). Each draw resamples the coefficients, the random
    effects and the ar() term.
    """
    if state.design.layout.is_mixed:
        loo_predictive = state.build_loo_predictive()
        return np.array(
            [loo_predictive.draw_independent_residuals(rng) for _ in range(_RESIDUAL_DRAW_COUNT)]
        )
    data = state.build_censored_data()
    linear_predictor = data.linear_predictor
    bounds = data.bounds
    draws = state.uncertainty.sample_parameters(_RESIDUAL_DRAW_COUNT, rng)
    eta, log_sigma, distribution = linear_predictor.compute_distribution(draws)
    # Where all rows are censored, draws from a normal approximation can lie far past the limit, so
    # censored rows use the point estimate.
    if bounds.truncation_bounds is None:
        estimated_eta = linear_predictor.compute_eta(state.uncertainty.parameters)
        eta = np.where(bounds.is_uncensored, eta, estimated_eta)
    return compute_quantile_residuals(bounds.lo, bounds.hi, eta, log_sigma, distribution, rng)


def compute_residual_acf(residuals: FloatArray, row_indices: IntArray, max_lag: int) -> FloatArray:
    """Return the autocorrelation at lags 1 to `max_lag`, as a median over the residuals' draws."""
    ordered = residuals[:, row_indices]
    ordered -= ordered.mean(axis=1, keepdims=True)
    products = [np.vecdot(ordered[:, lag:], ordered[:, :-lag]) for lag in range(1, max_lag + 1)]
    correlations: FloatArray = np.median(products / np.vecdot(ordered, ordered), axis=1)
    return correlations


def format_ordering_name(time_label: str, grouping: Variable | None) -> str:
    """Return the name of the ordering by a time, within the levels of any `grouping`."""
    if grouping is None:
        return time_label
    return f"{time_label} within {grouping.expression.label}"


def _find_times(state: FitState, time: Any, group_codes: list[IntArray]) -> _TimeIndexes:
    """Return the times along which to test, by label.

    They are the first of these that exists: `time`, the time of ar(), and the model's choice. With
    none, they are the visit numbers within the groups in `group_codes`, and the table's order.
    """
    model_frame = state.model_frame
    values = model_frame.variable_values
    ar_term = model_frame.formula.ar_term
    choice = None if ar_term else get_time_series_choice(state)
    if time is not None:
        variable, times = Variable.encode_series(model_frame.read_row_argument(time, "time"))
        if isinstance(time, str):
            return {variable.label: (variable.node, times)}
        is_model_time = choice is not None and np.array_equal(times, choice.times)
        return {variable.label: (choice.time.node if choice and is_model_time else None, times)}
    if ar_term:
        return {ar_term.time.label: (ar_term.time, values[ar_term.time])}
    # A screened covariate was selected for its correlation, so it must pass a familywise test.
    if choice and (choice.is_significant or not choice.is_screened):
        return {choice.time.label: (choice.time.node, choice.times)}
    time_indexes: _TimeIndexes = {
        variable.label: (variable.node, values[variable.node])
        for variable in model_frame.covariates
        if variable.kind == "number"
        and any(_is_visit_number(values[variable.node], codes) for codes in group_codes)
    }
    if not is_sorted_by_response(model_frame):
        time_indexes[_TABLE_ORDER_LABEL] = (None, np.arange(float(len(model_frame))))
    return time_indexes


def _is_visit_number(values: FloatArray, codes: IntArray) -> bool:
    """Return whether `values` has few distinct values, of which a group has several on average."""
    distinct_values, value_codes = np.unique(values, return_inverse=True)
    if len(distinct_values) > _MAX_VISIT_COUNT:
        return False
    visit_count = len(np.unique(codes * len(distinct_values) + value_codes))
    return bool(visit_count >= _MIN_VISITS_PER_GROUP * (codes.max() + 1))


def _drop_replicate_orderings(
    orderings: dict[str, RowOrdering], series: RowOrdering, codes: IntArray, times: FloatArray
) -> dict[str, RowOrdering]:
    """Return `orderings` without those whose correlation comes from replicates in `series`.

    Replicates are rows with the same group in `codes` and the same time, such as two swabs from one
    visit. They are also adjacent along that time within a coarser factor, and in input row order,
    but only `series` gives the right ar() term.
    """
    remaining = dict(orderings)
    for name, ordering in orderings.items():
        if ordering is series or ordering.time not in (None, series.time):
            continue
        is_same_group = np.diff(codes[ordering.row_indices]) == 0
        steps = np.diff(times[ordering.row_indices])[is_same_group]
        has_replicates = np.count_nonzero(steps == 0) > _MIN_REPLICATE_PAIRS * len(codes)
        follows_time = np.count_nonzero(steps >= 0) > _MIN_SHARED_PAIRS * len(steps)
        interleaves_groups = np.count_nonzero(~is_same_group) > 2 * codes.max()
        is_table_order = ordering.time is None and series.time is not None
        if has_replicates and follows_time and (interleaves_groups or is_table_order):
            del remaining[name]
    return remaining


def _drop_duplicate_table_orders(
    orderings: dict[str, RowOrdering], grouping: Variable, codes: IntArray
) -> dict[str, RowOrdering]:
    """Return `orderings` without input-row orderings that duplicate one within `grouping`.

    An ordering with `time=None` is dropped if it shares more than `_MIN_SHARED_PAIRS` of that
    ordering's adjacent pairs. In a table sorted by patient and week, the row order within each arm
    has the same neighbors as the week within each patient, and only the latter gives the right ar()
    term.
    """
    grouped = [ordering for ordering in orderings.values() if ordering.group_variable is grouping]
    remaining = dict(orderings)
    for series in sorted(grouped, key=lambda ordering: ordering.time is None):
        if series.name not in remaining:
            continue
        is_same_group = np.diff(codes[series.row_indices]) == 0
        for ordering in list(remaining.values()):
            if ordering.time is not None or ordering is series:
                continue
            positions = np.argsort(ordering.row_indices)[series.row_indices]
            is_shared = np.abs(np.diff(positions))[is_same_group] == 1
            if is_shared.sum() > _MIN_SHARED_PAIRS * len(is_shared):
                del remaining[ordering.name]
    return remaining
