"""Parsing and validation of the terms that make rows dependent: re(), lme4's bars, and ar()."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from ...exceptions import DataError, FormulaError, emit_warning
from ...formula.algebra import TermProduct, expand_terms, split_intercept
from ...formula.expressions import find_expression_columns
from ...formula.syntax import FormulaNode, parse_call_options
from ...model.bounds import ResponseBounds
from ...model.covariance import TimeSeriesIndex
from ...utils.typing import BoolArray, FloatArray
from ...utils.validation import format_count, format_value
from ..variables import Variable, build_group_node

# Of the exact rows. Fewer duplicates than this can arise by chance and are harmless.
_MAX_HARMLESS_DUPLICATE_FRACTION = 0.005
# Of the pairs of rows at one time. Above it, too few pairs differ to estimate the noise.
_MAX_TIED_PAIR_FRACTION = 0.8


@dataclass(frozen=True)
class RandomEffectTerm:
    """A random intercept and `slopes` for each level of the grouping variable `group`.

    `is_correlated` is false for lme4's `||`. `is_re_call` is true if it was written as re().
    """

    group: FormulaNode
    has_intercept: bool = True
    slopes: tuple[TermProduct, ...] = ()
    is_correlated: bool = True
    is_re_call: bool = False


@dataclass(frozen=True)
class ARTerm:
    """A continuous-time AR(1) error term in `time`, with a series for each group of `by`."""

    time: FormulaNode
    by: FormulaNode | None = None

    @property
    def nodes(self) -> list[FormulaNode]:
        """The variables that the term reads."""
        return [self.time] if self.by is None else [self.time, self.by]

    def __str__(self) -> str:
        """Return the term as a formula writes it."""
        if self.by is None:
            return f"ar({self.time})"
        return f"ar({self.time}, by={self.by.arguments[0]})"


def parse_re_call(call: FormulaNode) -> RandomEffectTerm:
    """Return the random intercept term for re(g)."""
    parse_call_options(call, 1, "re(patient), with one grouping column")
    if call.arguments[0].kind != "name":
        raise FormulaError(
            f"{format_value(call)} must name one column. For nested groups, write "
            "(1 | school/class)."
        )
    return RandomEffectTerm(call, is_re_call=True)


def parse_bar_term(node: FormulaNode) -> list[RandomEffectTerm]:
    """Return a term for each grouping in `(effects | groups)`, where a/b means a and a:b."""
    effects, groups = node.arguments
    effects, has_intercept = split_intercept(effects)
    slopes = tuple(product for product in expand_terms(effects) if product)
    if not slopes and not has_intercept:
        raise FormulaError(f"{node} has no effect in it. Write (1 | g), or (0 + x | g).")
    return [
        RandomEffectTerm(
            group=parse_grouping(node, product),
            has_intercept=has_intercept,
            slopes=slopes,
            is_correlated=node.value == "|",
        )
        for product in expand_terms(groups)
    ]


def parse_ar_call(call: FormulaNode) -> ARTerm:
    """Return the term for ar(time) or ar(time, by=g)."""
    by = parse_call_options(call, 1, "ar(date), or ar(date, by=site)", "by").get("by")
    time = call.arguments[0]
    if not find_expression_columns(time):
        raise FormulaError(f"{call} needs a column of times, as in ar(date). It takes no order.")
    if by is None:
        return ARTerm(time)
    return ARTerm(time, parse_grouping(call, sum(expand_terms(by), ())))


def parse_grouping(term: FormulaNode, product: TermProduct) -> FormulaNode:
    """Return the node that groups by the columns in `product`. Error messages quote `term`."""
    if not product or any(node.kind != "name" for node in product):
        raise FormulaError(
            f"In {term}, the groups must be a column, or columns joined as a:b. Write its name "
            "without quotes or C()."
        )
    interaction = reduce(
        lambda left, right: FormulaNode("operator", ":", (left, right)), dict.fromkeys(product)
    )
    return build_group_node(interaction)


def validate_ar_series(
    term: ARTerm, time: Variable, series: TimeSeriesIndex, bounds: ResponseBounds
) -> None:
    """Raise DataError if the times are a factor or never vary, or if the rows have weights."""
    if time.kind == "factor":
        raise DataError(
            f"In {term}, {time.label} must contain numbers or dates. Convert it; or for rows that "
            f"are correlated within its levels, write (1 | {time.node})."
        )
    if bounds.weights is not None:
        raise DataError(
            f"{term} cannot be combined with weights=, since identical rows at one time imply zero "
            "noise variance. Use one row per observation, or remove ar()."
        )
    if np.isnan(series.typical_gap):
        raise DataError(
            f"In {term}, no series has two different times, so there is no correlation in time to "
            "estimate. Check the columns, or remove the term."
        )


def find_duplicate_ar_rows(
    term: ARTerm, series: TimeSeriesIndex, bounds: ResponseBounds
) -> BoolArray:
    """Return the mask of rows to drop because they repeat an earlier row's time and value.

    No row is dropped if the duplicates are rare or are explained by rounding.
    """
    is_duplicate = series.find_duplicate_rows(bounds)
    duplicate_count = is_duplicate.sum()
    exact_count = bounds.is_exact.sum()
    if duplicate_count < max(2, _MAX_HARMLESS_DUPLICATE_FRACTION * exact_count):
        return np.zeros_like(is_duplicate)
    if _are_ties_from_rounding(series[bounds.is_exact], bounds.lo[bounds.is_exact]):
        return np.zeros_like(is_duplicate)
    if 2 * duplicate_count >= exact_count:
        raise DataError(
            "Half or more of the uncensored rows are copies of another row's time and value, which "
            f"{term} would treat as samples with no noise. Remove them, as with "
            ".drop_duplicates(). If they are distinct samples with rounded values, pass the "
            "rounding step as resolution=."
        )
    emit_warning(
        f"Dropped {format_count(duplicate_count, 'row')} with the time and value of an earlier "
        f"one, which {term} would treat as samples with no noise. Remove such copies from the "
        "table. If they are distinct samples with rounded values, pass the rounding step as "
        "resolution=."
    )
    return is_duplicate


def _are_ties_from_rounding(series: TimeSeriesIndex, values: FloatArray) -> bool:
    """Return whether rounding, rather than duplication, explains equal values at one time.

    Rounded values lie on a grid: they recur at other times, and the unequal values of one time are
    mostly adjacent grid points. Duplicating rows of continuous values produces neither pattern.
    """
    grid_indices = np.unique(values, return_inverse=True)[1]
    keys = np.column_stack([series.series_codes, series.times, grid_indices])
    # Sorted by series, time and value, with one row for each set of ties.
    unique_keys, tie_sizes = np.unique(keys, axis=0, return_counts=True)
    time_sizes = np.unique(keys[:, :2], axis=0, return_counts=True)[1]
    if tie_sizes @ (tie_sizes - 1) > _MAX_TIED_PAIR_FRACTION * (time_sizes @ (time_sizes - 1)):
        return False
    differences = np.diff(unique_keys, axis=0)
    grid_steps = differences[(differences[:, :2] == 0).all(axis=1), 2]
    time_counts = np.bincount(unique_keys[:, 2].astype(np.intp))
    values_recur = 2 * time_counts[time_counts > 1].sum() > len(unique_keys)
    return bool(values_recur and 2 * (grid_steps == 1).sum() > len(grid_steps))
