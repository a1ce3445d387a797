"""PyMC predictions, joint and extended models; the log prior; export to maketables."""

import arviz_stats
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import simulate_data

import bayes_tobitgam as tg

FAST_COMPILE_OPTIONS = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "progressbar": False}


def fit_model(terms, data, **options):
    return tg.TobitGAM(f"y ~ {terms}", data, lower=0, prior="smooth", **options).fit()


@pytest.mark.parametrize("row_count", [7, 200], ids=["fewer rows", "same row count"])
@pytest.mark.parametrize("terms", ["s(x) + site", "x + offset(z) + (1 + x | site)", "z + ar(x)"])
def test_set_data_predicts_new_rows(data, terms, row_count):
    fit = fit_model(terms, data)
    new = data.sample(row_count, random_state=1)
    tree = fit.to_arviz().isel(draw=slice(20), missing_dims="ignore")
    with fit.to_pymc() as model:
        np.testing.assert_array_equal(fit.design(), model["x"].get_value())
        pm.set_data({"x": fit.design(new)}, coords={"row": new.index})
        actual = pm.sample_posterior_predictive(
            tree, var_names=["mu", "y"], predictions=True, **FAST_COMPILE_OPTIONS
        )
    expected = fit.predict(new, kind="latent", draws=True)[:, :20]
    np.testing.assert_allclose(actual["predictions"]["mu"], expected, atol=1e-9)
    assert actual["predictions"]["y"].min() == 0


def test_two_models_combine_into_a_joint_model(data):
    fits = {
        "a": fit_model("s(x) + re(site)", data),
        "b": fit_model("z + site", simulate_data(80, 1)),
    }
    with pm.Model() as joint_model:
        for name, fit in fits.items():
            fit.to_pymc(name=name)
    separate_models = [fit.to_pymc() for fit in fits.values()]
    joint_log_density, *log_densities = (
        model.compile_logp(mode="FAST_COMPILE")(model.initial_point())
        for model in (joint_model, *separate_models)
    )
    assert joint_log_density == pytest.approx(sum(log_densities))
    assert len(joint_model.coords["b::row"]) == 80


@pytest.mark.filterwarnings("ignore:.*(R-hat|sample size)")
def test_draws_of_an_extended_model_convert_to_a_posterior(data, tmp_path):
    fit = fit_model("z", data)
    with pm.Model():
        beta = fit.to_pymc(name="base")["beta"]
        pm.Potential("slope_prior", pm.logp(pm.Normal.dist(0.2, 0.02), beta[1]))
        trace = pm.sample(300, tune=300, chains=2, cores=1, random_seed=0, progressbar=False)
    fit.with_draws(trace).save(tmp_path / "post.nc")
    posterior = tg.load(tmp_path / "post.nc")
    slope_draws = trace["posterior"]["base::beta"][..., 1]
    assert posterior.coefficients().loc["z", "estimate"] == pytest.approx(
        float(slope_draws.median())
    )
    assert float(slope_draws.median()) < 0.3 < fit.coefficients().loc["z", "lower"]
    assert "extended model" in posterior.report(tmp_path / "post.html").read_text("utf-8")
    with pytest.raises(tg.DataError, match="another model, or other data"):
        fit_model("z", simulate_data(seed=1)).with_draws(trace)
    with pytest.raises(tg.DataError, match=r"no .*'standard_penalised'"):
        fit_model("s(z)", data).with_draws(trace)


def test_the_log_prior_matches_pymc(data):
    fit = fit_model("s(x) + (1 + z | site) + ar(x)", data)
    tree = fit.to_arviz(log_prior=True)
    model = fit.to_pymc()
    assert len(tree["log_prior"].data_vars) == 6
    for name, actual in tree["log_prior"].data_vars.items():
        value = tree["posterior"][name][0, 0].to_numpy()
        expected = pm.logp(model[name], value).eval(mode="FAST_COMPILE")
        np.testing.assert_allclose(actual[0, 0], expected, rtol=1e-6)


def test_prior_data_conflict_is_reported(data, tmp_path):
    for sd, text in ((5.0, "Prior sensitivity is low"), (0.04, "(by power-scaling) is above")):
        priors = tg.Priors(coefficients={"z": (0.1, sd)})
        posterior = tg.TobitGAM("y ~ z", data, lower=0, prior=priors).fit().sample(progress=False)
        assert text in posterior.report(tmp_path / "post.html").read_text("utf-8")
        sensitivity = arviz_stats.psense(
            posterior.to_arviz(log_prior=True), group="prior", var_names=["beta"]
        )
        assert (sensitivity["beta"].sel(coefficient="z") > 0.05) == (sd < 1)


def test_a_log_model_also_exports_log_scale_replicates(ammonium_posterior):
    tree = ammonium_posterior.to_arviz(predictive=True)
    for group in ("observed_data", "posterior_predictive"):
        np.testing.assert_allclose(tree[group]["log_y"], np.log(tree[group]["y"]))
    tree = ammonium_posterior.to_arviz(log_likelihood=True, predictive=True)
    assert arviz_stats.loo_pit(tree)["y"].size == 102


def test_maketables_formats_results(data, ammonium_posterior):
    from maketables import ETable

    fit = fit_model("s(x) + z", data, labels={"y": "Lead", "z": "Depth"})
    cells = ETable([fit, ammonium_posterior]).df
    text = cells.to_string()
    row = fit.coefficients().loc["z"]
    for expected in (
        "Lead",
        "log(nh4)",
        "Depth",
        f"{row['estimate']:.3f}",
        "Censored",
        "s(x)",
        "200",
    ):
        assert expected in text
    assert isinstance(cells, pd.DataFrame)
