"""Shared helpers and coverage simulations. Tests run a few replicates, and `make accuracy` many."""

import warnings

import numpy as np
import pandas as pd

import bayes_tobitgam as tg

CURVES = {
    "none": np.zeros_like,
    "wave": lambda x: np.sin(2 * np.pi * x),
    "bump": lambda x: 1.5 * np.exp(-60 * (x - 0.6) ** 2),
}


def fit_censored(data, latent, censored, terms="s(x)", fit_options=None, **options):
    """Fit `terms` to `latent`, left-censored at its `censored` quantile."""
    limit = np.quantile(latent, censored)
    data = data.assign(y=np.maximum(latent, limit))
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        return tg.TobitGAM(f"y ~ {terms}", data, lower=limit, **options).fit(**fit_options or {})


def compute_coverage(band, truth, narrowed_by=1.0):
    """Return the coverage of `truth` by intervals whose widths are divided by `narrowed_by`."""
    offsets = (band[["lower", "upper"]].sub(band["estimate"], axis=0) / narrowed_by).T.to_numpy()
    errors = truth - band["estimate"]
    return ((offsets[0] <= errors) & (errors <= offsets[1])).mean()


def compute_curve_coverage(result, curve, data, narrowed_by=1.0):
    """Return the pointwise coverage of the centered `curve` by the band of s(x)."""
    band = result.curves("s(x)")
    center = np.average(curve(data["x"]), weights=data.get("weight"))
    return compute_coverage(band, curve(band["x"]) - center, narrowed_by)


def sample_posterior(fit, seed):
    """Sample one chain of 500 draws, with package warnings suppressed."""
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        return fit.sample(500, chains=1, seed=seed, progress=False)


def evaluate_default_model(seed, curve, censored, posterior=False):
    """Return the coverage of the default model, whose kappa is cross-validated."""
    rng = np.random.default_rng([1, seed])
    curve = CURVES[curve]
    data = pd.DataFrame({"x": rng.uniform(size=300)})
    fit = fit_censored(data, rng.normal(curve(data["x"]), 0.5), censored)
    result = sample_posterior(fit, seed) if posterior else fit
    grid = data.sort_values("x").iloc[::10]
    change = result.contrast({"x": 0.1}, {"x": 0.5})
    return {
        "band": compute_curve_coverage(result, curve, data),
        "narrowed": compute_curve_coverage(result, curve, data, 1.2),
        "predictions": compute_coverage(result.predict(grid), curve(grid["x"])),
        "contrast": compute_coverage(change, np.diff(curve(np.array([0.1, 0.5])))),
    }


def simulate_clusters(seed, count, stretches, share):
    """Simulate `count` clusters that account for the fraction `share` of the noise variance."""
    rng = np.random.default_rng([2, count, seed])
    cluster = np.repeat(np.arange(count), 12 if count < 100 else 5)
    x = np.linspace(0, 1, len(cluster)) if stretches else rng.uniform(size=len(cluster))
    cluster_effect = rng.normal(size=count)[cluster]
    if not stretches:
        # Each cluster has a random curve with constant variance in x. Under censoring,
        # heteroscedasticity would be a true effect of x.
        sine_weight = rng.normal(size=count)[cluster]
        cluster_effect = cluster_effect * np.cos(np.pi * x) + sine_weight * np.sin(np.pi * x)
    noise = share**0.5 * cluster_effect + (1 - share) ** 0.5 * rng.normal(size=len(x))
    return pd.DataFrame({"x": x, "z": rng.uniform(size=len(x)), "cluster": cluster, "noise": noise})


def evaluate_clustered_fit(seed, count, stretches, share, censored, posterior=False, **options):
    """Return the rejection and coverage rates of one cluster-robust replicate."""
    data = simulate_clusters(seed, count, stretches, share)
    return _compute_curve_rates(
        data, censored, {"cluster": "cluster"}, options, seed if posterior else None
    )


def evaluate_survey_fit(seed, count, censored, **options):
    """Return the rates under informative sampling, where an unweighted fit is biased."""
    rng = np.random.default_rng([3, seed])
    x = rng.uniform(size=3000)
    noise, design_variable = rng.normal(size=(2, 3000))
    inclusion_probability = 0.1 + 0.2 * (noise * (2 * x - 1) + design_variable > 0.5)
    data = pd.DataFrame({"x": x, "noise": noise, "weight": 1_000 / inclusion_probability})
    data = data[rng.uniform(size=3000) < inclusion_probability].reset_index(drop=True)
    fit_options = {"cluster": data.index % count} if count else {"robust": True}
    return _compute_curve_rates(data, censored, fit_options, options | {"weights": "weight"})


def _compute_curve_rates(data, censored, fit_options, options, sampler_seed=None):
    """Return the rejection and coverage rates of s(x) for a null curve and a sine."""
    rates = {}
    for name in ("none", "wave"):
        latent = CURVES[name](data["x"]) + data["noise"]
        fit = fit_censored(data, latent, censored, fit_options=fit_options, **options)
        result = fit if sampler_seed is None else sample_posterior(fit, sampler_seed)
        rates[f"{name}: p < 0.05"] = result.test("s(x)")["p"] < 0.05
        rates[f"{name}: covered"] = compute_curve_coverage(result, CURVES[name], data)
        rates[f"{name}: narrowed"] = compute_curve_coverage(result, CURVES[name], data, 1.2)
    return rates


def evaluate_surface_tests(seed, prior, censored, cluster=None):
    """Return the rejections of tests on te(x, z), with no effect or with an effect of `z` only."""
    data = simulate_clusters(seed, 20, True, 0.5 if cluster else 0.0)
    options = {"prior": prior, "fit_options": {"cluster": cluster}}
    null_fit = fit_censored(data, data["noise"], censored, "te(x, z)", **options)
    fit = fit_censored(data, data["noise"] + 3 * data["z"] ** 2, censored, "te(x, z)", **options)
    tests = {"flat surface": null_fit.test("te(x, z)"), "x": fit.test("x"), "z": fit.test("z")}
    assert np.isfinite([test["p"] for test in tests.values()]).all()
    return {f"{name}: p < 0.05": test["p"] < 0.05 for name, test in tests.items()}


def compute_mean_rates(rates, replicates, **setting):
    """Return the mean of `rates(seed, **setting)` over `replicates` seeds."""
    return pd.DataFrame(rates(seed, **setting) for seed in range(replicates)).mean()
