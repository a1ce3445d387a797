"""Titers and minimum inhibitory concentrations, as laboratories write them."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam.data.number_formats import is_dilution_series

INF = np.inf


def test_double_equals_and_named_limits():
    bounds = tg.parse_results(["==8", "== 0.5", "<LDL", ">UDL"], limit=0.1, upper=64)
    np.testing.assert_array_equal(bounds, [(8, 8), (0.5, 0.5), (-INF, 0.1), (64, INF)])


@pytest.mark.parametrize("separator", [":", "/", " : "])
def test_titer_is_read_as_its_denominator(separator):
    cells = [cell.replace(":", separator) for cell in ["1:40", "<1:10", "1:20", "≥1:2560", "80"]]
    expected = [(40, 40), (-INF, 10), (20, 20), (2560, INF), (80, 80)]
    np.testing.assert_array_equal(tg.parse_results(cells), expected)


@pytest.mark.parametrize("cells", [["1/10", "1/20"], ["1/2015", "1/2016"], ["<=1/19", "1/19"]])
def test_titers_that_could_all_be_dates_are_rejected(cells):
    with pytest.raises(tg.DataError, match="may be a titer, a date"):
        tg.parse_results(cells)


@pytest.mark.parametrize("cells", [["1/64", "0.5"], ["1:40", 0.152778]])
def test_titers_mixed_with_fractions_are_rejected(cells):
    with pytest.raises(tg.DataError, match="between 0 and 1"):
        tg.parse_results(cells)


@pytest.mark.parametrize("cell", ["1:05", "2:40", "1:40:00", "1/4/2020", "1/100 mL", "1:0"])
def test_other_ratios_are_not_titers(cell):
    with pytest.raises(tg.DataError, match="in row 1"):
        tg.parse_results(["1:80", cell])


def test_new_rows_follow_the_fitted_notation():
    data = pd.DataFrame({"y": ["<1/10", "1/20", "1/40", "1/80", "1/160"]})
    fit = tg.TobitGAM("y ~ 1", data, transform="log").fit()
    assert fit.log_predictive(data.iloc[[1]])[1] == pytest.approx(fit.log_predictive(data)[1])


def test_error_for_mic_pairs_has_a_remedy_that_works():
    column = pd.Series(["<=0.5/9.5", "1/4", "8/4", ">64/4", 2])
    with pytest.raises(tg.DataError, match="MICs of two drugs") as error:
        tg.parse_results(column)
    assert "codes=" not in str(error.value)
    assert 'column.astype("string").str.split("/").str[0]' in str(error.value)
    bounds = tg.parse_results(column.astype("string").str.split("/").str[0])
    np.testing.assert_array_equal(bounds, [(-INF, 0.5), (1, 1), (8, 8), (64, INF), (2, 2)])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([4, 8, 8, 32], True),
        ([0.015, 0.03, 0.06, 0.12, 0.25, 0.5], True),
        ([10, 30, 270], True),
        ([0.01, 0.02, 0.03], False),
        ([1, 2, 5.6], False),
        ([0, 1, 2], False),
    ],
)
def test_dilution_series_is_recognized(values, expected):
    assert is_dilution_series(np.array(values, dtype=float)) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [None, "log"])
def test_frequent_lowest_dilution_is_not_treated_as_a_substituted_limit(transform):
    results = ["8"] * 60 + ["16"] * 10 + [">16"] * 5
    model = tg.TobitGAM("y ~ 1", {"y": ["<=4"] * 20 + results}, transform=transform)
    assert model.counts["exact"] == 70
    with pytest.warns(tg.TobitGAMWarning, match="substituted limits"):
        tg.TobitGAM("y ~ 1", {"y": results}, transform=transform)


def read_bounds(results, flags=None, **options):
    """Return the bounds that a model reads from `results`, in the response's units."""
    data = {"y": results} if flags is None else {"y": results, "flag": flags}
    model = tg.TobitGAM("y ~ 1", data, censored="flag" if flags else None, **options)
    response = model._model_frame.response
    return np.column_stack([response.lo, response.hi])


SIGNED_RESULTS = ["8", "16", "<4", "<=4", "≤4", ">64", ">=64", "≥64"]
SIGNED_BOUNDS = {
    "titer": [(8, 16), (16, 32), (-INF, 4), *[(-INF, 8)] * 2, (128, INF), *[(64, INF)] * 2],
    "mic": [(4, 8), (8, 16), (-INF, 2), *[(-INF, 4)] * 2, (64, INF), *[(32, INF)] * 2],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dilution", SIGNED_BOUNDS)
def test_signs_in_text_or_flags_select_the_end_of_a_step(dilution):
    expected = SIGNED_BOUNDS[dilution]
    np.testing.assert_array_equal(read_bounds(SIGNED_RESULTS, dilution=dilution), expected)
    numbers = [8, 16, 4, 4, 4, 64, 64, 64]
    flags = ["=", "", "<", "<=", "≤", ">", ">=", "≥"]
    np.testing.assert_array_equal(read_bounds(numbers, flags, dilution=dilution), expected)


@pytest.mark.filterwarnings("error")
def test_unmarked_numbers_are_censored_if_their_step_is_beyond_a_limit():
    options = {"lower": 10, "upper": 90, "dilution_factor": 3}
    titers = read_bounds([5, 10, 30, 90], dilution="titer", **options)
    np.testing.assert_allclose(titers, [(-INF, 10), (10, 30), (30, 90), (90, INF)])
    mics = read_bounds([10, 30, 90, 100], dilution="mic", **options)
    np.testing.assert_allclose(mics, [(-INF, 10), (10, 30), (30, 90), (90, INF)])


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([10, 10, 20, 40], "2 values equal to lower="),
        ([5, 30, 90, 270], "not in one 2-fold series"),
        ([5, 10, 40, 160, 640], "4-fold steps"),
    ],
)
def test_doubtful_series_warn(results, message):
    with pytest.warns(tg.TobitGAMWarning, match=message):
        read_bounds(results, lower=10, dilution="titer")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dilution": "titre"}, "dilution"),
        ({"dilution_factor": 1}, "a number above 1"),
        ({"dilution": None, "dilution_factor": 3}, "requires dilution="),
        ({"resolution": 1}, "cannot be combined with resolution="),
        ({"truncated": True}, "cannot be combined with truncated=True"),
        ({"hurdle": "1"}, "cannot be combined with hurdle="),
        ({"lower": -INF}, "zero or negative"),
    ],
)
def test_invalid_dilution_options_are_rejected(options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        read_bounds([0, 20, 40], **{"lower": 10, "dilution": "titer"} | options)


@pytest.fixture
def titers():
    """Return titers whose true log2 values are normal, with mean 6 + x and SD 1.5."""
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=1_500)
    steps = np.floor(rng.normal(6 + x, 1.5) - np.log2(10))
    text = pd.Series(10 * 2**steps).map("1:{:.0f}".format)
    return pd.DataFrame({"x": x, "y": text.mask(steps < 0, "<1:10").mask(steps > 5, ">1:320")})


@pytest.mark.filterwarnings("error::bayes_tobitgam.TobitGAMWarning")
def test_titers_recover_the_true_values_in_every_interface(titers, tmp_path):
    options = {"transform": "log2", "dilution": "titer"}
    fit = tg.TobitGAM("y ~ x", titers, **options).fit()
    np.testing.assert_allclose([*fit.coefficients()["estimate"], fit.sigma], [6, 1, 1.5], atol=0.2)
    assert "1.41 times the conventional" in " ".join(str(fit.summary()).split())

    fit.save(tmp_path / "fit.nc")
    loaded = tg.load(tmp_path / "fit.nc")
    pd.testing.assert_series_equal(loaded.log_predictive(titers), fit.log_predictive(titers))
    fits = tg.fit_many("y ~ x", titers.assign(g="a"), by="g", progress=False, **options)
    regressor = tg.TobitGAMRegressor("x", **options).fit(titers[["x"]], titers["y"])
    for other in (fits["a"], regressor.fit_):
        assert other.log_likelihood == pytest.approx(fit.log_likelihood)
