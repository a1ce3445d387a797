"""Normalization of averages, as for flow in WRTDS.

Each row is paired with every value that the normalized columns take in its stratum. The row that
supplies those values is the pair's donor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import read_column, resolve_column_name
from ..design.variables import VariableValues
from ..exceptions import TobitGAMError
from ..fitting.state import FitState
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import format_values
from .normalized_columns import NormalizedColumns
from .predictions import PredictionRows

MAX_NORMALIZATION_PAIRS = 50_000_000
_PAIRS_PER_CHUNK = 400_000


@dataclass(frozen=True)
class NormalizationPairs:
    """Every pair of a row and a donor in its stratum.

    Attributes
    ----------
    columns
        The names of the normalized columns.
    donor_indices
        One row for each distinct value of `columns` in each stratum, sorted by stratum.
    donor_weights
        The relative frequency of each donor's values in its stratum.
    donor_starts, donor_counts
        For each row, the start and length of its stratum's range in `donor_indices`.
    has_normalized_multipliers, has_normalized_limits
        Whether `multiply_by`, and the threshold or limits, come from the donor.
    """

    state: FitState
    rows: PredictionRows
    columns: list[str]
    donor_indices: IntArray
    donor_weights: FloatArray
    donor_starts: IntArray
    donor_counts: IntArray
    has_normalized_multipliers: bool
    has_normalized_limits: bool

    @classmethod
    def from_strata(
        cls,
        state: FitState,
        rows: PredictionRows,
        normalized_columns: NormalizedColumns,
        strata: IntArray,
        frequencies: FloatArray,
    ) -> "NormalizationPairs":
        """Return the pairs within `strata`. `frequencies` weight the rows as donors."""
        names = normalized_columns.names
        keys = [strata, *(read_column(rows.data, name).reset_index(drop=True) for name in names)]
        codes = pd.Series(strata).groupby(keys, observed=True, dropna=False).ngroup().to_numpy()
        _, donor_indices = np.unique(codes, return_index=True)
        donor_strata = strata[donor_indices]
        stratum_weights = np.bincount(strata, frequencies).clip(1e-300)
        stratum_sizes = np.bincount(donor_strata)
        donor_counts = stratum_sizes[strata]
        pair_count = int(donor_counts.sum())
        if pair_count > MAX_NORMALIZATION_PAIRS:
            raise TobitGAMError(
                f"Normalizing would take {pair_count:,} predictions; the limit is "
                f"{MAX_NORMALIZATION_PAIRS:,}. Pass a column as within= to resample within its "
                f"strata (such as the day of the year), or round {format_values(names)} to fewer "
                "distinct values."
            )
        return cls(
            state=state,
            rows=rows,
            columns=names,
            donor_indices=donor_indices,
            donor_weights=np.bincount(codes, frequencies) / stratum_weights[donor_strata],
            donor_starts=(np.cumsum(stratum_sizes) - stratum_sizes)[strata],
            donor_counts=donor_counts,
            has_normalized_multipliers=normalized_columns.has_normalized_multipliers,
            has_normalized_limits=normalized_columns.has_normalized_limits,
        )

    def is_normalized_column(self, name: Any) -> bool:
        """Return whether `name` is the name of a normalized column."""
        return isinstance(name, str) and resolve_column_name(self.rows.data, name) in self.columns

    def reweight_donors(self, weights: FloatArray) -> tuple["NormalizationPairs", FloatArray]:
        """Return the pairs with donors reweighted, and each row's stratum mean of `weights`."""
        stratum_starts = np.unique(self.donor_starts)
        donor_weights = self.donor_weights * weights[self.donor_indices]
        stratum_sizes = np.diff(stratum_starts, append=len(donor_weights))
        mean_weights = np.repeat(np.add.reduceat(donor_weights, stratum_starts), stratum_sizes)
        pairs = replace(self, donor_weights=donor_weights / mean_weights.clip(1e-300))
        return pairs, mean_weights[self.donor_starts]

    def iter_pair_chunks(self) -> Iterator[tuple[IntArray, IntArray, FloatArray]]:
        """Yield the row indices, donor indices and weights of each chunk of pairs."""
        row_ends = np.cumsum(self.donor_counts)
        pair_count = row_ends[-1]
        edges = np.linspace(0, pair_count, 2 + pair_count // _PAIRS_PER_CHUNK).astype(np.intp)
        for pair_indices in map(np.arange, edges[:-1], edges[1:]):
            row_indices = np.searchsorted(row_ends, pair_indices, "right")
            offsets = self.donor_starts + self.donor_counts - row_ends
            positions = offsets[row_indices] + pair_indices
            yield row_indices, self.donor_indices[positions], self.donor_weights[positions]

    def build_variable_values(
        self, row_indices: IntArray, donor_indices: IntArray
    ) -> VariableValues:
        """Return the model's variables for each pair of a row and a donor."""
        variable_values = {}
        for variable in self.state.model_frame.covariates:
            source_rows = {
                name: donor_indices if name in self.columns else row_indices
                for name in variable.column_names
            }
            if len({name in self.columns for name in source_rows}) > 1:
                # The variable combines columns of the row and of the donor, so it is recomputed.
                data = {
                    name: self.rows.data[name].array[indices]
                    for name, indices in source_rows.items()
                }
                variable_values[variable.node] = variable.encode_values(pd.DataFrame(data))
            else:
                indices = next(iter(source_rows.values()), row_indices)
                variable_values[variable.node] = self.rows.variable_values[variable.node][indices]
        return variable_values
