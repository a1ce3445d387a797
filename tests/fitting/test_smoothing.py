"""The smoothing prior and random intercepts, against closed forms and simulated truths."""

import math

import numpy as np
import pandas as pd
import pytest
from helpers import add_bounds, simulate_data
from scipy import integrate, interpolate, optimize, stats

import bayes_tobitgam as tg
from simulations import sampler_calibration


def test_curve_matches_penalized_spline_at_maximum_marginal_likelihood():
    """Without censoring the model is a linear mixed one, whose likelihood has a closed form."""
    data = simulate_data(300)
    fit = tg.TobitGAM("latent ~ s(x)", data, lower=-math.inf, prior="smooth", kappa=12).fit()
    breakpoints = fit.knots["s(x)"]["x"].to_numpy()
    y = data["latent"].to_numpy()
    basis = interpolate.BSpline(
        np.r_[[breakpoints[0]] * 3, breakpoints, [breakpoints[-1]] * 3], np.eye(12), 3
    )
    x = basis(data["x"])
    grid = np.linspace(breakpoints[0], breakpoints[-1], 4001)
    second_derivatives = basis(grid, nu=2)
    roughness = integrate.trapezoid(
        second_derivatives[:, :, None] * second_derivatives[:, None], grid, axis=0
    )

    def fit_penalized_spline(log_penalty):
        matrix = x.T @ x + np.exp(log_penalty) * roughness
        fitted_values = x @ np.linalg.solve(matrix, x.T @ y)
        loss = (
            298 * np.log(y @ (y - fitted_values)) + np.linalg.slogdet(matrix)[1] - 10 * log_penalty
        )
        return loss, fitted_values, np.trace(np.linalg.solve(matrix, x.T @ x))

    _, fitted_values, edf = fit_penalized_spline(
        optimize.minimize_scalar(lambda v: fit_penalized_spline(v)[0], bounds=(-15, 5)).x
    )
    np.testing.assert_allclose(fit.predict()["estimate"], fitted_values, atol=0.02)
    assert fit.edf == pytest.approx(edf, abs=0.25)


def test_linear_effect_has_edf_near_one():
    tables = [simulate_data(seed=seed) for seed in range(9)]
    fits = [tg.TobitGAM("y ~ s(x) + s(z) + site", t, lower=0, prior="smooth").fit() for t in tables]
    edf = pd.DataFrame([fit.summary().tables["Smooths"]["edf"] for fit in fits]).median()
    assert edf["s(z)"] < 1.5 < 4 < edf["s(x)"]


@pytest.mark.parametrize("factor", [1e6, -1e-6])
@pytest.mark.parametrize("terms", ["s(x) + s(z) + site", "te(x, z) + re(site)"])
def test_fit_is_invariant_to_units_sign_and_row_order(data, terms, factor):
    data = add_bounds(data)
    bounds = (data[["lo", "hi"]] * factor).to_numpy()[:, :: int(np.sign(factor))]
    transformed = data.assign(lo=bounds[:, 0], hi=bounds[:, 1], x=2000 + 1e3 * data["x"]).iloc[::-1]
    first, second = (
        tg.TobitGAM(f"interval(lo, hi) ~ {terms}", table, prior="smooth")
        .fit()
        .predict()
        .sort_index()
        for table in (data, transformed)
    )
    np.testing.assert_allclose(second["estimate"] / factor, first["estimate"], atol=1e-4)
    np.testing.assert_allclose(second["se"] / abs(factor), first["se"], rtol=1e-3)


def test_band_covers_weak_seasonal_effect():
    covered = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"day": rng.uniform(0, 365, 150)})
        truth = 0.2 * np.sin(2 * np.pi * data["day"] / 365)
        data["y"] = rng.normal(truth, 1).clip(-0.5)
        fit = tg.TobitGAM("y ~ s(day, period=365)", data, lower=-0.5, prior="smooth").fit()
        band = fit.curves(at=data)
        covered.append((truth - truth.mean()).between(band["lower"], band["upper"]).mean())
    assert np.mean(covered) > 0.88


def test_smoothing_prior_fits_where_the_mle_does_not_exist(data):
    data.loc[data["site"] == "Weir", "y"] = 0.0
    with pytest.raises(tg.FitError, match='prior="smooth"'):
        tg.TobitGAM("y ~ s(x) + site", data, lower=0).fit()
    fit = tg.TobitGAM("y ~ s(x) + site", data, lower=0, prior="smooth").fit()
    assert fit.predict(data[data["site"] == "Weir"], kind="p_detect")["estimate"].max() < 0.1
    assert "site == 'Weir' are below" in str(fit.summary())


def test_weak_priors_barely_shrink_collinear_terms(data):
    data["year"] = 2000 + 10 * data["x"]
    flat, weak = (
        tg.TobitGAM("y ~ year + I(year**2) + I(year**3) + site", data, lower=0, prior=prior).fit()
        for prior in ("flat", "smooth")
    )
    standardized_difference = (weak.coefficients() - flat.coefficients())[
        "estimate"
    ] / flat.coefficients()["se"]
    assert standardized_difference.abs().max() < 0.1


def test_a_prior_on_a_coefficient_is_in_its_reported_units():
    data = simulate_data(2000).assign(z=lambda table: 50 + 100 * table["z"])
    flat = tg.TobitGAM("latent ~ z", data, lower=-math.inf).fit().coefficients().loc["z"]
    # A prior as precise as the data, one standard error away, moves the estimate halfway.
    priors = tg.Priors(coefficients={"z": (flat["estimate"] + flat["se"], flat["se"])})
    informed = tg.TobitGAM("latent ~ z", data, lower=-math.inf, prior=priors).fit().coefficients()
    assert (informed["estimate"]["z"] - flat["estimate"]) / flat["se"] == pytest.approx(
        0.5, abs=0.01
    )
    assert informed["se"]["z"] == pytest.approx(flat["se"] / np.sqrt(2), rel=0.01)


def test_tight_priors_on_scales_take_effect(data):
    def fit_with_priors(**prior_options):
        return tg.TobitGAM("y ~ s(x)", data, lower=0, prior=tg.Priors(**prior_options)).fit()

    assert fit_with_priors(smooth=1e-4).edf == pytest.approx(2, abs=0.01)
    assert fit_with_priors(sigma=0.02).sigma < 0.7 * fit_with_priors().sigma


@pytest.mark.parametrize(
    "prior_options",
    [{"sigma": 0}, {"smooth": "1"}, {"coefficients": {"z": 1}}, {"coefficients": {"w": (0, 1)}}],
)
def test_invalid_priors_are_rejected(data, prior_options):
    with pytest.raises(tg.TobitGAMError, match="Priors"):
        tg.TobitGAM("y ~ z", data, lower=0, prior=tg.Priors(**prior_options))


def test_prior_draws_follow_the_priors_and_respect_the_limit(data):
    priors = tg.Priors(sigma=2, smooth=0.3, coefficients={"z": (5, 0.1), "Intercept": (-1, 4)})
    tree = tg.TobitGAM("y ~ s(x) + z", data, lower=0, prior=priors).prior_predictive(1000)
    draws = tree["prior"].isel(chain=0)
    distributions = [
        stats.halfnorm(0, 2),
        stats.halfnorm(0, 0.3),
        stats.norm(-1, 4),
        stats.norm(5, 0.1),
    ]
    for values, distribution in zip(
        [draws["sigma"], draws["tau"][:, 0], *draws["beta"].T], distributions, strict=True
    ):
        assert stats.kstest(values, distribution.cdf).pvalue > 0.001
    assert tree["prior_predictive"]["y"].min() == 0
    with pytest.raises(tg.TobitGAMError, match="flat prior"):
        tg.TobitGAM("y ~ z", data, lower=0).prior_predictive()


def test_find_map_gives_the_same_coefficients(data):
    model = tg.TobitGAM("y ~ s(x) + site", data, lower=0, prior="smooth", kappa=8)
    np.testing.assert_allclose(
        model.fit(optimizer="pymc").predict(), model.fit().predict(), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("model_name", sampler_calibration.MODELS)
def test_posterior_ranks_of_the_truth_are_uniform(model_name):
    p_values = sampler_calibration.compute_uniformity_p_values(
        sampler_calibration.simulate_ranks(80, model_name=model_name), bins=5
    )
    assert p_values.min() > 0.01 / len(p_values)


def simulate_groups(groups, group_size=6, seed=0):
    rng = np.random.default_rng(seed)
    data = simulate_data(groups * group_size, seed).assign(
        id=np.repeat(np.arange(groups), group_size)
    )
    latent = rng.normal(0, 0.8, groups)[data["id"]] + rng.normal(0.3, 0.5, len(data))
    return data.assign(latent=latent, y=np.maximum(latent + data["z"], 0))


@pytest.mark.parametrize("groups", [40, 400])
def test_balanced_groups_give_the_analysis_of_variance(groups):
    data = simulate_groups(groups)
    fit = tg.TobitGAM("latent ~ re(id)", data, lower=-math.inf).fit()
    means = data.groupby("id")["latent"].mean()
    within = data.groupby("id")["latent"].var().mean()
    between = means.var() - within / 6
    scale = fit.scales().loc["re(id)"]
    assert fit.sigma == pytest.approx(np.sqrt(within), rel=0.01)
    assert scale["estimate"] == pytest.approx(np.sqrt(between), rel=0.02)
    bounds = means.var() * (groups - 1) / stats.chi2.ppf([0.975, 0.025], groups - 1) - within / 6
    np.testing.assert_allclose(scale[["lower", "upper"]], np.sqrt(bounds), rtol=0.03)
    row = fit.coefficients().loc["Intercept"]
    half_width = stats.t.ppf(0.975, groups - 1) * means.sem()
    assert row["upper"] - row["estimate"] == pytest.approx(half_width, rel=0.02)
    shrunk = (means - means.mean()) * between / means.var()
    np.testing.assert_allclose(fit.curves("re(id)")["estimate"], shrunk, atol=0.01)


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_random_intercept_sd_is_recovered_under_censoring(prior):
    fit = tg.TobitGAM("y ~ z + re(id)", simulate_groups(3000), lower=0, prior=prior).fit()
    assert fit.counts["left"] > 0.35 * 18_000
    assert fit.scales()["estimate"]["re(id)"] == pytest.approx(0.8, rel=0.04)
    assert fit.sigma == pytest.approx(0.5, rel=0.02)
    np.testing.assert_allclose(fit.coefficients()["estimate"], [0.3, 1], atol=0.04)


def test_an_unseen_or_absent_group_is_predicted_from_the_population():
    fit = tg.TobitGAM("y ~ z + re(id)", simulate_groups(100), lower=0).fit()
    new = pd.DataFrame({"z": 0.0, "id": [3, 999, None]})
    intercept = fit.coefficients()["estimate"]["Intercept"]
    tau = fit.scales()["estimate"]["re(id)"]
    group_mean = intercept + fit.curves("re(id)")["estimate"][3]
    marginal_sd = np.hypot(fit.sigma, tau)
    expected = {
        "include": [group_mean / fit.sigma, intercept / marginal_sd, intercept / marginal_sd],
        "zero": [intercept / fit.sigma] * 3,
        "integrate": [intercept / marginal_sd] * 3,
    }
    for random, z in expected.items():
        probability = fit.predict(new, kind="p_detect", random=random)["estimate"]
        np.testing.assert_allclose(probability, stats.norm.cdf(z))
    assert fit.predict(new[["z"]], kind="new").equals(
        fit.predict(new, kind="new", random="integrate")
    )


@pytest.mark.parametrize("options", [{}, {"errors": "student_t", "df": 1e5}], ids=["normal", "t"])
def test_standard_error_of_between_pair_variance_matches_anova(options):
    rng = np.random.default_rng(0)
    pair = np.repeat(np.arange(400), 2)
    data = pd.DataFrame({"pair": pair, "y": rng.normal(rng.normal(0, 0.7, 400)[pair])})
    fit = tg.TobitGAM("y ~ re(pair)", data, lower=-np.inf, **options).fit()
    tau, se = fit.scales().iloc[0][["estimate", "se"]]
    between = fit.sigma**2 + 2 * tau**2
    within = fit.sigma**2
    assert 2 * tau * se == pytest.approx(np.sqrt((between**2 + within**2) / 800), rel=0.04)
