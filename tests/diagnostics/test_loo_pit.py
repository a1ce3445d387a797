"""LOO-PIT against a closed form, and its uniformity under censoring."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.arviz_compat import compute_uniformity_p_value
from bayes_tobitgam.diagnostics.loo_pit import compute_loo_pit
from bayes_tobitgam.model.draws import Draws
from simulations.loo_pit import sample_censored_regression


def test_uncensored_pit_matches_the_student_t_predictive():
    """Under flat priors, a row's externally studentized residual has a t distribution."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=25)
    y = x + rng.normal(size=25)
    posterior = (
        tg.TobitGAM("y ~ x", pd.DataFrame({"x": x, "y": y}), lower=-np.inf)
        .fit()
        .sample(progress=False)
    )
    matrix = np.column_stack([np.ones(25), x])
    hat_matrix = matrix @ np.linalg.pinv(matrix)
    residuals = y - hat_matrix @ y
    scaled = residuals / np.sqrt(1 - np.diag(hat_matrix))
    variances = (residuals @ residuals - scaled**2) / 22
    expected = stats.t.cdf(scaled / np.sqrt(variances), 22)
    np.testing.assert_allclose(compute_loo_pit(posterior._state, 0), expected, atol=0.02)


@pytest.mark.parametrize(("errors", "row_count"), [("normal", 1_000), ("lognormal", 4_000)])
def test_pit_at_70_percent_censoring_is_uniform_only_for_the_true_model(errors, row_count):
    posterior = sample_censored_regression(row_count, errors, seed=0)
    assert posterior.counts["left"] == 0.7 * row_count
    pit = compute_loo_pit(posterior._state, 0)
    for p_value in (compute_uniformity_p_value(pit), stats.kstest(pit, "uniform").pvalue):
        assert (p_value > 0.01) == (errors == "normal")


def test_each_observation_of_a_weighted_row_has_its_own_pit(data):
    data["count"] = 3
    state = tg.TobitGAM("y ~ z", data, lower=0, weights="count").fit()._state
    state = replace(state, draws=Draws(state.sample_approximation()))
    pit = compute_loo_pit(state, 0).reshape(-1, 3)
    np.testing.assert_array_equal(np.ptp(pit, axis=1) > 0, data["y"] == 0)
