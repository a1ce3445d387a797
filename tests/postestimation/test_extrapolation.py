"""Every table warns of extrapolation by the rule with which fit_many flags it."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg

JANUARY = pd.Timestamp("2013-01-15")
JULY = pd.Timestamp("2013-07-15")
CALLS = {
    "predict": lambda fit, new: fit.predict(new),
    "average": lambda fit, new: fit.average(new),
    "contrast": lambda fit, new: fit.contrast({}, new[["date", "z"]].iloc[0].to_dict()),
    "marginal_effects": lambda fit, new: fit.marginal_effects(new),
    "log_predictive": lambda fit, new: fit.log_predictive(new),
}


def fit_seasonal_model(months, terms='s(date, period="year") + z'):
    rng = np.random.default_rng(0)
    days = pd.date_range("2010", "2016", freq="5D")
    data = pd.DataFrame({"date": days[days.month.isin(months)]})
    data["z"] = rng.uniform(1, 2, len(data))
    data["y"] = rng.normal(-np.cos(data["date"].dt.day_of_year / 58), 0.3).clip(-0.5)
    return tg.TobitGAM(f"y ~ {terms}", data, lower=-0.5, kappa=5).fit()


def build_row(date, z):
    return pd.DataFrame({"date": [date], "z": z, "y": 1.0})


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_unsampled_season_or_out_of_range_covariate_warns(call):
    fit = fit_seasonal_model(range(5, 10))
    call(fit, build_row(JULY, 1.5))
    with pytest.warns(tg.TobitGAMWarning, match=r"^Extrapolating.*: s\(date, period"):
        call(fit, build_row(JANUARY, 1.5))
    with pytest.warns(tg.TobitGAMWarning, match=r"^Extrapolating.*: z in \d+ row"):
        call(fit, build_row(JULY, 3.0))


def test_a_curve_through_an_unsampled_season_warns():
    fit = fit_seasonal_model(range(5, 10))
    fit.curves(at=build_row(JULY, 9.0))
    for at in (build_row(JANUARY, 1.5), None):
        with pytest.warns(tg.TobitGAMWarning, match="^Extrapolating"):
            fit.curves(at=at)


def test_quarterly_samples_cover_the_year_and_an_expression_is_checked_by_column():
    fit = fit_seasonal_model([3, 6, 9, 12], 's(date, period="year") + log(z)')
    assert np.isfinite(fit.predict(build_row(JANUARY, 1.5))).all(axis=None)
    assert np.isfinite(fit.marginal_effects()).all(axis=None)
    assert fit.predict(build_row(pd.NaT, 3.0)).isna().all(axis=None)
    with pytest.warns(tg.TobitGAMWarning, match="z in 1 row"):
        fit.predict(build_row(JANUARY, 3.0))
