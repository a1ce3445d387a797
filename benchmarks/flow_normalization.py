"""Timings of flow-normalized annual means from a river's samples and 32 years of daily flows."""

import resource
import time
import warnings

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from benchmarks.common import QUICK, measure_cpu_time, print_table, run_in_new_process
from simulations.dependent_rows import simulate_ar_process

FORMULA = """y ~ s(date) + s(date, period="year") + s(log(flow)) + ti(date, log(flow))
    + ti(date, date, period=(None, "year")) + ti(log(flow), date, period=(None, "year"))
    + ar(date)"""
MODEL = {"lower": 0.4, "transform": "log", "prior": "smooth"}
NORMALIZATION = {"by": "year", "normalize": "flow", "within": "day"}


def simulate_daily_flows(seed, years, samples):
    """Return daily flows for `years` years, and `samples` rows with a censored response."""
    rng = np.random.default_rng(seed)
    dates = pd.date_range("1990-01-01", f"{1989 + years}-12-31")
    days = np.arange(len(dates))
    season = np.cos(days / 58.13)
    flow_anomaly = simulate_ar_process(rng, days, 10)
    daily = pd.DataFrame({"date": dates, "year": dates.year, "day": dates.day_of_year})
    daily["flow"] = np.exp(2 + season / 2 + flow_anomaly)
    rows = np.sort(rng.choice(days, samples, replace=False))
    mean = np.sin(days / 3_000) / 2 + season / 3 - flow_anomaly * (0.2 + days / 60_000)
    errors = 0.3 * simulate_ar_process(rng, rows, 30) + rng.normal(0, 0.3, samples)
    return daily, daily.iloc[rows].assign(y=np.exp(mean[rows] + errors).clip(0.4))


def time_annual_means(sampled):
    """Return the CPU seconds to fit and to average, and the peak memory in MB."""
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    daily, samples = simulate_daily_flows(0, 32, 600)
    fit_seconds, result = measure_cpu_time(tg.TobitGAM(FORMULA, samples, **MODEL).fit)
    if sampled:
        result.sample(10, tune=1, chains=1, progress=False)
        start = time.process_time()
        result = result.sample(progress=False)
        fit_seconds += time.process_time() - start
    average_seconds, _ = measure_cpu_time(
        lambda: result.average(daily, **NORMALIZATION), min_repeats=1
    )
    return fit_seconds, average_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def time_network(count):
    """Time the fits and trends of `count` series, each with 300 samples over ten years."""
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    daily, samples = (
        pd.concat(tables, keys=range(count), names=["site"]).reset_index("site")
        for tables in zip(
            *(simulate_daily_flows(seed, 10, 300) for seed in range(count)), strict=True
        )
    )
    formula = FORMULA.split(" + ti")[0] + " + ar(date)"
    start = time.process_time()
    fits = tg.fit_many(formula, samples, by="site", progress=False, **MODEL)
    fit_seconds = time.process_time() - start
    assert len(fits.average(daily, baseline=1990, scale="percent", **NORMALIZATION)) == 10 * count
    return {
        "series": count,
        "fitting": fit_seconds,
        "trends": time.process_time() - start - fit_seconds,
    }


if __name__ == "__main__":
    run_in_new_process(time_annual_means, True)  # Excludes compilation from the peak.
    names = "fit", "average", "peak MB"
    measurements = {
        sampled: run_in_new_process(time_annual_means, sampled)[1] for sampled in (False, True)
    }
    print_table(
        "CPU seconds",
        [
            {"sampled": sampled} | dict(zip(names, values, strict=True))
            for sampled, values in measurements.items()
        ],
    )
    print_table("CPU seconds for a trend at each site", [time_network(100 if QUICK else 1_000)])
