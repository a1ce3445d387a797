"""Coverage with mixture errors, a square-root transform, rounding, truncation and hurdles."""

from benchmarks.common import print_table, run_simulation_grid

if __name__ == "__main__":
    from simulations import error_distributions

    errors = ("mixture", "gamma", "normal")
    print_table(
        "The mixture",
        run_simulation_grid(
            error_distributions.evaluate_mixture, true_errors=errors, censored=(0.5, 0.7)
        ),
    )
    cases = ("sqrt", "rounded", "truncated", "hurdle", "log hurdle")
    print_table(
        "The mean",
        run_simulation_grid(
            error_distributions.evaluate_response_model,
            case=cases,
            prior=("smooth", "flat"),
            share=(0.3, 0.7),
        ),
    )
