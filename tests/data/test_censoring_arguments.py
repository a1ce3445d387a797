import dataclasses

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg

INF = np.inf


def read_bounds(columns, response="y", **options):
    """Return the (lo, hi) bounds that the model parses for each row."""
    model = tg.TobitGAM(f"{response} ~ 1", pd.DataFrame(columns), **options)
    parsed = model._model_frame.response
    return list(zip(parsed.lo, parsed.hi, strict=True))


def test_values_at_or_beyond_a_limit_are_censored_at_it():
    with pytest.warns(tg.TobitGAMWarning, match="2 values of 'y' lay beyond"):
        actual = read_bounds({"y": [0, 1, 2, 5, 7]}, lower=1, upper=5)
    assert actual == [(-INF, 1), (-INF, 1), (2, 2), (5, INF), (5, INF)]


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]"])
def test_limit_is_compared_at_the_lower_precision(dtype):
    float32_values = pd.Series([0.1, 0.5], dtype=dtype)
    assert read_bounds({"y": float32_values}, lower=0.1)[0] == (-INF, 0.1)
    assert read_bounds({"y": [0.1, 0.7], "limit": float32_values}, lower="limit")[0][0] == -INF


def test_flag_takes_precedence_over_limits():
    columns = {"y": [0.5, 0.5, 3, 100, 100, 2], "flag": [True, False, True, True, False, None]}
    assert read_bounds(columns, censored="flag", lower=1, upper=100) == [
        (-INF, 1),
        (0.5, 0.5),
        (-INF, 3),
        (100, INF),
        (100, 100),
        (2, 2),
    ]


def test_converting_units_does_not_turn_non_detects_into_values():
    assert read_bounds({"y": [0.5 * 0.1 * 3, 1.0]}, lower=0.15)[0] == (-INF, 0.15)


def test_missing_flagged_value_uses_the_only_declared_limit():
    columns = {"y": [None, 2], "flag": [True, False]}
    assert read_bounds(columns, censored="flag", upper=4)[0] == (4, INF)
    with pytest.raises(tg.DataError, match="either limit"):
        read_bounds(columns, censored="flag", lower=1, upper=4)


def test_text_and_symbol_flags_are_parsed():
    columns = {"y": 1, "flag": ["left", "<", "RIGHT", " > ", "none", "=", ""]}
    assert read_bounds(columns, censored="flag") == [(-INF, 1)] * 2 + [(1, INF)] * 2 + [(1, 1)] * 3


def test_interval_from_zero_is_left_censored_under_a_log():
    columns = {"lo": [0, 10, 10, 100], "hi": [10, 10, 100, None]}
    actual = read_bounds(columns, "interval(lo, hi)", transform="log10")
    np.testing.assert_allclose(actual, [(-INF, 1), (1, 1), (1, 2), (2, INF)])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"y": [1, 2]}, {}, "No censoring is declared"),
        ({"y": [1, 2]}, {"lower": 3, "upper": 1}, "not below the upper"),
        ({"y": [1, INF]}, {"lower": 0}, "infinite in row 1"),
        ({"y": [0, 2]}, {"lower": 0, "transform": "log"}, "row 0. Such a value has no logarithm"),
        ({"y": [None, 2], "f": [1, 0]}, {"censored": "f"}, "has no limit in row 0"),
        ({"y": [1, 2], "f": ["maybe", "<"]}, {"censored": "f"}, "'maybe'"),
        ({"a": [1, 2], "b": [1, 1]}, {"response": "interval(a, b)"}, "no value in row 1"),
        ({"y": [1, 2]}, {"lower": "limit"}, "no column 'limit'"),
        ({"y": []}, {"lower": 0}, "no rows"),
    ],
)
def test_invalid_responses_are_rejected(columns, options, message):
    with pytest.raises(tg.DataError, match=message):
        read_bounds(columns, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"kappa": 1},
        {"kappa": 4.5},
        {"kappa": []},
        {"kappa": "5"},
        {"knots": "even"},
        {"transform": "cube root"},
        {"prior": "vague"},
        {"upper": [1, 2]},
        {"upper": np.nan},
        {"censored": True},
    ],
    ids=str,
)
def test_error_names_the_invalid_argument(data, options):
    with pytest.raises(tg.TobitGAMError, match=next(iter(options))):
        tg.TobitGAM("y ~ s(x)", data, lower=0, **options)


def test_model_is_immutable_and_independent_of_the_input_table(data):
    original = data.copy()
    model = tg.TobitGAM("y ~ s(x) + z", data, lower=0, kappa=4)
    expected = model.fit().predict()
    pd.testing.assert_frame_equal(data, original)
    data.loc[:, ["x", "y", "z"]] = 1.0
    pd.testing.assert_frame_equal(model.fit().predict(), expected)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.formula = "y ~ z"
