"""The report gives no size for a change that ends far beyond every censoring limit."""

import html

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


def render_findings(fit, directory):
    """Return the text of the report's findings section."""
    text = html.unescape(fit.report(directory / "report.html").read_text("utf-8"))
    return text.split("<h2>Findings</h2>")[1].split("<h2>")[0]


@pytest.mark.parametrize("side", ["lower", "upper"])
@pytest.mark.parametrize(("distance_in_sigmas", "has_effect_size"), [(1.0, True), (7.0, False)])
def test_a_size_is_given_only_near_the_limits(side, distance_in_sigmas, has_effect_size, tmp_path):
    # At x = 0, the true median is `distance_in_sigmas` beyond the limit, on the log scale.
    x = np.tile(np.linspace(0, 1, 5), 40)
    log_y = 14 * x - distance_in_sigmas + np.random.default_rng(0).normal(size=len(x))
    sign = 1 if side == "lower" else -1
    data = pd.DataFrame({"x": x, "y": np.exp(sign * log_y.clip(0))})
    limits = {"lower": -np.inf, side: 1.0}
    fit = tg.TobitGAM("y ~ x", data, transform="log", **limits).fit()
    text = render_findings(fit, tmp_path)
    assert ("a ratio of" in text) == has_effect_size
    assert ("far beyond every censoring limit" in text) != has_effect_size


def test_levels_near_the_limit_keep_their_effect_sizes(tmp_path):
    arm = np.repeat(["a", "b", "c"], 60)
    z = np.tile(np.linspace(-1, 1, 60), 3)
    # At the average z, only level c has a true median far below the limit of 0.
    y = np.repeat([4.0, 8.0, -6.0], 60) + 12 * z + np.random.default_rng(0).normal(size=180)
    data = pd.DataFrame({"arm": arm, "z": z, "y": y.clip(0)})
    text = render_findings(tg.TobitGAM("y ~ arm + z", data, lower=0).fit(), tmp_path)
    assert "From a to b, the median rises from" in text
    assert "From a to c, the median falls, by an amount that cannot be estimated" in text
