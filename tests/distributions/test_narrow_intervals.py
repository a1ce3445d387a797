"""Intervals far narrower than sigma, as from `resolution=1` on values up to 1e10."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions.base import build_pymc_log_probability
from bayes_tobitgam.distributions.logistic import LogisticFamily
from bayes_tobitgam.distributions.normal import NORMAL_FAMILY
from bayes_tobitgam.distributions.student_t import StudentTFamily
from bayes_tobitgam.model.likelihood import compute_censored_log_likelihood

DISTRIBUTIONS = [
    (NORMAL_FAMILY, stats.norm),
    (LogisticFamily(), stats.logistic),
    (StudentTFamily(4.0), stats.t(4)),
]


def integrate_density(distribution, lower, upper):
    intervals = zip(lower, upper, strict=True)
    return [integrate.fixed_quad(distribution.pdf, *ends, n=10)[0] for ends in intervals]


@pytest.mark.parametrize(("distribution", "reference"), DISTRIBUTIONS)
@pytest.mark.parametrize("width", [1e-13, 1e-9, 0.9e-5, 1.1e-5, 1e-2])
def test_interval_probability_matches_quadrature(distribution, reference, width):
    lower = np.array([-9.0, -0.7, 0.0, 2.5])
    upper = lower + width
    expected = integrate_density(reference, lower, upper)
    actual = compute_censored_log_likelihood(lower, upper, np.zeros(4), 0.0, distribution)
    np.testing.assert_allclose(actual, np.log(expected), rtol=0, atol=1e-8)


def test_pymc_interval_probability_matches_scipy():
    import pytensor
    import pytensor.tensor as pt

    lower = np.array([-3.0, 0.5, 0.5])
    upper = lower + np.array([1e-13, 1e-10, 1.0])
    shift = pt.dscalar()
    value = build_pymc_log_probability(LogisticFamily(), lower + shift, upper + shift)
    outputs = [value, pytensor.grad(value[1], shift)]
    actual, gradient = pytensor.function([shift], outputs, mode="FAST_COMPILE")(0.0)
    expected = integrate_density(stats.logistic, lower, upper)
    np.testing.assert_allclose(actual, np.log(expected), rtol=0, atol=1e-8)
    assert gradient == pytest.approx(-np.tanh(0.25), abs=1e-4)


@pytest.mark.parametrize("errors", ["normal", "logistic", "student_t", "mixture"])
@pytest.mark.parametrize(("transform", "scale"), [(None, 1e9), (None, 1e13), ("log", 1e6)])
def test_negligible_rounding_gives_the_fit_of_exact_values(errors, transform, scale):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=200)
    values = 5 + 3 * x + 0.5 * rng.standard_t(5, len(x))
    data = pd.DataFrame({"x": x, "y": np.round(scale * (np.exp(values) if transform else values))})
    options = {"lower": -np.inf, "errors": errors, "transform": transform}
    expected = tg.TobitGAM("y ~ x", data, **options).fit()
    actual = tg.TobitGAM("y ~ x", data, resolution=1, **options).fit()
    assert actual.sigma == pytest.approx(expected.sigma, rel=1e-3)
    columns = ["estimate", "se"]
    np.testing.assert_allclose(
        actual.coefficients()[columns], expected.coefficients()[columns], rtol=2e-3
    )
