"""The mixture: agreement of tables with draws, trends in autocorrelated series, small samples."""

import itertools

from benchmarks.common import print_table, run_simulation_grid
from simulations.agreement import MODELS, evaluate_agreement
from simulations.mixture import evaluate_small_sample_bounds, evaluate_trend, evaluate_width_ratio

CENSORED_FRACTIONS = (0.3, 0.7)


def print_agreement():
    """Print how far the fraction of draws beyond an interval's end lies from 2.5%."""
    rows = [
        {"model": model, "rows": row_count, "posterior": is_posterior}
        | evaluate_agreement(0, model, row_count, is_posterior)
        for is_posterior, row_count, model in itertools.product((False, True), (200, 40), MODELS)
    ]
    print_table("Tables against their draws, over 18 calls", rows)


def print_trends():
    """Print the coverage of a change, and the rate of false and true trends."""
    designs = {
        "No ar()": {"terms": ("t", "s(t)"), "gaps": (0, 1, 3, 12)},
        "With ar()": {"terms": ("s(t) + ar(t)",), "gaps": (12, 24), "prior": ("smooth",)},
        "20 rows": {"terms": ("t",), "gaps": (0, 1), "row_count": (20,)},
        "Clusters in time": {
            "terms": ("t",),
            "gaps": (0, 3),
            "model": ("hurdle", "truncated", "weights"),
        },
        "Power": {"terms": ("s(t)",), "gaps": (0,), "trend": ("line", "wave", "wiggly")},
    }
    for title, design in designs.items():
        print_table(
            title, run_simulation_grid(evaluate_trend, **design, censored=CENSORED_FRACTIONS)
        )
    widths = run_simulation_grid(
        evaluate_width_ratio, terms=("t", "s(t)"), censored=CENSORED_FRACTIONS
    )
    print_table("Mean widths on independent errors", widths)


def print_small_samples():
    """Print the coverage of one-sided 95% bounds."""
    design = {"row_count": (8, 20, 50), "censored": (0.0, 0.3, 0.7)}
    print_table("Small samples", run_simulation_grid(evaluate_small_sample_bounds, **design))


if __name__ == "__main__":
    print_agreement()
    print_trends()
    print_small_samples()
