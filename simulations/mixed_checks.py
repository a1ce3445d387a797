"""Correctly specified mixed models, on which `checks()` should seldom report a problem."""

import numpy as np
import pandas as pd

import bayes_tobitgam as tg


def fit_mixed_model(seed, group_count, group_size, effects, errors="normal", intercept_sd=1.5):
    """Return the fit of the true model to a trial with 70% of its rows left-censored.

    `effects` is "intercept" or "slope"; `errors` is "normal" or "student_t".
    """
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(group_count), group_size)
    week = np.tile(np.arange(group_size), group_count)
    drug = patient % 2
    intercepts, slopes = rng.normal(size=(2, group_count))
    response = 0.5 * drug - 0.2 * week + intercept_sd * intercepts[patient]
    term = "(1 | patient)"
    if effects == "slope":
        response += 0.4 * (0.3 * intercepts + 0.91**0.5 * slopes)[patient] * week
        term = "(1 + week | patient)"
    if errors == "normal":
        response += 0.6 * rng.normal(size=len(week))
    else:
        response += 0.6 * rng.standard_t(4, len(week))
    limit = np.quantile(response, 0.7)
    data = pd.DataFrame({"y": response.clip(limit), "drug": drug, "week": week, "patient": patient})
    return tg.TobitGAM(f"y ~ drug + week + {term}", data, lower=limit, errors=errors).fit()


def detect_false_alarms(seed, **design):
    """Return whether any check, and whether the independence check, reports a problem."""
    is_problem = fit_mixed_model(seed, **design).checks(seed=seed)["status"] == "problem"
    return {"any check": is_problem.any(), "independence": is_problem["independence"]}
