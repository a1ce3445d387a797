"""Contrasts between the levels of a factor, with intervals that hold jointly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations
from operator import add
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, eye_array, kron

from ..exceptions import TobitGAMError
from ..fitting.state import FitState
from ..model.aggregation import UncertainEstimate
from ..utils.validation import format_value, format_values, require_choice
from .averages import (
    AveragingOptions,
    ContrastOptions,
    add_draws_for_hurdle_quantile,
    estimate_setting_averages,
)
from .averaging_set import cross_with_groups
from .marginal_effects import find_column_levels
from .mixture_tables import compute_mixture_table
from .predictions import PredictionOptions
from .quantities import LIMIT_DEPENDENT_KINDS
from .requests import build_change_request
from .tables import warn_if_nonfinite

COMPARISON_KINDS = ("mean", "median", "geometric_mean", "latent", *LIMIT_DEPENDENT_KINDS)
_MAX_PAIR_COUNT = 1_000


def compute_level_comparisons(
    state: FitState,
    factor: str,
    pairs: str,
    over: pd.DataFrame | None,
    by: Any,
    contrast: ContrastOptions,
) -> pd.DataFrame:
    """Return the contrast of each pair of levels of `factor`, in each group of `by`."""
    require_choice("pairs", pairs, ("reference", "all"))
    require_choice("kind", contrast.kind, COMPARISON_KINDS)
    levels = _get_factor_levels(state, factor)
    pair_count = len(levels) - 1 if pairs == "reference" else math.comb(len(levels), 2)
    if pair_count > _MAX_PAIR_COUNT:
        raise TobitGAMError(
            f"{factor} has {len(levels):,} levels, which give {pair_count:,} pairs; the limit is "
            f"{_MAX_PAIR_COUNT:,}. Use contrast() for the pairs of interest."
        )
    # The pairs with the base level come first.
    index_pairs = list(combinations(range(len(levels)), 2))[:pair_count]
    contrast = replace(contrast, simultaneous=pair_count > 1 or by is not None)
    compute = partial(
        _compute_comparison_table,
        settings=[{factor: level} for level in levels],
        index_pairs=index_pairs,
        over=over,
        by=by,
        contrast=contrast,
    )
    row_count = len(levels) * len(state.model_frame if over is None else over)
    prediction = PredictionOptions(contrast.kind)
    request = build_change_request(state, compute, row_count, prediction, contrast)
    compared_groups = frozenset(
        variable.node
        for variable in state.model_frame.group_variables
        if factor in variable.column_names
    )
    table = compute_mixture_table(state, replace(request, included_groups=compared_groups))
    warn_if_nonfinite(state, table)
    return table


def _get_factor_levels(state: FitState, factor: object) -> Sequence[Any]:
    """Return the levels of the column `factor`, the base first. Raise if it is not a factor."""
    model_frame = state.model_frame
    names = (name for variable in model_frame.covariates for name in variable.column_names)
    levels_by_name = {
        name: find_column_levels(model_frame, name, include_groups=True)
        for name in dict.fromkeys(names)
    }
    factors = [name for name, levels in levels_by_name.items() if levels]
    if not isinstance(factor, str) or factor not in factors:
        choices = f"Choose {format_values(factors)}, or use" if factors else "It has none, so use"
        raise TobitGAMError(
            f"factor must name a factor of the model; got {format_value(factor)}. {choices} "
            "contrast() to compare two values of a number."
        )
    return levels_by_name[factor]


def _compute_comparison_table(
    state: FitState,
    settings: list[dict[str, Any]],
    index_pairs: list[tuple[int, int]],
    over: pd.DataFrame | None,
    by: Any,
    contrast: ContrastOptions,
) -> pd.DataFrame:
    """Return one component's change from the first to the second setting of each pair."""
    prediction = PredictionOptions(contrast.kind)
    state = add_draws_for_hurdle_quantile(state, prediction)
    averages, group_index = estimate_setting_averages(
        state, settings, over, prediction, AveragingOptions(by), contrast
    )
    identity = eye_array(1 if group_index is None else len(group_index))

    def select_averages(setting_indices: Sequence[int]) -> UncertainEstimate:
        """Return the averages under these settings, by group and then by setting."""
        selectors = np.equal.outer(np.arange(len(settings)), setting_indices).astype(float)
        terms = (
            csr_array(kron(identity, csr_array(selector[:, None]))) @ average.realized
            for selector, average in zip(selectors, averages, strict=True)
        )
        return reduce(add, terms)

    before, after = map(select_averages, zip(*index_pairs, strict=True))
    levels = [level for setting in settings for level in setting.values()]
    operator = "/" if contrast.is_relative else "-"
    labels = [f"{levels[second]} {operator} {levels[first]}" for first, second in index_pairs]
    index = cross_with_groups(group_index, pd.Index(labels, name="comparison"))
    return contrast.compute_table(state, before, after).set_axis(index)
