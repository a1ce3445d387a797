"""Simulations for error distributions, the square-root transform, truncation and hurdles."""

import warnings

import numpy as np
import pandas as pd
from scipy import stats

import bayes_tobitgam as tg
from simulations.common import compute_coverage, sample_posterior

GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 10), "z": 0.0})


def compute_true_mean(rows):
    """Return the true mean at `rows`."""
    return np.sin(5 * rows["x"]) / 2 + 0.4 * rows["z"]


def simulate_covariates(rng, row_count):
    """Simulate a uniform `x` and a normal `z`."""
    return pd.DataFrame({"x": rng.uniform(size=row_count), "z": rng.normal(size=row_count)})


def draw_errors(rng, row_count, distribution):
    """Draw standardized errors from `distribution`: "mixture", "gamma" or "normal"."""
    if distribution == "mixture":
        return (
            np.where(
                rng.random(row_count) < 0.2,
                rng.normal(2.5, 2.5, row_count),
                rng.normal(size=row_count),
            )
            - 0.5
        ) / 3.05**0.5
    return (
        (rng.gamma(4, size=row_count) - 4) / 2
        if distribution == "gamma"
        else rng.normal(size=row_count)
    )


def fit_model(formula, data, seed=None, **options):
    """Fit `formula` with warnings suppressed, and sample the posterior if `seed` is given."""
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        fit = tg.TobitGAM(formula, data, **{"prior": "smooth"} | options).fit()
    return fit if seed is None else sample_posterior(fit, seed)


def evaluate_mixture(seed, true_errors, censored, posterior=False, rows=500):
    """Return bias and coverage under normal and mixture errors, and the held-out gain per row."""
    rng = np.random.default_rng([20, seed])
    data = simulate_covariates(rng, 5 * rows)
    latent = compute_true_mean(data) + draw_errors(rng, len(data), true_errors)
    limit = np.quantile(latent, censored)
    data["y"] = latent.clip(limit)
    rates = {"gain": 0.0}
    for errors, sign in (("normal", -1), ("mixture", 1)):
        fit = fit_model(
            "y ~ s(x) + z", data[:rows], seed if posterior else None, lower=limit, errors=errors
        )
        with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
            band = fit.predict(GRID)
            rates["gain"] += sign * fit.log_predictive(data[rows:]).mean()
        rates[f"{errors}: bias"] = (band["estimate"] - compute_true_mean(GRID)).mean()
        rates[f"{errors}: covered"] = compute_coverage(band, compute_true_mean(GRID))
    if true_errors == "mixture":
        rates["shapes covered"] = compute_coverage(
            fit.error_parameters(), np.array([0.2, 2.5, 1.0])
        )
    return rates


def simulate_response(rng, data, case, proportion):
    """Return the response, the model options, and the true mean at `GRID`."""
    eta = 1.5 + compute_true_mean(data)
    truth = 1.5 + compute_true_mean(GRID)
    noise = rng.normal(size=len(data))
    if case == "sqrt":
        shift = np.quantile(eta + noise, proportion)
        shifted_mean = truth - shift
        mean = (shifted_mean**2 + 1) * stats.norm.cdf(shifted_mean)
        mean += shifted_mean * stats.norm.pdf(shifted_mean)
        return (eta + noise - shift).clip(0) ** 2, {"transform": "sqrt"}, mean
    if case == "truncated":
        limit = np.quantile(eta + noise, proportion)
        mean = stats.truncnorm.mean(limit - truth, np.inf, truth)
        return (eta + noise).where(eta + noise > limit), {"lower": limit, "truncated": True}, mean
    if case == "rounded":
        limit = np.round(np.quantile(eta + noise, proportion) - 0.5)
        return (eta + noise).round().clip(limit), {"lower": limit, "resolution": 1}, truth
    hurdle_predictors = [
        stats.norm.isf(proportion) + np.cos(4 * rows["x"]) / 2 - rows["z"] / 3
        for rows in (data, GRID)
    ]
    is_positive = rng.normal(hurdle_predictors[0]) > 0
    options = {"lower": 0, "hurdle": "s(x) + z"}
    if case == "hurdle":
        amounts = stats.truncnorm.rvs(-eta, np.inf, eta, random_state=rng)
        mean = stats.truncnorm.mean(-truth, np.inf, truth)
    else:
        amounts = np.exp(eta + 0.6 * noise)
        mean = np.exp(truth + 0.18)
        options["transform"] = "log"
    return is_positive * amounts, options, stats.norm.cdf(hurdle_predictors[1]) * mean


def evaluate_response_model(seed, case, share, prior="smooth", posterior=False):
    """Return bias and coverage when the fraction `share` is zero, censored or truncated."""
    rng = np.random.default_rng([21, seed])
    data = simulate_covariates(rng, round(400 / (1 - share)) if case == "truncated" else 400)
    data["y"], options, truth = simulate_response(rng, data, case, share)
    try:
        fit = fit_model(
            "y ~ s(x) + z", data.dropna(), seed if posterior else None, prior=prior, **options
        )
    except tg.FitError:
        return {"refused": True}
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        band = fit.predict(GRID, kind="observed" if case == "truncated" else "mean")
    return {
        "refused": False,
        "bias": ((band["estimate"] - truth) / band["se"]).mean(),
        "mean covered": compute_coverage(band, truth),
        "slope covered": compute_coverage(fit.coefficients().loc[["z"]], 0.4),
        "a check fails": (fit.checks(seed=seed)["status"] == "problem").any(),
    }
