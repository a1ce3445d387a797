"""The shape parameter of a gamma or Weibull response, which is a function of sigma."""

from typing import Any

import pandas as pd

from ..fitting.mixture import get_stated_fit
from ..fitting.state import FitState
from ..model.layout import LOG_SIGMA_INDEX
from ..model.linear_predictor import compute_log_noise_ratio
from .tables import build_interval_table


def compute_response_shape_table(state: FitState, prob: float) -> pd.DataFrame:
    """Return the one-row interval table of the shape; with `sigma=`, of its geometric mean.

    With an AR term, it is the shape of the independent noise.
    """
    layout = state.design.layout

    def compute_log_inverse_scale(hyperparameters: Any) -> Any:
        """Return minus the log of the noise's scale, in which the shape is increasing."""
        log_ratio = compute_log_noise_ratio(layout.hyperparameter_layout, hyperparameters)
        return -(hyperparameters[[LOG_SIGMA_INDEX]] + log_ratio)

    values = get_stated_fit(state).uncertainty.summarize_derived(
        layout.hyperparameters,
        compute_log_inverse_scale,
        lambda log_inverse_scale: layout.family_spec.compute_response_shape(-log_inverse_scale),
        prob,
    )
    return build_interval_table(values, pd.Index(["shape"]))
