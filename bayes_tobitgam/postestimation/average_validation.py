"""Checks that an average is reliable and comparable between groups.

It warns of extrapolation only where extrapolated rows affect the result, and masks groups that
span only part of a cycle of the model, as a partial year does.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ..distributions.base import ErrorDistribution
from ..exceptions import DataError, emit_warning
from ..fitting.state import FitState
from ..model.aggregation import DeltaMethodEstimate, UncertainEstimate
from ..model.draws import Draws
from ..model.linear_predictor import RowQuantity
from ..utils.typing import BoolArray, FloatArray, IntArray
from ..utils.validation import format_values
from .averaging_set import AveragingChunk, AveragingSet
from .extrapolation import flag_extrapolation_by_term, warn_if_extrapolating
from .predictions import PredictionOptions

_MAX_EXTRAPOLATED_FRACTION = 0.05  # Of a group's weight or estimate.
_MAX_MISSING_FRACTION = 0.1  # Of a cycle.
_MAX_SAMPLING_STEP = 0.3  # As a fraction of the period, so that quarterly rows span a year.


def warn_if_average_extrapolates(
    averaging_set: AveragingSet,
    prediction: PredictionOptions,
    averages: UncertainEstimate,
    is_reported: BoolArray | bool = True,
) -> None:
    """Warn if extrapolated rows contribute over 5% of a reported group's weight or average."""
    state = averaging_set.state
    rows = averaging_set.rows
    masks = flag_extrapolation_by_term(state.model_frame, rows.data, rows.variable_values)
    if not any(mask.any() for mask in masks.values()):
        return
    q = prediction.quantile_level
    weight_fractions = np.zeros(averaging_set.aggregation.group_count)
    contributions = np.zeros(averaging_set.aggregation.group_count)
    quantity = prediction.build_quantity(state, rows)
    is_extrapolated = np.logical_or.reduce([*masks.values()])
    for chunk in _iter_extrapolated_chunks(averaging_set, is_extrapolated):
        weight_fractions += np.bincount(
            chunk.aggregation.codes, chunk.aggregation.weights, chunk.aggregation.group_count
        )
        if q is None:
            contributions += _sum_magnitudes(state, chunk, quantity)
    if q is None:
        if isinstance(averages, DeltaMethodEstimate):
            estimates = averages.value
        else:
            estimates = np.median(averages, axis=1)
        is_affected = contributions > _MAX_EXTRAPOLATED_FRACTION * np.abs(estimates)
        is_affected |= weight_fractions > _MAX_EXTRAPOLATED_FRACTION
    else:
        # A quantile depends on the rows in its nearer tail.
        tail_probability = min(q, 1 - q)
        is_affected = weight_fractions > _MAX_EXTRAPOLATED_FRACTION * 2 * tail_probability
    if (is_affected & is_reported).any():
        warn_if_extrapolating(masks)


def _iter_extrapolated_chunks(
    averaging_set: AveragingSet, is_extrapolated: BoolArray
) -> Iterator[AveragingChunk]:
    """Yield the rows, or the normalization pairs, that lie beyond the fitted range."""
    pairs = averaging_set.normalization
    rows = averaging_set.rows
    if pairs is None:
        indices = np.flatnonzero(is_extrapolated)
        multipliers = averaging_set.multipliers
        yield AveragingChunk(
            linear_predictor=rows.linear_predictor[indices],
            row_indices=indices,
            aggregation=averaging_set.aggregation.select_rows(indices),
            multipliers=None if multipliers is None else multipliers[indices],
        )
        return
    model_frame = averaging_set.state.model_frame
    names = [name for name in model_frame.column_names if name in rows.data]
    for row_indices, donor_indices, pair_weights in pairs.iter_pair_chunks():
        is_candidate = is_extrapolated[row_indices] | is_extrapolated[donor_indices]
        row_indices = row_indices[is_candidate]
        donor_indices = donor_indices[is_candidate]
        pair_weights = pair_weights[is_candidate]
        data = pd.DataFrame(
            {
                name: rows.data[name].array[donor_indices if name in pairs.columns else row_indices]
                for name in names
            }
        )
        variable_values = pairs.build_variable_values(row_indices, donor_indices)
        masks = flag_extrapolation_by_term(model_frame, data, variable_values)
        indices = np.flatnonzero(np.logical_or.reduce([*masks.values()]))
        if len(indices):
            yield averaging_set.build_pair_chunk(
                row_indices[indices], donor_indices[indices], pair_weights[indices]
            )


def _sum_magnitudes(state: FitState, chunk: AveragingChunk, quantity: RowQuantity) -> FloatArray:
    """Return each group's weighted sum of absolute predictions, at the point estimate."""
    point_estimate = Draws(state.uncertainty.parameters[None, None])
    aggregation = chunk.aggregation
    if chunk.multipliers is not None:
        aggregation = aggregation.scale_weights(np.abs(chunk.multipliers))

    def compute_magnitude(
        eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return the absolute value of `quantity` for the chunk's `rows`."""
        return np.abs(quantity(eta, log_sigma, distribution, chunk.row_indices[rows]))

    with np.errstate(over="ignore", invalid="ignore"):
        (magnitudes,) = point_estimate.aggregate_quantities(
            chunk.linear_predictor, [compute_magnitude], aggregation
        )
    return magnitudes[:, 0]


@dataclass(frozen=True)
class PartialCycles:
    """`is_partial` marks the groups of `index` that span under 90% of a cycle in `columns`."""

    index: pd.Index | None
    is_partial: BoolArray
    columns: list[str]

    def require_complete_baseline(self, baseline_matrix: csr_array) -> None:
        """Raise if any group's baseline includes a partial group."""
        is_invalid = self.is_partial & (baseline_matrix.sum(axis=0) > 0)
        if is_invalid.any():
            raise DataError(
                f"The baseline {self._describe_groups(is_invalid)}, so a change from it would "
                "include a seasonal difference. Choose another baseline, or pass rows that "
                "cover the whole cycle."
            )

    def mask_groups(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with NaN for the partial groups, and warn if there are any."""
        if not self.is_partial.any():
            return table
        emit_warning(
            f"The average is NaN where the group {self._describe_groups(self.is_partial)}, so it "
            "is not comparable with the others. Pass rows that cover the whole cycle, or group "
            "by whole cycles, such as water years."
        )
        values = np.where(self.is_partial[:, None], np.nan, table.to_numpy())
        return pd.DataFrame(values, table.index, table.columns)

    def _describe_groups(self, is_selected: BoolArray) -> str:
        """Return a clause that names the selected groups and the cycles that they do not span."""
        assert self.index is not None
        return (
            f"{format_values(self.index[is_selected].tolist())} spans under "
            f"{1 - _MAX_MISSING_FRACTION:.0%} of the cycle in {format_values(self.columns)}"
        )


def find_partial_cycles(averaging_set: AveragingSet) -> PartialCycles:
    """Return the groups that miss over a tenth of a cycle that the other groups span."""
    is_partial = np.zeros(averaging_set.aggregation.group_count, dtype=bool)
    if averaging_set.aggregation.group_count == 1:
        return PartialCycles(averaging_set.group_index, is_partial, [])
    model_frame = averaging_set.state.model_frame
    smooths = [smooth for smooth, _ in model_frame.smooths_with_unique_values]
    smooths += model_frame.pooled_smooths
    normalized_columns = set(
        averaging_set.normalization.columns if averaging_set.normalization else []
    )
    cycles = {
        (variable.node, period): variable.label
        for smooth in smooths
        for variable, period in zip(smooth.variables, smooth.periods, strict=True)
        if period and not normalized_columns.intersection(variable.column_names)
    }
    columns = []
    for (node, period), label in cycles.items():
        positions = averaging_set.rows.variable_values[node] / period
        is_short = _flag_short_groups(positions, averaging_set.aggregation.codes)
        if np.ptp(positions) > 1:  # Only the phases reveal a gap inside a group's range.
            is_short |= _flag_short_groups(positions % 1, averaging_set.aggregation.codes)
        if is_short.any():
            is_partial |= is_short
            columns.append(label)
    return PartialCycles(averaging_set.group_index, is_partial, list(dict.fromkeys(columns)))


def _flag_short_groups(positions: FloatArray, codes: IntArray) -> BoolArray:
    """Return which groups miss part of a cycle, if the groups are meant to span it.

    They are if at least half of them do, or all but the first and last. `positions` are in cycles.
    """
    gaps, steps = _measure_gaps(positions, codes)
    spans_cycle = gaps - np.minimum(steps, _MAX_SAMPLING_STEP) <= _MAX_MISSING_FRACTION
    is_interior_complete = len(gaps) > 2 and spans_cycle[1:-1].all()
    if spans_cycle.mean() < 0.5 and not is_interior_complete:
        return np.zeros(len(gaps), dtype=bool)
    # Discrete rows leave a gap even in a complete group, so only the excess is missing.
    typical_gap = np.median(gaps if spans_cycle.mean() > 0.5 else gaps[spans_cycle])
    is_short: BoolArray = ~spans_cycle & (gaps - typical_gap > _MAX_MISSING_FRACTION)
    return is_short


def _measure_gaps(positions: FloatArray, codes: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return each group's unspanned fraction of a cycle, and its median step between positions.

    `positions` are in cycles. If they all lie within one, as days of the year do, a group may
    wrap around its end, and the unspanned part is the largest gap on the circle.
    """
    rows = pd.DataFrame({"code": codes, "position": positions})
    rows = rows.drop_duplicates().sort_values(["code", "position"])
    grouped = rows.groupby("code")["position"]
    steps = grouped.diff().groupby(rows["code"])
    gaps = (1 - (grouped.max() - grouped.min())).clip(lower=0).to_numpy()
    if np.ptp(positions) <= 1:
        gaps = np.fmax(gaps, steps.max().to_numpy())
    return gaps, steps.median().fillna(0).to_numpy()
