"""The causes and remedies that a `FitError` names."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam.fitting.solvers.newton import OptimizationError


@pytest.fixture
def sites():
    """Return 40 sites of 4 rows, with nothing detected at the first 15."""
    site = np.repeat(np.arange(40), 4)
    y = np.random.default_rng(0).uniform(1, 5, len(site))
    return pd.DataFrame({"site": [f"s{index:02}" for index in site], "y": y * (site >= 15)})


def test_levels_with_nothing_detected_are_counted(sites):
    message = r"all 60 rows in 15 levels \(site == 's00'; .*and 12 more\) are below their limit"
    with pytest.raises(tg.FitError, match=message):
        tg.TobitGAM("y ~ site", sites, lower=0).fit()


def test_levels_on_both_sides_are_counted(sites):
    sites.loc[sites["site"] >= "s38", "y"] = 6.0
    with pytest.raises(tg.FitError, match=r"15 levels .* below .* 8 rows in 2 levels .* above"):
        tg.TobitGAM("y ~ site", sites, lower=0, upper=6).fit()


def test_levels_that_separate_a_hurdle_are_counted(sites):
    with pytest.raises(tg.FitError, match=r"no row in 15 levels .* every row in 25 levels"):
        tg.TobitGAM("y ~ 1", sites, lower=0, hurdle="site").fit()


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_nonconvergence_advises_the_smoothing_prior_unless_in_use(sites, prior, monkeypatch):
    def fail_to_converge(*arguments, **options):
        raise OptimizationError("not_converged")

    monkeypatch.setattr(
        "bayes_tobitgam.fitting.solvers.penalized.optimize_mode_and_scales", fail_to_converge
    )
    with pytest.raises(tg.FitError, match="did not converge") as error:
        tg.TobitGAM("y ~ 1", sites, lower=0, errors="logistic", prior=prior).fit()
    assert ('prior="smooth"' in str(error.value)) == (prior == "flat")
