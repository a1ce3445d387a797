import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import bayes_tobitgam as tg

FORMULA = "result ~ s(flow, by=site) + log(depth) + date"
OPTIONS = {"lower": "limit", "censored": "flag", "weights": "count", "kappa": 4}
SAS_ZERO = 16.0**-65


@pytest.fixture
def samples(data):
    rows = np.arange(len(data))
    return pd.DataFrame(
        {
            "result": data["y"].round(3),
            "limit": 0.0,
            "flag": data["y"].round(3) == 0,
            "count": 1 + rows % 2,
            "flow": data["x"],
            "depth": np.exp(data["z"]),
            "site": data["site"],
            "date": pd.date_range("2020-01-01", periods=len(data), unit="us"),
            "well": rows % 40,
            "half": rows % 2,
        }
    )


def compute_result_tables(fit, new_data):
    return [
        fit.predict(new_data, kind="observed"),
        fit.curves(at=new_data),
        fit.average(new_data, by="site"),
        fit.contrast({"depth": 1}, {"depth": 2}, over=new_data),
        fit.marginal_effects(new_data),
        fit.log_predictive(new_data).to_frame(),
    ]


def convert_headers_to_upper_case(table):
    return table.rename(columns=str.upper)


@pytest.mark.filterwarnings("ignore:Extrapolating")
@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.table,
        dict,
        lambda table: table.to_dict("list"),
        convert_headers_to_upper_case,
    ],
    ids="polars arrow series lists upper_case".split(),
)
def test_all_table_types_give_the_same_results(samples, convert, tmp_path):
    expected = tg.TobitGAM(FORMULA, samples, **OPTIONS).fit(cluster="well")
    fit = tg.TobitGAM(FORMULA, convert(samples), **OPTIONS).fit(cluster="well")
    fit.save(tmp_path / "fit.nc")
    for result in (fit, tg.load(tmp_path / "fit.nc")):
        pairs = zip(
            compute_result_tables(result, convert(samples)),
            compute_result_tables(expected, samples),
            strict=True,
        )
        for actual_table, expected_table in pairs:
            assert_frame_equal(actual_table, expected_table, atol=1e-6)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, dict, convert_headers_to_upper_case])
def test_fit_many_accepts_all_table_types(samples, convert):
    options = OPTIONS | {"by": "site", "folds": "half", "cluster": "well", "progress": False}
    actual, expected = (
        tg.fit_many("result ~ s(flow)", table, **options) for table in (convert(samples), samples)
    )
    assert len(actual) == 3
    assert_frame_equal(actual.predict(convert(samples)), expected.predict(samples))
    assert_frame_equal(
        actual.average(convert(samples), by="half"), expected.average(samples, by="half")
    )


def test_dict_of_series_keeps_their_index(data):
    data.index += 100
    columns = {"y": data["y"], "x": data["x"], "z": pa.array(data["z"].to_numpy())}
    actual, expected = (tg.TobitGAM("y ~ x + z", table, lower=0).fit() for table in (columns, data))
    assert_frame_equal(actual.predict(), expected.predict())


@pytest.mark.parametrize("convert", [pa.table, pl.DataFrame])
def test_dictionaries_dates_decimals_and_nulls_are_read(samples, convert):
    samples = samples.sort_values("site", ascending=False, ignore_index=True)
    columns = {
        "result": pa.array([Decimal(f"{value:.3f}") for value in samples["result"]]),
        "flag": pa.array([None, *samples["flag"][1:]]),
        "site": pa.array(samples["site"].tolist()).dictionary_encode(),
        "date": pa.array(samples["date"].dt.date),
        "well": pa.array([None, *(2**60 + samples["well"][1:])]),
    }
    formula = "result ~ site + date + re(well)"
    with pytest.warns(tg.TobitGAMWarning, match="Dropped 1 row"):
        fit = tg.TobitGAM(formula, convert(columns), censored="flag").fit()
    expected = tg.TobitGAM(formula, samples[1:], censored="flag").fit()
    assert_frame_equal(fit.coefficients(), expected.coefficients())


@pytest.mark.parametrize("convert", [pl.Series, pa.array, lambda x: pa.chunked_array([x])])
def test_per_row_arguments_accept_polars_and_arrow_arrays(samples, convert):
    model = tg.TobitGAM("result ~ s(flow)", samples, lower=0)
    wells = [f"W{well}" for well in samples["well"]]
    fold_labels = samples["half"].tolist()
    fit = model.fit(cluster=convert(wells), folds=convert(fold_labels))
    expected = model.fit(cluster=wells, folds=fold_labels)
    assert_frame_equal(fit.average(by=convert(wells)), expected.average(by=np.array(wells)))
    assert_series_equal(fit.folds, expected.folds)


@pytest.mark.parametrize(
    "invalid_table", [{"y": [1, 2], "x": [1]}, {"y": 1}, [[1, 2]], pa.array([1])]
)
def test_non_tabular_data_is_rejected(invalid_table):
    with pytest.raises(tg.DataError, match=r"data (cannot be read as a table|must be a pandas)"):
        tg.TobitGAM("y ~ x", invalid_table, lower=0)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("t", {"x": "T"}),
        ("flow", {"x": "Flow", "z": "FLOW"}),
        ("flow + Flow", {"x": "Flow"}),
    ],
)
def test_letter_case_matters_for_a_short_or_ambiguous_name(data, terms, names):
    with pytest.raises(tg.DataError, match="Letter case matters"):
        tg.TobitGAM(f"y ~ {terms}", data.rename(columns=names), lower=0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.astype(object),
        lambda table: table.astype("Float64"),
        lambda table: pd.read_csv(io.StringIO(table.to_csv(float_format="%.7g")), dtype=str),
    ],
    ids="floats objects nullable text".split(),
)
@pytest.mark.parametrize("limits", [{"lower": 0}, {"lower": "limit"}, {"censored": "flag"}])
def test_sas_zeros_are_read_as_zero(samples, convert, limits):
    clean = samples[["result", "limit", "flag", "half", "well"]].astype(float)
    clean["count"] = np.arange(len(clean)) % 7.0
    actual, expected = (
        tg.TobitGAM("result ~ C(half) + I(well > 0)", table, weights="count", **limits)
        for table in (convert(clean.replace(0.0, SAS_ZERO)), clean)
    )
    assert actual.counts == expected.counts
    assert_frame_equal(actual.fit().coefficients(), expected.fit().coefficients())


def test_sas_zero_group_key_is_read_as_zero(samples):
    samples["half"] = samples["half"].astype(float).replace(0.0, SAS_ZERO)
    assert list(tg.fit_many("result ~ flow", samples, by="half", lower=0, progress=False)) == [0, 1]
    fit = tg.TobitGAM("result ~ flow", samples, lower=0).fit()
    assert fit.average(by=samples["half"]).index.tolist() == [0, 1]
