"""Logistic and mixture errors, the square root and rounding, against reference values."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_reference_tobit, simulate_data
from scipy import integrate, stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions.student_t import StudentTFamily
from simulations.common import compute_mean_rates
from simulations.error_distributions import evaluate_mixture, evaluate_response_model

WOOLDRIDGE_TERMS = "nwifeinc + educ + exper + expersq + age + kidslt6 + kidsge6"


def test_logistic_errors_match_survreg():
    """Compare with survreg from survival 3.8, with dist = "logistic"."""
    fit = tg.TobitGAM(
        f"hours ~ {WOOLDRIDGE_TERMS}", tg.load_dataset("labour"), lower=0, errors="logistic"
    ).fit()
    assert (fit.log_likelihood, fit.sigma) == pytest.approx((-3821.9676, 647.6077), rel=1e-6)
    assert tuple(fit.coefficients().loc["educ", ["estimate", "se"]]) == pytest.approx(
        (81.9286, 21.6433), rel=1e-4
    )
    assert fit.error_parameters().empty


@pytest.mark.parametrize("df", [0.5, 1, 3.7, 30, 900, 9e5])
def test_student_t_log_cdf_matches_scipy(df):
    z = np.r_[-np.inf, -np.geomspace(1e-4, 30, 200), 0, np.geomspace(1e-4, 30, 200), np.inf]
    np.testing.assert_allclose(
        StudentTFamily(df).compute_log_cdf(z), stats.t.logcdf(z, df), rtol=1e-7, atol=1e-13
    )


def test_log_logistic_mean_exists_only_for_scale_below_one():
    rng = np.random.default_rng(0)
    noise = rng.logistic(size=500)
    options = {"lower": 0.5, "transform": "log", "errors": "logistic"}
    fit = tg.TobitGAM("y ~ 1", {"y": np.exp(0.7 * noise).clip(0.5)}, **options).fit()
    distribution = stats.fisk(1 / fit.sigma, scale=np.exp(fit.coefficients()["estimate"].item()))
    observed = distribution.mean() + integrate.quad(distribution.cdf, 0, 0.5)[0]
    for kind, expected in (("mean", distribution.mean()), ("observed", observed)):
        assert fit.average(kind=kind)["estimate"].item() == pytest.approx(expected, rel=1e-5)
    with pytest.raises(tg.TobitGAMError, match=r'no mean exists. Use kind="median".*"mixture"'):
        tg.TobitGAM("y ~ 1", {"y": np.exp(1.3 * noise).clip(0.5)}, **options).fit().predict()


def test_mixture_reduces_bias_under_skew_and_is_efficient_without_it():
    rates = compute_mean_rates(evaluate_mixture, 15, true_errors="mixture", censored=0.5)
    assert abs(rates["mixture: bias"]) < 0.4 * abs(rates["normal: bias"])
    assert rates["mixture: covered"] > 0.85
    assert (
        compute_mean_rates(evaluate_mixture, 15, true_errors="normal", censored=0.5)["gain"] > -0.01
    )


@pytest.mark.parametrize("errors", ["normal", "logistic", "mixture", "student_t"])
@pytest.mark.parametrize("terms", ["s(x) + z", "z + (1 | site) + ar(x)"])
def test_sqrt_transform_matches_untransformed_fit_of_roots(errors, terms):
    data = simulate_data()
    options = {"errors": errors, "prior": "smooth", "sigma": "z"}
    options |= {"df": 6} if errors == "student_t" else {}
    untransformed = tg.TobitGAM(f"y ~ {terms}", data, lower=0, **options).fit()
    fit = tg.TobitGAM(
        f"y ~ {terms}", data.assign(y=data["y"] ** 2), transform="sqrt", **options
    ).fit()
    pd.testing.assert_frame_equal(fit.coefficients(), untransformed.coefficients(), atol=1e-3)
    jacobian = np.log(2 * data["y"][data["y"] > 0]).sum()
    assert fit.log_likelihood == pytest.approx(untransformed.log_likelihood - jacobian, abs=1e-2)
    new = data[["x", "z"]].head(1)
    roots = np.linspace(0, 25, 2_001)
    tail = untransformed.predict(
        new.iloc[[0] * len(roots)].assign(t=roots), kind="p_exceed", threshold="t"
    )
    for kind in ("mean", "observed"):
        expected = integrate.simpson(2 * roots * tail["estimate"], x=roots)
        assert fit.predict(new, kind=kind)["estimate"].item() == pytest.approx(expected, rel=2e-3)
    assert (fit.impute()[data["y"] == 0] == 0).all()


def test_sqrt_transform_rejects_negative_values(data):
    with pytest.raises(tg.DataError, match="negative"):
        tg.TobitGAM("latent ~ x", data, transform="sqrt", lower=0)


def test_rounded_values_match_interval_censoring(data, tmp_path):
    data = data.assign(y=data["y"].round(), step=1.0)
    x = np.column_stack([np.ones(200), data["z"]])
    lo = (data["y"] - 0.5).mask(data["y"] == 0)
    coefficients, _, log_likelihood = fit_reference_tobit(x, lo, data["y"] + 0.5)
    for resolution in (1, "step"):
        tg.TobitGAM("y ~ z", data, lower=0, resolution=resolution).fit().save(tmp_path / "f.nc")
        fit = tg.load(tmp_path / "f.nc")
        np.testing.assert_allclose(fit.coefficients()["estimate"], coefficients, atol=1e-4)
        assert fit.log_likelihood == pytest.approx(log_likelihood)
        assert fit.log_predictive(data).sum() == pytest.approx(log_likelihood, abs=1.5)
    pd.testing.assert_frame_equal(*(fit.predict(new, kind="p_detect") for new in (None, data)))


def test_rounding_check_flags_only_coarse_rounding():
    data = simulate_data(600)
    terms = "y ~ s(x) + z + site"
    for step, status in ((0.5, "problem"), (0.05, "ok")):
        rounded = data.assign(y=(data["y"] / step).round() * step)
        check = tg.TobitGAM(terms, rounded, lower=0).fit().checks().loc["rounding"]
        assert check["status"] == status
        assert (f"resolution={step}" in check["remedy"]) == (status == "problem")


@pytest.mark.parametrize("case", ["sqrt", "rounded", "truncated", "hurdle", "log hurdle"])
def test_means_are_covered(case):
    rates = compute_mean_rates(evaluate_response_model, 20, case=case, share=0.7)
    assert rates["mean covered"] > 0.85
    assert rates["a check fails"] < 0.15
