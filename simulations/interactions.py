"""Simulations of interaction surfaces, networks of sites, skewed covariates and offsets."""

import numpy as np
import pandas as pd

from simulations.common import compute_coverage, fit_censored

SURFACE = "s(x1) + s(x2) + ti(x1, x2)"
NETWORK = "s(x1) + s(x1, by=site, pool=True)"


def simulate_surface(seed, strength=1.0, rows=400):
    """Simulate a surface with mean `truth` and interaction `part`, centered as ti() is."""
    rng = np.random.default_rng([8, seed])
    x1, x2 = rng.uniform(size=(2, rows))
    first = 0.6 * strength * np.sin(2 * np.pi * x1)
    second = np.cos(np.pi * x2)
    truth = np.sin(3 * x1) + 2 * (x2 - 0.5) ** 2 + first * second
    interaction = (first - first.mean()) * (second - second.mean())
    interaction -= interaction.mean()
    data = pd.DataFrame({"x1": x1, "x2": x2, "truth": truth, "part": interaction})
    return data, rng.normal(truth, 0.4)


def simulate_network(seed, strength=1.0, sites=15, rows=400):
    """Simulate sites of unequal size; `part` is each site's deviation from the common curve."""
    rng = np.random.default_rng([9, seed])
    site = np.append(
        np.arange(sites), rng.choice(sites, rows - sites, p=rng.dirichlet([2] * sites))
    )
    x1 = rng.uniform(size=rows)
    intercept, slope, second_harmonic, third_harmonic = rng.normal(size=(4, sites))[:, site]
    shape = 0.25 * second_harmonic * np.cos(2 * np.pi * x1)
    shape += 0.12 * third_harmonic * np.cos(3 * np.pi * x1)
    deviation = strength * (0.4 * intercept + 0.6 * slope * (x1 - 0.5) + shape)
    truth = np.sin(5 * x1) + deviation
    data = pd.DataFrame({"x1": x1, "site": site, "truth": truth, "part": deviation})
    return data, rng.normal(truth, 0.4)


def evaluate_interaction(seed, kind, strength, censored, prior="smooth"):
    """Return the coverage of the mean and the interaction term, and the term's rejection."""
    simulate, terms = (
        (simulate_surface, SURFACE) if kind == "surface" else (simulate_network, NETWORK)
    )
    data, latent = simulate(seed, strength)
    fit = fit_censored(data, latent, censored, terms, prior=prior)
    term = terms.split(" + ")[-1]
    predictions = fit.predict(kind="latent")
    return {
        "mean": compute_coverage(predictions, data["truth"]),
        "narrowed": compute_coverage(predictions, data["truth"], 1.2),
        "term": compute_coverage(fit.curves(term, at=data), data["part"]),
        "p < 0.05": fit.test(term)["p"] < 0.05,
    }


def evaluate_skewed_covariate(seed, censored, side=1):
    """Return the coverage and RMSE for a sine in the rank of 150 log-normal values."""
    rng = np.random.default_rng([10, seed])
    data = pd.DataFrame({"x": side * rng.lognormal(0, 1.8, 150)})
    truth = np.sin(2 * np.pi * data["x"].rank(pct=True))
    fit = fit_censored(data, rng.normal(truth, 0.4), censored, prior="smooth")
    band = fit.curves(at=data)
    covered = compute_coverage(band, truth - truth.mean())
    error = np.mean((band["estimate"] - truth + truth.mean()) ** 2) ** 0.5
    return {"covered": covered, "under half": covered < 0.5, "error": error}


def evaluate_offset(seed, censored):
    """Return the coverage of twelve monthly log rates with a known exposure."""
    rng = np.random.default_rng([11, seed])
    data = pd.DataFrame({"month": np.arange(360) % 12, "q": rng.lognormal(0, 1, 360)})
    means = 0.3 * np.cos(np.arange(12))
    latent = rng.normal(means[data["month"]] + np.log(data["q"]), 0.6)
    fit = fit_censored(data, latent, censored, "0 + C(month) + offset(log(q))", prior="smooth")
    return {"means": compute_coverage(fit.coefficients(), means)}
