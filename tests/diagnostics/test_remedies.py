"""A remedy names the responsible covariate, and no option that is already in use."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.convergence import compute_sampler_diagnostics
from bayes_tobitgam.distributions.priors import HalfNormalPrior
from bayes_tobitgam.fitting.failures import build_fit_error
from bayes_tobitgam.fitting.solvers.newton import OptimizationError
from bayes_tobitgam.reporting.report_data import build_report_data


def simulate_river(simulate_errors, row_count=1500):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"t": np.linspace(0, 10, row_count), "flow": rng.lognormal(size=row_count)})
    data = data.assign(lab=rng.choice(["a", "b"], row_count), month=np.arange(row_count) // 10)
    return data.assign(y=np.log(data["flow"]) + simulate_errors(rng, data))


def get_remedy(check, data, terms="t + log(flow)", group=None, **options):
    fit = tg.TobitGAM(f"y ~ {terms}", data, lower=-np.inf, prior="smooth", **options).fit()
    row = fit.checks(group=group).loc[check]
    assert row["status"] == "problem"
    return row["remedy"]


@pytest.mark.parametrize("row_count", [400, 30_000])
def test_heteroscedasticity_is_attributed_to_the_strongest_covariate(row_count):
    data = simulate_river(
        lambda rng, table: rng.normal(0, table["flow"] ** 0.7 * np.exp(0.12 * table["t"])),
        row_count,
    )
    assert "sigma='s(log(flow))'" in get_remedy("constant spread", data)
    assert get_remedy("constant spread", data, sigma="t").startswith("Add s(log(flow)) to sigma")


def test_remedy_for_a_covariate_already_in_the_sigma_formula():
    data = simulate_river(lambda rng, table: rng.normal(0, np.exp(np.sin(table["t"]))))
    assert "replace t with s(t)" in get_remedy("constant spread", data, sigma="t")
    smooth_remedy = get_remedy("constant spread", data, sigma="s(t, kappa=3)")
    assert "larger kappa" in smooth_remedy
    assert "s(t)" not in smooth_remedy


@pytest.mark.parametrize(("kappa", "is_larger_advised"), [([4, 5, 6], False), (4, True)])
def test_a_larger_kappa_is_not_advised_if_cross_validation_rejected_it(kappa, is_larger_advised):
    data = simulate_river(lambda rng, table: rng.normal(np.sin(4 * np.pi * table["t"])))
    fit = tg.TobitGAM("y ~ s(t) + log(flow)", data, lower=-np.inf, kappa=kappa).fit()
    assert fit.kappa["s(t)"] < 6
    check = fit.checks().loc["kappa"]
    assert check["status"] == "problem"
    assert ("larger kappa" in check["remedy"]) == is_larger_advised


def test_remedy_for_a_seasonal_sigma():
    data = simulate_river(lambda rng, table: rng.normal(0, np.exp(np.sin(2 * np.pi * table["t"]))))
    assert "sigma='s(t, period=1)'" in get_remedy(
        "constant spread", data, "s(t, period=1) + log(flow)"
    )


def test_remedy_for_heavy_tails():
    data = simulate_river(lambda rng, table: rng.standard_t(2, len(table)))
    assert "student_t" in get_remedy("error shape", data)
    assert "student_t" not in get_remedy("error shape", data, errors="student_t", df=30)


def test_remedies_omit_terms_already_in_the_model():
    data = simulate_river(
        lambda rng, table: rng.normal(2 * np.sin(table["t"]) * (table["lab"] == "a"))
    )
    assert "by=lab" in get_remedy("interaction", data, "s(t) + lab + log(flow)")
    assert "by=" not in get_remedy("interaction", data, "s(t, by=lab, kappa=3) + log(flow)")
    assert "period=" in get_remedy("kappa", data, "s(t, kappa=3) + log(flow)")
    assert "period=" not in get_remedy("kappa", data, "s(t, period=1) + log(flow)")
    assert get_remedy("missing curve", data, "log(flow)", sigma="t") == "Add s(t) to the formula."


def test_remedy_for_autocorrelation():
    data = simulate_river(
        lambda rng, table: signal.lfilter([1], [1, -0.9], rng.normal(size=len(table)))
    )
    model = tg.TobitGAM("y ~ t + log(flow)", data, lower=-np.inf, prior="smooth")
    fits = {"caution": model.fit(), "problem": model.fit(model_averaging=False)}
    for status, fit in fits.items():
        check = fit.checks().loc["independence"]
        assert check["status"] == status
        assert "'y ~ t + log(flow) + ar(t)'" in check["remedy"]
        assert ("too narrow" in check["finding"]) == (status == "problem")
        summary_data = fit._build_summary_data(0.95)
        verdict = build_report_data(fit._state, summary_data, None, None, None, 0).verdict
        assert " ".join(verdict.issues).count("ar(t)") == 1
    assert "Add a column" in get_remedy("independence", data, "log(flow)")


def test_sampler_remedies_omit_options_already_in_use(ammonium_posterior):
    state = ammonium_posterior._state
    stats = ammonium_posterior._stats
    stats = stats | {"diverging": np.ones(1)}

    def get_sampler_remedy(state, repeat_count=1):
        shifted_draws = np.tile(state.draws.values, (1, repeat_count, 1))
        shifted_draws[0, :, -1] += 0.2
        return compute_sampler_diagnostics(state, shifted_draws, stats).remedy

    tuned_state = replace(
        state,
        target_accept=0.995,
        prior=replace(state.prior, sigma=HalfNormalPrior(1.0)),
    )
    for option in ("target_accept", 'prior="smooth"', "more draws"):
        assert option in get_sampler_remedy(state)
        assert option not in get_sampler_remedy(tuned_state, repeat_count=5)


@pytest.mark.parametrize("reason", ["divergent_log_sigma", "not_converged", "zero_sigma"])
def test_a_fit_error_omits_inapplicable_remedies(reason, data):
    state = tg.TobitGAM("y ~ z", data, lower=0, sigma="site", prior="smooth").fit()._state
    message = str(
        build_fit_error(OptimizationError(reason), state.model_frame, state.design, is_flat=False)
    )
    assert "kappa" not in message
    assert "prior=" not in message
