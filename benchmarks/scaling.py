"""Time and peak memory by the number of rows and groups, each case in a separate process."""

import resource
import sys

import numpy as np
from scipy.signal import lfilter

import bayes_tobitgam as tg
from benchmarks.common import (
    FORMULA,
    QUICK,
    measure_cpu_time,
    print_table,
    run_in_new_process,
    simulate_four_smooths,
)

FITS = {
    "kappa = 10": {"kappa": 10},
    "cross-validated": {},
    "smoothing prior, kappa = 10": {"prior": "smooth", "kappa": 10},
    "smoothing prior, kappa = 20": {"prior": "smooth"},
    "sigma=, kappa = 10": {"prior": "smooth", "kappa": 10, "sigma": "s(x1)"},
    "Student-t, kappa = 10": {"kappa": 10, "errors": "student_t"},
}
MIXED_TERMS = {
    "an intercept, 5 rows a group": "(1 | group)",
    "a slope, 5 rows a group": "(1 + x1 | group)",
    "one long series": "ar(time)",
    "series of 100 rows": "ar(time, by=site)",
}
FITS |= {name: {"prior": "smooth", "kappa": 10} for name in MIXED_TERMS}


def get_peak_megabytes():
    """Return the peak resident memory of the process, including libraries and input data."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure_fit(name, rows):
    """Return the CPU seconds and peak memory to fit the case `name`."""
    data = simulate_four_smooths(rows)
    formula = FORMULA
    if name in MIXED_TERMS:
        data = simulate_four_smooths(rows, censored=0.0)
        formula = f"{FORMULA} + {MIXED_TERMS[name]}"
        row = np.arange(rows)
        noise = np.random.default_rng(2).normal(0, 0.5, (2, rows))
        data = data.assign(time=row, group=row // 5, site=row // 100)
        if "ar(" in MIXED_TERMS[name]:
            data["y"] += lfilter([0.6], [1, -0.8], noise[0])
        else:
            data["y"] += noise[0, row // 5] + noise[1, row // 5] * data["x1"]
        data["y"] = (data["y"] - data["y"].quantile(0.3)).clip(0)

    def fit_model():
        """Fit the model and discard the result."""
        tg.TobitGAM(formula, data, lower=0, **FITS[name]).fit()

    return measure_cpu_time(fit_model, budget=1.0, min_repeats=1)[0], get_peak_megabytes()


def measure_prediction(kind, rows):
    """Return the CPU seconds and peak memory to predict `kind` from 4,000 draws."""
    posterior = (
        tg.TobitGAM(FORMULA, simulate_four_smooths(1_000), lower=0, kappa=10)
        .fit()
        .sample(progress=False)
    )
    new_data = simulate_four_smooths(rows).clip(0.01, 0.99)
    return measure_cpu_time(lambda: posterior.predict(new_data, kind=kind), min_repeats=0)[
        0
    ], get_peak_megabytes()


def measure_scaling(measure, case, sizes):
    """Run `measure` at each of `sizes`; return the times, their largest ratio and peak memory."""
    run_in_new_process(measure, case, 1_000)  # Excludes compilation from the peak.
    seconds, peaks = np.transpose([run_in_new_process(measure, case, rows)[1] for rows in sizes])
    times = {f"{rows:,} rows": duration for rows, duration in zip(sizes, seconds, strict=True)}
    return {
        "case": case,
        **times,
        "largest ratio": max(seconds[1:] / seconds[:-1]),
        "MB": peaks[-1],
    }


if __name__ == "__main__":
    sizes = (1_000, 10_000) if QUICK else (10_000, 100_000, 1_000_000)
    print_table(
        "A fit: CPU seconds and peak memory",
        [measure_scaling(measure_fit, name, sizes) for name in FITS],
    )
    sizes = (1_000, 10_000) if QUICK else (10_000, 100_000)
    kinds = ("mean", "observed", "new")
    print_table(
        "Predictions from 4,000 draws",
        [measure_scaling(measure_prediction, kind, sizes) for kind in kinds],
    )
