"""Simulated monitoring networks, in which some wells have a trend."""

import warnings

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from bayes_tobitgam.reporting.network_data import SiteStatus, build_pooled_network

SIGMA = 0.5


def simulate_network(seed, slopes, row_count=20, censored=0.3):
    """Return quarterly samples from a well for each of `slopes`, in log units per year."""
    rng = np.random.default_rng([25, seed])
    dates = pd.date_range("2015-01-01", periods=row_count, freq="QS")
    years = np.asarray((dates - dates.mean()).days / 365.2425)
    levels = rng.normal(0, 0.2, (len(slopes), 1))
    latent = rng.normal(levels + np.outer(slopes, years), SIGMA).ravel()
    limit = np.quantile(latent, censored)
    return pd.DataFrame(
        {
            "well": np.repeat([f"W{index:03}" for index in range(len(slopes))], row_count),
            "date": np.tile(dates, len(slopes)),
            "y": np.exp(np.maximum(latent, limit)),
            "nondetect": latent <= limit,
        }
    )


def evaluate_network(seed, terms, censored, well_count=20, trend_count=4):
    """Return the coverage of the wells' trends, the false discovery proportion, and the power."""
    slopes = np.zeros(well_count)
    slopes[:trend_count] = np.resize([0.4, -0.4], trend_count)
    data = simulate_network(seed, slopes, censored=censored)
    options = {"censored": "nondetect", "transform": "log"}
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        if "well" in terms:
            fit = tg.TobitGAM(f"y ~ {terms}", data, **options).fit()
            network = build_pooled_network(fit._state, None)
        else:
            fits = tg.fit_many(f"y ~ {terms}", data, by="well", progress=False, **options)
            network = fits._network.build_network_data(None)
    sites = sorted(network.sites, key=lambda site: site.name)
    signs = np.array(
        [{SiteStatus.RISING: 1, SiteStatus.FALLING: -1}.get(s.status, 0) for s in sites]
    )
    is_covered = [
        site.slope["lower"] <= slope <= site.slope["upper"]
        for site, slope in zip(sites, slopes, strict=True)
        if site.slope is not None
    ]
    is_false = (signs != 0) & (signs != np.sign(slopes))
    return {
        "tested": len(is_covered) / well_count,
        "covered": np.mean(is_covered),
        "false discovery proportion": is_false.sum() / max(np.count_nonzero(signs), 1),
        "power": np.mean((signs == np.sign(slopes))[:trend_count]),
    }
