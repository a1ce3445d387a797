"""The priors of the parameter blocks, against quadrature and finite differences."""

import numpy as np
import pytest
from scipy import integrate

import bayes_tobitgam as tg
from bayes_tobitgam.model.parameter_blocks import build_parameter_blocks

STEP = 1e-5


@pytest.fixture(scope="module")
def blocks():
    rng = np.random.default_rng(0)
    data = {"g": np.repeat(range(20), 8), "t": np.tile(range(8), 20), "y": rng.normal(size=160)}
    formula = "y ~ t + (1 + t | g) + ar(t, by=g)"
    state = tg.TobitGAM(formula, data, lower=-np.inf, prior="smooth").fit()._state
    return {block.name: block for block in build_parameter_blocks(state.design.layout, state.prior)}


@pytest.mark.parametrize("name", ["correlation", "share", "range", "sigma"])
def test_unconstrained_density_integrates_to_one(blocks, name):
    def compute_density(unconstrained):
        return np.exp(blocks[name].compute_log_prior(np.array(unconstrained))[0])

    assert integrate.quad(compute_density, -25, 15, points=[0])[0] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["tau", "correlation", "share", "range", "sigma"])
def test_unconstrained_gradient(blocks, name):
    block = blocks[name]
    x = np.full(2 if name == "tau" else 1, 0.4)
    difference = block.compute_log_prior(x + STEP)[0] - block.compute_log_prior(x - STEP)[0]
    assert block.compute_log_prior(x)[1].sum() == pytest.approx(difference / (2 * STEP), rel=1e-6)


@pytest.mark.parametrize(("series_count", "max_range"), [(1, 47.8), (20, 20.0)])
def test_default_range_prior_bounds_the_normal_approximation(series_count, max_range):
    length = 240 // series_count
    data = {"g": np.repeat(range(series_count), length)}
    data["t"] = np.tile(2.0 * np.arange(length), series_count)
    data["y"] = np.random.default_rng(0).normal(size=240)
    formula = "y ~ ar(t, by=g)" if series_count > 1 else "y ~ ar(t)"
    state = tg.TobitGAM(formula, data, lower=-np.inf).fit()._state
    prior = state.prior.range
    np.testing.assert_allclose(np.exp([prior.lower, prior.upper]), [1.0, max_range])
    loadings = state.approximation.covariance_factor[state.design.layout.ar][1]
    assert 0.5 * prior.sd < np.linalg.norm(loadings) < 1.001 * prior.sd
