"""Every table, test and draw summarizes one mixture, and its intervals cover."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import bayes_tobitgam as tg
from bayes_tobitgam.fitting import auxiliary_fits
from bayes_tobitgam.fitting.mixture import ComponentKind, get_mixture
from simulations.agreement import (
    MODELS,
    ROW_OPTIONS,
    fit_named_model,
    measure_agreement,
    simulate_table,
)
from simulations.common import compute_mean_rates
from simulations.mixture import (
    evaluate_small_sample_bounds,
    evaluate_trend,
    evaluate_width_ratio,
    fit_series,
    simulate_regular_series,
)

pytestmark = pytest.mark.filterwarnings("ignore::bayes_tobitgam.TobitGAMWarning")

# US EPA (2009), Unified Guidance, example 17-3.
CHRYSENE = [19.7, 39.2, 7.8, 12.8, 10.2, 7.2, 16.1, 5.7]
NEW_ROW = pd.DataFrame({"x": [0.3], "z": [0.5]})


@pytest.fixture(scope="module", params=MODELS)
def fit(request):
    return fit_named_model(request.param, simulate_table(1, 120))


def test_intervals_equal_the_quantiles_of_their_draws(fit):
    discrepancies = measure_agreement(fit, ROW_OPTIONS[:2])
    assert discrepancies.max() < 0.012, discrepancies


def test_the_average_of_one_row_is_its_prediction(fit):
    for options in ROW_OPTIONS:
        np.testing.assert_allclose(fit.average(NEW_ROW, **options), fit.predict(NEW_ROW, **options))


def test_p_is_the_level_at_which_an_interval_reaches_zero(fit):
    row = fit.coefficients().loc["z"]
    assert row["p"] == pytest.approx(fit.test("z")["p"], rel=1e-6)
    assert row["p"] == pytest.approx(2 * stats.norm.sf(abs(row["z"])))
    for multiple, excludes_zero in ((1.001, True), (0.999, False)):
        interval = fit.coefficients(1 - multiple * row["p"]).loc["z"]
        assert (interval["lower"] * interval["upper"] > 0) == excludes_zero


def test_covariance_has_the_squared_standard_errors(fit):
    np.testing.assert_allclose(np.diag(fit.covariance()) ** 0.5, fit.coefficients()["se"])


@pytest.mark.parametrize("model", ["chosen kappa", "omitted ar", "clusters", "hurdle"])
def test_row_order_changes_no_table(model):
    data = simulate_table(2, 60)
    expected, actual = (fit_named_model(model, rows) for rows in (data, data[::-1]))
    for method in ("coefficients", "average"):
        tables = [getattr(result, method)() for result in (actual, expected)]
        pd.testing.assert_frame_equal(*tables, rtol=1e-3)
    assert actual.test("x")["p"] == pytest.approx(expected.test("x")["p"], rel=1e-3)


def test_a_plain_mle_keeps_its_se_whatever_its_interval():
    data, latent = simulate_regular_series(0, "none", 3)
    default = fit_series(data, latent, "t", 0.3).coefficients().loc["t"]
    options = {"fit_options": {"model_averaging": False}}
    conditional = fit_series(data, latent, "t", 0.3, **options).coefficients().loc["t"]
    assert default[["estimate", "se"]].equals(conditional[["estimate", "se"]])
    assert default["upper"] - default["lower"] > 1.5 * (conditional["upper"] - conditional["lower"])


def test_model_averaging_false_makes_no_auxiliary_fit_and_is_saved(monkeypatch, tmp_path):
    data, latent = simulate_regular_series(0, "wave", 3)
    fit = fit_series(data, latent, "s(t)", 0.3, fit_options={"model_averaging": False})
    fit.save(tmp_path / "fit.nc")
    monkeypatch.setattr(auxiliary_fits, "build_smoothing_options", pytest.fail)
    for result in (fit, tg.load(tmp_path / "fit.nc")):
        assert "Mixture" not in str(result.summary())
        assert "p_plain" not in result.test("t")
    with pytest.raises(tg.TobitGAMError, match="model_averaging= must be True or False"):
        fit_series(data, latent, "t", 0.3, fit_options={"model_averaging": "no"})


def test_the_summary_gives_the_weights_and_the_formula():
    fit = fit_series(*simulate_regular_series(0, "none", 6), "t", 0.3)
    text = " ".join(str(fit.summary()).split())
    assert "10% this model, 90% with an ar() term" in text
    assert "fit 'y ~ t + ar(t)'" in text


def test_a_posterior_inherits_the_mixture_and_exports_its_own_draws():
    fit = fit_series(*simulate_regular_series(0, "none", 6), "t", 0.3)
    posterior = fit.sample(progress=False)
    ends = ["lower", "upper"]
    expected = fit.coefficients().loc["t", ends]
    np.testing.assert_allclose(
        posterior.coefficients().loc["t", ends], expected, atol=0.02 * np.ptp(expected)
    )
    exported = posterior.to_arviz().posterior["beta"].to_numpy()[..., -1]
    assert exported.std() == pytest.approx(fit.coefficients().loc["t", "se"], rel=0.1)
    settings = ({"t": 0}, {"t": 1})
    assert posterior.contrast(*settings, draws=True).std() > 1.5 * exported.std()


def test_the_ar_weight_matches_an_exact_marginal_likelihood():
    data, y = simulate_regular_series(3, "none", 1, row_count=100)
    fit = tg.TobitGAM("y ~ t", data.assign(y=y), lower=-99).fit()
    choice = auxiliary_fits.get_time_series_choice(fit._state)
    ar_fit = auxiliary_fits.refit_with_ar_term(fit._state, choice)
    x = np.column_stack([np.ones(100), data["t"]])
    distances = np.abs(np.subtract.outer(x[:, 1], x[:, 1]))

    def compute_log_evidence(share, length):
        """Integrate out the coefficients and sigma, under flat priors."""
        factor = np.linalg.cholesky(share * np.exp(-distances / length) + (1 - share) * np.eye(100))
        r = np.linalg.qr(np.linalg.solve(factor, np.column_stack([x, y])), mode="r")
        log_diagonal = np.log(np.abs(r.diagonal()))
        return -np.log(factor.diagonal()).sum() - log_diagonal @ [1, 1, 97]

    levels = (np.arange(12) + 0.5) / 12
    grid = [compute_log_evidence(0.99 * a**2, 0.5 * 20**b) for a in levels for b in levels]
    expected = special.logsumexp(grid) - np.log(len(grid)) - compute_log_evidence(0, 1)
    # Laplace's method is accurate to a factor of two.
    assert special.logit(ar_fit.probability) == pytest.approx(expected, abs=np.log(2))


@pytest.mark.parametrize("model", ["hurdle", "truncated", "weights"])
def test_clusters_in_time_serve_where_ar_cannot_be_fitted(model):
    fit = fit_series(*simulate_regular_series(0, "none", 6), "t", 0.3, model)
    assert get_mixture(fit._state)[-1].kind is ComponentKind.TIME_BLOCKS
    assert "cluster=" in str(fit.summary())


def test_the_chrysene_tolerance_limit_matches_the_noncentral_t():
    logs = np.log(CHRYSENE)
    multiple = stats.nct.ppf(0.95, 7, stats.norm.ppf(0.95) * 8**0.5) / 8**0.5
    expected = np.exp(logs.mean() + multiple * logs.std(ddof=1))
    assert expected == pytest.approx(90.92, abs=0.01)
    fit = tg.TobitGAM("y ~ 1", {"y": CHRYSENE}, lower=1, transform="log").fit()
    for table in (
        method(kind="quantile", q=0.95, prob=0.9) for method in (fit.predict, fit.average)
    ):
        np.testing.assert_allclose(table["upper"], expected, rtol=0.005)


@pytest.mark.parametrize(("row_count", "censored"), [(8, 0.3), (20, 0.7)])
def test_small_sample_upper_bounds_cover(row_count, censored):
    rates = compute_mean_rates(
        evaluate_small_sample_bounds, 200, row_count=row_count, censored=censored
    )
    assert rates.filter(like="upper").min() > 0.92


@pytest.mark.parametrize("model", ["plain", "weights"])
def test_a_trendless_autocorrelated_series_has_few_false_trends(model):
    """Treated as independent, over 30% of these series have a trend."""
    rates = compute_mean_rates(evaluate_trend, 80, terms="t", gaps=3, censored=0.3, model=model)
    assert rates["covered"] > 0.86
    assert rates["p < 0.05"] < 0.14


def test_long_memory_is_not_mistaken_for_a_curve():
    options = {"terms": "s(t) + ar(t)", "gaps": 12, "censored": 0.3, "prior": "smooth"}
    assert compute_mean_rates(evaluate_trend, 80, **options)["p < 0.05"] < 0.19


def test_independent_errors_cost_little_width():
    widths = compute_mean_rates(evaluate_width_ratio, 40, terms="s(t)", censored=0.3)
    assert widths["default"] < 1.15 * widths["conditional"]


def test_a_likelihood_ratio_test_allows_for_autocorrelation():
    data, latent = simulate_regular_series(0, "none", 6)
    constant, line = (fit_series(data, latent, terms, 0.3) for terms in ("1", "t"))
    test = line.test(against=constant)
    assert test["p"] > test["p_plain"]
    assert test["p"] == pytest.approx(line.test("t")["p"], abs=0.02)
    test = fit_series(data, latent, "s(t)", 0.3, kappa=6).test(against=line)
    assert test["p_plain"] < 0.05 < test["p"]


def test_pooled_curves_allow_for_autocorrelation():
    series = [simulate_regular_series(seed, "none", 3, row_count=40) for seed in range(6)]
    data = pd.concat([table.assign(g=f"S{index}") for index, (table, _) in enumerate(series)])
    latent = np.concatenate([values for _, values in series])
    p_values = [
        fit_series(
            data, latent, "s(t, by=g, pool=True)", 0.1, prior="smooth", fit_options={"time": time}
        ).test("t")["p"]
        for time in (False, None)
    ]
    assert p_values[0] < 0.05 < p_values[1]


def test_a_repeated_covariate_of_a_cross_section_is_not_a_time():
    fit = tg.TobitGAM("hours ~ educ + exper", tg.load_dataset("labour"), lower=0).fit()
    assert len(get_mixture(fit._state)) == 1


def test_a_hypothesis_that_involves_sigma_uses_the_mixture():
    fit = fit_series(*simulate_regular_series(0, "none", 6), "t", 0.3)
    probabilities = fit.test_hypothesis(["t > 0", "t / sigma > 0"])["probability"]
    assert np.ptp(probabilities) < 0.01


def test_a_tight_prior_narrows_the_interval_of_sigma():
    priors = tg.Priors(sigma=pm.LogNormal.dist(7, 0.001))
    fit = tg.TobitGAM("hours ~ educ", tg.load_dataset("labour"), lower=0, prior=priors).fit()
    row = fit.summary().tables["Standard deviations"].loc["sigma"]
    np.testing.assert_allclose(np.log(row[["lower", "upper"]]), [6.998, 7.002], atol=3e-4)


def test_a_missing_curve_is_not_taken_for_autocorrelation():
    rng = np.random.default_rng(0)
    mixed_count = 0
    for _ in range(20):
        dose = rng.uniform(0, 10, 200)
        data = {"dose": dose, "y": rng.normal(3 * np.log1p(dose), 0.5)}
        mixed_count += len(get_mixture(tg.TobitGAM("y ~ dose", data, lower=1).fit()._state)) > 1
    assert mixed_count <= 5
