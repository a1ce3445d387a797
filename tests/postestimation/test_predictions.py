import math

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_data
from scipy import stats

import bayes_tobitgam as tg

# The mean is 0 and the maximum-likelihood sigma is 1.
STANDARDIZED_DATA = pd.DataFrame({"y": [-1.0, 1.0] * 10})


@pytest.mark.parametrize(
    ("kind", "value"), [("observed", 0.399), ("detected", 0.798), ("p_detect", 0.5)]
)
def test_a_standard_normal_censored_at_zero(kind, value):
    fit = tg.TobitGAM("y ~ 1", STANDARDIZED_DATA, lower=-math.inf).fit()
    table = fit.predict(kind=kind, lower=0)
    assert table.columns.name == kind
    assert table["estimate"][0] == pytest.approx(value, abs=1e-3)
    assert fit.predict()["estimate"][0] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("transform", ["log", "log10"])
def test_a_standard_lognormal_in_either_base(transform):
    data = np.exp(STANDARDIZED_DATA)
    fit = tg.TobitGAM("y ~ 1", data, lower=0, transform=transform).fit()
    distribution = stats.lognorm(1)
    limits = {"lower": 0.5, "upper": 3}
    expected = {
        "p_detect": distribution.cdf(3) - distribution.cdf(0.5),
        "detected": distribution.expect(lb=0.5, ub=3, conditional=True),
        "observed": 0.5 * distribution.cdf(0.5)
        + distribution.expect(lb=0.5, ub=3)
        + 3 * distribution.sf(3),
    }
    assert fit.predict(kind="median")["estimate"][0] == pytest.approx(1)
    assert fit.predict(kind="mean")["estimate"][0] == pytest.approx(1.649, abs=1e-3)
    # The variance of mu + sigma**2 / 2 is 1 / n + 1 / (2 n).
    assert fit.predict(kind="mean")["se"][0] == pytest.approx(np.sqrt(np.e * 1.5 / 20))
    assert fit.log_likelihood == pytest.approx(distribution.logpdf(data["y"]).sum())
    for kind, value in expected.items():
        assert fit.predict(kind=kind, **limits)["estimate"][0] == pytest.approx(value)


@pytest.mark.parametrize("kind", ["latent", "mean", "median", "observed", "detected", "p_detect"])
def test_a_fit_and_its_posterior_agree_with_many_rows(kind):
    data = simulate_data(4000).assign(y=lambda table: np.exp(table["y"]))
    fit = tg.TobitGAM("y ~ s(x) + z", data, lower=1, transform="log", kappa=8).fit()
    posterior = fit.sample(progress=False)
    new = data.head(5)
    actual = fit.predict(new, kind=kind)
    expected = posterior.predict(new, kind=kind)
    assert (actual - expected).abs().div(expected["se"], axis=0).max(axis=None) < 0.4
    np.testing.assert_allclose(fit.log_predictive(new), posterior.log_predictive(new), atol=0.01)
    np.testing.assert_allclose(
        fit.predict(new, kind="new"), posterior.predict(new, kind="new"), 0.05
    )


@pytest.mark.filterwarnings("ignore:Extrapolating")
def test_intervals_stay_in_range_far_from_the_limit(data):
    fit = tg.TobitGAM("y ~ z", data, lower=0).fit()
    extreme_rows = pd.DataFrame({"z": [-200, -20, 0, 20, 200]})
    probability = fit.predict(extreme_rows, kind="p_detect")
    assert ((probability >= 0) & (probability <= 1)).all(axis=None)
    assert (fit.predict(extreme_rows, kind="observed") >= 0).all(axis=None)
    assert (fit.predict(extreme_rows, kind="detected") > 0).all(axis=None)


def test_extrapolation_is_linear_with_wider_bands_and_one_warning(data):
    data["year"] = 2000 + (20 * data["x"]).round()
    fit = tg.TobitGAM("y ~ s(year) + s(z)", data, lower=0, kappa=5).fit()
    new = pd.DataFrame({"year": [2020 - 1e-6, 2020, 2021, 2050], "z": [0, 0, 0, 0]})
    with pytest.warns(tg.TobitGAMWarning, match=r"s\(year\) in 2 rows") as caught:
        table = fit.predict(new)
    assert [warning.filename for warning in caught] == [__file__]
    slopes = np.diff(table["estimate"]) / np.diff(new["year"])
    np.testing.assert_allclose(slopes, slopes[0], rtol=1e-4)
    assert (np.diff(table["upper"] - table["lower"]) > 0).all()


def test_an_unseen_level_is_rejected(data):
    fit = tg.TobitGAM("y ~ C(site)", data[data["site"] != "Weir"], lower=0).fit()
    with pytest.raises(tg.DataError, match="'Weir'"):
        fit.predict(data)


def test_rows_keep_their_index_and_missing_values_give_nan(result):
    new = pd.DataFrame({"week": [50, None, 50], "day_of_year": 100}, index=["a", "b", "a"])
    table = result.predict(new)
    assert table.index.equals(new.index)
    assert table.isna().all(axis=1).tolist() == [False, True, False]
    assert result.predict(new.iloc[:0]).shape == (0, 4)


def test_unknown_limits_are_rejected(result):
    with pytest.raises(tg.DataError, match="lower limit is not known for 56 rows"):
        result.predict(kind="p_detect")


def test_limits_come_from_the_new_rows(data):
    fit = tg.TobitGAM("y ~ z", data.assign(limit=0.0), lower="limit").fit()
    new = pd.DataFrame({"z": 0, "limit": [0, 1]})
    distribution = stats.norm(fit.coefficients()["estimate"]["Intercept"], fit.sigma)
    np.testing.assert_allclose(
        fit.predict(new, kind="p_detect")["estimate"], distribution.sf([0, 1])
    )
    with pytest.raises(tg.DataError, match="no column 'limit'"):
        fit.predict(new[["z"]], kind="observed")


def test_log_predictive_is_close_to_students_t_without_censoring():
    data = simulate_data(30)
    fit = tg.TobitGAM("latent ~ 1", data, lower=-math.inf).fit()
    distribution = stats.t(29, data["latent"].mean(), data["latent"].std() * np.sqrt(1 + 1 / 30))
    np.testing.assert_allclose(
        fit.log_predictive(data), distribution.logpdf(data["latent"]), atol=0.06
    )


def test_curves_are_centered_and_sum_to_the_predictor(ammonium_fit):
    table = ammonium_fit.curves(at=tg.load_dataset("ammonium"))
    assert list(table) == ["term", "week", "day_of_year", "estimate", "se", "lower", "upper"]
    components = table["estimate"].to_numpy().reshape(2, -1)
    np.testing.assert_allclose(components.mean(axis=1), 0, atol=1e-12)
    total = components.sum(axis=0) + ammonium_fit.coefficients()["estimate"]["Intercept"]
    np.testing.assert_allclose(total, ammonium_fit.predict(kind="latent")["estimate"])


def test_a_posteriors_band_is_the_equal_tailed_interval_of_its_draws(data):
    posterior = tg.TobitGAM("y ~ s(x)", data, lower=0, kappa=5).fit().sample(progress=False)
    draws = posterior.to_arviz()["posterior"]["beta"].to_numpy().ravel()
    row = posterior.coefficients(prob=0.8).loc["Intercept"]
    np.testing.assert_allclose(
        row[["lower", "estimate", "upper"]], np.quantile(draws, [0.1, 0.5, 0.9])
    )


def test_the_curve_of_an_expression_is_also_given_by_its_column(data):
    fit = tg.TobitGAM("y ~ s(log(term))", data.assign(term=data["x"]), lower=0, kappa=4).fit()
    table = fit.curves("s( log(term) )")
    np.testing.assert_allclose(np.log(table["term_"]), table["log(term)"])
    assert set(table["term"]) == {"s(log(term))"}
    with pytest.raises(tg.TobitGAMError, match=r"Choose from 's\(log\(term\)\)'"):
        fit.curves("s(z)")


def test_one_column_for_both_limits_is_rejected_for_predictions(data):
    side = np.select([data["latent"] < 0, data["latent"] > 1.5], ["<", ">"], "=")
    data = data.assign(side=side, limit=np.where(side == ">", 1.5, 0), y=data["y"].clip(0, 1.5))
    fit = tg.TobitGAM("y ~ x", data, censored="side", lower="limit", upper="limit").fit()
    with pytest.raises(tg.DataError, match="Pass lower="):
        fit.predict(data, kind="p_detect")
