"""The coverage, size and power of a linear trend, by the number of detected values."""

import pandas as pd

from benchmarks.common import print_table
from simulations.few_detections import evaluate_sparse_trend

REPLICATE_COUNT = 1_500
CHANGES = (0, 3)  # Over the series, in units of sigma.
MAX_DETECTED = 8  # Series with more detections are counted with these.

if __name__ == "__main__":
    runs = pd.DataFrame(
        evaluate_sparse_trend(seed, change) for change in CHANGES for seed in range(REPLICATE_COUNT)
    )
    runs["detected"] = runs["detected"].clip(upper=MAX_DETECTED)
    groups = runs[runs["detected"] > 0].groupby(["change", "detected"])
    rates = groups.mean().assign(width=groups["width"].median(), runs=groups.size())
    print_table(
        "A linear trend by detections, with the median width in sigmas", rates.reset_index()
    )
