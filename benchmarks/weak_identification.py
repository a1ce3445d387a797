"""How often prior="auto" switches to the smoothing prior, and how often it is 10 sigma off."""

import pandas as pd

from benchmarks.common import print_table
from simulations.weak_identification import DESIGNS, evaluate_auto_prior

REPLICATE_COUNT = 100

if __name__ == "__main__":
    rows = []
    for row_count, censored in DESIGNS:
        runs = pd.DataFrame(
            evaluate_auto_prior(seed, row_count, censored) for seed in range(REPLICATE_COUNT)
        )
        max_error = runs.pop("default's error").max()
        design = {"rows": row_count, "censored": censored}
        rows.append(design | runs.sum().to_dict() | {"default's largest error": max_error})
    print_table(f"Counts in {REPLICATE_COUNT} replicates, and errors in units of sigma", rows)
