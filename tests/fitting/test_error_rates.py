"""A few replicates of the simulations that `make accuracy` runs in full."""

import numpy as np
import pandas as pd
import pytest

from simulations.common import compute_mean_rates, fit_censored
from simulations.dependent_rows import (
    evaluate_change,
    evaluate_few_groups,
    evaluate_repeated_measures,
    evaluate_trend_test,
    simulate_series,
)


def test_ar_term_restores_coverage_of_a_change():
    rates = compute_mean_rates(evaluate_change, 40, trend="curved", length=90, censored=0.4)
    assert rates["without ar"] < 0.8 < 0.87 < min(rates["change"], rates["band"])
    assert min(rates["share held"], rates["range held"]) > 0.85


def test_unnecessary_ar_term_barely_widens_intervals():
    assert (
        compute_mean_rates(evaluate_change, 20, trend="curved", length=0, censored=0.4)["width"]
        < 1.3
    )


def test_type_1_error_is_controlled_with_four_groups():
    assert (
        compute_mean_rates(evaluate_few_groups, 100, groups=4, sd=1, censored=0.3, prior="smooth")[
            "p < 0.05"
        ]
        <= 0.08
    )


@pytest.mark.parametrize("model", ["plain", "ar", "sigma", "t"])
def test_repeated_measures_are_covered_and_pass_their_checks(model):
    rates = compute_mean_rates(evaluate_repeated_measures, 8, censored=0.7, model=model)
    assert 0.92 < rates["new, given"] < 0.98
    assert rates["arm":"correlation"].mean() > 0.85
    assert rates["a check fails"] == 0


@pytest.mark.parametrize(("time", "term"), [("date", "s({})"), ("year", "{}"), ("x", "s({})")])
def test_autocorrelation_is_not_reported_as_a_trend(time, term):
    rates = compute_mean_rates(
        evaluate_trend_test,
        30,
        time=time,
        trend="none",
        length=60,
        censored=0.4,
        term=term,
        prior="smooth",
    )
    assert rates["p < 0.05"] < 0.2 < 0.35 < rates["plain"]


@pytest.mark.parametrize("trend", ["line", "wave"])
def test_trend_test_retains_power(trend):
    rates = compute_mean_rates(
        evaluate_trend_test, 30, time="date", trend=trend, length=0, censored=0.4, prior="smooth"
    )
    assert rates["p < 0.05"] > rates["plain"] - 0.25 > 0.25


def test_autocorrelation_within_sites_is_detected_and_ar_is_suggested():
    tables = [simulate_series(seed, "none", 90, rows=120) for seed in range(4)]
    data = pd.concat([table.assign(site=f"S{k}") for k, (table, _) in enumerate(tables)])
    latent = np.concatenate([values for _, values in tables])
    fit = fit_censored(data, latent, 0.3, 'date + s(date, period="year") + site', prior="smooth")
    suggested_formula = f"{fit.formula} + ar(date, by=site)"
    test = fit.test("date")
    assert suggested_formula in " ".join(str(fit.summary()).split())
    assert suggested_formula in fit.checks().loc["independence", "remedy"]
    row = fit.summary().tables["Linear terms"].loc["date"]
    assert row["p"] == pytest.approx(test["p"])
    assert test["p"] > test["p_plain"]
    ar_fit = fit_censored(data, latent, 0.3, suggested_formula.removeprefix("y ~ "), prior="smooth")
    assert (ar_fit.checks()["status"] != "problem").all()
    expected = 0.9 * ar_fit.test("date")["p"] + 0.1 * test["p_plain"]
    assert test["p"] == pytest.approx(expected, rel=0.01)
