"""How often checks() reports a problem on a correct mixed model with 70% of its rows censored."""

import pandas as pd
from joblib import Parallel, delayed

from benchmarks.common import REPLICATES, print_table
from simulations.mixed_checks import detect_false_alarms

COLUMNS = ["group_count", "group_size", "effects", "errors"]
DESIGNS = [
    (30, 6, "intercept", "normal"),
    (30, 6, "slope", "normal"),
    (200, 2, "intercept", "normal"),
    (200, 4, "slope", "normal"),
    (1000, 2, "intercept", "normal"),
    (1000, 3, "intercept", "normal"),
    (1000, 3, "slope", "normal"),
    (1000, 6, "intercept", "normal"),
    (1000, 6, "slope", "normal"),
    (100, 4, "intercept", "student_t"),
]


def count_false_alarms(index):
    """Return the design at `index` with its counts of false alarms. No two designs share a seed."""
    design = dict(zip(COLUMNS, DESIGNS[index], strict=True))
    seeds = range(index * REPLICATES, (index + 1) * REPLICATES)
    alarms = pd.DataFrame(detect_false_alarms(seed, **design) for seed in seeds)
    return design | alarms.sum().to_dict()


if __name__ == "__main__":
    rows = Parallel(-1)(delayed(count_false_alarms)(index) for index in range(len(DESIGNS)))
    print_table(f"Runs with a problem, of {REPLICATES}", rows)
