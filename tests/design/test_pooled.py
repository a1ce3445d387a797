"""Partially pooled curves: `s(x, by=g, pool=True)`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from simulations.common import compute_coverage, compute_mean_rates
from simulations.interactions import NETWORK, evaluate_interaction, simulate_network

POOLED_TERM = "s(x1, by=site, pool=True)"


@pytest.fixture(scope="module")
def table():
    """Return data where site 0 has one row, and every row of site 1 is censored."""
    data, latent = simulate_network(0)
    data = data.assign(latent=latent, y=np.where(data["site"] == 1, 0.0, latent.clip(0)))
    return data[(data["site"] > 0) | (data.index == 0)]


def fit_model(terms, data, **options):
    return tg.TobitGAM(f"y ~ {terms}", data, lower=0, **{"prior": "smooth"} | options).fit()


@pytest.fixture(scope="module")
def fit(table):
    return fit_model(NETWORK, table)


def test_the_uncensored_likelihood_is_multivariate_normal(table):
    fit = tg.TobitGAM(f"latent ~ x1 + {POOLED_TERM}", table, lower=-np.inf).fit()
    z = fit._state.build_censored_data().random_design.values
    intercept_sd, slope_sd, curvature_sd = fit.scales()["estimate"]
    z = z * np.r_[intercept_sd, slope_sd, [curvature_sd] * (z.shape[1] - 2)]
    site = table["site"].to_numpy()
    covariance = (site[:, None] == site) * (z @ z.T) + fit.sigma**2 * np.eye(len(z))
    mean = fit.predict(random="zero")["estimate"]
    assert fit.log_likelihood == pytest.approx(
        stats.multivariate_normal.logpdf(table["latent"], mean, covariance)
    )
    marginal_sd = fit.predict(kind="sigma", random="integrate")["estimate"]
    np.testing.assert_allclose(marginal_sd**2, covariance.diagonal())
    assert fit.aic == pytest.approx(2 * 6 - 2 * fit.log_likelihood)


def test_a_prediction_is_the_shared_curve_plus_a_group_deviation(fit, table):
    conditional, shared = (fit.predict(random=random)["estimate"] for random in ("include", "zero"))
    np.testing.assert_allclose(
        conditional - shared, fit.curves(POOLED_TERM, at=table)["estimate"], atol=1e-10
    )
    np.testing.assert_allclose(fit.predict(table.assign(site=99))["estimate"], shared)
    curves = fit.curves(POOLED_TERM).groupby("site")
    assert curves["se"].mean().idxmax() in (0, 1)
    assert curves["estimate"].mean().idxmin() == 1
    band = fit.curves("s(x1)")
    assert compute_coverage(band, np.sin(5 * band["x1"]) - np.sin(5 * table["x1"]).mean()) > 0.8


def test_a_new_site_is_inferred_from_its_rows(fit, table):
    site_rows = table[table["site"] == table["site"].mode()[0]]
    actual = fit.predict(site_rows.assign(site=99), given=site_rows.assign(site=99))
    np.testing.assert_allclose(actual["estimate"], fit.predict(site_rows)["estimate"], atol=0.02)


def test_derivatives_match_finite_differences(fit):
    at = pd.DataFrame({"x1": [0.3, 0.8], "site": [4, 5]})
    above, below = (
        fit.curves(POOLED_TERM, at=at.assign(x1=at["x1"] + step))["estimate"]
        for step in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(
        fit.curves(POOLED_TERM, at=at, derivative=1)["estimate"], (above - below) / 2e-5, atol=1e-6
    )


def test_each_component_enters_once(fit, table):
    np.testing.assert_allclose(fit_model(POOLED_TERM, table).predict(), fit.predict())
    with_intercepts = fit_model(f"{NETWORK} + (1 | site)", table)
    assert f"{POOLED_TERM}, level" not in with_intercepts.scales().index
    assert "excludes the groups' intercepts" in str(with_intercepts.summary())
    np.testing.assert_allclose(with_intercepts.predict(), fit.predict(), atol=0.01)


@pytest.mark.slow
def test_nuts_saving_and_plots(fit, tmp_path):
    posterior = fit.sample(progress=False)
    actual = fit.predict()
    expected = posterior.predict()
    assert ((actual["estimate"] - expected["estimate"]).abs() / expected["se"]).mean() < 0.2
    assert (actual["se"] / expected["se"]).mean() == pytest.approx(1, abs=0.07)
    for result in (fit, posterior):
        result.save(tmp_path / "result.nc")
        loaded = tg.load(tmp_path / "result.nc")
        pd.testing.assert_frame_equal(loaded.curves(), result.curves())
        assert len(loaded.plot(POOLED_TERM).axes[0].lines) > 15
    assert "x1 × site" in fit.report(tmp_path / "report.html").read_text("utf-8")


def test_level_names_are_plotted_as_literal_text(table):
    subset = table[table["site"].isin([2, 3, 4])].replace({"site": {2: "_a", 3: "$b^$", 4: "c"}})
    figure = fit_model(NETWORK, subset).plot(POOLED_TERM)
    assert len(figure.legends[0].get_texts()) == 3
    assert figure._repr_png_()


def test_the_test_of_a_covariate_includes_its_group_deviations():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x1": rng.uniform(size=300), "site": np.arange(300) % 5})
    fit = fit_model(
        POOLED_TERM, data.assign(y=rng.normal(4 + (data["site"] - 2) * (data["x1"] - 0.5), 0.3))
    )
    assert fit.test("x1")["p"] < 1e-6 < 0.05 < fit.test("s(x1)")["p"]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (f"s(x1, by=C(site)) + {POOLED_TERM}", "would cancel"),
        (f"s(x1, by=truth) + {POOLED_TERM}", r"Add s\(x1\)"),
        (f"s(x1, period=1) + {POOLED_TERM}", "the same period"),
        ("s(x1, period=1) + s(x1, period=1.001, by=site, pool=True)", "nearly the same period"),
        ("s(x1, by=truth, pool=True)", "has one row"),
        ("s(x1, pool=True)", "beside by="),
    ],
)
def test_invalid_terms_are_rejected(table, terms, message):
    with pytest.raises(tg.FormulaError, match=message):
        fit_model(terms, table)


def test_error_rates():
    null_rates, alternative_rates = (
        compute_mean_rates(
            evaluate_interaction, 20, kind="network", strength=strength, censored=0.7
        )
        for strength in (0, 1)
    )
    assert null_rates["p < 0.05"] <= 0.1 < 0.9 < alternative_rates["p < 0.05"]
    assert min(alternative_rates["mean"], alternative_rates["term"]) > 0.92
