"""Mixed units that `units=` does not declare are rejected in every notation."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg

ROW_COUNT = 200
IS_MILLIGRAMS = np.arange(ROW_COUNT) % 2 == 0
UNITS = np.where(IS_MILLIGRAMS, "mg/L", "ug/l")
MICROGRAMS = np.exp(np.random.default_rng(0).normal(2, 0.5, ROW_COUNT))
MIXTURE_MESSAGE = r"mixture of units\. Pass units="


@pytest.fixture
def table():
    return pd.DataFrame(
        {
            "result": np.where(IS_MILLIGRAMS, MICROGRAMS / 1000, MICROGRAMS),
            "x": np.random.default_rng(1).normal(size=ROW_COUNT),
            "lab": np.where(IS_MILLIGRAMS, "A", "B"),
        }
    )


@pytest.mark.parametrize(
    ("milligrams", "micrograms"),
    [
        ("mg.L-1", "ug.L-1"),
        ("milligrams per liter", "micrograms per litre"),
        ("Milligrams/Liter", "Micrograms/Liter"),
        ("MG_L", "UG_L"),
        ("mgL", "ugL"),
        ("Parts per million", "Parts per billion"),
        ("grams per cubic meter", "ug/L"),
    ],
)
def test_long_names_and_separators_are_detected_and_converted(table, milligrams, micrograms):
    table["Units"] = np.where(IS_MILLIGRAMS, milligrams, micrograms)
    with pytest.raises(tg.DataError, match=MIXTURE_MESSAGE):
        tg.TobitGAM("result ~ 1", table, transform="log", lower=-np.inf)
    options = {"transform": "log", "lower": -np.inf, "units": "Units", "target_unit": micrograms}
    fit = tg.TobitGAM("result ~ 1", table, **options).fit()
    assert fit.coefficients().iloc[0, 0] == pytest.approx(np.log(MICROGRAMS).mean(), abs=0.01)


@pytest.mark.parametrize(
    ("header", "other_column", "formula"),
    [
        ("parameter_units", "parameter_code", "result ~ x"),
        ("sample_unit", "sample", "result ~ x"),
        ("sample_unit", "sample_depth", "result ~ sample_depth"),
    ],
)
def test_unit_column_does_not_belong_to_an_identifier(table, header, other_column, formula):
    table = table.assign(**{header: UNITS, other_column: np.arange(ROW_COUNT)})
    with pytest.raises(tg.DataError, match=MIXTURE_MESSAGE):
        tg.TobitGAM(formula, table, lower=-np.inf)


@pytest.mark.parametrize("function", [np.log, lambda values: -np.log10(values).round(2)])
def test_monotone_function_of_unconverted_results_is_rejected(table, function):
    table = table.assign(result_unit=UNITS, y=function(table["result"]))
    with pytest.raises(tg.DataError, match=MIXTURE_MESSAGE):
        tg.TobitGAM("y ~ x", table, lower=-np.inf)


@pytest.mark.parametrize("milligram_count", [1, 100])
def test_logarithm_of_converted_results_is_accepted(table, milligram_count):
    is_milligrams = np.arange(ROW_COUNT) < milligram_count
    table["result"] = np.where(is_milligrams, MICROGRAMS / 1000, MICROGRAMS)
    table["result_unit"] = np.where(is_milligrams, "mg/L", "ug/l")
    tg.TobitGAM("y ~ x", table.assign(y=np.log(MICROGRAMS)), lower=-np.inf)


def test_factor_needs_an_intercept_for_each_unit(table):
    table["unit"] = UNITS
    with pytest.raises(tg.DataError, match=MIXTURE_MESSAGE):
        tg.TobitGAM("result ~ x:lab", table, lower=-np.inf)
    for formula in ("result ~ x * lab", "result ~ s(x, by=lab)"):
        tg.TobitGAM(formula, table, lower=-np.inf)


@pytest.mark.parametrize("name", ["lower", "upper", "resolution"])
def test_nonzero_scalar_is_ambiguous_if_a_factor_determines_the_unit(table, name):
    table["unit"] = UNITS
    with pytest.raises(tg.DataError, match=f"{name}=5 is ambiguous.*target_unit="):
        tg.TobitGAM("result ~ x + lab", table, **{"lower": 0, name: 5})
    tg.TobitGAM("result ~ x + lab", table, lower=0)
