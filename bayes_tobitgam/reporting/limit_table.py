"""The median, mean and upper limits of a model with no covariate, in the response's units."""

from dataclasses import dataclass
from functools import partial

import pandas as pd

from ..data.response_spec import ResponseSpec
from ..exceptions import TobitGAMError, collect_warnings
from ..fitting.state import FitState
from ..postestimation.compliance_limits import LimitOptions, compute_limit_table
from ..postestimation.mixture_tables import compute_mixture_table
from ..postestimation.predictions import PredictionOptions, compute_predictions
from ..postestimation.requests import build_prediction_request

ESTIMATE_LABELS = {"median": "Median", "mean": "Mean"}
LIMIT_LABELS = {
    "mean": "95% upper confidence limit on the mean",
    "tolerance": "95/95 upper tolerance limit",
    "prediction": "95% upper prediction limit",
}


@dataclass(frozen=True)
class LimitSummary:
    """The estimates and limits that could be computed, by their labels.

    An estimate comes with the ends of its 95% interval. `notes` say why any figure is absent.
    """

    estimates: dict[str, tuple[float, float, float]]
    limits: dict[str, float]
    notes: list[str]
    unit: str


def get_unit(response_spec: ResponseSpec) -> str:
    """Return the declared unit of the response, or an empty string."""
    conversion = response_spec.conversion
    return (conversion.target or "") if conversion else ""


def compute_limit_summary(state: FitState) -> LimitSummary | None:
    """Return the summary for a new group, or None if the model has a covariate."""
    covariates = state.model_frame.covariates
    if not all(variable.is_grouping for variable in covariates):
        return None
    group_columns = [name for variable in covariates for name in variable.column_names]
    row = state.model_frame.data.iloc[:1].drop(columns=group_columns)
    estimates = {}
    limits = {}
    notes = []
    with collect_warnings() as warnings:
        for kind, label in ESTIMATE_LABELS.items():
            try:
                estimates[label] = _compute_estimate(state, row, PredictionOptions(kind))
            except TobitGAMError as error:
                notes.append(str(error))
    with collect_warnings():  # A limit's warnings repeat those of its estimate.
        for kind, label in LIMIT_LABELS.items():
            options = LimitOptions(kind, "upper", prob=0.95, coverage=0.95, future_count=1)
            try:
                limits[label] = float(compute_limit_table(state, row, options)["limit"].iloc[0])
            except TobitGAMError as error:
                notes.append(str(error))
    notes = list(dict.fromkeys([*notes, *map(str, warnings)]))
    return LimitSummary(estimates, limits, notes, get_unit(state.model_frame.response_spec))


def _compute_estimate(
    state: FitState, row: pd.DataFrame, prediction: PredictionOptions
) -> tuple[float, float, float]:
    """Return the prediction for the one `row`, and the ends of its 95% interval."""
    compute = partial(compute_predictions, new=row, prediction=prediction, prob=0.95)
    request = build_prediction_request(state, compute, row, prediction, 0.95)
    values = compute_mixture_table(state, request).iloc[0]
    return float(values["estimate"]), float(values["lower"]), float(values["upper"])
