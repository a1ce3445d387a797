import math

import numpy as np
import pandas as pd
import pytest
from helpers import AMMONIUM_FORMULA, add_bounds, simulate_data
from scipy import stats

import bayes_tobitgam as tg


@pytest.fixture(scope="module")
def labor_case():
    data = tg.load_dataset("labour")
    formula = "hours ~ educ + exper + I(exper**2) + city"
    x = np.column_stack(
        [data["educ"] ** 0, data["educ"], data["exper"], data["exper"] ** 2, data["city"]]
    )
    return data, x, tg.TobitGAM(formula, data, lower=0).fit()


def test_marginal_effects_match_the_linear_tobit_closed_forms(labor_case):
    data, x, fit = labor_case
    beta = fit.coefficients()["estimate"].to_numpy()
    sigma = fit.sigma
    z = x @ beta / sigma
    inverse_mills_ratio = stats.norm.pdf(z) / stats.norm.cdf(z)
    factors = [
        1,
        stats.norm.cdf(z),
        1 - inverse_mills_ratio * (z + inverse_mills_ratio),
        stats.norm.pdf(z) / sigma,
    ]
    effects = fit.marginal_effects().xs("estimate", axis=1, level=1)
    assert list(effects) == ["mean", "observed", "detected", "p_detect"]
    for name, slope in (("educ", beta[1]), ("exper", beta[2] + 2 * beta[3] * data["exper"])):
        np.testing.assert_allclose(effects.loc[name], [np.mean(slope * f) for f in factors], 1e-5)
    z_without_city = z - beta[4] * data["city"] / sigma
    change = np.mean(
        stats.norm.cdf(z_without_city + beta[4] / sigma) - stats.norm.cdf(z_without_city)
    )
    assert effects.loc["city", "p_detect"] == pytest.approx(change)
    mean_effect = fit.marginal_effects()["mean"].loc["educ"]
    mean_effect = mean_effect.drop("p_positive")
    np.testing.assert_allclose(
        mean_effect, fit.coefficients().loc["educ", mean_effect.index], rtol=1e-5
    )


def test_the_delta_method_agrees_with_simulating_the_parameters(labor_case):
    _, x, fit = labor_case
    draws = fit.to_arviz()["posterior"].isel(chain=0)
    beta = draws["beta"].to_numpy()
    sigma = draws["sigma"].to_numpy()
    simulated = beta[:, 1] * stats.norm.cdf(x @ beta.T / sigma).mean(axis=0)
    assert fit.marginal_effects()["observed"]["se"]["educ"] == pytest.approx(simulated.std(), 0.05)


def test_marginal_effects_of_factors_dates_and_steps(data):
    data["date"] = pd.Timestamp("2001") + pd.to_timedelta(365.2425 * data["z"], "D")
    fit = tg.TobitGAM("y ~ site + date + I(x > 0.5)", data, lower=0).fit()
    effects = fit.marginal_effects(kinds=["mean"])["mean"]
    beta = fit.coefficients()["estimate"]
    assert list(effects.index) == ["site: B - A", "site: Weir - A", "date (per year)", "x (+1)"]
    expected = beta.iloc[1:] * [1, 1, 1, (data["x"] <= 0.5).mean()]
    np.testing.assert_allclose(effects["estimate"], expected, rtol=1e-6)


def test_a_dates_marginal_effect_is_its_trend_and_not_its_season():
    data = pd.DataFrame({"date": pd.date_range("1990", "2000", freq="7D")}).query(
        "date.dt.month < 8"
    )
    years = (data["date"] - pd.Timestamp("1990")).dt.days / 365.2425
    data["y"] = (
        np.random.default_rng(0).normal(0.05 * years + np.cos(2 * np.pi * years), 0.1).clip(0)
    )
    fit = tg.TobitGAM("y ~ date + s(date, period='year')", data, lower=0, prior="smooth").fit()
    assert fit.marginal_effects()["mean"]["estimate"].item() == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("kind", ["latent", "mean", "median", "detected", "p_exceed"])
def test_an_average_of_one_row_is_its_prediction(result, kind):
    data = tg.load_dataset("ammonium").iloc[[30, 60]]
    options = {"detected": {"lower": 0.01}, "p_exceed": {"threshold": 0.02}}.get(kind, {})
    averages = result.average(data, kind=kind, by="week", **options)[["estimate", "se"]]
    np.testing.assert_allclose(
        averages, result.predict(data, kind=kind, **options).iloc[:, :2], 1e-5
    )


def test_averages_by_group_are_means_of_predictions(ammonium_fit):
    years = tg.load_dataset("ammonium")["date"].dt.year
    expected = ammonium_fit.predict()["estimate"].groupby(years).mean()
    pd.testing.assert_series_equal(ammonium_fit.average(by=years)["estimate"], expected)


def test_an_average_includes_the_uncertainty_of_random_effects(data):
    fit = tg.TobitGAM(
        "y ~ z + re(id)",
        data.assign(id=data.index // 2, y=data["y"] + data.index // 2 % 3),
        lower=0,
    ).fit()
    averages = fit.average(kind="latent", by=np.arange(200))
    np.testing.assert_allclose(averages, fit.predict(kind="latent"), rtol=1e-6)


def test_a_percent_change_under_a_log_matches_the_coefficient(data):
    fit = tg.TobitGAM(
        "y ~ s(x) + z", data.assign(y=np.exp(data["y"])), lower=1, transform="log"
    ).fit()
    slope = fit.coefficients().loc["z", ["estimate", "lower", "upper"]]
    change = fit.contrast({"z": 0}, {"z": 2}, kind="mean", scale="percent").iloc[0]
    np.testing.assert_allclose(change[slope.index], 100 * np.expm1(2 * slope), rtol=2e-3)
    with pytest.raises(tg.DataError, match="does not use 'site'"):
        fit.contrast({"site": "A"}, {"site": "B"})
    with pytest.raises(tg.TobitGAMError, match="logarithms"):
        fit.contrast({"z": -2}, {"z": 0}, kind="latent", scale="ratio")


def test_exceedance_is_in_the_responses_units(ammonium_fit):
    distribution = stats.lognorm(
        ammonium_fit.sigma, scale=ammonium_fit.predict(kind="median")["estimate"]
    )
    probability = ammonium_fit.predict(kind="p_exceed", threshold=0.02)["estimate"]
    np.testing.assert_allclose(probability, distribution.sf(0.02))
    with pytest.raises(tg.TobitGAMError, match="threshold="):
        ammonium_fit.predict(kind="p_exceed")


@pytest.mark.parametrize("term", ["s(x)", "s(x, period=1)"])
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_match_finite_differences(data, term, order):
    fit = tg.TobitGAM(f"y ~ {term}", data, lower=0, kappa=7).fit()
    below, at, above = (
        pd.DataFrame({"x": np.array([0.2, 0.55, 0.9]) + h}) for h in (-1e-6, 0, 1e-6)
    )
    before, after = (fit.curves(at=x, derivative=order - 1)["estimate"] for x in (below, above))
    np.testing.assert_allclose(
        fit.curves(at=at, derivative=order)["estimate"], (after - before) / 2e-6, 1e-5
    )


def test_the_ratio_scale_exponentiates_the_curve(result):
    columns = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(
        result.curves(scale="ratio")[columns], np.exp(result.curves()[columns])
    )


def test_a_parabolas_simultaneous_band_is_scheffes(data):
    fit = tg.TobitGAM("latent ~ s(x)", data, lower=-math.inf, kappa=3).fit()
    band = fit.curves(simultaneous=True)
    pointwise = fit.curves()
    width_ratio = (band["upper"] - band["estimate"]) / (pointwise["upper"] - pointwise["estimate"])
    scheffe = np.sqrt(2 * stats.f.ppf(0.95, 2, 197)) / stats.t.ppf(0.975, 197)
    # The centered parabola's basis vectors span a half-circle, so Scheffe's bound is attained.
    np.testing.assert_allclose(width_ratio, scheffe, rtol=0.03)


@pytest.mark.filterwarnings("ignore:Too few values")
def test_a_cross_validated_simultaneous_band_covers_the_true_curve():
    is_covered = []
    for seed in range(60):
        data = simulate_data(150, seed)
        fit = tg.TobitGAM("y ~ s(x) + z + site", data, lower=0, prior="flat").fit()
        band = fit.curves(simultaneous=True)
        truth = np.sin(6 * band["x"]) - np.sin(6 * data["x"]).mean()
        is_covered.append(truth.between(band["lower"], band["upper"]).all())
    assert np.mean(is_covered) > 0.9


def test_a_posterior_simultaneous_band_has_nominal_coverage():
    data = tg.load_dataset("ammonium")
    model = tg.TobitGAM(AMMONIUM_FORMULA, data, censored="nondetect", transform="log", kappa=5)
    ammonium_posterior = model.fit().sample(progress=False)
    band = ammonium_posterior.curves("s(week)", at=data, simultaneous=True, prob=0.8)
    theta = ammonium_posterior.to_arviz()["posterior"]["theta"].to_numpy().reshape(4000, -1)
    curves = theta[:, :4] @ ammonium_posterior.to_pymc()["x"].get_value()[:, 1:5].T
    is_covered = ((curves >= band["lower"].to_numpy()) & (curves <= band["upper"].to_numpy())).all(
        axis=1
    )
    assert is_covered.mean() == pytest.approx(0.8, abs=0.02)


def test_a_joint_test_without_censoring_is_the_f_test(data):
    fit = tg.TobitGAM("latent ~ site", data, lower=-math.inf).fit()
    expected = stats.f_oneway(*(rows for _, rows in data.groupby("site")["latent"])).pvalue
    assert fit.test("site")["p"] == pytest.approx(expected)
    assert fit.test("site[T.B]", "site[T.Weir]")["p"] == pytest.approx(expected)
    with pytest.raises(tg.TobitGAMError, match="no term 'z'"):
        fit.test("z")


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_smooth_term_test_has_nominal_size_and_full_power(prior):
    p_values = []
    for seed in range(150):
        data = simulate_data(120, seed).assign(
            noise=np.random.default_rng([1, seed]).uniform(size=120)
        )
        data["y"] = data["latent"].clip(limit := data["latent"].quantile(0.4))
        fit = tg.TobitGAM(
            "y ~ s(x) + s(noise) + z",
            data,
            lower=limit,
            prior=prior,
            kappa=[4, 6, 8] if prior == "flat" else None,
        ).fit()
        p_values.append([fit.test(term)["p"] for term in ("s(noise)", "s(x)")])
    false_positive_count, true_positive_count = (np.array(p_values) < 0.05).sum(axis=0)
    assert false_positive_count <= stats.binom.ppf(0.995, 150, 0.05)
    assert true_positive_count == 150


def test_imputed_values_are_truncated_normal_means_and_draws():
    data = add_bounds(simulate_data(2000))
    fit = tg.TobitGAM("interval(lo, hi) ~ s(x) + z", data, kappa=6).fit()
    censored = data[data["lo"] != data["hi"]]
    mean = fit.predict()["estimate"]
    lo = censored["lo"].fillna(-np.inf)
    hi = censored["hi"].fillna(np.inf)
    location = mean[censored.index]
    distribution = stats.truncnorm(
        (lo - location) / fit.sigma, (hi - location) / fit.sigma, location, fit.sigma
    )
    imputed = fit.impute()
    draws = fit.impute(200)
    np.testing.assert_allclose(imputed[censored.index], distribution.mean(), atol=1e-8)
    assert imputed.drop(censored.index).equals(data["lo"].drop(censored.index))
    assert (
        draws.loc[censored.index].ge(lo, axis=0) & draws.loc[censored.index].le(hi, axis=0)
    ).all(axis=None)
    assert stats.kstest(distribution.cdf(draws.loc[censored.index, 0]), "uniform").pvalue > 0.001
