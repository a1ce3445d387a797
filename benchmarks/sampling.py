"""NUTS against brms, and against a reference PyMC model on nutpie, excluding compilation."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
from arviz_base import convert_to_datatree
from arviz_stats.base import array_stats

import bayes_tobitgam as tg
from benchmarks.common import (
    BENCHMARK_DIRECTORY,
    FORMULA,
    PEERS,
    QUICK,
    print_table,
    run_command,
    simulate_four_smooths,
)

BRMS_TERMS = " + ".join(f"s(x{j}, k = 10)" for j in range(1, 5))


def build_flat_reference(fit, data):
    """Build a standard PyMC model with flat priors on the same design matrix."""
    x = fit.to_pymc()["x"].get_value()
    with pm.Model() as model:
        coefficients = pm.Flat("coefficients", shape=x.shape[1])
        sigma = pm.Deterministic("sigma", pm.math.exp(pm.Flat("log_sigma")))
        latent = pm.Normal.dist(pm.math.dot(x, coefficients), sigma)
        pm.Censored("y", latent, lower=0, upper=None, observed=data["y"].to_numpy())
    return model


def build_smooth_reference(fit, data):
    """Build a non-centered model with one linear and 8 penalized columns per smooth."""
    x = fit.to_pymc()["x"].get_value()
    response_sd = data["y"].std()
    blocks = x[:, 1:].reshape(len(x), 4, 9)
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, 3 * response_sd)
        mean += pm.math.dot(blocks[:, :, 0], pm.Normal("slopes", 0, 3 * response_sd, shape=4))
        tau = pm.HalfStudentT("tau", nu=3, sigma=response_sd, shape=4)
        penalized = pm.Deterministic("penalized", tau[:, None] * pm.Normal("z", shape=(4, 8)))
        mean += pm.math.dot(blocks[:, :, 1:].reshape(len(x), -1), penalized.ravel())
        latent = pm.Normal.dist(mean, pm.HalfNormal("sigma", 3 * response_sd))
        pm.Censored("y", latent, lower=0, upper=None, observed=data["y"].to_numpy())
    return model


def time_sampler(run_sampler):
    """Return the CPU seconds of `run_sampler`, including tuning, and each variable's draws."""
    start = time.process_time()
    trace = run_sampler()
    seconds = time.process_time() - start
    tree = trace.to_arviz() if isinstance(trace, tg.Posterior) else convert_to_datatree(trace)
    return seconds, {name: draws.to_numpy() for name, draws in tree["posterior"].items()}


def sample_reference(fit, data, chains):
    """Sample the reference PyMC model with nutpie."""
    model = (build_smooth_reference if len(fit.scales()) else build_flat_reference)(fit, data)
    compiled = nutpie.compile_pymc_model(model)
    options = {"progress_bar": False, "cores": 1}
    return time_sampler(lambda: nutpie.sample(compiled, chains=chains, seed=1, **options))


def sample_brms(fit, data, chains, terms=BRMS_TERMS):
    """Sample the Stan program that brms generates, on CmdStan with the brms defaults."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data.to_csv(directory / "data.csv", index=False)
        run_command(*PEERS, "Rscript", BENCHMARK_DIRECTORY / "brms.R", directory, terms)
        run_command(*PEERS, "cmdstan_model", directory / "model.stan")
        start = os.times().children_user
        settings = "sample", "data", "file=data.json", "random", "seed=1", "output"
        for chain in range(1, chains + 1):
            run_command(
                directory / "model",
                f"id={chain}",
                *settings,
                f"file=chain{chain}.csv",
                cwd=directory,
            )
        seconds = os.times().children_user - start
        tables = [pd.read_csv(path, comment="#") for path in sorted(directory.glob("chain*.csv"))]
    names = [name for name in tables[0] if not name.endswith("__") and name != "lprior"]
    return seconds, {name: np.array([table[name] for table in tables]) for name in names}


def compute_ess_per_second(seconds, draws):
    """Return the smallest bulk ESS per CPU second."""
    varying = (values for values in draws.values() if np.ptp(values) > 1e-9)
    ess = [array_stats.ess(values, chain_axis=0, draw_axis=1) for values in varying]
    return min(map(np.min, ess)) / seconds


def compare_sampling(peer, prior, rows):
    """Return the ESS per CPU second of this package and of `peer`."""
    data = simulate_four_smooths(rows)
    fit = tg.TobitGAM(FORMULA, data, lower=0, kappa=10, prior=prior).fit()
    fit.sample(progress=False)
    package_run = time_sampler(lambda: fit.sample(seed=1, progress=False, cores=1))
    # At 10,000 rows, the peers take minutes for each chain.
    peer_run = peer(fit, data, chains=1 if QUICK or rows >= 10_000 else 4)
    sigma = package_run[1]["sigma"]
    package_rate = compute_ess_per_second(*package_run)
    peer_rate = compute_ess_per_second(*peer_run)
    np.testing.assert_allclose(peer_run[1]["sigma"].mean(), sigma.mean(), atol=0.3 * sigma.std())
    case = {"peer": peer.__name__, "prior": prior, "rows": rows}
    return case | {
        "package": package_rate,
        "baseline": peer_rate,
        "ratio": package_rate / peer_rate,
    }


if __name__ == "__main__":
    cases = [
        (sample_brms, "smooth", 1_000),
        (sample_reference, "smooth", 1_000),
        (sample_reference, "flat", 1_000),
    ]
    cases += [] if QUICK else [(sample_brms, "smooth", 10_000), (sample_reference, "flat", 10_000)]
    print_table("Smallest bulk ESS per CPU second", [compare_sampling(*case) for case in cases])
