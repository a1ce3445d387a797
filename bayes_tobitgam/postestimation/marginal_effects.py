"""Average marginal effects of each covariate column on each kind of prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from ..data import columns
from ..design.model_frame import ModelFrame
from ..design.variables import DAYS_PER_PERIOD
from ..exceptions import TobitGAMError, collect_warnings, emit_warning
from ..fitting.state import FitState
from ..model.aggregation import UncertainEstimate
from .averages import AveragingOptions, ContrastOptions, scale_estimates
from .averaging_set import AveragingSet, cross_with_groups
from .component_tables import TableRequest
from .mixture_tables import compute_mixture_table
from .predictions import PredictionOptions, PredictionRows
from .quantities import LIMIT_DEPENDENT_KINDS, check_means_identified
from .requests import is_eta

DEFAULT_MARGINAL_EFFECT_KINDS = ("mean", "observed", "detected", "p_detect")
_MAX_DRAW_COUNT = 1_000  # Each effect evaluates every row at every draw.
# Beyond this many predictions for one draw, a fit uses its closed forms whatever the sample.
_MAX_EVALUATIONS_PER_DRAW = 2_000


@dataclass(frozen=True)
class _ColumnChange:
    """A change of `column` from `before` to `after`, where None stands for its current values.

    The change in the average prediction is divided by `step_size`, and reported as `label`.
    """

    label: str
    column: str
    before: Any
    after: Any
    step_size: float = 1.0


def select_computable_kinds(
    state: FitState, predictions: list[PredictionOptions]
) -> list[PredictionOptions]:
    """Return `predictions`, without the kinds that need limits if no limit is known."""
    spec = state.model_frame.response_spec
    # One column for both sides gives no uncensored row a limit.
    limits = [] if spec.lower == spec.upper else [spec.lower, spec.upper]
    for prediction in predictions:
        limits += [prediction.lower, prediction.upper]
    has_limit = any(limit is not None for limit in limits)
    return [
        prediction
        for prediction in predictions
        if has_limit or prediction.kind not in LIMIT_DEPENDENT_KINDS
    ]


def compute_marginal_effects(
    state: FitState,
    new: pd.DataFrame | None,
    predictions: Sequence[PredictionOptions],
    averaging: AveragingOptions,
    prob: float,
) -> pd.DataFrame:
    """Return a table with a row for each group and effect, and the kinds side by side."""
    tables = {}
    with collect_warnings() as warnings:
        for batch, evaluation_count in _batch_predictions(state, new, predictions):
            compute = partial(
                _compute_effect_table, new=new, predictions=batch, averaging=averaging, prob=prob
            )
            request = TableRequest(
                compute, prob, evaluation_count=evaluation_count, is_aggregated=True
            )
            table = compute_mixture_table(state, request)
            row_count = len(table) // len(batch)
            for index, prediction in enumerate(batch):
                tables[prediction.kind] = table.iloc[index * row_count : (index + 1) * row_count]
    # The batches give the same warnings.
    for message, category in dict.fromkeys((str(warning), type(warning)) for warning in warnings):
        emit_warning(message, category)
    kinds = [prediction.kind for prediction in predictions]
    wide = pd.concat({kind: tables[kind] for kind in kinds}, axis=1)
    return wide.rename_axis(columns=["kind", None])


def _batch_predictions(
    state: FitState, new: pd.DataFrame | None, predictions: Sequence[PredictionOptions]
) -> list[tuple[Sequence[PredictionOptions], int]]:
    """Return the sets of kinds to tabulate together, each with its request's `evaluation_count`.

    Where a fit can afford draws, the kinds that equal eta keep their exact closed forms.
    """
    linear = [prediction for prediction in predictions if is_eta(state, prediction)]
    nonlinear = [prediction for prediction in predictions if not is_eta(state, prediction)]
    row_count = len(state.model_frame if new is None else new)
    term_count = len(state.model_frame.linear_names) - 1 + len(state.design.smooths)
    evaluation_count = 2 * row_count * len(nonlinear) * term_count
    if state.draws or evaluation_count > _MAX_EVALUATIONS_PER_DRAW:
        return [(predictions, 0)]
    return [
        (batch, count) for batch, count in ((linear, 0), (nonlinear, evaluation_count)) if batch
    ]


def find_column_levels(model_frame: ModelFrame, name: str, include_groups: bool) -> list[Any]:
    """Return the levels of a factor or two-valued column, the base first; none for any other."""
    variables = [variable for variable in model_frame.covariates if name in variable.column_names]
    for variable in sorted(variables, key=lambda variable: variable.is_grouping):
        if variable.kind == "time":
            return []
        is_factor = variable.kind == "factor" and variable.expression.kind == "name"
        if is_factor and (include_groups or not variable.is_grouping):
            return list(variable.levels)
    column = model_frame.data[name]
    if columns.infer_column_kind(column) == "factor" or _has_two_values(column):
        return list(columns.encode_levels(column)[1])
    return []


def _compute_effect_table(
    state: FitState,
    new: pd.DataFrame | None,
    predictions: Sequence[PredictionOptions],
    averaging: AveragingOptions,
    prob: float,
) -> pd.DataFrame:
    """Return one component's interval table, with rows by kind, then group, then effect."""
    if state.draws and not state.draws.is_approximate:
        state = state.thin_draws(_MAX_DRAW_COUNT)
    rows = PredictionRows.from_table(state, new, predictions[0].random).require_complete_rows()
    uncertainty = state.uncertainty
    averaging_set = AveragingSet.from_rows(state, rows, averaging.by, averaging.weights)
    aggregation = averaging_set.aggregation

    def average_rows(changed_rows: PredictionRows) -> list[UncertainEstimate]:
        """Return the average of each kind of prediction over `changed_rows`."""
        quantities = [prediction.build_quantity(state, changed_rows) for prediction in predictions]
        with np.errstate(over="ignore", invalid="ignore"):  # An overflow is rejected below.
            return uncertainty.aggregate_quantities(
                changed_rows.linear_predictor, quantities, aggregation
            )

    average_unchanged_rows = cache(partial(average_rows, rows))

    def average_at_value(column: str, value: Any) -> list[UncertainEstimate]:
        """Return the averages with `column` set to `value`, or unchanged if that is None."""
        if value is None:
            return average_unchanged_rows()
        return average_rows(rows.assign_columns(state, {column: value}))

    effects = {}
    mean_summaries = []
    for change in _iter_column_changes(state.model_frame, rows.data):
        averages_before = average_at_value(change.column, change.before)
        averages_after = average_at_value(change.column, change.after)
        for prediction, before, after in zip(
            predictions, averages_before, averages_after, strict=True
        ):
            if prediction.is_mean and state.transform.is_log:
                mean_summaries.append(uncertainty.summarize_estimates(before, prob, "log"))
                mean_summaries.append(uncertainty.summarize_estimates(after, prob, "log"))
            contrast = ContrastOptions(prediction.kind, "difference", prob)
            table = contrast.compute_table(state, before, after)
            effects[change.label, prediction.kind] = scale_estimates(table, 1 / change.step_size)
    if not effects:
        raise TobitGAMError("The model has no covariate with a marginal effect. See curves().")
    if mean_summaries:  # A difference is identified only if both means are.
        check_means_identified(state.model_frame, np.vstack(mean_summaries), prob)
    labels = pd.Index(list(dict.fromkeys(label for label, _ in effects)), name="variable")
    index = cross_with_groups(averaging_set.group_index, labels)
    order = np.arange(len(index)).reshape(len(labels), -1).T.ravel()
    return pd.concat(
        pd.concat([effects[label, prediction.kind] for label in labels]).iloc[order].set_axis(index)
        for prediction in predictions
    )


def _iter_column_changes(model_frame: ModelFrame, data: pd.DataFrame) -> Iterator[_ColumnChange]:
    """Yield the finite differences that estimate each covariate column's marginal effects.

    These are level contrasts for a factor or a binary column, a difference per year for a date,
    +1 for a discretized number, and otherwise a forward difference, over the longest period if the
    covariate has one. A periodic covariate without a trend is skipped.
    """
    covariates = [variable for variable in model_frame.covariates if not variable.is_grouping]
    for name in dict.fromkeys(name for variable in covariates for name in variable.column_names):
        variables = [variable for variable in covariates if name in variable.column_names]
        fitted_column = model_frame.data[name]
        levels = find_column_levels(model_frame, name, include_groups=False)
        periods = model_frame.get_periods(name)
        # The mean slope of a cycle reflects only the rows' phases, and no trend.
        if periods and not model_frame.has_trend(name):
            continue
        if variables[0].kind == "time":
            yield _build_time_difference(name, variables[0].read_times(data), periods)
        elif levels:
            base, *other_levels = levels
            is_binary = levels == [0, 1]
            for level in other_levels:
                label = name if is_binary else f"{name}: {level} - {base}"
                yield _ColumnChange(label, name, base, level)
        else:
            x = columns.parse_numeric_column(data[name])
            fitted_x = columns.parse_numeric_column(fitted_column)
            if any(variable.kind == "factor" or variable.has_comparison for variable in variables):
                yield _ColumnChange(f"{name} (+1)", name, None, x + 1)
            elif periods:
                yield _ColumnChange(name, name, None, x + max(periods), max(periods))
            else:
                # A forward difference, since a step down could leave a function's domain. A power
                # of two is exact in floating point.
                step = 2.0 ** np.round(np.log2(max(3e-7 * fitted_x.std(), 1e-13 * np.abs(x).max())))
                yield _ColumnChange(name, name, None, x + step, float(step))


def _build_time_difference(name: str, times: Any, periods: Sequence[float]) -> _ColumnChange:
    """Return a finite difference of `times`, scaled per year.

    The step is the longest of `periods`, or 2 minutes if `periods` is empty.
    """
    half_step = pd.Timedelta(minutes=1)
    if periods:
        *shorter_periods, days = sorted(DAYS_PER_PERIOD["year"] * period for period in set(periods))
        if shorter_periods:
            # A year is not a whole number of days, and the step must not change the time of day.
            days = shorter_periods[-1] * round(days / shorter_periods[-1])
        half_step = pd.Timedelta(days=days) / 2
        times = times + half_step
    years = 2 * half_step / pd.Timedelta(days=DAYS_PER_PERIOD["year"])
    return _ColumnChange(f"{name} (per year)", name, times - half_step, times + half_step, years)


def _has_two_values(series: pd.Series) -> bool:
    """Return whether `series` has exactly two distinct values, checking its first rows first."""
    return series.head(100).nunique() <= 2 and bool(series.nunique() == 2)
