"""Joint draws and `given=` intervals, against the conditional normal distribution and a truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.model.draws import Draws
from simulations.dependent_rows import simulate_visits

FORMULA = "y ~ t + (1 + t | g) + (1 | site) + ar(t, by=g)"
# Patients -1 and -2 share a site, and none of these labels was fitted.
NEW = pd.DataFrame(
    {
        "g": [-1, -2, -1, -3, -1, -3],
        "site": [-1, -1, -1, -2, -1, -2],
        "t": [1.5, 1, 0.5, 1, 1.3, 1.2],
    }
)
HISTORY = pd.DataFrame({"g": -1, "site": -1, "t": [-1.5, -0.5, 0.2], "y": [0.4, 1.9, 1.1]})


@pytest.fixture(scope="module")
def data():
    table, latent = simulate_visits(0, patients=120, rows=8, length=0.7)
    site = table["g"] // 4
    return table.assign(site=site, y=latent + np.random.default_rng(0).normal(0, 0.7, 30)[site])


@pytest.fixture(scope="module")
def fit(data):
    return tg.TobitGAM(FORMULA, data, lower=-np.inf).fit()


@pytest.fixture(scope="module")
def log_fit(data):
    table = data.assign(y=np.exp(data["y"]))
    return tg.TobitGAM("y ~ t + (1 + t | g)", table, lower=1e-9, transform="log").fit(time=False)


def build_posterior(fit):
    """Return a posterior whose draws come from the normal approximation."""
    draws = Draws(fit._state.sample_approximation().reshape(4, 1_000, -1))
    return tg.Posterior(replace(fit._state, draws=draws))


def draw_predictions(result, new, **options):
    """Return the draws of `predict`, by row and draw."""
    return result.predict(new, draws=True, **options).to_numpy().reshape(-1, len(new)).T


def compute_covariances(fit, rows):
    """Return the covariance of the random effects, that of the AR term, and the noise variance."""
    scales = fit.scales()["estimate"]
    share, ar_range = fit.autocorrelation()["estimate"]
    t = rows["t"].to_numpy()
    is_same_patient = np.equal.outer(*[rows["g"].to_numpy()] * 2)
    is_same_site = np.equal.outer(*[rows["site"].to_numpy()] * 2)
    intercept_sd, slope_sd, correlation = scales[["1|g", "t|g", "cor(1, t|g)"]]
    patient = intercept_sd**2 + slope_sd**2 * np.outer(t, t)
    patient += correlation * intercept_sd * slope_sd * np.add.outer(t, t)
    effects = is_same_patient * patient + is_same_site * scales["1|site"] ** 2
    ar_correlation = is_same_patient * np.exp(-abs(np.subtract.outer(t, t)) / ar_range)
    return effects, share * fit.sigma**2 * ar_correlation, (1 - share) * fit.sigma**2


def compute_conditional_normal(fit, new, given):
    """Return the mean and covariance of the latent values, with the coefficients' uncertainty."""
    rows = pd.concat([given, new])
    effects, ar_term, noise_variance = compute_covariances(fit, rows)
    latent = effects + ar_term
    count = len(given)
    observed = latent[:count, :count] + noise_variance * np.eye(count)
    gain = np.linalg.solve(observed, latent[:count, count:]).T
    x = np.column_stack([np.ones(len(rows)), rows["t"]])
    loadings = x[count:] - gain @ x[:count]
    mean = loadings @ fit.coefficients()["estimate"].to_numpy() + gain @ given["y"].to_numpy()
    covariance = latent[count:, count:] - gain @ latent[:count, count:]
    return mean, covariance + loadings @ fit.covariance().to_numpy() @ loadings.T


def assert_draws_have_covariance(draws, expected):
    expected_sd = np.sqrt(expected.diagonal())
    np.testing.assert_allclose(draws.std(axis=1), expected_sd, rtol=0.06)
    expected_correlation = expected / np.outer(expected_sd, expected_sd)
    np.testing.assert_allclose(np.corrcoef(draws), expected_correlation, atol=0.06)


@pytest.mark.parametrize("given_count", [0, 3])
@pytest.mark.parametrize("is_posterior", [False, True])
def test_new_draws_match_the_conditional_normal(fit, given_count, is_posterior):
    mean, covariance = compute_conditional_normal(fit, NEW, HISTORY.head(given_count))
    covariance += compute_covariances(fit, NEW)[2] * np.eye(len(NEW))
    result = build_posterior(fit) if is_posterior else fit
    draws = draw_predictions(result, NEW, kind="new", given=HISTORY if given_count else None)
    np.testing.assert_allclose(draws.mean(axis=1), mean, atol=0.1)
    assert_draws_have_covariance(draws, covariance)


@pytest.mark.parametrize("random", ["include", "zero", "integrate"])
def test_new_draws_of_a_fitted_group_follow_the_random_option(fit, random):
    new = pd.DataFrame({"g": [0, 0, 0, 50], "site": [0, 0, 0, 12], "t": [1.0, 0.0, 1.1, 1.0]})
    effects, ar_term, noise_variance = compute_covariances(fit, new)
    expected = ar_term + noise_variance * np.eye(4) + effects * (random == "integrate")
    draws = draw_predictions(fit, new, kind="new", random=random)
    latent = draw_predictions(fit, new, kind="latent", random=random)
    assert_draws_have_covariance(draws - latent, expected)


@pytest.mark.parametrize("labels", [{}, {"g": np.nan, "site": np.nan}])
def test_unlabeled_rows_are_independent(fit, labels):
    draws = draw_predictions(fit, NEW[["t"]].assign(**labels), kind="new")
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(len(NEW)), atol=0.08)


def test_incomplete_rows_have_no_draws(fit):
    new = NEW.assign(t=NEW["t"].mask(NEW.index == 1))
    for options in ({"kind": "new"}, {"kind": "new", "given": HISTORY}, {"given": HISTORY}):
        is_missing = np.isnan(draw_predictions(fit, new, **options))
        np.testing.assert_array_equal(is_missing.mean(axis=1), new["t"].isna())


def test_separate_calls_for_different_patients_are_independent(fit):
    new = NEW.head(1)
    first = draw_predictions(fit, new, given=HISTORY)
    second = draw_predictions(fit, new, given=HISTORY.assign(y=HISTORY["y"] + 0.1))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15
    np.testing.assert_array_equal(first, draw_predictions(fit, new, given=HISTORY))


@pytest.mark.parametrize("kind", ["latent", "mean", "median"])
@pytest.mark.parametrize("is_posterior", [False, True])
def test_given_intervals_match_the_conditional_normal(fit, kind, is_posterior):
    result = build_posterior(fit) if is_posterior else fit
    new = NEW[NEW["g"] == -1]
    mean, covariance = compute_conditional_normal(fit, new, HISTORY)
    sd = np.sqrt(covariance.diagonal())
    table = result.predict(new, kind=kind, given=HISTORY)
    np.testing.assert_allclose(table["se"], sd, rtol=0.04)
    np.testing.assert_allclose((table["upper"] - mean) / sd, 1.96, atol=0.15)
    np.testing.assert_allclose((table["lower"] - mean) / sd, -1.96, atol=0.15)
    assert_draws_have_covariance(
        draw_predictions(result, new, kind=kind, given=HISTORY), covariance
    )


def test_effects_of_a_group_absent_from_given_stay_integrated(fit):
    new = NEW[NEW["g"] == -2]
    _, covariance = compute_conditional_normal(fit, new, HISTORY)
    patient_variance = compute_covariances(fit, new)[0] - fit.scales()["estimate"]["1|site"] ** 2
    expected = np.sqrt(covariance - patient_variance).item()
    assert fit.predict(new, given=HISTORY)["se"].item() == pytest.approx(expected, rel=0.04)


def test_rows_absent_from_given_keep_their_intervals(fit):
    new = NEW[NEW["site"] == -2]
    for result in (fit, build_posterior(fit)):
        for method in (result.predict, result.average):
            np.testing.assert_allclose(method(new, given=HISTORY), method(new), atol=1e-4)


@pytest.mark.parametrize("kind", ["mean", "median", "geometric_mean"])
def test_given_interval_is_that_of_a_fitted_group(log_fit, data, kind):
    history = data[data["g"] == 3].assign(y=lambda rows: np.exp(rows["y"]))
    expected = log_fit.predict(history, kind=kind)
    actual = log_fit.predict(history.assign(g=-1), kind=kind, given=history.assign(g=-1))
    np.testing.assert_allclose(actual[["lower", "upper"]], expected[["lower", "upper"]], rtol=0.03)
    np.testing.assert_allclose(actual["se"], expected["se"], rtol=0.05)


@pytest.mark.parametrize("is_posterior", [False, True])
def test_lognormal_mean_agrees_between_table_draws_and_average(log_fit, is_posterior):
    result = build_posterior(log_fit) if is_posterior else log_fit
    new = NEW.head(1)
    history = HISTORY.head(1)
    table = result.predict(new, given=history)
    draws = draw_predictions(result, new, given=history)
    assert table["estimate"].item() == pytest.approx(draws.mean(), rel=0.1)
    assert table["estimate"].item() > 1.25 * np.median(draws)
    ends = table[["lower", "upper"]].to_numpy()[0]
    np.testing.assert_allclose(np.quantile(draws, [0.025, 0.975]), ends, rtol=0.15)
    average = result.average(new, given=history)
    np.testing.assert_allclose(average["estimate"], table["estimate"])
    np.testing.assert_allclose(average[["lower", "upper"]].to_numpy()[0], ends, rtol=0.15)
    narrow = result.predict(new, given=history, prob=0.1)
    assert narrow["estimate"].between(narrow["lower"], narrow["upper"]).all()


@pytest.mark.parametrize("kind", ["latent", "median"])
@pytest.mark.parametrize("is_posterior", [False, True])
def test_contrast_matches_the_conditional_normal(fit, kind, is_posterior):
    result = build_posterior(fit) if is_posterior else fit
    mean, covariance = compute_conditional_normal(fit, NEW.iloc[[2, 0]], HISTORY)
    signs = np.array([-1, 1])
    sd = np.sqrt(signs @ covariance @ signs)
    options = {"over": NEW.head(1), "given": HISTORY, "kind": kind}
    row = result.contrast({"t": 0.5}, {"t": 1.5}, **options).iloc[0]
    assert row["estimate"] == pytest.approx(signs @ mean, abs=0.08 * sd)
    assert row["se"] == pytest.approx(sd, rel=0.07)
    assert row["p_positive"] == pytest.approx(stats.norm.cdf(signs @ mean / sd), abs=0.03)
    draws = result.contrast({"t": 0.5}, {"t": 1.5}, draws=True, **options)
    assert draws.std().item() == pytest.approx(sd, rel=0.07)


def test_random_intercept_cancels_from_a_contrast(data):
    fit = tg.TobitGAM("y ~ t + (1 | g)", data, lower=-np.inf).fit(time=False)
    actual = fit.contrast({"t": 0}, {"t": 1}, over=NEW.head(1), given=HISTORY)
    np.testing.assert_allclose(actual, fit.contrast({"t": 0}, {"t": 1}), rtol=1e-6)


def test_contrast_accepts_only_fitted_or_given_groups(log_fit):
    over = pd.DataFrame({"t": [0.0]})
    row = log_fit.contrast({"g": 0}, {"g": -1}, over=over, given=HISTORY, scale="ratio").iloc[0]
    means = log_fit.predict({"g": [0, -1], "t": [0, 0]}, given=HISTORY)["estimate"]
    assert row["estimate"] == pytest.approx(means[1] / means[0])
    with pytest.raises(tg.DataError, match="no group -5"):
        log_fit.contrast({"g": 0}, {"g": -5}, over=over, given=HISTORY)


def test_contrast_can_set_the_time_of_the_ar_term(data):
    fit = tg.TobitGAM("y ~ ar(t, by=g)", data, lower=-np.inf).fit()
    over = pd.DataFrame({"g": [-1]})
    row = fit.contrast({"t": 0.5}, {"t": 1.5}, over=over, given=HISTORY).iloc[0]
    means = fit.predict({"g": [-1, -1], "t": [0.5, 1.5]}, given=HISTORY)["estimate"]
    assert row["estimate"] == pytest.approx(means[1] - means[0])


@pytest.mark.parametrize("terms", ["t", "t + (1 + t | g)"])
def test_fit_many_draws_are_independent_between_fits(data, terms):
    table = pd.concat([data.assign(study=0), data.assign(study=1)])
    fits = tg.fit_many(f"y ~ {terms}", table, by="study", lower=-np.inf, n_jobs=1, progress=False)
    new = NEW.iloc[[0, 4]]
    correlation = np.corrcoef(fits.predict(new, kind="new", draws=True)[0].T)
    np.testing.assert_allclose(correlation[:2, 2:], 0, atol=0.06)
    expected = np.corrcoef(draw_predictions(fits[0], new, kind="new"))
    np.testing.assert_allclose(correlation[:2, :2], expected)


def test_fit_many_passes_given_to_contrast(data):
    table = data.assign(study=data["g"] % 2)
    fits = tg.fit_many("y ~ t + (1 + t | g)", table, by="study", lower=-9, n_jobs=1, progress=False)
    settings = ({"t": 0}, {"t": 1})
    actual = fits.contrast(*settings, over=NEW.head(1), given=HISTORY.assign(study=1))
    for study, given in enumerate([None, HISTORY]):
        expected = fits[study].contrast(*settings, over=NEW.head(1), given=given)
        np.testing.assert_allclose(actual.loc[[study], list(expected)], expected)


def test_given_intervals_cover_new_patients_at_70_percent_censoring():
    hits = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame({"g": np.arange(250).repeat(6), "t": np.tile(np.arange(6.0), 250)})
        intercepts = rng.normal(0, 1, 250)
        slopes = rng.normal(-0.3, 0.25, 250)
        truth = intercepts[table["g"]] + slopes[table["g"]] * table["t"]
        values = truth + rng.normal(0, 0.5, len(table))
        limit = values.quantile(0.7)
        table["y"] = values.clip(limit)
        fit = tg.TobitGAM("y ~ t + (1 + t | g)", table[table["g"] < 100], lower=limit).fit()
        history = table[(table["g"] >= 100) & (table["t"] < 4)]
        new = table[(table["g"] >= 100) & (table["t"] == 5)]
        band = fit.predict(new, kind="latent", given=history)
        change = fit.contrast({"t": 0}, {"t": 5}, over=new, by="g", given=history)
        true_change = pd.Series(5 * slopes[100:], change.index)
        hits.append(
            [
                truth[new.index].between(band["lower"], band["upper"]).mean(),
                true_change.between(change["lower"], change["upper"]).mean(),
            ]
        )
    np.testing.assert_allclose(np.mean(hits, axis=0), 0.95, atol=0.035)
