"""Each family of prior against SciPy and PyMC, and its conversion from PyMC and PreliZ."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions import priors
from bayes_tobitgam.distributions.prior_conversion import convert_distribution

X = np.array([0.1, 0.45, 0.9])
PROBABILITIES = np.array([0.01, 0.4, 0.975])
STEP = 1e-4
# For each family, PyMC's arguments and the same distribution from SciPy.
REFERENCES = {
    "Normal": ({"mu": 0.3, "sigma": 2}, stats.norm(0.3, 2)),
    "StudentT": ({"nu": 3, "mu": 0.3, "sigma": 0.7}, stats.t(3, 0.3, 0.7)),
    "HalfNormal": ({"sigma": 0.7}, stats.halfnorm(0, 0.7)),
    "HalfStudentT": ({"nu": 3, "sigma": 0.7}, None),
    "HalfCauchy": ({"beta": 0.7}, stats.halfcauchy(0, 0.7)),
    "Exponential": ({"lam": 5}, stats.expon(0, 0.2)),
    "Gamma": ({"alpha": 2.5, "beta": 4}, stats.gamma(2.5, 0, 0.25)),
    "InverseGamma": ({"alpha": 3, "beta": 0.7}, stats.invgamma(3, 0, 0.7)),
    "LogNormal": ({"mu": -0.5, "sigma": 0.3}, stats.lognorm(0.3, 0, np.exp(-0.5))),
    "Beta": ({"alpha": 0.5, "beta": 2.5}, stats.beta(0.5, 2.5)),
}
SCALE_NAMES = [prior_class.family for prior_class in priors.SCALE_FAMILIES]


def compute_pymc_logp(distribution, values):
    return pm.logp(distribution, values).eval(mode="FAST_COMPILE")


def compute_expected_cdf(family, x):
    reference = REFERENCES[family][1]
    return reference.cdf(x) if reference else 2 * stats.t.cdf(x, 3, 0, 0.7) - 1


def build_prior(family):
    return priors.PRIOR_FAMILIES[family](**REFERENCES[family][0])


@pytest.mark.parametrize("family", REFERENCES)
def test_density_and_quantiles_match_pymc_and_scipy(family):
    distribution = getattr(pm, family).dist(**REFERENCES[family][0])
    prior = convert_distribution(distribution, "x")
    assert prior == build_prior(family) == priors.restore_distribution(prior.to_spec())
    expected = compute_pymc_logp(distribution, X)
    np.testing.assert_allclose(prior.compute_log_density(X), expected, atol=1e-6)
    np.testing.assert_allclose(compute_pymc_logp(prior.to_pymc(), X), expected, atol=1e-6)
    quantiles = prior.compute_quantiles(PROBABILITIES)
    np.testing.assert_allclose(compute_expected_cdf(family, quantiles), PROBABILITIES)


@pytest.mark.parametrize("family", REFERENCES)
def test_preliz_distributions_convert(family):
    preliz = pytest.importorskip("preliz")
    distribution = getattr(preliz, family)(**REFERENCES[family][0])
    assert convert_distribution(distribution, "x") == build_prior(family)
    with pytest.raises(tg.TobitGAMError, match="has no parameters"):
        convert_distribution(getattr(preliz, family)(), "x")


def test_other_parameterizations_convert():
    assert tg.Priors(sigma=pm.Gamma.dist(mu=2, sigma=1)).sigma == priors.GammaPrior(4, 2)
    assert tg.Priors(sigma=pm.HalfNormal.dist(tau=4)).sigma == priors.HalfNormalPrior(0.5)


@pytest.mark.parametrize("family", SCALE_NAMES)
def test_scale_priors_change_units(family):
    prior = build_prior(family)
    assert prior.compute_cdf(0.45) == pytest.approx(compute_expected_cdf(family, 0.45))
    np.testing.assert_allclose(
        prior.divide_by_unit(3.0).compute_log_density(X / 3),
        prior.compute_log_density(X) + np.log(3),
    )
    is_decreasing_to_zero = np.diff(prior.compute_log_density(np.array([1e-6, 1e-5]))) > 0.1
    assert prior.vanishes_at_zero == is_decreasing_to_zero


@pytest.mark.parametrize("family", [*SCALE_NAMES, "Normal", "Beta"])
def test_kernel_is_the_density_of_the_unconstrained_value(family):
    def compute_expected(u):
        standardized = (u - 0.3) / 0.5
        if family == "Beta":
            x = special.expit(standardized)
            jacobian = x * (1 - x)
        elif family == "Normal":
            x = standardized
            jacobian = 1.0
        else:
            x = jacobian = np.exp(standardized)
        reference = REFERENCES[family][1]
        log_density = reference.logpdf(x) if reference else np.log(2 * stats.t.pdf(x, 3, 0, 0.7))
        return log_density + np.log(jacobian / 0.5)

    kernel = build_prior(family).kernel.change_variable(0.3, 0.5)
    below, expected, above = (compute_expected(X + shift) for shift in (-STEP, 0, STEP))
    gradient, hessian = kernel.compute_derivatives(X)
    np.testing.assert_allclose(kernel.compute_log_density(X), expected)
    np.testing.assert_allclose(gradient, (above - below) / (2 * STEP), rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(hessian, (above - 2 * expected + below) / STEP**2, rtol=1e-4)


def test_soft_uniform_is_a_uniform_plus_logistic_noise():
    prior = priors.SoftUniformPrior(0.2, 1.4)
    expected = np.log((stats.logistic.cdf(X, 0.2, 0.25) - stats.logistic.cdf(X, 1.4, 0.25)) / 1.2)
    np.testing.assert_allclose(prior.compute_log_density(X), expected)
    np.testing.assert_allclose(compute_pymc_logp(prior.to_pymc(), X), expected, rtol=1e-6)
    uniform_nodes = 0.2 + 1.2 * (np.arange(2000) + 0.5) / 2000
    cdf = stats.logistic.cdf(prior.compute_quantiles(PROBABILITIES)[:, None], uniform_nodes, 0.25)
    np.testing.assert_allclose(cdf.mean(axis=1), PROBABILITIES, rtol=1e-5)
    assert prior.sd**2 == pytest.approx(uniform_nodes.var() + stats.logistic.var(0, 0.25))


@pytest.mark.parametrize(
    ("argument", "distribution", "message"),
    [
        ("sigma", pm.Normal.dist(0, 1), r"Normal\(mu=0, sigma=1\) does not fit sigma"),
        ("smooth", pm.Beta.dist(2, 2), r"Beta\(.*\) does not fit smooth"),
        ("random", {"1|g": pm.StudentT.dist(3)}, r"StudentT\(.*\) does not fit random\['1\|g'\]"),
        ("coefficients", {"x": pm.Gamma.dist(2, 1)}, r"Gamma\(.*\) does not fit coefficients\['x"),
        ("df", pm.Normal.dist(9, 1), r"Normal\(.*\) does not fit df"),
        ("df", pm.Exponential.dist(10), r"Exponential\(lam=10\) does not fit df"),
        ("share", pm.HalfNormal.dist(1), r"HalfNormal\(sigma=1\) does not fit share"),
        ("range", pm.Normal.dist(9, 1), r"Normal\(.*\) does not fit range"),
        ("sigma", pm.Uniform.dist(0, 1), r"sigma is Uniform.*to_pymc\(\)"),
        ("sigma", 2 * pm.HalfNormal.dist(1), r"sigma is a PyTensor expression"),
        ("sigma", pm.HalfNormal.dist([1, 2]), "must be a scalar"),
        ("sigma", pm.HalfNormal.dist(pm.Exponential.dist(1)), r"another variable.*to_pymc\(\)"),
        ("sigma", pm.HalfNormal.dist(-1), "must be finite and positive"),
        ("sigma", pm.LogNormal.dist(np.nan, 1), "mu must be finite"),
        ("sigma", stats.halfnorm(), "sigma must be a positive number"),
        ("sigma", {"x": 1}, "sigma must be a positive number"),
        ("df", 4, "to fix df"),
        ("range", 30, "range must be a distribution"),
        ("correlation", 0, "eta of an LKJ prior"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsuitable_priors_are_rejected(argument, distribution, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        tg.Priors(**{argument: distribution})


def test_a_named_variable_is_rejected():
    with pm.Model(), pytest.raises(tg.TobitGAMError, match="model variable 'scale'"):
        tg.Priors(sigma=pm.HalfNormal("scale", 1))
