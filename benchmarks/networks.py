"""The coverage and the false discovery rate of the trends in a network's report."""

import pandas as pd

from benchmarks.common import print_table
from simulations.common import compute_mean_rates
from simulations.networks import evaluate_network

REPLICATE_COUNT = 20  # Networks of 20 wells each.
FURTHER_SEEDS = range(REPLICATE_COUNT, REPLICATE_COUNT + 100)
TERMS = ("date", "s(date)", "date + (1 + date | well)")

if __name__ == "__main__":
    rows = [
        {"terms": terms, "censored": censored}
        | compute_mean_rates(
            evaluate_network, REPLICATE_COUNT, terms=terms, censored=censored
        ).to_dict()
        for terms in TERMS
        for censored in (0.3, 0.7)
    ]
    print_table("Networks of 20 wells with 20 samples each, of which 4 have a trend", rows)
    runs = pd.DataFrame(evaluate_network(seed, "date", 0.3) for seed in FURTHER_SEEDS)
    print_table("Further networks of the first cell", runs.agg(["mean", "sem"]).reset_index())
