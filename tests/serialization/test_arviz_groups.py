"""A saved posterior opens in ArviZ, and a saved spec is standard JSON."""

import json
from dataclasses import replace
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_tobitgam as tg
from bayes_tobitgam.model.draws import Draws


@pytest.fixture(scope="module")
def large_posterior():
    """Return a posterior with every kind of parameter, whose draws are those of its fit."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 5)
    data = pd.DataFrame({"g": groups, "m³/s": rng.uniform(size=500), "t": rng.uniform(3, 8, 500)})
    effects = rng.normal(size=(2, 100))[:, groups]
    data["y"] = effects[0] + (1 + 0.3 * effects[1]) * data["t"] + rng.standard_t(5, 500)
    formula = "y ~ s(`m³/s`, kappa=4) + t + (1 + t | g)"
    state = (
        tg.TobitGAM(formula, data, lower=-np.inf, errors="student_t", prior="smooth").fit()._state
    )
    draws = state.sample_approximation().reshape(4, 1_000, -1)
    return tg.Posterior(replace(state, draws=Draws(draws)))


def test_arviz_opens_a_saved_posterior(ammonium_posterior, tmp_path):
    ammonium_posterior.save(tmp_path / "posterior.nc")
    tree = az.from_netcdf(tmp_path / "posterior.nc")
    beta = tree["posterior"]["beta"].median(["chain", "draw"]).to_pandas()
    np.testing.assert_allclose(
        beta["Intercept"], ammonium_posterior.coefficients().iloc[0, 0], 1e-5
    )
    assert {"sigma", "beta[Intercept]"} <= set(az.summary(tree).index)
    assert tree["sample_stats"]["diverging"].dtype == bool
    np.testing.assert_array_equal(
        tree["sample_stats"]["energy"], ammonium_posterior.to_arviz()["sample_stats"]["energy"]
    )


def test_saved_variables_equal_those_of_to_arviz(large_posterior, tmp_path):
    large_posterior.save(tmp_path / "posterior.nc")
    actual = az.from_netcdf(tmp_path / "posterior.nc")["posterior"]
    expected = large_posterior.to_arviz()["posterior"]
    assert set(actual.data_vars) == {"beta", "theta", "u", "tau", "correlation", "df", "sigma"}
    for name in actual.data_vars:
        xr.testing.assert_allclose(actual[name], expected[name], rtol=1e-12)


def test_large_draws_are_stored_once(large_posterior, tmp_path):
    large_posterior.save(path := tmp_path / "posterior.nc")
    draws = large_posterior._state.draws.values
    assert path.stat().st_size < 1.3 * draws.nbytes
    np.testing.assert_allclose(tg.load(path)._state.draws.values, draws, rtol=0, atol=1e-12)


def test_format_1_keeps_the_sampler_statistics():
    posterior = tg.load(Path(__file__).parents[1] / "saved" / "format1_posterior.nc")
    assert np.isfinite(posterior.diagnostics().bfmi).all()


def test_non_finite_numbers_are_saved_as_standard_json(data, tmp_path):
    fit = tg.TobitGAM("y ~ s(x)", data.head(40), lower=0, upper=np.inf, kappa=[4, 30]).fit()
    assert fit.cv["score"].isna().any()
    fit.save(path := tmp_path / "fit.nc")
    with h5py.File(path) as file:
        json.loads(file.attrs["spec"], parse_constant=pytest.fail)
    pd.testing.assert_frame_equal(tg.load(path).cv, fit.cv)
