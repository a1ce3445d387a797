"""Prior sensitivity by power-scaling (Kallioinen et al., 2024), computed with ArviZ."""

import re
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ..fitting.state import FitState
from ..sampling.free_variables import compute_log_prior_densities, list_prior_variables
from ..utils.typing import FloatArray

MAX_PRIOR_SENSITIVITY = 0.05  # ArviZ's default threshold.
# The names in the report of those free variables that are standardized or transformed.
_PRIOR_LABELS = {
    "standard_coefficients": "coefficients with the default prior",
    "standard_correlation": "correlation",
    "standard_share": "share",
    "log_range": "range",
}
_MAX_LISTED_SCALES = 4


def compute_log_priors(state: FitState) -> dict[str, FloatArray]:
    """Return the log density of each prior that is not flat, by name, chain and draw."""
    assert state.draws is not None
    values = state.draws.values
    log_densities = compute_log_prior_densities(state.prior, state.design.layout, values)
    labels = {name: _format_prior_name(name) for name in log_densities} | _build_tau_labels(state)
    log_priors = {
        labels[name]: log_density.reshape(*values.shape[:2], -1).sum(axis=2)
        for name, log_density in log_densities.items()
    }
    return {name: log_prior for name, log_prior in log_priors.items() if np.ptp(log_prior)}


def _build_tau_labels(state: FitState) -> dict[str, str]:
    """Return a label for each variable of tau, which lists its rows in the table of priors."""
    labels = {}
    for variable in list_prior_variables(state.design.layout, state.prior):
        if variable.block_name != "tau":
            continue
        names = list(state.design.scale_names)
        if variable.indices is not None:
            names = [names[index] for index in variable.indices]
        text = ", ".join(names[:_MAX_LISTED_SCALES])
        if len(names) > _MAX_LISTED_SCALES:
            text += f" and {len(names) - _MAX_LISTED_SCALES} more"
        labels[variable.name] = f"tau[{text}]"
    return labels


def _format_prior_name(variable_name: str) -> str:
    """Return the label of a variable of `log_prior`: for "beta_educ", it is "beta[educ]"."""
    label = _PRIOR_LABELS.get(variable_name, variable_name)
    return re.sub(r"^beta_(.+)", r"beta[\1]", label)


def compute_sensitivities(
    log_priors: Mapping[str, FloatArray], quantities: Sequence[tuple[str, FloatArray]]
) -> pd.DataFrame:
    """Return the sensitivity of each named quantity (a column) to each prior (a row).

    Where quantities share a name, the largest of their sensitivities is kept.
    """
    import arviz_stats
    from arviz_base import from_dict

    sample_shape = next(iter(log_priors.values())).shape
    stacked = np.stack([np.reshape(draws, sample_shape) for _, draws in quantities], axis=-1)
    columns = {}
    for name, log_prior in log_priors.items():
        tree = from_dict({"posterior": {"x": stacked}, "log_prior": {"x": log_prior}})
        with warnings.catch_warnings(action="ignore"):
            columns[name] = arviz_stats.psense(tree, group="prior")["x"].to_numpy()
    table = pd.DataFrame(columns, [name for name, _ in quantities])
    return table.groupby(level=0, sort=False).max().T
