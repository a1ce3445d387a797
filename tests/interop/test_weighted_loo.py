"""ArviZ's comparison of posteriors with frequency weights."""

import arviz as az
import arviz_stats
import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


@pytest.fixture(scope="module")
def weighted_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=120)
    y = (1 + 0.6 * x + rng.normal(size=len(x))).clip(0)
    return pd.DataFrame({"x": x, "y": y, "count": rng.integers(1, 9, len(x))})


@pytest.fixture(scope="module")
def posteriors(weighted_data):
    return {
        formula: tg.TobitGAM(formula, weighted_data, lower=0, weights="count")
        .fit()
        .sample(progress=False)
        for formula in ("y ~ x", "y ~ 1")
    }


def test_arviz_compare_matches_compare(posteriors):
    expected = tg.compare(posteriors).loc["y ~ 1"]
    estimates = {name: posterior.loo() for name, posterior in posteriors.items()}
    actual = az.compare(estimates).loc["y ~ 1"]
    # ArviZ 1 rounds its table to the standard error's precision, and reverses ArviZ 0's sign.
    assert abs(actual["elpd_diff"]) == pytest.approx(-expected["diff"], rel=0.06)
    assert actual["dse"] == pytest.approx(expected["se_diff"], rel=0.06)
    difference = estimates["y ~ 1"].elpd_i - estimates["y ~ x"].elpd_i
    assert float(difference.sum()) == pytest.approx(expected["diff"])


def test_arviz_loo_of_the_export_counts_the_weights(posteriors, weighted_data):
    posterior = posteriors["y ~ x"]
    tree = posterior.to_arviz(log_likelihood=True, predictive=True)
    expected_values = np.repeat(weighted_data["y"], weighted_data["count"])
    np.testing.assert_array_equal(tree["observed_data"]["y"], expected_values)
    assert arviz_stats.loo(tree).elpd == pytest.approx(posterior.loo().elpd, abs=0.5)


def test_pointwise_values_are_omitted_for_a_very_large_total(posteriors, monkeypatch):
    expected = tg.compare(posteriors)
    monkeypatch.setattr("bayes_tobitgam.diagnostics.comparison._MAX_EXPANDED_OBSERVATIONS", 200)
    estimate = posteriors["y ~ x"].loo()
    assert estimate.elpd_i is None
    assert estimate.elpd == pytest.approx(expected["score"]["y ~ x"])
    pd.testing.assert_frame_equal(tg.compare(posteriors), expected)
