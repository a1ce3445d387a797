"""Equal values at one time under `ar()`: rounding, or duplicated rows."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


def simulate_weeks(week_count, rows_per_week, noise_sd):
    rng = np.random.default_rng(0)
    week = np.repeat(np.arange(week_count), rows_per_week)
    x = rng.uniform(size=len(week))
    y = 10 + x + np.sin(week / 3) + rng.normal(0, noise_sd, len(week))
    return pd.DataFrame({"week": week, "x": x, "y": y})


@pytest.mark.parametrize("design", [(50, 14, 1.0), (140, 5, 0.4), (350, 2, 0.2)])
def test_distinct_rows_rounded_to_integers_are_all_fitted(design):
    data = simulate_weeks(*design).round({"y": 0})
    fit = tg.TobitGAM("y ~ x + ar(week)", data, lower=0).fit()
    assert fit.nobs == 700
    slope = fit.coefficients().loc["x"]
    assert abs(slope["estimate"] - 1) < 3 * slope["se"]


@pytest.mark.parametrize(("rows_per_week", "decimals"), [(1, 0), (1, 8), (7, 8)])
def test_a_duplicated_table_is_rejected_with_both_remedies(rows_per_week, decimals):
    data = simulate_weeks(50, rows_per_week, 1.0).round({"y": decimals})
    with pytest.raises(tg.DataError, match=r"drop_duplicates.*resolution="):
        tg.TobitGAM("y ~ x + ar(week)", pd.concat([data, data]), lower=0).fit()
