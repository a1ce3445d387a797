"""Propagation of the parameter covariance to predictions and draws, with random effects."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(70), 5)
    latent = rng.normal(rng.normal(3, 9, 70)[ids], 7)
    return tg.TobitGAM("y ~ re(id)", pd.DataFrame({"id": ids, "y": latent.clip(0)}), lower=0).fit()


def compute_dense_covariance(approximation):
    return (
        approximation.covariance_factor @ approximation.covariance_factor.T
        + (approximation.sparse_factor @ approximation.sparse_factor.T).toarray()
    )


@pytest.mark.parametrize("random", ["include", "integrate"])
def test_prediction_standard_error_matches_delta_method(fit, random):
    approximation = fit._state.approximation

    def compute_p_detect(parameters):
        intercept, first_group, *_, variance, log_sigma = parameters
        if random == "include":
            return stats.norm.sf(10, intercept + first_group, np.exp(log_sigma))
        return stats.norm.sf(10, intercept, np.sqrt(np.exp(2 * log_sigma) + variance))

    steps = 1e-5 * np.eye(len(approximation.parameters))
    gradient = (
        compute_p_detect((approximation.parameters + steps).T)
        - compute_p_detect((approximation.parameters - steps).T)
    ) / 2e-5
    actual = fit.predict(pd.DataFrame({"id": [0]}), kind="p_detect", lower=10, random=random)
    assert actual["estimate"].item() == pytest.approx(compute_p_detect(approximation.parameters))
    assert actual["se"].item() ** 2 == pytest.approx(
        gradient @ compute_dense_covariance(approximation) @ gradient, rel=1e-4
    )


def test_draws_match_the_covariance(fit):
    approximation = fit._state.approximation
    factor = approximation.se_inflation * np.linalg.cholesky(
        compute_dense_covariance(approximation)
    )
    whitened = np.linalg.solve(
        factor,
        (
            approximation.sample_parameters(20_000, np.random.default_rng(0))
            - approximation.parameters
        ).T,
    )
    np.testing.assert_allclose(whitened @ whitened.T / 20_000, np.eye(len(factor)), atol=0.05)
