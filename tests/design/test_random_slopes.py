"""The columns of random effects, and the invariance of correlated slopes to a shift."""

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix

import bayes_tobitgam as tg

SLOPE_TERMS = ["x", "z", "f", "h", "x:f", "z:h", "f:h", "x:z", "f/x", "x*f", "f:x:h"]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(30), 12)
    frame = pd.DataFrame({"g": group, "x": rng.uniform(0, 5, 360), "z": rng.normal(size=360)})
    frame["f"] = rng.choice(["a", "b"], 360)
    frame["h"] = rng.choice(["u", "v"], 360)
    intercepts = rng.normal(0, 0.8, 30)[group]
    slopes = rng.normal(0, 0.25, 30)[group]
    latent = 0.5 + intercepts + (0.2 + slopes) * frame["x"] + rng.normal(0, 0.5, 360)
    return frame.assign(y=latent.clip(0))


@pytest.mark.parametrize("seed", range(60))
def test_columns_match_formulaic(data, seed):
    rng = np.random.default_rng(seed)
    terms = [rng.choice(["0", "1"]), *rng.choice(SLOPE_TERMS, rng.integers(1, 4), replace=False)]
    expression = " + ".join(terms)
    expected = model_matrix(expression, data).rename(columns={"Intercept": "1"})
    formula = f"y ~ x + ({expression} | g)"
    if expected.shape[1] > 8:
        with pytest.raises(tg.DataError, match="over 8"):
            tg.TobitGAM(formula, data, lower=0)
        return
    model_frame = tg.TobitGAM(formula, data, lower=0)._model_frame
    (effects,) = model_frame.random_effects
    actual = pd.DataFrame(
        {effect.name: effect.compute_values(model_frame.variable_values) for effect in effects}
    )
    assert sorted(actual) == sorted(expected)
    np.testing.assert_allclose(actual, expected[actual.columns])


def test_each_factor_level_has_a_random_slope(data):
    rng = np.random.default_rng(1)
    slopes = rng.normal(0, 0.5, (30, 2))[data["g"], (data["f"] == "b").astype(int)]
    frame = data.assign(y=10 + slopes * data["x"] + rng.normal(0, 0.5, len(data)))
    fit = tg.TobitGAM("y ~ x + (0 + x:f | g)", frame, lower=0).fit()
    assert fit.sigma == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("shift", [15, 2010])
@pytest.mark.parametrize("terms", ["1 + x", "0 + x + f", "f/x", "x * z", "x + I(x**2)"])
def test_a_shifted_covariate_gives_the_same_fit(data, terms, shift):
    formula = f"y ~ x + ({terms} | g)"
    expected = tg.TobitGAM(formula, data, lower=0).fit()
    actual = tg.TobitGAM(formula, data.assign(x=data["x"] + shift), lower=0).fit()
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    np.testing.assert_allclose(actual.predict(), expected.predict(), atol=1e-4)


def test_the_intercept_is_reported_at_zero(data, tmp_path):
    """With x' = x + 10, the intercept at zero is b0 - 10 b1."""
    formula = "y ~ x + (1 + x | g)"
    original = tg.TobitGAM(formula, data, lower=0).fit()
    tg.TobitGAM(formula, data.assign(x=data["x"] + 10), lower=0).fit().save(tmp_path / "fit.nc")
    shifted = tg.load(tmp_path / "fit.nc")
    intercept_sd, slope_sd, correlation, *_ = original.scales()["estimate"]
    covariance = correlation * intercept_sd * slope_sd
    expected_sd = np.sqrt(intercept_sd**2 - 20 * covariance + 100 * slope_sd**2)
    expected_correlation = (covariance - 10 * slope_sd**2) / (expected_sd * slope_sd)
    expected = [expected_sd, slope_sd, expected_correlation]
    np.testing.assert_allclose(shifted.scales()["estimate"], expected, rtol=1e-4)
    effects = original.curves("1|g")["estimate"] - 10 * original.curves("x|g")["estimate"]
    np.testing.assert_allclose(shifted.curves("1|g")["estimate"], effects, atol=1e-4)
    draws = shifted.to_arviz()["posterior"]
    np.testing.assert_allclose(draws["u"].mean(["chain", "draw"])[:30], effects, atol=0.15)
    np.testing.assert_allclose(draws["tau"].median(["chain", "draw"]), expected[:2], rtol=0.1)


def test_an_uncorrelated_slope_keeps_the_origin(data):
    fit = tg.TobitGAM("y ~ x + (0 + x | g)", data, lower=0).fit()
    with pytest.warns(tg.TobitGAMWarning, match="Extrapolating"):
        at_zero = fit.predict(pd.DataFrame({"g": [0, 1], "x": 0.0}), kind="latent")["estimate"]
    np.testing.assert_allclose(at_zero, fit.coefficients().loc["Intercept", "estimate"])


def test_pymc_reports_the_same_effects_and_scales_as_arviz(data):
    fit = tg.TobitGAM("y ~ x + (1 + x | g)", data.assign(x=data["x"] + 10), lower=0).fit()
    draw = fit.to_arviz()["posterior"].isel(chain=0, draw=0)
    model = fit.to_pymc()
    values = {variable: draw[variable.name].to_numpy() for variable in model.free_RVs}
    for name in ("tau", "u", "correlation"):
        actual = model[name].eval(values, mode="FAST_COMPILE", on_unused_input="ignore")
        np.testing.assert_allclose(actual, draw[name], rtol=1e-8)
    effects = draw["u"].to_numpy().reshape(2, -1)[:, data["g"]]
    intercept, slope = draw["beta"].to_numpy()[:, None] + effects
    actual = model["mu"].eval(values, mode="FAST_COMPILE", on_unused_input="ignore")
    np.testing.assert_allclose(actual, intercept + slope * (data["x"] + 10), atol=1e-8)
