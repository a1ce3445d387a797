"""A posterior's evidence for an effect or an interaction, from simultaneous credible bands.

Each effect is written as a set of contrasts that are all zero if it is absent. The evidence is a
tail probability: the posterior probability outside the widest band that excludes zero somewhere.
"""

import numpy as np

from ..design.terms.pooled import PooledSmoothBlock
from ..design.terms.smooth import SmoothBlock
from ..design.variables import VariableValues
from ..fitting.state import FitState
from ..model.draws import compute_draw_depths
from ..postestimation.mixture_tables import draw_from_mixture
from ..utils.typing import FloatArray
from .effect_curves import EffectCurve

_MAX_SURFACE_ROWS = 100
_MAX_POOLED_GROUPS = 50
_POOLED_QUANTILES = np.linspace(0.05, 0.95, 7)


def compute_band_tail_probability(contrasts: FloatArray) -> float:
    """Return the probability outside the widest simultaneous band that excludes zero somewhere.

    `contrasts` has a row for each contrast and a column for each draw. The band is built from
    ranks, so it follows a skewed posterior. For one contrast, the result is twice the probability
    of the less likely sign.
    """
    contrasts = contrasts[np.ptp(contrasts, axis=1) > 0]
    if not len(contrasts):
        return 1.0
    zero_depth = min((contrasts <= 0).sum(axis=1).min(), (contrasts >= 0).sum(axis=1).min())
    return float((compute_draw_depths(contrasts) < zero_depth).mean())


def compute_curve_tail_probability(curve: EffectCurve) -> float:
    """Return the tail probability of a constant curve, or of equal levels."""

    def draw_curve(fit: FitState) -> FloatArray:
        """Return one component's draws of the curve."""
        if fit.design.has_hurdle:
            return np.asarray(curve.compute_uncertain_estimates(fit))
        return np.asarray(fit.uncertainty.estimate_eta(curve.get_linear_predictor(fit)))

    values = draw_from_mixture(curve.state, draw_curve)
    # Precision weights keep one poorly estimated level from hiding the others' differences.
    weights = 1 / values.var(axis=1).clip(1e-100)
    return compute_band_tail_probability(values - np.average(values, axis=0, weights=weights))


def compute_surface_tail_probability(state: FitState, block: SmoothBlock) -> float:
    """Return the tail probability that a ti() term is zero, at a sample of the fitted rows."""
    variable_values = state.model_frame.variable_values
    rows = np.arange(len(state.model_frame))[block.smooth.select_rows(variable_values)]
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_SURFACE_ROWS]
    points = state.model_frame.select_variable_values(rows)

    def draw_surface(fit: FitState) -> FloatArray:
        """Return one component's draws of the term."""
        assert fit.draws is not None
        (fit_block,) = (smooth for smooth in fit.design.smooths if smooth.label == block.label)
        coefficients = fit.draws.pooled[:, fit.design.term_spans[block.label]]
        return fit_block.compute_columns(points) @ coefficients.T

    return compute_band_tail_probability(draw_from_mixture(state, draw_surface))


def compute_parallelism_tail_probability(state: FitState, block: PooledSmoothBlock) -> float:
    """Return the tail probability that a pooled smooth's curves are parallel.

    The curves of the groups with the most rows are compared, at quantiles of the covariate.
    """
    assert state.draws is not None
    shape = block.shape
    group_codes = state.model_frame.variable_values[block.group_variable.node].astype(np.intp)
    row_counts = np.bincount(group_codes, minlength=shape.group_count)
    groups = np.argsort(-row_counts, stable=True)[:_MAX_POOLED_GROUPS]
    effects = state.draws.pooled[:, state.design.term_spans[block.label]]
    effects = effects.reshape(-1, shape.effect_count, shape.group_count)[..., groups]
    effects = effects - effects.mean(axis=2, keepdims=True)
    values = block.compute_values(_select_quantile_rows(state, block))
    deviations = np.einsum("re,deg->rgd", values - values.mean(axis=0), effects)
    return compute_band_tail_probability(deviations.reshape(-1, len(effects)))


def _select_quantile_rows(state: FitState, block: PooledSmoothBlock) -> VariableValues:
    """Return the variables of the fitted rows at `_POOLED_QUANTILES` of the covariate."""
    smooth = block.spline_block.smooth
    covariate = state.model_frame.variable_values[smooth.variables[0].node]
    if smooth.periods[0]:
        covariate = covariate % smooth.periods[0]
    ranks = (_POOLED_QUANTILES * len(covariate)).astype(np.intp)
    return state.model_frame.select_variable_values(np.argsort(covariate)[ranks])
