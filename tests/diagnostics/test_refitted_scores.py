"""`compare(group=)` and `loo(refit=True)` against brute-force refits, and stacking weights."""

from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
from helpers import simulate_data
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics import comparison
from bayes_tobitgam.diagnostics.loo_refits import compute_refit_scores
from bayes_tobitgam.diagnostics.model_weights import compute_stacking_weights
from bayes_tobitgam.model.draws import Draws


@pytest.fixture(scope="module")
def sites():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(12), 10)
    x, z = rng.normal(size=(2, len(site)))
    y = 0.5 + 0.5 * x + 0.5 * z + rng.normal(0, 0.7, 12)[site] + rng.normal(0, 0.6, len(site))
    return pd.DataFrame({"site": [f"S{code}" for code in site], "x": x, "z": z, "y": y.clip(0)})


def fit_terms(terms, data):
    return tg.TobitGAM(f"y ~ {terms}", data, lower=0).fit()


@pytest.mark.filterwarnings("ignore:Extrapolating")
def test_group_scores_match_refits_without_each_group(sites):
    fits = {terms: fit_terms(terms, sites) for terms in ("x", "x + (1 | site)")}
    actual = tg.compare(fits, group="site")
    assert actual["method"].iloc[0] == "12-fold held-out, whole groups"
    expected = {terms: [] for terms in fits}
    for _, rows in sites.groupby("site"):
        training = sites.drop(rows.index)
        fit = fit_terms("x", training)
        mean = fit.coefficients()["estimate"].to_numpy() @ [np.ones(len(rows)), rows["x"]]
        normal = stats.norm(mean, fit.sigma)
        expected["x"].append(np.where(rows["y"], normal.logpdf(rows["y"]), normal.logcdf(0)).sum())
        mixed_fit = fit_terms("x + (1 | site)", training)
        expected["x + (1 | site)"].append(mixed_fit.log_predictive(rows.drop(columns="site")).sum())
    assert actual["score"]["x"] == pytest.approx(sum(expected["x"]))
    assert actual["se"]["x"] == pytest.approx(np.std(expected["x"], ddof=1) * 12**0.5)
    assert actual["score"].drop("x").item() == pytest.approx(sum(expected["x + (1 | site)"]), abs=1)
    # Knowing a site's other rows helps only where they are not held out too.
    assert tg.compare(fits)["score"].max() > actual["score"].max() + 20


def test_a_group_that_identifies_a_coefficient_is_not_scored(sites):
    data = sites.assign(is_rare=sites["site"] == "S3")
    fits = {terms: fit_terms(terms, data) for terms in ("x", "x + is_rare")}
    with pytest.warns(tg.TobitGAMWarning, match=r"omit 1 group \('S3'\)"):
        table = tg.compare(fits, group="site")
    assert (
        table["score"]["x"]
        > tg.compare({"a": fits["x"], "b": fits["x"]}, group="site")["score"]["a"]
    )
    with pytest.raises(tg.FitError, match="random effect"):
        tg.compare(fits | {"site": fit_terms("x + site", data)}, group="site")
    with pytest.raises(tg.DataError, match="single level"):
        tg.compare(fits, group=np.ones(len(data)))


def test_stacking_recovers_the_proportions_of_a_mixture():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-2, 2], 20_000, p=[0.3, 0.7]))
    scores = stats.norm.logpdf(y[:, None], [-2, 2, 50])
    weights = compute_stacking_weights(scores, np.ones(len(y)))
    np.testing.assert_allclose(weights, [0.3, 0.7, 0], atol=0.01)
    counts = np.where(y < 0, 3, 1)
    repeated = compute_stacking_weights(scores.repeat(counts, axis=0), np.ones(counts.sum()))
    np.testing.assert_allclose(compute_stacking_weights(scores, counts), repeated, atol=1e-6)


def test_stacking_weights_match_arviz(sites):
    posteriors = {name: fit_terms(name, sites).sample(progress=False) for name in ("x", "z", "1")}
    actual = tg.compare(posteriors)["weight"]
    expected = az.compare({name: posterior.loo() for name, posterior in posteriors.items()})
    assert 0.1 < actual["x"] < 0.9
    np.testing.assert_allclose(actual, expected["weight"][actual.index].astype(float), atol=0.01)


def test_a_fits_loo_has_no_pareto_table_and_arviz_compares_it(sites):
    estimates = {name: fit_terms(f"{name} + (1 | site)", sites).loo() for name in ("1", "x")}
    assert "Pareto" not in str(estimates["x"])
    assert "elpd_loo" in str(estimates["x"])
    assert az.compare(estimates).index[0] == "x"


def test_a_refit_gives_the_exact_predictive_density_of_an_outlier():
    data = simulate_data(30)
    data.loc[0, ["z", "latent"]] = [6.0, -1.0]
    posterior = tg.TobitGAM("latent ~ z", data, lower=-99).fit().sample(5_000, progress=False)
    with pytest.warns(tg.TobitGAMWarning, match=r"1 row,.*loo\(refit=True\)"):
        approximate = posterior.loo()
    actual = posterior.loo(refit=True)
    # Under flat priors with no censoring, the predictive distribution is Student's t.
    x = np.column_stack([np.ones(30), data["z"]])
    coefficients, (sum_of_squares,), *_ = np.linalg.lstsq(x[1:], data["latent"][1:])
    variance = sum_of_squares / 27 * (1 + x[0] @ np.linalg.inv(x[1:].T @ x[1:]) @ x[0])
    expected = stats.t.logpdf(-1.0, 27, x[0] @ coefficients, variance**0.5)
    assert float(actual.elpd_i[0]) == pytest.approx(expected, abs=0.3)
    np.testing.assert_array_equal(actual.elpd_i[1:], approximate.elpd_i[1:])
    assert actual.elpd + actual.p == pytest.approx(approximate.elpd + approximate.p)
    assert not actual.warning


def test_compare_uses_the_refitted_scores(monkeypatch):
    data = simulate_data(30)
    data.loc[0, ["z", "latent"]] = [6.0, -1.0]
    state = tg.TobitGAM("latent ~ z", data, lower=-99).fit(time=False)._state
    draws = Draws(state.sample_approximation().reshape(4, 1_000, -1))
    posterior = tg.Posterior(replace(state, draws=draws))
    posteriors = {"a": posterior, "b": posterior}
    with pytest.warns(tg.TobitGAMWarning, match=r"compare\(\.\.\., refit=True\)"):
        approximate = tg.compare(posteriors)
    monkeypatch.setattr(comparison, "compute_refit_scores", lambda _, rows: 0.0 * rows - 100)
    actual = tg.compare(posteriors, refit=True)
    np.testing.assert_allclose(actual["score"], posterior.loo(refit=True).elpd)
    assert (actual["score"] < approximate["score"] - 50).all()
    with pytest.raises(tg.TobitGAMError, match="refit= must be True or False"):
        tg.compare(posteriors, refit="yes")


def test_a_row_that_identifies_a_coefficient_is_not_refitted():
    data = simulate_data(30).assign(is_first=np.arange(30) == 0)
    posterior = tg.TobitGAM("latent ~ is_first", data, lower=-99).fit().sample(progress=False)
    with pytest.warns(tg.TobitGAMWarning, match="no proper posterior"):
        assert posterior.loo(refit=True).warning


@pytest.mark.slow
def test_a_refit_with_random_effects_matches_sampling_without_the_row(sites):
    data = sites.copy()
    data.loc[len(data)] = {"site": "single row", "x": 0.0, "z": 0.0, "y": 4.0}
    data.loc[3, "y"] = 4.0
    rows = np.array([3, len(data) - 1])

    def sample_posterior(table):
        return fit_terms("x + (1 + x | site)", table).sample(2_000, progress=False)

    actual = compute_refit_scores(sample_posterior(data)._state, rows)
    for row, score in zip(rows, actual, strict=True):
        held_out = data.loc[[row]]
        if row == rows[-1]:
            held_out = held_out.drop(columns="site")
        expected = sample_posterior(data.drop(row)).log_predictive(held_out).item()
        assert score == pytest.approx(expected, abs=0.3)
