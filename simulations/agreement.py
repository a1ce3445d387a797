"""The agreement of a result's tables with its draws and its tests, across kinds of model."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from simulations.dependent_rows import simulate_ar_process

# For each model: its terms, and then the arguments of `TobitGAM` and of `fit`.
MODELS = {
    "fixed kappa": ("s(x) + z", {"kappa": 4}, {"time": False}),
    "chosen kappa": ("s(x) + z", {}, {"time": False}),
    "smoothing prior": ("s(x) + z", {"prior": "smooth"}, {"time": False}),
    "omitted ar": ("s(x) + z", {}, {"time": "t"}),
    "stated ar": ("s(x) + z + ar(t)", {"prior": "smooth"}, {}),
    "random effects": ("s(x) + z + (1 | g)", {"prior": "smooth"}, {"time": False}),
    "clusters": ("s(x) + z", {}, {"cluster": "g"}),
    "robust": ("s(x) + z", {"kappa": 4}, {"robust": True, "time": False}),
    "modeled sigma": ("s(x) + z", {"kappa": 4, "sigma": "z"}, {"time": False}),
    "logistic": ("s(x) + z", {"kappa": 4, "errors": "logistic"}, {"time": False}),
    "hurdle": ("s(x) + z", {"kappa": 4, "hurdle": "z", "lower": 0}, {"time": "t"}),
}
ROW_OPTIONS = [
    {"kind": "latent"},
    {"kind": "mean"},
    {"kind": "quantile", "q": 0.9},
    {"kind": "p_exceed", "threshold": 3.0},
    {"kind": "observed"},
]


def simulate_table(seed, row_count):
    """Simulate a log-normal response with a curve, a slope, groups and autocorrelation."""
    rng = np.random.default_rng([25, seed])
    times = np.arange(row_count, dtype=float)
    data = pd.DataFrame({"t": times, "g": np.arange(row_count) * 10 // row_count})
    data["x"] = rng.uniform(size=row_count)
    data["z"] = rng.normal(size=row_count)
    errors = 0.45 * simulate_ar_process(rng, times, 4) + 0.25 * rng.normal(size=row_count)
    values = np.exp(0.5 + 0.5 * np.sin(2 * np.pi * data["x"]) + 0.1 * data["z"] + errors)
    return data.assign(y=values.clip(1.0))


def fit_named_model(name, data):
    """Return the fit of `MODELS[name]` to `data`."""
    terms, options, fit_options = MODELS[name]
    if "hurdle" in options:
        data = data.assign(y=data["y"] - 1)
    model = tg.TobitGAM(f"y ~ {terms}", data, **{"lower": 1, "transform": "log"} | options)
    return model.fit(**fit_options)


def compute_draw_discrepancy(call):
    """Return the largest distance from 2.5% of the fraction of draws beyond an interval's end.

    With 4,000 independent draws, each fraction has a Monte Carlo error of 0.0025.
    """
    table = call()
    assert table["estimate"].between(table["lower"], table["upper"]).all()
    draws = call(draws=True).to_numpy().reshape(-1, len(table))
    distances = []
    for sign, ends in ((-1, table["lower"].to_numpy()), (1, table["upper"].to_numpy())):
        # Draws that equal an end, as at a hurdle, may count on either side of it.
        beyond = (sign * draws > sign * ends).mean(axis=0)
        reaching = (sign * draws >= sign * ends).mean(axis=0)
        distances.append(np.abs(np.clip(0.025, beyond, reaching) - 0.025))
    return np.max(distances)


def measure_agreement(result, row_options=ROW_OPTIONS):
    """Return each call's `compute_draw_discrepancy`."""
    new = pd.DataFrame({"x": [0.2, 0.5, 0.8], "z": [-1.0, 0.0, 1.0]})
    settings = ({"z": -1}, {"z": 1})
    calls = {
        "curves": lambda **draws: result.curves("s(x)", at=new, **draws),
        "new": lambda **draws: result.predict(new, kind="new", **draws),
        "ratio": lambda **draws: result.contrast(*settings, scale="ratio", **draws),
    }
    for options in row_options:
        kind = options["kind"]
        calls[f"predict {kind}"] = partial(result.predict, new, **options)
        calls[f"average {kind}"] = partial(result.average, **options)
        calls[f"contrast {kind}"] = partial(result.contrast, *settings, over=new, **options)
    return pd.Series({name: compute_draw_discrepancy(call) for name, call in calls.items()})


def evaluate_agreement(seed, model, row_count, is_posterior=False):
    """Return the largest discrepancy of any call, and the call that has it."""
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        result = fit_named_model(model, simulate_table(seed, row_count))
        if is_posterior:
            result = result.sample(seed=seed, progress=False)
        discrepancies = measure_agreement(result)
    return {
        "median": discrepancies.median(),
        "largest": discrepancies.max(),
        "call": discrepancies.idxmax(),
    }
