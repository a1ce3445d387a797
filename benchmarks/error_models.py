"""Bias and coverage with and without a model for sigma or Student-t errors."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import bayes_tobitgam as tg

REPLICATES = 200
OPTIONS = {"spread": {"sigma": "s(x)"}, "tails": {"errors": "student_t"}}


def run_replicate(violation, seed, rows=1_000):
    """Compare the default and correct models on a sine and a slope of 0.5, about half censored."""
    rng = np.random.default_rng([seed, len(violation)])
    data = pd.DataFrame({"x": rng.uniform(size=rows), "z": rng.normal(size=rows)})
    noise = (
        rng.standard_t(3, rows) / 2
        if violation == "tails"
        else rng.normal(0, np.exp(2 * data["x"]) / 5)
    )
    data["y"] = (np.sin(5 * data["x"]) + 0.5 * data["z"] + noise).clip(0)
    grid = pd.DataFrame({"x": np.linspace(0.02, 0.98, 25), "z": 0.0})
    model = partial(tg.TobitGAM, "y ~ s(x) + z", data, lower=0, prior="smooth")
    fits = {"default": model().fit(), "correct": model(**OPTIONS[violation]).fit()}
    truth = np.sin(5 * grid["x"])
    metrics = {"selected": tg.compare(fits).index[0] == "correct"}
    for name, fit in fits.items():
        band = fit.predict(grid, kind="median")
        metrics[f"{name}: slope"] = fit.coefficients()["estimate"]["z"]
        metrics[f"{name}: curve's bias"] = (band["estimate"] - truth).mean()
        metrics[f"{name}: coverage"] = truth.between(band["lower"], band["upper"]).mean()
    return metrics


if __name__ == "__main__":
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    means = {
        violation: pd.DataFrame(run_replicate(violation, seed) for seed in range(REPLICATES)).mean()
        for violation in OPTIONS
    }
    print(f"\nMeans of {REPLICATES} replicates\n{pd.DataFrame(means).round(3)}")
