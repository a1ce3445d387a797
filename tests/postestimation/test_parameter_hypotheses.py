"""`test_hypothesis` and `compute_r2`, against least squares and the parameters' own tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_data
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.model.draws import Draws
from simulations.dependent_rows import simulate_visits

COLUMNS = ["estimate", "se", "lower", "upper"]


@pytest.fixture(scope="module")
def table():
    return simulate_data(120)


@pytest.fixture(scope="module")
def fit(table):
    return tg.TobitGAM("latent ~ x + z * site", table, lower=-99).fit(time=False)


@pytest.fixture(scope="module")
def least_squares(table):
    """Return the design matrix, coefficients, covariance and residual df of `fit`'s model."""
    levels = [table["site"] == level for level in ("B", "Weir")]
    slopes = [table["z"] * is_level for is_level in levels]
    x = np.column_stack([np.ones(len(table)), table["x"], table["z"], *levels, *slopes])
    coefficients, (sum_of_squares,), *_ = np.linalg.lstsq(x, table["latent"])
    df = len(x) - x.shape[1]
    return x, coefficients, np.linalg.inv(x.T @ x) * sum_of_squares / df, df


@pytest.fixture(scope="module")
def mixed_posterior():
    """Return a posterior whose draws are from the fit's approximation, as a substitute for NUTS."""
    data, latent = simulate_visits(3, length=0.7)
    formula = "y ~ t + arm + (1 + t | g) + ar(t, by=g)"
    model = tg.TobitGAM(formula, data.assign(y=latent.clip(0.3)), lower=0.3, errors="student_t")
    state = model.fit()._state
    return tg.Posterior(replace(state, draws=Draws(state.sample_approximation())))


def test_a_linear_hypothesis_has_the_t_interval_of_least_squares(fit, least_squares):
    _, coefficients, covariance, df = least_squares
    contrast = np.array([0, 0, 1, 0, 0, 2, 0])
    estimate = contrast @ coefficients - 0.4
    se = np.sqrt(contrast @ covariance @ contrast)
    row = fit.test_hypothesis("z + 2 * z:site[T.B] < 0.8 / 2", prob=0.9).iloc[0]
    expected = [estimate, *stats.t.interval(0.9, df, estimate, se), stats.t.cdf(-estimate / se, df)]
    np.testing.assert_allclose(row[["estimate", "lower", "upper", "probability"]], expected, 1e-5)


def test_a_ratio_has_the_interval_of_fieller(fit, least_squares):
    _, coefficients, covariance, df = least_squares
    a, b = coefficients[[1, 2]]
    variances = stats.t.ppf(0.975, df) ** 2 * covariance[1:3, 1:3]
    quadratic = [b**2 - variances[1, 1], -2 * (a * b - variances[0, 1]), a**2 - variances[0, 0]]
    lower, upper = np.sort(np.roots(quadratic))
    actual = fit.test_hypothesis({"ratio": "`x` / z", "bound": f"x / z > {lower}"})
    assert actual.loc["ratio", "estimate"] == pytest.approx(a / b)
    assert actual.loc["ratio", "lower"] == pytest.approx(lower, rel=0.08)
    assert actual.loc["ratio", "upper"] == pytest.approx(upper, rel=0.08)
    assert actual.loc["bound", "probability"] == pytest.approx(0.975, abs=0.012)


def test_each_name_reproduces_its_row_of_a_posteriors_tables(mixed_posterior):
    methods = ("coefficients", "scales", "autocorrelation", "error_parameters")
    tables = [getattr(mixed_posterior, method)() for method in methods]
    sigma = mixed_posterior.summary().tables["Standard deviations"].loc[["sigma"]]
    expected = pd.concat([*tables, sigma])[COLUMNS]
    assert {"cor(1, t|g)", "t|g", "share", "range", "df"} < set(expected.index)
    actual = mixed_posterior.test_hypothesis(list(expected.index))
    np.testing.assert_allclose(actual[COLUMNS], expected, rtol=1e-6)


def test_a_posteriors_probability_is_the_fraction_of_its_draws(mixed_posterior):
    scale, sigma = mixed_posterior.test_hypothesis(["1|g", "sigma"], draws=True).to_numpy()[0].T
    fraction = scale**2 / (scale**2 + sigma**2)
    threshold = np.quantile(fraction, 0.3)
    row = mixed_posterior.test_hypothesis(f"1|g^2 / (1|g^2 + sigma**2) <= {threshold}").iloc[0]
    assert row["probability"] == pytest.approx(0.3, abs=1e-3)
    assert row["estimate"] == pytest.approx(np.median(fraction) - threshold)


def test_an_ambiguous_name_must_be_qualified_by_its_table(table):
    data = table.rename(columns={"z": "sigma"})
    fit = tg.TobitGAM("y ~ sigma", data, lower=0).fit()
    with pytest.raises(tg.TobitGAMError, match=r"coefficients\.sigma or scales\.sigma"):
        fit.test_hypothesis("sigma > 1")
    estimates = fit.test_hypothesis(["coefficients.sigma", "scales.sigma"])["estimate"]
    np.testing.assert_allclose(estimates, [fit.coefficients()["estimate"]["sigma"], fit.sigma])


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("site[T.C] > 0", r"Cannot read.*site\[T\.B\]"),
        ("depth > 0", "Cannot read"),
        ("0 < x < 1", "Cannot read"),
        ("x.real > 0", "Cannot read"),
        ("print(x) > 0", "Cannot read"),
        ("", "Cannot read"),
        ("x = z", r"test\(\)"),
        ("2 > 1", "names no parameter"),
        ("log(x) > 0", "undefined at 100%"),
        ("x / 0", "infinite or undefined"),
        ("x > 9**9**9", "infinite or undefined"),
        ("-" * 900 + "x", "at most"),
        ([], "list or dict"),
        (["x", 3], "list or dict"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_hypothesis_is_rejected(fit, hypothesis, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        fit.test_hypothesis(hypothesis)


def test_r2_without_censoring_is_that_of_least_squares(fit, table, least_squares):
    x, coefficients, *_ = least_squares
    row = fit.compute_r2().loc["r2"]
    assert row["estimate"] == pytest.approx(
        np.corrcoef(x @ coefficients, table["latent"])[0, 1] ** 2
    )
    assert row["lower"] < row["estimate"] < row["upper"] < row["lower"] + 0.25


def test_r2_under_heavy_censoring_is_that_of_the_latent_response():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3_000)
    sigma = np.exp(0.3 * x)
    latent = x + sigma * rng.normal(size=len(x))
    limit = np.quantile(latent, 0.7)
    data = pd.DataFrame({"x": x, "y": latent.clip(limit)})
    row = tg.TobitGAM("y ~ x", data, lower=limit, sigma="x").fit().compute_r2().loc["r2"]
    assert row["estimate"] == pytest.approx(1 / (1 + np.mean(sigma**2)), abs=3 * row["se"])
    assert row["se"] < 0.04


def test_r2_with_random_effects_matches_the_draws_of_the_predictions(mixed_posterior):
    eta, fixed = (
        mixed_posterior.predict(kind="latent", random=random, draws=True).var("row").to_numpy()[0]
        for random in ("include", "zero")
    )
    parameters = mixed_posterior.test_hypothesis(["sigma", "share", "df"], draws=True)
    sigma, share, df = parameters.to_numpy()[0].T
    noise_variance = np.where(df > 2, df / (df - 2), np.inf)
    total = eta + sigma**2 * (share + (1 - share) * noise_variance)
    actual = mixed_posterior.compute_r2(draws=True)
    np.testing.assert_allclose(actual.sel(row="r2")[0], eta / total, rtol=1e-6)
    np.testing.assert_allclose(actual.sel(row="marginal_r2")[0], fixed / total, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hurdle": "z"}, "hurdle="),
        ({"lower": 0, "errors": "student_t", "df": 2}, "finite variance"),
    ],
)
def test_r2_is_rejected_where_it_is_undefined(table, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        tg.TobitGAM("y ~ z", table, **options).fit().compute_r2()


def test_hypotheses_and_r2_work_by_group_and_after_loading(table, tmp_path):
    fits = tg.fit_many("y ~ s(x) + z", table, by="site", lower=0, prior="smooth", progress=False)
    fits["A"].save(tmp_path / "fit.nc")
    loaded = tg.load(tmp_path / "fit.nc")
    for compute in (lambda fit: fit.test_hypothesis("z / sigma > 1"), tg.Fit.compute_r2):
        stacked = fits.stack(compute).set_index("site")
        np.testing.assert_allclose(stacked.loc[["A"], COLUMNS], compute(loaded)[COLUMNS])
