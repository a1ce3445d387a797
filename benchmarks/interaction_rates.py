"""Coverage and type I error rates with ti(), pooled curves, a skewed covariate and an offset."""

from benchmarks.common import REPLICATES, print_table, run_simulation_grid
from simulations.interactions import (
    evaluate_interaction,
    evaluate_offset,
    evaluate_skewed_covariate,
)

if __name__ == "__main__":
    caption = f"proportions of {REPLICATES} replicates"
    censored_fractions = (0.3, 0.7)
    design = {"kind": ("surface", "network"), "strength": (0, 1), "censored": censored_fractions}
    print_table(f"Interactions: {caption}", run_simulation_grid(evaluate_interaction, **design))
    print_table(
        f"A skewed covariate: {caption}",
        run_simulation_grid(evaluate_skewed_covariate, censored=(0, *censored_fractions)),
    )
    print_table(
        f"An offset: {caption}", run_simulation_grid(evaluate_offset, censored=censored_fractions)
    )
