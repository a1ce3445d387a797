"""The skewed distribution of sigma, and mixtures of quantile curves, against SciPy."""

import numpy as np
import pytest
from scipy import optimize, stats

from bayes_tobitgam.model.quantile_curves import compute_mixture_intervals, get_curve_scores
from bayes_tobitgam.model.skewed_sigma import SkewedSigma


@pytest.mark.parametrize("df", [3, 10, 100])
@pytest.mark.parametrize("correlation", [-0.9, -0.4, 0.0, 0.7])
def test_error_quantiles_match_the_noncentral_t(df, correlation):
    sigma = SkewedSigma(df, inflation=1.1, log_se=0.9 / (2 * df) ** 0.5)
    scores = np.array([-1.96, 0.0, 1.645, 1.96])
    correlations = np.full(4, correlation)
    quantiles = sigma.compute_error_quantiles(scores, correlations)
    slope = correlation / sigma.log_se
    spread = (1 - correlation**2) ** 0.5
    levels = stats.nct.cdf((quantiles + slope) / (1.1 * spread), df, slope / spread)
    np.testing.assert_allclose(stats.norm.ppf(levels), scores, atol=0.07 if correlation else 1e-7)
    np.testing.assert_allclose(
        sigma.compute_error_scores(quantiles, correlations), scores, atol=1e-8
    )


@pytest.mark.parametrize("prob", [0.5, 0.95, 0.999])
@pytest.mark.parametrize(
    "components",
    [
        [stats.norm(0, 1), stats.norm(3, 0.5)],
        [stats.norm(0, 1), stats.t(8, 0.5, 4)],
        [stats.lognorm(0.3), stats.lognorm(0.6, scale=2)],
    ],
)
def test_a_mixture_interval_matches_root_finding(components, prob):
    weights = np.array([0.3, 0.7])
    levels = stats.norm.cdf(get_curve_scores(prob))
    curves = np.array([[component.ppf(levels) for component in components]])
    (actual,) = compute_mixture_intervals(curves, weights, prob, 0.0, np.array([np.nan]))

    def compute_excess(value, level):
        return weights @ [component.cdf(value) for component in components] - level

    expected = [
        optimize.brentq(compute_excess, -99, 99, args=(level,))
        for level in (0.5 - prob / 2, 0.5 + prob / 2)
    ]
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.ptp(expected))
