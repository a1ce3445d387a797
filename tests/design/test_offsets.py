"""`offset()` terms and intercept removal with `0 +`, as in R."""

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_data

import bayes_tobitgam as tg
from simulations.common import compute_mean_rates
from simulations.interactions import evaluate_offset


@pytest.fixture(scope="module")
def table():
    """Return data where `rate` and `limit` are `y` and its limit divided by the exposure `q`."""
    data = simulate_data(240).assign(
        q=np.random.default_rng(1).lognormal(0, 1, 240), g=np.arange(240) % 20
    )
    y = np.maximum(np.exp(data["latent"]) * data["q"], 1)
    return data.assign(y=y, rate=y / data["q"], limit=1 / data["q"])


@pytest.mark.parametrize("terms", ["s(x) + z", "z + (1 | g) + ar(x)"])
def test_an_offset_is_equivalent_to_rescaling_the_response(table, terms, tmp_path):
    fit = tg.TobitGAM(f"y ~ {terms} + offset(log(q))", table, lower=1, transform="log").fit(
        folds=table["g"] % 5
    )
    rate_fit = tg.TobitGAM(f"rate ~ {terms}", table, lower="limit", transform="log").fit(
        folds=table["g"] % 5
    )
    fit.save(tmp_path / "fit.nc")
    fit = tg.load(tmp_path / "fit.nc")
    q = table["q"]
    np.testing.assert_allclose(fit.coefficients(), rate_fit.coefficients(), atol=1e-5)
    jacobian = -np.log(q).where(table["y"] > 1, 0)
    assert fit.log_likelihood == pytest.approx(rate_fit.log_likelihood + jacobian.sum())
    np.testing.assert_allclose(
        fit.log_predictive(table), rate_fit.log_predictive(table) + jacobian, atol=1e-5
    )
    np.testing.assert_allclose(fit.residuals(), rate_fit.residuals(), atol=1e-5)
    np.testing.assert_allclose(fit.censored_share(), rate_fit.censored_share(), atol=1e-5)
    methods = [
        lambda result: result.predict(table),
        lambda result: result.predict(kind="observed"),
        lambda result: result.impute().to_frame(),
        lambda result: result.impute(3),
    ]
    if "ar" in terms:
        methods.append(
            lambda result: result.predict(table.assign(x=table["x"] + 1e-3), given=table)
        )
    for method in methods:
        np.testing.assert_allclose(method(fit).div(q, axis=0), method(rate_fit), rtol=1e-4)
    actual, expected = (
        result.to_arviz(log_likelihood=True, predictive=True) for result in (fit, rate_fit)
    )
    # The two fits' draws are independent, so only their means are compared.
    ratios = actual["posterior_predictive"]["y"] / expected["posterior_predictive"]["y"]
    np.testing.assert_allclose(np.log(ratios).mean(["chain", "draw"]), np.log(q), atol=0.07)
    differences = actual["log_likelihood"]["y"] - expected["log_likelihood"]["y"]
    np.testing.assert_allclose(differences.mean(["chain", "draw"]), jacobian, atol=0.07)
    assert fit.contrast({"q": 1}, {"q": 2}, scale="ratio")["estimate"].item() == pytest.approx(2)


def test_the_pymc_model_includes_the_offset(table):
    fit = tg.TobitGAM("y ~ z + offset(log(q))", table, lower=1, transform="log").fit()
    model = fit.to_pymc()
    draws = fit.to_arviz(log_likelihood=True)
    parameters = {
        variable.name: draws["posterior"][variable.name][0, 0].to_numpy()
        for variable in model.value_vars
    }
    actual = model.compile_logp(mode="FAST_COMPILE")(parameters)
    assert actual == pytest.approx(float(draws["log_likelihood"]["y"][0, 0].sum()))


@pytest.mark.parametrize("terms", ["0 + site + z", "z + site - 1"])
def test_a_factor_without_an_intercept_uses_cell_means_coding(table, terms):
    cell_means_fit = tg.TobitGAM(f"latent ~ {terms}", table, lower=-np.inf).fit()
    treatment_fit = tg.TobitGAM("latent ~ site + z", table, lower=-np.inf).fit()
    x = pd.get_dummies(table["site"]).assign(z=table["z"]).astype(float)
    actual = cell_means_fit.coefficients().loc[
        ["site[A]", "site[B]", "site[Weir]", "z"], "estimate"
    ]
    np.testing.assert_allclose(actual, np.linalg.lstsq(x, table["latent"])[0], atol=1e-7)
    np.testing.assert_allclose(cell_means_fit.test("site"), treatment_fit.test("site"))
    assert cell_means_fit.test("site[B]")["p"] == pytest.approx(
        cell_means_fit.coefficients().loc["site[B]", "p"]
    )


def test_intervals_cover_the_cell_means():
    assert 0.92 < compute_mean_rates(evaluate_offset, 60, censored=0.7)["means"] < 0.98


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("0 + z", {}, "always has an intercept"),
        ("z + offset(log(q))", {"transform": "log10"}, r"write log10\(\)"),
        ("z - offset(q)", {}, r"offset\(-x\)"),
        ("z:offset(q)", {}, "on its own"),
        ("z", {"sigma": "offset(q)"}, "takes no offset"),
    ],
)
def test_invalid_terms_are_rejected(table, terms, options, message):
    with pytest.raises(tg.FormulaError, match=message):
        tg.TobitGAM(f"y ~ {terms}", table, lower=1, **options)
