"""Error rates of simultaneous bands, p-values and checks on a correctly specified model."""

import warnings

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from benchmarks.common import REPLICATES, print_table, run_simulation_grid
from simulations.common import evaluate_default_model


def run_replicate(rows, prior, seed):
    """Return the coverage and rejections for a sine and a null covariate, with 40% censored."""
    rng = np.random.default_rng([rows, seed])
    data = pd.DataFrame({"x": rng.uniform(size=rows), "noise": rng.uniform(size=rows)})
    latent = rng.normal(np.sin(5 * data["x"]), 0.7)
    limit = np.quantile(latent, 0.4)
    data["y"] = latent.clip(limit)
    fit = tg.TobitGAM("y ~ s(x) + s(noise)", data, lower=limit, prior=prior).fit()
    band, null_band = (fit.curves(term, simultaneous=True) for term in ("s(x)", "s(noise)"))
    truth = np.sin(5 * band["x"]) - np.sin(5 * data["x"]).mean()
    return {
        "wave covered": truth.between(band["lower"], band["upper"]).all(),
        "zero covered": ((null_band["lower"] <= 0) & (null_band["upper"] >= 0)).all(),
        "noise p < 0.05": fit.test("s(noise)")["p"] < 0.05,
        "a check fails": (fit.checks(seed=seed)["status"] == "problem").any(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    results = [
        {"prior": prior, "rows": rows}
        | pd.DataFrame(run_replicate(rows, prior, seed) for seed in range(REPLICATES))
        .mean()
        .to_dict()
        for prior in ("flat", "smooth")
        for rows in (100, 500)
    ]
    print_table(f"Proportions of {REPLICATES} replicates", results)
    design = {"curve": ("wave", "bump", "none"), "censored": (0.3, 0.7), "posterior": (False, True)}
    print_table(
        "Coverage with a cross-validated kappa",
        run_simulation_grid(evaluate_default_model, **design),
    )
