"""Coverage of `test_hypothesis` and `compute_r2`, and the error rates of a posterior's findings."""

import warnings
from contextlib import suppress

import pandas as pd

import bayes_tobitgam as tg
from simulations.posterior_summaries import measure_coverage, measure_findings

DESIGNS = [(20, 0.3), (200, 0.3), (200, 0.7)]  # The row count and the censored fraction.
REPLICATES = {measure_coverage: 500, measure_findings: 100}


def compute_rates(measure, design):
    """Return the mean of each outcome of `measure`, and the number of runs with an estimate."""
    outcomes = []
    for seed in range(REPLICATES[measure]):
        with suppress(tg.FitError):
            outcomes.append(measure(*design, seed))
    return {**pd.DataFrame(outcomes).mean(), "runs": len(outcomes)}


if __name__ == "__main__":
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    for measure in REPLICATES:
        rates = pd.DataFrame({design: compute_rates(measure, design) for design in DESIGNS})
        print(f"\n{measure.__doc__}\n{rates.T.round(3).to_string()}", flush=True)
