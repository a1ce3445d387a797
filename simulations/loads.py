"""Simulated rivers, on which the check of the flow-weighted mean is run."""

import numpy as np
import pandas as pd
from scipy import signal

from bayes_tobitgam.diagnostics.mean_checks import (
    CHECK_ALPHA,
    find_weighted_mean_bias,
    read_multiplier,
)
from simulations.common import fit_censored

DEPENDENCE_TERMS = {"none": "", "ignored ar": "", "ar": " + ar(date)", "sites": " + (1 | site)"}


def simulate_river(seed, rows=200, sigma=0.6, dependence="none", defect=None):
    """Return weekly flows, and concentrations that are log-normal unless `defect` is given.

    With "curve", the concentration rises faster at high flows. With "spread", its SD falls with
    flow. With "shape", its logarithm is skewed to the left.
    """
    rng = np.random.default_rng([31, seed])

    def simulate_series(correlation):
        innovations = np.sqrt(1 - correlation**2) * rng.normal(size=rows + 50)
        return signal.lfilter([1], [1, -correlation], innovations)[50:]

    log_flow = simulate_series(0.5)
    site = rng.permutation(rows) % 10
    errors = rng.normal(size=rows)
    if dependence.endswith("ar"):
        errors = 0.8**0.5 * simulate_series(0.7) + 0.2**0.5 * errors
    elif dependence == "sites":
        errors = 0.5**0.5 * (rng.normal(size=10)[site] + errors)
    if defect == "curve":
        errors += 0.5 * log_flow.clip(0) ** 2
    elif defect == "spread":
        errors *= np.exp(-0.5 * log_flow)
    elif defect == "shape":
        errors = np.log(rng.exponential(size=rows))
    dates = pd.date_range("2001", periods=rows, freq="7D")
    data = pd.DataFrame({"date": dates, "flow": np.exp(log_flow), "site": site})
    return data, np.exp(0.4 * log_flow - np.arange(rows) / rows + sigma * errors)


def fit_river(seed, rows=200, censored=0.3, sigma=0.6, dependence="none", defect=None, **options):
    """Return a log-normal fit to `simulate_river`, with a smooth of flow where rows allow one."""
    data, values = simulate_river(seed, rows, sigma, dependence, defect)
    flow_term = "log(flow)" if rows < 50 or defect == "curve" else "s(log(flow))"
    terms = f"date + {flow_term}{DEPENDENCE_TERMS[dependence]}"
    return fit_censored(data, values, censored, terms, transform="log", prior="smooth", **options)


def evaluate_load_check(seed, **setting):
    """Return whether the fitted load is over 10% from the data's, and whether the check fails."""
    state = fit_river(seed, **setting)._state
    bias = find_weighted_mean_bias(state, [read_multiplier(state, "flow")], seed)
    return {"over 10%": bias is not None, "alarm": bias is not None and bias.p < CHECK_ALPHA}
