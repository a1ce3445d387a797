"""Simulations of the mixture: trends in autocorrelated series, and bounds from small samples."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtri

import bayes_tobitgam as tg
from simulations.common import compute_coverage, fit_censored
from simulations.dependent_rows import simulate_ar_process

AR_VARIANCE_FRACTION = 0.6
TRENDS = {
    "none": np.zeros_like,
    "line": lambda phase: 0.8 * phase,
    "wave": lambda phase: 0.4 * np.sin(2 * np.pi * phase),
    "wiggly": lambda phase: 0.7 * np.sin(12 * np.pi * phase),
}


def simulate_regular_series(seed, trend, gaps, row_count=240):
    """Simulate evenly spaced samples whose errors have unit variance and a range of `gaps`."""
    rng = np.random.default_rng([23, seed])
    times = np.arange(row_count, dtype=float)
    errors = AR_VARIANCE_FRACTION**0.5 * simulate_ar_process(rng, times, gaps)
    errors += (1 - AR_VARIANCE_FRACTION) ** 0.5 * rng.normal(size=row_count)
    data = pd.DataFrame({"t": times, "weight": rng.uniform(0.5, 1.5, row_count)})
    return data, TRENDS[trend](times / row_count) + errors


def fit_series(data, latent, terms, censored, model="plain", **options):
    """Fit a censored series: as it is, with survey weights, truncated, or with a hurdle."""
    if model == "plain":
        return fit_censored(data, latent, censored, terms, **options)
    if model == "weights":
        fit_options = {"robust": True}
        return fit_censored(data, latent, censored, terms, fit_options, weights="weight", **options)
    limit = np.quantile(latent, censored)
    data = data.assign(y=np.maximum(latent - limit, 0))
    if model == "truncated":
        data = data[data["y"] > 0]
    options |= {"truncated": True} if model == "truncated" else {"hurdle": terms}
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        return tg.TobitGAM(f"y ~ {terms}", data, lower=0, **options).fit()


def evaluate_trend(seed, terms, gaps, censored, trend="none", row_count=240, **options):
    """Return the coverage and width of a change over 80% of the span, and the trend's test."""
    data, latent = simulate_regular_series(seed, trend, gaps, row_count)
    try:
        fit = fit_series(data, latent, terms, censored, **options)
    except tg.FitError:
        return {"rejected": True}
    phases = np.array([0.1, 0.9])
    before, after = ({"t": row_count * phase} for phase in phases)
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        change = fit.contrast(before, after, kind="latent")
    return {
        "covered": compute_coverage(change, np.diff(TRENDS[trend](phases))),
        "p < 0.05": fit.test("t")["p"] < 0.05,
        "width": (change["upper"] - change["lower"]).item(),
        "rejected": False,
    }


def evaluate_width_ratio(seed, terms, censored):
    """Return the width of the default's interval on independent errors, and that without mixing."""
    conditional = {"prior": "smooth", "fit_options": {"model_averaging": False, "time": False}}
    return {
        "default": evaluate_trend(seed, terms, 0, censored)["width"],
        "conditional": evaluate_trend(seed, terms, 0, censored, **conditional)["width"],
    }


def evaluate_small_sample_bounds(seed, row_count, censored, sigma=1.0):
    """Return whether one-sided 95% bounds on a log-normal mean and 95th percentile hold.

    A sample with fewer than three detections gives no rates.
    """
    rng = np.random.default_rng([24, row_count, seed])
    limit = np.exp(sigma * ndtri(censored)) if censored else 1e-9
    values = np.exp(rng.normal(0, sigma, row_count))
    if (values > limit).sum() < 3:
        return {}
    data = pd.DataFrame({"y": np.maximum(values, limit)})
    truths = {"mean": np.exp(sigma**2 / 2), "quantile": np.exp(sigma * ndtri(0.95))}
    rates = {}
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        fit = tg.TobitGAM("y ~ 1", data, lower=limit, transform="log").fit()
        for kind, truth in truths.items():
            q = 0.95 if kind == "quantile" else None
            bounds = fit.predict(data[:1], kind=kind, q=q, prob=0.9).iloc[0]
            rates[f"{kind}: upper"] = float(truth <= bounds["upper"])
            rates[f"{kind}: lower"] = float(bounds["lower"] <= truth)
    return rates
