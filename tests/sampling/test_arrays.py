"""Flattening and mapping the dataclasses of arrays that the whitened models take."""

import numpy as np

from bayes_tobitgam.sampling.arrays import DesignArrays, RowArrays, flatten_arrays, map_arrays


def test_flatten_arrays_names_each_array_by_its_path_and_skips_none():
    rows = RowArrays(DesignArrays(np.eye(2), None), value=np.ones(2), weights=None)
    named_arrays = flatten_arrays((None, rows))
    assert list(named_arrays) == ["arrays__1__predictors__mean_matrix", "arrays__1__value"]
    assert named_arrays["arrays__1__value"] is rows.value


def test_map_arrays_preserves_the_structure():
    rows = RowArrays(DesignArrays(np.eye(2), None), value=np.ones(2), weights=None)
    expected = (RowArrays(DesignArrays((2, 2), None), value=(2,), weights=None), None)
    assert map_arrays(lambda _, array: array.shape, (rows, None)) == expected
