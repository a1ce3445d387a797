"""Clusters, robust errors and survey weights."""

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_data
from scipy import stats

import bayes_tobitgam as tg
from simulations.common import (
    compute_mean_rates,
    evaluate_clustered_fit,
    evaluate_surface_tests,
    evaluate_survey_fit,
    simulate_clusters,
)

parametrize_prior = pytest.mark.parametrize("prior", ["flat", "smooth"])


def compute_max_rejection_rate(replicates):
    return stats.binom.ppf(0.995, replicates, 0.05) / replicates


@parametrize_prior
@pytest.mark.parametrize(("stretches", "share"), [(True, 0.0), (True, 0.5), (False, 0.5)])
def test_twenty_clusters_give_nominal_size_and_coverage(prior, stretches, share):
    design = {"count": 20, "stretches": stretches, "share": share, "censored": 0.3}
    rates = compute_mean_rates(evaluate_clustered_fit, 40, **design, prior=prior)
    assert rates["none: p < 0.05"] <= compute_max_rejection_rate(40)
    assert rates["wave: p < 0.05"] > 0.35
    assert rates[["none: covered", "wave: covered"]].min() > 0.9


@pytest.mark.parametrize("cluster", [None, "cluster"])
def test_surface_tests_have_nominal_size_and_power(cluster):
    rates = compute_mean_rates(
        evaluate_surface_tests, 30, prior="smooth", censored=0.3, cluster=cluster
    )
    assert rates[["flat surface: p < 0.05", "x: p < 0.05"]].max() <= compute_max_rejection_rate(30)
    assert rates["z: p < 0.05"] == 1


def test_survey_weights_correct_informative_sampling():
    rates = compute_mean_rates(evaluate_survey_fit, 30, count=None, censored=0.3, prior="smooth")
    assert rates["none: p < 0.05"] <= compute_max_rejection_rate(30)
    assert rates[["none: covered", "wave: covered"]].min() > 0.9


def test_without_censoring_intervals_are_near_bell_and_mccaffreys():
    """Compare with the CR2 variance and its df, computed from the dense residual matrix."""
    data = simulate_clusters(0, 20, True, 0.5).assign(treated=lambda rows: rows["cluster"] < 4)
    fit = tg.TobitGAM("noise ~ treated + z", data, lower=-np.inf).fit(cluster="cluster")
    x = np.column_stack([np.ones(len(data)), data["treated"], data["z"]])
    estimator = np.linalg.pinv(x)
    residual = np.eye(len(x)) - x @ estimator
    columns = []
    for rows in data.groupby("cluster").indices.values():
        values, vectors = np.linalg.eigh(residual[np.ix_(rows, rows)])
        columns.append(residual[:, rows] @ (vectors / values**0.5) @ vectors.T @ estimator[1, rows])
    products = np.inner(columns, columns)
    df = np.trace(products) ** 2 / (products**2).sum()
    expected = stats.t.ppf(0.975, df) * np.linalg.norm(columns @ data["noise"].to_numpy())
    actual = fit.coefficients().iloc[1]
    assert actual["upper"] - actual["estimate"] == pytest.approx(expected, rel=0.01)
    assert fit.test("treated")["p"] == pytest.approx(actual["p"], rel=0.02)


def test_robust_errors_match_hc2_and_singleton_clusters(data):
    model = tg.TobitGAM("latent ~ x + z", data, lower=-np.inf)
    x = np.column_stack([np.ones(len(data)), data["x"], data["z"]])
    estimator = np.linalg.pinv(x)
    residuals = data["latent"].to_numpy() - x @ (estimator @ data["latent"])
    leverage = np.vecdot(x, estimator.T)
    expected = np.linalg.norm(estimator * residuals / np.sqrt(1 - leverage), axis=1)
    robust = model.fit(robust=True, time=False).coefficients()
    np.testing.assert_allclose(robust["se"], expected, rtol=1e-3)
    pd.testing.assert_frame_equal(robust, model.fit(cluster=data.index, time=False).coefficients())


@parametrize_prior
@pytest.mark.parametrize("sandwich", [{"robust": True}, {"cluster": np.arange(200) // 4}])
def test_only_the_ratios_of_survey_weights_matter(data, prior, sandwich, tmp_path):
    weights = np.random.default_rng(0).uniform(5_000, 50_000, len(data))
    large, small = (
        tg.TobitGAM("y ~ s(x) + z", data.assign(w=w), lower=0, weights="w", prior=prior).fit(
            **sandwich
        )
        for w in (weights, weights / weights.sum())
    )
    assert large.edf < 10
    small.save(tmp_path / "fit.nc")
    assert str(tg.load(tmp_path / "fit.nc").summary()) == str(large.summary())
    pd.testing.assert_frame_equal(large.predict(), small.predict(), rtol=1e-4)
    assert "problem" not in large.checks()["status"].tolist()


def test_noninteger_weights_require_a_sandwich(data):
    model = tg.TobitGAM("y ~ x", data.assign(w=5_000.5), lower=0, weights="w")
    with pytest.raises(tg.DataError, match="robust=True"):
        model.fit()


def test_large_integer_weights_warn(data):
    model = tg.TobitGAM("y ~ x", data.assign(w=5_000 + data.index), lower=0, weights="w")
    with pytest.warns(tg.TobitGAMWarning, match="independent observations.*robust=True"):
        model.fit()


def test_sandwich_rejects_random_intercepts(data):
    with pytest.raises(tg.DataError, match="robust=True cannot be combined with re"):
        tg.TobitGAM("y ~ x + re(site)", data, lower=0).fit(robust=True)


def test_factor_equal_to_the_clusters_retains_intervals():
    data = simulate_clusters(0, 20, False, 0.5)
    model = tg.TobitGAM("noise ~ x + C(cluster)", data, lower=-np.inf)
    with pytest.warns(tg.TobitGAMWarning, match="are the clusters"):
        clustered = model.fit(cluster="cluster").coefficients()
    assert (clustered["upper"] > model.fit(time=False).coefficients()["upper"]).iloc[2:].all()


@pytest.mark.parametrize("options", [{}, {"prior": "smooth"}, {"errors": "student_t", "df": 5}])
def test_posterior_draws_reflect_the_sandwich(options):
    data = simulate_data(300)
    data = pd.concat([data] * 4).assign(person=np.tile(np.arange(300), 4))
    model = tg.TobitGAM("y ~ s(x) + z", data, lower=0, kappa=6, **options)
    fit = model.fit(cluster="person")
    posterior = fit.sample(progress=False)
    assert fit.coefficients()["se"]["z"] > 1.7 * model.fit().coefficients()["se"]["z"]
    np.testing.assert_allclose(posterior.predict()["se"], fit.predict()["se"], rtol=0.15)
    with pytest.raises(tg.TobitGAMError, match="compare"):
        posterior.loo()
    assert "held-out" in tg.compare({"a": posterior, "b": posterior})["method"].iloc[0]


def test_clustered_test_of_sigma_smooth_has_nominal_size_and_power():
    def compute_p_value(seed, slope):
        data = simulate_clusters(seed, 40, True, 0.5)
        data["y"] = (data["noise"] * np.exp(slope * data["x"])).clip(-0.7)
        model = tg.TobitGAM("y ~ z", data, lower=-0.7, prior="smooth", sigma="s(x)")
        return model.fit(cluster="cluster").test("sigma: s(x)")["p"]

    assert np.mean(
        [compute_p_value(seed, 0) < 0.05 for seed in range(20)]
    ) <= compute_max_rejection_rate(20)
    assert compute_p_value(0, 2) < 0.01
