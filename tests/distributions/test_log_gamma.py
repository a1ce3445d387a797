"""Gamma and Weibull responses, against SciPy's distributions and published figures."""

import numpy as np
import pandas as pd
import pytest
from helpers import MANGANESE
from scipy import optimize, special, stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions.log_gamma import GammaFamily

FAMILIES = ["gamma", "weibull"]


def build_reference(errors, shape, log_geometric_mean):
    """Return SciPy's distribution with this shape and mean of the natural log."""
    if errors == "gamma":
        return stats.gamma(shape, scale=np.exp(log_geometric_mean - special.digamma(shape)))
    return stats.weibull_min(shape, scale=np.exp(log_geometric_mean + np.euler_gamma / shape))


@pytest.mark.parametrize("shape", [0.05, 0.7, 30.0, 5e3, 1e6])
def test_log_gamma_functions_match_scipy(shape):
    family = GammaFamily(shape)
    reference = stats.loggamma(shape, -(shape**0.5) * special.digamma(shape), shape**0.5)
    scores = np.array([-4.0, -1.0, 0.0, 0.3, 4.0, 12.0])
    z = family.from_normal_score(scores)
    np.testing.assert_allclose(reference.logsf(z), special.log_ndtr(-scores), rtol=1e-5)
    np.testing.assert_allclose(family.compute_log_sf(z), reference.logsf(z), rtol=1e-5)
    np.testing.assert_allclose(family.compute_log_cdf(z), reference.logcdf(z), atol=1e-6)
    np.testing.assert_allclose(family.compute_log_density(z), reference.logpdf(z), atol=1e-6)
    far_scores = np.array([-np.inf, -60.0, 60.0, np.inf])
    np.testing.assert_allclose(
        family.to_normal_score(family.from_normal_score(far_scores)), far_scores
    )


@pytest.mark.parametrize("transform", ["log", "log10", "log2"])
def test_manganese_matches_the_weibull_log_likelihood_of_survreg(transform):
    fit = tg.TobitGAM("y ~ 1", {"y": MANGANESE}, transform=transform, errors="weibull").fit()
    assert fit.log_likelihood == pytest.approx(-91.268, abs=5e-4)
    bounds = tg.parse_results(MANGANESE)
    sample = stats.CensoredData.left_censored(bounds["hi"], np.isinf(bounds["lo"]))
    assert f"weibull with shape {stats.weibull_min.fit(sample, floc=0)[0]:.3g}" in str(
        fit.summary()
    )


@pytest.mark.parametrize("transform", ["log", "log10", "log2"])
def test_manganese_matches_the_gamma_fit_of_envstats(transform):
    fit = tg.TobitGAM("y ~ 1", {"y": MANGANESE}, transform=transform, errors="gamma").fit()
    assert fit.average()["estimate"].item() == pytest.approx(19.665, abs=1e-3)
    shape = fit.error_parameters().loc["shape"]
    assert shape["estimate"] == pytest.approx(0.6370, abs=1e-4)
    assert shape["lower"] < shape["estimate"] < shape["upper"]


def test_gamma_errors_reject_random_effects():
    data = {"y": MANGANESE, "well": np.repeat(list("abcde"), 5)}
    with pytest.raises(tg.TobitGAMError, match='"gamma" cannot be combined with random effects'):
        tg.TobitGAM("y ~ (1 | well)", data, transform="log", errors="gamma")


@pytest.fixture(scope="module", params=FAMILIES)
def fitted(request):
    """Return a family's name, data censored on both sides, and a fit whose sigma varies."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=300)
    values = build_reference(request.param, np.exp(0.6 - x), x).rvs(random_state=rng)
    data = pd.DataFrame({"x": x, "y": values.clip(0.7, 9)})
    options = {"lower": 0.7, "upper": 9, "transform": "log10", "sigma": "x"}
    return request.param, data, tg.TobitGAM("y ~ x", data, errors=request.param, **options).fit()


def compute_reference_log_likelihood(reference, y):
    censored = [reference.logcdf(0.7), reference.logsf(9)]
    return np.select([y <= 0.7, y >= 9], censored, reference.logpdf(y)).sum()


def test_estimates_and_predictions_match_scipy(fitted, tmp_path):
    errors, data, fit = fitted
    fit.save(tmp_path / "fit.nc")
    fit = tg.load(tmp_path / "fit.nc")

    def build_at(parameters, x):
        shape = np.exp(parameters[0] + parameters[1] * x)
        return build_reference(errors, shape, parameters[2] + parameters[3] * x)

    optimum = optimize.minimize(
        lambda values: -compute_reference_log_likelihood(build_at(values, data["x"]), data["y"]),
        [0.6, -1, 0, 1],
    )
    assert fit.log_likelihood == pytest.approx(-optimum.fun, abs=1e-5)
    new = {"x": [0.1, 0.9]}
    references = [build_at(optimum.x, x) for x in new["x"]]
    quantities = {
        "mean": lambda reference: reference.mean(),
        "median": lambda reference: reference.median(),
        "geometric_mean": lambda reference: np.exp(reference.expect(np.log)),
        "quantile": lambda reference: reference.ppf(0.9),
        "p_exceed": lambda reference: reference.sf(3),
        "p_detect": lambda reference: reference.cdf(9) - reference.cdf(0.7),
        "detected": lambda reference: reference.expect(lb=0.7, ub=9, conditional=True),
        "observed": lambda reference: reference.expect(lambda y: np.clip(y, 0.7, 9)),
    }
    arguments = {"quantile": {"q": 0.9}, "p_exceed": {"threshold": 3}}
    for kind, compute_expected in quantities.items():
        table = fit.predict(new, kind=kind, **arguments.get(kind, {}))
        expected = [compute_expected(reference) for reference in references]
        np.testing.assert_allclose(table["estimate"], expected, rtol=1e-3, err_msg=kind)
        assert ((table["lower"] < expected) & (expected < table["upper"])).all()
    predictive = fit.predict(new, kind="new")[["lower", "upper"]]
    np.testing.assert_allclose(predictive, [r.interval(0.95) for r in references], rtol=0.15)

    left_row = data["y"].idxmin()
    reference = build_at(optimum.x, data["x"][left_row])
    expected = reference.expect(ub=0.7, conditional=True)
    assert fit.impute()[left_row] == pytest.approx(expected, rel=1e-3)
    assert "problem" not in fit.checks()["status"].tolist()


@pytest.mark.parametrize("errors", FAMILIES)
@pytest.mark.parametrize("transform", [None, "sqrt"])
def test_a_log_transform_is_required(errors, transform):
    with pytest.raises(tg.TobitGAMError, match='requires transform="log"'):
        tg.TobitGAM("y ~ 1", {"y": MANGANESE}, transform=transform, errors=errors)


@pytest.mark.slow
def test_posterior_matches_the_fit_and_the_pymc_model(fitted):
    _, _, fit = fitted
    posterior = fit.sample(500, chains=2, progress=False)
    approximate = fit.coefficients()
    sampled = posterior.coefficients()
    differences = (approximate["estimate"] - sampled["estimate"]) / approximate["se"]
    np.testing.assert_allclose(differences, 0, atol=0.4)
    np.testing.assert_allclose(approximate["se"], sampled["se"], rtol=0.2)
    assert posterior.sigma == pytest.approx(fit.sigma, rel=0.03)
    assert "with shape" in str(posterior.summary())
    model = fit.to_pymc()
    tree = posterior.to_arviz(log_likelihood=True)
    draw = {
        variable.name: tree["posterior"][variable.name][0, 0].to_numpy()
        for variable in model.value_vars
    }
    actual = model.compile_fn(model.logp(model["y"], sum=False)[0], mode="FAST_COMPILE")(draw)
    np.testing.assert_allclose(actual, tree["log_likelihood"]["y"][0, 0], atol=1e-6)
