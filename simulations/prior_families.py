"""Each family of prior on each kind of parameter: its effect on a fit and on a posterior."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm

import bayes_tobitgam as tg
from simulations.sampler_calibration import MODELS, simulate_covariates

ROW_COUNT = 72
# For each argument of `Priors`: the model, the key in a dict or None, the row of the tables, and a
# value far from the truth, at which a tight prior is centered.
PARAMETERS = {
    "sigma": ("Student-t", None, "sigma", 0.25),
    "smooth": ("Student-t", None, "s(x, period=1)", 0.1),
    "df": ("Student-t", None, "df", 2.0),
    "coefficients": ("Student-t", "z", "z", 0.4),
    "random": ("random slope", "z|group", "z|group", 0.1),
    "correlation": ("random slope", None, "cor(1, z|group)", 0.0),
    "share": ("ar", None, "share", 0.2),
    "range": ("ar", None, "range", 1.0),
}


def build_tight_priors(argument):
    """Return a tight prior of each family that `argument` takes, by the family's name.

    A family whose mode is zero is given a small scale. Its tail may let the data overrule it.
    """
    center = PARAMETERS[argument][-1]
    if argument == "coefficients":
        return {
            "Normal": pm.Normal.dist(center, 0.01),
            "StudentT": pm.StudentT.dist(30, mu=center, sigma=0.01),
        }
    if argument == "share":
        return {"Beta": pm.Beta.dist(400 * center, 400 * (1 - center))}
    if argument == "correlation":
        return {"LKJ": 200}
    scale = center / 2 if argument == "df" else center / 5
    return {
        "HalfNormal": pm.HalfNormal.dist(scale),
        "HalfStudentT": pm.HalfStudentT.dist(30, scale),
        "HalfCauchy": pm.HalfCauchy.dist(scale),
        "Exponential": pm.Exponential.dist(1 / scale),
        "Gamma": pm.Gamma.dist(400, 400 / center),
        "InverseGamma": pm.InverseGamma.dist(400, 400 * center),
        "LogNormal": pm.LogNormal.dist(np.log(center), 0.05),
    }


def simulate_data(model_name):
    """Return rows with a curve, group effects or slow variation in time; 30% are censored."""
    rng = np.random.default_rng(0)
    data = simulate_covariates(ROW_COUNT, rng)
    data["z"] -= data["z"].mean()
    latent = 0.7 * data["z"] + rng.normal(0, 0.5, ROW_COUNT)
    if model_name == "Student-t":
        latent += np.sin(2 * np.pi * data["x"])
    elif model_name == "random slope":
        latent += np.linspace(-1, 1, 6)[data["group"]] * (1 + 0.7 * data["z"])
    else:
        latent += np.sin(data["step"] / 3)
    return data.assign(y=latent.clip(latent.quantile(0.3)))


def build_model(argument, prior=None):
    """Return the model for `argument`, with `prior` on its parameter, or else the default."""
    model_name, key, *_ = PARAMETERS[argument]
    model = MODELS[model_name]
    data = simulate_data(model_name)
    priors = tg.Priors()
    if prior is not None:
        priors = replace(priors, **{argument: {key: prior} if key else prior})
    return tg.TobitGAM(
        model.formula, data, lower=data["y"].min(), prior=priors, errors=model.errors
    )


def summarize_parameter(result, argument):
    """Return the `estimate`, `lower` and `upper` of the parameter for `argument`."""
    name = PARAMETERS[argument][2]
    if argument == "sigma":
        table = result.summary().tables["Standard deviations"]
    elif argument == "coefficients":
        table = result.coefficients()
    elif argument == "df":
        table = result.error_parameters()
    elif argument in ("share", "range"):
        table = result.autocorrelation()
    else:
        table = result.scales()
    return table.loc[name, ["estimate", "lower", "upper"]]


def compare_fit_and_posterior(argument, draw_count=1000):
    """Return the parameter's summary in a fit and a posterior, for each family and the default."""
    rows = {}
    for family, prior in ({"default": None} | build_tight_priors(argument)).items():
        with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
            fit = build_model(argument, prior).fit(model_averaging=False)
            posterior = fit.sample(draw_count, chains=1, progress=False)
        results = {"fit": fit, "posterior": posterior}
        rows[family] = pd.concat(
            {name: summarize_parameter(result, argument) for name, result in results.items()}
        )
    return pd.DataFrame(rows).T
