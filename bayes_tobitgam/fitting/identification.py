"""Checks that the posterior under flat priors is proper, and descriptions of sets of rows.

If a set of rows has a separate sigma, the posterior can be improper in two ways. With m uncensored
rows, and p coefficients of the mean that only those rows identify, the density of log sigma decays
as sigma**(p - m). It is therefore proper only if m > p, and those coefficients have a posterior
mean only if m > p + 1. And if the mean can fit the rows exactly, the density does not decay at all
as sigma approaches zero.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..design.matrix import Design
from ..design.model_frame import ModelFrame
from ..design.terms.linear import LinearBlock
from ..design.terms.smooth import SmoothBlock
from ..design.variables import Variable
from ..exceptions import FitError
from ..model.bounds import ResponseBounds
from ..model.predictors import SIGMA_PREDICTOR
from ..utils.lazy_matrix import compute_gram_matrices, get_matrix_rows
from ..utils.typing import BoolArray, FloatArray, IntArray
from ..utils.validation import format_count, format_value
from .state import FitState

_RANK_TOLERANCE = 1e-10  # Relative to a Gram matrix's largest eigenvalue.


def require_proper_posterior(state: FitState, uncensored_count: int) -> None:
    """Raise `FitError` if flat priors give a posterior that is improper or lacks moments."""
    if not state.prior.is_flat:
        return
    design = state.design
    coefficient_count = design.layout.dense_coefficients.stop
    required_count = coefficient_count + 3
    if uncensored_count < required_count:
        kappa_remedy = ", a smaller kappa" if design.smooths else ""
        raise FitError(
            f"With {uncensored_count} uncensored rows and {coefficient_count} coefficients, the "
            "posterior under flat priors is improper or has no variance; it needs at least "
            f'{required_count} such rows. Use prior="smooth"{kappa_remedy} or fewer terms.'
        )
    if cause := describe_unidentified_sigma(state.model_frame, design):
        raise FitError(
            f"The posterior under flat priors is improper or has no mean: {cause}. "
            'Use prior="smooth", or a simpler formula for sigma, as by merging levels.'
        )


def describe_unidentified_sigma(model_frame: ModelFrame, design: Design) -> str | None:
    """Return a clause naming a level or range where sigma is not identified, or else None."""
    if not design.layout.log_sigma_count:
        return None
    x = model_frame.build_censored_data(design).x
    bounds = model_frame.bounds
    mean_count = design.layout.mean_count
    for description, is_in_group in _iter_sigma_groups(model_frame, design):
        codes = np.where(bounds.is_uncensored, is_in_group, -1)
        grams = compute_gram_matrices(x, codes, 2, last_column=np.zeros(len(is_in_group)))
        other_gram, group_gram = grams[:, :mean_count, :mean_count]
        # The number of the mean's coefficients that only this group identifies.
        exclusive_rank = _compute_rank(group_gram + other_gram) - _compute_rank(other_gram)
        required_count = max(exclusive_rank, 1) + 2
        is_uncensored_in_group = is_in_group & bounds.is_uncensored
        clause = (
            f"sigma is not identified for the rows with {description}, which have "
            f"{format_count(is_uncensored_in_group.sum(), 'uncensored value')}"
        )
        if bounds.row_weights @ is_uncensored_in_group < required_count:
            return f"{clause} (at least {required_count} are required)"
        # Distinct values that outnumber the coefficients cannot all be fitted exactly.
        if len(np.unique(bounds.lo[is_uncensored_in_group])) <= _compute_rank(group_gram):
            group_x = get_matrix_rows(x, np.flatnonzero(is_in_group))[:, :mean_count]
            if _has_perfect_fit(group_x, bounds[is_in_group]):
                return f"{clause} that the mean can fit exactly"
    return None


def describe_covariate_range(
    block: SmoothBlock, model_frame: ModelFrame, rows: BoolArray | IntArray
) -> str:
    """Return the range of a smooth's covariates over `rows`, as in "x between 0 and 1"."""
    ranges = []
    for variable in block.smooth.variables:
        values = model_frame.variable_values[variable.node][rows]
        minimum, maximum = variable.decode_values(np.array([values.min(), values.max()]))
        start = _format_endpoint(minimum)
        if minimum == maximum:
            ranges.append(f"{variable.label} equal to {start}")
        else:
            ranges.append(f"{variable.label} between {start} and {_format_endpoint(maximum)}")
    return ", and ".join(ranges)


def find_factor_cells(block: LinearBlock, model_frame: ModelFrame) -> tuple[list[str], IntArray]:
    """Return the labels of a term's levels or interaction cells, and each row's index among them.

    Both are empty if the term has no factor or binary covariate.
    """
    factors = [variable for variable in block.variables if _is_discrete(variable, model_frame)]
    if not factors:
        return [], np.empty(0, np.intp)
    values = np.column_stack([model_frame.variable_values[factor.node] for factor in factors])
    cells, cell_codes = np.unique(values, axis=0, return_inverse=True)
    return [_format_cell(factors, cell) for cell in cells], cell_codes


def _iter_sigma_groups(model_frame: ModelFrame, design: Design) -> Iterator[tuple[str, BoolArray]]:
    """Yield a description and a row mask for each set of rows that has a separate sigma.

    These are the levels of sigma's linear terms, and the support of each B-spline of its smooths.
    """
    for linear_block in design.get_linear_blocks(SIGMA_PREDICTOR):
        cell_labels, cell_codes = find_factor_cells(linear_block, model_frame)
        for code, label in enumerate(cell_labels):
            yield label, cell_codes == code
    for block in design.smooths:
        if block.predictor != SIGMA_PREDICTOR:
            continue
        covariates = block.smooth.get_covariate_values(model_frame.variable_values)
        for is_in_support in block.iter_basis_supports(covariates):
            is_in_group = np.zeros(len(model_frame), dtype=bool)
            is_in_group[block.smooth.select_rows(model_frame.variable_values)] = is_in_support
            if is_in_group.any():
                covariate_range = describe_covariate_range(block, model_frame, is_in_group)
                yield f"{covariate_range} in {block.label}", is_in_group


def _compute_rank(gram: FloatArray) -> int:
    """Return the numerical rank of a Gram matrix."""
    return int(np.linalg.matrix_rank(gram, hermitian=True, rtol=_RANK_TOLERANCE))


def _has_perfect_fit(x: FloatArray, bounds: ResponseBounds) -> bool:
    """Return whether some coefficients put every row's linear predictor within its bounds."""
    from scipy.optimize import linprog  # A slow import that most fits never need.

    center, scale = bounds.center_and_scale
    standardized = bounds.standardize(center, scale or 1.0)
    limits = np.append(standardized.hi, -standardized.lo)
    is_finite = np.isfinite(limits)
    constraints = np.vstack([x, -x])[is_finite]
    result = linprog(np.zeros(x.shape[1]), constraints, limits[is_finite], bounds=(None, None))
    return bool(result.success)


def _is_discrete(variable: Variable, model_frame: ModelFrame) -> bool:
    """Return whether `variable` is a factor or has exactly two values."""
    if variable.kind == "factor":
        return True
    return len(np.unique(model_frame.variable_values[variable.node])) == 2


def _format_cell(factors: list[Variable], cell: FloatArray) -> str:
    """Return the condition that selects a cell's rows, as in "lab == 'B' and year == 2020"."""
    return " and ".join(
        f"{factor.expression.label} == {format_value(factor.decode_values(code[None])[0])}"
        for factor, code in zip(factors, cell, strict=True)
    )


def _format_endpoint(value: Any) -> str:
    """Return a number or a date as text."""
    return f"{value:.6g}" if isinstance(value, float) else f"{value:%Y-%m-%d}"
