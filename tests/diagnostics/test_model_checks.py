"""Each check passes for a correct model, and detects the misspecification that it targets."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.convergence import compute_sampler_diagnostics

ROW_COUNT = 800


def simulate_survey(seed=0, errors=None, curve=lambda x: np.sin(5 * x), limits=(0.1, 0.7)):
    """Return rows censored at a random one of `limits`; the defaults censor about 60%."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.uniform(size=ROW_COUNT), "z": rng.normal(size=ROW_COUNT)})
    data = data.assign(limit=rng.choice(limits, ROW_COUNT), site=np.arange(ROW_COUNT) // 20)
    noise = rng.normal(size=ROW_COUNT) if errors is None else errors(rng, data)
    latent = curve(data["x"]) + 0.3 * data["z"] + 0.6 * noise
    return data.assign(y=np.maximum(latent, data["limit"]))


def fit_model(data, terms="s(x) + z", **options):
    return tg.TobitGAM(f"y ~ {terms}", data, lower="limit", **{"prior": "smooth"} | options).fit()


def get_flagged_checks(fit, **options):
    checks = fit.checks(**options)
    return set(checks.index[checks["status"].isin(["problem", "caution"])])


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_true_models_pass(prior):
    fits = [fit_model(simulate_survey(seed), prior=prior) for seed in range(12)]
    assert sum(bool(get_flagged_checks(fit, group="site")) for fit in fits) <= 1
    assert (fits[0].checks()["status"] != "not tested").all()
    residuals = pd.concat([fit.residuals(seed) for seed, fit in enumerate(fits)])
    assert stats.kstest(residuals, "norm").pvalue > 0.01


def test_replicates_keep_every_row_and_use_row_limits():
    data = simulate_survey()
    proportions = fit_model(data).censored_share("limit")
    by_limit = (data["y"] == data["limit"]).groupby(data["limit"])
    assert proportions["rows"].tolist() == by_limit.size().tolist()
    np.testing.assert_allclose(proportions["observed"], by_limit.mean())
    np.testing.assert_allclose(proportions["expected"], proportions["observed"], atol=0.03)
    assert np.diff(proportions["expected"])[0] > 0.15


def test_unknown_limits_are_reported_and_tested():
    data = simulate_survey().assign(flag=lambda table: table["y"] == table["limit"])
    checks = tg.TobitGAM("y ~ s(x) + z", data, censored="flag", prior="smooth").fit().checks()
    assert "limits of detected rows are unknown" in checks.loc["censored share", "finding"]
    assert (checks["status"] == "ok").all()
    linear_checks = tg.TobitGAM("y ~ x + z", data, censored="flag").fit().checks()
    assert linear_checks.loc["censored share", "status"] == "problem"


def test_a_missing_curve_is_flagged():
    assert {"missing curve", "censored share"} <= get_flagged_checks(
        fit_model(simulate_survey(), "x + z")
    )


def test_too_small_a_kappa_is_flagged():
    data = simulate_survey(curve=lambda x: np.sin(25 * x))
    assert "kappa" in get_flagged_checks(fit_model(data, kappa=5))
    assert "kappa" not in get_flagged_checks(fit_model(data))


def test_skewed_errors_are_flagged():
    fit = fit_model(
        simulate_survey(
            errors=lambda rng, _: rng.exponential(size=ROW_COUNT) - 1, limits=(-0.9, -0.5)
        )
    )
    assert "skewed to the right" in fit.checks().loc["error shape", "finding"]


def test_bimodal_detected_values_are_flagged():
    data = simulate_survey(
        errors=lambda rng, _: rng.choice([-3, 3], ROW_COUNT) + rng.normal(0, 0.3, ROW_COUNT)
    )
    assert "detected values" in get_flagged_checks(fit_model(data))


def test_heteroscedasticity_is_flagged():
    fit = fit_model(
        simulate_survey(errors=lambda rng, data: rng.normal(0, np.exp(0.5 * data["z"])))
    )
    assert "changes with z" in fit.checks().loc["constant spread", "finding"]


def test_autocorrelation_in_the_tables_order_or_in_time():
    data = simulate_survey(
        errors=lambda rng, _: signal.lfilter([0.7], [1, -0.7], rng.normal(size=ROW_COUNT))
    )
    assert "independence" in get_flagged_checks(fit_model(data))
    shuffled = fit_model(data.assign(day=data.index).sample(frac=1, random_state=0))
    assert "independence" not in get_flagged_checks(shuffled)
    assert "independence" in get_flagged_checks(shuffled, time="day")


def test_a_table_sorted_by_its_response_is_not_flagged_as_dependent():
    assert "independence" not in get_flagged_checks(fit_model(simulate_survey().sort_values("y")))


def test_dependence_within_groups_is_flagged_unless_modeled():
    data = simulate_survey(
        errors=lambda rng, data: rng.normal(rng.normal(size=40)[data["site"]], 0.7)
    )
    data = data.sample(frac=1, random_state=0)
    assert "z + (1 | site)'" in fit_model(data).checks(group="site").loc["independence", "remedy"]
    assert not get_flagged_checks(fit_model(data, "s(x) + z + re(site)"), group="site")


def test_autocorrelation_within_wells_that_are_sampled_together():
    def simulate_errors(rng, _):
        return signal.lfilter([0.6], [1, -0.8], rng.normal(size=(40, 20))).ravel()

    data = (
        simulate_survey(errors=simulate_errors)
        .assign(month=np.arange(ROW_COUNT) % 20)
        .sort_values("month")
    )
    finding = (
        fit_model(data, "s(x) + z + re(site)").checks(time="month").loc["independence", "finding"]
    )
    assert "Neighbors in month within site" in finding


def test_levels_with_different_curves():
    data = simulate_survey(curve=lambda x: np.sin(5 * x) * (1 - x.index % 2)).assign(
        w=np.arange(ROW_COUNT) % 2
    )
    assert "by=w" in fit_model(data, "s(x) + z + C(w)").checks().loc["interaction", "remedy"]
    assert not get_flagged_checks(fit_model(data, "s(x, by=w) + z"))


def test_concurvity():
    data = simulate_survey().assign(w=lambda table: table["x"] ** 2 + table["z"] / 100)
    assert "concurvity" in get_flagged_checks(fit_model(data, "s(x) + s(w)"))


def test_residuals_of_far_tails_are_finite_and_inside_their_bounds():
    data = pd.DataFrame(
        {"lo": [*[-1.0, 1.0] * 5000, 40, None], "hi": [*[-1.0, 1.0] * 5000, None, -40]}
    )
    fit = tg.TobitGAM("interval(lo, hi) ~ 1", data).fit()
    np.testing.assert_allclose(fit.residuals()[-2:] * fit.sigma, [40, -40], atol=0.3)
    assert fit.residuals().iloc[-2] * fit.sigma > 40


def test_chains_that_have_not_mixed(ammonium_posterior):
    assert ammonium_posterior.diagnostics().ok
    state = ammonium_posterior._state
    shifted_draws = state.draws.values.copy()
    shifted_draws[0, :, -1] += 0.2
    diagnostics = compute_sampler_diagnostics(state, shifted_draws, ammonium_posterior._stats)
    assert not diagnostics.ok
    assert "for sigma, so the chains have not mixed" in diagnostics.verdict
    assert "more draws" in diagnostics.remedy
