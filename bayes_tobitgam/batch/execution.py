"""Splitting a table into groups, and running one task per group with failures isolated."""

import sys
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from numbers import Integral
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd

from ..data import columns
from ..exceptions import FitError, TobitGAMError, TobitGAMWarning, collect_warnings, emit_warning
from ..utils.typing import IntArray
from ..utils.validation import format_count, format_value

# The value of the single `by` column, or a tuple of the values of several.
GroupKey = Hashable

# If this many groups have crashed a worker and none has finished, the next crash aborts the run.
_MAX_INITIAL_CRASHES = 2


@dataclass(frozen=True)
class TaskOutcome:
    """The return value or the error of one group's task, and the warnings that it emitted."""

    value: Any = None
    error: TobitGAMError | None = None
    warnings: list[TobitGAMWarning] = field(default_factory=list)


def validate_group_columns(by: Any) -> list[str]:
    """Return the distinct column names in `by`, stripped of whitespace."""
    names = list(by) if isinstance(by, list | tuple) else [by]
    if not names or not all(isinstance(name, str) for name in names):
        raise TobitGAMError(
            f"by= must be the name of a column, or a list of names; got {format_value(by)}. Add a "
            "computed key to the data first."
        )
    return list(dict.fromkeys(name.strip() for name in names))


def validate_n_jobs(n_jobs: Any) -> int | None:
    """Return `n_jobs` as a non-zero integer, or None for joblib's default."""
    if n_jobs is None:
        return None
    if isinstance(n_jobs, Integral) and not isinstance(n_jobs, bool) and n_jobs != 0:
        return int(n_jobs)
    raise TobitGAMError(
        "n_jobs= must be a number of workers, or -1 for one on each core; got "
        f"{format_value(n_jobs)}."
    )


def find_group_indices(data: pd.DataFrame, names: Sequence[str]) -> dict[tuple[Any, ...], IntArray]:
    """Return each group's row indices, sorted by key. Rows with a missing key are excluded."""
    encoded_columns = (_encode_key_column(columns.read_column(data, name)) for name in names)
    codes, labels = zip(*encoded_columns, strict=True)
    order = np.lexsort(codes[::-1])
    order = order[np.min(codes, axis=0)[order] >= 0]
    sorted_codes = np.column_stack(codes)[order]
    group_starts = np.flatnonzero(np.diff(sorted_codes, axis=0, prepend=-1).any(axis=1))
    keys = [tuple(map(getitem, labels, row)) for row in sorted_codes[group_starts]]
    return dict(zip(keys, np.split(order, group_starts)[1:], strict=True))


def _encode_key_column(series: pd.Series) -> tuple[IntArray, list[Any]]:
    """Return each row's integer code (negative if missing), and the label of each code.

    Text and numbers are normalized like factor levels. Other types, such as dates, are unchanged.
    """
    codes, levels = columns.encode_levels(series)
    unique_codes, first_indices = np.unique(codes, return_index=True)
    labels: list[Any] = list(levels)
    for code, cell in zip(unique_codes, series.iloc[first_indices].tolist(), strict=True):
        if code >= 0 and not isinstance(cell, str | int | float | np.generic):
            labels[code] = cell
    return codes, labels


def run_group_tasks(
    function: Callable[[Any], Any],
    input_factories: Mapping[GroupKey, Callable[[], Any]],
    n_jobs: int | None,
    progress_label: str | None,
) -> dict[GroupKey, TaskOutcome]:
    """Return the outcome of calling `function` on each group's input, through joblib.

    Each input is built only when its task is dispatched. A progress bar is shown unless
    `progress_label` is None.
    """
    from joblib import Parallel, delayed
    from tqdm import tqdm

    keys = list(input_factories)
    factories = list(input_factories.values())
    outcomes: dict[int, TaskOutcome] = {}
    pending_batches = [list(range(len(keys)))]
    crash_count = 0
    with tqdm(
        total=len(keys), desc=progress_label, unit="group", disable=progress_label is None
    ) as progress_bar:
        while pending_batches:
            batch = pending_batches.pop()
            # Wrapped in a tuple, an input is sent with its task. Dask would otherwise scatter it
            # to one worker in advance, and lose it if that worker crashed.
            tasks = (delayed(_run_task)((index, function, factories[index]())) for index in batch)
            try:
                pool = Parallel(n_jobs, return_as=_select_return_type(), max_nbytes=None)
                for index, outcome in pool(tasks):
                    outcomes[index] = outcome
                    progress_bar.update()
            except _get_worker_crash_types() as crash:
                # Bisect the unfinished tasks to isolate the group that crashes its worker.
                unfinished = [index for index in batch if index not in outcomes]
                if len(batch) > 1:
                    halves = (unfinished[1::2], unfinished[::2])
                    pending_batches += [half for half in halves if half]
                    continue
                if crash_count == len(outcomes) == _MAX_INITIAL_CRASHES:
                    raise FitError(
                        "The worker process crashed on every group so far. Try n_jobs=1."
                    ) from crash
                error = FitError(
                    "The worker process crashed on this group, possibly because it ran out of "
                    "memory. Fit the group separately."
                )
                outcomes[batch[0]] = TaskOutcome(error=error)
                crash_count += 1
                progress_bar.update()
    return {key: outcomes[index] for index, key in enumerate(keys)}


def _run_task(task: tuple[int, Callable[[Any], Any], Any]) -> tuple[int, TaskOutcome]:
    """Run an (index, function, argument) task, and return its index and outcome."""
    index, function, argument = task
    return index, _capture_outcome(function, argument)


def _capture_outcome(function: Callable[[Any], Any], argument: Any) -> TaskOutcome:
    """Return the value or error of ``function(argument)``, with its warnings."""
    with collect_warnings() as warnings:
        try:
            return TaskOutcome(value=function(argument), warnings=warnings)
        except TobitGAMError as error:
            # A copy has no traceback, so it does not keep the failed task's arrays alive.
            return TaskOutcome(error=type(error)(*error.args), warnings=warnings)
        except Exception as error:
            wrapped_error = FitError(f"{type(error).__name__}: {error}")
            wrapped_error.add_note(traceback.format_exc())
            return TaskOutcome(error=wrapped_error, warnings=warnings)


def _select_return_type() -> str:
    """Return joblib's `return_as`: a generator, unless the active backend cannot stream results."""
    from joblib import parallel

    backend, _ = parallel.get_active_backend()
    if backend.supports_return_generator or isinstance(backend, parallel.SequentialBackend):
        return "generator_unordered"
    return "list"


def _get_worker_crash_types() -> tuple[type[BaseException], ...]:
    """Return the exception types that signal a crashed worker.

    Dask retries a lost task, and raises `KilledWorker` only if it crashes workers repeatedly.
    """
    distributed = sys.modules.get("distributed")
    return (BrokenExecutor, distributed.KilledWorker) if distributed else (BrokenExecutor,)


def emit_summary_warning(outcomes: Mapping[GroupKey, TaskOutcome], advice: str) -> None:
    """Emit one warning that counts the groups that failed or warned, with an example of each."""
    errors = {key: str(outcome.error) for key, outcome in outcomes.items() if outcome.error}
    warnings = {
        key: str(outcome.warnings[0]) for key, outcome in outcomes.items() if outcome.warnings
    }
    lines = []
    for description, messages in (("failed", errors), ("gave a warning", warnings)):
        if messages:
            first_key, first_message = next(iter(messages.items()))
            lines.append(
                f"{len(messages):,} of {format_count(len(outcomes), 'group')} {description}, "
                f"such as {format_value(first_key)}: {first_message}"
            )
    if lines:
        emit_warning("\n".join([*lines, advice]).strip())
