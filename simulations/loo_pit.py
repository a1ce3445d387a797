"""How often LOO-PIT rejects a normal Tobit model at 70% censoring, when it is true or false."""

import warnings

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.loo_diagnostics import compute_loo_diagnostics

_CENSORED_FRACTION = 0.7


def sample_censored_regression(row_count: int, errors: str, seed: int) -> tg.Posterior:
    """Return a normal model's posterior, for data with "normal" or "lognormal" errors."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    noise = rng.normal(size=row_count)
    latent = x + (noise if errors == "normal" else np.exp(noise))
    limit = np.quantile(latent, _CENSORED_FRACTION)
    data = pd.DataFrame({"x": x, "y": latent.clip(limit)})
    fit = tg.TobitGAM("y ~ x", data, lower=limit, prior="smooth").fit()
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        return fit.sample(500, chains=2, seed=seed, progress=False)


def compute_rejection_rate(row_count: int, errors: str, run_count: int) -> float:
    """Return the fraction of runs in which the report would call LOO-PIT not uniform."""
    rejection_count = 0
    for seed in range(run_count):
        posterior = sample_censored_regression(row_count, errors, seed)
        loo = compute_loo_diagnostics(posterior._state, seed)
        assert loo is not None
        rejection_count += not loo.is_calibrated
    return rejection_count / run_count
