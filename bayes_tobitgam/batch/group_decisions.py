"""Each group's limits, crossing times, rates and comparisons of levels, in stacked tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import pandas as pd

from ..data.tables import Table
from ..diagnostics.detections import has_few_detections
from ..exceptions import ExtrapolationWarning, collect_warnings, emit_warning
from ..postestimation.extrapolation import flag_extrapolated_rows
from ..results import Fit
from .stacking import GroupTableStacker, prepend_label_columns, require_column_name_options


class GroupDecisionMethods(ABC):
    """Each group's limits, crossing times, rates and comparisons of levels."""

    def compute_limit(self, new: Table | None = None, **options: Any) -> pd.DataFrame:
        """Return each group's one-sided limits, as in `Fit.compute_limit`.

        Parameters
        ----------
        new : table, optional
            The covariates. By default, each group's fitted rows; or one row, with no covariate.
        **options
            Options of `Fit.compute_limit`, which requires `kind`.

        Returns
        -------
        pandas.DataFrame
            The `by` columns, the covariates, `estimate`, `limit` and `extrapolated`.
        """

        def compute_limits(result: Fit, rows: pd.DataFrame | None) -> pd.DataFrame:
            """Return one group's limits, preceded by the covariates."""
            table = result.compute_limit(rows, **options).reset_index(drop=True)
            model_frame = result._state.model_frame
            if not model_frame.covariates:
                return table.assign(extrapolated=False)
            data = model_frame.data if rows is None else rows
            return prepend_label_columns(
                data.filter(model_frame.column_names).reset_index(drop=True),
                table.assign(extrapolated=flag_extrapolated_rows(model_frame, rows)),
            )

        return self._build_stacker({}).stack_tables(compute_limits, self._read_table(new, "new"))

    def find_crossing(self, variable: str, threshold: float, **options: Any) -> pd.DataFrame:
        """Return where each group first crosses `threshold`, as in `Fit.find_crossing`.

        Parameters
        ----------
        variable : str
            The number or date along which to search.
        threshold : float
            In the response's units.
        **options
            Options of `Fit.find_crossing`, which requires `start` and `end`.

        Returns
        -------
        pandas.DataFrame
            The columns that name each crossing, those of `Fit.find_crossing`, and `extrapolated`.
        """
        return self._stack_decisions(Fit.find_crossing, (variable, threshold), options)

    def estimate_rate(self, variable: str, **options: Any) -> pd.DataFrame:
        """Return each group's slope at a point, as in `Fit.estimate_rate`.

        Parameters
        ----------
        variable : str
            The number or date along which the trend runs.
        **options
            Options of `Fit.estimate_rate`, which requires `at`.

        Returns
        -------
        pandas.DataFrame
            The columns that name each rate, those of `Fit.estimate_rate`, and `extrapolated`.
        """
        return self._stack_decisions(Fit.estimate_rate, (variable,), options)

    def compare_levels(self, factor: str, **options: Any) -> pd.DataFrame:
        """Return each group's contrasts between levels, as in `Fit.compare_levels`.

        The intervals hold jointly within each group.

        Parameters
        ----------
        factor : str
            The column whose levels are compared.
        **options
            Options of `Fit.compare_levels`, such as `pairs` and `scale`.

        Returns
        -------
        pandas.DataFrame
            The columns that name each contrast, those of `Fit.compare_levels`, and `extrapolated`.
        """
        return self._stack_decisions(Fit.compare_levels, (factor,), options)

    def _stack_decisions(
        self,
        method: Callable[..., pd.DataFrame],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> pd.DataFrame:
        """Return the stacked tables of `method`, with `over` and `given` split among the groups."""
        over = self._read_table(require_column_name_options(options).pop("over", None), "over")
        stacker = self._build_stacker({"given": options.pop("given", None)})

        def compute_table(result: Fit, rows: pd.DataFrame | None, **history: Any) -> pd.DataFrame:
            """Return one group's table, with `extrapolated` true if any of its rows is."""
            with collect_warnings() as warnings:
                table = method(result, *arguments, over=rows, **options, **history)
            for warning in warnings:
                emit_warning(str(warning), type(warning))
            is_extrapolated = any(isinstance(warning, ExtrapolationWarning) for warning in warnings)
            return table.assign(
                extrapolated=is_extrapolated, few_detections=has_few_detections(result._state)
            )

        return stacker.stack_tables(compute_table, over)

    @abstractmethod
    def _build_stacker(self, options: dict[str, Any]) -> GroupTableStacker:
        """Return a stacker configured by `given` and `draws`, which are popped from `options`."""

    @abstractmethod
    def _read_table(self, table: Table | None, argument_name: str) -> pd.DataFrame | None:
        """Return `table` as a DataFrame, or None if it is None."""
