"""`units=` and `target_unit=`, against the same rows written in one unit."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg

OPTIONS = {"lower": "limit", "transform": "log"}


def make_tables(row_count=120):
    """Return a table in mg/L, and the same rows with two thirds of them in ug/L."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    site = np.arange(row_count) % 4
    micrograms = np.exp(3 + x / 2 + site / 3 + rng.normal(0, 0.6, row_count)).round().clip(18)
    is_micrograms = np.arange(row_count) % 3 > 0
    columns = {"y": micrograms, "limit": 18.0, "step": 1.0, "criterion": 30.0 + site}
    uniform = pd.DataFrame({"x": x, "site": site.astype(str)})
    uniform["site"] = "S" + uniform["site"]
    mixed = uniform.assign(Units=np.where(is_micrograms, "ug/l", "mg/L"))
    for name, values in columns.items():
        uniform[name] = values / 1000
        mixed[name] = np.where(is_micrograms, values, values / 1000)
    return uniform, mixed


def assert_same_fit(actual, expected):
    pd.testing.assert_frame_equal(actual.coefficients(), expected.coefficients(), rtol=1e-6)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


@pytest.mark.parametrize(
    "options",
    [{}, {"resolution": "step"}, {"lower": 0.018}, {"censored": "flag"}, {"resolution": 0.001}],
)
def test_mixed_units_give_the_fit_in_one_unit(options):
    uniform, mixed = make_tables()
    uniform["flag"] = mixed["flag"] = uniform["y"] == uniform["limit"]
    options = OPTIONS | options
    actual = tg.TobitGAM("y ~ x", mixed, units="units", target_unit="mg/L", **options).fit()
    assert_same_fit(actual, tg.TobitGAM("y ~ x", uniform, **options).fit())
    assert "mg/L, converted from ug/l" in str(actual.summary())


def test_interval_bounds_are_converted():
    uniform, mixed = (
        data.assign(lo=data["y"].where(data["y"] > data["limit"])) for data in make_tables()
    )
    actual = tg.TobitGAM("interval(lo, y) ~ x", mixed, units="Units", target_unit="mg/l").fit()
    assert_same_fit(actual, tg.TobitGAM("interval(lo, y) ~ x", uniform).fit())


def test_the_default_target_is_the_most_frequent_unit_in_any_spelling():
    uniform, mixed = make_tables()
    mixed.loc[mixed.index % 6 == 1, "Units"] = "µg/L"
    mixed.loc[mixed.index % 6 == 2, "Units"] = "UG/L"
    mixed.loc[mixed.index % 6 == 4, "Units"] = "mcg/l"
    actual = tg.TobitGAM("y ~ x", mixed, units="Units", **OPTIONS).fit()
    expected = tg.TobitGAM("y ~ x", uniform, **OPTIONS).fit()
    np.testing.assert_allclose(actual.predict(), 1000 * expected.predict(), rtol=1e-6)


def estimate_conversion_factor(source, target):
    data = pd.DataFrame({"y": [1.0, 2.0, 3.0], "unit": source})
    model = tg.TobitGAM("y ~ 1", data, lower=0, units="unit", target_unit=target)
    return model.fit().coefficients()["estimate"].item() / 2


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("MG/L", "ng/mL", 1e3),
        ("mg/dL", "g/L", 1e-2),
        ("mg/m³", "ug/L", 1),
        ("g/cm3", "kg/m3", 1e3),
        ("mg/kg", "ng/g", 1e3),
        ("mg L-1", "ug per L", 1e3),
        ("mg/l as N", "ug N/L", 1e3),
        ("cfu/mL", "CFU/100 mL", 1e2),
        ("mS/m", "uS/cm", 10),
        ("mM", "nM", 1e6),
        ("MBq/L", "kBq/L", 1e3),
        ("ppm", "ppb", 1e3),
        ("g/m2/d", "mg/m2/d", 1e3),
        ("furlongs", "Furlongs", 1),
    ],
)
def test_conversion_factors(source, target, expected):
    assert estimate_conversion_factor(source, target) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("mg/kg", "mg/L"),
        ("mmol/L", "mg/L"),
        ("ppm", "mg/L"),
        ("ppt", "ppm"),
        ("mg/l as N", "mg/l as NO3"),
        ("log10 copies/mL", "log10 copies/L"),
        ("ML/d", "L/d"),
        ("MIU/mL", "IU/mL"),
    ],
)
def test_other_pairs_do_not_convert(source, target):
    with pytest.raises(tg.DataError, match="does not convert"):
        estimate_conversion_factor(source, target)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"Units": "mg/kg"}, "'mg/kg' does not convert to 'ug/l'.* row 4"),
        ({"Units": ""}, "unit is missing in row 4"),
        ({"y": -999.0}, "-999"),
    ],
)
def test_invalid_rows_are_named(cells, message):
    _, mixed = make_tables()
    mixed["flag"] = mixed["y"] == mixed["limit"]
    mixed.loc[4, list(cells)] = list(cells.values())
    target_unit = "mg/L" if "y" in cells else None
    with pytest.raises(tg.DataError, match=message):
        tg.TobitGAM("y ~ x", mixed, censored="flag", units="Units", target_unit=target_unit)


@pytest.mark.parametrize("options", [{"lower": 18}, {"upper": 900}, {"resolution": 1}])
def test_non_zero_scalar_requires_a_target_unit(options):
    _, mixed = make_tables()
    options = {"lower": "limit"} | options
    with pytest.raises(tg.DataError, match="target_unit="):
        tg.TobitGAM("y ~ x", mixed, units="Units", **options)
    with pytest.raises(tg.DataError, match="target_unit="):
        tg.fit_many("y ~ x", mixed, by="site", units="Units", **options)
    tg.TobitGAM("y ~ x", mixed[mixed["Units"] == "ug/l"], units="Units", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": True}, "units= must be"),
        ({"units": "absent"}, "no column 'absent'"),
        ({"units": "Units", "target_unit": 1}, "target_unit= must be"),
        ({"target_unit": "mg/L"}, "units="),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        tg.TobitGAM("y ~ x", make_tables()[1], **OPTIONS, **options)


def test_new_rows_are_converted_from_their_row_units():
    uniform, mixed = make_tables()
    formula = "y ~ x + re(site)"
    actual = tg.TobitGAM(formula, mixed, units="Units", target_unit="mg/L", **OPTIONS).fit()
    expected = tg.TobitGAM(formula, uniform, **OPTIONS).fit()
    nanograms = uniform.assign(y=uniform["y"] * 1e6, limit=18000, Units="ng/L")
    np.testing.assert_allclose(
        actual.log_predictive(nanograms, given=mixed[:40]),
        expected.log_predictive(uniform, given=uniform[:40]),
        atol=1e-4,
    )
    with pytest.raises(tg.DataError, match="unit is missing"):
        actual.log_predictive(mixed.drop(columns="Units"))


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "p_exceed", "threshold": "criterion"},
        {"kind": "p_exceed", "threshold": 0.03},
        {"kind": "observed"},
        {"kind": "p_detect", "lower": "criterion"},
    ],
)
def test_predictions_read_limits_and_thresholds_in_each_rows_unit(options):
    uniform, mixed = make_tables()
    actual = tg.TobitGAM("y ~ x", mixed, units="Units", target_unit="mg/L", **OPTIONS).fit()
    expected = tg.TobitGAM("y ~ x", uniform, **OPTIONS).fit()
    for method in (tg.Fit.predict, tg.Fit.average):
        np.testing.assert_allclose(
            method(actual, mixed.drop(columns="y"), **options),
            method(expected, uniform, **options),
            rtol=1e-6,
        )


def test_scalar_threshold_requires_a_target_unit():
    fit = tg.TobitGAM("y ~ x", make_tables()[1], units="Units", **OPTIONS).fit()
    with pytest.raises(tg.DataError, match="threshold=30 is ambiguous"):
        fit.predict(kind="p_exceed", threshold=30)


def test_mixed_units_in_cells_are_converted_on_request(tmp_path):
    uniform, mixed = make_tables()
    signs = np.where(mixed["y"] == mixed["limit"], "<", "")
    data = mixed.assign(y=signs + mixed["y"].astype(str) + " " + mixed["Units"])
    data = data.drop(columns="Units")
    with pytest.raises(tg.DataError, match="target_unit="):
        tg.TobitGAM("y ~ x", data, **OPTIONS)
    actual = tg.TobitGAM("y ~ x", data, target_unit="mg/L", **OPTIONS).fit()
    expected = tg.TobitGAM("y ~ x", uniform, **OPTIONS).fit()
    assert_same_fit(actual, expected)
    actual.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(
        tg.load(tmp_path / "fit.nc").predict(kind="p_detect", lower="limit"),
        expected.predict(kind="p_detect"),
        rtol=1e-6,
    )


def test_saved_fit_keeps_its_units(tmp_path):
    uniform, mixed = make_tables()
    tg.TobitGAM("y ~ x", mixed, units="Units", **OPTIONS).fit().save(tmp_path / "fit.nc")
    loaded = tg.load(tmp_path / "fit.nc")
    assert "ug/l, converted from mg/L" in str(loaded.summary())
    micrograms = uniform.assign(y=(1000 * uniform["y"]).round(), limit=18)
    expected = tg.TobitGAM("y ~ x", micrograms, **OPTIONS).fit().log_predictive(micrograms)
    np.testing.assert_allclose(loaded.log_predictive(mixed), expected, rtol=1e-6)


def test_unit_in_the_cell_is_converted_and_must_match_the_column():
    uniform, mixed = make_tables()
    data = mixed.assign(y=uniform["y"].astype(str) + " mg/L", limit=0.018)
    actual = tg.TobitGAM("y ~ x", data.drop(columns="Units"), target_unit="ug/L", **OPTIONS).fit()
    expected = tg.TobitGAM("y ~ x", uniform, **OPTIONS).fit()
    np.testing.assert_allclose(actual.predict(), 1000 * expected.predict(), rtol=1e-6)
    with pytest.raises(tg.DataError, match="unit written in 'y' differs"):
        tg.TobitGAM("y ~ x", data, units="Units", **OPTIONS)


@pytest.mark.parametrize("header", ["Units", "UOM", "y_unit", "ResultUnitCode", "Einheit"])
def test_undeclared_mixture_is_rejected(header):
    data = make_tables()[1].rename(columns={"Units": header})
    with pytest.raises(tg.DataError, match=f'units="{header}"'):
        tg.TobitGAM("y ~ x + site", data, **OPTIONS)
    with pytest.raises(tg.DataError, match=f'units="{header}"'):
        tg.fit_many("y ~ x", data, by="site", **OPTIONS)
    tg.TobitGAM("y ~ x", data, units=False, **OPTIONS)


def test_copy_of_a_column_has_that_columns_units():
    uniform, mixed = make_tables()
    data = mixed.rename(columns={"Units": "result_unit"}).assign(result=mixed["y"])
    with pytest.raises(tg.DataError, match='units="result_unit"'):
        tg.TobitGAM("y ~ x", data, **OPTIONS)
    tg.TobitGAM("y ~ x", data.assign(y=uniform["y"], limit=0.018), **OPTIONS)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("unit", ["ICU", "Med/Surg"]),
        ("Units", ["mg/L", "MG/L"]),
        ("Units", ["mg/L", None]),
        ("x_unit", ["mg/L", "ug/L"]),
        ("notes", [["mg/L"], ["ug/L"]]),
    ],
)
def test_other_columns_are_accepted(header, cells):
    uniform, _ = make_tables()
    tg.TobitGAM("y ~ x", uniform.assign(**{header: cells * 60}), **OPTIONS)


def test_fixed_factor_or_a_group_may_determine_the_unit():
    _, mixed = make_tables()
    mixed["analyte"] = mixed["Units"].map({"mg/L": "iron", "ug/l": "lead"})
    tg.TobitGAM("y ~ x + analyte", mixed, **OPTIONS)
    assert len(tg.fit_many("y ~ x", mixed, by="analyte", progress=False, **OPTIONS)) == 2
    with pytest.raises(tg.DataError, match="units="):
        tg.TobitGAM("y ~ x", mixed, sigma="analyte", **OPTIONS)


def test_new_rows_in_an_undeclared_unit_are_rejected():
    uniform, mixed = make_tables()
    fit = tg.TobitGAM("y ~ x", uniform.assign(Units="mg/l"), **OPTIONS).fit()
    assert fit.log_predictive(mixed[mixed["Units"] == "mg/L"]).notna().all()
    with pytest.raises(tg.DataError, match='units="Units"'):
        fit.log_predictive(mixed)


@pytest.mark.parametrize("units", [None, "Units"])
def test_limit_in_another_unit_is_rejected(units):
    data = make_tables()[0].assign(Units="mg/L", limit=18.0, limit_unit="ug/L")
    with pytest.raises(tg.DataError, match="limit's unit"):
        tg.TobitGAM("y ~ x", data, units=units, **OPTIONS)


def test_groups_share_one_target_for_each_dimension():
    uniform, mixed = make_tables()
    groups = {
        "lead": mixed,
        "iron": uniform[:30].assign(Units="mg/L"),
        "turbidity": uniform.assign(Units="NTU"),
        "zinc": uniform[:20].assign(Units=["mg/kg", "ug/l"] * 10),
    }
    data = pd.concat([rows.assign(analyte=name) for name, rows in groups.items()])
    with pytest.warns(tg.TobitGAMWarning, match="1 of 4 groups failed.*does not convert"):
        fits = tg.fit_many("y ~ x", data, by="analyte", units="Units", progress=False, **OPTIONS)
    expected_units = {"iron": "ug/l", "lead": "ug/l", "turbidity": "NTU"}
    assert fits.table()["unit"].dropna().to_dict() == expected_units
    expected = tg.TobitGAM("y ~ x", uniform[:30], **OPTIONS).fit().predict()
    np.testing.assert_allclose(fits["iron"].predict(), 1000 * expected, rtol=1e-6)
    assert_same_fit(fits["turbidity"], tg.TobitGAM("y ~ x", uniform, **OPTIONS).fit())


def test_the_estimator_converts_and_leaves_the_column_out_of_its_terms():
    uniform, mixed = make_tables()
    actual = tg.TobitGAMRegressor(units="Units", target_unit="mg/L", kappa=3, **OPTIONS)
    actual.fit(mixed[["x", "limit", "Units"]], mixed["y"])
    expected = tg.TobitGAMRegressor(kappa=3, **OPTIONS).fit(uniform[["x", "limit"]], uniform["y"])
    assert actual.score(mixed, mixed["y"]) == pytest.approx(expected.score(uniform, uniform["y"]))
