"""Model-free summaries and the Peto-Peto test, against published figures and SciPy."""

import numpy as np
import pandas as pd
import pytest
from helpers import MANGANESE
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.data.nonparametric import compute_mean_bounds

INF = np.inf
QUANTILE_COLUMNS = ["km_q25", "km_median", "km_q75"]


def describe_results(results, **options):
    return tg.describe_censored({"y": results}, "y", **options).iloc[0]


def test_manganese_matches_envstats():
    row = describe_results(MANGANESE)
    assert row[["rows", "exact", "left", "min_limit", "max_limit"]].tolist() == [25, 19, 6, 2, 5]
    assert row["km_mean"] == pytest.approx(20.14, abs=5e-3)
    assert row["ros_mean"] == pytest.approx(19.886, abs=5e-4)
    # The detections add up to 483.7, and the limits to 21.
    np.testing.assert_allclose(row[["min_mean", "max_mean"]], [483.7 / 25, 504.7 / 25])


@pytest.mark.parametrize("row_count", [1, 8, 11])
def test_uncensored_summaries_are_the_ordinary_ones(row_count):
    values = np.random.default_rng(0).normal(size=row_count)
    row = describe_results(values, lower=-INF)
    np.testing.assert_allclose(row[["km_mean", "ros_mean", "min_mean", "max_mean"]], values.mean())
    expected = np.quantile(values, [0.25, 0.5, 0.75], method="averaged_inverted_cdf")
    np.testing.assert_allclose(row[QUANTILE_COLUMNS], expected)


def test_censored_quantiles_and_unbounded_means():
    both_sides = describe_results(["<1", "<1", "<1", 2, 3, 4, ">4", ">4", ">8"])
    np.testing.assert_array_equal(both_sides[QUANTILE_COLUMNS], [np.nan, 3, np.nan])
    assert both_sides["max_mean"] == INF
    assert np.isnan(both_sides["ros_mean"])
    # The survival is 4/5 after 1, 8/15 after 3, and 4/15 after 4.
    right = describe_results([1, ">2", 3, 4, ">6"])
    np.testing.assert_array_equal(right[QUANTILE_COLUMNS], [3, 4, np.nan])
    assert right["km_mean"] == pytest.approx(1 / 5 + (3 + 4 + 6) * 4 / 15)
    undetected = describe_results(["<1", "<3"])
    assert undetected[["km_mean", "km_median", "ros_mean"]].isna().all()
    assert undetected[["min_mean", "max_mean"]].tolist() == [0, 2]
    assert describe_results(["<1", -2, 3])["min_mean"] == -INF


def test_mean_bounds_use_weights():
    bounds = compute_mean_bounds(np.array([-INF, 2, 3]), np.array([1, 2, 5]), np.array([2, 1, 1]))
    assert bounds == (1.25, 2.25)


@pytest.fixture
def wells():
    rng = np.random.default_rng(1)
    limits = rng.choice([0.5, 1.0], 90)
    values = np.exp(rng.normal(size=90)).round(1)
    data = pd.DataFrame({"well": np.tile(list("abc"), 30), "y": np.maximum(values, limits)})
    return data.assign(flag=np.where(values < limits, "<", ""), count=rng.integers(4, size=90))


@pytest.mark.parametrize("function", [tg.describe_censored, tg.test_groups])
def test_text_units_intervals_and_weights_are_read_as_by_a_model(wells, function):
    expected = function(wells, "y", by="well", censored="flag")
    is_micrograms = wells.index % 4 == 0
    scaled = (wells["y"] * np.where(is_micrograms, 1_000, 1)).round(1)
    data = wells.assign(
        text=wells["flag"] + scaled.astype(str),
        unit=np.where(is_micrograms, "ug/L", "mg/L"),
        lo=wells["y"].where(wells["flag"] == ""),
    )
    converted = function(data, "text", by="well", units="unit")
    if function is tg.describe_censored:
        assert (converted.pop("unit") == "mg/L").all()
    np.testing.assert_allclose(converted, expected)
    np.testing.assert_allclose(function(data, "interval(lo, y)", by="well", units=False), expected)
    with pytest.raises(tg.DataError, match="mixture of units"):
        function(data, "text", by="well")
    repeated = wells.loc[wells.index.repeat(wells["count"])]
    np.testing.assert_allclose(
        function(wells, "y", by="well", censored="flag", weights="count"),
        function(repeated, "y", by="well", censored="flag"),
    )


def test_groups_may_have_units_that_do_not_convert():
    data = {"analyte": list("aabbc"), "site": [1] * 5, "y": ["<1", "2", "<10", "30", None]}
    data["unit"] = ["mg/L", "mg/L", "copies/mL", "copies/mL", None]
    table = tg.describe_censored(data, "y", by=["analyte", "site"], units="unit", quantiles=0.9)
    assert table.loc[("b", 1), ["unit", "max_mean", "km_q90"]].tolist() == ["copies/mL", 20, 30]
    assert table.loc[("c", 1), ["rows", "dropped"]].tolist() == [0, 1]
    with pytest.raises(tg.DataError, match="convert"):
        tg.test_groups(data, "y", by="analyte", units="unit")


def test_statistic_matches_a_sum_over_contingency_tables(wells):
    is_detected = wells["flag"] == ""
    groups = pd.get_dummies(wells["well"]).to_numpy(int)
    weight = 1.0
    score = np.zeros(3)
    covariance = np.zeros((3, 3))
    for value in np.unique(wells["y"][is_detected])[::-1]:
        at_risk = groups[wells["y"] <= value].sum(axis=0)
        events = groups[is_detected & (wells["y"] == value)].sum(axis=0)
        table = stats.multivariate_hypergeom(at_risk, events.sum())
        score += weight * (events - table.mean())
        covariance += weight**2 * table.cov()
        weight *= 1 - events.sum() / at_risk.sum()
    expected = score[1:] @ np.linalg.solve(covariance[1:, 1:], score[1:])
    result = tg.test_groups(wells, "y", by="well", censored="flag")
    np.testing.assert_allclose(result, [expected, 2, stats.chi2.sf(expected, 2)])
    reflected = wells.assign(y=10 - wells["y"], flag=wells["flag"].replace("<", ">"))
    np.testing.assert_allclose(tg.test_groups(reflected, "y", by="well", censored="flag"), result)


def test_uncensored_statistic_approaches_kruskal_wallis():
    values = np.random.default_rng(2).normal([[0], [0.1], [0.2]], size=(3, 1_000))
    data = {"y": values.ravel(), "g": np.repeat([1, 2, 3], 1_000)}
    result = tg.test_groups(data, "y", by="g", lower=-INF)
    assert result["statistic"] == pytest.approx(stats.kruskal(*values).statistic, rel=0.03)


def test_intervals_have_bounds_but_no_ranks():
    data = {"lo": [1, 2, None, 3], "hi": [2, 4, 1, 3], "g": list("aabb")}
    with pytest.warns(tg.TobitGAMWarning, match="NaN for 'a', because of interval-censored"):
        table = tg.describe_censored(data, "interval(lo, hi)", by="g")
    assert table.loc["a", ["interval", "min_mean", "max_mean"]].tolist() == [2, 1.5, 3]
    assert table["km_mean"].isna().tolist() == [True, False]
    with pytest.raises(tg.DataError, match="interval-censored"):
        tg.test_groups(data, "interval(lo, hi)", by="g")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g": list("aaaa")}, "by= gives 1"),
        ({"y": ["<1", "<1", "<2", "<1"]}, "cannot be compared"),
        ({"y": ["<1", ">2", "3", "4"]}, "cannot rank"),
        ({"y": [1, 2, 3, 4]}, "No censoring is declared"),
        ({"w": [1, 1.5, 1, 1]}, "not a whole number"),
        ({"w": [1, 1e9, 1, 1]}, "the limit is 10,000,000"),
    ],
)
def test_invalid_tables_are_rejected(changes, message):
    data = {"y": ["<1", "2", "3", "4"], "g": list("aabb"), "w": [1] * 4} | changes
    with pytest.raises(tg.DataError, match=message):
        tg.test_groups(data, "y", by="g", weights="w")
