"""The rows that an average is taken over, with their groups, weights and multipliers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import diags_array

from ..data import columns
from ..exceptions import DataError
from ..fitting.state import FitState
from ..model.aggregation import Aggregation, IntervalScale, UncertainEstimate
from ..model.draws import Draws
from ..model.linear_predictor import LinearPredictor, RowQuantity, compute_values_and_gradients
from ..model.normal_approximation import NormalApproximation
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import format_value
from .normalization import NormalizationPairs
from .predictions import PredictionRows, build_prediction_predictor

_CONDITIONAL_ERROR_DRAW_COUNT = 1_000  # Estimates their standard deviation to within about 2%.
_MISSING_VALUE_REMEDY = (
    "An average needs every row: drop the incomplete rows, or fill in their missing values."
)


@dataclass(frozen=True)
class AveragingChunk:
    """A chunk of rows, or of normalization pairs, to be summed by group.

    `row_indices` are the rows that supply each element's limits and threshold, and `multipliers`
    scale its prediction.
    """

    linear_predictor: LinearPredictor
    row_indices: IntArray
    aggregation: Aggregation
    multipliers: FloatArray | None


@dataclass(frozen=True)
class AveragingSet:
    """Rows to average by group.

    `aggregation` has weights that sum to one in each group. `group_index` labels the groups, and
    is None without `by`. `multipliers` are the values of `multiply_by`.
    """

    state: FitState
    rows: PredictionRows
    aggregation: Aggregation
    group_index: pd.Index | None
    multipliers: FloatArray | None = None
    normalization: NormalizationPairs | None = None

    @classmethod
    def from_rows(
        cls, state: FitState, rows: PredictionRows, by: Any = None, weights: Any = None
    ) -> "AveragingSet":
        """Return `rows`, grouped by `by` and weighted by `weights`."""
        codes, index = encode_by_groups(state, rows, by)
        row_weights = read_row_weights(state, rows, weights)
        group_weights = np.bincount(codes, row_weights)
        if not group_weights.all():
            location = ""
            if index is not None:
                location = f" for {format_value(index[int(group_weights.argmin())])}"
            raise DataError(f"The weights are all zero{location}. Drop those rows, or weight them.")
        aggregation = Aggregation(codes, row_weights / group_weights[codes], len(group_weights))
        return cls(state, rows, aggregation, index)

    def iter_chunks(self) -> Iterator[AveragingChunk]:
        """Yield all rows as one chunk, or the normalization pairs in chunks of bounded size."""
        if self.normalization is None:
            predictor = self.rows.linear_predictor
            row_indices = np.arange(len(predictor))
            yield AveragingChunk(predictor, row_indices, self.aggregation, self.multipliers)
            return
        for row_indices, donor_indices, pair_weights in self.normalization.iter_pair_chunks():
            yield self.build_pair_chunk(row_indices, donor_indices, pair_weights)

    def build_pair_chunk(
        self, row_indices: IntArray, donor_indices: IntArray, pair_weights: FloatArray
    ) -> AveragingChunk:
        """Return the rows `row_indices`, with the normalized columns of `donor_indices`."""
        pairs = self.normalization
        assert pairs is not None
        variable_values = pairs.build_variable_values(row_indices, donor_indices)
        predictor = build_prediction_predictor(
            self.state, variable_values, len(row_indices), self.rows.random
        )
        aggregation = self.aggregation.select_rows(row_indices).scale_weights(pair_weights)
        multiplier_indices = donor_indices if pairs.has_normalized_multipliers else row_indices
        multipliers = None if self.multipliers is None else self.multipliers[multiplier_indices]
        limit_indices = donor_indices if pairs.has_normalized_limits else row_indices
        return AveragingChunk(predictor, limit_indices, aggregation, multipliers)

    def aggregate_chunks(
        self,
        uncertainty: NormalApproximation | Draws,
        build_quantity: Callable[[AveragingChunk], RowQuantity],
    ) -> UncertainEstimate:
        """Return each group's mean of `build_quantity(chunk)`, without applying the multipliers."""
        partial_sums = (
            uncertainty.aggregate_quantities(
                chunk.linear_predictor, [build_quantity(chunk)], chunk.aggregation
            )[0]
            for chunk in self.iter_chunks()
        )
        return reduce(add, partial_sums)

    def compute_group_means(
        self, quantity: RowQuantity, interval_scale: IntervalScale
    ) -> UncertainEstimate:
        """Return each group's mean of `quantity` times the multipliers, with all its error."""
        means = self.compute_expected_means(quantity)
        return self.add_conditional_error(means, quantity, self._scaled_aggregation, interval_scale)

    def compute_expected_means(self, quantity: RowQuantity) -> UncertainEstimate:
        """Return `compute_group_means` with the uncertainty of the parameters alone."""
        uncertainty = self.state.uncertainty
        means: UncertainEstimate = None
        for chunk in self.iter_chunks():
            aggregation = chunk.aggregation
            if chunk.multipliers is not None:
                aggregation = aggregation.scale_weights(chunk.multipliers)
            chunk_quantity = quantity
            if self.normalization is not None:
                chunk_quantity = _reindex_quantity(quantity, chunk.row_indices)
            with np.errstate(over="ignore", invalid="ignore"):  # The caller rejects an overflow.
                (partial_sum,) = uncertainty.aggregate_quantities(
                    chunk.linear_predictor, [chunk_quantity], aggregation
                )
            means = partial_sum if means is None else means + partial_sum
        return means

    def add_conditional_error(
        self,
        averages: UncertainEstimate,
        quantity: RowQuantity,
        aggregation: Aggregation,
        interval_scale: IntervalScale,
    ) -> UncertainEstimate:
        """Return `averages` with the random-effect and AR uncertainty that `given=` leaves."""
        if self.rows.conditional_errors is None:
            return averages
        _, errors = self._simulate_conditional_errors(quantity, aggregation)
        return self.state.uncertainty.add_simulated_errors(averages, errors, interval_scale)

    def add_lognormal_error(
        self, expected_means: UncertainEstimate, quantity: RowQuantity
    ) -> UncertainEstimate:
        """Return `expected_means` times a log-normal factor for the error that `given=` leaves.

        The factor has a mean of one, since the expected means already integrate over that error.
        """
        means, errors = self._simulate_conditional_errors(quantity, self._scaled_aggregation)
        log_variance = ((errors / means.clip(1e-300)[:, None]) ** 2).mean(axis=1)
        median_factors = diags_array(np.exp(-log_variance / 2), format="csr")
        uncertainty = self.state.uncertainty
        return median_factors @ uncertainty.add_simulated_errors(expected_means, errors, "log")

    @property
    def _scaled_aggregation(self) -> Aggregation:
        """The aggregation of the rows, with each weight multiplied by the row's multiplier."""
        if self.multipliers is None:
            return self.aggregation
        return self.aggregation.scale_weights(self.multipliers)

    def _simulate_conditional_errors(
        self, quantity: RowQuantity, aggregation: Aggregation
    ) -> tuple[FloatArray, FloatArray]:
        """Return the groups' sums of `quantity`, and their linearized errors by group and draw."""
        errors = self.rows.conditional_errors
        assert errors
        parameters = self.state.uncertainty.parameters
        perturb = self.rows.linear_predictor.build_perturbation_function(parameters)
        (values,), ((gradient,),) = compute_values_and_gradients(
            [quantity], perturb, 1, slice(None)
        )
        jacobian = aggregation.scale_weights(gradient * errors.is_conditioned).to_matrix()
        deviations = errors.iter_deviations(_CONDITIONAL_ERROR_DRAW_COUNT)
        simulated = np.transpose([jacobian @ deviation for deviation in deviations])
        return aggregation.to_matrix() @ values, simulated


def encode_by_groups(
    state: FitState, rows: PredictionRows, by: Any, argument: str = "by"
) -> tuple[IntArray, Any]:
    """Return each row's group code, and the index of group labels (None if `by` is None).

    A list is several grouping keys, unless it has one label for each row. `argument` is the name
    that error messages use for `by`.
    """
    if by is None:
        return np.zeros(len(rows.data), np.intp), None
    is_key_list = isinstance(by, list) and bool(by)
    if is_key_list and len(by) == len(rows.data):
        is_key_list = all(isinstance(key, str) and key in rows.data for key in by)
    keys = []
    for key in by if is_key_list else [by]:
        labels = _resolve_row_values(state, rows, key, argument)
        keys.append(state.model_frame.validate_group_labels(labels).reset_index(drop=True))
    grouped = pd.Series(np.zeros(len(rows.data))).groupby(keys, observed=True, dropna=False)
    return grouped.ngroup().to_numpy(), grouped.size().index


def cross_with_groups(group_index: pd.Index | None, labels: pd.Index) -> pd.Index:
    """Return `labels` within each group of `group_index`, or alone if that is None."""
    if group_index is None:
        return labels
    groups = group_index.repeat(len(labels))
    levels = [groups.get_level_values(level) for level in range(groups.nlevels)]
    repeated_labels = labels[np.tile(np.arange(len(labels)), len(group_index))]
    return pd.MultiIndex.from_arrays([*levels, repeated_labels])


def read_row_weights(state: FitState, rows: PredictionRows, weights: Any) -> FloatArray:
    """Return each row's weight: for None, the model's weights column if the table has it."""
    if weights is None and rows.is_training_data:
        return state.model_frame.row_weights
    column = state.model_frame.weights_column
    if weights is None and column and columns.resolve_column_name(rows.data, column) in rows.data:
        weights = column
    if weights is None or weights is False:
        return np.ones(len(rows.data))
    values = columns.parse_numeric_column(_resolve_row_values(state, rows, weights, "weights"))
    source = f" in column {format_value(weights)}" if isinstance(weights, str) else ""
    remedy = "Correct or drop those rows, or pass weights=False for equal weights."
    index = rows.data.index
    columns.reject_rows(index, ~np.isfinite(values), f"weights is missing{source}", remedy)
    columns.reject_rows(index, values < 0, f"A weight is negative{source}", remedy)
    return values


def read_finite_row_values(
    state: FitState, rows: PredictionRows, source: Any, argument: str
) -> FloatArray:
    """Return a number for each row from `source`, a column name or values. Raise on NaN."""
    values = columns.parse_numeric_column(_resolve_row_values(state, rows, source, argument))
    columns.reject_rows(
        rows.data.index, ~np.isfinite(values), f"{argument} is missing", _MISSING_VALUE_REMEDY
    )
    return values


def _resolve_row_values(
    state: FitState, rows: PredictionRows, source: Any, argument: str
) -> pd.Series:
    """Return `source` as a value for each row, without the training rows that were dropped."""
    if rows.is_training_data:
        source = state.model_frame.select_kept_rows(source)
    return columns.resolve_row_values(rows.data, source, argument)


def _reindex_quantity(quantity: RowQuantity, row_indices: IntArray) -> RowQuantity:
    """Return `quantity`, reading element i's limits and threshold from row `row_indices[i]`."""
    return lambda eta, log_sigma, distribution, rows: quantity(
        eta, log_sigma, distribution, row_indices[rows]
    )
