"""Coverage of a ratio and of R², and the rate of a posterior's findings, with a known truth."""

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from bayes_tobitgam.reporting.findings import compute_findings

SLOPES = np.array([1.0, 0.5])
SIGMA = 0.7


def simulate_rows(row_count, censored_fraction, seed):
    """Return rows in which `x` and `z` have linear effects, and the others have none."""
    rng = np.random.default_rng([seed, row_count])
    data = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["x", "z"])
    data["eta"] = data.to_numpy() @ SLOPES
    data["phase"] = rng.uniform(size=row_count)
    data["site"] = rng.permutation(np.resize(list("ABCD"), row_count))
    latent = rng.normal(data["eta"], SIGMA)
    limit = np.quantile(latent, censored_fraction)
    return data.assign(y=latent.clip(limit), limit=limit)


def measure_coverage(row_count, censored_fraction, seed):
    """Return whether a fit's 95% intervals cover the slopes' ratio, an effect size and R²."""
    data = simulate_rows(row_count, censored_fraction, seed)
    fit = tg.TobitGAM("y ~ x + z", data, lower="limit").fit(time=False)
    table = pd.concat([fit.test_hypothesis(["z / x", "x / sigma"]), fit.compute_r2()])
    eta_variance = data["eta"].var(ddof=0)
    truth = [SLOPES[1] / SLOPES[0], SLOPES[0] / SIGMA, eta_variance / (eta_variance + SIGMA**2)]
    return (table["lower"] <= truth) & (table["upper"] >= truth)


def measure_findings(row_count, censored_fraction, seed):
    """Return whether a posterior's report has a clear finding, by subject."""
    data = simulate_rows(row_count, censored_fraction, seed)
    formula = "y ~ x + z + site + s(phase, period=1)"
    fit = tg.TobitGAM(formula, data, lower="limit", prior="smooth", kappa=8).fit(time=False)
    posterior = fit.sample(500, chains=2, seed=seed, progress=False)
    findings = compute_findings(posterior._state)
    return pd.Series({finding.subject: finding.status == "clear" for finding in findings})
