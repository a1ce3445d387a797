"""The flag 1 means censored only in a boolean column, and not among numeric remark codes."""

import numpy as np
import pytest

import bayes_tobitgam as tg


@pytest.mark.parametrize("flags", [[1, 1, 1], [1, 0, 1]])
def test_flag_1_needs_a_code_if_codes_maps_another_numeric_flag(flags):
    with pytest.raises(tg.DataError, match=r"codes=\{1: meaning\}"):
        tg.parse_results([1.0, 2, 3], flags=flags, codes={10: "left"})
    bounds = tg.parse_results([1.0, 2, 3], flags=[1, 1, 1], codes={1: "exact", 10: "left"})
    assert bounds["lo"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("codes", [{-999: "left"}, {9: "missing"}])
def test_sentinel_and_missing_codes_leave_a_column_boolean(codes):
    bounds = tg.parse_results([1.0, 2, 3], flags=[1, 0, 0], codes=codes)
    assert bounds["lo"].tolist() == [-np.inf, 2, 3]
