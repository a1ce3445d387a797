"""Fit times against survreg, mgcv and hea, from a DataFrame to a result."""

from functools import partial

import numpy as np
import polars
from hea import family, models

import bayes_tobitgam as tg
from benchmarks.common import (
    FORMULA,
    QUICK,
    measure_cpu_time,
    print_table,
    run_r,
    simulate_four_smooths,
)

SIZES = (1_000, 10_000) if QUICK else (1_000, 10_000, 100_000, 1_000_000)
MAX_GAM_ROWS = 100_000  # Above this, gam takes many minutes.


def compare_with_survreg(rows, kappa):
    """Check that the log-likelihoods match survreg's, and return both CPU times."""
    data = simulate_four_smooths(rows)
    package_seconds, fit = measure_cpu_time(
        lambda: tg.TobitGAM(FORMULA, data, lower=0, kappa=kappa).fit()
    )
    if fit.cv is None:
        task = f"kappa = {kappa}"
        actual = fit.log_likelihood
        peer = run_r("fixed", data, kappa)
    else:
        task = "cross-validated"
        actual = fit.cv["score"]
        peer = run_r("cv", data.assign(fold=fit.folds), *fit.cv.index)
    np.testing.assert_allclose(actual, peer["answer"], rtol=1e-6)
    peer_seconds = peer["seconds"][0]
    return {
        "task": task,
        "rows": rows,
        "package": package_seconds,
        "survreg": peer_seconds,
        "ratio": peer_seconds / package_seconds,
    }


def time_hea(name, data):
    """Return the CPU time and first 100 linear predictors of hea's fitter `name`."""
    table = polars.from_pandas(data.assign(end=np.where(data["y"] > 0, data["y"], -np.inf)))
    formula = "cbind(y, end) ~ " + " + ".join(f"s(x{j}, k=10, bs='cr')" for j in range(1, 5))
    options = {"method": "REML"} if name == "gam" else {"discrete": True}
    seconds, fit = measure_cpu_time(
        lambda: getattr(models, name)(formula, table, family=family.cnorm(), **options),
        min_repeats=0,
    )
    return seconds, np.asarray(fit.linear_predictors)[:100]


def time_mgcv(name, data):
    """Return the CPU time and first 100 linear predictors of mgcv's fitter `name`."""
    peer = run_r(name, data)
    return peer["seconds"][0], peer["answer"]


def compare_with_mgcv(rows):
    """Return CPU times against mgcv and hea, which use their fastest basis of the same size."""
    # A discrete bam fails on a censored response with over 10,000 distinct values.
    data = simulate_four_smooths(rows).round({"y": 3})
    model = partial(tg.TobitGAM, FORMULA, data, lower=0, kappa=10, prior="smooth")
    package_seconds, fit = measure_cpu_time(lambda: model().fit())
    predictions = fit.predict(data.head(100))
    peer_seconds = {}
    for label, peer in (("mgcv", time_mgcv), ("hea", time_hea)):
        for name in ("gam", "bam")[rows > MAX_GAM_ROWS :]:
            peer_seconds[f"{label} {name}"], expected = peer(name, data)
            # The two bases differ slightly, which is detectable with many rows.
            assert (
                (expected - predictions["estimate"]).abs() - predictions["se"]
            ).mean() < 0.02 * fit.sigma
    return {
        "rows": rows,
        "package": package_seconds,
        **peer_seconds,
        "ratio": min(peer_seconds.values()) / package_seconds,
    }


if __name__ == "__main__":
    print_table("CPU seconds with the smoothing prior", [compare_with_mgcv(rows) for rows in SIZES])
    for kappa in (10, None):
        print_table(
            "CPU seconds under flat priors", [compare_with_survreg(rows, kappa) for rows in SIZES]
        )
