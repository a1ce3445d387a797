"""Truncation and hurdles."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg

TERMS = "nwifeinc + educ + exper + expersq + age + kidslt6 + kidsge6"
LABOR = tg.load_dataset("labour")
WORKING = LABOR[LABOR["hours"] > 0]


def build_hurdle_model(transform=None, terms=TERMS, data=LABOR, **options):
    return tg.TobitGAM(
        f"hours ~ {terms}", data, lower=0, hurdle=terms, transform=transform, **options
    )


def test_log_likelihoods_match_wooldridge():
    """Econometric Analysis of Cross Section and Panel Data, 2nd edition, table 17.2."""
    truncated = tg.TobitGAM(f"hours ~ {TERMS}", WORKING, lower=0, truncated=True).fit()
    fits = truncated, build_hurdle_model().fit(), build_hurdle_model("log").fit()
    expected = [-3390.648, -3791.950, -3894.928]
    assert [fit.log_likelihood for fit in fits] == pytest.approx(expected, abs=1e-3)
    probit = fits[1].coefficients().loc["hurdle: educ", ["estimate", "se"]]
    assert probit.tolist() == pytest.approx([0.1309, 0.0253], abs=1e-4)


def test_a_hurdle_is_tested_and_compared_against_the_tobit_model():
    tobit = tg.TobitGAM(f"hours ~ {TERMS}", LABOR, lower=0).fit()
    hurdle_fit = build_hurdle_model().fit()
    actual = hurdle_fit.test(against=tobit)
    assert (actual["statistic"], actual["df"]) == (pytest.approx(54.29, abs=0.01), 8)
    ranked = tg.compare(
        {"tobit": tobit, "hurdle": hurdle_fit, "log": build_hurdle_model("log").fit()}
    )
    assert list(ranked.index) == ["hurdle", "tobit", "log"]


@pytest.mark.parametrize("transform", [None, "log", "log10", "sqrt"])
@pytest.mark.filterwarnings("ignore:.*this average is biased")  # Hours are not log-normal.
def test_all_prediction_kinds_combine_hurdle_and_amount(transform, tmp_path):
    build_hurdle_model(transform, "educ + exper", sigma="age").fit().save(tmp_path / "fit.nc")
    fit = tg.load(tmp_path / "fit.nc")
    new = {"educ": [12], "exper": [10], "age": [40]}

    def predict_estimate(kind, **options):
        return fit.predict(new, kind=kind, **options)["estimate"].item()

    beta = fit.coefficients()["estimate"]
    p_above_hurdle = stats.norm.cdf(beta.filter(like="hurdle: ") @ [1, 12, 10])
    eta = predict_estimate("latent")
    sigma = predict_estimate("sigma")
    floor = -np.inf if transform in ("log", "log10") else -eta / sigma
    latent = stats.truncnorm.ppf((np.arange(200_000) + 0.5) / 200_000, floor, np.inf, eta, sigma)
    amounts = {None: np.positive, "log": np.exp, "log10": lambda x: 10**x, "sqrt": np.square}[
        transform
    ](latent)
    values = np.append(
        amounts, np.zeros(round(len(amounts) * (1 - p_above_hurdle) / p_above_hurdle))
    )
    expected = {
        "mean": values.mean(),
        "observed": values.mean(),
        "detected": amounts.mean(),
        "median": np.median(values),
        "p_detect": p_above_hurdle,
    }
    assert {kind: predict_estimate(kind) for kind in expected} == pytest.approx(expected, rel=1e-3)
    assert predict_estimate("quantile", q=0.2) == 0
    assert predict_estimate("p_exceed", threshold=0) == pytest.approx(p_above_hurdle)
    assert predict_estimate("p_exceed", threshold=900) == pytest.approx(
        (values > 900).mean(), rel=1e-3
    )
    assert predict_estimate("observed", upper=2000) == pytest.approx(
        values.clip(0, 2000).mean(), rel=1e-3
    )
    predictive = fit.predict(new, kind="new").iloc[0]
    np.testing.assert_allclose(
        predictive, [expected["median"], values.std(), 0, np.quantile(values, 0.975)], rtol=0.02
    )
    for q in (0.2, 0.8):
        assert fit.average(new, kind="quantile", q=q)["estimate"].item() == pytest.approx(
            predict_estimate("quantile", q=q), rel=0.02
        )
    above, below = (
        fit.average(LABOR.assign(educ=LABOR["educ"].clip(6, 16) + step)) for step in (0.01, -0.01)
    )
    slope = fit.marginal_effects(LABOR.assign(educ=LABOR["educ"].clip(6, 16)))["observed"].loc[
        "educ", "estimate"
    ]
    assert slope == pytest.approx((above - below)["estimate"].item() / 0.02, rel=1e-3)
    np.testing.assert_allclose(fit.impute(), LABOR["hours"])
    assert fit.log_predictive(LABOR).sum() == pytest.approx(fit.log_likelihood, abs=3)


def test_interval_of_median_at_the_hurdle_extends_above_it():
    fit = build_hurdle_model(terms="educ").fit()
    new = {"educ": [10]}
    for table in (fit.predict(new, kind="median"), fit.average(new, kind="median")):
        assert table["estimate"].item() == 0 < table["upper"].item()


def test_rounding_shifts_the_hurdle_and_limits_by_half_a_step(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=4_000)})
    data["y"] = rng.normal(0.5 + data["x"]).round().clip(0)
    data = data.assign(step=np.where(data["y"] > 0, 1, np.nan), zero=data["y"] == 0)
    fits = []
    common_options = {"lower": 0, "resolution": "step"}
    for options in ({}, {"censored": "zero"}, {"hurdle": "x"}):
        tg.TobitGAM("y ~ x", data, **common_options, **options).fit().save(tmp_path / "fit.nc")
        fits.append(fit := tg.load(tmp_path / "fit.nc"))
        actual = [fit.average(kind=kind)["estimate"].item() for kind in ("p_detect", "observed")]
        np.testing.assert_allclose(actual, [1 - data["zero"].mean(), data["y"].mean()], atol=0.04)
    fits.append(tg.TobitGAM("y ~ x", data[~data["zero"]], truncated=True, **common_options).fit())
    for table in (fit.coefficients()[:2] for fit in fits):
        assert (abs(table["estimate"] - [0.5, 1]) < 3 * table["se"]).all()
    assert fits[2].test(against=fits[0])["p"] > 0.001


def test_checks_suggest_a_hurdle_and_then_its_terms():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=600)})
    data["y"] = rng.normal(9, 1, 600) * (rng.normal(data["x"] ** 2 - 1) > 0)
    for options, remedy in (({}, "hurdle="), ({"hurdle": "x"}, "In hurdle=, replace x with s(x)")):
        remedies = tg.TobitGAM("y ~ 1", data, lower=0, **options).fit().checks()["remedy"]
        assert remedies.str.contains(remedy, regex=False).any()


def test_truncated_fit_predicts_population_and_observed_means():
    fit = tg.TobitGAM(
        "hours ~ educ + offset(10 * exper)", WORKING, lower=0, upper=5000, truncated=True
    ).fit()
    eta = fit.predict(kind="latent")["estimate"]
    distribution = stats.truncnorm(-eta / fit.sigma, (5000 - eta) / fit.sigma, eta, fit.sigma)
    np.testing.assert_allclose(fit.predict()["estimate"], eta)
    np.testing.assert_allclose(fit.predict(kind="observed")["estimate"], distribution.mean())
    np.testing.assert_allclose(
        fit.residuals(), stats.norm.ppf(distribution.cdf(WORKING["hours"])), atol=1e-7
    )
    assert fit.log_likelihood == pytest.approx(distribution.logpdf(WORKING["hours"]).sum())
    assert fit.log_predictive(WORKING).sum() == pytest.approx(fit.log_likelihood, abs=2)


def test_clustered_hurdle_amount_matches_truncated_fit():
    joint = build_hurdle_model(terms="educ + age").fit(cluster="exper").coefficients()
    amount = tg.TobitGAM("hours ~ educ + age", WORKING, lower=0, truncated=True).fit(
        cluster="exper"
    )
    columns = ["estimate", "se"]
    pd.testing.assert_frame_equal(joint[columns][:3], amount.coefficients()[columns], rtol=2e-3)


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_hurdle_smooths_appear_in_tables_plots_and_report(prior, tmp_path):
    fit = build_hurdle_model("log", "s(exper) + educ", prior=prior).fit()
    assert set(fit.curves()["term"]) == set(fit.kappa) == {"s(exper)", "hurdle: s(exper)"}
    assert fit.test("hurdle: s(exper)")["p"] < 1e-6
    assert "probit" in fit.plot().axes[1].get_ylabel()
    assert "the mean rises" in fit.report(tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_nuts_agrees_with_the_fit():
    fit = build_hurdle_model(terms="s(exper) + educ", prior="smooth").fit()
    posterior = fit.sample(progress=False)
    for compute_table in (lambda result: result.coefficients(), lambda result: result.average()):
        approximate = compute_table(fit)
        sampled = compute_table(posterior)
        assert (abs(approximate["estimate"] - sampled["estimate"]) < 0.5 * approximate["se"]).all()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Pareto k")  # One row lies near the threshold.
        assert posterior.loo().elpd_i.sum() == pytest.approx(-fit.aic / 2, abs=5)
    zeros = posterior.to_arviz(predictive=True)["posterior_predictive"]["y"] == 0
    assert float(zeros.mean()) == pytest.approx(325 / 753, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": 0, "truncated": True}, "no such row can have been recorded"),
        ({"lower": -1, "upper": 3000, "truncated": True}, "no such row"),
        ({"truncated": True}, "needs lower= or upper="),
        ({"lower": 0, "truncated": 0.0}, "True or False"),
        ({"hurdle": "educ"}, "as in lower=0"),
        ({"hurdle": "educ", "lower": "kidslt6"}, "one value"),
        ({"hurdle": "educ", "lower": -5}, "No value of hours is at the hurdle"),
        (
            {"hurdle": "educ", "lower": 0, "truncated": True},
            "hurdle= cannot be combined with truncated=True",
        ),
        ({"hurdle": "educ", "lower": 0, "errors": "mixture"}, "normal errors"),
        ({"hurdle": "re(age)", "lower": 0}, "cannot have random effects"),
        ({"hurdle": "C(kidslt6)", "lower": 0}, "no row with kidslt6 == 3 passes"),
        ({"lower": 0, "resolution": -1}, "step that values were rounded to"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        tg.TobitGAM("hours ~ educ", LABOR, **options).fit()
