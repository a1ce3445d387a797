"""One-sided confidence, tolerance and prediction limits.

A limit at level `prob` is one end of the equal-tailed interval at level ``2 * prob - 1``.
"""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..distributions.base import ErrorDistribution
from ..exceptions import FitError, TobitGAMError
from ..fitting.state import FitState
from ..model.quantile_curves import CURVE_END_INDICES, get_curve_scores
from ..utils.root_finding import find_increasing_root
from ..utils.typing import FloatArray
from ..utils.validation import format_value, require_choice, require_integer
from .mixture_tables import compute_mixture_table
from .predictions import PredictionOptions, PredictionRows, compute_predictions
from .requests import build_prediction_request
from .tables import build_interval_table, expand_to_all_rows, require_probability, warn_if_nonfinite

LIMIT_KINDS = ("mean", "tolerance", "prediction")
_DEFAULT_COVERAGE = 0.95
_MIN_DISTINCT_DETECTIONS = 3
_MAX_FUTURE_COUNT = 1_000_000
# A joint prediction limit integrates over this many of a fit's quasi-random draws.
_DRAW_COUNT = 1_000
_SINGLE_ROW_DRAW_COUNT = 4_000
_MAX_UNTHINNED_ROWS = 50  # For more rows, a posterior's draws are thinned to _DRAW_COUNT.
_FLOOR_TOLERANCE = 1e-8  # In units of sigma.


@dataclass(frozen=True)
class LimitOptions:
    """A kind of limit and its options, as `compute_limit` documents them."""

    kind: str
    side: str
    prob: float
    coverage: float
    future_count: int

    def __post_init__(self) -> None:
        """Raise if an option is invalid, or belongs to another `kind`."""
        require_choice("kind", self.kind, LIMIT_KINDS)
        require_choice("side", self.side, ("upper", "lower"))
        if not isinstance(self.prob, Real) or not 0.5 < float(self.prob) < 1:
            raise TobitGAMError(
                "prob is the probability that the limit holds, and must lie between 0.5 and 1, "
                f"such as 0.95; got {format_value(self.prob)}."
            )
        require_probability(self.coverage, "coverage")
        require_integer("future_count", self.future_count, 1, _MAX_FUTURE_COUNT)
        if self.kind != "tolerance" and self.coverage != _DEFAULT_COVERAGE:
            raise TobitGAMError(
                f'coverage= applies only to kind="tolerance"; got kind="{self.kind}". To set the '
                "probability that the limit holds, use prob=."
            )
        if self.kind != "prediction" and self.future_count != 1:
            raise TobitGAMError(
                f'future_count= applies only to kind="prediction"; got kind="{self.kind}".'
            )

    @property
    def interval_prob(self) -> float:
        """The probability of the equal-tailed interval that ends at the limit."""
        return 2 * float(self.prob) - 1

    @property
    def prediction(self) -> PredictionOptions:
        """The prediction that the limit bounds."""
        if self.kind == "tolerance":
            q = self.coverage if self.side == "upper" else 1 - self.coverage
            return PredictionOptions("quantile", q=q)
        return PredictionOptions("mean" if self.kind == "mean" else "new")


def compute_limit_table(
    state: FitState, new: pd.DataFrame | None, options: LimitOptions
) -> pd.DataFrame:
    """Return `estimate` and `limit` for each row of `new`, or for each fitted row.

    If `new` is None and the model has no covariate, the table has one row.
    """
    _require_distinct_detections(state)
    if new is None and not state.model_frame.covariates:
        new = state.model_frame.data.iloc[:1].set_axis([options.side])
    prob = options.interval_prob
    prediction = options.prediction
    compute = partial(compute_predictions, new=new, prediction=prediction, prob=prob)
    request = build_prediction_request(state, compute, new, prediction, prob)
    if options.future_count > 1:  # This table integrates over its own draws.
        compute = partial(_compute_extreme_table, new=new, options=options)
        request = replace(request, compute=compute, evaluation_count=0)
    table = compute_mixture_table(state, request)[["estimate", options.side]]
    warn_if_nonfinite(state, table)
    return table.set_axis(pd.Index(["estimate", "limit"], name=options.kind), axis=1)


def _require_distinct_detections(state: FitState) -> None:
    """Raise `FitError` if the priors are flat and too few distinct values inform sigma."""
    if not state.prior.is_flat:
        return
    response = state.model_frame.response
    is_detected = response.censoring_masks["exact"] | response.censoring_masks["interval"]
    bounds = pd.DataFrame({"lo": response.lo[is_detected], "hi": response.hi[is_detected]})
    distinct_count = len(bounds.drop_duplicates())
    if distinct_count < _MIN_DISTINCT_DETECTIONS:
        raise FitError(
            f"A limit needs at least {_MIN_DISTINCT_DETECTIONS} distinct detected values to "
            f"estimate sigma, and the data have {distinct_count}. Add data, or state what is known "
            "of sigma with prior=Priors(sigma=...)."
        )


def _compute_extreme_table(
    state: FitState, new: pd.DataFrame | None, options: LimitOptions
) -> pd.DataFrame:
    """Return the interval table of the most extreme of `future_count` new values in each row."""
    rows = PredictionRows.from_table(state, new, "include")
    predictor = rows.linear_predictor
    if len(predictor) > _MAX_UNTHINNED_ROWS:
        state = state.thin_draws(_DRAW_COUNT)
    draw_count = _SINGLE_ROW_DRAW_COUNT if len(predictor) == 1 else _DRAW_COUNT
    parameters = state.get_draws(draw_count).pooled
    curve_scores = get_curve_scores(options.interval_prob)
    has_curves = state.uncertainty.has_quantile_columns
    median_index = len(curve_scores) // 2
    score_indices = range(len(curve_scores)) if has_curves else [median_index, *CURVE_END_INDICES]
    curves = np.full((len(predictor), len(curve_scores)), np.nan)
    floor = state.transform.transformed_floor
    for chunk_rows, chunk in predictor.iter_chunks(len(parameters)):
        eta, log_sigma, distribution = chunk.compute_distribution(parameters)
        sigma = np.exp(log_sigma)
        scales = np.median(sigma, axis=0) + np.zeros(len(chunk))
        centers = np.median(eta, axis=0)
        for index in score_indices:
            score = curve_scores[index]
            compute_residual = partial(
                _compute_extreme_residual, eta, sigma, distribution, options, score
            )
            roots = find_increasing_root(compute_residual, centers + score * scales, scales)
            curves[chunk_rows, index] = np.where(
                roots < floor + _FLOOR_TOLERANCE * scales, floor, roots
            )
    curves = state.transform.inverse_transform(curves)
    ends = curves[:, CURVE_END_INDICES]
    spread = np.ptp(ends, axis=1) / (2 * ndtri(options.prob))
    values = np.column_stack([curves[:, median_index], spread, ends])
    if has_curves:
        values = np.hstack([values, curves])
    return build_interval_table(expand_to_all_rows(values, rows.is_complete), rows.data.index)


def _compute_extreme_residual(
    eta: FloatArray,
    sigma: FloatArray,
    distribution: ErrorDistribution,
    options: LimitOptions,
    score: float,
    values: FloatArray,
) -> FloatArray:
    """Return the probit of the extreme's CDF at the transformed `values`, less `score`.

    The new values are independent given the parameters, so the probability that all lie on one
    side is the mean over the draws of a power of one value's probability.
    """
    is_upper = options.side == "upper"
    compute_log_tail = distribution.compute_log_cdf if is_upper else distribution.compute_log_sf
    joint_probabilities = np.exp(options.future_count * compute_log_tail((values - eta) / sigma))
    scores: FloatArray = ndtri(joint_probabilities.mean(axis=0).clip(1e-300, 1 - 1e-16))
    return (scores if is_upper else -scores) - score
