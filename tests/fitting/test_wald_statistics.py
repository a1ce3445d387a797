"""Wald tests of terms, against the classical tests that are their special cases."""

import numpy as np
import pytest
from helpers import simulate_data
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.model.normal_approximation import ClusterLeverage, NormalApproximation
from bayes_tobitgam.postestimation.wald_tests import compute_wald_test


def test_equal_clusters_give_hotellings_test_of_a_mean():
    cluster_count = 12
    dimension = 3
    values = np.random.default_rng(0).normal(0.5, 1, (cluster_count, dimension))
    mean = values.mean(axis=0)
    factor = np.linalg.cholesky(np.cov(values.T) / cluster_count)
    leverage = ClusterLeverage.from_factors(
        np.tile(np.eye(dimension) / (cluster_count - 1) ** 0.5, (cluster_count - 1, 1, 1)),
        cluster_count,
    )
    approximation = NormalApproximation(
        mean, factor, np.zeros(dimension), 100.0, 1.0, dimension, leverage
    )
    # The same test, as the F test of a regression of ones on the values.
    residual_ss = np.linalg.lstsq(values, np.ones(cluster_count))[1].item()
    expected = stats.f.sf(
        (cluster_count - residual_ss) / dimension / (residual_ss / (cluster_count - dimension)),
        dimension,
        cluster_count - dimension,
    )
    assert compute_wald_test(approximation, np.eye(dimension)).p == pytest.approx(expected)


def test_smooth_statistic_is_independent_of_the_penalty():
    """With two penalized columns, the full-rank statistic equals that of least squares."""
    data = simulate_data(400)
    data["y"] = data["z"] + 3 * (data["x"] - 0.5) ** 2
    fit = tg.TobitGAM("y ~ s(x)", data, lower=-np.inf, prior="smooth", kappa=4).fit()
    censored_data = fit._state.build_censored_data()
    actual = fit.test("s(x)")
    y = censored_data.bounds.lo
    explained_ss = len(y) * y.var() - np.linalg.lstsq(np.asarray(censored_data.x), y)[1].item()
    assert actual["df"] == 3
    assert actual["statistic"] == pytest.approx(explained_ss / fit.sigma**2, rel=0.01)
