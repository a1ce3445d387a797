"""Standard normal points that are spread evenly in their leading coordinates."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from ..utils.typing import FloatArray

# Multiples of these irrational numbers fill the unit interval evenly, and independently.
_KRONECKER_STEPS = np.array([(5**0.5 - 1) / 2, 2**0.5, 3**0.5, 7**0.5, 11**0.5])
_GRID_SIZE = 201
# Errors that are added to these draws come from other seeds, and are therefore independent of them.
QUASI_RANDOM_SEED = 4_000


def build_normal_points(count: int, dimension: int) -> FloatArray:
    """Return `count` points in `dimension` coordinates, the same on every call.

    Each coordinate takes the same evenly spaced quantiles. The first is sorted, the next five
    follow a Kronecker sequence, and the rest are in random order.
    """
    leading = _build_leading_coordinates(count)[:dimension]
    remaining = np.tile(leading[0], (dimension - len(leading), 1))
    return np.vstack(
        [leading, np.random.default_rng(QUASI_RANDOM_SEED).permuted(remaining, axis=1)]
    ).T


def interpolate_in_scores(
    function: Callable[[FloatArray], FloatArray], scores: FloatArray
) -> FloatArray:
    """Return a smooth, positive and costly `function` of normal `scores`, from a grid of them."""
    grid = np.linspace(scores.min(), scores.max(), _GRID_SIZE)
    return np.exp(np.interp(scores, grid, np.log(function(grid))))


@lru_cache(maxsize=8)
def _build_leading_coordinates(count: int) -> FloatArray:
    """Return the sorted coordinate and the Kronecker ones, each in a row."""
    levels = (np.arange(count) + 0.5) / count
    coordinates = np.tile(ndtri(levels), (1 + len(_KRONECKER_STEPS), 1))
    for coordinate, step in zip(coordinates[1:], _KRONECKER_STEPS, strict=True):
        coordinate[np.argsort(levels * count * step % 1)] = coordinates[0]
    return coordinates
