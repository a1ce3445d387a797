"""The report's findings and verdict, against least squares and the simulated truth."""

import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.model_checks import ModelDiagnostics
from bayes_tobitgam.model.draws import Draws
from bayes_tobitgam.model.predictors import MEAN_PREDICTOR
from bayes_tobitgam.reporting.figure import build_figure
from bayes_tobitgam.reporting.findings import compute_findings, compute_interaction_p_value
from bayes_tobitgam.reporting.plot_data import build_trend_scatter
from bayes_tobitgam.reporting.plots import build_data_plot
from bayes_tobitgam.reporting.verdict import (
    InfluenceSummary,
    build_verdict,
    compute_prior_sensitivity,
    measure_influence,
)

NUMBER = r"([+−]?[\d,]+(?:\.\d+)?(?:e[+-]\d+)?)"
CHANGE = rf"from {NUMBER} to {NUMBER}: a (?:ratio|difference) of {NUMBER} \({NUMBER} to {NUMBER}\)"
NO_INFLUENCE = InfluenceSummary(censored_fraction=0.0, se_ratio=1.0)


def get_findings(state):
    return {finding.subject: finding for finding in compute_findings(state)}


def parse_changes(text):
    """Return a row of before, after, estimate, lower and upper for each change."""
    return np.array(
        [
            [float(number.replace("−", "-").replace(",", "")) for number in numbers]
            for numbers in re.findall(CHANGE, text)
        ]
    )


def simulate_arms(means, row_count=40, sigma=1.0):
    """Return rows whose sample means are exactly `means`."""
    errors = np.random.default_rng(0).normal(0, sigma, (len(means), row_count))
    values = errors - errors.mean(axis=1, keepdims=True) + np.c_[list(means.values())]
    return pd.DataFrame({"arm": np.repeat(list(means), row_count), "y": values.ravel()})


def simulate_sites(slope_sd):
    rng = np.random.default_rng(1)
    site = np.repeat(np.arange(8), 20)
    x = rng.uniform(0, 1, len(site))
    slopes = rng.normal(2, slope_sd, 8)
    y = rng.normal(0, 2, 8)[site] + slopes[site] * (x - 0.5) + rng.normal(0, 0.3, len(site))
    return pd.DataFrame({"site": [f"S{code}" for code in site], "x": x, "y": y})


def add_draws(state):
    """Return the fit with draws from its normal approximation, as a substitute for NUTS."""
    values = state.approximation.sample_parameters(4_000, np.random.default_rng(0))[None]
    return replace(state, draws=Draws(values.reshape(4, 1_000, -1)))


def build_checks(rows):
    table = pd.DataFrame(rows, columns=["check", "status", "p"]).set_index("check")
    return table.assign(finding="Finding.", remedy="Remedy.")


@pytest.mark.parametrize("slope_sd", [0.0, 2.0])
@pytest.mark.parametrize("terms", ["s(x, by=site, pool=True)", "site / x", "site * x"])
def test_sites_interact_only_if_their_slopes_differ(terms, slope_sd):
    fit = tg.TobitGAM(f"y ~ {terms}", simulate_sites(slope_sd), lower=-99, prior="smooth").fit()
    (interaction,) = (finding for finding in compute_findings(fit._state) if "×" in finding.subject)
    assert interaction.status == ("clear" if slope_sd else "unclear")


def test_a_nested_interaction_has_the_f_test_of_equal_slopes():
    data = simulate_sites(0.2)
    data["x"] = (3 * data["x"]).round()  # Too few distinct values for an autocorrelation refit.
    state = tg.TobitGAM("y ~ site / x", data, lower=-99).fit()._state
    indicators = pd.get_dummies(data["site"]).to_numpy(float)
    x = data[["x"]].to_numpy()
    reduced, full = (
        np.linalg.lstsq(np.hstack([indicators, slopes]), data["y"])[1][0]
        for slopes in (x, indicators * x)
    )
    expected = stats.f.sf((reduced - full) / 7 / (full / 144), 7, 144)
    p_value = compute_interaction_p_value(state, state.design.get_linear_blocks(MEAN_PREDICTOR)[-1])
    assert p_value == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("terms", ["arm * x", "arm / x"])
def test_an_interaction_names_the_levels_whose_slopes_differ(terms):
    data = simulate_arms({"a": 0.0, "b": 0.0, "c": 0.0}, sigma=0.5)
    data = pd.concat([data.assign(x=x) for x in (-1.0, 0.0, 1.0)], ignore_index=True)
    data["y"] += data["x"] * data["arm"].map({"a": 1, "b": 1, "c": 2})
    state = tg.TobitGAM(f"y ~ {terms}", data, lower=-99).fit()._state
    text = get_findings(state)["arm × x"].text
    assert text.endswith("Against a, the slope in x clearly differs for c.")


def test_a_skewed_covariates_low_end_keeps_three_digits():
    flow = np.repeat([35.7, 200.0, 1860.0], 10)
    data = pd.DataFrame({"flow": flow, "y": np.log(flow) + np.tile([-0.1, 0.1], 15)})
    state = tg.TobitGAM("y ~ log(flow)", data, lower=-99).fit()._state
    assert get_findings(state)["flow"].text.startswith("From 35.7 to 1860,")


def test_each_level_is_a_ratio_to_the_base_under_a_log_transform():
    data = simulate_arms({"a": 1.0, "control": 3.0, "b": 8.0, "same": 3.1})
    data["y"] = np.exp(data["y"])
    fit = tg.TobitGAM('y ~ C(arm, base="control")', data, lower=1e-9, transform="log").fit()
    text = get_findings(fit._state)["arm"].text
    pooled_sd = np.sqrt(np.log(data["y"]).groupby(data["arm"]).var().mean())
    margin = stats.t.ppf(0.975, 156) * pooled_sd * np.sqrt(2 / 40)
    expected = [[3, 3 + change, change, change - margin, change + margin] for change in (-2, 5)]
    np.testing.assert_allclose(parse_changes(text), np.exp(expected), rtol=5e-3)
    assert re.findall(r"From (\w+) to (\w+)", text) == [("control", "a"), ("control", "b")]
    assert text.endswith("No clear difference from control: same.")


@pytest.mark.parametrize("transform", [None, "log", "sqrt"])
def test_posterior_changes_match_their_endpoints(transform):
    data = simulate_arms({"a": 12.0, "b": 8.0, "c": 17.0}, row_count=4, sigma=1.5)
    data["y"] = {None: data["y"], "log": np.exp(data["y"]), "sqrt": data["y"] ** 2}[transform]
    state = tg.TobitGAM("y ~ arm", data, lower=1e-9, transform=transform).fit()._state
    before, after, change, _, _ = parse_changes(get_findings(add_draws(state))["arm"].text).T
    assert len(change) == 2
    assert before[0] == pytest.approx(before[1], rel=5e-3)
    expected = after / before if transform == "log" else after - before
    np.testing.assert_allclose(change, expected, rtol=0.012)


@pytest.mark.parametrize("transform", [None, "log"])
def test_a_small_change_keeps_the_digits_that_show_it(transform):
    data = simulate_arms({"a": 5_000.0, "b": 5_001.5})
    state = tg.TobitGAM("y ~ arm", data, lower=1, transform=transform).fit()._state
    ((before, after, _, lower, _),) = parse_changes(get_findings(state)["arm"].text)
    assert (before, after) == (5_000.0, 5_001.5)
    assert lower > (1 if transform else 0)


def test_a_significant_term_with_no_clear_change_has_no_effect_size(tmp_path):
    data = simulate_arms({"a": 0.0, "b": -0.5, "c": 0.5}, row_count=200)
    data = data.iloc[197:]  # The base level keeps 3 rows.
    data = data.assign(y=data["y"].mask(data["arm"] == "a", 0.0))
    fit = tg.TobitGAM("y ~ arm", data, lower=-99).fit()
    assert fit.test("arm")["p"] < 1e-6
    text = html.unescape(fit.report(tmp_path / "report.html").read_text("utf-8"))
    assert re.search(r"arm: evidence of an effect \(p < ", text)
    assert not re.search(CHANGE, text)


def test_a_curve_reports_only_the_segments_that_exclude_zero():
    rng = np.random.default_rng(0)
    day = np.r_[0.0, rng.uniform(6, 10, 150)]  # One row informs the start of the curve.
    data = pd.DataFrame({"date": pd.Timestamp("2000") + pd.to_timedelta(365 * day, "D")})
    data["y"] = np.where(day > 0, np.cos((day - 6) * np.pi / 2), 0.9) + rng.normal(0, 0.5, 151)
    state = tg.TobitGAM("y ~ s(date)", data, lower=-99, prior="smooth").fit()._state
    changes = parse_changes(get_findings(state)["The trend (date)"].text)
    assert len(changes)
    assert (changes[:, 3] * changes[:, 4] > 0).all()


def test_adjusted_points_are_labeled():
    data = simulate_sites(0.0).rename(columns={"x": "year"})
    state = tg.TobitGAM("y ~ year + site", data, lower=-3, prior="smooth").fit()._state
    (axis,) = build_figure([build_data_plot(build_trend_scatter(state, None), "band")]).axes
    assert axis.get_ylabel() == "y, adjusted"
    assert "detected (adjusted)" in [line.get_label() for line in axis.lines]


@pytest.mark.parametrize(("censored_fraction", "expected"), [(0.02, "caution"), (0.5, "problem")])
def test_heavy_tails_are_a_problem_only_with_much_censoring(censored_fraction, expected, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=3_000)
    y = x + rng.logistic(size=3_000) * rng.choice([0.7, 1.3], 3_000)
    limit = np.quantile(y, censored_fraction)
    fit = tg.TobitGAM("y ~ x", pd.DataFrame({"x": x, "y": y.clip(limit)}), lower=limit).fit()
    assert fit.checks().loc["error shape", "status"] == "problem"
    assert f'class="verdict {expected}"' in fit.report(tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("noisy_count", "expected"), [(300, "caution"), (60, "problem")])
def test_unequal_variances_are_a_problem_if_they_change_an_interval(noisy_count, expected):
    is_noisy = np.arange(600) < noisy_count
    y = is_noisy * 3 + np.random.default_rng(0).normal(0, np.where(is_noisy, 2.0, 1.0))
    data = pd.DataFrame({"arm": np.where(is_noisy, "b", "a"), "y": y})
    state = tg.TobitGAM("y ~ arm", data, lower=-99).fit()._state
    influence = measure_influence(ModelDiagnostics(state, None, None, 0), compute_findings(state))
    groups = [y[is_noisy], y[~is_noisy]]
    student, welch = (stats.ttest_ind(*groups, equal_var=equal)[0] for equal in (True, False))
    assert influence.se_ratio == pytest.approx(student / welch, rel=0.05)
    checks = build_checks([("error shape", "ok", 0.5), ("constant spread", "problem", 1e-9)])
    assert build_verdict(state, checks, [], None, influence, None).status == expected


def test_a_censored_level_weighs_more_than_its_row_count():
    data = simulate_arms({"a": 9.0, "b": 0.0}, row_count=400).iloc[:420]
    state = tg.TobitGAM("y ~ arm", data.assign(y=data["y"].clip(0)), lower=0).fit()._state
    influence = measure_influence(ModelDiagnostics(state, None, None, 0), compute_findings(state))
    expected = (data["y"].iloc[400:] <= 0).mean()
    assert influence.censored_fraction == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("prior_sd", "expected"), [(50.0, "ok"), (0.1, "caution")])
def test_the_verdict_reports_prior_sensitivity(prior_sd, expected):
    data = simulate_arms({"a": 0.0, "b": 0.5}).assign(z=lambda rows: (rows["arm"] == "b") * 1.0)
    priors = tg.Priors(coefficients={"z": (0.0, prior_sd)})
    state = add_draws(tg.TobitGAM("y ~ z", data, lower=-99, prior=priors).fit()._state)
    sensitivity = compute_prior_sensitivity(state, compute_findings(state))
    assert ("z (" in sensitivity.text) == (expected == "caution")
    checks = build_checks([("error shape", "ok", 0.5)])
    verdict = build_verdict(state, checks, [], None, NO_INFLUENCE, sensitivity)
    assert (sensitivity.text in verdict.issues) == (verdict.status == "caution")
    assert verdict.status == expected


def test_a_small_p_value_is_not_counted_as_a_pass(ammonium_fit):
    checks = build_checks([("error shape", "ok", 0.5), ("detected values", "ok", 0.006)])
    verdict = build_verdict(ammonium_fit._state, checks, [], None, NO_INFLUENCE, None)
    assert verdict.headline == "no clear problem was found"
    assert verdict.text.startswith("1 of 2 checks passed")
    assert "detected values (p = 0.006)" in verdict.text
