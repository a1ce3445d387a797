"""ti(), three-way surfaces, cyclic margins, and terms that overlap."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from simulations.common import compute_mean_rates, fit_censored
from simulations.interactions import (
    SURFACE,
    evaluate_interaction,
    evaluate_skewed_covariate,
    simulate_surface,
)

SEASONAL_TERMS = 's(date) + s(date, period="year") + ti(date, date, period=(None, "year"))'


@pytest.fixture(scope="module")
def table():
    data, latent = simulate_surface(0, rows=900)
    return data.assign(
        y=latent.clip(0.5), w=np.random.default_rng(0).uniform(size=900), g=data.index % 3
    )


def fit_model(terms, data, **options):
    return tg.TobitGAM(f"y ~ {terms}", data, lower=0.5, **options).fit()


@pytest.mark.parametrize(
    ("terms", "equivalent_terms"),
    [
        (SURFACE, "te(x1, x2)"),
        ("s(x1) + te(x1, x2)", "te(x2, x1)"),
        ("te(x1, x2) + te(x1, w)", f"{SURFACE} + s(w) + ti(x1, w)"),
        ("te(x1, x2) + te(x1, w) + ti(x2, w) + ti(x1, x2, w)", "te(x1, x2, w)"),
        ("s(x1, period=1) + s(x2) + ti(x1, x2, period=(1, None))", "te(x1, x2, period=(1, None))"),
        ("s(x1, by=C(g)) + te(x1, x2, by=C(g))", "te(x1, x2, by=C(g))"),
        ("s(x1, k=4) + s(x2, k=2) + ti(x1, x2, k=(4, 2))", "te(x1, x2, kappa=(4, 2))"),
        ("s(x1, by=w, k=2) + s(x2, by=w, k=2)", "w + w:x1 + w:x2"),
    ],
)
def test_each_anova_component_enters_once_under_a_flat_prior(table, terms, equivalent_terms):
    actual = fit_model(terms, table, kappa=3)
    expected = fit_model(equivalent_terms, table, kappa=3)
    assert actual.edf == expected.edf
    predictions = [fit.predict()[["estimate", "se"]] for fit in (actual, expected)]
    np.testing.assert_allclose(*predictions, atol=1e-6)


def test_the_summary_names_the_term_that_owns_a_component(table):
    fit = fit_model("te(x1, x2) + s(x1)", table, prior="smooth")
    assert "main effect of x1 belongs to s(x1)" in str(fit.summary())
    assert fit.curves()["estimate"].abs().max() < 2


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (f"{SURFACE} + te(x1, x2)", "adds nothing to"),
        ("ti(x1, x2) + ti(x2, x1)", "adds nothing to"),
        ("s(x1) + s(x1, by=C(g)) + re(g)", "pool=True"),
        ("te(x1, x2) + s(x1, by=C(g))", "would cancel"),
        ("ti(x1, x2, period=1)", "a period for each"),
        ("ti(x1, x2, kappa=(3, 3, 3))", "one value for each"),
        ("ti(x1, x1)", "make one of the two cyclic"),
        ("ti(x1)", r"ti\(x, z\)"),
        ("s(x1, k=3, kappa=3)", "another name"),
        ("(x1, x2)", "is a list"),
    ],
)
def test_invalid_terms_are_rejected(table, terms, message):
    with pytest.raises(tg.FormulaError, match=message):
        fit_model(terms, table, prior="smooth")


@pytest.mark.filterwarnings("ignore:Extrapolating")
@pytest.mark.parametrize("term", ["ti(x1, x2)", "te(x1, x2, w, period=(None, 1, None))"])
def test_surface_derivatives_match_finite_differences(table, term):
    fit = fit_model(term, table, prior="smooth")
    at = table.head(5)
    slopes = fit.curves(term, at=at, derivative=1)
    for name, margin_slopes in slopes.groupby("along"):
        above, below = (
            fit.curves(term, at=at.assign(**{name: at[name] + step})) for step in (1e-5, -1e-5)
        )
        np.testing.assert_allclose(
            margin_slopes["estimate"], (above["estimate"] - below["estimate"]) / 2e-5, atol=1e-5
        )
    assert slopes["along"].nunique() == len(fit.knots[term])
    assert len([axis for axis in fit.plot(derivative=1).axes if axis.get_title()]) == (
        2 if "ti" in term else 9
    )


@pytest.fixture(scope="module")
def seasonal_data():
    """Return a series whose seasonal amplitude grows linearly from zero."""
    rng = np.random.default_rng(0)
    years = rng.uniform(0, 12, 700)
    data = pd.DataFrame(
        {"date": pd.Timestamp("2001-01-01") + pd.to_timedelta(365.2425 * years, "D")}
    )
    truth = 1 + years / 12 * np.sin(2 * np.pi * years)
    return data.assign(truth=truth, y=rng.normal(truth, 0.3).clip(0.5))


def test_varying_seasonality_is_detected_fitted_sampled_and_saved(seasonal_data, tmp_path):
    additive, term = SEASONAL_TERMS.rsplit(" + ", 1)
    assert (
        fit_model(additive, seasonal_data, prior="smooth").checks().loc["interaction", "remedy"]
        == f"Add {term}."
    )
    fit = fit_model(SEASONAL_TERMS, seasonal_data, prior="smooth")
    assert "interaction" not in fit.checks().index
    assert fit.test(term)["p"] < 1e-6
    assert {"date", "date (cycle)"} <= set(fit.curves(term))
    for result in (fit, fit.sample(progress=False)):
        assert (result.predict()["estimate"] - seasonal_data["truth"]).abs().mean() < 0.05
        result.save(tmp_path / "result.nc")
        pd.testing.assert_frame_equal(tg.load(tmp_path / "result.nc").curves(), result.curves())
    assert "Jul" in [label.get_text() for label in fit.plot(term).axes[0].get_yticklabels()]


def test_checks_report_an_interaction_only_if_present():
    for strength, status in ((1, "problem"), (0, "ok")):
        fit = fit_censored(*simulate_surface(1, strength), 0.3, "s(x1) + s(x2)", prior="smooth")
        assert fit.checks().loc["interaction", "status"] == status


def test_error_rates():
    null_rates, alternative_rates = (
        compute_mean_rates(
            evaluate_interaction, 40, kind="surface", strength=strength, censored=0.7
        )
        for strength in (0, 1)
    )
    assert null_rates["p < 0.05"] < 0.15 < 0.9 < alternative_rates["p < 0.05"]
    assert min(null_rates["mean"], alternative_rates["mean"]) > 0.92


@pytest.mark.parametrize("side", [1, -1])
def test_bands_cover_the_curve_of_a_skewed_covariate(side):
    rates = compute_mean_rates(evaluate_skewed_covariate, 40, censored=0.3, side=side)
    assert rates["covered"] > 0.9
    assert rates["under half"] == 0


def test_a_linear_effect_of_a_skewed_covariate_is_not_penalized():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.lognormal(0, 1.8, 200)})
    fit = fit_censored(data, rng.normal(data["x"], 0.01), 0.1, prior="smooth")
    assert fit.summary().tables["Smooths"]["edf"].item() < 3
    np.testing.assert_allclose(fit.predict()["estimate"], data["x"], atol=0.03)
