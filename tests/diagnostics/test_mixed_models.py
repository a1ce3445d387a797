"""The checks on models with random effects or ar(): false positives, power and remedies."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, signal, stats

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.score_tests import build_indicators, compute_score_statistic
from bayes_tobitgam.fitting.serial_correlation import draw_independent_residuals
from simulations.mixed_checks import detect_false_alarms, fit_mixed_model


def test_correct_mixed_models_seldom_fail_a_check():
    designs = [(1000, 3, "intercept"), (400, 2, "intercept"), (300, 4, "slope"), (100, 6, "slope")]
    false_positives = [
        detect_false_alarms(seed, group_count=count, group_size=size, effects=effects)["any check"]
        for seed, (count, size, effects) in enumerate(designs)
    ]
    assert sum(false_positives) <= 1  # At a rate of 3%, two of four have a probability of 0.005.


@pytest.mark.parametrize(("errors", "group_count"), [("normal", 1000), ("student_t", 300)])
def test_residuals_of_a_censored_group_are_uncorrelated_standard_normals(errors, group_count):
    state = fit_mixed_model(0, group_count, 3, "intercept", errors)._state
    residuals = draw_independent_residuals(state, np.random.default_rng(0))
    group_sums = residuals.reshape(-1, 3).sum(axis=1)
    assert group_sums.var() / 3 == pytest.approx(1, abs=3 * (2 / group_count) ** 0.5)
    assert residuals.var() == pytest.approx(1, abs=3 * (2 / residuals.shape[1]) ** 0.5)


def test_the_score_statistic_equals_generalized_least_squares():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(30), 4)
    x = rng.normal(size=120)
    codes = rng.permutation(120) % 20
    data = pd.DataFrame({"x": x, "g": group, "y": rng.normal(x + rng.normal(size=30)[group])})
    fit = tg.TobitGAM("y ~ x + (1 | g)", data, lower=-np.inf).fit()
    group_variance = fit.scales().loc["1|g", "estimate"] ** 2
    covariance = fit.sigma**2 * np.eye(120) + group_variance * (group[:, None] == group)
    whitener = linalg.inv(linalg.cholesky(covariance, lower=True))

    def compute_deviance(*columns):
        return np.linalg.lstsq(whitener @ np.column_stack(columns), whitener @ data["y"])[1][0]

    expected = compute_deviance(x, np.eye(2)[codes % 2]) - compute_deviance(x, np.eye(20)[codes])
    columns = build_indicators(codes % 2, codes)
    statistic, df = compute_score_statistic(fit._state.build_loo_predictive(), columns, 2)
    assert df == 18
    assert statistic == pytest.approx(expected, rel=1e-4)


def simulate_river(interaction):
    """Return 600 samples whose errors are nearly all autocorrelated."""
    rng = np.random.default_rng(0)
    time = np.linspace(-1, 1, 600)
    log_flow = rng.normal(size=600)
    errors = signal.lfilter([0.9], [1, -0.44], rng.normal(size=600))
    response = np.sin(2 * time) + log_flow * (1 + interaction * time) + errors
    return pd.DataFrame({"time": time, "flow": np.exp(log_flow), "y": response.clip(-1.5)})


@pytest.mark.parametrize(("interaction", "expected"), [(0.4, "Add ti(time, log(flow))."), (0, "")])
def test_ar_does_not_hide_an_interaction(interaction, expected):
    formula = "y ~ s(time) + s(log(flow)) + ar(time)"
    fit = tg.TobitGAM(formula, simulate_river(interaction), lower=-1.5, prior="smooth").fit()
    assert fit.checks().loc["interaction", "remedy"] == expected


def test_random_intercepts_do_not_hide_a_curve_in_a_group_level_covariate():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(100), 6)
    age = rng.uniform(-2, 2, 100)[group]
    response = rng.normal(age**2 + rng.normal(size=100)[group], 0.5)
    data = pd.DataFrame({"g": group, "age": age, "y": response.clip(0)})
    checks = tg.TobitGAM("y ~ age + (1 | g)", data, lower=0).fit().checks()
    assert checks.loc["missing curve", "remedy"] == "Replace the linear term with s(age)."


def simulate_trial():
    """Return 12 visits of each of 80 patients, with AR(1) errors, sorted by patient and week."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(80), 12)
    week = np.tile(np.arange(12), 80)
    errors = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(80, 30)))[:, -12:].ravel()
    intercepts, slopes = rng.normal(size=(2, 80))[:, patient]
    response = np.sin(week / 3) + intercepts + 0.1 * slopes * week + errors
    arm = np.where(patient < 40, "drug", "placebo")
    return pd.DataFrame({"patient": patient, "week": week, "arm": arm, "y": response.clip(-0.5)})


@pytest.mark.parametrize("order", ["patient", "week", "y", "shuffled"])
@pytest.mark.parametrize("terms", ["s(week) + (1 + week | patient)", "arm + week + (1 | patient)"])
def test_the_remedy_for_correlated_visits_is_ar_by_patient(terms, order):
    data = simulate_trial()
    if order == "shuffled":
        data = data.sample(frac=1, random_state=0)
    else:
        data = data.sort_values(order, kind="stable")
    checks = tg.TobitGAM(f"y ~ {terms}", data, lower=-0.5, prior="smooth").fit().checks()
    assert f"{terms} + ar(week, by=patient)'" in checks.loc["independence", "remedy"]


def test_a_visit_number_with_few_values_is_tested_within_patients():
    data = simulate_trial().query("week < 7").sample(frac=1, random_state=0)
    fit = tg.TobitGAM("y ~ week + (1 | patient)", data, lower=-0.5).fit()
    assert "ar(week, by=patient)" in fit.checks().loc["independence", "remedy"]


def test_the_remedy_is_ar_by_patient_without_time_in_the_formula():
    fit = tg.TobitGAM("y ~ arm + (1 | patient)", simulate_trial(), lower=-0.5).fit()
    assert "ar(time, by=patient)" in fit.checks().loc["independence", "remedy"]


def test_the_residuals_of_exact_rows_are_normal_under_random_intercepts():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(300), 2)
    data = pd.DataFrame({"g": group, "y": rng.normal(3 * rng.normal(size=300)[group])})
    state = tg.TobitGAM("y ~ (1 | g)", data, lower=-np.inf).fit()._state
    assert stats.kstest(draw_independent_residuals(state, rng)[0], "norm").pvalue > 0.001
