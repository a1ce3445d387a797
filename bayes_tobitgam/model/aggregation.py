"""Weighted sums over rows, and the propagation of their uncertainty by the delta method."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.sparse import csc_array, csr_array, diags_array
from scipy.special import expit, logit

from ..utils.typing import FloatArray, IntArray

# The scale on which an estimate's interval is symmetric.
IntervalScale = Literal["identity", "log", "logit"]

# Estimates with their uncertainty: for a fit, a `DeltaMethodEstimate`; for a posterior, an array
# with a row for each estimate and a column for each draw.
UncertainEstimate = Any


@dataclass(frozen=True)
class Aggregation:
    """Weighted sums of rows by group.

    Attributes
    ----------
    codes
        Each row's group, from 0 to ``group_count - 1``.
    weights
        Each row's weight in the sum of its group.
    group_count
        The number of sums.
    """

    codes: IntArray
    weights: FloatArray
    group_count: int

    def to_matrix(self) -> csc_array | FloatArray:
        """Return the matrix that maps the rows' values to the groups' sums."""
        if self.group_count == 1:
            return self.weights[None]
        row_count = len(self.codes)
        column_pointers = np.arange(row_count + 1)
        return csc_array((self.weights, self.codes, column_pointers), (self.group_count, row_count))

    def scale_weights(self, factors: FloatArray) -> "Aggregation":
        """Return the aggregation with each row's weight multiplied by its factor."""
        return Aggregation(self.codes, self.weights * factors, self.group_count)

    def select_rows(self, indices: IntArray) -> "Aggregation":
        """Return the aggregation of the rows at `indices`, into the same groups."""
        return Aggregation(self.codes[indices], self.weights[indices], self.group_count)

    def select_chunk(self, rows: slice) -> tuple[IntArray, "Aggregation"]:
        """Return the groups that occur in `rows`, and the rows' aggregation into only those."""
        codes = self.codes[rows]
        if self.group_count > 1:
            group_indices, codes = np.unique(codes, return_inverse=True)
        else:
            group_indices = np.array([0])
        return group_indices, Aggregation(codes, self.weights[rows], len(group_indices))


@dataclass(frozen=True)
class DeltaMethodEstimate:
    """Estimates whose errors are, to first order, linear in independent standard normal variables.

    The arithmetic operators propagate those errors.

    Attributes
    ----------
    value
        The point estimates.
    dense_loadings
        The coefficients of the variables that all estimates depend on, with a row per estimate.
    sparse_loadings
        The coefficients of the variables that belong to single groups of the random effects.
    """

    value: FloatArray
    dense_loadings: FloatArray
    sparse_loadings: csr_array

    @property
    def standard_error(self) -> FloatArray:
        """The standard error of each estimate."""
        dense_variance = np.vecdot(self.dense_loadings, self.dense_loadings)
        return np.sqrt(dense_variance + self.sparse_loadings.power(2).sum(axis=1))

    def apply_chain_rule(self, value: FloatArray, derivative: FloatArray) -> "DeltaMethodEstimate":
        """Return a function of each estimate, given the function's value and derivative there."""
        return DeltaMethodEstimate(
            value,
            self.dense_loadings * derivative[:, None],
            diags_array(derivative) @ self.sparse_loadings,
        )

    def __add__(self, other: "DeltaMethodEstimate") -> "DeltaMethodEstimate":
        """Return the elementwise sum."""
        return DeltaMethodEstimate(
            self.value + other.value,
            self.dense_loadings + other.dense_loadings,
            self.sparse_loadings + other.sparse_loadings,
        )

    def __sub__(self, other: "DeltaMethodEstimate") -> "DeltaMethodEstimate":
        """Return the elementwise difference."""
        return self + other.apply_chain_rule(-other.value, np.full(len(other.value), -1.0))

    def __truediv__(self, other: "DeltaMethodEstimate") -> "DeltaMethodEstimate":
        """Return the elementwise ratio, by the quotient rule."""
        ratio = self.value / other.value
        difference = self - other.apply_chain_rule(self.value, ratio)
        return difference.apply_chain_rule(ratio, 1 / other.value)

    def __rmatmul__(self, matrix: csr_array) -> "DeltaMethodEstimate":
        """Return the linear combinations in the rows of `matrix`."""
        return DeltaMethodEstimate(
            matrix @ self.value, matrix @ self.dense_loadings, matrix @ self.sparse_loadings
        )


def shift_on_link_scale(value: FloatArray, change: FloatArray, link: IntervalScale) -> FloatArray:
    """Return ``value + change`` to first order, with the step taken on the scale of `link`.

    The result therefore stays in the link's domain. Where it is undefined, `value` is returned.
    """
    with np.errstate(all="ignore"):
        if link == "logit":
            shifted = expit(logit(value) + change / (value * (1 - value)))
        elif link == "log":
            shifted = value * np.exp(change / value)
        else:
            shifted = value + change
    return np.where(np.isnan(shifted), value, shifted)
