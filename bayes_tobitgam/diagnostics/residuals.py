"""The tables that `plot_checks()` draws, and the detection of outliers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtr, ndtri

from ..fitting.state import FitState
from ..model.linear_predictor import DistributionParameters, get_eta
from ..utils.typing import FloatArray
from .model_checks import ModelDiagnostics

OUTLIER_ALPHA = 0.05  # The adjusted p below which the report lists a row.
_MAX_PLOTTED_POINTS = 2_000
_MAX_LAGS = 15
_MAX_LEVERAGE = 0.9


@dataclass(frozen=True)
class CheckPlotData:
    """The table behind each diagnostic plot.

    `quantile_table` compares the uncensored values with replicates. `scale_label` names the
    transformed response.
    """

    normal_qq: pd.DataFrame
    residuals_vs_fitted: pd.DataFrame
    quantile_table: pd.DataFrame
    censored_proportion_tables: list[pd.DataFrame]
    autocorrelation: pd.DataFrame | None
    scale_label: str


def build_check_plot_data(diagnostics: ModelDiagnostics) -> CheckPlotData:
    """Return the tables for the diagnostic plots."""
    model_frame = diagnostics.state.model_frame
    display_labels = model_frame.display_labels
    residuals = diagnostics.residuals[0]
    residual_table = pd.DataFrame({"fitted": diagnostics.eta, "residual": residuals})
    residual_table["detected"] = model_frame.response.censoring_masks["exact"]
    point_count = min(len(residuals), _MAX_PLOTTED_POINTS)
    # The overall table, which is first, is drawn only if there is none by covariate.
    tables = diagnostics.censored_proportion_tables[1:] or diagnostics.censored_proportion_tables
    return CheckPlotData(
        normal_qq=_build_normal_qq_table(residuals),
        residuals_vs_fitted=residual_table.sample(point_count, random_state=0),
        quantile_table=diagnostics.quantile_table,
        censored_proportion_tables=[
            table.rename_axis(display_labels(str(table.index.name))) for table in tables
        ],
        autocorrelation=_build_autocorrelation_table(diagnostics),
        scale_label=display_labels.transformed_response_label,
    )


def _build_normal_qq_table(residuals: FloatArray) -> pd.DataFrame:
    """Return the sorted residuals, with each normal order statistic's median and 95% range."""
    row_count = len(residuals)
    ranks = np.arange(row_count)
    if row_count > _MAX_PLOTTED_POINTS:
        # Ranks spaced evenly in z keep every point in the tails, which matter most.
        z = ndtri((ranks + 0.5) / row_count)
        nearest_ranks = np.searchsorted(z, np.linspace(z[0], z[-1], _MAX_PLOTTED_POINTS))
        ranks = np.unique(nearest_ranks.clip(max=row_count - 1))
    levels = {"lower": 0.025, "expected": 0.5, "upper": 0.975}
    band = {name: ndtri(betaincinv(ranks + 1, row_count - ranks, p)) for name, p in levels.items()}
    return pd.DataFrame(band | {"observed": np.sort(residuals)[ranks]})


def _build_autocorrelation_table(diagnostics: ModelDiagnostics) -> pd.DataFrame | None:
    """Return the autocorrelation by lag in the most autocorrelated row ordering, if any."""
    row_count = len(diagnostics.residuals[0])
    lag_count = min(_MAX_LAGS, row_count // 4)
    if not diagnostics.row_orderings or not lag_count:
        return None
    ordering_name = max(
        diagnostics.row_orderings, key=lambda name: diagnostics.compute_autocorrelation(name, 1)[0]
    )
    columns = {
        "observed": diagnostics.compute_autocorrelation(ordering_name, lag_count),
        "limit": 1.96 / row_count**0.5,
    }
    return pd.DataFrame(columns, pd.RangeIndex(1, lag_count + 1, name=ordering_name))


def find_outliers(state: FitState, count: int) -> pd.DataFrame:
    """Return the `count` rows that are least likely given the other rows.

    A censored row is scored at the likeliest value within its bounds, so nothing is random.
    """
    model_frame = state.model_frame
    response = model_frame.response
    eta, log_sigma, distribution = _compute_loo_distribution(state)
    eta = eta + model_frame.offset
    sigma = np.exp(log_sigma)
    lower_scores = distribution.to_normal_score((response.lo - eta) / sigma)
    upper_scores = distribution.to_normal_score((response.hi - eta) / sigma)
    normal_scores = np.clip(0.0, lower_scores, upper_scores)
    p = 2 * ndtr(-np.abs(normal_scores))
    medians = eta + sigma * distribution.compute_median()
    columns = {
        "value": response.transform.inverse_transform(response.representative_values),
        "kind": response.censoring_types,
        "expected": response.transform.inverse_transform(medians),
        "score": normal_scores,
        "p": p,
        "p_adjusted": np.minimum(p * max(model_frame.bounds.sum_weights(), len(p)), 1.0),
    }
    rows = np.argsort(-np.abs(normal_scores), stable=True)[:count]
    selected = {name: values[rows] for name, values in columns.items()}
    return pd.DataFrame(selected, model_frame.data.index[rows])


def _compute_loo_distribution(state: FitState) -> DistributionParameters:
    """Return each row's approximate leave-one-out predictive distribution.

    Heavy-tailed errors already down-weight an outlier, so they get no leverage correction.
    """
    if state.design.layout.is_mixed:
        predictive = state.build_loo_predictive()
        return predictive.eta, predictive.log_sigma, predictive.distribution
    data = state.build_censored_data()
    predictor = data.linear_predictor
    approximation = state.approximation
    eta, log_sigma, distribution = predictor.compute_distribution(approximation.parameters)
    if state.design.layout.is_truncated:
        return eta, log_sigma, distribution
    log_sigma = log_sigma + np.log(approximation.se_inflation)
    if not state.design.family_spec.is_normal or state.has_sandwich_covariance:
        return eta, log_sigma, distribution
    # One step of Newton's method, which is exact for least squares.
    eta_se = approximation.summarize_rows(predictor, get_eta, 0.95)[:, 1]
    leverage = (eta_se * approximation.se_inflation * np.exp(-log_sigma)) ** 2
    leverage = leverage.clip(0, _MAX_LEVERAGE)
    influence = (np.clip(eta, data.bounds.lo, data.bounds.hi) - eta) * leverage / (1 - leverage)
    return eta - influence, log_sigma - np.log1p(-leverage) / 2, distribution
