"""Every family, and a skewed one with two shapes, against quadrature and finite differences."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from extensions import TwoNormals
from scipy import integrate, special, stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions.families import ERROR_FAMILIES, FamilySpec
from bayes_tobitgam.model.bounds import ResponseBounds
from bayes_tobitgam.model.likelihood import compute_censored_log_likelihood, compute_row_derivatives
from bayes_tobitgam.sampling.pymc_distributions import build_symbolic_distribution

Z = np.array([-6.0, -1.3, 0.0, 0.4, 5.0])


@pytest.fixture(autouse=True)
def skewed_family(monkeypatch):
    monkeypatch.setitem(ERROR_FAMILIES, "two_normals", TwoNormals)


@pytest.fixture(params=[*ERROR_FAMILIES, "two_normals"])
def errors(request):
    return FamilySpec(request.param)


def build_test_shapes(errors):
    return np.linspace(-0.4, 0.3, len(errors.estimated_shapes))


def integrate_density(distribution, factor, a, b):
    """Integrate `factor` times the density from `a` to `b`, by Simpson's rule in asinh(z)."""
    t = np.linspace(*np.arcsinh(np.clip([a, b], -1e4, 1e4)), 2_001)
    z = np.sinh(t)
    return integrate.simpson(
        factor(z) * np.exp(distribution.compute_log_density(z)) * np.cosh(t), x=t
    )


@pytest.mark.parametrize(
    "normal_fraction", [0.0, 0.3, 0.99], ids=["unconvolved", "convolved", "near_normal"]
)
def test_tails_moments_and_quantiles_match_the_density(errors, normal_fraction):
    family = errors.build_distribution(build_test_shapes(errors))
    distribution = family.convolve_with_normal(np.array([normal_fraction]))
    for z in Z[:, None]:
        actual = np.exp(
            [
                distribution.compute_log_cdf(z),
                distribution.compute_log_sf(z),
                distribution.compute_log_tail_moment(z),
            ]
        ).ravel()
        integrals = [
            (np.ones_like, -np.inf, z[0]),
            (np.ones_like, z[0], np.inf),
            (np.positive, z[0], np.inf),
        ]
        np.testing.assert_allclose(
            actual,
            [integrate_density(distribution, *arguments) for arguments in integrals],
            rtol=1e-4,
            atol=1e-9,
        )
    assert integrate_density(distribution, np.positive, -np.inf, np.inf) == pytest.approx(
        0, abs=1e-5
    )
    variance = normal_fraction + (1 - normal_fraction) * family.compute_variance()
    assert integrate_density(distribution, np.square, -np.inf, np.inf) == pytest.approx(
        variance, rel=1e-4
    )
    np.testing.assert_allclose(
        distribution.compute_log_cdf(distribution.from_normal_score(Z)),
        special.log_ndtr(Z),
        rtol=1e-4,
    )
    assert np.exp(
        distribution.compute_log_cdf(np.zeros(1) + distribution.compute_median())
    ) == pytest.approx(0.5)
    a = np.array([-1.0])
    b = np.array([3.0])
    log_mgf = distribution.compute_truncated_log_mgf(
        np.array([0.7]), a, b, distribution.compute_log_probability(a, b)
    )
    expected = integrate_density(
        distribution, lambda z: np.exp(0.7 * z), -1, 3
    ) / integrate_density(distribution, np.ones_like, -1, 3)
    assert np.exp(log_mgf) == pytest.approx(expected)


def test_truncated_mean_in_extreme_tail_is_within_bounds(errors):
    distribution = errors.build_distribution(build_test_shapes(errors))
    a = np.array([-900.0, 30])
    b = np.array([-30.0, 900])
    mean = (
        distribution.compute_truncated_log_mgf(
            np.full(2, 0.01), a, b, distribution.compute_log_probability(a, b)
        )
        / 0.01
    )
    assert ((a < mean) & (mean < b)).all()


def test_draws_follow_the_distribution(errors):
    distribution = errors.build_distribution(build_test_shapes(errors))
    draws = distribution.sample_errors((3_000,), np.random.default_rng(0))
    assert stats.kstest(draws, lambda z: np.exp(distribution.compute_log_cdf(z))).pvalue > 0.001


def test_derivatives_match_finite_differences(errors):
    lo = np.array([0.3, -2.5, -np.inf, 1.0, -0.5, 2.0])
    hi = np.array([0.3, -2.5, -0.8, np.inf, 0.2, 3.5])
    parameters = np.array([0.2, -0.3, *build_test_shapes(errors)])

    def compute_value(values):
        distribution = errors.build_distribution(values[2:]).bind_log_sigma(values[1])
        return compute_censored_log_likelihood(
            lo, hi, np.full(6, values[0]), values[1], distribution
        )

    def differentiate(function):
        steps = 1e-3 * np.eye(len(parameters))
        return lambda values: (
            np.array([function(values + h) - function(values - h) for h in steps]) / 2e-3
        )

    actual = compute_row_derivatives(
        errors, parameters[2:], ResponseBounds(lo, hi), *np.repeat(parameters[:2, None], 6, 1)
    )
    for analytic, compute_expected in zip(
        actual,
        (compute_value, differentiate(compute_value), differentiate(differentiate(compute_value))),
        strict=True,
    ):
        np.testing.assert_allclose(analytic, compute_expected(parameters), rtol=1e-4, atol=1e-5)


def test_pymc_functions_match_numpy(errors):
    unconstrained = build_test_shapes(errors)
    z = pt.dvector()
    distribution = errors.build_distribution(unconstrained)
    symbolic = build_symbolic_distribution(errors, pt.as_tensor(unconstrained))
    outputs = [
        symbolic.build_pymc_log_density(z),
        symbolic.build_pymc_log_tail(z, 1.0),
        symbolic.build_pymc_log_tail(z, -1.0),
    ]
    actual = pytensor.function([z], outputs, mode="FAST_COMPILE")(Z)
    np.testing.assert_allclose(
        actual,
        [
            distribution.compute_log_density(Z),
            distribution.compute_log_cdf(Z),
            distribution.compute_log_sf(Z),
        ],
        atol=1e-7,
    )


@pytest.fixture
def skewed_data():
    """Return data censored on both sides, with a shift of 3 and a width of 1.5."""
    rng = np.random.default_rng(0)
    row_count = 3_000
    is_shifted = rng.uniform(size=row_count) < 0.25
    x = rng.uniform(size=row_count)
    errors = np.where(is_shifted, rng.normal(2.25, 1.5, row_count), rng.normal(-0.75, 1, row_count))
    return pd.DataFrame({"x": x, "y": np.exp(x + 0.4 * errors).clip(0.9, 6.0)})


def fit_skewed_model(data):
    return tg.TobitGAM(
        "y ~ x", data, lower=0.9, upper=6, transform="log", errors="two_normals"
    ).fit()


@pytest.mark.slow
def test_skewed_predictions_match_monte_carlo(skewed_data, tmp_path):
    fit_skewed_model(skewed_data).save(tmp_path / "fit.nc")
    fit = tg.load(tmp_path / "fit.nc")
    new = {"x": [0.5]}
    shapes = fit.summary().tables["Two-normal errors"]
    assert (abs(shapes["estimate"] - [3, 1.5]) < 3 * shapes["se"]).all()
    shift, width = shapes["estimate"]
    rng = np.random.default_rng(1)
    components = rng.normal(-shift / 4, 1, 750_000), rng.normal(0.75 * shift, width, 250_000)
    latent = fit.predict(new, kind="latent")["estimate"].item()
    values = np.exp(latent + fit.sigma * np.concatenate(components))
    is_detected = (values > 0.9) & (values < 6)
    expected = {
        "mean": values.mean(),
        "median": np.median(values),
        "observed": values.clip(0.9, 6).mean(),
        "detected": values[is_detected].mean(),
        "p_detect": is_detected.mean(),
    }
    for kind, value in expected.items():
        assert fit.predict(new, kind=kind)["estimate"].item() == pytest.approx(value, rel=0.01)
    p_exceed = fit.predict(new, kind="p_exceed", threshold=4)["estimate"].item()
    assert p_exceed == pytest.approx((values > 4).mean(), rel=0.02)
    quantiles = np.quantile(values, [0.5, 0.025, 0.975])
    predictive = fit.predict(new, kind="new").iloc[0]
    np.testing.assert_allclose(predictive, np.insert(quantiles, 1, values.std()), rtol=0.03)
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.01
    assert "problem" not in fit.checks()["status"].tolist()


@pytest.mark.slow
def test_skewed_posterior_matches_fit_and_pymc_model(skewed_data):
    fit = fit_skewed_model(skewed_data.head(800))
    posterior = fit.sample(progress=False, target_accept=0.95)
    approximate = fit.coefficients()
    sampled = posterior.coefficients()
    np.testing.assert_allclose(
        (approximate["estimate"] - sampled["estimate"]) / approximate["se"], 0, atol=0.5
    )
    np.testing.assert_allclose(approximate["se"], sampled["se"], rtol=0.3)
    model = fit.to_pymc()
    tree = posterior.to_arviz(log_likelihood=True)
    draw = {
        variable.name: tree["posterior"][variable.name][0, 0].to_numpy()
        for variable in model.value_vars
    }
    actual = model.compile_fn(model.logp(model["y"], sum=False)[0], mode="FAST_COMPILE")(draw)
    np.testing.assert_allclose(actual, tree["log_likelihood"]["y"][0, 0], atol=1e-6)
