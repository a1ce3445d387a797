"""Comparisons of the fitted mean with the data's, in the response's units.

A model that fits well on a log scale can still give a biased mean or load. The data's mean is
taken as the range that its censored values allow, so it does not depend on the model.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from ..data import columns
from ..data.nonparametric import compute_mean_bounds
from ..exceptions import DataError, TobitGAMError, emit_warning
from ..fitting.auxiliary_fits import cache_on_fit_state
from ..fitting.state import FitState
from ..model.likelihood import compute_quantile_residuals
from ..model.linear_predictor import DistributionParameters, RowQuantity
from ..postestimation.averages import AveragingOptions
from ..postestimation.averaging_set import encode_by_groups, read_finite_row_values
from ..postestimation.predictions import PredictionOptions, PredictionRows
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import create_rng, format_count, format_value
from .mean_replicates import simulate_weighted_means
from .remedies import MeanBiasSource, RemedyAdvisor

CHECK_ALPHA = 0.005  # For each check, so that a true model seldom fails any.
MAX_NEGLIGIBLE_BIAS = 0.1  # As a fraction of the data's mean. A smaller one is not tested.
_MAX_RATIO_TO_MAX_MEAN = 2.0
_MIN_GROUP_ROW_COUNT = 10  # A smaller sample's mean is too often under half of the true one.
_MIN_MULTIPLIER_VARIATION = 0.5  # A coefficient of variation. More even weights change little.
_TAIL_PROBABILITY = 0.02  # The replicates' quantile that scales a z statistic in each tail.


@dataclass(frozen=True, eq=False)
class Multiplier:
    """Non-negative weights for the fitted rows. `name` is None for the unweighted mean."""

    name: str | None
    values: FloatArray


@dataclass(frozen=True)
class MeanBias:
    """A difference between the fitted mean and the data's, as a clause, with its remedy.

    `p` is NaN if the difference has no test. `size` is the difference relative to the data's mean.
    """

    p: float
    size: float
    finding: str
    remedy: str


@dataclass(frozen=True, eq=False)
class _Grouping:
    """Each fitted row's group code, and a phrase that locates each group to be checked, by code."""

    codes: IntArray
    descriptions: dict[int, str]


def has_positive_response(state: FitState) -> bool:
    """Return whether the model's mean is positive, and is that of the population sampled."""
    is_positive = state.transform.is_log or state.transform.min_value >= 0
    return is_positive and not state.design.is_truncated


def read_multiplier(state: FitState, multiply_by: Any) -> Multiplier:
    """Return the `multiply_by` argument of `checks()`. Raise if its mean cannot be tested."""
    if state.design.is_truncated:
        raise TobitGAMError(
            "multiply_by= cannot be checked with truncated=True, since the data's mean is not that "
            "of the population. Omit multiply_by=."
        )
    rows = PredictionRows.from_table(state, None, "include")
    values = np.abs(read_finite_row_values(state, rows, multiply_by, "multiply_by"))
    if not values.any():
        raise DataError("multiply_by is zero in every fitted row. Pass another column.")
    _build_mean_quantity(state, rows)  # Raises if the error distribution has no mean.
    return Multiplier(multiply_by if isinstance(multiply_by, str) else "multiply_by", values)


def find_default_multipliers(state: FitState) -> list[Multiplier]:
    """Return equal weights, and each positive column of the formula that varies widely."""
    model_frame = state.model_frame
    multipliers = [Multiplier(None, np.ones(len(model_frame)))]
    names = [
        name
        for variable in model_frame.covariates
        if variable.kind == "number"
        for name in variable.column_names
    ]
    for name in dict.fromkeys(names):
        values = _read_fitted_column(state, name)
        if values is None or values.min() <= 0:
            continue
        if values.std() > _MIN_MULTIPLIER_VARIATION * values.mean():
            multipliers.append(Multiplier(name, values))
    return multipliers


def find_weighted_mean_bias(
    state: FitState, multipliers: list[Multiplier], seed: int
) -> MeanBias | None:
    """Return the largest significant bias among `multipliers`, or else the most significant.

    Its p-value has a Bonferroni correction. Return None if every bias is negligible.
    """
    biases = []
    for multiplier in multipliers:
        if bias := _test_weighted_mean(state, multiplier.name, multiplier.values.tobytes(), seed):
            biases.append(replace(bias, p=min(1.0, bias.p * len(multipliers))))
    return min(biases, key=lambda bias: (max(bias.p, CHECK_ALPHA), -bias.size), default=None)


def find_excessive_mean(state: FitState, new: pd.DataFrame | None = None) -> MeanBias | None:
    """Return the worst fitted mean that is over twice its `max_mean`: overall, or in a level.

    The factors are those of the fixed terms. With `new`, only the levels that it has are checked.
    """
    model_frame = state.model_frame
    groupings = [_Grouping(np.zeros(len(model_frame), np.intp), {0: ""})]
    for factor in model_frame.factors:
        if factor.is_grouping:
            continue
        codes = model_frame.variable_values[factor.node].astype(np.intp)
        checked_codes = codes if new is None else factor.encode_values(new)
        descriptions = {
            code: f" for {factor.expression.label} = {format_value(factor.levels[code])}"
            for code in np.unique(checked_codes[checked_codes >= 0]).astype(np.intp)
        }
        groupings.append(_Grouping(codes, descriptions))
    return _find_excessive_group_mean(state, groupings)


def warn_if_average_is_biased(
    state: FitState,
    new: pd.DataFrame | None,
    prediction: PredictionOptions,
    averaging: AveragingOptions,
) -> None:
    """Warn if the fitted rows show a bias in the means that `average` returns for these options."""
    is_typical_group = prediction.random == "zero" and bool(state.design.random_terms)
    if prediction.kind != "mean" or is_typical_group or state.design.is_truncated:
        return
    multipliers = _find_average_multipliers(state, new, averaging)
    bias = find_weighted_mean_bias(state, multipliers, seed=0)
    if bias and bias.p < CHECK_ALPHA:
        emit_warning(f"{bias.finding} (p = {bias.p:.1g}), so this average is biased. {bias.remedy}")
        return
    if new is not None:
        warn_if_means_are_excessive(state, new)
    elif has_positive_response(state):
        _warn_of_excess(_find_excessive_group_mean(state, [_read_by_groups(state, averaging.by)]))


def warn_if_means_are_excessive(state: FitState, new: pd.DataFrame | None = None) -> None:
    """Warn if a fitted mean is over twice what the data allow: overall, or in a level of `new`."""
    if has_positive_response(state) and not state.design.is_truncated:
        _warn_of_excess(find_excessive_mean(state, new))


def _warn_of_excess(excess: MeanBias | None) -> None:
    """Emit the finding and the remedy of `excess`, if there is one."""
    if excess:
        emit_warning(f"{excess.finding}. {excess.remedy}")


@cache_on_fit_state
def compute_fitted_means(state: FitState, random: str) -> FloatArray | None:
    """Return each fitted row's mean at the estimate, or None if the model has no finite mean."""
    rows = PredictionRows.from_table(state, None, random)
    with suppress(TobitGAMError), np.errstate(over="ignore", invalid="ignore"):
        compute_mean = _build_mean_quantity(state, rows)
        means = compute_mean(*_compute_distribution(state, rows), slice(None))
        return means if np.isfinite(means).all() else None
    return None


def _build_mean_quantity(state: FitState, rows: PredictionRows) -> RowQuantity:
    """Return the function that gives a row's mean. Raise if the model has none."""
    return PredictionOptions("mean").build_quantity(state, rows)


def _compute_distribution(state: FitState, rows: PredictionRows) -> DistributionParameters:
    """Return eta, log sigma and the error distribution of `rows`, at the estimate."""
    return rows.linear_predictor.compute_distribution(state.uncertainty.parameters)


def _read_fitted_column(state: FitState, source: Any) -> FloatArray | None:
    """Return the values of `source` in the fitted rows, with zero where one is missing.

    Return None if those rows have no such numbers.
    """
    model_frame = state.model_frame
    with suppress(DataError):
        series = columns.resolve_row_values(
            model_frame.data, model_frame.select_kept_rows(source), "multiply_by"
        )
        return np.nan_to_num(columns.parse_numeric_column(series), posinf=0.0, neginf=0.0)
    return None


def _find_average_multipliers(
    state: FitState, new: pd.DataFrame | None, averaging: AveragingOptions
) -> list[Multiplier]:
    """Return the product of `multiply_by` and `weights`, or defaults if the fitted rows lack it."""
    model_frame = state.model_frame
    sources = {"multiply_by": averaging.multiply_by}
    if averaging.weights is not False:
        sources["weights"] = averaging.weights
    names = []
    product = np.ones(len(model_frame))
    for argument, source in sources.items():
        is_name = isinstance(source, str)
        if source is None or (is_name and source == model_frame.weights_column):
            continue
        values = _read_fitted_column(state, source) if is_name or new is None else None
        if values is None:
            return find_default_multipliers(state) if has_positive_response(state) else []
        names.append(source if is_name else argument)
        product = product * np.abs(values)
    if not product.any() or not (names or has_positive_response(state)):
        return []
    return [Multiplier(" and ".join(names) or None, product)]


def _compute_response_bounds(state: FitState) -> FloatArray:
    """Return the lower and the upper bound of each fitted row, in the response's units."""
    response = state.model_frame.response
    return state.transform.inverse_transform(np.array([response.lo, response.hi]))


@cache_on_fit_state
def _test_weighted_mean(
    state: FitState, name: str | None, multiplier_bytes: bytes, seed: int
) -> MeanBias | None:
    """Return the bias of the mean weighted by `name`, or None if it is negligible or undefined.

    The multipliers are passed as bytes, which can be a key of the cache.
    """
    means = compute_fitted_means(state, "include")
    if means is None:
        return None
    weights = np.frombuffer(multiplier_bytes) * state.model_frame.row_weights
    weights /= weights.sum()
    is_weighted = weights > 0
    lo, hi = _compute_response_bounds(state)[:, is_weighted]
    min_mean, max_mean = compute_mean_bounds(lo, hi, weights[is_weighted], min_value=-np.inf)
    fitted_mean = float(means @ weights)
    sample_mean = float(np.clip(fitted_mean, min_mean, max_mean))
    if sample_mean == fitted_mean:
        return None
    magnitude = abs(sample_mean)
    if not has_positive_response(state):  # The mean may be near zero, though no value is.
        values = state.transform.inverse_transform(state.model_frame.response.representative_values)
        magnitude = max(magnitude, float(np.abs(values) @ weights))
    size = abs(fitted_mean - sample_mean) / max(magnitude, np.finfo(float).eps * abs(fitted_mean))
    if size <= MAX_NEGLIGIBLE_BIAS:
        return None
    is_too_high = fitted_mean > sample_mean
    subject = "fitted mean" if name is None else f"fitted mean weighted by {name}"
    data_text = f"{sample_mean:.3g}"
    if f"{min_mean:.3g}" != f"{max_mean:.3g}":
        data_text = f"at {'most' if is_too_high else 'least'} {data_text}"
    finding = (
        f"The {subject} is {fitted_mean:.3g} on the fitted rows, and the data's is {data_text}"
    )
    if has_positive_response(state) and sample_mean > 0:
        finding += f": {size:.0%} too {'high' if is_too_high else 'low'}"
    source = _attribute_bias(state, weights * np.abs(means), fitted_mean, sample_mean)
    return MeanBias(
        p=_compute_p_value(state, weights, sample_mean, is_too_high, seed),
        size=size,
        finding=finding,
        remedy=RemedyAdvisor(state).suggest_for_biased_mean(source, name),
    )


def _compute_p_value(
    state: FitState, weights: FloatArray, sample_mean: float, is_too_high: bool, seed: int
) -> float:
    """Return twice the probability of as large a difference in this direction, in replicates.

    The difference is skewed, so its z statistic is scaled by a quantile on its own side.
    """
    marginal_means = compute_fitted_means(state, "integrate")
    if marginal_means is None:
        return 1.0
    compute_mean = _build_mean_quantity(state, PredictionRows.from_table(state, None, "integrate"))
    sample_means, fitted_means = simulate_weighted_means(state, compute_mean, weights, seed)
    # The data follow the replicates, as the last column.
    means = np.array([[*fitted_means, marginal_means @ weights], [*sample_means, sample_mean]])
    if state.transform.is_log:
        means = np.log(np.nan_to_num(means).clip(np.finfo(float).tiny))
    differences = (means[0] - means[1]) * (1 if is_too_high else -1)
    median, tail_quantile = np.quantile(differences[:-1], [0.5, 1 - _TAIL_PROBABILITY])
    std = (tail_quantile - median) / ndtri(1 - _TAIL_PROBABILITY)
    if not std > 0:
        return 1.0
    return min(1.0, float(2 * ndtr((median - differences[-1]) / std)))


def _attribute_bias(
    state: FitState, contributions: FloatArray, fitted_mean: float, sample_mean: float
) -> MeanBiasSource:
    """Return the moment of the errors that accounts for most of a bias.

    The log of a log-normal mean is eta + sigma**2 / 2. The residuals, weighted by the rows'
    `contributions` to the mean, give the error in each term. The rest is due to their shape.
    """
    if not state.transform.is_log or sample_mean <= 0:
        return MeanBiasSource.LOCATION
    response = state.model_frame.response
    rows = PredictionRows.from_table(state, None, "integrate")
    eta, log_sigma, distribution = _compute_distribution(state, rows)
    residuals = compute_quantile_residuals(
        response.lo, response.hi, eta, log_sigma, distribution, create_rng(0)
    )
    sigma = state.transform.log_of_base * np.exp(log_sigma)
    location = np.average(sigma * residuals, weights=contributions)
    centered = residuals - np.average(residuals, weights=contributions)
    spread = np.average(sigma**2 * (centered**2 - 1) / 2, weights=contributions)
    total = np.log(sample_mean / fitted_mean)
    parts = {
        MeanBiasSource.LOCATION: location,
        MeanBiasSource.SPREAD: spread,
        MeanBiasSource.SHAPE: total - location - spread,
    }
    return max(parts, key=lambda source: parts[source] / total)


def _read_by_groups(state: FitState, by: Any) -> _Grouping:
    """Return the groups of the fitted rows that the `by` argument of `average` defines."""
    codes, index = encode_by_groups(state, PredictionRows.from_table(state, None, "include"), by)
    if index is None:
        return _Grouping(codes, {0: ""})
    names = ", ".join(map(str, index.names))
    large_codes = np.flatnonzero(np.bincount(codes) >= _MIN_GROUP_ROW_COUNT).tolist()
    return _Grouping(
        codes, {code: f" for {names} = {format_value(index[code])}" for code in large_codes}
    )


def _iter_group_means(
    state: FitState, grouping: _Grouping, means: FloatArray
) -> Iterator[tuple[str, float, float]]:
    """Yield the description, fitted mean and `max_mean` of each group with enough rows."""
    lo, hi = _compute_response_bounds(state)
    weights = state.model_frame.row_weights
    group_rows = pd.Series(grouping.codes).groupby(grouping.codes).indices
    for code, description in grouping.descriptions.items():
        rows = group_rows.get(code, ())
        if len(rows) >= _MIN_GROUP_ROW_COUNT:
            _, max_mean = compute_mean_bounds(lo[rows], hi[rows], weights[rows])
            yield description, float(np.average(means[rows], weights=weights[rows])), max_mean


def _find_excessive_group_mean(state: FitState, groupings: list[_Grouping]) -> MeanBias | None:
    """Return the largest ratio of a group's fitted mean to its `max_mean`, if it is over two."""
    means = compute_fitted_means(state, "include")
    if means is None:
        return None
    excessive = [
        (fitted_mean / max_mean, description, fitted_mean, max_mean)
        for grouping in groupings
        for description, fitted_mean, max_mean in _iter_group_means(state, grouping, means)
        if 0 < _MAX_RATIO_TO_MAX_MEAN * max_mean < fitted_mean
    ]
    if not excessive:
        return None
    ratio, description, fitted_mean, max_mean = max(excessive)
    finding = (
        f"The fitted mean{description} is {fitted_mean:.3g}, though the mean of those rows is at "
        f"most {max_mean:.3g} whatever their censored values are"
    )
    other_descriptions = [other for _, other, _, _ in excessive if other != description]
    scopes = []
    if group_count := sum(map(bool, other_descriptions)):
        scopes.append(f"in {format_count(group_count, 'other group' if description else 'group')}")
    if "" in other_descriptions:  # The group of all rows has an empty description.
        scopes.append("overall")
    if scopes:
        finding += f"; it is also over twice that bound {' and '.join(scopes)}"
    return MeanBias(np.nan, ratio - 1, finding, RemedyAdvisor(state).suggest_for_excessive_mean())
