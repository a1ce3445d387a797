"""Weights, medians and geometric means of pooled rows, against NumPy and SciPy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import bayes_tobitgam as tg
from bayes_tobitgam.model.draws import Draws


def simulate_rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(0, 3, 200), "arm": rng.integers(0, 2, 200)})
    data["count"] = np.where(data["x"] > 2, 6, 1)
    data["y"] = 10 ** rng.normal(data["x"] * (1 + data["arm"] / 2), 0.3).clip(0)
    return data


DATA = simulate_rows()
FIT = tg.TobitGAM("y ~ x * arm", DATA, lower=1, transform="log10", weights="count").fit()
POSTERIOR = tg.Posterior(
    replace(
        FIT._state,
        draws=Draws(
            FIT._state.approximation.sample_parameters(400, np.random.default_rng(0))[None]
        ),
    )
)
SUBGROUP = DATA.iloc[::2]


def get_estimate(table):
    return table["estimate"].iloc[0]


def predict_log10(rows):
    return FIT.predict(rows, kind="latent")["estimate"].to_numpy()


@pytest.mark.parametrize(
    ("rows", "weights", "expected_weights"),
    [
        (SUBGROUP, None, SUBGROUP["count"]),
        (SUBGROUP.rename(columns={"count": "Count"}), None, SUBGROUP["count"]),
        (SUBGROUP.drop(columns="count"), None, None),
        (SUBGROUP, False, None),
        (SUBGROUP, "x", SUBGROUP["x"]),
        (None, None, DATA["count"]),
        (None, False, None),
    ],
)
def test_weights_default_to_the_models_column(rows, weights, expected_weights):
    table = DATA if rows is None else rows
    average = FIT.average(rows, kind="latent", weights=weights)
    assert get_estimate(average) == pytest.approx(
        np.average(predict_log10(table), weights=expected_weights)
    )
    effects = predict_log10(table.assign(arm=1)) - predict_log10(table.assign(arm=0))
    expected = pytest.approx(np.average(effects, weights=expected_weights))
    contrast = FIT.contrast({"arm": 0}, {"arm": 1}, over=rows, kind="latent", weights=weights)
    assert get_estimate(contrast) == expected
    marginal = FIT.marginal_effects(rows, kinds=["latent"], weights=weights)
    assert marginal.loc["arm", ("latent", "estimate")] == expected


@pytest.mark.parametrize("result", [FIT, POSTERIOR], ids=["fit", "posterior"])
def test_weights_equal_repeated_rows_when_normalizing(result):
    rows = SUBGROUP.head(20)
    repeated = rows.loc[rows.index.repeat(rows["count"])].drop(columns="count")
    options = {"by": "arm", "normalize": "x"}
    assert np.allclose(result.average(rows, **options), result.average(repeated, **options))
    unweighted = result.average(rows.drop(columns="count"), **options)
    assert np.allclose(result.average(rows, weights=False, **options), unweighted)


def test_missing_weight_names_the_column_and_the_remedy():
    rows = SUBGROUP.assign(count=SUBGROUP["count"].where(SUBGROUP["x"] > 1))
    with pytest.raises(tg.DataError, match=r"'count'.*weights=False"):
        FIT.average(rows)


def solve_pooled_median(rows):
    distribution = stats.norm(predict_log10(rows), FIT.sigma)
    return 10 ** optimize.brentq(
        lambda value: np.average(distribution.cdf(value), weights=rows["count"]) - 0.5, -9, 9
    )


def compute_geometric_mean(rows):
    return stats.gmean(10 ** predict_log10(rows), weights=rows["count"])


@pytest.mark.parametrize(("result", "tolerance"), [(FIT, 1e-6), (POSTERIOR, 0.02)])
@pytest.mark.parametrize(
    ("kind", "summarize"),
    [("median", solve_pooled_median), ("geometric_mean", compute_geometric_mean)],
)
def test_summary_is_of_the_pooled_rows(result, tolerance, kind, summarize):
    average = result.average(SUBGROUP, kind=kind)
    assert get_estimate(average) == pytest.approx(summarize(SUBGROUP), rel=tolerance)
    ratio = result.contrast({"arm": 0}, {"arm": 1}, over=SUBGROUP, kind=kind, scale="ratio")
    expected = summarize(SUBGROUP.assign(arm=1)) / summarize(SUBGROUP.assign(arm=0))
    assert get_estimate(ratio) == pytest.approx(expected, rel=tolerance)


def test_geometric_mean_interval_factors_and_rows():
    columns = ["estimate", "lower", "upper"]
    expected = 10 ** FIT.average(kind="latent")[columns]
    assert np.allclose(FIT.average(kind="geometric_mean")[columns], expected)
    scaled = FIT.average(kind="geometric_mean", multiply_by="x")[columns]
    assert np.allclose(scaled, expected * stats.gmean(DATA["x"], weights=DATA["count"]))
    assert np.allclose(FIT.predict(kind="geometric_mean")["estimate"], 10 ** predict_log10(DATA))


def test_geometric_mean_with_a_positive_hurdle_matches_the_sample():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": np.exp(rng.normal(2, 0.5, 400) * (rng.random(400) < 0.6))})
    fit = tg.TobitGAM("y ~ 1", data, lower=1, transform="log", hurdle="1").fit()
    average = fit.average(kind="geometric_mean")
    assert get_estimate(average) == pytest.approx(stats.gmean(data["y"]), rel=1e-3)
    fit = tg.TobitGAM("y ~ 1", data - 1, lower=0, transform="log", hurdle="1").fit()
    with pytest.raises(tg.TobitGAMError, match="hurdle at zero"):
        fit.average(kind="geometric_mean")


def test_geometric_mean_requires_a_log_transform():
    with pytest.raises(tg.TobitGAMError, match="needs a log transform"):
        tg.TobitGAM("x ~ arm", DATA, lower=0).fit().average(kind="geometric_mean")
