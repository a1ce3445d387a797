"""Quantiles and geometric means of the pooled distribution of a group's rows.

A pooled quantile is the value at which the mean of the rows' distribution functions reaches a
level. A pooled geometric mean is the back-transformed mean of their transformed values.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from ..distributions.base import ErrorDistribution
from ..distributions.transforms import RESPONSE_TRANSFORMS
from ..exceptions import DataError
from ..model.aggregation import DeltaMethodEstimate, IntervalScale, UncertainEstimate
from ..model.draws import Draws
from ..model.linear_predictor import RowQuantity, get_eta
from ..utils.root_finding import find_increasing_root
from ..utils.typing import FloatArray
from .averaging_set import AveragingChunk, AveragingSet
from .quantities import GeometricMean, ResponseQuantile, compute_sigma, require_geometric_mean

_DIFFERENCE_STEP = 1e-5  # In units of sigma.
_FLOOR_TOLERANCE = 1e-8  # In units of sigma.
_MIN_LOG_VALUE = -700.0  # A finite substitute for log(0).


def compute_pooled_quantiles(
    averaging_set: AveragingSet, q: float, interval_scale: IntervalScale
) -> UncertainEstimate:
    """Return each group's pooled `q` quantile.

    With draws, the quantile is solved for at each. Otherwise its error is that of the probability
    of exceeding it, divided by the density there.
    """
    state = averaging_set.state
    inverse_transform = state.transform.inverse_transform
    if averaging_set.multipliers is not None and (averaging_set.multipliers <= 0).any():
        raise DataError(
            "A quantile needs multiply_by to be positive. Drop the rows where it is not."
        )
    point_estimate = Draws(state.uncertainty.parameters[None, None])
    quantiles, scales = _solve_quantiles(averaging_set, point_estimate, q)
    quantiles = quantiles[:, 0]
    step = _DIFFERENCE_STEP * scales[:, 0]
    sf_above = _compute_pooled_sf(averaging_set, point_estimate, quantiles + step)[:, 0]
    sf_below = _compute_pooled_sf(averaging_set, point_estimate, quantiles - step)[:, 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        width = inverse_transform(quantiles + step) - inverse_transform(quantiles - step)
        inverse_density = np.nan_to_num(width / (sf_below - sf_above))
    build_exceedance = partial(_build_exceedance_quantity, averaging_set, quantiles)
    if state.draws is None:
        exceedance = averaging_set.aggregate_chunks(state.approximation, build_exceedance)
        estimates = exceedance.apply_chain_rule(inverse_transform(quantiles), inverse_density)
    else:
        quantile_draws = [
            _solve_quantiles(averaging_set, draws, q)[0] for draws in state.draws.iter_chunks()
        ]
        estimates = inverse_transform(np.hstack(quantile_draws))
    chunk = next(averaging_set.iter_chunks())  # With given=, there is only one.
    aggregation = chunk.aggregation.scale_weights(inverse_density[chunk.aggregation.codes])
    return averaging_set.add_conditional_error(
        estimates, build_exceedance(chunk), aggregation, interval_scale
    )


def is_quantile_at_zero_hurdle(
    averaging_set: AveragingSet, q: float, min_positive_fraction: float
) -> bool:
    """Return whether some group's pooled `q` quantile lies at a hurdle of zero.

    It does if it is zero at the point estimate, or positive in under `min_positive_fraction` of
    the draws. A quantile is positive where P(y > 0) > 1 - q, so no root is needed.
    """
    state = averaging_set.state
    if not state.design.has_hurdle or state.transform.min_value != 0:
        return False
    floor = max(state.transform.transformed_floor, _MIN_LOG_VALUE)

    def compute_positive_probability(
        eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's probability of lying above the hurdle."""
        z = (floor - eta) * np.exp(-log_sigma) + _FLOOR_TOLERANCE
        return np.exp(distribution.compute_log_sf(z))

    point_estimate = Draws(state.uncertainty.parameters[None, None])
    for draws in (point_estimate, state.draws):
        if draws is None:
            continue
        probabilities = averaging_set.aggregate_chunks(
            draws, lambda chunk: compute_positive_probability
        )
        if (probabilities > 1 - q).mean(axis=1).min() < min_positive_fraction:
            return True
    return False


def _solve_quantiles(
    averaging_set: AveragingSet, draws: Draws, q: float
) -> tuple[FloatArray, FloatArray]:
    """Return the quantiles and the mean sigma, by group and draw, on the transformed scale."""
    transform = averaging_set.state.transform

    def compute_group_means(quantity: RowQuantity) -> FloatArray:
        """Return the mean of `quantity`, by group and draw."""
        means: FloatArray = averaging_set.aggregate_chunks(draws, lambda chunk: quantity)
        return means

    def compute_probit_residual(values: FloatArray) -> FloatArray:
        """Return the pooled CDF at `values` minus `q`, both on the probit scale."""
        probabilities = _compute_pooled_sf(averaging_set, draws, values.T).clip(1e-300, 1 - 1e-16)
        return -ndtri(probabilities) - ndtri(q)

    start = compute_group_means(ResponseQuantile(RESPONSE_TRANSFORMS[None], q))
    if not np.isfinite(start).all():  # Some row's quantile is at a hurdle.
        start = compute_group_means(get_eta)
    scales = compute_group_means(compute_sigma)
    if averaging_set.multipliers is not None:
        multipliers = (averaging_set.aggregation.to_matrix() @ averaging_set.multipliers)[:, None]
        start = transform.transform_values(transform.inverse_transform(start) * multipliers)
        if not transform.is_log:
            scales = scales * transform.transform_values(multipliers)
    roots = find_increasing_root(compute_probit_residual, start, scales)
    # A root at a hurdle's point mass is located only to within the solver's tolerance.
    is_at_floor = np.abs(roots - transform.transformed_floor) < _FLOOR_TOLERANCE * scales
    return np.where(is_at_floor, transform.transformed_floor, roots), scales


def _compute_pooled_sf(averaging_set: AveragingSet, draws: Draws, values: FloatArray) -> FloatArray:
    """Return the pooled probability of exceeding `values`, by group and draw."""
    build_exceedance = partial(_build_exceedance_quantity, averaging_set, values)
    probabilities: FloatArray = averaging_set.aggregate_chunks(draws, build_exceedance)
    return probabilities


def _build_exceedance_quantity(
    averaging_set: AveragingSet, values: FloatArray, chunk: AveragingChunk
) -> RowQuantity:
    """Return the function for each row's probability of exceeding its group's entry in `values`.

    `values` is on the transformed scale, and may have a leading axis for the draws.
    """
    transform = averaging_set.state.transform

    def compute_exceedance(
        eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return the probability that the response times its multiplier exceeds the value."""
        threshold = values[..., chunk.aggregation.codes[rows]]
        if chunk.multipliers is not None:
            threshold = transform.transform_values(
                transform.inverse_transform(threshold) / chunk.multipliers[rows]
            )
        return np.exp(distribution.compute_log_sf((threshold - eta) * np.exp(-log_sigma)))

    return compute_exceedance


def compute_geometric_means(averaging_set: AveragingSet) -> UncertainEstimate:
    """Return each group's geometric mean of the latent response times its `multiply_by` factor."""
    require_geometric_mean(averaging_set.state)
    transform = averaging_set.state.transform
    quantity = GeometricMean(transform).compute_log_mean
    log_means = replace(averaging_set, multipliers=None).compute_group_means(quantity, "identity")
    multipliers = _compute_mean_multipliers(averaging_set)
    if isinstance(log_means, DeltaMethodEstimate):
        means = multipliers * transform.inverse_transform(log_means.value)
        return log_means.apply_chain_rule(means, transform.log_of_base * means)
    return multipliers[:, None] * transform.inverse_transform(log_means)


def _compute_mean_multipliers(averaging_set: AveragingSet) -> FloatArray:
    """Return each group's geometric mean of `multiply_by`, or one if there is none."""
    if averaging_set.multipliers is None:
        return np.ones(averaging_set.aggregation.group_count)
    if (averaging_set.multipliers <= 0).any():
        raise DataError(
            'kind="geometric_mean" needs multiply_by to be positive. Drop the rows where it is not.'
        )
    log_means = np.zeros(averaging_set.aggregation.group_count)
    for chunk in averaging_set.iter_chunks():
        assert chunk.multipliers is not None
        log_means += chunk.aggregation.to_matrix() @ np.log(chunk.multipliers)
    return np.exp(log_means)
