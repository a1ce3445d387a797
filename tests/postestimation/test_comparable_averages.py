"""Joint normalization, partial cycles, material extrapolation and non-finite results."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.model.draws import Draws
from bayes_tobitgam.postestimation.normalized_columns import is_function_of


def build_posterior(fit):
    return tg.Posterior(
        replace(
            fit._state,
            draws=Draws(
                fit._state.approximation.sample_parameters(200, np.random.default_rng(0))[None]
            ),
        )
    )


def simulate_metals():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"year": np.repeat([0, 1], 60), "ph": rng.uniform(6, 9, 120)})
    data["hardness"] = np.exp(rng.normal(4 + data["year"], 0.4))
    data["criterion"] = 0.1 * data["hardness"] ** 0.85
    data["y"] = (data["criterion"] * np.exp(rng.normal(-0.5, 0.5, 120))).clip(1)
    return data


METALS = simulate_metals()
METALS_FIT = tg.TobitGAM("y ~ log(hardness) + ph + year", METALS, lower=1, transform="log").fit()
EXCEEDANCE = {"by": "year", "kind": "p_exceed", "threshold": "criterion"}


def simulate_river():
    rng = np.random.default_rng(0)
    dates = pd.date_range("2009-10-01", "2014-09-30")
    daily = pd.DataFrame({"date": dates, "year": dates.year, "day": dates.day_of_year})
    daily["flow"] = np.exp(rng.uniform(0, 2, len(daily)))
    daily["y"] = np.exp(rng.normal(np.sin(daily["day"] / 58), 0.3)).clip(0.4)
    return daily


DAILY = simulate_river()
RIVER_OPTIONS = {"lower": 0.4, "transform": "log", "kappa": 5}
RIVER_FIT = tg.TobitGAM('y ~ s(date, period="year") + log(flow)', DAILY, **RIVER_OPTIONS).fit()


def compute_exceedance(normalized_columns, data):
    pairs = data.drop(columns=normalized_columns).merge(data[normalized_columns], how="cross")
    eta = METALS_FIT.predict(pairs, kind="latent")["estimate"]
    probabilities = stats.norm.sf(np.log(pairs["criterion"]), eta, METALS_FIT.sigma)
    return pd.Series(probabilities).groupby(pairs["year"]).mean()


@pytest.mark.parametrize(
    ("result", "tolerance"), [(METALS_FIT, 1e-9), (build_posterior(METALS_FIT), 0.02)]
)
def test_threshold_is_normalized_jointly(result, tolerance):
    columns = ["hardness", "criterion"]
    average = result.average(normalize=columns, **EXCEEDANCE)["estimate"]
    assert np.allclose(average, compute_exceedance(columns, METALS), rtol=0, atol=tolerance)


@pytest.mark.parametrize("criterion", [3 + METALS["year"], METALS["ph"]])
def test_unrelated_threshold_is_not_normalized(criterion):
    data = METALS.assign(criterion=criterion)
    average = METALS_FIT.average(data, normalize="hardness", **EXCEEDANCE)["estimate"]
    assert np.allclose(average, compute_exceedance(["hardness"], data))


def test_limit_is_normalized_jointly():
    columns = ["hardness", "criterion"]
    average = METALS_FIT.average(normalize=columns, by="year", kind="p_detect", lower="criterion")
    assert np.allclose(average["estimate"], compute_exceedance(columns, METALS))


@pytest.mark.parametrize(
    "criterion",
    [
        METALS["criterion"],
        METALS["criterion"].clip(3, 8).round(),
        np.where(METALS["hardness"] > 100, 9.0, 3.0),
        1 + (np.log(METALS["hardness"]) - 4.5) ** 2,
        METALS["criterion"] * np.exp(METALS["ph"] - 7),
    ],
    ids=["power", "capped and rounded", "step", "not monotone", "of two columns"],
)
def test_dependent_threshold_must_be_listed(criterion):
    with pytest.raises(tg.DataError, match=r"normalize=\['hardness', .*'criterion'\]"):
        METALS_FIT.average(METALS.assign(criterion=criterion), normalize="hardness", **EXCEEDANCE)


def test_dependent_factor_must_be_listed():
    data = METALS.assign(water=np.where(METALS["hardness"] > 100, "hard", "soft"))
    fit = tg.TobitGAM("y ~ log(hardness) + water", data, lower=1, transform="log").fit()
    with pytest.raises(tg.DataError, match="'water' is a function of 'hardness'"):
        fit.average(normalize="hardness")


@pytest.mark.parametrize("row_count", [20, 50, 500])
def test_correlated_columns_are_not_functions(row_count):
    rng = np.random.default_rng(0)
    for _ in range(50):
        sources = pd.DataFrame(rng.normal(size=(row_count, 2)))
        values = sources[0] + rng.normal(0, 0.5, row_count)
        assert not is_function_of(values, sources[[0]])
        assert not is_function_of(values, sources)


@pytest.mark.parametrize("result", [RIVER_FIT, build_posterior(RIVER_FIT)])
def test_partial_years_are_nan_and_cannot_be_a_baseline(result):
    with pytest.warns(tg.TobitGAMWarning, match="2009, 2014 spans under 90%"):
        changes = result.average(by="year", baseline=2010, scale="percent")
    assert changes.loc[[2009, 2014]].isna().all(axis=None)
    assert np.allclose(changes.loc[2010:2013, "estimate"], 0, atol=1)
    with pytest.raises(tg.DataError, match="baseline 2009 spans under 90%"):
        result.average(by="year", baseline=[2009, 2010])


@pytest.mark.parametrize("term", ['s(date, period="year")', "s(day, period=365.25)"])
@pytest.mark.parametrize(("last_date", "is_partial"), [("2014-08-15", True), ("2014-09-05", False)])
def test_cycle_threshold_for_groups_that_wrap(term, last_date, is_partial):
    fit = tg.TobitGAM(f"y ~ {term}", DAILY, **RIVER_OPTIONS).fit()
    rows = DAILY[DAILY["date"] <= last_date]
    water_years = rows["year"] + (rows["date"].dt.month > 9)
    if is_partial:
        with pytest.warns(tg.TobitGAMWarning, match="group 2014 spans"):
            draws = fit.average(rows, by=water_years, draws=True)
        assert draws.sel(row=2014).isnull().all()
    else:
        assert fit.average(rows, by=water_years).notna().all(axis=None)


def test_groups_shorter_than_a_cycle_are_kept():
    months = DAILY["date"].dt.month
    assert RIVER_FIT.average(by=["year", months]).notna().all(axis=None)
    assert RIVER_FIT.average(by=months).notna().all(axis=None)


def test_partial_years_through_fit_many():
    data = pd.concat([DAILY[::3].assign(site="a"), DAILY[1::3].assign(site="b")])
    results = tg.fit_many(
        'y ~ s(date, period="year")', data, by="site", progress=False, **RIVER_OPTIONS
    )
    with pytest.warns(tg.TobitGAMWarning):
        averages = results.average(by="year", kind="geometric_mean")
    assert (averages["estimate"].isna() == averages["year"].isin([2009, 2014])).all()


@pytest.mark.parametrize("options", [{}, {"normalize": "flow", "within": "day"}])
def test_extrapolation_warns_only_if_its_contribution_is_large(options):
    rows = DAILY[DAILY["year"].between(2010, 2013)].copy()
    rows.loc[rows.index[[100, 500]], "flow"] = 300.0
    RIVER_FIT.average(rows, by="year", **options)  # Two days in 1,461.
    with pytest.warns(tg.TobitGAMWarning, match="^Extrapolating.*flow in 2 rows"):
        RIVER_FIT.average(rows, by="year", multiply_by="flow", **options)  # Over 10% of the load.


def test_a_few_undefined_draws_leave_the_interval_finite():
    values = np.random.default_rng(0).normal(size=(1, 1000))
    expected = np.quantile(values, [0.5, 0.025, 0.975])
    values[0, :4] = np.nan
    summary = Draws(np.zeros((1, 1000, 1))).summarize_estimates(values, 0.95)[0]
    assert np.allclose(summary[[0, 2, 3]], expected, atol=0.1)
    assert np.isfinite(summary).all()


def test_hurdle_median_percent_is_finite_or_names_the_hurdle():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.tile([0.0, 1.0], 50), "year": np.repeat([0, 1], 50)})
    values = np.exp(rng.normal(data["x"], 0.3))
    outcomes = set()
    for positive_count in (28, 33, 34, 35, 40):
        data["y"] = values * (np.arange(100) % 50 < positive_count)
        fit = tg.TobitGAM("y ~ x", data, lower=0, hurdle="year", transform="log").fit()
        try:
            table = fit.average(kind="median", by="year", baseline=0, scale="percent")
        except tg.TobitGAMError as error:
            outcomes.add("hurdle" if "at the hurdle" in str(error) else str(error))
        else:
            outcomes.add("finite" if np.isfinite(table).all(axis=None) else "not finite")
    assert outcomes == {"hurdle", "finite"}


def test_infinite_draws_of_a_mean_name_the_error_distribution():
    # The mean exists only for sigma below 1 / ln(10) = 0.43.
    errors = stats.logistic.ppf((np.arange(30) + 0.5) / 30, scale=0.29)
    data = pd.DataFrame({"y": 10**errors})
    fit = tg.TobitGAM("y ~ 1", data, lower=1e-3, transform="log10", errors="logistic").fit()
    with pytest.warns(tg.TobitGAMWarning, match='infinite or undefined.*draws.*errors="logistic"'):
        draws = fit.average(draws=True)
    assert np.isinf(draws).any()


@pytest.mark.parametrize(
    "data",
    [
        METALS.assign(hardness=METALS["hardness"].round()),
        METALS.assign(hardness=METALS["hardness"].round(-1)),
        METALS.assign(
            hardness=METALS["hardness"].round(), criterion=METALS["criterion"].clip(3, 6)
        ),
        METALS.assign(criterion=METALS["criterion"] * np.exp(0.1 * np.sin(np.arange(120)))),
        METALS.assign(criterion=METALS["criterion"] / (1 + METALS["year"])),
    ],
    ids=["rounded", "rounded to tens", "capped", "of an unused column", "of the by column"],
)
def test_approximately_dependent_threshold_is_rejected_without_normalizing_by(data):
    with pytest.raises(tg.DataError, match=r"normalize=\['hardness', 'criterion'\]"):
        METALS_FIT.average(data, normalize="hardness", **EXCEEDANCE)


def test_year_with_an_interior_gap_cannot_be_a_baseline():
    is_dropped = DAILY["date"].between("2012-02-01", "2012-07-31")
    rows = DAILY[DAILY["year"].between(2010, 2013) & ~is_dropped]
    with pytest.raises(tg.DataError, match="baseline 2012 spans under 90%"):
        RIVER_FIT.average(rows, by="year", baseline=2012, scale="percent")


@pytest.mark.parametrize("last_year", [2011, 2012])
def test_end_years_of_a_short_record_are_partial(last_year):
    rows = DAILY[DAILY["date"] <= f"{last_year}-09-30"]
    with pytest.warns(tg.TobitGAMWarning, match=f"2009, {last_year} spans under 90%"):
        RIVER_FIT.average(rows, by="year")


def test_seasons_of_unequal_length_are_kept():
    assert RIVER_FIT.average(by=DAILY["date"].dt.month > 4).notna().all(axis=None)


@pytest.mark.parametrize("transform", [None, "log"])
@pytest.mark.parametrize("positive_count", [15, 31])
def test_ratio_of_medians_at_a_hurdle_is_rejected_before_root_finding(
    transform, positive_count, monkeypatch
):
    # The median is zero if 15 of 60 values are positive, and is zero in some draws if 31 are.
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "group": np.arange(60) % 2})
    data["y"] = rng.uniform(1, 3, 60) * (np.arange(60) < positive_count)
    fit = tg.TobitGAM("y ~ x", data, lower=0, hurdle="x", transform=transform).fit()
    monkeypatch.delattr("bayes_tobitgam.postestimation.pooled_summaries.find_increasing_root")
    with pytest.raises(tg.TobitGAMError, match="at the hurdle"):
        fit.average(by="group", kind="median", normalize="x", baseline=0, scale="percent")
