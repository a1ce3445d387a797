"""The error in the random effects and the AR term that remains after conditioning on `given=`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array, vstack
from scipy.special import ndtri

from ..distributions.base import ErrorDistribution
from ..model.draws import Draws
from ..model.linear_predictor import (
    ConditionalMoments,
    LinearPredictor,
    RandomEffectDesign,
    RowQuantity,
)
from ..model.normal_approximation import NormalApproximation
from ..utils.resources import check_memory_limit
from ..utils.typing import BoolArray, FloatArray

# Subtracted from a log variance to make it negligible. An infinite one would have no derivative.
_LOG_VARIANCE_REDUCTION = 100.0


@dataclass(frozen=True)
class ConditionalErrors:
    """The jointly normal deviations of the rows' latent values from their conditional means.

    Attributes
    ----------
    sample_deviations
        Returns one joint draw, at the point estimate of the hyperparameters.
    is_conditioned
        Which rows have a group or a series in `given`. Any other row's deviation is only its AR
        term, which is part of its residual error.
    seed
        The seed of the draws.
    """

    sample_deviations: Callable[[np.random.Generator], FloatArray]
    is_conditioned: BoolArray
    seed: int

    def __getitem__(self, rows: slice) -> "ConditionalErrors":
        """Return the errors of the selected rows, whose draws stay joint with the other rows'."""
        return ConditionalErrors(
            lambda rng: self.sample_deviations(rng)[rows], self.is_conditioned[rows], self.seed
        )

    def iter_deviations(self, count: int) -> Iterator[FloatArray]:
        """Yield `count` joint draws, which are the same on every call."""
        rng = np.random.default_rng(self.seed)
        for _ in range(count):
            yield self.sample_deviations(rng)

    def draw_errors(self, predictor: LinearPredictor, draws: Draws) -> FloatArray:
        """Return joint errors by row and draw, scaled to the SD at each draw's hyperparameters."""
        draw_count = len(draws.pooled)
        check_memory_limit(len(predictor), draw_count)
        errors = np.empty((len(predictor), draw_count))
        for index, deviations in enumerate(self.iter_deviations(draw_count)):
            errors[:, index] = deviations
        moments = _get_conditional_moments(predictor)
        errors /= np.exp(moments.log_variance[:, :1] / 2)
        errors *= _compute_error_sd(predictor, draws, slice(None))
        return errors

    def summarize_rows(
        self,
        uncertainty: NormalApproximation | Draws,
        predictor: LinearPredictor,
        quantity: RowQuantity,
        prob: float,
    ) -> FloatArray:
        """Return `uncertainty.summarize_rows`, with the error in eta instead of in sigma.

        A conditioned row's `quantity` is then that of its own group and series, as for a fitted
        group, and not an expectation over their effects.
        """
        moments = _get_conditional_moments(predictor)
        log_variance = moments.log_variance.copy()
        log_variance[self.is_conditioned, 0] -= _LOG_VARIANCE_REDUCTION
        group_predictor = replace(
            predictor, conditional_moments=replace(moments, log_variance=log_variance)
        )
        if isinstance(uncertainty, Draws):
            quantity = self._add_errors_to_quantity(quantity, predictor, uncertainty)
        else:
            error_sd = np.exp(moments.log_variance[:, 0] / 2) * self.is_conditioned
            uncertainty, group_predictor = _insert_error_coefficient(
                uncertainty, group_predictor, error_sd
            )
        return uncertainty.summarize_rows(group_predictor, quantity, prob)

    def _add_errors_to_quantity(
        self, quantity: RowQuantity, predictor: LinearPredictor, draws: Draws
    ) -> RowQuantity:
        """Return `quantity`, with an error added to each draw of a conditioned row's eta."""
        joint_errors = self.draw_errors(predictor, draws) if draws.has_draw_columns else None
        # A table needs only each row's marginal distribution, for which evenly spaced quantiles
        # have less Monte Carlo error and need no array of all rows and draws.
        levels = (np.arange(len(draws.pooled)) + 0.5) / len(draws.pooled)
        normal_scores = np.random.default_rng(0).permutation(ndtri(levels))

        def compute_quantity(
            eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
        ) -> FloatArray:
            """Return `quantity` at `eta` plus the errors of `rows`."""
            if joint_errors is None:
                errors = _compute_error_sd(predictor, draws, rows) * normal_scores
            else:
                errors = joint_errors[rows]
            eta = eta + errors.T * self.is_conditioned[rows]
            return quantity(eta, log_sigma, distribution, rows)

        return compute_quantity


def _get_conditional_moments(predictor: LinearPredictor) -> ConditionalMoments:
    """Return the moments of a `predictor` that is conditional on other rows."""
    assert predictor.conditional_moments
    return predictor.conditional_moments


def _compute_error_sd(predictor: LinearPredictor, draws: Draws, rows: slice) -> FloatArray:
    """Return the standard deviation of the error in `rows`, by row and draw."""
    moments = _get_conditional_moments(predictor)
    layout = predictor.layout
    basis = moments.compute_expansion_basis(layout, draws.pooled.T[layout.hyperparameters])
    error_sd: FloatArray = np.exp(moments.log_variance[rows] @ basis / 2)
    return error_sd


def _insert_error_coefficient(
    approximation: NormalApproximation, predictor: LinearPredictor, error_sd: FloatArray
) -> tuple[NormalApproximation, LinearPredictor]:
    """Return the arguments with an added standard normal effect that multiplies `error_sd`.

    All rows share it, so the result is valid for each row's marginal distribution only.
    """
    # Log sigma must stay last, and every other parameter must keep its index.
    index = len(approximation.parameters) - 1
    indices = np.full((len(predictor), 1), index)
    values = error_sd[:, None]
    if predictor.random_design:
        indices = np.hstack([predictor.random_design.indices, indices])
        values = np.hstack([predictor.random_design.values, values])
    dense_factor = np.insert(approximation.covariance_factor, index, 0.0, axis=0)
    sparse_factor = approximation.sparse_factor
    if sparse_factor is not None:
        zero_row = csr_array((1, sparse_factor.shape[1]))
        sparse_factor = vstack([sparse_factor[:index], zero_row, sparse_factor[index:]], "csr")
    approximation = replace(
        approximation,
        parameters=np.insert(approximation.parameters, index, 0.0),
        covariance_factor=np.column_stack([dense_factor, np.arange(len(dense_factor)) == index]),
        sparse_factor=sparse_factor,
    )
    return approximation, replace(predictor, random_design=RandomEffectDesign(indices, values))
