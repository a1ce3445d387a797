"""Each family of prior on each kind of parameter: with no data, in a fit and in a posterior."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayes_tobitgam as tg
from simulations import prior_families
from simulations.sampler_calibration import simulate_covariates

# PyMC's arguments, and the CDF from SciPy.
POSITIVE_FAMILIES = {
    "HalfNormal": ({"sigma": 3}, stats.halfnorm(0, 3).cdf),
    "HalfStudentT": ({"nu": 4, "sigma": 3}, lambda x: 2 * stats.t.cdf(x, 4, 0, 3) - 1),
    "HalfCauchy": ({"beta": 3}, stats.halfcauchy(0, 3).cdf),
    "Exponential": ({"lam": 0.25}, stats.expon(0, 4).cdf),
    "Gamma": ({"alpha": 2, "beta": 0.5}, stats.gamma(2, 0, 2).cdf),
    "InverseGamma": ({"alpha": 3, "beta": 6}, stats.invgamma(3, 0, 6).cdf),
    "LogNormal": ({"mu": 1, "sigma": 0.7}, stats.lognorm(0.7, 0, np.e).cdf),
}
CENTERED_FAMILIES = ("Normal", "StudentT", "Beta", "LKJ", "Gamma", "InverseGamma", "LogNormal")


@pytest.mark.parametrize("family", POSITIVE_FAMILIES)
def test_with_no_data_draws_follow_the_prior(family):
    arguments, cdf = POSITIVE_FAMILIES[family]
    distribution = getattr(pm, family).dist(**arguments)
    priors = tg.Priors(
        **dict.fromkeys(["sigma", "smooth", "random", "df", "range"], distribution),
        coefficients={"z": pm.StudentT.dist(3, mu=1, sigma=2), "Intercept": pm.Normal.dist(-1, 3)},
        share=pm.Beta.dist(2, 5),
        correlation=3,
    )
    data = simulate_covariates(24, np.random.default_rng(0))
    data["z"] -= data["z"].mean()
    data["date"] = pd.date_range("2020-01-01", periods=24, freq="W")
    formula = "y ~ z + s(x, kappa=4) + (1 + z | group) + ar(date)"
    model = tg.TobitGAM(formula, data, lower=-np.inf, errors="student_t", prior=priors)
    draws = model.prior_predictive(250)["prior"].isel(chain=0)
    uniforms = {
        "scales": cdf(np.column_stack([draws["sigma"], draws["range"], draws["tau"]])),
        "df": (cdf(draws["df"]) - cdf(1)) / (1 - cdf(1)),
        "Intercept": stats.norm.cdf(draws["beta"][:, 0], -1, 3),
        "z": stats.t.cdf(draws["beta"][:, 1], 3, 1, 2),
        "share": stats.beta.cdf(draws["share"], 2, 5, 0, 0.99),
        "correlation": stats.beta.cdf(draws["correlation"], 3, 3, -1, 2),
    }
    for name, values in uniforms.items():
        assert np.min(stats.kstest(values, "uniform", axis=0).pvalue) > 2e-4, name


@pytest.mark.parametrize("argument", prior_families.PARAMETERS)
def test_a_tight_prior_moves_the_fit(argument):
    def summarize_fit(prior):
        fit = prior_families.build_model(argument, prior).fit(model_averaging=False)
        return prior_families.summarize_parameter(fit, argument)

    center = prior_families.PARAMETERS[argument][-1]
    default = summarize_fit(None)
    default_distance = default["estimate"] - center
    for family, prior in prior_families.build_tight_priors(argument).items():
        summary = summarize_fit(prior)
        assert summary["estimate"] < default["estimate"], family
        if family in CENTERED_FAMILIES:
            assert abs(summary["estimate"] - center) < 0.35 * default_distance, family
            assert summary["upper"] - summary["lower"] < 0.4 * (default["upper"] - default["lower"])


@pytest.mark.slow
@pytest.mark.parametrize("argument", prior_families.PARAMETERS)
def test_a_tight_prior_moves_the_fit_and_the_posterior_alike(argument):
    table = prior_families.compare_fit_and_posterior(argument)
    posterior = table["posterior"]
    shifts = (posterior["estimate"] - posterior.loc["default", "estimate"]).abs()
    estimates = table["fit"]["estimate"]
    is_inside = estimates.between(posterior["lower"], posterior["upper"])
    # A smooth's tau is a mode, which can be zero and so just below the posterior's interval.
    is_near = (estimates - posterior["estimate"]).abs() < 0.1 * shifts
    assert (is_inside | is_near).all(), table


def test_sampling_a_model_samples_its_fit(data):
    priors = tg.Priors(sigma=pm.Gamma.dist(3, 3), coefficients={"z": pm.StudentT.dist(4)})
    model = tg.TobitGAM("y ~ z", data, lower=0, prior=priors)
    options = {"chains": 2, "seed": 3, "progress": False, "tune": 200}
    pd.testing.assert_frame_equal(
        model.sample(800, **options).coefficients(),
        model.fit().sample(800, **options).coefficients(),
    )
    with pytest.raises(tg.TobitGAMError, match=r"take 'cluster'.*fit\(cluster=...\).sample\(\)"):
        model.sample(cluster="site")
