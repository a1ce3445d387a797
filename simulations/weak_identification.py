"""Simulations of heavily censored data, on which the cross-validated MLE is weakly identified."""

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from simulations.common import CURVES, fit_censored

SIGMA = 0.5
DESIGNS = ((300, 0.9), (100, 0.7), (300, 0.5))  # The row count and the censored fraction.
MAX_ERROR = 10  # In units of sigma.


def evaluate_auto_prior(seed, row_count, censored):
    """Return whether the default switches prior, and whether it and the MLE exceed `MAX_ERROR`."""
    rng = np.random.default_rng([4, row_count, seed])
    data = pd.DataFrame({"x": rng.uniform(size=row_count)})
    mean = CURVES["wave"](data["x"])
    latent = rng.normal(mean, SIGMA)
    try:
        mle = fit_censored(data, latent, censored, prior="flat")
    except tg.FitError:
        return {"no MLE": True}
    default = fit_censored(data, latent, censored)
    mle_error, default_error = (
        (fit.predict(kind="latent")["estimate"] - mean).abs().max() / SIGMA
        for fit in (mle, default)
    )
    return {
        "no MLE": False,
        "MLE over 10 sigma off": mle_error > MAX_ERROR,
        "switched": default.cv is None,
        "default over 10 sigma off": default_error > MAX_ERROR,
        "default's error": default_error,
    }
