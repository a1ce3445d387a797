"""Bias, coverage and type I error rates for each term, distribution, prior and covariance type."""

import sys

from benchmarks.common import print_table, run_simulation_grid

if __name__ == "__main__":
    from simulations import calibration_matrix

    censored_fractions = (0.3, 0.7)
    for cell in sys.argv[1:] or calibration_matrix.FITS:
        print_table(
            cell,
            run_simulation_grid(
                calibration_matrix.evaluate_cell, cell=[cell], censored=censored_fractions
            ),
        )
    for cell in [] if sys.argv[1:] else calibration_matrix.POSTERIORS:
        print_table(
            f"{cell}, sampled",
            run_simulation_grid(
                calibration_matrix.evaluate_cell,
                cell=[cell],
                censored=censored_fractions,
                posterior=[True],
            ),
        )
