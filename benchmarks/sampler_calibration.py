"""Simulation-based calibration of NUTS. Arguments select models, and by default all are run."""

import sys

from simulations.sampler_calibration import compute_uniformity_p_values, simulate_ranks

REPLICATE_COUNTS = {"random intercept": 1000, "Student-t": 500, "random slope": 500, "ar": 500}

if __name__ == "__main__":
    for name in sys.argv[1:] or REPLICATE_COUNTS:
        ranks = simulate_ranks(REPLICATE_COUNTS[name], seed=2, model_name=name)
        print(
            f"{name}: {len(ranks)} replicates fitted, {ranks.attrs['censored']:.0%} censored, "
            f"{ranks.attrs['divergent']:.3%} of transitions divergent. P-values of uniform ranks:"
        )
        print(compute_uniformity_p_values(ranks, bins=10).round(3).to_string(), flush=True)
