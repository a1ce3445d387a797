"""A finding follows its p-value, and the remedy for tied values follows their spacing."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg


@pytest.mark.parametrize(
    ("p", "status", "expected"),
    [
        (0.001, "problem", "Rows with the same site have similar residuals, so every interval"),
        (0.006, "ok", "There is weak evidence (p = 0.006) that rows with the same site have"),
        (0.04, "ok", "There is weak evidence (p = 0.04) that rows with the same site have"),
        (0.3, "ok", "No dependence was found"),
    ],
)
def test_a_finding_follows_its_p_value(p, status, expected):
    # Two sites, shifted so that the analysis of variance has this p-value.
    errors = np.tile(stats.norm.ppf((np.arange(50) + 0.5) / 50), 2)
    site = np.repeat([0, 1], 50)
    shift = stats.t.isf(p / 2, 98) * np.sqrt(errors @ errors / 98 * 2 / 50)
    data = pd.DataFrame({"site": site, "y": errors + shift * site}).sort_values("y")
    fit = tg.TobitGAM("y ~ 1", data, lower=-np.inf).fit()
    check = fit.checks(group="site").loc["independence"]
    assert check["p"] == pytest.approx(p)
    assert check["status"] == status
    assert check["finding"].startswith(expected)


def get_rounding_check(levels, **options):
    indices = np.random.default_rng(0).normal(2, 1.2, 300).round().clip(0, len(levels) - 1)
    data = pd.DataFrame({"y": np.array(levels)[indices.astype(int)]})
    fit = tg.TobitGAM("y ~ 1", data, lower=levels[0], **options).fit()
    return fit.checks().loc["rounding"]


@pytest.mark.parametrize(
    ("levels", "factor", "options"),
    [
        ([20, 40, 80, 160, 320, 640], 2, {"transform": "log"}),
        ([20, 40, 80, 160, 320, 640], 2, {"transform": "log", "resolution": 40}),
        ([20, 40, 80, 160, 320], 2, {}),
        ([0.016, 0.03, 0.06, 0.12, 0.25, 0.5], 2, {"transform": "log"}),
        ([10, 30, 90, 270, 2430], 3, {"transform": "log10"}),
        ([1, 10, 100, 1000, 10000], 10, {"transform": "log10"}),
    ],
)
def test_the_remedy_for_dilutions_is_the_dilution_option(levels, factor, options):
    check = get_rounding_check(levels, **options)
    assert f"{factor}-fold dilution" in check["finding"]
    assert f"dilution_factor={factor} " in check["remedy"]
    assert "resolution" not in check["remedy"]


@pytest.mark.parametrize("levels", [[0, 1, 2, 3], [1, 2, 3, 4], [40, 80, 120, 160, 200]])
def test_the_remedy_for_equal_steps_is_a_resolution(levels):
    assert f"resolution={levels[1] - levels[0]}," in get_rounding_check(levels)["remedy"]
