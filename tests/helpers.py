"""Simulated data, and a reference Tobit fit that shares no code with the package."""

import numpy as np
import pandas as pd
from scipy import optimize, stats

AMMONIUM_FORMULA = "nh4 ~ s(week) + s(day_of_year)"


def simulate_data(row_count=200, seed=0):
    """Return data where `y` is `latent` left-censored at zero, in about a third of the rows."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.uniform(size=row_count),
            "z": rng.normal(size=row_count),
            "site": rng.choice(["A", "B", "Weir"], row_count),
        }
    )
    mean = 0.3 + np.sin(6 * data["x"]) + 0.5 * data["z"] + 0.4 * (data["site"] == "B")
    latent = rng.normal(mean, 0.5)
    return data.assign(latent=latent, y=np.maximum(latent, 0.0))


def add_bounds(data, kinds=("exact", "left", "right", "interval"), seed=0):
    """Return `data` with bounds `lo` and `hi` on `latent`, of the censoring types in `kinds`."""
    rng = np.random.default_rng(seed)
    latent = data["latent"].to_numpy()
    kind = rng.choice([*kinds], len(data))
    threshold = rng.normal(0.4, 1.0, len(data))
    is_one_sided = np.isin(kind, ["left", "right"])
    lo = np.where(is_one_sided, np.where(latent > threshold, threshold, np.nan), latent)
    hi = np.where(is_one_sided, np.where(latent > threshold, np.nan, threshold), latent)
    floor = np.floor(2 * latent) / 2
    lo = np.where(kind == "interval", floor, lo)
    hi = np.where(kind == "interval", floor + 0.5, hi)
    is_selected = ("left" in kinds) | ~np.isnan(lo)
    is_selected &= ("right" in kinds) | ~np.isnan(hi)
    return data.assign(lo=lo, hi=hi)[is_selected]


def compute_pointwise_log_likelihood(lo, hi, mean, sigma, df=None):
    """Return each row's log-likelihood, with normal errors, or Student-t errors if `df` is set."""
    lo = np.where(np.isnan(lo), -np.inf, lo)
    hi = np.where(np.isnan(hi), np.inf, hi)
    distribution = stats.norm(mean, sigma) if df is None else stats.t(df, mean, sigma)
    with np.errstate(divide="ignore"):
        probability = np.where(
            lo > mean,
            distribution.sf(lo) - distribution.sf(hi),
            distribution.cdf(hi) - distribution.cdf(lo),
        )
        return np.where(lo == hi, distribution.logpdf(lo), np.log(probability))


def fit_reference_tobit(x, lo, hi):
    """Return the coefficients, sigma and log-likelihood from a general-purpose optimizer."""

    def compute_loss(parameters):
        log_likelihoods = compute_pointwise_log_likelihood(
            lo, hi, x @ parameters[:-1], np.exp(parameters[-1])
        )
        return -np.maximum(log_likelihoods, -700).sum()

    result = optimize.minimize(compute_loss, np.zeros(x.shape[1] + 1), jac="3-point", tol=1e-7)
    return result.x[:-1], np.exp(result.x[-1]), -result.fun


# Manganese in groundwater (ppb), from the US EPA's Unified Guidance (2009).
MANGANESE = """<5 12.1 16.9 21.6 <2 <5 7.7 53.6 9.5 45.9 <5 5.3 12.6 106.3 34.5 6.3 11.9 10 <2 77.2
17.9 22.7 3.3 8.4 <2""".split()
