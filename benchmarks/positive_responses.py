"""Coverage under gamma and Weibull errors, and the type I error rate of the Peto-Peto test."""

from benchmarks.common import REPLICATES, print_table, run_simulation_grid
from simulations.positive_responses import (
    DISTRIBUTIONS,
    evaluate_group_test,
    evaluate_positive_response,
)

if __name__ == "__main__":
    caption = f"proportions of {REPLICATES} replicates"
    design = {"row_count": (20, 200), "censored": (0.3, 0.7)}
    print_table(
        f"Gamma and Weibull responses: {caption}",
        run_simulation_grid(evaluate_positive_response, errors=tuple(DISTRIBUTIONS), **design),
    )
    print_table(
        f"The Peto-Peto test: {caption}",
        run_simulation_grid(evaluate_group_test, group_count=(2, 4), **design),
    )
