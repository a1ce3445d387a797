"""Derivatives by central differences."""

import itertools

import numpy as np


def estimate_jacobian(function, point, step=1e-5):
    """Return the Jacobian of `function`, with the coordinates of `point` along the last axis."""
    steps = step * np.eye(len(point))
    return np.stack([function(point + u) - function(point - u) for u in steps], axis=-1) / (
        2 * step
    )


def estimate_hessian(function, point, step=1e-3):
    """Return the Hessian of the scalar `function` with respect to `point`."""
    steps = step * np.eye(len(point))
    matrix = np.empty((len(point), len(point)))
    for i, j in itertools.combinations_with_replacement(range(len(point)), 2):
        u = steps[i]
        v = steps[j]
        corner_values = (a * b * function(point + a * u + b * v) for a in (-1, 1) for b in (-1, 1))
        matrix[i, j] = matrix[j, i] = sum(corner_values) / (4 * step**2)
    return matrix


def assert_same_covariance(actual, expected, tolerance):
    """Assert equality on the correlation scale, so that `tolerance` is scale invariant."""
    sd_products = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(actual / sd_products, expected / sd_products, rtol=0, atol=tolerance)
