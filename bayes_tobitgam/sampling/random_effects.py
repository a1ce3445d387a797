"""The map from whitened values to a nested term's random effects, given all outer terms.

Each group's effects are shifted and scaled by their normal posterior under the EP sites. The small
matrices are lists of rows, in which each entry is a PyTensor vector over the groups. A row of a
lower triangular matrix ends at the diagonal.
"""

from typing import Any

import pytensor.tensor as pt

from ..model.covariance import build_cholesky_rows
from ..model.layout import RandomEffectShape
from .arrays import NestedTermArrays

TensorRows = list[list[Any]]


def unwhiten_nested_effects(
    shape: RandomEffectShape,
    term: NestedTermArrays,
    hyperparameters: Any,
    z: Any,
    residuals: Any,
    variance_ratio: Any,
) -> tuple[list[Any], Any, Any]:
    """Return the effects, their sum in each row, and their log prior plus the log Jacobian.

    `residuals` is the EP sites' means minus the outer terms. `variance_ratio` is the variance of
    the noise and the inner terms, over its value at the mode.
    """
    group_count = term.information.shape[1]
    codes = term.group_codes
    unpooled_count = shape.effect_count if shape.is_correlated else shape.scale_count - 1
    information_vector = [
        pt.inc_subtensor(pt.zeros(group_count)[codes], term.residual_weights[j] * residuals)
        / variance_ratio
        for j in range(unpooled_count)
    ]
    information = [
        [term.information[i * unpooled_count + j] / variance_ratio for j in range(unpooled_count)]
        for i in range(unpooled_count)
    ]
    if shape.is_correlated:
        prior_factor = build_term_cholesky_rows(
            hyperparameters, term.hyperparameter_indices, unpooled_count
        )
        effects, log_density = _unwhiten_group_effects(
            prior_factor, information, information_vector, z, group_count
        )
        pooled_row_effects = 0.0
        pooled_segments = []
    else:
        effects, pooled_effects, log_density = _unwhiten_pooled_effects(
            term,
            hyperparameters,
            information=information,
            information_vector=information_vector,
            z=z,
            scaled_residuals=residuals / variance_ratio,
            variance_ratio=variance_ratio,
        )
        pooled_row_effects = (term.values[unpooled_count:].T * pooled_effects[codes]).sum(axis=1)
        pooled_segments = [pooled_effects.T.ravel()]
    row_effects = sum(term.values[j] * effect[codes] for j, effect in enumerate(effects))
    return effects + pooled_segments, row_effects + pooled_row_effects, log_density


def build_term_cholesky_rows(hyperparameters: Any, indices: Any, effect_count: int) -> TensorRows:
    """Return the Cholesky factor of a term's prior covariance.

    `indices` locates the term's log scales, and then its correlations, in `hyperparameters`.
    """
    parameter_count = effect_count * (effect_count + 1) // 2
    parameters = [hyperparameters[indices[j]] for j in range(parameter_count)]
    scales = [pt.exp(log_scale) for log_scale in parameters[:effect_count]]
    return build_cholesky_rows(scales, parameters[effect_count:])


def solve_lower_triangular_rows(rows: TensorRows, values: list[Any]) -> list[Any]:
    """Return the solution x of ``rows @ x = values``, by forward substitution."""
    solution: list[Any] = []
    for row, value in zip(rows, values, strict=True):
        solution.append((value - _compute_dot(row, solution)) / row[-1])
    return solution


def _compute_dot(first: list[Any], second: list[Any]) -> Any:
    """Return the dot product of two lists, over the length of the shorter."""
    return sum(a * b for a, b in zip(first, second, strict=False))


def _unwhiten_group_effects(
    prior_factor: TensorRows,
    information: TensorRows,
    information_vector: list[Any],
    z: Any,
    group_count: Any,
) -> tuple[list[Any], Any]:
    """Return the effects, and their log prior plus the log Jacobian.

    With L for `prior_factor`, the Cholesky factor of the prior covariance, the effects are L x,
    where x has a standard normal prior and the posterior precision ``I + L' information L``.
    """
    size = len(prior_factor)

    def multiply_by_transpose(vector: list[Any]) -> list[Any]:
        """Return ``L' vector``."""
        return [sum(prior_factor[i][j] * vector[i] for i in range(j, size)) for j in range(size)]

    information_times_factor = [multiply_by_transpose(row) for row in information]
    precision_factor: TensorRows = []
    for i in range(size):
        column = multiply_by_transpose([row[i] for row in information_times_factor])
        row = solve_lower_triangular_rows(precision_factor, column[:i])
        precision_factor.append([*row, pt.sqrt(1 + column[i] - _compute_dot(row, row))])
    means = solve_lower_triangular_rows(precision_factor, multiply_by_transpose(information_vector))
    shifted = [mean + z[j * group_count : (j + 1) * group_count] for j, mean in enumerate(means)]
    # With its rows and columns reversed, the transposed factor is lower triangular too.
    reversed_transpose = [
        [precision_factor[i][j] for i in reversed(range(j, size))] for j in reversed(range(size))
    ]
    standardized = solve_lower_triangular_rows(reversed_transpose, shifted[::-1])[::-1]
    log_density = -sum(
        pt.sum(x**2 / 2 + pt.log(row[-1]))
        for x, row in zip(standardized, precision_factor, strict=True)
    )
    return [_compute_dot(row, standardized) for row in prior_factor], log_density


def _unwhiten_pooled_effects(
    term: NestedTermArrays,
    hyperparameters: Any,
    information: TensorRows,
    information_vector: list[Any],
    z: Any,
    scaled_residuals: Any,
    variance_ratio: Any,
) -> tuple[list[Any], Any, Any]:
    """Return the unpooled effects, the pooled ones, and their log prior plus the log Jacobian.

    The pooled effects share a scale, so in the eigenbasis of their information they are independent
    at any value of it. The unpooled effects (a group's level and slope) are computed with the
    pooled ones integrated out, and then the pooled effects given those.
    """
    pooled = term.pooled
    assert pooled is not None
    unpooled_count = len(information_vector)
    tau = pt.exp(hyperparameters[term.hyperparameter_indices])
    group_count, pooled_count = pooled.eigenvalues.shape
    pooled_shape = (group_count, pooled_count)
    eigenvectors = pooled.eigenvectors.reshape((group_count, pooled_count, pooled_count))
    weighted_residuals = (term.residual_weights[unpooled_count:] * scaled_residuals).T
    group_sums = pt.inc_subtensor(pt.zeros(pooled_shape)[term.group_codes], weighted_residuals)
    pooled_vector = (eigenvectors * group_sums[:, :, None]).sum(axis=1)
    precision = pooled.eigenvalues / variance_ratio + 1 / tau[-1] ** 2
    cross = [
        pooled.cross_information[j].reshape(pooled_shape) / variance_ratio
        for j in range(unpooled_count)
    ]

    # Without the calls to `specify_shape`, PyTensor 2 takes many minutes to infer the shapes.
    def compute_schur_term(first: Any, second: Any) -> Any:
        """Return ``first' inverse(precision) second`` for each group."""
        return pt.specify_shape((first * second / precision).sum(axis=1), group_count)

    marginal_information = [
        [entry - compute_schur_term(cross[i], cross[j]) for j, entry in enumerate(row)]
        for i, row in enumerate(information)
    ]
    marginal_vector = [
        entry - compute_schur_term(cross[j], pooled_vector)
        for j, entry in enumerate(information_vector)
    ]
    diagonal_factor = [[0.0] * j + [tau[j]] for j in range(unpooled_count)]
    effects, log_density = _unwhiten_group_effects(
        diagonal_factor, marginal_information, marginal_vector, z, group_count
    )
    effects = [pt.specify_shape(effect, group_count) for effect in effects]

    pooled_vector -= sum(cross[j] * effect[:, None] for j, effect in enumerate(effects))
    z_pooled = z[unpooled_count * group_count :].reshape(pooled_shape)
    rotated = pooled_vector / precision + z_pooled / pt.sqrt(precision)
    log_density -= pt.sum((rotated / tau[-1]) ** 2 + pt.log(precision * tau[-1] ** 2)) / 2
    pooled_effects = (eigenvectors * rotated[:, None, :]).sum(axis=2)
    return effects, pt.specify_shape(pooled_effects, pooled_shape), log_density
