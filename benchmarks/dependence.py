"""Accuracy of random effects and ar(), and type I error rates of trend tests."""

import pandas as pd
from joblib import Parallel, delayed

from benchmarks.common import REPLICATES, print_table, run_simulation_grid
from simulations.dependent_rows import (
    evaluate_change,
    evaluate_few_groups,
    evaluate_repeated_measures,
    evaluate_trend_test,
)
from simulations.quadrature import compare_with_quadrature

CENSORED_FRACTIONS = (0.3, 0.7)


def summarize_quadrature_errors(rows, censored, slope):
    """Return the mean differences from the exact MLE, and the largest for a coefficient."""
    differences = pd.DataFrame(
        compare_with_quadrature(seed, rows, censored, slope) for seed in range(10)
    )
    case = {"rows": rows, "censored": censored, "slope": slope}
    return (
        case
        | differences.mean().to_dict()
        | {"worst coefficient": differences["coefficients"].max()}
    )


if __name__ == "__main__":
    caption = f"proportions of {REPLICATES} replicates"
    cases = [
        (rows, censored, slope)
        for slope in (0, 1)
        for rows in (2, 6)
        for censored in CENSORED_FRACTIONS
    ]
    print_table(
        "Against quadrature",
        Parallel(-1)(delayed(summarize_quadrature_errors)(*case) for case in cases),
    )
    design = {"trend": ("none", "curved"), "length": (0, 15, 90), "censored": (0.4, 0.7)}
    print_table(f"With ar(): {caption}", run_simulation_grid(evaluate_change, **design))
    design = {
        "groups": (4, 10),
        "sd": (0.3, 1.0),
        "censored": CENSORED_FRACTIONS,
        "prior": ("flat", "smooth"),
    }
    print_table(f"Few groups: {caption}", run_simulation_grid(evaluate_few_groups, **design))
    design = {
        "time": ("date", "year", "x"),
        "trend": ["none"],
        "length": (15, 30, 90),
        "censored": (0.4, 0.7),
    }
    print_table(
        f"No trend, and no ar(): {caption}",
        run_simulation_grid(evaluate_trend_test, **design, prior=["smooth"]),
    )
    design = {"time": ["date"], "trend": ["none"], "length": (15, 90), "censored": [0.4]}
    print_table(
        "The same under flat priors",
        run_simulation_grid(evaluate_trend_test, **design, term=("s({})", "{}")),
    )
    design = {
        "time": ["date"],
        "trend": ("line", "curved", "wave", "wiggly"),
        "length": [0],
        "censored": [0.4],
    }
    print_table(
        "Power on independent errors",
        run_simulation_grid(evaluate_trend_test, **design, prior=["smooth"]),
    )
    design = {"model": ("plain", "ar", "sigma", "t"), "censored": CENSORED_FRACTIONS}
    print_table(
        f"Repeated measures: {caption}", run_simulation_grid(evaluate_repeated_measures, **design)
    )
    design = {"trend": ["curved"], "length": [90], "censored": [0.7]}
    print_table(
        "ar() under flat priors", run_simulation_grid(evaluate_change, **design, prior=["flat"])
    )
    print_table(
        "ar() with Student-t errors",
        run_simulation_grid(evaluate_change, **design, errors=["student_t"]),
    )
