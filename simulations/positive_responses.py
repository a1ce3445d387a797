"""Coverage under gamma and Weibull errors, and the size of the Peto-Peto test."""

import warnings

import numpy as np
import pandas as pd
from scipy import stats

import bayes_tobitgam as tg
from simulations.common import compute_coverage, fit_censored

DISTRIBUTIONS = {"gamma": stats.gamma, "weibull": stats.weibull_min}
SHAPE = 0.8


def evaluate_positive_response(seed, errors, row_count, censored):
    """Return the coverage of the slope, the shape and three predictions, under the true family."""
    rng = np.random.default_rng([7, seed])
    data = pd.DataFrame({"x": rng.uniform(-1, 1, row_count)})
    distribution = DISTRIBUTIONS[errors](SHAPE)
    values = np.exp(0.5 * data["x"]) * distribution.rvs(row_count, random_state=rng)
    fit = fit_censored(data, values, censored, "x", {"time": False}, transform="log", errors=errors)
    center = {"x": [0.0]}
    quantile = fit.predict(center, kind="quantile", q=0.95)
    return {
        "slope": compute_coverage(fit.coefficients().loc[["x"]], 0.5),
        "shape": compute_coverage(fit.error_parameters(), SHAPE),
        "mean": compute_coverage(fit.predict(center), distribution.mean()),
        "median": compute_coverage(fit.predict(center, kind="median"), distribution.median()),
        "95th percentile": compute_coverage(quantile, distribution.ppf(0.95)),
    }


def evaluate_group_test(seed, row_count, censored, group_count):
    """Return whether the test rejects for equal groups, whose mixtures of two limits differ."""
    rng = np.random.default_rng([8, seed])
    groups = np.arange(row_count) % group_count
    has_high_limit = rng.uniform(size=row_count) < np.linspace(0.25, 0.75, group_count)[groups]
    limits = stats.norm.ppf(censored + np.where(has_high_limit, 0.1, -0.1))
    values = np.maximum(rng.normal(size=row_count), limits)
    data = {"y": np.exp(values), "limit": np.exp(limits), "group": groups}
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        try:
            return {"p < 0.05": tg.test_groups(data, "y", by="group", lower="limit")["p"] < 0.05}
        except tg.DataError:  # Nothing was detected.
            return {"p < 0.05": False}
