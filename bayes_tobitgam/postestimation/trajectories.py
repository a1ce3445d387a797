"""Average predictions along one covariate, with its cycles averaged out.

Rates and crossing times are both functions of such a trajectory.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..data.tables import Table
from ..design.model_frame import ModelFrame
from ..design.variables import Variable, VariableValues
from ..exceptions import DataError, ExtrapolationWarning, TobitGAMError, emit_warning
from ..fitting.state import FitState
from ..formula.syntax import FormulaNode
from ..model.aggregation import Aggregation
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import format_value, format_values
from .averaging_set import AveragingSet
from .conditional_predictions import condition_on_given_rows
from .cycle_phases import choose_phase_count, encode_phases, find_cyclic_columns, has_noncyclic_term
from .extrapolation import flag_extrapolation_by_term
from .predictions import PredictionRows, build_prediction_predictor

# In a group with more distinct rows than this, each row takes only some of the phases.
_MAX_ROWS_AT_ALL_PHASES = 24
_REDUCED_PHASE_COUNT = 3  # A divisor of every phase count.


@dataclass(frozen=True)
class Trajectory:
    """The rows whose average prediction is followed along `variable`, in any component.

    Attributes
    ----------
    variable
        The column that varies, as a number or a time.
    data
        The distinct rows, each repeated for its phases.
    aggregation, group_index
        The rows' groups and weights, and the groups' labels (None without `by`).
    cyclic_columns, phase_indices, phase_count
        The columns whose cycles are averaged out, each row's phase, and the number of phases.
    given
        The rows on which the predictions are conditional, if any.
    """

    variable: Variable
    data: pd.DataFrame
    aggregation: Aggregation
    group_index: pd.Index | None
    cyclic_columns: set[str]
    phase_indices: IntArray
    phase_count: int
    given: Table | None

    @classmethod
    def from_arguments(
        cls, state: FitState, name: str, over: Table | None, by: Any, given: Table | None
    ) -> "Trajectory":
        """Return the trajectory along the column `name`.

        `over` defaults to `given`, and otherwise to the fitted rows. It need not have that column,
        or a column that is only cyclic, whose cycle is then averaged out too.
        """
        model_frame = state.model_frame
        variable = _find_trend_variable(model_frame, name)
        data = model_frame.data
        if over is not None:
            data = model_frame.read_new_table(over, "over")
        elif given is not None:
            data = model_frame.read_new_table(given, "given")
        cyclic_columns = {
            column
            for column in find_cyclic_columns(model_frame)
            if column == name or not (column in data or has_noncyclic_term(model_frame, column))
        }
        placeholders = {key: model_frame.data[key].iloc[0] for key in {name, *cyclic_columns}}
        rows = PredictionRows.from_table(
            state,
            data.assign(**placeholders),
            "include",
            is_training_data=data is model_frame.data,
            check_range=False,
        ).require_complete_rows()
        averaging_set = AveragingSet.from_rows(state, replace(rows, data=data), by)
        variables = model_frame.covariates if given is None else model_frame.variables.values()
        key_columns = {column for other in variables for column in other.column_names}
        row_indices, aggregation = _merge_duplicate_rows(
            rows.data.filter(sorted(key_columns)), averaging_set.aggregation
        )
        phase_indices = np.zeros(len(row_indices), np.intp)
        phase_count = choose_phase_count(state, cyclic_columns, rows.variable_values)
        if cyclic_columns:
            repeats, phase_indices = _assign_phases(aggregation.codes, phase_count)
            row_indices = row_indices[repeats]
            aggregation = aggregation.select_rows(repeats)
            aggregation = aggregation.scale_weights(1 / np.bincount(repeats)[repeats])
        model_columns = [column for column in model_frame.column_names if column in rows.data]
        return cls(
            variable=variable,
            data=rows.data[model_columns].iloc[row_indices],
            aggregation=aggregation,
            group_index=averaging_set.group_index,
            cyclic_columns=cyclic_columns,
            phase_indices=phase_indices,
            phase_count=phase_count,
            given=given,
        )

    def encode_points(self, points: Any, argument: str) -> FloatArray:
        """Return `points`, a number or date or a list of them, encoded as `variable` is."""
        name = self.variable.node.value
        is_time = self.variable.kind == "time"
        values = list(points) if pd.api.types.is_list_like(points) else [points]
        error = TobitGAMError(
            f"{argument}= must be {'a date' if is_time else 'a finite number'}, as "
            f"{format_value(name)} is; got {format_value(points)}."
        )
        if not values or any(isinstance(value, Real) == is_time for value in values):
            raise error
        try:
            encoded = self.variable.encode_values(pd.DataFrame({name: values}))
        except DataError as cause:
            raise error from cause
        if not np.isfinite(encoded).all():
            raise error
        return encoded

    def get_fitted_range(self, state: FitState) -> tuple[float, float]:
        """Return the smallest and largest encoded values of `variable` in the fitted rows."""
        values = self.variable.encode_values(state.model_frame.data)
        return float(values.min()), float(values.max())

    def build_averaging_set(
        self, state: FitState, points: FloatArray, ar_points: FloatArray | None = None
    ) -> AveragingSet:
        """Return the rows at each of `points`, with an average for each group and point, in order.

        With `given`, the AR term is evaluated at `ar_points`, which default to `points`.
        """
        data, variable_values = self._encode_rows(state.model_frame, points)
        predictor = build_prediction_predictor(state, variable_values, len(data), "include")
        errors = None
        if self.given is not None:
            ar_data = data if ar_points is None else self._repeat_rows(ar_points)
            predictor, errors = condition_on_given_rows(state, [ar_data], predictor, self.given)
        rows = PredictionRows(
            data=data,
            is_complete=np.ones(len(data), dtype=bool),
            variable_values=variable_values,
            linear_predictor=predictor,
            is_training_data=False,
            random="include",
            conditional_errors=errors,
        )
        point_count = len(points)
        codes = self.aggregation.codes * point_count + np.arange(point_count)[:, None]
        aggregation = Aggregation(
            codes.ravel(),
            np.tile(self.aggregation.weights, point_count),
            self.aggregation.group_count * point_count,
        )
        return AveragingSet(state, rows, aggregation, None)

    def warn_if_extrapolating(self, state: FitState, points: FloatArray) -> None:
        """Emit an `ExtrapolationWarning` if a term leaves its fitted range at one of `points`."""
        model_frame = state.model_frame
        masks = flag_extrapolation_by_term(model_frame, *self._encode_rows(model_frame, points))
        labels = [label for label, mask in masks.items() if mask.any()]
        if labels:
            emit_warning(
                f"Extrapolating beyond the fitted range: {', '.join(labels)}. There a term is "
                "extended as a straight line, which the data cannot confirm.",
                ExtrapolationWarning,
            )

    def _repeat_rows(self, points: FloatArray) -> pd.DataFrame:
        """Return `data` once for each of `points`, with `variable` set to it."""
        row_count = len(self.data)
        data = self.data.iloc[np.tile(np.arange(row_count), len(points))].reset_index(drop=True)
        values = self.variable.decode_values(points).repeat(row_count)
        return data.assign(**{self.variable.node.value: values})

    def _encode_rows(
        self, model_frame: ModelFrame, points: FloatArray
    ) -> tuple[pd.DataFrame, VariableValues]:
        """Return the rows at `points` and their encoded values, with each cycle at its phase."""
        data = self._repeat_rows(points)
        phase_indices = np.tile(self.phase_indices, len(points))
        phases = encode_phases(model_frame, self.cyclic_columns, phase_indices, self.phase_count)
        return data, model_frame.encode_new_data(data) | phases


def _find_trend_variable(model_frame: ModelFrame, name: object) -> Variable:
    """Return the column `name` as a variable. Raise unless the model has a trend in it."""
    trend_columns = [
        column
        for column in model_frame.column_names
        if has_noncyclic_term(model_frame, column) and _is_continuous(model_frame, column)
    ]
    if not isinstance(name, str) or name not in trend_columns:
        choices = f"Choose {format_values(trend_columns)}" if trend_columns else "Add such a term"
        raise TobitGAMError(
            "variable must name a number or a date in which the model has a trend, and not only "
            f"a cycle or levels; got {format_value(name)}. {choices}."
        )
    node = FormulaNode("name", name)
    return model_frame.variables.get(node, Variable(node, "number"))


def _is_continuous(model_frame: ModelFrame, column: str) -> bool:
    """Return whether the model can be evaluated between the fitted values of `column`."""
    dtype = model_frame.data[column].dtype
    variables = [variable for variable in model_frame.covariates if column in variable.column_names]
    if any(
        variable.kind == "factor" and variable.expression.kind == "name" for variable in variables
    ):
        return False
    is_named = any(variable.node.kind == "name" for variable in variables)
    return is_named or pd.api.types.is_numeric_dtype(dtype)


def _merge_duplicate_rows(
    keys: pd.DataFrame, aggregation: Aggregation
) -> tuple[IntArray, Aggregation]:
    """Return the indices of each group's distinct rows of `keys`, with their summed weights."""
    codes = [pd.factorize(keys[name])[0] for name in keys]
    _, row_indices, inverse = np.unique(
        np.column_stack([aggregation.codes, *codes]), axis=0, return_index=True, return_inverse=True
    )
    weights = np.bincount(inverse.ravel(), aggregation.weights)
    return row_indices, replace(aggregation.select_rows(row_indices), weights=weights)


def _assign_phases(group_codes: IntArray, phase_count: int) -> tuple[IntArray, IntArray]:
    """Return each row's index once for each of its evenly spaced phases, and those phases."""
    row_count = len(group_codes)
    is_large = np.bincount(group_codes)[group_codes] > _MAX_ROWS_AT_ALL_PHASES
    strides = np.where(is_large, phase_count // _REDUCED_PHASE_COUNT, 1)
    # Consecutive rows start at consecutive phases, so that a group has them all.
    offsets = np.arange(phase_count) - np.arange(row_count)[:, None]
    row_indices, phase_indices = np.nonzero(offsets % strides[:, None] == 0)
    return row_indices, phase_indices
