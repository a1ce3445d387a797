"""Simulations of time series and repeated measures with known parameters."""

import warnings

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from simulations.common import compute_coverage, fit_censored

START_DATE = pd.Timestamp("2001-01-01")
DAY_COUNT = 7_305
AR_VARIANCE_FRACTION = 0.8
SIGMA = 0.7
TRENDS = {
    "none": np.zeros_like,
    "line": lambda years: 0.025 * years,
    "curved": lambda years: 0.6 * np.sin(years / 3.5),
    "wave": lambda years: 0.3 * np.sin(years),
    "wiggly": lambda years: 0.5 * np.sin(2 * years),
}


def simulate_ar_process(rng, times, length):
    """Simulate a unit-variance AR(1) process at sorted `times`; independent if `length` is 0."""
    values = rng.normal(size=len(times))
    for row, correlation in enumerate(np.exp(-np.diff(times) / length) if length else [], 1):
        values[row] = correlation * values[row - 1] + (1 - correlation**2) ** 0.5 * values[row]
    return values


def simulate_series(seed, trend, length, rows=240, noise=None):
    """Simulate 20 years of seasonal samples at random times; `length` is the AR range in days."""
    rng = np.random.default_rng([5, seed])
    days = np.sort(rng.uniform(0, DAY_COUNT, rows))
    data = pd.DataFrame({"date": START_DATE + pd.to_timedelta(days, "D"), "year": days / 365.2425})
    independent_errors = rng.standard_t(noise, rows) if noise else rng.normal(size=rows)
    errors = SIGMA * (
        AR_VARIANCE_FRACTION**0.5 * simulate_ar_process(rng, days, length)
        + (1 - AR_VARIANCE_FRACTION) ** 0.5 * independent_errors
    )
    return data, TRENDS[trend](data["year"]) + 0.5 * np.sin(2 * np.pi * data["year"]) + errors


def evaluate_change(seed, trend, length, censored, prior="smooth", **options):
    """Return the coverage of the change from year 2 to year 18, with and without ar()."""
    data, latent = simulate_series(seed, trend, length, noise=4 if "errors" in options else None)
    terms = "s(year) + s(year, period=1)"
    options = options | {"prior": prior}
    fit = fit_censored(data, latent, censored, f"{terms} + ar(date)", **options)
    independent_fit = fit_censored(data, latent, censored, terms, {"time": False}, **options)
    ar_change, independent_change = (
        x.contrast({"year": 2}, {"year": 18}, kind="latent") for x in (fit, independent_fit)
    )
    truth = np.diff(TRENDS[trend](np.array([2.0, 18.0])))
    band = fit.curves("s(year)")
    ar_parameters = fit.autocorrelation()
    return {
        "change": compute_coverage(ar_change, truth),
        "narrowed": compute_coverage(ar_change, truth, 1.2),
        "without ar": compute_coverage(independent_change, truth),
        "width": (ar_change["upper"] - ar_change["lower"]).item()
        / (independent_change["upper"] - independent_change["lower"]).item(),
        "band": compute_coverage(
            band, TRENDS[trend](band["year"]) - TRENDS[trend](data["year"]).mean()
        ),
        "p < 0.05": fit.test("s(year)")["p"] < 0.05,
        "share held": compute_coverage(ar_parameters.loc[["share"]], AR_VARIANCE_FRACTION)
        if length
        else np.nan,
        "range held": compute_coverage(ar_parameters.loc[["range"]], length) if length else np.nan,
    }


def evaluate_trend_test(seed, time, trend, length, censored, term="s({})", **options):
    """Return the rejections of the trend test in a model without ar().

    `time` is "date", "year" or "x". Neither a name nor a cycle shows that "x" is a time.
    """
    data, latent = simulate_series(seed, trend, length)
    data = data.assign(x=data["year"], phase=data["year"] % 1)
    term = term.format(time)
    season = {"date": 'date, period="year"', "year": "year, period=1", "x": "phase, period=1"}[time]
    fit = fit_censored(data, latent, censored, f"{term} + s({season})", **options)
    test = fit.test(term)
    unadjusted_p = test.get("p_plain", test["p"])
    return {"p < 0.05": test["p"] < 0.05, "plain": unadjusted_p < 0.05}


def evaluate_few_groups(seed, groups, sd, censored, **options):
    """Return the rates for groups of 20 rows and a null between-group effect of `arm`."""
    rng = np.random.default_rng([6, seed])
    g = np.repeat(np.arange(groups), 20)
    data = pd.DataFrame({"g": g, "arm": g % 2, "x": rng.normal(size=len(g))})
    latent = rng.normal(0, sd, groups)[g] + rng.normal(0.5 * data["x"])
    try:
        fit = fit_censored(data, latent, censored, "arm + x + (1 | g)", **options)
    except tg.FitError:  # Under flat priors, an arm with no detected value has no estimate.
        return {"refused": True}
    is_significant = fit.coefficients().loc["arm", "p"] < 0.05
    return {
        "p < 0.05": is_significant,
        "SD held": compute_coverage(fit.scales(), sd),
        "refused": False,
    }


def simulate_visits(seed, patients=80, rows=6, length=0.0, df=None, spread=0.0):
    """Simulate patients with random intercepts (SD 1) and slopes (SD 0.4), correlated at 0.3."""
    rng = np.random.default_rng([7, seed])
    g = np.repeat(np.arange(patients), rows)
    t = np.sort(rng.uniform(-2, 2, (patients, rows))).ravel()
    data = pd.DataFrame({"g": g, "t": t, "arm": g % 2})
    first, second = rng.normal(size=(2, patients))
    errors = rng.standard_t(df, len(g)) if df else rng.normal(size=len(g))
    if length:
        errors = (errors + simulate_ar_process(rng, t + 1e3 * g, length)) / 2**0.5
    effects = first[g] + 0.4 * (0.3 * first + 0.91**0.5 * second)[g] * t
    return data, np.sin(t) + 0.5 * data["arm"] + effects + 0.6 * np.exp(spread * t) * errors


def evaluate_repeated_measures(seed, censored, model="plain", prior="smooth"):
    """Return the coverage of parameters, and of one held-out visit per patient given the rest."""
    simulation_options = {"t": {"df": 4}, "sigma": {"spread": 0.25}, "ar": {"length": 0.7}}
    data, latent = simulate_visits(seed, **simulation_options.get(model, {}))
    options = {"t": {"errors": "student_t"}, "sigma": {"sigma": "t"}}.get(model, {})
    terms = "s(t) + arm + (1 + t | g)" + (" + ar(t, by=g)" if model == "ar" else "")
    is_training = data.index % 6 != np.random.default_rng(seed).integers(6, size=80).repeat(6)
    training = data[is_training].assign(
        y=latent[is_training].clip(np.quantile(latent[is_training], censored))
    )
    fit = fit_censored(training, latent[is_training], censored, terms, prior=prior, **options)
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        predictions = fit.predict(data[~is_training], kind="new", given=training)
        band = fit.curves("s(t)")
    scales = fit.scales()
    return {
        "arm": compute_coverage(fit.coefficients().loc[["arm"]], 0.5),
        "band": compute_coverage(band, np.sin(band["t"]) - np.sin(training["t"]).mean()),
        "intercept SD": compute_coverage(scales.loc[["1|g"]], 1.0),
        "slope SD": compute_coverage(scales.loc[["t|g"]], 0.4),
        "correlation": compute_coverage(scales.loc[["cor(1, t|g)"]], 0.3),
        "new, given": compute_coverage(predictions, latent[~is_training]),
        "a check fails": (fit.checks(seed=seed)["status"] == "problem").any(),
    }
