"""Postestimation, diagnostics and serialization for fits with random effects or ar()."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from simulations.dependent_rows import simulate_series, simulate_visits

FORMULA = "y ~ t + arm + (1 + t | g) + ar(t, by=g)"


@pytest.fixture(scope="module")
def table():
    data, latent = simulate_visits(3, length=0.7)
    return data.assign(latent=latent, y=latent.clip(0.3))


@pytest.fixture(scope="module")
def fit(table):
    return tg.TobitGAM(FORMULA, table, lower=0.3).fit()


@pytest.fixture(scope="module")
def frequent_visits():
    """Return enough visits per patient to separate the AR term from the random slope."""
    data, latent = simulate_visits(3, patients=25, rows=24, length=0.2)
    return data.assign(y=latent.clip(0.3))


@pytest.fixture(scope="module")
def posterior(frequent_visits):
    return tg.TobitGAM(FORMULA, frequent_visits, lower=0.3).fit().sample(progress=False)


def test_nuts_agrees_with_the_fit(posterior, frequent_visits):
    fit = tg.TobitGAM(FORMULA, frequent_visits, lower=0.3).fit()
    table = frequent_visits
    assert posterior.diagnostics().ok
    prediction_options = {"new": table.head(12), "given": table.iloc[1::2]}
    for name, options in {"coefficients": {}, "scales": {}, "predict": prediction_options}.items():
        approximate, exact = (getattr(result, name)(**options) for result in (fit, posterior))
        assert (abs(approximate["estimate"] - exact["estimate"]) < 0.6 * exact["se"]).all()
        np.testing.assert_allclose(approximate["se"], exact["se"], rtol=0.3)
    assert fit.loo().elpd_i.sum() == pytest.approx(posterior.loo().elpd_i.sum(), abs=8)


@pytest.mark.parametrize("name", ["fit", "posterior"])
def test_save_and_load_round_trip(name, request, table, tmp_path):
    result = request.getfixturevalue(name)
    result.save(tmp_path / "result.nc")
    loaded = tg.load(tmp_path / "result.nc")
    assert str(loaded.summary()) == str(result.summary())
    for options in ({}, {"given": table.head(30)}, {"random": "integrate"}):
        pd.testing.assert_frame_equal(loaded.predict(**options), result.predict(**options))
    draws = loaded.to_arviz(log_likelihood=True, predictive=True)["posterior"]
    expected = result.autocorrelation().loc["range", "estimate"]
    assert float(draws["range"].median()) == pytest.approx(expected, rel=0.1)
    assert "cor(1, t|g)" in loaded.report(tmp_path / "report.html").read_text("utf-8")


def test_new_group_has_the_total_variance(fit):
    a, b, r = fit.scales()["estimate"]
    actual = fit.predict({"t": [1.5], "arm": [0]}, kind="sigma")["estimate"].item()
    assert actual**2 == pytest.approx(fit.sigma**2 + a * a + 3 * r * a * b + 2.25 * b * b)


def test_groups_absent_from_given_follow_the_random_option(fit, table):
    new = table[table["g"] == 5]
    given = table[table["g"] == 6]
    for random in ("include", "zero", "integrate"):
        actual = (fit.predict(new, kind="p_detect", random=random, given=x) for x in (given, None))
        np.testing.assert_allclose(*actual, atol=1e-3)


def test_marginal_effect_includes_the_random_slope(fit, table):
    slope = fit.coefficients().loc["t", "estimate"] + fit.curves("t|g")["estimate"][7]
    effects = fit.marginal_effects(table[table["g"] == 7], kinds="mean")
    assert effects.loc["t", ("mean", "estimate")] == pytest.approx(slope, rel=1e-4)


def test_ar_time_does_not_affect_predictions():
    data, latent = simulate_series(0, "line", 90)
    fit = tg.TobitGAM("y ~ year + ar(date)", data.assign(y=latent.clip(0)), lower=0).fit()
    pd.testing.assert_frame_equal(fit.predict(data[["year"]]), fit.predict())
    assert list(fit.marginal_effects().index) == ["year"]
    with pytest.raises(tg.DataError, match="need 'date'"):
        fit.predict(data[["year"]], given=data.assign(y=1.0))


def test_imputations_are_calibrated_and_correlated_within_groups(fit, table):
    is_censored = table["latent"] < 0.3
    draws = fit.impute(200)
    assert draws[is_censored].to_numpy().max() <= 0.3
    low, high = draws[is_censored].quantile([0.05, 0.95], axis=1).to_numpy()
    assert 0.8 < table["latent"][is_censored].between(low, high).mean() < 0.97
    np.testing.assert_allclose(draws.mean(axis=1), fit.impute(), atol=0.3)
    fully_censored = draws[is_censored.groupby(table["g"]).transform("all")].to_numpy()
    assert np.corrcoef(fully_censored[::6].ravel(), fully_censored[1::6].ravel())[0, 1] > 0.4


def test_diagnostic_residuals_are_independent(fit):
    rows = fit._state.build_loo_predictive()
    rng = np.random.default_rng(0)
    residuals = np.array([rows.draw_independent_residuals(rng) for _ in range(30)])
    assert abs(np.mean(residuals[:, 1:] * residuals[:, :-1])) < 0.06
    assert residuals.std() == pytest.approx(1, abs=0.05)
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.01


def test_prior_draws_follow_the_stated_priors(table):
    # The prior applies at the covariates' means, so these have mean zero.
    data = table.assign(a=stats.zscore(table["t"]), b=stats.zscore(table["t"] ** 2))
    model = tg.TobitGAM("y ~ (1 + a + b | g) + ar(t, by=g)", data, lower=0.3, prior="smooth")
    prior = model.prior_predictive(1_000)["prior"]
    # Under LKJ(2) in three dimensions, each correlation is a beta(2.5, 2.5) on (-1, 1).
    for pair in prior["correlation"][0].T:
        assert stats.kstest(pair, stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > 0.001
    assert stats.kstest(prior["share"][0], stats.beta(0.5, 1, 0, 0.99).cdf).pvalue > 0.001


def test_compare_prefers_ar_and_reports_its_method():
    data, latent = simulate_series(1, "none", 90)
    data["y"] = latent.clip(0)
    fits = {x: tg.TobitGAM(f"y ~ s(year){x}", data, lower=0).fit() for x in ("", " + ar(date)")}
    ranked = tg.compare(fits)
    assert ranked["diff"][""] < -3 * ranked["se_diff"][""]
    assert "given the rest" in ranked["method"].iloc[0]
    assert fits[" + ar(date)"].cv["score"].max() == pytest.approx(ranked["score"].max(), abs=0.5)


def test_fit_many_splits_given_by_group():
    data = pd.concat(
        site_rows.assign(y=y.clip(0), site=k)
        for k in (0, 1)
        for site_rows, y in [simulate_series(k, "none", 90)]
    )
    fits = tg.fit_many("y ~ ar(date)", data, by="site", lower=0, n_jobs=1, progress=False)
    site_rows = data[data["site"] == 1]
    actual = fits.predict(site_rows, given=data)
    np.testing.assert_allclose(
        actual["estimate"], fits[1].predict(site_rows, given=site_rows)["estimate"]
    )


def test_a_missing_slope_is_named(table):
    shuffled = table.sample(frac=1, random_state=0)
    check = tg.TobitGAM("y ~ t + (1 | g)", shuffled, lower=0.3).fit().checks().loc["random slope"]
    assert check["status"] == "problem"
    assert "(1 + t | g)" in check["remedy"]


def test_given_rows_with_missing_response_are_ignored(fit, table):
    new = table.head(3).assign(g=-1)
    with pytest.warns(tg.TobitGAMWarning, match="Dropped 3 rows"):
        pd.testing.assert_frame_equal(
            fit.predict(new, given=new.assign(y=np.nan)), fit.predict(new)
        )


def test_given_with_few_rows_of_a_fitted_group_warns(table):
    data = table.assign(site=table["g"] // 10)
    fit = tg.TobitGAM("y ~ t + (1 | site/g)", data, lower=0.3).fit()
    with pytest.warns(tg.TobitGAMWarning, match="few of the fitted rows of site 0"):
        fit.predict(data.head(1), given=data.head(6))


def test_autocorrelation_along_a_numeric_covariate_is_named():
    data, latent = simulate_series(3, "none", 400, rows=600)
    data = data.assign(y=latent.clip(0), year=data["year"].astype(int))
    assert "ar(year)" in str(tg.TobitGAM("y ~ year", data, lower=0).fit().summary())


def test_linalg_error_becomes_fit_error(table, monkeypatch):
    def invert_singular_matrix(*_):
        return np.linalg.inv(np.zeros((2, 2)))

    monkeypatch.setattr(
        "bayes_tobitgam.fitting.ep.solver.estimate_negative_hessian", invert_singular_matrix
    )
    with pytest.raises(tg.FitError, match="did not converge"):
        tg.TobitGAM("y ~ (1 | g)", table, lower=0.3).fit()
