"""Computing a table for each group, and stacking the tables in long format."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from ..data import columns
from ..exceptions import ExtrapolationWarning, TobitGAMError, collect_warnings, emit_warning
from ..postestimation.mixture_tables import enable_draw_columns
from ..postestimation.tables import convert_table_to_draws
from ..results import Fit, Posterior
from ..utils.resources import check_memory_limit
from ..utils.typing import BoolArray, IntArray
from ..utils.validation import format_count, format_values
from .execution import GroupKey, TaskOutcome, emit_summary_warning, find_group_indices

# Computes a group's table from its result, its rows of the input table, and optionally `given=`.
GroupTableFunction = Callable[..., pd.DataFrame]


@dataclass(frozen=True)
class GroupTableStacker:
    """Applies a function to each group's result, and concatenates the tables.

    Attributes
    ----------
    by : list of str
        The names of the grouping columns.
    results : mapping
        The result of each group that did not fail.
    history : pandas.DataFrame or None
        The table passed as `given`.
    has_draw_columns : bool
        Whether the tables have one column per posterior draw.
    """

    by: list[str]
    results: Mapping[GroupKey, Fit | Posterior]
    history: pd.DataFrame | None = None
    has_draw_columns: bool = False

    def finalize_output(self, table: pd.DataFrame) -> Any:
        """Return `table`, converted to an array of draws if draws were requested."""
        if not self.has_draw_columns:
            return table
        first_result = next(iter(self.results.values()))
        return convert_table_to_draws(table, first_result._state)

    def build_key_table(self, keys: Iterable[GroupKey]) -> pd.DataFrame:
        """Return a table of the `by` columns, with one row per key."""
        return pd.DataFrame([self._to_key_tuple(key) for key in keys], columns=self.by)

    def stack_tables(
        self,
        compute_table: GroupTableFunction,
        data: pd.DataFrame | None,
        keep_row_index: bool = False,
    ) -> pd.DataFrame:
        """Return the groups' tables concatenated, with the `by` columns first.

        Named index levels become columns, unless `keep_row_index` is true.
        """
        tables = self.compute_tables(compute_table, data)
        if not self.results:
            raise TobitGAMError("Every group failed, so there is no table. See .errors.")
        if not tables:
            raise TobitGAMError(
                "No row is in a group that has a result. The groups with a result are "
                f"{format_values(self.results)}."
            )
        stacked = pd.concat(tables.values()).rename_axis(columns=None)
        if not keep_row_index:
            level_names = [
                name for name in stacked.index.names if name is not None and name not in self.by
            ]
            labels = stacked.index.to_frame(index=False)[level_names]
            stacked = prepend_label_columns(labels, stacked.reset_index(drop=True))
        group_codes = np.repeat(np.arange(len(tables)), [len(table) for table in tables.values()])
        key_table = self.build_key_table(tables).take(group_codes).set_axis(stacked.index)
        return prepend_label_columns(key_table, stacked)

    def compute_tables(
        self, compute_table: GroupTableFunction, data: pd.DataFrame | None
    ) -> dict[GroupKey, pd.DataFrame]:
        """Return each group's table. Failures give a warning, or raise if every group fails."""
        outcomes = {}
        row_count = 0
        histories = {} if self.history is None else self.split_by_group(self.history)
        for key, rows in self.split_by_group(data).items():
            options = {"given": histories[key]} if key in histories else {}
            with collect_warnings() as warnings:
                try:
                    result = self._prepare_result(key)
                    table = compute_table(result, rows, **options)
                except TobitGAMError as error:
                    outcomes[key] = TaskOutcome(error=error)
                    continue
            if self.has_draw_columns:
                table = _rotate_draw_columns(table, result, key)
                row_count += len(table)
                check_memory_limit(row_count, table.shape[1])
            if "extrapolated" in table:
                # The column makes these warnings redundant.
                warnings[:] = [w for w in warnings if not isinstance(w, ExtrapolationWarning)]
            outcomes[key] = TaskOutcome(value=table, warnings=warnings)
        errors = [outcome.error for outcome in outcomes.values() if outcome.error]
        if errors and len(errors) == len(outcomes):
            raise errors[0]
        advice = "A group that failed has no estimates here." if errors else ""
        emit_summary_warning(outcomes, advice)
        return {key: outcome.value for key, outcome in outcomes.items() if not outcome.error}

    def split_by_group(self, data: pd.DataFrame | None) -> dict[GroupKey, pd.DataFrame | None]:
        """Return the rows of `data` for each group that has any, and warn of unmatched rows.

        Rows are matched on the `by` columns in `data`. With none, each group gets all of `data`.
        """
        names = [] if data is None else [name for name in self.by if _has_key_column(data, name)]
        if data is None or not names:
            return dict.fromkeys(self.results, data)
        key_indices = [self.by.index(name) for name in names]
        subkeys = {
            key: tuple(self._to_key_tuple(key)[i] for i in key_indices) for key in self.results
        }
        known_subkeys = set(subkeys.values())
        matchers = [
            _build_key_matcher({subkey[i] for subkey in subkeys.values()})
            for i in range(len(names))
        ]
        rows: dict[tuple[Any, ...], IntArray] = {}
        unmatched_keys = []
        for raw_key, indices in find_group_indices(data, names).items():
            subkey = tuple(match(value) for match, value in zip(matchers, raw_key, strict=True))
            if subkey in known_subkeys:
                rows[subkey] = np.union1d(rows[subkey], indices) if subkey in rows else indices
            else:
                unmatched_keys.append(", ".join(map(str, raw_key)))
        unmatched_count = len(data) - sum(map(len, rows.values()))
        if unmatched_count:
            emit_warning(
                f"No result matches the {' and '.join(names)} of "
                f"{format_count(unmatched_count, 'row')} "
                f"({format_values(unmatched_keys) or 'missing'}), so there is no estimate there."
            )
        return {key: data.take(rows[subkey]) for key, subkey in subkeys.items() if subkey in rows}

    def _prepare_result(self, key: GroupKey) -> Fit | Posterior:
        """Return a group's result, whose tables have draw columns if draws were requested."""
        if not self.has_draw_columns:
            return self.results[key]
        result = self.results[key]
        return type(result)(enable_draw_columns(result._state))

    def _to_key_tuple(self, key: Any) -> tuple[Any, ...]:
        """Return `key` as a tuple with one value per `by` column."""
        return key if len(self.by) > 1 else (key,)


def require_column_name_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options`, rejecting per-row arrays, which cannot be split among the groups."""
    for argument in ("by", "within", "weights", "multiply_by"):
        value = options.get(argument)
        if argument == "weights" and value is False:
            continue
        entries = value if type(value) is list else [value]
        if not all(isinstance(entry, str | None) for entry in entries):
            raise TobitGAMError(
                f"For grouped results, {argument}= must name a column. Add it to the table."
            )
    return options


def add_extrapolated_column(
    table: pd.DataFrame, rows: pd.DataFrame | None, is_extrapolated: BoolArray
) -> pd.DataFrame:
    """Return `table` with `extrapolated` true for each average over an extrapolated row."""
    if rows is None or table.index.names == [None] or not is_extrapolated.any():
        return table.assign(extrapolated=is_extrapolated.any())
    keys = [
        columns.resolve_row_values(rows, name, "by").reset_index(drop=True)
        for name in table.index.names
    ]
    grouped = pd.Series(is_extrapolated).groupby(keys, observed=True, dropna=False)
    return table.assign(extrapolated=grouped.any().to_numpy())


def prepend_label_columns(labels: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
    """Return `labels` followed by `values`. A label whose name collides, as "se", gets a "_"."""
    renamed = labels.rename(columns={name: f"{name}_" for name in values.columns})
    return pd.concat([renamed, values], axis=1)


def _rotate_draw_columns(
    table: pd.DataFrame, result: Fit | Posterior, key: GroupKey
) -> pd.DataFrame:
    """Return `table` with its chains and draws rotated by an offset that depends on `key`.

    All groups use the same seeds for parameters and simulated errors, so their draws would
    otherwise be correlated.
    """
    chain_count, draw_count = result._state.draw_shape
    shift = divmod(zlib.crc32(repr(key).encode()), draw_count)
    indices = np.arange(chain_count * draw_count).reshape(chain_count, draw_count)
    sources = np.roll(indices, shift, (0, 1)).ravel().tolist()
    names = [sources[name] if isinstance(name, int) else name for name in table.columns]
    return table[names].set_axis(table.columns, axis=1)


def _has_key_column(data: pd.DataFrame, name: str) -> bool:
    """Return whether `data` has the column `name`."""
    is_present = name in data.index.names or name.casefold() in data.columns.str.casefold()
    if is_present:
        # Reports a name that is an index level, or that differs in letter case.
        columns.read_column(data, name)
    return is_present


def _build_key_matcher(known_keys: set[Any]) -> Callable[[Any], Any]:
    """Return a function that maps a value to its key in `known_keys`, or to None.

    A round trip through a file turns "007" into 7, and a date into text. Such values still match,
    unless two keys have the same normalized form.
    """
    keys_by_normalized: dict[Any, Any] = {}
    for key in known_keys:
        normalized = _normalize_key(key)
        keys_by_normalized[normalized] = None if normalized in keys_by_normalized else key
    return lambda value: (
        value if value in known_keys else keys_by_normalized.get(_normalize_key(value))
    )


def _normalize_key(key: Any) -> Any:
    """Return `key` as an integer or a datetime if it parses as one, and otherwise as text."""
    text = str(key)
    if text.isdecimal():
        return int(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return text
