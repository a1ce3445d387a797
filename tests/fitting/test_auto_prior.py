"""The default prior gives the MLE unless the default grid's choice is weakly identified."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam.design import matrix
from bayes_tobitgam.fitting.failures import IdentificationCheck
from bayes_tobitgam.fitting.solvers.penalized import build_solver
from bayes_tobitgam.study import STUDY_METHODS
from simulations.common import compute_mean_rates, fit_censored
from simulations.weak_identification import evaluate_auto_prior

FALLBACK_WARNING = r'weakly identified for s\(x\) with x between .*prior="auto" used the smoothing'


def simulate_sine(seed=0, row_count=300, censored=0.9):
    """Return a sine with noise, as `latent`, and as `y` with that fraction censored at zero."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=row_count)
    latent = rng.normal(np.sin(2 * np.pi * x), 0.5)
    latent -= np.quantile(latent, censored)
    return pd.DataFrame({"x": x, "latent": latent, "y": latent.clip(0)})


def fit_without_warnings(data, terms="s(x)", **options):
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        return tg.TobitGAM(f"y ~ {terms}", data, lower=0, **options).fit()


def format_summary(fit):
    return " ".join(str(fit.summary()).split())


@pytest.fixture(scope="module")
def weak_data():
    return simulate_sine()


@pytest.fixture(scope="module")
def smooth_fit(weak_data):
    return tg.TobitGAM("y ~ s(x)", weak_data, lower=0, prior="smooth").fit()


def test_default_is_never_ten_sigma_off_where_the_mle_often_is():
    rates = compute_mean_rates(evaluate_auto_prior, 20, row_count=300, censored=0.9)
    assert rates["MLE over 10 sigma off"] > 0.4
    assert rates["default over 10 sigma off"] == 0


def test_default_switches_exactly_when_a_standard_error_exceeds_twice_sigma():
    outcomes = []
    for seed in range(20):
        data = simulate_sine(seed, 100, 0.7)
        mle = fit_without_warnings(data, prior="flat")
        fixed_kappa_mle = fit_without_warnings(data, kappa=mle.kappa["s(x)"])
        is_weak = fixed_kappa_mle.predict(kind="latent")["se"].max() > 2 * mle.sigma
        expected = fit_without_warnings(data, prior="smooth") if is_weak else mle
        actual = fit_without_warnings(data)
        assert (actual.kappa, actual.sigma) == (expected.kappa, expected.sigma)
        outcomes.append(is_weak)
    assert 0 < sum(outcomes) < len(outcomes)


def test_fallback_warns_once_and_is_stated_after_loading(weak_data, smooth_fit, tmp_path):
    with pytest.warns(tg.TobitGAMWarning, match=FALLBACK_WARNING) as caught:
        fit = tg.TobitGAM("y ~ s(x)", weak_data, lower=0).fit()
    (warning,) = caught
    assert warning.filename == __file__
    fit.save(tmp_path / "fit.nc")
    for result in (fit, tg.load(tmp_path / "fit.nc")):
        assert result.cv is None
        assert 'prior="auto" used the smoothing prior' in format_summary(result)
        pd.testing.assert_frame_equal(result.scales(), smooth_fit.scales())
        pd.testing.assert_frame_equal(result.curves(), smooth_fit.curves())
    assert 'prior="auto"' not in format_summary(smooth_fit)


def test_exported_model_has_the_resolved_prior(weak_data, smooth_fit):
    actual = fit_without_warnings(weak_data).to_pymc()
    assert list(actual.named_vars) == list(smooth_fit.to_pymc().named_vars)


def test_prior_predictive_draws_from_the_resolved_prior(weak_data, data):
    with pytest.warns(tg.TobitGAMWarning, match=FALLBACK_WARNING):
        actual = tg.TobitGAM("y ~ s(x)", weak_data, lower=0).prior_predictive(20)
    expected = tg.TobitGAM("y ~ s(x)", weak_data, lower=0, prior="smooth").prior_predictive(20)
    np.testing.assert_array_equal(
        actual["prior_predictive"]["y"], expected["prior_predictive"]["y"]
    )
    with pytest.raises(tg.TobitGAMError, match="flat prior"):
        tg.TobitGAM("y ~ s(x) + z", data, lower=0).prior_predictive()


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("s(x)", {"prior": "flat"}),
        ("s(x)", {"kappa": 4}),
        ("s(x)", {"kappa": [4, 5]}),
        ("s(x, kappa=4)", {}),
        ("s(x, kappa=4) + s(z)", {}),
        ("x + I(x**2) + I(x**3)", {}),
        ("s(x)", STUDY_METHODS["cross-validated kappa"]),
    ],
)
def test_stated_prior_or_kappa_gives_the_mle(weak_data, terms, options):
    data = weak_data.assign(z=np.random.default_rng(1).uniform(size=len(weak_data)))
    fit = fit_without_warnings(data, terms, **options)
    assert "maximum likelihood" in format_summary(fit)
    assert fit.predict(kind="latent")["se"].max() > 2 * fit.sigma


def test_pymc_optimizer_gives_the_mle(weak_data, monkeypatch):
    # Newton's method replaces pm.find_MAP, which would take a second for each fold and kappa.
    monkeypatch.setattr(
        "bayes_tobitgam.fitting.selection.build_solver",
        lambda data, prior, find_map: build_solver(data, prior),
    )
    fit = fit_censored(weak_data, weak_data["latent"], 0.9, fit_options={"optimizer": "pymc"})
    assert "maximum likelihood" in format_summary(fit)


def test_nonexistent_mle_is_an_error(weak_data):
    data = weak_data.assign(site=np.where(weak_data["x"] > 0.8, "B", "A"))
    with pytest.raises(tg.FitError, match="site == 'B' are below"):
        tg.TobitGAM("y ~ s(x) + site", data, lower=0).fit()


def test_mle_is_kept_with_a_warning_if_the_smoothing_design_is_too_large(weak_data, monkeypatch):
    expected = fit_without_warnings(weak_data, prior="flat")
    monkeypatch.setattr(matrix, "MAX_DESIGN_COLUMNS", 15)
    with pytest.warns(tg.TobitGAMWarning) as caught:
        fit = tg.TobitGAM("y ~ s(x)", weak_data, lower=0).fit()
    assert 'prior="smooth" failed: The design would have' in str(caught[0].message)
    pd.testing.assert_frame_equal(fit.cv, expected.cv)


def test_large_group_variance_does_not_switch_the_prior():
    rng = np.random.default_rng(0)
    data = simulate_sine(row_count=120).assign(site=np.arange(120) % 6)
    data["y"] = 100 + data["latent"] + rng.normal(0, 10, 6)[data["site"]]
    fit = tg.TobitGAM("y ~ s(x) + (1 | site)", data, lower=0).fit()
    assert fit.coefficients().loc["Intercept", "se"] > 2 * fit.sigma
    assert fit.cv is not None


def test_fit_many_resolves_the_prior_for_each_group(weak_data, smooth_fit):
    data = pd.concat([weak_data.assign(well="A"), simulate_sine(censored=0.3).assign(well="B")])
    with pytest.warns(tg.TobitGAMWarning):
        fits = tg.fit_many("y ~ s(x)", data, by="well", lower=0, progress=False)
    assert fits.table()["status"].tolist() == ["warning", "ok"]
    pd.testing.assert_frame_equal(fits["A"].curves(), smooth_fit.curves())
    assert fits["B"].cv is not None


def test_estimator_resolves_the_prior(weak_data, smooth_fit):
    with pytest.warns(tg.TobitGAMWarning, match=FALLBACK_WARNING):
        regressor = tg.TobitGAMRegressor(lower=0).fit(weak_data[["x"]], weak_data["y"])
    assert regressor.get_params()["prior"] == "auto"
    np.testing.assert_allclose(
        regressor.predict(weak_data[["x"]]), smooth_fit.predict(kind="mean")["estimate"]
    )


def test_check_of_a_million_rows_does_not_store_the_design_matrix():
    data = simulate_sine(row_count=10**6, censored=0.1)
    state = tg.TobitGAM("y ~ s(x)", data, lower=0, kappa=15).fit()._state
    tracemalloc.start()
    try:
        reason = IdentificationCheck(state).describe_fallback_reason()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reason is None
    assert peak_bytes < 25e6  # The design matrix would take 120 MB.
