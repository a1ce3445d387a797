"""Print how often LOO-PIT rejects a true and a false model at 70% censoring."""

from simulations.loo_pit import compute_rejection_rate

if __name__ == "__main__":
    settings = [
        (20, "normal", 200),
        (200, "normal", 100),
        (200, "lognormal", 30),
        (1_000, "lognormal", 10),
    ]
    for row_count, errors, run_count in settings:
        rate = compute_rejection_rate(row_count, errors, run_count)
        print(f"{row_count} rows, {errors} errors: {rate:.1%} of {run_count} runs", flush=True)
