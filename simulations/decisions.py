"""The coverage of limits, crossing times, rates and joint comparisons, in a declining series."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

import bayes_tobitgam as tg

FIRST_DATE = pd.Timestamp("2010-01-01")
YEAR = pd.Timedelta(days=365.2425)
YEAR_COUNT = 6
SLOPE = -0.3  # Of the logarithm, per year.
SIGMA = 0.6
DEPTH_EFFECTS = {"A": 0.0, "B": 0.3, "C": -0.2}
FUTURE_COUNT = 4
CROSSING_YEAR = 4.5
_AR_SHARE = 0.6
_AR_RANGE = 45 / 365.2425
# Row count, censored proportion, and whether there are a season and autocorrelation.
DESIGNS = [(150, 0.3, True), (150, 0.7, True), (20, 0.3, False), (20, 0.7, False)]


def compute_log_median(data, is_seasonal):
    """Return the true mean of the logarithm in each row."""
    years = ((data["date"] - FIRST_DATE) / YEAR).to_numpy()
    season = 0.5 * np.sin(2 * np.pi * years) if is_seasonal else 0.0
    return SLOPE * years + season + data["depth"].map(DEPTH_EFFECTS).to_numpy()


def fit_series(seed, row_count, censored, is_seasonal):
    """Return the default fit to one series. Its formula omits the autocorrelation."""
    rng = np.random.default_rng([25, seed])
    days = np.sort(rng.choice(365 * YEAR_COUNT, row_count, replace=False))
    data = pd.DataFrame({"date": FIRST_DATE + pd.to_timedelta(days, "D")})
    data["depth"] = rng.permutation(np.resize(list(DEPTH_EFFECTS), row_count))
    correlation = np.eye(row_count)
    if is_seasonal:
        lags = np.abs(days - days[:, None]) / 365.2425
        correlation = _AR_SHARE * np.exp(-lags / _AR_RANGE) + (1 - _AR_SHARE) * correlation
    errors = SIGMA * np.linalg.cholesky(correlation) @ rng.normal(size=row_count)
    values = np.exp(compute_log_median(data, is_seasonal) + errors)
    limit = np.quantile(values, censored)
    data["y"] = np.maximum(values, limit)
    formula = "y ~ date + depth" + (" + s(date, period='year')" if is_seasonal else "")
    return tg.TobitGAM(formula, data, lower=limit, transform="log").fit()


def evaluate_limits(fit, is_seasonal):
    """Return each 95% limit's coverage, averaged over three rows that span the series."""
    years = np.linspace(0.4, YEAR_COUNT - 0.4, 3)
    new = pd.DataFrame({"date": FIRST_DATE + years * YEAR, "depth": [*DEPTH_EFFECTS]})
    log_median = compute_log_median(new, is_seasonal)
    rates = {}
    for side, sign in (("upper", 1), ("lower", -1)):
        for kind in ("mean", "tolerance", "prediction"):
            future_count = FUTURE_COUNT if kind == "prediction" else 1
            table = fit.compute_limit(new, kind=kind, side=side, future_count=future_count)
            with np.errstate(divide="ignore"):
                z = sign * (np.log(table["limit"].to_numpy()) - log_median) / SIGMA
            if kind == "prediction":
                coverage = ndtr(z) ** FUTURE_COUNT
            else:
                coverage = z >= (sign * SIGMA / 2 if kind == "mean" else ndtri(0.95))
            rates[f"{side} {kind}"] = coverage.mean()
    return rates


def evaluate_decisions(seed, row_count, censored, is_seasonal):
    """Return one replicate's coverage of each quantity, and its result for an unreached value."""
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        fit = fit_series(seed, row_count, censored, is_seasonal)
        rates = evaluate_limits(fit, is_seasonal)
        end = FIRST_DATE + 10 * YEAR
        search = {"start": FIRST_DATE, "end": end, "over": {"depth": ["A"]}}
        # The true geometric mean equals the pooled median, and needs no root finding.
        search["kind"] = "geometric_mean" if is_seasonal else "median"
        threshold = np.exp(SLOPE * CROSSING_YEAR)
        crossing = fit.find_crossing("date", threshold, direction="below", **search).iloc[0]
        # The true median starts at 1, and falls.
        unreached = fit.find_crossing("date", 10.0, direction="above", **search).iloc[0]
        rate = fit.estimate_rate("date", at=FIRST_DATE + 3 * YEAR).iloc[0]
        changes = fit.compare_levels("depth", pairs="all", kind="latent")
    true_date = FIRST_DATE + CROSSING_YEAR * YEAR
    is_after_interval = true_date > crossing["upper"]  # False if the bound is missing.
    rates["crossing"] = crossing["lower"] <= true_date and not is_after_interval
    rates["rate"] = rate["lower"] <= 100 * np.expm1(SLOPE) <= rate["upper"]
    pairs = [label.split(" - ") for label in changes.index]
    true_changes = [DEPTH_EFFECTS[after] - DEPTH_EFFECTS[before] for after, before in pairs]
    is_covered = (changes["lower"] <= true_changes) & (changes["upper"] >= true_changes)
    rates["comparisons"] = is_covered.all()
    rates["unreached: p_crossed"] = unreached["p_crossed"]
    rates["unreached: has a date"] = pd.notna(unreached["estimate"])
    return {name: float(value) for name, value in rates.items()}
