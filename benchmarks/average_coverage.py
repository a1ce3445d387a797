"""Coverage of averages, loads and changes, type I error rates, and checks under changing limits."""

from benchmarks.common import print_table, run_simulation_grid

if __name__ == "__main__":
    from simulations import averages

    censored_fractions = (0.3, 0.7)
    print_table(
        "Coverage: fits",
        run_simulation_grid(
            averages.evaluate_averages, prior=("smooth", "flat"), censored=censored_fractions
        ),
    )
    print_table(
        "Coverage: posteriors",
        run_simulation_grid(
            averages.evaluate_averages, posterior=(True,), censored=censored_fractions
        ),
    )
    print_table(
        "A year given its samples",
        run_simulation_grid(averages.evaluate_conditional_averages, censored=censored_fractions),
    )
    print_table(
        "Type I error rates",
        run_simulation_grid(
            averages.detect_false_positives, groups=(False, True), censored=censored_fractions
        ),
    )
    print_table(
        "Changing detection limits",
        run_simulation_grid(
            averages.evaluate_changing_limits,
            steps=(2, 6, None),
            censored=censored_fractions,
            skewed=(False, True),
        ),
    )
