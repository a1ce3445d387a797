"""Simulation-based calibration: draw parameters from the prior and rank them in the posterior.

Every prior that would take its scale from the response is fixed in advance. The smooths are cyclic,
since the prior of a smooth's linear part would depend on the response too.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import bayes_tobitgam as tg

THINNED_DRAW_COUNT = 49
THINNING_STRIDE = 10
RANKED_VARIABLES = ("sigma", "tau", "beta", "theta", "u", "correlation", "df", "share", "range")


@dataclass(frozen=True)
class CalibrationModel:
    """A model, with the size and the censoring limit of its simulated data."""

    formula: str
    priors: tg.Priors
    row_count: int
    limit: float
    errors: str = "normal"


MODELS = {
    "random intercept": CalibrationModel(
        "y ~ s(x, period=1, kappa=6) + z + re(group)",
        tg.Priors(
            sigma=0.5, smooth=1.0, random=0.5, coefficients={"Intercept": (0, 0.5), "z": (0, 1)}
        ),
        row_count=60,
        limit=-0.3,
    ),
    "Student-t": CalibrationModel(
        "y ~ s(x, period=1, kappa=5) + z",
        tg.Priors(
            sigma=pm.Gamma.dist(4, 6),
            smooth=pm.Exponential.dist(2),
            coefficients={"Intercept": (0, 0.3), "z": pm.StudentT.dist(3, sigma=0.4)},
            df=pm.Gamma.dist(2, 0.2),
        ),
        row_count=20,
        limit=0.55,
        errors="student_t",
    ),
    "random slope": CalibrationModel(
        "y ~ z + (1 + z | group)",
        tg.Priors(
            sigma=pm.LogNormal.dist(-0.7, 0.3),
            random={"1|group": pm.InverseGamma.dist(4, 1.5), "z|group": pm.Exponential.dist(3)},
            coefficients={"Intercept": (0, 0.5), "z": (0, 0.5)},
            correlation=3,
        ),
        row_count=36,
        limit=-0.3,
    ),
    "ar": CalibrationModel(
        "y ~ z + ar(step)",
        tg.Priors(
            sigma=pm.HalfStudentT.dist(5, 0.7),
            coefficients={"Intercept": (0, 0.3), "z": (0, 0.5)},
            share=pm.Beta.dist(2, 2),
        ),
        row_count=40,
        limit=0.4,
    ),
}


def simulate_covariates(row_count, rng):
    """Return the covariates of every model, with a placeholder response."""
    data = pd.DataFrame({"x": rng.uniform(size=row_count), "z": rng.normal(size=row_count)})
    step = np.arange(row_count)
    return data.assign(group=step % 6, step=step, y=rng.normal(size=row_count))


def simulate_ranks(replicates, seed=0, model_name="random intercept"):
    """Return a row per replicate with the rank of each true value among the thinned draws.

    A replicate whose data cannot be fitted has no row. Selecting on the data alone leaves the ranks
    uniform. The table's `attrs` have the mean censored proportion and the divergence rate.
    """
    model = MODELS[model_name]
    data = simulate_covariates(model.row_count, np.random.default_rng(seed))
    options = {"prior": model.priors, "errors": model.errors}
    uncensored = tg.TobitGAM(model.formula, data, lower=-np.inf, **options)
    prior = uncensored.prior_predictive(replicates, seed=seed).isel(chain=0, missing_dims="ignore")
    rank_rows = []
    run_statistics = []
    for index in range(replicates):
        data["y"] = prior["prior_predictive"]["y"][index].to_numpy().clip(model.limit)
        # The chains are deliberately short.
        with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
            try:
                censored = tg.TobitGAM(model.formula, data, lower=model.limit, **options)
                fit = censored.fit(model_averaging=False)
            except (tg.DataError, tg.FitError):
                continue
            draw_count = THINNING_STRIDE * THINNED_DRAW_COUNT
            tree = fit.sample(draw_count, chains=1, seed=index, progress=False).to_arviz()
        ranks = {}
        for name in RANKED_VARIABLES:
            if name in tree["posterior"]:
                draws = tree["posterior"][name].to_numpy()[0, ::THINNING_STRIDE]
                is_below = draws < prior["prior"][name].to_numpy()[index]
                ranks |= {f"{name}[{i}]": rank for i, rank in enumerate(is_below.sum(axis=0).flat)}
        rank_rows.append(ranks)
        divergence_rate = float(tree["sample_stats"]["diverging"].mean())
        run_statistics.append([(data["y"] == model.limit).mean(), divergence_rate])
    table = pd.DataFrame(rank_rows)
    table.attrs = dict(zip(["censored", "divergent"], np.mean(run_statistics, axis=0), strict=True))
    return table


def compute_uniformity_p_values(table, bins):
    """Return the chi-squared p-value for the uniformity of each parameter's ranks."""
    counts = table.apply(
        lambda column: np.bincount(column * bins // (THINNED_DRAW_COUNT + 1), minlength=bins)
    )
    return counts.apply(lambda column: stats.chisquare(column).pvalue)
