"""The fitted mean is compared with the data's, by `checks()` and by `average`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics import mean_checks, mean_replicates
from bayes_tobitgam.diagnostics.model_checks import ModelDiagnostics
from bayes_tobitgam.postestimation.quantities import UncensoredResponse
from simulations.common import compute_mean_rates
from simulations.loads import evaluate_load_check, fit_river, simulate_river

MISSPECIFIED = {"seed": 0, "rows": 500, "censored": 0.1, "sigma": 1.0}


@pytest.fixture(scope="module")
def biased_fit():
    return fit_river(**MISSPECIFIED, defect="spread")


@pytest.fixture(scope="module")
def skewed_groups():
    """Return two groups of gamma quantiles, whose log-normal mean is far too high in "wet"."""
    levels = (np.arange(60) + 0.5) / 60
    values = np.concatenate([stats.gamma.ppf(levels, 0.4), stats.lognorm.ppf(levels, 2.5)])
    data = pd.DataFrame({"area": np.repeat(["wet", "dry"], 60), "y": values.clip(0.001)})
    return data, tg.TobitGAM("y ~ area", data, lower=0.001, transform="log").fit()


@pytest.mark.parametrize("dependence", ["none", "ignored ar", "ar", "sites"])
def test_a_correct_model_passes_though_its_load_is_often_far_from_the_data(dependence):
    setting = {"rows": 100, "censored": 0.1, "sigma": 1.5, "dependence": dependence}
    rates = compute_mean_rates(evaluate_load_check, 6, **setting)
    assert rates["over 10%"] > 0
    assert rates["alarm"] == 0


def test_the_null_distribution_matches_least_squares_refits():
    data, values = simulate_river(0, rows=60)
    fit = tg.TobitGAM("y ~ log(flow)", data.assign(y=values), lower=0, transform="log").fit()
    flow = data["flow"].to_numpy()
    compute_mean = UncensoredResponse(fit._state.transform).compute_mean
    sample_means, fitted_means = mean_replicates.simulate_weighted_means(
        fit._state, compute_mean, flow, seed=0
    )
    x = np.column_stack([np.ones(60), np.log(flow)])
    projection = x @ np.linalg.pinv(x)
    logs = np.random.default_rng(0).normal(projection @ np.log(values), fit.sigma, (20_000, 60))
    refitted_loads = np.exp(logs @ projection + fit.sigma**2 / 2) @ flow
    expected = np.log(refitted_loads / (np.exp(logs) @ flow))
    assert stats.ks_2samp(np.log(fitted_means / sample_means), expected).pvalue > 0.01


def test_the_sparse_solve_equals_the_dense_covariance():
    data, values = simulate_river(0, rows=80, dependence="ar")
    data = data.assign(y=np.log(values) + np.sin(data["site"]), week=np.arange(80.0) // 2)
    data = data.sample(frac=1, random_state=0)
    fit = tg.TobitGAM("y ~ log(flow) + (1 | site) + ar(week)", data, lower=-np.inf).fit()
    scales = fit.scales()["estimate"]
    state = fit._state
    logit_fraction, log_range = state.approximation.parameters[state.design.layout.ar]
    fraction = mean_replicates.to_ar_variance_fraction(logit_fraction)
    week, site = data[["week", "site"]].to_numpy().T
    correlation = np.exp(-np.abs(week[:, None] - week) / np.exp(log_range))
    covariance = fit.sigma**2 * (fraction * correlation + (1 - fraction) * np.eye(80))
    covariance += scales["1|site"] ** 2 * (site[:, None] == site)
    x = np.column_stack([np.ones(80), data["flow"]])
    solution = mean_replicates._solve_working_covariance(
        state, state.build_censored_data(), np.diag(covariance), x
    )
    np.testing.assert_allclose(covariance @ solution, x, rtol=1e-6)


def test_a_biased_load_is_a_problem_only_if_it_was_named(biased_fit):
    check = biased_fit.checks(multiply_by="flow").loc["weighted mean"]
    assert check["status"] == "problem"
    data = biased_fit._state.model_frame.data
    assert f"at most {np.average(data['y'], weights=data['flow']):.3g}" in check["finding"]
    default_check = biased_fit.checks().loc["weighted mean"]
    assert default_check["status"] == "caution"
    assert default_check["finding"] == check["finding"]


@pytest.mark.parametrize(
    ("defect", "remedy", "sigma"),
    [("spread", 'sigma="s(log(flow))"', "s(log(flow))"), ("curve", "Add s(log(flow))", "1")],
)
def test_the_named_remedy_removes_the_bias(defect, remedy, sigma):
    fit = fit_river(**MISSPECIFIED, defect=defect)
    assert remedy in fit.checks(multiply_by="flow").loc["weighted mean", "remedy"]
    data = fit._state.model_frame.data
    options = {"lower": data["y"].min(), "transform": "log", "prior": "smooth"}
    refit = tg.TobitGAM("y ~ date + s(log(flow))", data, sigma=sigma, **options).fit()
    assert refit.checks(multiply_by="flow").loc["weighted mean", "status"] == "ok"


def test_average_warns_of_a_biased_load_however_the_flow_is_passed(biased_fit):
    data = biased_fit._state.model_frame.data
    new = data.iloc[:50]
    calls = [
        {"multiply_by": "flow"},
        {"weights": "flow"},
        {"multiply_by": 86.4 * data["flow"].to_numpy()},
        {"new": new, "multiply_by": "flow"},
        {"new": new.assign(discharge=new["flow"]), "multiply_by": "discharge"},
    ]
    for arguments in calls:
        with pytest.warns(tg.TobitGAMWarning, match="too high .* this average is biased"):
            biased_fit.average(**arguments)
    biased_fit.average(kind="median")  # A warning would be an error.


def test_a_group_mean_over_twice_max_mean_is_a_caution(skewed_groups):
    data, fit = skewed_groups
    check = fit.checks().loc["group means"]
    assert check["status"] == "caution"
    assert np.isnan(check["p"])
    max_mean = data.loc[data["area"] == "wet", "y"].mean()
    assert "for area = 'wet'" in check["finding"]
    assert f"at most {max_mean:.3g} " in check["finding"]
    for arguments in ({"by": "area"}, {"new": pd.DataFrame({"area": ["wet"]})}):
        with pytest.warns(tg.TobitGAMWarning, match="for area = 'wet'"):
            fit.average(**arguments)
    fit.average(pd.DataFrame({"area": ["dry"]}))  # A warning would be an error.


@pytest.mark.parametrize(
    "options",
    [
        {"transform": "log", "errors": "mixture"},
        {"transform": "log10", "errors": "weibull"},
        {"transform": "log", "hurdle": "log(flow)"},
        {"transform": "log", "weights": "count"},
        {"transform": "sqrt"},
        {"errors": "student_t"},
    ],
)
def test_a_missing_term_is_detected_in_every_kind_of_model(options):
    data, values = simulate_river(0, rows=300, sigma=0.2)
    values = values * data["flow"].to_numpy() ** 0.5
    if "hurdle" in options:
        values[::5] = 0
    data = data.assign(y=values, count=1 + np.arange(300) % 2)
    fit = tg.TobitGAM("y ~ date", data, lower=0, **options).fit(model_averaging=False)
    check = fit.checks(multiply_by="flow").loc["weighted mean"]
    assert check["status"] == "problem"


def test_a_posterior_is_checked_as_its_fit_is(biased_fit):
    state = biased_fit._state
    posterior_state = replace(state, draws=state.get_draws(400))
    diagnostics = ModelDiagnostics(posterior_state, None, None, 0, "flow")
    assert diagnostics.run_checks().loc["weighted mean", "status"] == "problem"


def test_invalid_multipliers_are_rejected(biased_fit):
    with pytest.raises(tg.DataError, match="no column 'flw'"):
        biased_fit.checks(multiply_by="flw")
    with pytest.raises(tg.DataError, match="zero in every fitted row"):
        biased_fit.checks(multiply_by=np.zeros(500))
    data, values = simulate_river(0)
    data = data.assign(y=values)
    heavy_tailed = tg.TobitGAM("y ~ 1", data, lower=0, transform="log", errors="student_t").fit()
    assert "weighted mean" not in heavy_tailed.checks().index
    with pytest.raises(tg.TobitGAMError, match="no mean exists"):
        heavy_tailed.checks(multiply_by="flow")


def test_the_overall_mean_is_not_counted_as_a_group(skewed_groups, monkeypatch):
    data, fit = skewed_groups
    monkeypatch.setattr(mean_checks, "compute_fitted_means", lambda *_: np.full(len(data), 1e12))
    finding = mean_checks.find_excessive_mean(fit._state).finding
    assert data["area"].nunique() == 2
    assert finding.endswith("in 1 other group and overall")
