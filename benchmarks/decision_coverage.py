"""The coverage of limits, crossing times, rates and joint comparisons."""

from contextlib import suppress

import pandas as pd

import bayes_tobitgam as tg
from benchmarks.common import print_table
from simulations.decisions import DESIGNS, evaluate_decisions

REPLICATE_COUNT = 100

if __name__ == "__main__":
    rows = []
    for row_count, censored, is_seasonal in DESIGNS:
        runs = []
        for seed in range(REPLICATE_COUNT):
            with suppress(tg.FitError):
                runs.append(evaluate_decisions(seed, row_count, censored, is_seasonal))
        design = {"rows": row_count, "censored": censored, "runs without FitError": len(runs)}
        rows.append(design | pd.DataFrame(runs).mean().to_dict())
    print_table(f"Coverage at the 95% level, in {REPLICATE_COUNT} replicates", rows)
