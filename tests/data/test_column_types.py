"""Labels that resemble dates or numbers, and the column types of Polars and Arrow."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam.data.columns import infer_column_kind

RESPONSE = [1.0, 2.0, 4.0, 3.0, 4.0, 6.0]
UNSUPPORTED_COLUMNS = {
    "list": pl.Series([["a", "b"]] * 6),
    "struct": pl.Series([{"a": 1}] * 6),
    "int128": pl.Series(range(6), dtype=pl.Int128),
    "time": pl.Series(range(6)).cast(pl.Time),
}


def fit_coefficients(data, formula="y ~ x"):
    return tg.TobitGAM(formula, data, lower=0).fit().coefficients().iloc[:, 0]


def expand_labels(template):
    return [template.format(number) for number in range(1, 29)]


@pytest.mark.parametrize(
    "labels",
    [
        *map(expand_labels, ["HK/{}/68", "MW-{}-15", "W-{}-15", "A/Perth/{}/2009", "Marsh {}"]),
        ["Perth/16/2009", "Texas/50/2012"],
        ["Outfall 1-2-15", "Outfall 1-3-15"],
        ["1. Wheat", "2. Soy", "3. Corn"],
        ["1) Low", "2) High"],
        ["1 Wheat", "2 Soy"],
        ["1st", "2nd", "3rd"],
        ["2,4-D", "5-FU"],
    ],
    ids=lambda labels: labels[0],
)
def test_labels_are_a_factor(labels):
    data = pd.DataFrame({"x": labels * 2, "y": np.arange(1.0, 2 * len(labels) + 1)})
    # The two rows of level k have a mean that is k above the first level's.
    effects = np.sort(fit_coefficients(data).to_numpy()[1:])
    base_index = labels.index(min(labels))
    expected = np.delete(np.arange(len(labels)), base_index) - base_index
    np.testing.assert_allclose(effects, expected, atol=1e-4)


@pytest.mark.parametrize(
    "template",
    ["Jan {}, 2015", "Okt {}, 2015", "{} Okt 2015", "Montag {}.01.2015", "W{}-2015", "2015-W{}"],
)
def test_dates_are_not_a_factor(template):
    assert infer_column_kind(pd.Series(expand_labels(template))) == "time"


@pytest.mark.parametrize(
    "cells", [["5 mg", "10 mg"], ["5 days", "7 days"], ["1.5 feet", "2 yards"], ["1.e3", "2.e3"]]
)
def test_quantities_are_not_a_factor(cells):
    assert infer_column_kind(pd.Series(cells)) == "number"


@pytest.mark.parametrize("convert", [pl.DataFrame, dict])
def test_unused_columns_may_have_any_type(convert):
    data = convert({"y": RESPONSE, "x": ["a", "b", "c"] * 2, **UNSUPPORTED_COLUMNS})
    fit = tg.TobitGAM("y ~ x", data, lower=0).fit()
    np.testing.assert_allclose(fit.predict(data)["estimate"], [2, 3, 5] * 2, atol=0.05)


def test_arrow_table_with_an_unsupported_column_keeps_its_index():
    for index in (pd.Index(list("uvwxyz"), name="id"), pd.RangeIndex(10, 16)):
        data = pa.table(pd.DataFrame({"y": RESPONSE, "x": range(6)}, index))
        data = data.append_column("time", pa.array(range(6), pa.time64("ns")))
        predictions = tg.TobitGAM("y ~ x", data, lower=0).fit().predict()
        pd.testing.assert_index_equal(predictions.index, index)


@pytest.mark.parametrize("name", UNSUPPORTED_COLUMNS)
def test_used_column_of_an_unsupported_type_is_named(name):
    data = pl.DataFrame({"y": RESPONSE, "x": UNSUPPORTED_COLUMNS[name]})
    with pytest.raises(tg.DataError, match=r"Column 'x' has a data type.*\.cast\("):
        tg.TobitGAM("y ~ x", data, lower=0)


def test_lazy_frame_error_names_collect():
    with pytest.raises(tg.DataError, match=r"data\.collect\(\)"):
        tg.TobitGAM("y ~ 1", pl.LazyFrame({"y": RESPONSE}), lower=0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: data,
        lambda data: data.to_arrow(),
        lambda data: data.to_pandas(use_pyarrow_extension_array=True),
        lambda data: dict(data.to_pandas(use_pyarrow_extension_array=True)),
    ],
    ids=["polars", "arrow", "arrow_backed", "dict"],
)
@pytest.mark.parametrize(
    ("dtype", "expected"), [(pl.Categorical, [3, 2, -1]), (pl.Enum(["2", "1", "0"]), [2, 3, 1])]
)
def test_arrow_categorical_is_a_factor_in_its_order(convert, dtype, expected):
    # The means of levels "0", "1" and "2" are 3, 5 and 2.
    data = pl.DataFrame({"y": RESPONSE, "x": pl.Series(["2", "0", "1"] * 2, dtype=dtype)})
    np.testing.assert_allclose(fit_coefficients(convert(data)), expected, atol=1e-4)


def test_arrow_backed_table_is_not_modified():
    data = pl.DataFrame({"y": RESPONSE, "x": pl.Series(["a", "b"] * 3, dtype=pl.Categorical)})
    data = data.to_pandas(use_pyarrow_extension_array=True)
    tg.TobitGAM("y ~ x", data, lower=0)
    assert isinstance(data["x"].dtype, pd.ArrowDtype)
