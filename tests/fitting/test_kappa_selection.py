"""Intervals account for the uncertainty of selecting kappa."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from simulations.common import compute_mean_rates, evaluate_default_model


@pytest.mark.parametrize("posterior", [False, True])
def test_default_intervals_cover_a_sine(posterior):
    rates = compute_mean_rates(
        evaluate_default_model, 40, curve="wave", censored=0.3, posterior=posterior
    )
    assert rates[["band", "predictions"]].min() > 0.92


def test_a_chosen_kappa_has_the_estimates_of_a_fixed_one(data):
    model = tg.TobitGAM("y ~ s(x) + z", data, lower=0)
    selected = model.fit(time=False)
    conditional = model.fit(model_averaging=False)
    fixed = tg.TobitGAM("y ~ s(x) + z", data, lower=0, kappa=selected.kappa["s(x)"]).fit(time=False)
    table_functions = [
        lambda fit: fit.curves(),
        lambda fit: fit.predict(kind="observed"),
        lambda fit: fit.average(by=data["x"].round(1)),
        lambda fit: fit.contrast({"x": 0.1}, {"x": 0.8}),
        lambda fit: fit.marginal_effects()["observed"],
        lambda fit: fit.coefficients(),
    ]
    for compute_table in table_functions:
        expected = compute_table(fixed)
        actual = compute_table(selected)
        pd.testing.assert_frame_equal(compute_table(conditional), expected)
        pd.testing.assert_series_equal(actual["estimate"], expected["estimate"])
        assert np.abs(actual["se"] - expected["se"]).max() > 1e-5


@pytest.mark.parametrize("options", [{"kappa": 4}, {"prior": "smooth"}])
def test_surface_covariates_are_tested_separately(data, options):
    data["year"] = np.random.default_rng(1).uniform(2000, 2020, len(data))
    fit = tg.TobitGAM("y ~ te(year, z)", data, lower=0, **options).fit()
    assert fit.test("year")["p"] > 0.01
    assert max(fit.test("z")["p"], fit.test("te(year, z)")["p"]) < 1e-3
    assert fit.test("year", "z")["p"] == pytest.approx(fit.test("te(year, z)")["p"])
    if "kappa" in options:
        assert fit.test("year")["df"] == 12
