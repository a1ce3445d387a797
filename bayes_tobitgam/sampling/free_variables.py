"""The reference model's free variables, their prior densities, and its data matrix `x`.

Everything here is computed with NumPy, without importing PyMC.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ..distributions.priors import (
    STANDARD_NORMAL_PRIOR,
    FlatPrior,
    PriorDistribution,
    ScalePriorVector,
)
from ..model.coefficient_priors import CoefficientPrior
from ..model.covariance import compute_term_factor
from ..model.layout import ParameterLayout
from ..model.linear_predictor import LinearPredictor
from ..model.parameter_blocks import ParameterBlock, build_parameter_blocks
from ..model.prior import Prior
from ..utils.typing import FloatArray, IntArray

# Besides the parameter blocks, the standardized unpenalized coefficients have top-level priors.
COEFFICIENT_BLOCK = "coefficients"


@dataclass(frozen=True)
class PriorVariable:
    """A free variable with a top-level prior, which supplies some or all elements of a block.

    Attributes
    ----------
    name
        The name in the PyMC model, and in ArviZ's groups.
    block_name
        The name of a parameter block, or `COEFFICIENT_BLOCK`.
    prior
        The variable's distribution.
    dimension
        The name of the coordinate that labels the elements, or None for a scalar.
    indices
        Its elements in the block, or None if it is the whole block.
    coefficient_prior
        The user's prior that converts the block's standard scores to the variable, if any.
    """

    name: str
    block_name: str
    prior: PriorDistribution
    dimension: str | None
    indices: IntArray | None = None
    coefficient_prior: CoefficientPrior | None = None

    def from_block(self, block_values: FloatArray) -> FloatArray:
        """Return the variable's values, given the block's elements along the last axis."""
        if self.indices is None:
            return block_values
        values = block_values[..., self.indices]
        if self.coefficient_prior:
            values = self.coefficient_prior.to_values(values)
        return values if self.dimension else values[..., 0]

    def to_block(self, values: Any) -> Any:
        """Return the block's elements at `indices`, for an array or a PyTensor variable."""
        elements = values if self.dimension else values[..., None]
        if self.coefficient_prior:
            return self.coefficient_prior.to_standardized(elements)
        return elements


def list_prior_variables(layout: ParameterLayout, prior: Prior) -> list[PriorVariable]:
    """Return a variable for each prior that the user gave, and for each block's defaults."""
    variables = []
    for block in build_parameter_blocks(layout, prior):
        if isinstance(block.prior, ScalePriorVector):
            variables += _list_tau_variables(block, block.prior)
        else:
            variable = PriorVariable(block.variable_name, block.name, block.prior, block.dimension)
            variables.append(variable)
    return variables + _list_coefficient_variables(prior)


def assemble_blocks(
    variables: list[PriorVariable], values: dict[str, Any], concatenate: Any = np.concatenate
) -> dict[str, Any]:
    """Return each block's values by its name. For PyTensor `values`, pass its `concatenate`."""
    blocks = {}
    for block_name in dict.fromkeys(variable.block_name for variable in variables):
        parts = [variable for variable in variables if variable.block_name == block_name]
        if parts[0].indices is None:
            blocks[block_name] = values[parts[0].name]
            continue
        elements = concatenate([part.to_block(values[part.name]) for part in parts], axis=-1)
        order = np.argsort(np.r_[*(part.indices for part in parts)])
        blocks[block_name] = elements[..., order]
    return blocks


def to_free_variables(
    layout: ParameterLayout, prior: Prior, parameters: FloatArray
) -> dict[str, FloatArray]:
    """Return the free variables' values, given parameter vectors along the last axis."""
    values = _compute_prior_variables(layout, prior, parameters)
    if prior.scale_count:
        tau = np.sqrt(parameters[..., layout.variances])
        coefficients = _apply_correlations(layout, parameters, power=-1)[..., layout.coefficients]
        penalized = coefficients[..., ~prior.is_unpenalized]
        values["standard_penalised"] = penalized / prior.compute_penalized_sd(tau)
    return values


def from_free_variables(
    layout: ParameterLayout, prior: Prior, values: dict[str, Any]
) -> FloatArray:
    """Return parameter vectors along the last axis, given the free variables' values."""
    shift, matrix = prior.compute_standardization(layout)
    blocks = assemble_blocks(list_prior_variables(layout, prior), values)
    standardized = blocks[COEFFICIENT_BLOCK]
    parameters = np.empty((*standardized.shape[:-1], layout.size))
    for block in build_parameter_blocks(layout, prior):
        parameters[..., block.indices] = block.transform.to_stored(blocks[block.name])
    coefficients = parameters[..., layout.coefficients]
    coefficients[..., prior.is_unpenalized] = shift + standardized @ matrix.T
    if prior.scale_count:
        tau = np.sqrt(parameters[..., layout.variances])
        coefficients[..., ~prior.is_unpenalized] = (
            prior.compute_penalized_sd(tau) * values["standard_penalised"]
        )
    return _apply_correlations(layout, parameters, power=1)


def build_pymc_matrix(
    linear_predictor: LinearPredictor, ar_indices: IntArray | None = None
) -> FloatArray:
    """Return the reference model's `x`: the design matrix, and the other inputs of each row's mu.

    The extra columns are any offset, the index in `u` of each random effect, the covariate that
    each multiplies, and the row's index in the AR process. An index of -1 means that there is none,
    which is the default for `ar_indices`.
    """
    layout = linear_predictor.layout
    columns: list[Any] = [linear_predictor.x]
    if linear_predictor.offset is not None:
        columns.append(linear_predictor.offset)
    random_design = linear_predictor.random_design
    if random_design:
        columns.append((random_design.indices - layout.random_effects.start).clip(-1))
        columns.append(random_design.values)
    if layout.has_ar:
        columns.append(np.full(len(linear_predictor), -1) if ar_indices is None else ar_indices)
    return np.column_stack(columns)


def compute_log_prior_densities(
    prior: Prior, layout: ParameterLayout, draws: FloatArray
) -> dict[str, FloatArray]:
    """Return the log density of each top-level prior, by the name of its free variable.

    The densities of effects given their scale are omitted: power-scaling those would change the
    model, and not its prior.
    """
    values = _compute_prior_variables(layout, prior, draws)
    log_densities = {
        variable.name: variable.prior.compute_log_density(values[variable.name])
        for variable in list_prior_variables(layout, prior)
    }
    if prior.is_flat:  # Of the coefficients, only the shape parameters then have a proper prior.
        del log_densities["standard_coefficients"]
        for index, shape in enumerate(layout.family_spec.estimated_shapes, layout.shapes.start):
            standardized = draws[..., index] / shape.prior_sd
            log_densities[shape.name] = STANDARD_NORMAL_PRIOR.compute_log_density(standardized)
    return log_densities


def _compute_prior_variables(
    layout: ParameterLayout, prior: Prior, parameters: FloatArray
) -> dict[str, FloatArray]:
    """Return each `PriorVariable`'s values, given parameter vectors along the last axis."""
    blocks = {
        block.name: block.get_value(parameters) for block in build_parameter_blocks(layout, prior)
    }
    shift, matrix = prior.compute_standardization(layout)
    unpenalized = parameters[..., np.flatnonzero(prior.is_unpenalized)] - shift
    blocks[COEFFICIENT_BLOCK] = unpenalized @ np.linalg.inv(matrix).T
    return {
        variable.name: variable.from_block(blocks[variable.block_name])
        for variable in list_prior_variables(layout, prior)
    }


def _list_tau_variables(block: ParameterBlock, prior: ScalePriorVector) -> list[PriorVariable]:
    """Return a variable for each of the user's keys, and one for the scales that have none."""
    keys = [prior.user_keys.get(index, "default") for index in range(len(prior.elements))]
    if not prior.user_keys:
        stacked = prior.stack_elements(np.arange(len(keys)))
        return [PriorVariable(block.variable_name, block.name, stacked, block.dimension)]
    variables = []
    for key in dict.fromkeys(keys):
        indices = np.flatnonzero([other == key for other in keys])
        distribution = (
            prior.stack_elements(indices) if len(indices) > 1 else prior.elements[indices[0]]
        )
        variables.append(_build_named_variable(f"tau_{key}", block.name, distribution, indices))
    return variables


def _list_coefficient_variables(prior: Prior) -> list[PriorVariable]:
    """Return a variable for each of the user's priors, and one for any other coefficients."""
    variables = []
    is_default = np.ones(prior.is_unpenalized.sum(), bool)
    for user_prior in prior.coefficient_priors:
        variable = _build_named_variable(
            user_prior.variable_name, COEFFICIENT_BLOCK, user_prior.distribution, user_prior.indices
        )
        variables.append(replace(variable, coefficient_prior=user_prior))
        is_default[user_prior.indices] = False
    if is_default.any():
        variable = PriorVariable(
            "standard_coefficients",
            COEFFICIENT_BLOCK,
            FlatPrior() if prior.is_flat else STANDARD_NORMAL_PRIOR,
            dimension="unpenalised",
            indices=None if is_default.all() else np.flatnonzero(is_default),
        )
        variables.append(variable)
    return variables


def _build_named_variable(
    name: str, block_name: str, prior: PriorDistribution, indices: IntArray
) -> PriorVariable:
    """Return the variable for the elements `indices`, which is a scalar if there is one."""
    # To xarray a slash separates groups, and to PyMC a double colon separates models.
    name = name.replace("/", "\N{DIVISION SLASH}").replace("::", "\N{PROPORTION}")
    dimension = f"{name}_dim" if len(indices) > 1 else None
    return PriorVariable(name, block_name, prior, dimension, indices)


def _apply_correlations(
    layout: ParameterLayout, parameters: FloatArray, power: Literal[1, -1]
) -> FloatArray:
    """Return `parameters` with the random effects correlated, or if `power` is -1 decorrelated."""
    transformed = parameters.copy()
    for term in layout.random_terms:
        if not term.correlation_count:
            continue
        factor = compute_term_factor(term, np.moveaxis(parameters, -1, 0))
        factor = np.moveaxis(factor, (0, 1), (-2, -1))
        matrix = factor / np.sqrt(parameters[..., None, term.variances])
        effects = parameters[..., term.coefficients].reshape(*factor.shape[:-1], -1)
        product = np.linalg.matrix_power(matrix, power) @ effects
        transformed[..., term.coefficients] = product.reshape(*parameters.shape[:-1], -1)
    return transformed
