"""Timings of fit_many on series of 300 rows, against a loop over mgcv's gam."""

import time
import warnings

import numpy as np
import pandas as pd
from joblib.externals.loky import get_reusable_executor

import bayes_tobitgam as tg
from benchmarks.common import FORMULA, QUICK, print_table, run_r, simulate_four_smooths

SERIES_COUNT = 100 if QUICK else 1_000


def measure_wall_time(function):
    """Return the wall time of `function` and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def compare_with_gam(smooths, n_jobs=(1, 2, 2), **options):
    """Time fit_many with one worker, two new workers and two reused workers, against gam."""
    tables = [
        simulate_four_smooths(300, seed).iloc[:, : smooths + 1] for seed in range(SERIES_COUNT)
    ]
    data = pd.concat(tables, keys=range(SERIES_COUNT), names=["series"]).reset_index("series")
    formula = " + ".join(FORMULA.split(" + ")[:smooths])

    def fit_series(workers, rows=data):
        """Fit every series in `rows` with `workers` processes."""
        return tg.fit_many(
            formula, rows, by="series", lower=0, n_jobs=workers, progress=False, **options
        )

    fit_series(1, data[:600])
    get_reusable_executor().shutdown()
    first_predictions = []
    seconds = []
    for workers in n_jobs:
        elapsed, fits = measure_wall_time(lambda workers=workers: fit_series(workers))
        first_predictions.append(fits.predict(data.groupby("series").head(1)))
        seconds.append(elapsed)
        del fits
    peer = run_r("loop", data)
    pd.testing.assert_frame_equal(first_predictions[0], first_predictions[1], check_exact=True)
    assert (
        np.median(
            np.abs(peer["answer"].to_numpy() - first_predictions[0]["estimate"])
            / first_predictions[0]["se"]
        )
        < 1
    )
    serial, cold, warm = seconds
    peer_seconds = peer["seconds"][0]
    return {
        "smooths": smooths,
        "prior": options.get("prior", "flat"),
        "gam": peer_seconds,
        "1 worker": serial,
        "ratio": peer_seconds / serial,
        "2 new workers": cold,
        "cold speedup": serial / cold,
        "2 started workers": warm,
        "warm speedup": serial / warm,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    timings = [
        compare_with_gam(4),
        compare_with_gam(2),
        compare_with_gam(4, prior="smooth", kappa=10),
    ]
    print_table(f"Seconds for {SERIES_COUNT:,} series", timings)
