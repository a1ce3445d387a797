"""Simulations of a linear trend in a series with few detected values."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtri

import bayes_tobitgam as tg

ROW_COUNTS = (8, 12, 20, 50)
MAX_EXPECTED_DETECTIONS = 8


def evaluate_sparse_trend(seed, change):
    """Return one series' detection count, and how its trend's 95% interval performs.

    `change` is the true change over the series, in units of sigma.
    """
    rng = np.random.default_rng([23, seed, int(change)])
    row_count = rng.choice(ROW_COUNTS)
    time = np.linspace(-0.5, 0.5, row_count)
    detected_fraction = min(rng.uniform(1, MAX_EXPECTED_DETECTIONS) / row_count, 0.9)
    limit = -ndtri(detected_fraction) * np.hypot(1, change * time.std())
    latent = rng.normal(change * time)
    data = pd.DataFrame({"time": time, "y": np.maximum(latent, limit)})
    outcome = {"change": change, "detected": int((latent > limit).sum())}
    try:
        with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
            slope = tg.TobitGAM("y ~ time", data, lower=limit).fit().coefficients().loc["time"]
    except tg.TobitGAMError:
        return outcome | {"failed": True}
    return outcome | {
        "failed": False,
        "covered": float(slope["lower"] <= change <= slope["upper"]),
        "p < 0.05": float(slope["p"] < 0.05),
        "error over 4 sigma": float(abs(slope["estimate"] - change) > 4),
        "width": slope["upper"] - slope["lower"],
    }
