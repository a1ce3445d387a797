"""The leave-one-out probability integral transform (LOO-PIT) of a censored response."""

import numpy as np

from ..fitting.state import FitState
from ..model.likelihood import compute_censored_log_likelihood
from ..utils.typing import FloatArray
from ..utils.validation import create_rng
from .pointwise import build_pointwise_predictor

_DRAW_COUNT = 1_000
_MAX_OBSERVATIONS = 20_000
_MIN_TAIL_PROBABILITY = 1e-12  # Tests of uniformity take the logarithm of each tail.


def compute_loo_pit(state: FitState, seed: int) -> FloatArray:
    """Return each observation's PIT under the posterior predictive distribution of the other rows.

    A censored row's is drawn uniformly between the predictive CDF's values at its two bounds, so
    the PIT is uniform under the true model at any level of censoring. A row is repeated by its
    frequency weight, with a random subset kept if the weights' total is large.
    """
    rng = create_rng(seed)
    lower, upper = _compute_loo_cdf_bounds(state)
    counts = np.rint(state.model_frame.row_weights).astype(np.int64)
    if counts.sum() > _MAX_OBSERVATIONS:
        counts = rng.binomial(counts, _MAX_OBSERVATIONS / counts.sum())
    pit = np.repeat(lower, counts) + rng.random(counts.sum()) * np.repeat(upper - lower, counts)
    return pit.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)


def _compute_loo_cdf_bounds(state: FitState) -> FloatArray:
    """Return the leave-one-out predictive CDF at each row's lower and upper bound, by PSIS."""
    draws = state.thin_draws(_DRAW_COUNT).draws
    assert draws is not None
    bounds = state.model_frame.bounds
    cdf_bounds = np.empty((2, len(bounds)))
    pointwise_predictor = build_pointwise_predictor(state, integrated=True)
    for rows, predictor in pointwise_predictor.iter_chunks(len(draws.pooled)):
        eta, log_sigma, distribution = predictor.compute_distribution(draws.pooled)
        lo = bounds.lo[rows]
        hi = bounds.hi[rows]
        weights = _compute_loo_weights(
            compute_censored_log_likelihood(lo, hi, eta, log_sigma, distribution)
        )
        for side, bound in enumerate((lo, hi)):
            cdf = np.exp(distribution.compute_log_cdf((bound - eta) * np.exp(-log_sigma)))
            cdf_bounds[side, rows] = np.average(cdf, axis=0, weights=weights)
    return cdf_bounds


def _compute_loo_weights(log_likelihood: FloatArray) -> FloatArray:
    """Return Pareto-smoothed importance weights, given the log-likelihood by draw and row."""
    from arviz_stats.base import array_stats

    weights = np.exp(log_likelihood.min(axis=0) - log_likelihood)
    # PSIS cannot fit a tail to constant weights, such as those of a row far inside its bounds.
    is_varying = np.ptp(log_likelihood, axis=0) > 1e-6
    if is_varying.any():
        with np.errstate(all="ignore"):
            log_weights, _ = array_stats.psislw(log_likelihood.T[is_varying], axis=-1)
        # The smoothing can fail on the repeated draws of a stuck chain. Raw weights are then kept.
        is_smoothed = np.isfinite(log_weights).all(axis=1)
        weights[:, np.flatnonzero(is_varying)[is_smoothed]] = np.exp(log_weights[is_smoothed]).T
    return weights
