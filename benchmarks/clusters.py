"""Type I error rates and coverage with cluster-robust covariances and survey weights."""

from benchmarks.common import REPLICATES, print_table, run_simulation_grid
from simulations.common import evaluate_clustered_fit, evaluate_surface_tests, evaluate_survey_fit

SETTINGS = {"censored": (0.3, 0.7), "prior": ("flat", "smooth")}

if __name__ == "__main__":
    caption = f"proportions of {REPLICATES} replicates"
    design = {"count": (20, 40, 200), "stretches": (True, False), "share": (0, 0.5)}
    print_table(
        f"Clusters: {caption}", run_simulation_grid(evaluate_clustered_fit, **design, **SETTINGS)
    )
    hardest = {"count": [20], "stretches": [True], "share": [0.5]}
    print_table(
        f"Their posteriors: {caption}",
        run_simulation_grid(evaluate_clustered_fit, **hardest, **SETTINGS, posterior=[True]),
    )
    print_table(
        f"Survey weights: {caption}",
        run_simulation_grid(evaluate_survey_fit, count=(None, 30), **SETTINGS),
    )
    print_table(
        f"Surfaces: {caption}",
        run_simulation_grid(evaluate_surface_tests, cluster=(None, "cluster"), **SETTINGS),
    )
