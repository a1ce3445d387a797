"""A posterior's summary and findings use posterior probabilities, and no p-value."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.power_scaling import compute_log_priors
from bayes_tobitgam.model.draws import Draws
from bayes_tobitgam.reporting import findings
from bayes_tobitgam.reporting.posterior_evidence import compute_band_tail_probability


def simulate_groups(slope_sd=0.0, interaction=0.0):
    rng = np.random.default_rng(1)
    site = np.repeat(np.arange(8), 20)
    x, z = rng.uniform(-1, 1, (2, len(site)))
    slopes = rng.normal(1, slope_sd, 8)
    y = rng.normal(0, 1, 8)[site] + slopes[site] * x + interaction * x * z
    y += rng.normal(0, 0.3, len(site))
    return pd.DataFrame({"site": [f"S{code}" for code in site], "x": x, "z": z, "y": y})


def build_posterior(formula, data, **options):
    """Return a posterior whose draws are from the fit's approximation, as a substitute for NUTS."""
    state = tg.TobitGAM(formula, data, lower=-99, prior="smooth", **options).fit()._state
    draws = Draws(state.sample_approximation().reshape(4, 1_000, -1))
    return tg.Posterior(replace(state, draws=draws))


def test_a_failed_sampler_gives_no_reassurance_and_a_network_has_no_p_value():
    data = simulate_groups(slope_sd=0.3).rename(columns={"x": "day"})
    state = build_posterior("y ~ day + (1 + day | site)", data)._state
    values = state.draws.values.copy()
    values[0, :, 0] += 0.01 + values[..., 0].std()
    sampler_stats = {"diverging": np.zeros((4, 1_000), bool), "energy": values[..., 0]}
    page = tg.Posterior(replace(state, draws=Draws(values)), sampler_stats).report().html
    assert "series (by site) are provisional: the sampler did not converge" in page
    assert not re.search(r'class="[^"]*\bok"|is reliable|No check failed|[Aa]djusted p', page)
    assert "Probability of a rise" in page


def test_power_scaling_names_the_rows_of_the_priors_table():
    priors = tg.Priors(random={"x|site": 1})
    model = tg.TobitGAM("y ~ (1 + x | site)", simulate_groups(0.3), lower=-99, prior=priors)
    state = model.fit()._state
    state = replace(state, draws=Draws(state.sample_approximation().reshape(4, 1_000, -1)))
    assert {"tau[1|site]", "tau[x|site]"} <= set(compute_log_priors(state))


@pytest.mark.parametrize(("site_count", "limit"), [(8, "1.01"), (160, "1.02")])
def test_the_legend_has_the_r_hat_limit_of_the_diagnostics(site_count, limit):
    data = simulate_groups().assign(site=[f"S{row % site_count}" for row in range(160)])
    posterior = build_posterior("y ~ 1 + (1 | site)", pd.concat([data, data.assign(y=data.y + 1)]))
    text = " ".join(str(posterior.summary()).split())
    assert f"should be at most {limit}," in text
    assert f"at most {limit} is good" in str(posterior.diagnostics())
    assert "NUTS draws alone" not in text


def test_a_posterior_with_an_auxiliary_fit_says_which_figures_are_of_the_draws():
    errors = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=80))
    posterior = build_posterior("y ~ day", {"day": np.arange(80), "y": errors})
    text = " ".join(str(posterior.summary()).split())
    assert "Estimates are the medians of the NUTS draws" in text
    assert "those draws have a weight of 10%" in text
    assert "R-hat, ESS and power-scaling describe the NUTS draws alone" in text


def test_the_summary_has_probabilities_and_convergence_but_no_p_value_or_aic():
    posterior = build_posterior("y ~ s(x) + z + (1 + x | site)", simulate_groups(slope_sd=0.3))
    summary = posterior.summary()
    assert not re.search(r"AIC|likelihood|p-value", str(summary))
    for table in summary.tables.values():
        assert {"r_hat", "ess_bulk", "ess_tail"} <= set(table)
        assert not {"p", "p_plain", "z"} & set(table)
    row = summary.tables["Linear terms"].loc["z"]
    assert row["p_positive"] == pytest.approx(stats.norm.cdf(row["estimate"] / row["se"]), abs=0.03)
    assert posterior.test("s(x)")["p"] < 0.05

    ((name, correlation),) = summary.tables["Correlations"].iterrows()
    assert name not in summary.tables["Standard deviations"].index
    assert correlation["r_hat"] == posterior.diagnostics().table.loc[name, "r_hat"]
    # One end of the interval at this level is zero.
    prob = abs(2 * correlation["p_positive"] - 1)
    assert posterior.scales(prob).loc[name, ["lower", "upper"]].abs().min() < 0.005


def test_the_band_tail_probability_matches_sidak_for_independent_contrasts():
    draws = np.random.default_rng(0).normal([[2.2], [0.0], [-1.0]], 1.0, (3, 100_000))
    pointwise = 2 * stats.norm.sf(2.2)
    assert compute_band_tail_probability(draws[:1]) == pytest.approx(pointwise, rel=0.06)
    assert compute_band_tail_probability(draws) == pytest.approx(1 - (1 - pointwise) ** 3, rel=0.06)
    assert compute_band_tail_probability(np.zeros((2, 100))) == 1.0


@pytest.mark.parametrize("size", [0.0, 1.0])
@pytest.mark.parametrize(
    ("terms", "effect"),
    [
        ("s(x, by=site, pool=True)", "slope_sd"),
        ("site * x", "slope_sd"),
        ("site / x", "slope_sd"),
        ("site + s(x) + s(z) + ti(x, z)", "interaction"),
    ],
)
def test_a_posterior_finds_an_interaction_without_a_test(terms, effect, size, monkeypatch):
    posterior = build_posterior(f"y ~ {terms}", simulate_groups(**{effect: size}))
    for name in ("run_term_test", "run_pooled_term_test", "run_linear_test"):
        monkeypatch.delattr(findings, name)
    statuses = {
        "interaction" if "×" in finding.subject else finding.subject: finding.status
        for finding in findings.compute_findings(posterior._state)
    }
    assert statuses["interaction"] == ("clear" if size else "unclear")
    if not size:
        assert statuses["x"] == "clear"
        assert statuses.get("z", "unclear") == "unclear"
