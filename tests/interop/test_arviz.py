"""Results work with the installed ArviZ and PyMC, whichever versions those are."""

import pickle

import arviz as az
import arviz_plots
import arviz_stats
import numpy as np
import pymc as pm
import pytest
from helpers import add_bounds, simulate_data

import bayes_tobitgam as tg

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter", "ignore:.*Pareto k")


@pytest.fixture(autouse=True)
def _use_headless_backend():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_the_export_contains_data_log_likelihood_and_replicates(result):
    data = tg.load_dataset("ammonium")
    tree = result.to_arviz(log_likelihood=True, predictive=True)
    assert ("approximation" in tree["posterior"].attrs["method"]) == isinstance(result, tg.Fit)
    np.testing.assert_allclose(tree["observed_data"]["y"], data["nh4"])
    density = np.exp(tree["log_likelihood"]["y"]).mean(["chain", "draw"])
    np.testing.assert_allclose(np.log(density), result.log_predictive(data), atol=0.25)
    censored = tree["posterior_predictive"]["y"] <= tree["constant_data"]["lower"]
    assert censored.mean() == pytest.approx(46 / 102, abs=0.04)


@pytest.mark.parametrize("library", [az, arviz_stats], ids=lambda library: library.__name__)
def test_arviz_statistics_accept_the_export(ammonium_posterior, library):
    tree = ammonium_posterior.to_arviz(log_likelihood=True)
    summary = library.summary(tree, var_names=["sigma"], round_to=4)
    assert summary["mean"].item() == pytest.approx(ammonium_posterior.sigma, rel=0.05)
    expected = ammonium_posterior.loo()
    np.testing.assert_allclose(library.loo(tree, pointwise=True).se, expected.se, atol=0.1)
    for pair in ((tree, tree), (expected, expected)):
        table = library.compare(dict(zip("ab", pair, strict=True)))
        np.testing.assert_allclose(table.filter(regex="^p(_loo)?$"), expected.p, rtol=0.05)


def test_arviz_plots_accept_the_export_and_loo(ammonium_posterior):
    tree = ammonium_posterior.to_arviz()
    loo = pickle.loads(pickle.dumps(ammonium_posterior.loo()))
    assert az.plot_trace(tree, var_names=["sigma"]) is not None
    assert arviz_plots.plot_dist(tree, var_names=["sigma"], backend="none").viz
    assert az.plot_khat(loo) is not None
    assert arviz_plots.plot_khat(loo, backend="none").viz
    assert f"{loo.elpd:.2f}" in str(loo)


def test_prior_draws_have_the_same_type_as_the_export(data):
    model = tg.TobitGAM("y ~ z", data, lower=0, prior="smooth")
    prior = model.prior_predictive(50)
    assert type(prior) is type(model.fit().to_arviz())
    assert len(az.summary(prior, group="prior", var_names=["sigma"], kind="stats")) == 1


@pytest.mark.parametrize(
    "options",
    [{"transform": "log"}, {"transform": "log10", "errors": "student_t", "df": 5, "weights": "w"}],
    ids=["log", "log10"],
)
def test_the_pymc_model_uses_the_original_response_scale(options):
    data = add_bounds(simulate_data(120)).assign(w=1 + np.arange(120) % 3)
    data[["lo", "hi"]] = 1000 * np.exp(data[["lo", "hi"]])
    fit = tg.TobitGAM("interval(lo, hi) ~ z", data, **options).fit()
    model = fit.to_pymc()
    tree = fit.to_arviz().sel(draw=slice(50))
    parameters = {
        variable.name: tree["posterior"][variable.name][0, 0] for variable in model.value_vars
    }
    compute_log_density = model.compile_fn(model.logp(), mode="FAST_COMPILE")
    log_likelihoods = fit.to_arviz(log_likelihood=True)["log_likelihood"]["y"][0, 0].to_numpy()
    expected = log_likelihoods.sum()  # A row with a frequency weight is repeated.
    assert compute_log_density(
        {name: value.to_numpy() for name, value in parameters.items()}
    ) == pytest.approx(expected)
    replicates = pm.sample_posterior_predictive(tree, model, random_seed=0, progressbar=False)
    for name in ("y", "y_interval"):
        assert 500 < np.median(replicates["posterior_predictive"][name]) < 3000


def test_pymc_replicates_are_on_the_scale_of_observed_data(result):
    tree = result.to_arviz().sel(draw=slice(100))
    pm.sample_posterior_predictive(
        tree, result.to_pymc(), extend_inferencedata=True, random_seed=0, progressbar=False
    )
    observed = tree["observed_data"]["y"]
    np.testing.assert_allclose(observed, tg.load_dataset("ammonium")["nh4"])
    assert np.median(tree["posterior_predictive"]["y"]) == pytest.approx(
        np.median(observed), rel=0.3
    )
