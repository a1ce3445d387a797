"""Fit time and time per effective draw of each error distribution, relative to normal errors."""

import time
import warnings
from functools import partial

import bayes_tobitgam as tg
from benchmarks.common import FORMULA, QUICK, measure_cpu_time, print_table, simulate_four_smooths

TERMS = FORMULA.split("~")[1]
DISTRIBUTIONS = {name: {"errors": name} for name in ("normal", "logistic", "student_t", "mixture")}
MODELS = DISTRIBUTIONS | {"hurdle": {"hurdle": TERMS}}


def compute_time_ratios(seconds, **setting):
    """Return the time with normal errors, and every other time as a ratio to it."""
    return (
        setting
        | {"normal, ms": 1e3 * seconds["normal"]}
        | {name: duration / seconds["normal"] for name, duration in list(seconds.items())[1:]}
    )


def time_fits(rows, model, formula=FORMULA, models=MODELS, **options):
    """Return the relative CPU time to fit each of `models`."""
    data = simulate_four_smooths(rows).assign(
        row=range(rows), group=lambda table: table["row"] // 5
    )
    build = partial(tg.TobitGAM, formula, data, lower=0, **options)
    seconds = {
        name: measure_cpu_time(
            lambda model_options=model_options: build(**model_options).fit(), 0.3, 1
        )[0]
        for name, model_options in models.items()
    }
    return compute_time_ratios(seconds, model=model, rows=rows)


def time_sampling(rows, prior):
    """Return the relative CPU time per effective draw of each model."""
    seconds = {}
    data = simulate_four_smooths(rows)
    for name, model_options in MODELS.items():
        fit = tg.TobitGAM(FORMULA, data, lower=0, kappa=10, prior=prior, **model_options).fit()
        fit.sample(10, tune=1, chains=1, progress=False)
        start = time.process_time()
        table = fit.sample(chains=2, cores=1, progress=False).diagnostics().table
        seconds[name] = (time.process_time() - start) / table["ess_bulk"].min()
    return compute_time_ratios(seconds, prior=prior, rows=rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    timings = []
    smooth = {"prior": "smooth", "kappa": 10}
    for rows in (1_000,) if QUICK else (1_000, 10_000):
        timings += [time_fits(rows, "fixed kappa", kappa=10), time_fits(rows, "cross-validated")]
        timings += [time_fits(rows, "smoothing prior", **smooth)]
        timings += [
            time_fits(rows, x, f"{FORMULA} + {x}", DISTRIBUTIONS, **smooth)
            for x in ("re(group)", "ar(row)")
        ]
    print_table("Fit time relative to normal errors", timings)
    print_table(
        "Relative time per effective draw",
        [time_sampling(1_000, prior) for prior in ("smooth", "flat")],
    )
