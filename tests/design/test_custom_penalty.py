"""A smooth defined outside the package, whose penalty has an additional parameter."""

import numpy as np
import pandas as pd
import pytest
from extensions import Cosines
from scipy import optimize, stats

import bayes_tobitgam as tg
from bayes_tobitgam.design.smooth_calls import SMOOTH_CLASSES

FREQUENCIES = np.arange(1, 25)


@pytest.fixture
def cosine_data(monkeypatch):
    monkeypatch.setitem(SMOOTH_CLASSES, "cosines", Cosines)
    rng = np.random.default_rng(0)
    x = np.append([0, 1], rng.uniform(size=398))
    mean = np.cos(np.pi * np.outer(x, FREQUENCIES)) @ rng.normal(0, 2 * FREQUENCIES**-1.5)
    return pd.DataFrame({"x": x, "y": rng.normal(mean, 0.2)})


def test_the_penalty_parameter_maximizes_the_marginal_likelihood(cosine_data):
    fit = tg.TobitGAM("y ~ cosines(x)", cosine_data, lower=-np.inf, kappa=25).fit()
    columns = np.cos(np.pi * np.outer(cosine_data["x"], FREQUENCIES))
    columns -= columns.mean(axis=0)

    def compute_loss(log_parameters):
        tau, decay, sigma = np.exp(log_parameters)
        covariance = (columns * tau**2 * FREQUENCIES**-decay) @ columns.T + sigma**2 * np.eye(400)
        log_prior = stats.t.logpdf([tau / cosine_data["y"].std(), decay / 3], 3).sum()
        return (
            -stats.multivariate_normal(cov=covariance).logpdf(
                cosine_data["y"] - cosine_data["y"].mean()
            )
            - log_prior
        )

    expected = np.exp(optimize.minimize(compute_loss, np.log([2, 3, 0.2])).x)
    assert fit.scales().index.tolist() == ["cosines(x)", "cosines(x), decay"]
    np.testing.assert_allclose([*fit.scales()["estimate"], fit.sigma], expected, rtol=0.01)


@pytest.mark.parametrize("errors", ["normal", "student_t"])
def test_a_custom_smooth_supports_tables_serialization_and_the_report(
    cosine_data, errors, tmp_path
):
    data = cosine_data.assign(y=cosine_data["y"].clip(limit := cosine_data["y"].quantile(0.2)))
    options = {"lower": limit, "prior": "smooth", "errors": errors}
    fit = tg.TobitGAM("y ~ cosines(x, kappa=25)", data, **options).fit()
    uncensored = tg.TobitGAM(fit.formula, cosine_data, lower=-np.inf).fit().scales()["estimate"]
    assert uncensored.between(fit.scales()["lower"], fit.scales()["upper"]).all()
    assert fit.test("x")["p"] < 1e-6
    fit.save(tmp_path / "fit.nc")
    loaded = tg.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.curves(derivative=1), fit.curves(derivative=1))
    assert "cosines(x), decay" in loaded.report(tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_nuts_agrees_with_the_fit(cosine_data):
    fit = tg.TobitGAM("y ~ cosines(x)", cosine_data, lower=-np.inf, prior="smooth").fit()
    posterior = fit.sample(progress=False)
    for actual, expected in (
        (fit.scales(), posterior.scales()),
        (fit.curves(), posterior.curves()),
    ):
        np.testing.assert_allclose(
            (actual["estimate"] - expected["estimate"]) / expected["se"], 0, atol=0.5
        )
    assert fit.scales()["se"].iloc[1] == pytest.approx(posterior.scales()["se"].iloc[1], rel=0.3)
