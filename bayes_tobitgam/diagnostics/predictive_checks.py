"""Predictive checks, which keep every row and censor each replicate at that row's limits.

The limits of uncensored rows are often not recorded. Laboratories change their limits in steps,
so an uncensored row between two censored rows with the same limit is assumed to have that limit. If
their limits differ, it had one of the two. If the limits do not change in steps, it may have had
any of them that is below its value. Replicates are censored under both extreme scenarios.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from ..data.columns import Level, encode_observed_levels, infer_column_kind
from ..design.model_frame import ModelFrame
from ..design.variables import Variable
from ..fitting.ep.simulation import draw_mixed_replicates
from ..fitting.serial_correlation import is_sorted_by_response
from ..fitting.state import FitState
from ..formula.syntax import FormulaNode
from ..model.likelihood import CensoredData, sample_within_bounds
from ..utils.lazy_matrix import accumulate_by_group, split_into_chunks
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import create_rng

# Limits change in steps if they change at most this fraction as often as in a random order,
# and the shortfall is at least this many standard errors.
_MAX_CHANGE_FRACTION = 0.5
_MIN_SHORTFALL_Z_SCORE = 3.0
_MIN_ROWS_PER_LEVEL = 20
_MIN_REPLICATES = 100
_MAX_REPLICATES = 400
_TARGET_REPLICATED_CELLS = 10_000_000  # Rows times replicates.
_MAX_ROWS_FOR_QUANTILES = 5_000
_QUANTILE_LEVELS = np.arange(1, 20) / 20


@dataclass(frozen=True)
class RowGrouping:
    """A partition of the rows by a factor's levels, or into bins of a covariate.

    `codes` holds each row's group. `labels` holds each level, or each bin's mean value.
    `is_ordered` is true for bins.
    """

    name: str
    codes: IntArray
    labels: pd.Index
    is_ordered: bool
    variable: Variable

    @classmethod
    def from_variable(cls, variable: Variable, values: FloatArray, bin_count: int) -> "RowGrouping":
        """Return groups by level for a factor or a binary number, and otherwise quantile bins."""
        if variable.kind == "factor":
            levels = pd.Index(variable.levels)
            return cls(variable.expression.label, values.astype(np.intp), levels, False, variable)
        may_be_binary = variable.kind == "number" and len(np.unique(values[:100])) < 3
        if may_be_binary:
            distinct_values = np.unique(values)
            if len(distinct_values) == 2:
                labels = pd.Index([f"{value:g}" for value in distinct_values])
                codes = np.searchsorted(distinct_values, values)
                return cls(variable.label, codes, labels, False, variable)
        edges = np.unique(np.quantile(values, np.arange(1, bin_count) / bin_count, method="lower"))
        codes = np.searchsorted(edges, values)  # Each edge is a value, so no bin is empty.
        bin_means = np.bincount(codes, values) / np.bincount(codes)
        return cls(variable.label, codes, variable.decode_values(bin_means), True, variable)

    @classmethod
    def from_levels(cls, name: str, codes: IntArray, levels: Sequence[Level]) -> "RowGrouping":
        """Return the groups of a factor that need not be in the model."""
        factor = Variable(FormulaNode("name", name), "factor", tuple(levels))
        return cls(name, codes, pd.Index(levels), False, factor)

    @classmethod
    def from_by_argument(cls, state: FitState, by: Any) -> "RowGrouping":
        """Group by level if `by` is a factor or has at most 12 values, else by quantile bin."""
        series = state.model_frame.read_row_argument(by, "by")
        if infer_column_kind(series) == "factor" or series.nunique() <= 12:
            return cls.from_levels(str(series.name), *encode_observed_levels(series))
        variable, values = Variable.encode_series(series)
        return cls.from_variable(variable, values, choose_bin_count(len(series)))


def choose_bin_count(row_count: int) -> int:
    """Return a number of bins from 2 to 10, with at least 20 rows in each if possible."""
    return int(np.clip(row_count // 20, 2, 10))


def build_covariate_groupings(state: FitState, bin_count: int) -> list[RowGrouping]:
    """Return a grouping for each covariate, apart from the random effects' groups."""
    variable_values = state.model_frame.variable_values
    groupings = [
        RowGrouping.from_variable(variable, variable_values[variable.node], bin_count)
        for variable in state.model_frame.covariates
        if not variable.is_grouping
    ]
    return list({grouping.name: grouping for grouping in groupings}.values())


class PredictiveReplicates:
    """Data sets simulated at draws of the parameters, for comparison with the observed data."""

    def __init__(self, state: FitState, seed: int) -> None:
        self.censored_data = state.build_censored_data()
        self.limits = ReplicateLimits.from_model_frame(state.model_frame)
        self._rng = create_rng(seed)
        self._point_estimate = state.uncertainty.parameters
        self._offset = state.model_frame.offset
        target_count = _TARGET_REPLICATED_CELLS // len(state.model_frame)
        replicate_count = int(np.clip(target_count, _MIN_REPLICATES, _MAX_REPLICATES))
        self._parameter_draws = state.uncertainty.sample_parameters(replicate_count, self._rng)

    def compare_censored_proportions(self, grouping: RowGrouping | None) -> pd.DataFrame:
        """Return each group's observed and replicated censored proportion, with a p-value."""
        if grouping is None:
            row_count = len(self.censored_data.x)
            grouping = RowGrouping.from_levels("rows", np.zeros(row_count, np.intp), ["all"])
        group_sizes = np.bincount(grouping.codes)
        observed = np.bincount(grouping.codes, ~self.censored_data.bounds.is_uncensored)
        counts = np.zeros((len(self._is_censored), len(group_sizes), len(self._parameter_draws)))
        for scenario_counts, is_censored in zip(counts, self._is_censored, strict=True):
            accumulate_by_group(scenario_counts, grouping.codes, is_censored)
        # Counts are integers, and may be too small for an uncorrected z-score.
        table = _compare_with_replicates(observed, counts, tolerance=1.0, extra_std=0.5)
        table.iloc[:, :4] /= group_sizes[:, None]
        table.insert(0, "rows", group_sizes)
        return table.set_axis(grouping.labels.rename(grouping.name))

    def compare_quantiles(self) -> pd.DataFrame:
        """Return observed and replicated quantiles of the uncensored, transformed values.

        An interval-censored row contributes a draw from within its interval. The table is empty
        if there are too few values.
        """
        rows = self._rng.permutation(len(self.censored_data.x))[:_MAX_ROWS_FOR_QUANTILES]
        data = self.censored_data[rows]
        lower, upper = np.swapaxes(self.limits.scenarios, 0, 1)[:, :, rows, None]
        offset = self._offset[rows]
        imputed_values = sample_within_bounds(data, self._point_estimate, self._rng) + offset
        uncensored_values = imputed_values[data.bounds.is_uncensored]
        replicates = self._draw_replicates(data) + offset[:, None]
        is_uncensored = (replicates > lower) & (replicates < upper)
        usable_indices = np.flatnonzero(is_uncensored.any(axis=1).all(axis=0))
        if len(uncensored_values) < 5 or len(usable_indices) < 20:
            return _compare_with_replicates(np.empty(0), np.empty((1, 0, 2)), tolerance=0.0)
        replicated = np.array(
            [
                [np.quantile(replicates[mask[:, j], j], _QUANTILE_LEVELS) for j in usable_indices]
                for mask in is_uncensored
            ]
        )
        observed = np.quantile(uncensored_values, _QUANTILE_LEVELS)
        distinct_values = np.unique(uncensored_values)
        # Quantiles of rounded values differ by up to one step from a continuous distribution's.
        steps = np.diff(distinct_values, append=distinct_values[-1])
        tolerance = steps[np.searchsorted(distinct_values, observed, "right") - 1]
        table = _compare_with_replicates(observed, replicated.mT, tolerance)
        return table.set_axis(pd.Index(_QUANTILE_LEVELS, name="quantile"))

    @cached_property
    def _is_censored(self) -> Any:
        """Whether each replicated value is censored, by limit scenario, row and replicate."""
        limits = (np.array(self.limits.scenarios) - self._offset)[..., None]
        row_count = len(self._offset)
        replicate_count = len(self._parameter_draws)
        is_censored = np.empty((len(limits), row_count, replicate_count), dtype=bool)

        def write_censoring_mask_chunk(data: CensoredData, rows: slice, draws: slice) -> None:
            """Draw replicates of `data`, and write their mask to `is_censored[:, rows, draws]`."""
            values = self._draw_replicates(data, draws)
            is_below = values <= limits[:, 0, rows]
            is_censored[:, rows, draws] = is_below | (values >= limits[:, 1, rows])

        if self.censored_data.layout.is_mixed:  # Dependent rows must be drawn together.
            for draws in split_into_chunks(replicate_count, row_count):
                write_censoring_mask_chunk(self.censored_data, slice(None), draws)
        else:
            for rows in split_into_chunks(row_count, replicate_count):
                write_censoring_mask_chunk(self.censored_data[rows], rows, slice(None))
        return is_censored

    def _draw_replicates(self, data: CensoredData, draws: slice = slice(None)) -> FloatArray:
        """Return latent responses before censoring, without the offset; shape (rows, replicates).

        Random effects are drawn anew, since the fitted ones depend on the observed data.
        """
        parameters = self._parameter_draws[draws]
        return draw_mixed_replicates(data, parameters, self._rng, new_groups=True).T


def _compare_with_replicates(
    observed: FloatArray,
    replicated: FloatArray,
    tolerance: FloatArray | float,
    extra_std: float = 0.0,
) -> pd.DataFrame:
    """Return each statistic's observed value, replicated median and 95% range, and p-value.

    `replicated` has shape (scenarios, statistics, replicates). The column `expected` is the median.
    The p-value is from a z-score: the distance from `observed` to the range of the scenarios'
    means, minus `tolerance`. `extra_std` is added in quadrature to its denominator.
    """
    lower, expected, upper = np.quantile(replicated, [0.025, 0.5, 0.975], axis=2)
    means = replicated.mean(axis=2)
    std = replicated.std(axis=2).max(axis=0)
    distance = np.abs(observed - np.clip(observed, means.min(axis=0), means.max(axis=0)))
    z = (distance - tolerance).clip(0) / np.hypot(std, extra_std)
    return pd.DataFrame(
        {
            "observed": observed,
            "expected": expected.mean(axis=0),
            "lower": lower.min(axis=0),
            "upper": upper.max(axis=0),
            "p": 2 * ndtr(-z),
        }
    )


@dataclass(frozen=True)
class ReplicateLimits:
    """The limits at which replicates are censored.

    Each of `scenarios` is a pair of lower and upper limits by row. The true limits lie between
    the scenarios.
    """

    scenarios: list[tuple[FloatArray, FloatArray]]

    @property
    def is_uncertain(self) -> bool:
        """Whether the data leave a range of limits possible."""
        return len(self.scenarios) > 1

    @classmethod
    def from_model_frame(cls, model_frame: ModelFrame) -> "ReplicateLimits":
        """Return two scenarios if the limits vary and some are unknown, and otherwise one."""
        response = model_frame.response
        limit_ranges = []
        scenario_count = 1
        # The sign turns upper limits into lower ones.
        sides = ((response.lower, "left", 1), (response.upper, "right", -1))
        for (limits, side, sign), imputed in zip(sides, response.imputed_limits, strict=True):
            has_unknown = np.isnan(limits).any()
            if not has_unknown or len(np.unique(limits[response.censoring_masks[side]])) <= 1:
                limit_ranges.append((imputed, imputed))
                continue
            values = sign * response.representative_values
            bounds = _compute_lower_limit_ranges(model_frame, sign * limits, values)
            limit_ranges.append((sign * bounds[0], sign * bounds[1]))
            scenario_count = 2
        return cls(list(zip(*limit_ranges, strict=True))[:scenario_count])


def _compute_lower_limit_ranges(
    model_frame: ModelFrame, limits: FloatArray, values: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each row's smallest and largest possible lower limit, where `limits` may be NaN."""
    ordering = _find_stepwise_ordering(model_frame, limits)
    if ordering is None:
        # A value below every known limit shows that there was a lower one, which censored nothing.
        min_limit = min(np.nanmin(limits), values.min())
        max_limits = np.minimum(np.nanmax(limits), values)
        is_unknown = np.isnan(limits)
        return np.where(is_unknown, min_limit, limits), np.where(is_unknown, max_limits, limits)
    order, series_codes = ordering
    limits = limits[order]
    values = values[order]
    series_codes = series_codes[order]
    is_known = ~np.isnan(limits)
    indices = np.arange(len(order))
    previous_known = np.maximum.accumulate(np.where(is_known, indices, 0))
    next_known = np.minimum.accumulate(np.where(is_known, indices, len(order) - 1)[::-1])[::-1]
    previous_limits, next_limits = (
        np.where(series_codes[neighbors] == series_codes, limits[neighbors], np.nan)
        for neighbors in (previous_known, next_known)
    )
    min_limits = np.fmin(previous_limits, next_limits)
    max_limits = np.fmax(previous_limits, next_limits)
    # A value below both neighbors' limits shows that its run of rows had an unrecorded limit.
    run_codes = np.cumsum(is_known | np.append(True, is_known[:-1] | (np.diff(series_codes) != 0)))
    is_unbounded = np.bincount(run_codes, ~(values >= min_limits))[run_codes] > 0
    min_limits = np.where(is_unbounded, -np.inf, min_limits)
    max_limits = np.where(np.isnan(max_limits), np.nanmax(limits), max_limits)
    inverse_order = np.argsort(order)
    return min_limits[inverse_order], max_limits[inverse_order]


def _find_stepwise_ordering(
    model_frame: ModelFrame, limits: FloatArray
) -> tuple[IntArray, IntArray] | None:
    """Return the ordering in which the known limits change least often.

    Return None if its change count is not significantly below that of a random order.
    """
    is_known = ~np.isnan(limits)

    def count_limit_changes(ordering: tuple[IntArray, IntArray]) -> int:
        order, _ = ordering
        known_limits = limits[order[is_known[order]]]
        return int(np.count_nonzero(known_limits[1:] != known_limits[:-1]))

    best_ordering = min(_iter_orderings(model_frame), key=count_limit_changes)
    _, counts = np.unique(limits[is_known], return_counts=True)
    known_count = counts.sum()
    change_probability = 1 - counts @ (counts - 1) / (known_count * (known_count - 1))
    expected = (known_count - 1) * change_probability
    std = np.sqrt(expected * (1 - change_probability))
    max_changes = min(_MAX_CHANGE_FRACTION * expected, expected - _MIN_SHORTFALL_Z_SCORE * std)
    return None if count_limit_changes(best_ordering) > max_changes else best_ordering


def _iter_orderings(model_frame: ModelFrame) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield the sorted row indices and each row's series code, for each candidate ordering.

    Rows are sorted by each covariate and by table order, as one series and within each factor.
    """
    variable_values = model_frame.variable_values
    row_count = len(model_frame)
    variables = model_frame.variables.values()
    sort_keys = [
        variable_values[variable.node]
        for variable in sorted(variables, key=lambda variable: variable.kind != "time")
        if not variable.levels
    ]
    if not is_sorted_by_response(model_frame):
        sort_keys.append(np.arange(float(row_count)))
    factor_codes = [
        variable_values[variable.node]
        for variable in variables
        if 0 < len(variable.levels) <= row_count / _MIN_ROWS_PER_LEVEL
    ]
    tie_breakers = np.random.default_rng(0).random(row_count)
    for codes, key in product([np.zeros(row_count), *factor_codes], sort_keys or [tie_breakers]):
        yield np.lexsort([tie_breakers, key, codes]), codes.astype(np.intp)
