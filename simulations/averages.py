"""Simulated river data for the coverage of averages and changes, and the size of tests."""

import warnings

import numpy as np
import pandas as pd
from scipy import optimize, stats

import bayes_tobitgam as tg
from simulations.common import compute_coverage, sample_posterior
from simulations.dependent_rows import simulate_ar_process

SIGMA = 0.6
YEAR_COUNT = 8
DAYS_PER_YEAR = 60  # A short year keeps the simulations fast.
TERMS = "s(t) + s(t, period=1) + log(flow)"


def compute_true_mean(rows):
    """Return the true mean of the log response at `rows`."""
    return (
        0.4 * np.sin(rows["t"] / 2)
        + 0.3 * np.cos(2 * np.pi * rows["t"])
        + 0.4 * np.log(rows["flow"])
    )


def simulate_river(seed, censored, share=0.0, samples=200):
    """Return daily rows with their `true` values, and sampled rows with `y` and `limit`."""
    rng = np.random.default_rng([15, seed])
    year, day = np.divmod(np.arange(YEAR_COUNT * DAYS_PER_YEAR), DAYS_PER_YEAR)
    daily = pd.DataFrame({"year": year, "day": day, "t": year + day / DAYS_PER_YEAR})
    daily["flow"] = np.exp(0.7 * simulate_ar_process(rng, daily["t"], 0.1))
    ar_errors = simulate_ar_process(rng, daily["t"], 0.15)
    errors = share**0.5 * ar_errors + (1 - share) ** 0.5 * rng.normal(size=len(day))
    daily["true"] = np.exp(compute_true_mean(daily) + SIGMA * errors)
    rows = daily.sample(samples, random_state=rng).sort_index()
    limit = rows["true"].quantile(censored)
    return daily, rows.assign(y=rows["true"].clip(limit), limit=limit)


def fit_river(rows, terms=TERMS, prior="smooth", **options):
    """Fit `terms` to the log of `y`, left-censored at the column `limit`."""
    return tg.TobitGAM(
        f"y ~ {terms}", rows, lower="limit", transform="log", prior=prior, **options
    ).fit()


def expand_normalization_grid(daily, column="flow"):
    """Pair each day with every value of `column` observed on that day of the year."""
    return daily.drop(columns=column).merge(daily[["day", column]], on="day")


def compute_pooled_quantile(centers, q, sigma=SIGMA):
    """Return the `q` quantile of an equally weighted mixture of log-normal distributions."""
    return np.exp(optimize.brentq(lambda x: stats.norm.cdf(x, centers, sigma).mean() - q, -20, 20))


@np.errstate(all="ignore")
def evaluate_averages(seed, censored, prior="smooth", posterior=False):
    """Return the coverage of averages, loads, changes and quantiles in one replicate."""
    daily, rows = simulate_river(seed, censored)
    pairs = expand_normalization_grid(daily)
    grid = daily.iloc[5::40]
    mean, pair_means = (np.exp(compute_true_mean(x) + SIGMA**2 / 2) for x in (daily, pairs))
    annual, loads = (
        x.groupby(pairs["year"]).mean() for x in (pair_means, pair_means * pairs["flow"])
    )
    normalization = {"by": "year", "normalize": "flow", "within": "day"}
    effect = (mean / daily["flow"] ** 0.4 * (2**0.4 - 1)).groupby(daily["year"]).mean()
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        fit = fit_river(rows, prior=prior)
        fit = sample_posterior(fit, seed) if posterior else fit
        percent = fit.average(daily, baseline=[0, 1], scale="percent", **normalization)
        curve = fit.contrast({"flow": 1}, {"flow": 2}, over=daily, by="year", simultaneous=True)
        pooled = compute_true_mean(daily).groupby(daily["year"]).apply(compute_pooled_quantile, 0.9)
        return {
            "weighted": compute_coverage(
                fit.average(daily, weights="flow"), np.average(mean, weights=daily["flow"])
            ),
            "normalised": compute_coverage(fit.average(daily, **normalization), annual),
            "load": compute_coverage(
                fit.average(daily, multiply_by="flow", **normalization), loads
            ),
            "difference": compute_coverage(
                fit.average(daily, baseline=0, **normalization)[1:], (annual - annual[0])[1:]
            ),
            "percent": compute_coverage(percent, 100 * (annual / annual[:2].mean() - 1)),
            "whole curve": compute_coverage(curve, effect) == 1,
            "quantile": compute_coverage(
                fit.predict(grid, kind="quantile", q=0.9),
                np.exp(compute_true_mean(grid) + SIGMA * stats.norm.ppf(0.9)),
            ),
            "pooled quantile": compute_coverage(
                fit.average(daily, by="year", kind="quantile", q=0.9), pooled
            ),
        }


def evaluate_conditional_averages(seed, censored):
    """Return the error and coverage of realized annual means and loads under AR errors."""
    daily, rows = simulate_river(seed, censored, share=0.8)
    rates = {}
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        fit = fit_river(rows, f"{TERMS} + ar(t)")
        for name, factor in (("mean", None), ("load", "flow")):
            truth = (daily["true"] * daily.get(factor, 1)).groupby(daily["year"]).mean()
            for label, given in (("given", rows), ("without", None)):
                table = fit.average(daily, by="year", multiply_by=factor, given=given)
                rates[f"{name}: error {label}"] = np.abs(np.log(table["estimate"] / truth)).mean()
                rates[f"{name}: covered {label}"] = compute_coverage(table, truth)
    return rates


def detect_false_positives(seed, censored, groups=False):
    """Return whether each test of a true null hypothesis rejects it at the 5% level."""
    rng = np.random.default_rng([16, seed])
    row_count = 200
    data = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd")).assign(
        g=np.arange(row_count) % 40
    )
    latent = rng.normal(0.5 * (data["a"] + data["b"]) + groups * rng.normal(0, 0.7, 40)[data["g"]])
    limit = np.quantile(latent, censored)
    data["y"] = latent.clip(limit)
    random_term = " + (1 | g)" if groups else ""
    full_fit, reduced_fit = (
        tg.TobitGAM(f"y ~ a + b{extra_terms}{random_term}", data, lower=limit).fit()
        for extra_terms in (" + c + d", "")
    )
    p_positive = full_fit.contrast({"c": 0}, {"c": 1}, kind="observed")["p_positive"].item()
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        single_test = full_fit.test("a = b")
        joint_test = full_fit.test("a + b = 1", "c = d")
    return {
        "a = b": single_test["p"] < 0.05,
        "two equations": joint_test["p"] < 0.05,
        "likelihood ratio": full_fit.test(against=reduced_fit)["p"] < 0.05,
        "p_positive": abs(p_positive - 0.5) > 0.475,
        "an outlier": full_fit.outliers(1)["p_adjusted"].item() < 0.05,
    }


def simulate_changing_limits(seed, censored, steps, skewed=False, rows=300):
    """Simulate flagged non-detects under a detection limit that changes `steps` times.

    If `steps` is None, each row has a random one of four limits.
    """
    rng = np.random.default_rng([17, seed])
    data = pd.DataFrame({"date": pd.date_range("2001", periods=rows, freq="14D")})
    errors = rng.exponential(1.2, rows) ** 1.5 if skewed else rng.normal(size=rows)
    latent = 10 + np.sin(np.arange(rows) / 50) + errors
    if steps is None:
        limit = np.quantile(latent, censored) + rng.choice(rng.normal(0, 0.5, 4), rows)
    else:
        period_index = np.searchsorted(np.sort(rng.uniform(0, rows, steps)), np.arange(rows))
        limit = (np.quantile(latent, censored) + rng.normal(0, 0.5, steps + 1))[period_index]
    return data.assign(y=latent.clip(limit), below=latent <= limit).sample(frac=1, random_state=rng)


def evaluate_changing_limits(seed, censored, steps, skewed=False):
    """Return whether the distribution checks run, and whether they report a problem."""
    data = simulate_changing_limits(seed, censored, steps, skewed)
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        fit = tg.TobitGAM(
            "y ~ s(date)",
            data,
            censored="below",
            codes={True: "left", False: "exact"},
            prior="smooth",
        ).fit()
    status = fit.checks(seed=seed).loc[["censored share", "detected values"], "status"]
    return {"tested": (status != "not tested").all(), "alarm": (status == "problem").any()}
