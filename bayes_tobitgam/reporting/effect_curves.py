"""The response against one covariate, with other terms at their average, and its contrasts."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ..design.matrix import Design
from ..design.variables import VariableValues
from ..fitting.state import FitState
from ..formula.syntax import FormulaNode
from ..model.aggregation import Aggregation, UncertainEstimate
from ..model.linear_predictor import LinearPredictor
from ..postestimation.averages import ContrastOptions
from ..postestimation.component_tables import TableRequest
from ..postestimation.mixture_tables import compute_mixture_table
from ..postestimation.quantities import select_central_statistic
from ..postestimation.tables import build_interval_table
from ..utils.lazy_matrix import split_into_chunks
from ..utils.typing import BoolArray, FloatArray, IntArray

# As an EffectCurve's `period`, this varies `focal_variable` in cyclic and non-cyclic terms.
ALL_TERMS_PERIOD = 0.0
_MAX_PREDICTIONS_PER_CURVE = 40_000
_MAX_VALUES_ON_ALL_ROWS = 12  # With more values, the rows are subsampled.
# This far beyond a limit, fewer than 2 rows in 1,000 are uncensored under normal errors.
_MAX_SIGMAS_BEYOND_LIMITS = 3.0


@dataclass(frozen=True)
class EffectCurve:
    """The median response (under a hurdle, the mean) at each value of one covariate.

    Attributes
    ----------
    state : FitState
        The fit. Methods that take a `state` also accept its auxiliary fits.
    focal_variable : str or FormulaNode
        The name of the column to vary, or a variable such as I(x > 3).
    values : pandas.Index
        The values of `focal_variable`.
    period : float or None
        The period of the cyclic margins to vary, or None to vary all the non-cyclic ones.
    row_indices : numpy.ndarray
        The rows over which the design matrix is averaged.
    """

    state: FitState
    focal_variable: str | FormulaNode
    values: pd.Index
    period: float | None
    row_indices: IntArray
    _predictor_cache: dict[int, LinearPredictor] = field(default_factory=dict, init=False)

    def select_values(self, indices: IntArray) -> "EffectCurve":
        """Return the curve at these indices of `values`."""
        return replace(self, values=self.values[indices])

    def get_linear_predictor(self, state: FitState) -> LinearPredictor:
        """Return the cached linear predictor at each of `values`, under the design of `state`."""
        key = id(state.design)
        if key not in self._predictor_cache:
            self._predictor_cache[key] = self._build_average_predictor(state.design)
        return self._predictor_cache[key]

    def compute_uncertain_estimates(self, state: FitState) -> UncertainEstimate:
        """Return the estimate at each of `values`, as draws or in delta-method form."""
        value_count = len(self.values)
        identity = Aggregation(np.arange(value_count), np.ones(value_count), value_count)
        predictor = self.get_linear_predictor(state)
        _, statistic = select_central_statistic(state)
        return state.uncertainty.aggregate_quantities(predictor, [statistic], identity)[0]

    def compute_band(self, prob: float) -> pd.DataFrame:
        """Return the curve's estimate and pointwise `prob` interval at each of `values`.

        The table has one row per value, and its column `x` holds `values`.
        """

        def compute_table(state: FitState) -> pd.DataFrame:
            """Return the estimates and intervals under one fit, main or auxiliary."""
            predictor = self.get_linear_predictor(state)
            _, statistic = select_central_statistic(state)
            summaries = state.uncertainty.summarize_rows(predictor, statistic, prob)
            return build_interval_table(summaries)

        return compute_mixture_table(self.state, TableRequest(compute_table, prob)).assign(
            x=self.values
        )

    def compute_point_estimates(self) -> FloatArray:
        """Return the curve at each of `values`, at the point estimate of the parameters."""
        predictor = self.get_linear_predictor(self.state)
        distribution_parameters = predictor.compute_distribution(self.state.uncertainty.parameters)
        _, statistic = select_central_statistic(self.state)
        return statistic(*distribution_parameters, slice(None))

    def flag_beyond_limits(self) -> BoolArray:
        """Return a mask of the `values` at which the curve is far inside the censored region.

        That is, eta is more than `_MAX_SIGMAS_BEYOND_LIMITS` sigmas below (if left-censored) or
        above (if right-censored) every limit and observed value. Always False for a hurdle model.
        """
        is_beyond = np.zeros(len(self.values), dtype=bool)
        if self.state.design.has_hurdle:  # A value at the hurdle is observed, not censored.
            return is_beyond
        response = self.state.model_frame.response
        predictor = self.get_linear_predictor(self.state)
        eta, log_sigma, _ = predictor.compute_distribution(self.state.uncertainty.parameters)
        margin = _MAX_SIGMAS_BEYOND_LIMITS * np.exp(log_sigma)
        if response.censoring_masks["left"].any():
            is_beyond |= eta + margin < response.representative_values.min()
        if response.censoring_masks["right"].any():
            is_beyond |= eta - margin > response.representative_values.max()
        return is_beyond

    def _build_average_predictor(self, design: Design) -> LinearPredictor:
        """Return a predictor with a row for each value: the weighted mean of the design rows.

        Random effects are omitted. With more than `_MAX_VALUES_ON_ALL_ROWS` values, the mean is
        over a random subsample of `row_indices`, with a fixed seed.
        """
        rows = self.row_indices
        value_count = len(self.values)
        if value_count > _MAX_VALUES_ON_ALL_ROWS:
            sample_size = _MAX_PREDICTIONS_PER_CURVE // value_count + 1
            rows = np.random.default_rng(0).permutation(rows)[:sample_size]
        weights = self.state.model_frame.row_weights[rows]
        x = np.zeros((value_count, design.column_count))
        offsets = np.zeros(value_count)
        for chunk in split_into_chunks(len(rows), value_count * design.column_count // 8):
            observed, varied = self._build_variable_values(rows[chunk])
            noncyclic_values = observed if self.period else varied
            normalized_weights = weights[chunk] / weights.sum()
            row_count = value_count * len(normalized_weights)
            columns = design.compute_columns(noncyclic_values, row_count)
            for block in design.smooths:
                smooth = block.smooth
                if not any(smooth.periods) or self.period == ALL_TERMS_PERIOD:
                    continue
                margins = zip(smooth.margin_keys, smooth.variables, smooth.periods, strict=True)
                margin_values = {
                    key: (varied if period == self.period else observed)[variable.node]
                    for key, variable, period in margins
                }
                span = design.term_spans[block.label]
                columns[:, span] = block.compute_columns(noncyclic_values | margin_values)
            x += normalized_weights @ columns.reshape(value_count, -1, design.column_count)
            offset = design.compute_offset(noncyclic_values)
            if offset is not None:
                offsets += offset.reshape(value_count, -1) @ normalized_weights
        return design.assemble_linear_predictor(x, None, offsets)

    def _build_variable_values(self, rows: IntArray) -> tuple[VariableValues, VariableValues]:
        """Return two copies of the variables of `rows`, each tiled once per entry of `values`.

        The first is unchanged. In the second, `focal_variable` is set to that entry.
        """
        model_frame = self.state.model_frame
        focal_values = self.values.repeat(len(rows))
        tiled_rows = np.tile(rows, len(self.values))
        observed = model_frame.select_variable_values(tiled_rows)
        if isinstance(self.focal_variable, FormulaNode):
            return observed, observed | {self.focal_variable: focal_values.to_numpy(float)}
        dependent_variables = [
            variable
            for variable in model_frame.covariates
            if self.focal_variable in variable.column_names
        ]
        column_names = {name for variable in dependent_variables for name in variable.column_names}
        data = model_frame.data[list(column_names)].iloc[tiled_rows]
        data = data.assign(**{self.focal_variable: focal_values})
        return observed, observed | {
            variable.node: variable.encode_values(data)
            for variable in dependent_variables
            if not variable.is_grouping
        }


@dataclass(frozen=True)
class EffectContrast:
    """The change in an effect curve between two of its values.

    Attributes
    ----------
    first_index, second_index : int
        Indices into the curve's `values`.
    before, after : float
        The curve at those indices, in the response's units.
    lower, upper : float
        The 95% interval of the change.
    is_ratio : bool
        Whether the change is a ratio, not a difference.
    loadings : numpy.ndarray
        The gradient of the change in eta with respect to the parameters, times their covariance
        factor.
    draws : numpy.ndarray or None
        For a posterior, the draws of the difference or the log ratio.
    is_beyond_limits : bool
        Whether either end is so far beyond the censoring limits that the size is not reported.
    """

    first_index: int
    second_index: int
    before: float
    after: float
    lower: float
    upper: float
    is_ratio: bool
    loadings: FloatArray
    draws: FloatArray | None
    is_beyond_limits: bool

    @property
    def estimate(self) -> float:
        """The ratio or the difference."""
        return self.after / self.before if self.is_ratio else self.after - self.before

    @property
    def magnitude(self) -> float:
        """The absolute log ratio or the absolute difference."""
        return float(abs(np.log(self.estimate) if self.is_ratio else self.estimate))

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes the null value: 1 for a ratio, 0 for a difference."""
        null_value = 1.0 if self.is_ratio else 0.0
        return self.lower > null_value or self.upper < null_value


def compute_effect_contrasts(
    curve: EffectCurve, pairs: list[tuple[int, int]]
) -> list[EffectContrast]:
    """Return the contrast from the first to the second index of each pair in `curve.values`.

    It is a ratio if the response is log-transformed and the curve is positive at those indices, and
    a difference otherwise. All contrasts use the same point estimate at each index, so successive
    differences add up and successive ratios multiply.
    """
    state = curve.state
    indices, positions = np.unique(pairs, return_inverse=True)
    positions = positions.reshape(-1, 2)
    selected = curve.select_values(indices)
    is_ratio = state.transform.is_log and bool((selected.compute_point_estimates() > 0).all())
    options = ContrastOptions("median", "ratio" if is_ratio else "difference", 0.95)
    selectors = [csr_array(np.eye(len(indices))[side]) for side in positions.T]

    def tabulate_changes(fit: FitState) -> pd.DataFrame:
        """Return each pair's contrast and 95% interval under `fit`."""
        estimates = selected.compute_uncertain_estimates(fit)
        return options.compute_table(fit, selectors[0] @ estimates, selectors[1] @ estimates)

    request = TableRequest(tabulate_changes, options.prob, null_value=float(is_ratio))
    intervals = compute_mixture_table(state, request)[["lower", "upper"]].to_numpy()
    loadings = selected.get_linear_predictor(state).differentiate_eta(
        state.approximation.parameters, state.approximation.covariance_factor
    )
    is_beyond = selected.flag_beyond_limits()
    draws = None
    if state.draws is None:
        values = selected.compute_point_estimates()
    else:
        draws = selected.compute_uncertain_estimates(state)
        if is_ratio:
            draws = np.log(draws.clip(np.finfo(float).tiny))
        # Posterior medians are not additive, so each value is the first plus its median change.
        values = np.median(draws[0]) + np.median(draws - draws[0], axis=1)
        values = np.exp(values) if is_ratio else values.clip(state.transform.min_value)
    return [
        EffectContrast(
            first_index=int(indices[first]),
            second_index=int(indices[second]),
            before=float(values[first]),
            after=float(values[second]),
            lower=float(lower),
            upper=float(upper),
            is_ratio=is_ratio,
            loadings=loadings[second] - loadings[first],
            draws=None if draws is None else draws[second] - draws[first],
            is_beyond_limits=bool(is_beyond[first] or is_beyond[second]),
        )
        for (first, second), (lower, upper) in zip(positions, intervals, strict=True)
    ]
