"""The state and attributes of a result, on which its groups of methods build."""

import math
from functools import cached_property
from typing import Any

import pandas as pd

from ..diagnostics.convergence import Diagnostics, compute_sampler_diagnostics
from ..fitting.state import FitState
from ..model.layout import LOG_SIGMA_INDEX


class ResultBase:
    """The state and attributes that a `Fit` and a `Posterior` share."""

    def __init__(self, state: FitState, stats: dict[str, Any] | None = None) -> None:
        self._state = state
        self._stats = stats or {}

    @property
    def formula(self) -> str:
        """The formula, as it was written."""
        return self._state.model_frame.formula.text

    @property
    def knots(self) -> dict[str, dict[str, pd.Index]]:
        """The boundary and inner knots of each smooth, by covariate."""
        return {
            block.label: {
                axis: variable.decode_values(knots)
                for axis, variable, knots in zip(
                    block.smooth.margin_labels, block.smooth.variables, block.knots, strict=False
                )
            }
            for block in self._state.design.smooths
        }

    @property
    def kappa(self) -> dict[str, int]:
        """The basis dimension of each smooth term: the largest of any level or margin."""
        kappa: dict[str, int] = {}
        for block in self._state.design.smooths:
            term = block.smooth.term.label
            kappa[term] = max(block.kappa, kappa.get(term, 0))
        return kappa

    @property
    def folds(self) -> pd.Series:
        """Each fitted row's fold; -1 for a row that stays in every training set."""
        return self._state.cv_spec.to_series()

    @property
    def cv(self) -> pd.DataFrame | None:
        """The held-out log-likelihood of each kappa, or None if none was chosen."""
        return None if self._state.cv_table is None else self._state.cv_table.copy()

    @property
    def counts(self) -> dict[str, int]:
        """The numbers of exact, left-, right- and interval-censored, and dropped rows."""
        return self._state.model_frame.row_counts

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood at the estimate, in the data's units, whatever the transform.

        Random effects and the AR term are integrated out.
        """
        return self._state.log_likelihood

    @property
    def sigma(self) -> float:
        """The residual scale, on the transformed scale; where it varies, its geometric mean."""
        state = self._state
        parameters = state.uncertainty.parameters
        if not state.design.layout.log_sigma_count:
            return math.exp(parameters[LOG_SIGMA_INDEX])
        weights = state.model_frame.row_weights
        log_sigma = state.build_censored_data().linear_predictor.compute_log_sigma(parameters)
        return math.exp(log_sigma @ weights / weights.sum())

    @property
    def df(self) -> float | None:
        """The degrees of freedom of Student-t errors, or None for any others."""
        layout = self._state.design.layout
        unconstrained = self._state.uncertainty.parameters[layout.shapes]
        shapes = layout.family_spec.constrain_shapes(unconstrained)
        return float(shapes["df"]) if "df" in shapes else None

    @property
    def edf(self) -> float:
        """The effective number of coefficients, with the intercept and shapes but not sigma."""
        return self._state.total_edf

    @property
    def aic(self) -> float:
        """Akaike's information criterion.

        It counts the fixed terms' edf, sigma, and the variance parameters of the random effects
        and the AR term.
        """
        return self._state.aic

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the same count of parameters, and `nobs` observations."""
        return self._state.bic

    @property
    def nobs(self) -> int:
        """The number of observations: the fitted rows, or the effective sum of their weights."""
        return round(self._state.model_frame.bounds.sum_weights())

    def __repr__(self) -> str:
        estimates = f"sigma {self.sigma:.4g}"
        if self.kappa:
            estimates = f"kappa {self.kappa}, {estimates}"
        return f"<{type(self).__name__} of {self.formula!r}: {estimates}>"

    @cached_property
    def _diagnostics(self) -> Diagnostics | None:
        """The sampler's diagnostics, or None for a fit."""
        if self._state.draws is None:
            return None
        return compute_sampler_diagnostics(self._state, self._state.draws.values, self._stats)

    def _format_band_label(self, prob: float, simultaneous: bool = False) -> str:
        """Return the legend's label for a band."""
        kind = "confidence" if self._state.draws is None else "credible"
        if simultaneous:
            kind = f"simultaneous {kind}"
        return f"{100 * prob:g}% {kind} band"
