"""Limits, crossing times, rates and joint comparisons, against exact and published answers."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from simulations.decisions import evaluate_decisions

# Chrysene in groundwater (ppb), from the US EPA's Unified Guidance (2009).
CHRYSENE = np.array([19.7, 39.2, 7.8, 12.8, 10.2, 7.2, 16.1, 5.7])
FIRST_DATE = pd.Timestamp("2015-01-01")
YEAR = pd.Timedelta(days=365.2425)


def fit_model(formula, data, **options):
    return tg.TobitGAM(formula, data, **{"lower": 1e-6} | options).fit(model_averaging=False)


@pytest.fixture(scope="module")
def chrysene():
    return fit_model("y ~ 1", {"y": CHRYSENE}, transform="log")


@pytest.fixture(scope="module")
def decline():
    """Return 24 rows whose logarithm falls by 0.2 a day, in three arms."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"day": np.arange(24) / 2, "arm": ["a", "b", "c"] * 8})
    return data.assign(y=np.exp(3 - 0.2 * data["day"] + rng.normal(0, 0.4, 24)))


@pytest.fixture(scope="module")
def line(decline):
    return fit_model("y ~ day", decline, transform="log")


@pytest.fixture(scope="module")
def seasonal():
    """Return a precise series whose season is far larger than a year's trend."""
    rng = np.random.default_rng(1)
    years = np.arange(144) / 24
    log_y = 2 - 0.2 * years + np.sin(2 * np.pi * years) + rng.normal(0, 0.03, 144)
    dates = (FIRST_DATE + pd.Index(years * YEAR)).round("D")
    return pd.DataFrame({"t": years, "date": dates, "phase": years % 1, "y": np.exp(log_y)})


@pytest.fixture(scope="module")
def patients():
    """Return 30 patients, of whom patient 0 declines twice as fast as the mean."""
    rng = np.random.default_rng(2)
    slopes = np.append(-0.6, rng.normal(-0.3, 0.1, 29))
    data = pd.DataFrame({"patient": np.arange(30).repeat(8), "day": np.tile(np.arange(8.0), 30)})
    log_y = rng.normal(4, 0.3, 30).repeat(8) + slopes.repeat(8) * data["day"]
    return data.assign(y=np.exp(log_y + rng.normal(0, 0.15, 240)))


def test_chrysene_limits_match_envstats(chrysene):
    tolerance = chrysene.compute_limit(kind="tolerance")
    assert tolerance.shape == (1, 2)
    assert tolerance["limit"].item() == pytest.approx(90.92, rel=0.005)
    prediction = chrysene.compute_limit(kind="prediction", future_count=4)
    assert prediction["limit"].item() == pytest.approx(77.17, rel=0.005)


def test_lower_limits_match_the_t_distributions(chrysene):
    mean = np.log(CHRYSENE).mean()
    sd = np.log(CHRYSENE).std(ddof=1)
    factor = stats.nct.ppf(0.9, 7, stats.norm.ppf(0.8) * 8**0.5) / 8**0.5
    limit = chrysene.compute_limit(kind="tolerance", side="lower", prob=0.9, coverage=0.8)
    assert limit["limit"].item() == pytest.approx(np.exp(mean - factor * sd), rel=0.005)
    expected = np.exp(mean - stats.t.ppf(0.95, 7) * sd * (9 / 8) ** 0.5)
    limit = chrysene.compute_limit(kind="prediction", side="lower")
    assert limit["limit"].item() == pytest.approx(expected, rel=1e-6)
    limit = chrysene.compute_limit(kind="prediction", side="lower", future_count=4)
    assert limit["limit"].item() == pytest.approx(np.exp(2 * mean) / 77.17, rel=0.005)


def test_the_ucl_of_a_normal_mean_is_students():
    limit = fit_model("y ~ 1", {"y": CHRYSENE}).compute_limit(kind="mean")["limit"].item()
    expected = CHRYSENE.mean() + stats.t.ppf(0.95, 7) * stats.sem(CHRYSENE)
    assert limit == pytest.approx(expected, rel=1e-6)


def test_a_limit_needs_three_distinct_detections():
    fit = fit_model("y ~ 1", {"y": [1, 1, 2, 2, 3, 3]}, lower=1, prior="flat")
    with pytest.raises(tg.FitError, match="3 distinct detected values"):
        fit.compute_limit(kind="mean")


def test_a_crossing_matches_fiellers_interval(decline, line):
    coefficients, covariance = np.polyfit(decline["day"], np.log(decline["y"] / 5), 1, cov=True)
    matrix = np.outer(coefficients, coefficients) - stats.t.ppf(0.975, 22) ** 2 * covariance
    expected = np.sort(np.roots([matrix[0, 0], 2 * matrix[0, 1], matrix[1, 1]]))
    crossing = line.find_crossing("day", 5, start=0, end=11).iloc[0]
    assert crossing["estimate"] == pytest.approx(-coefficients[1] / coefficients[0], rel=1e-6)
    assert [crossing["lower"], crossing["upper"]] == pytest.approx(expected, rel=0.005)
    assert crossing["direction"] == "below"

    # Draws that have not crossed by `end` stay in the denominator.
    truncated = line.find_crossing("day", 5, start=0, end=crossing["estimate"] + 0.01).iloc[0]
    assert truncated["lower"] == pytest.approx(crossing["lower"], rel=1e-6)
    assert np.isnan(truncated["upper"])
    assert truncated["p_crossed"] == pytest.approx(0.5, abs=0.02)


def test_a_threshold_that_is_passed_or_never_reached(line):
    passed = line.find_crossing("day", 500, start=2, end=11, direction="below").iloc[0]
    assert passed[["estimate", "lower", "upper", "p_crossed"]].tolist() == [2, 2, 2, 1]
    unreached = line.find_crossing("day", 500, start=2, end=11).iloc[0]
    assert unreached[["estimate", "lower", "upper"]].isna().all()
    assert unreached[["p_crossed", "direction"]].tolist() == [0, "above"]
    with pytest.warns(tg.TobitGAMWarning, match="Extrapolating"):
        line.find_crossing("day", 0.1, start=2, end=100)


def test_a_rate_matches_least_squares(decline):
    regression = stats.linregress(decline["day"], np.log(decline["y"]))
    slopes = regression.slope + stats.t.ppf([0.5, 0.025, 0.975], 22) * regression.stderr
    rate = fit_model("y ~ day", decline, transform="log10").estimate_rate("day", at=3).iloc[0]
    assert rate[["estimate", "lower", "upper"]].tolist() == pytest.approx(100 * np.expm1(slopes))
    assert rate["doubling_time"] == pytest.approx(np.log(2) / regression.slope)


def test_the_rate_under_a_square_root_or_hurdle_is_that_of_the_mean(decline):
    with_zeros = decline.assign(y=decline["y"].mask(decline.index % 5 == 3, 0))
    root = fit_model("y ~ day", decline, transform="sqrt")
    hurdle = fit_model("y ~ day", with_zeros, lower=0, transform="log", hurdle="day")
    before, after = root.predict({"day": [2.999, 3.001]})["estimate"]
    slope = (after - before) / 0.002
    assert root.estimate_rate("day", at=3)["estimate"].item() == pytest.approx(slope, rel=1e-3)
    ratio = np.divide(*hurdle.predict({"day": [3.001, 2.999]})["estimate"])
    percent = 100 * (ratio**500 - 1)
    assert hurdle.estimate_rate("day", at=3)["estimate"].item() == pytest.approx(percent, rel=1e-3)


@pytest.mark.parametrize(
    "season", ["s(t, period=1)", "sin(2 * np.pi * t) + cos(2 * np.pi * t)", "s(phase, period=1)"]
)
def test_cycles_are_averaged_out(seasonal, season):
    fit = fit_model(f"y ~ t + {season}", seasonal, transform="log", kappa=8)
    rates = fit.estimate_rate("t", at=[2.0, 2.5])
    np.testing.assert_allclose(rates["estimate"], 100 * np.expm1(-0.2), atol=0.4)
    search = {"start": 0, "end": 5.9, "over": {"other": [0]}, "kind": "geometric_mean"}
    crossing = fit.find_crossing("t", np.exp(2 - 0.2 * 3.7), **search)
    assert crossing["estimate"].item() == pytest.approx(3.7, abs=0.05)


def test_dates_come_as_dates(seasonal):
    fit = fit_model("y ~ date + s(date, period='year')", seasonal, transform="log", kappa=8)
    crossing = fit.find_crossing(
        "date", np.exp(2 - 0.2 * 3.7), start="2015-01-01", end="2020-06-01"
    )
    assert abs(crossing["estimate"].item() - (FIRST_DATE + 3.7 * YEAR)) < pd.Timedelta(days=30)
    assert crossing["lower"].item() < crossing["estimate"].item() < crossing["upper"].item()
    weekly = fit.estimate_rate("date", at="2018-01-01", per="week")
    assert weekly["doubling_time"].item() == pytest.approx(-np.log(2) / 0.2 * 52.18, rel=0.02)
    with pytest.raises(tg.TobitGAMError, match="at= must be a date"):
        fit.estimate_rate("date", at=2018)


@pytest.mark.parametrize("ar_term", ["", " + ar(day, by=patient)"])
def test_given_rows_give_a_new_patients_rate_and_crossing(patients, ar_term):
    fit = fit_model(f"y ~ day + (1 + day | patient){ar_term}", patients, transform="log")
    history = patients[patients["patient"] == 0].assign(patient=99)
    regression = stats.linregress(history["day"], np.log(history["y"]))
    rate = fit.estimate_rate("day", at=3, given=history).iloc[0]
    assert rate["lower"] < 100 * np.expm1(regression.slope) < rate["upper"] < -35
    fitted_rate = fit.estimate_rate("day", at=3, by="patient").iloc[0]
    assert rate["se"] == pytest.approx(fitted_rate["se"], rel=0.15)
    threshold = np.exp(regression.intercept + 4 * regression.slope)
    crossing = fit.find_crossing("day", threshold, start=0, end=7, given=history).iloc[0]
    assert 3.2 < crossing["lower"] < 4 < crossing["upper"] < 4.8


def test_comparisons_match_dunnett_and_tukey(decline):
    fit = fit_model("y ~ arm", decline)
    base, *others = (group["y"] for _, group in decline.groupby("arm"))
    dunnett = stats.dunnett(*others, control=base, random_state=0).confidence_interval()
    table = fit.compare_levels("arm")
    assert table.index.tolist() == ["b - a", "c - a"]
    np.testing.assert_allclose(table["upper"] - table["lower"], dunnett.high - dunnett.low, 0.02)
    tukey = stats.tukey_hsd(base, *others)
    table = fit.compare_levels("arm", pairs="all")
    pairs = ([1, 2, 2], [0, 0, 1])
    np.testing.assert_allclose(table["estimate"], tukey.statistic[pairs], atol=1e-6)
    half_widths = (tukey.confidence_interval().high - tukey.statistic)[pairs]
    np.testing.assert_allclose(table["upper"] - table["estimate"], half_widths, 0.02)


def test_tables_by_group_match_each_group_alone(decline):
    data = decline.assign(late=decline["day"] > 5)
    fit = fit_model("y ~ day * arm", data, transform="log")
    options = {"kind": "geometric_mean", "scale": "ratio"}
    table = fit.compare_levels("arm", by="late", **options)
    expected = fit.contrast({"arm": "a"}, {"arm": "c"}, over=data[data["late"]], **options)
    assert table.loc[(True, "c / a"), "estimate"] == pytest.approx(expected["estimate"].item())
    arm_b = data[data["arm"] == "b"]
    slope = stats.linregress(arm_b["day"], np.log(arm_b["y"])).slope
    effects = fit.marginal_effects(kinds=["latent", "mean"], by="arm")
    assert effects.loc[("b", "day"), ("latent", "estimate")] == pytest.approx(slope, rel=1e-5)
    expected = fit.marginal_effects(arm_b, kinds=["latent", "mean"])
    np.testing.assert_allclose(effects.loc["b"], expected, rtol=0.03, atol=0.01)
    rates = fit.estimate_rate("day", at=[1, 2], by="arm")
    assert rates.loc[("b", 2), "estimate"] == pytest.approx(100 * np.expm1(slope))
    search = {"start": 0, "end": 11}
    pd.testing.assert_series_equal(
        fit.find_crossing("day", 6, by="arm", **search).loc["b"],
        fit.find_crossing("day", 6, over=arm_b, **search).iloc[0],
        check_names=False,
    )


def test_a_small_samples_marginal_effect_matches_its_contrast(decline):
    data = decline.assign(late=(decline["day"] > 5).astype(int))[::3]
    fit = fit_model("y ~ late", data, transform="log")
    effect = fit.marginal_effects(kinds="mean")["mean"]
    np.testing.assert_allclose(effect, fit.contrast({"late": 0}, {"late": 1}), rtol=1e-6)


def test_unit_factor_scales_only_values_with_a_unit(line):
    change = {"by": "arm", "baseline": "a"}
    expected = line.average(**change) * [86.4, 86.4, 86.4, 86.4, 1]
    pd.testing.assert_frame_equal(line.average(unit_factor=86.4, **change), expected)
    draws = line.average(draws=True)
    np.testing.assert_allclose(line.average(unit_factor=2, draws=True), 2 * draws)
    for options in ({"kind": "p_exceed", "threshold": 5}, {"scale": "percent", **change}):
        scaled = line.average(unit_factor=86.4, **options)
        pd.testing.assert_frame_equal(scaled, line.average(**options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.compute_limit(kind="ucl"), "kind must be one of"),
        (lambda fit: fit.compute_limit(kind="mean", prob=0.05), "between 0.5 and 1"),
        (lambda fit: fit.compute_limit(kind="mean", coverage=0.9), "coverage= applies only"),
        (lambda fit: fit.compute_limit(kind="mean", future_count=2), "future_count= applies"),
        (lambda fit: fit.find_crossing("day", 0, start=0, end=5), "must exceed 0"),
        (lambda fit: fit.find_crossing("day", 5, start=5, end=0), "must precede"),
        (lambda fit: fit.find_crossing("day", 5, start="2020-01-01", end=0), "finite number"),
        (lambda fit: fit.estimate_rate("arm", at=1), "Choose 'day'"),
        (lambda fit: fit.estimate_rate("day", at=1, per="year"), "needs a date"),
        (lambda fit: fit.compare_levels("day"), "must name a factor"),
        (lambda fit: fit.average(unit_factor=-1), "positive number"),
        (lambda fit: fit.average(kind="latent", unit_factor=2), "transformed scale"),
    ],
)
def test_invalid_arguments_are_named(line, call, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        call(line)


def test_grouped_results_stack_each_groups_table(decline):
    data = pd.concat([decline.assign(site="x"), decline.assign(site="y", y=2 * decline["y"])])
    fits = tg.fit_many("y ~ day + arm", data, by="site", lower=0.1, transform="log", progress=False)
    new = {"day": [20.0], "arm": ["a"]}
    limits = fits.compute_limit(new, kind="tolerance")
    assert limits["limit"][1] == pytest.approx(2 * limits["limit"][0], rel=1e-4)
    assert limits["extrapolated"].all()
    crossings = fits.find_crossing("day", 7, start=0, end=11, over={"arm": ["a"]})
    rates = fits.estimate_rate("day", at=3)
    delay = crossings["estimate"][1] - crossings["estimate"][0]
    assert delay == pytest.approx(-rates["doubling_time"][0], rel=1e-4)
    assert not rates["extrapolated"].any()
    comparisons = fits.compare_levels("arm", kind="latent")
    assert comparisons["site"].tolist() == ["x", "x", "y", "y"]
    assert comparisons["comparison"].tolist() == ["b - a", "c - a"] * 2


def test_a_posteriors_decisions_summarize_its_draws(ammonium_posterior):
    new = pd.DataFrame({"week": [50.0], "day_of_year": [180.0]})
    values = ammonium_posterior.predict(new, kind="quantile", q=0.95, draws=True)
    limit = ammonium_posterior.compute_limit(new, kind="tolerance")["limit"].item()
    assert (values < limit).mean() == pytest.approx(0.95, abs=0.01)
    limit = ammonium_posterior.compute_limit(new, kind="prediction", future_count=3)["limit"].item()
    exceedance = ammonium_posterior.predict(new, kind="p_exceed", threshold=limit, draws=True)
    assert ((1 - exceedance) ** 3).mean() == pytest.approx(0.95, abs=0.003)

    grid = pd.DataFrame({"week": 50.0, "day_of_year": np.linspace(20, 200, 61)})
    medians = ammonium_posterior.predict(grid, kind="median", draws=True)
    threshold = float(medians.max("row").median())
    search = {"start": 20, "end": 200, "over": new, "direction": "above"}
    crossing = ammonium_posterior.find_crossing("day_of_year", threshold, **search)
    assert crossing["p_crossed"].item() == pytest.approx(0.5, abs=0.01)
    rate = ammonium_posterior.estimate_rate("day_of_year", at=100).iloc[0]
    slope = ammonium_posterior.curves("day_of_year", at={"day_of_year": [100]}, derivative=1)
    assert rate["estimate"] == pytest.approx(100 * np.expm1(slope["estimate"].item()), rel=0.01)


def test_decisions_are_covered_in_a_short_simulation():
    runs = pd.DataFrame(evaluate_decisions(seed, 20, 0.3, False) for seed in range(12))
    runs.loc["seasonal"] = evaluate_decisions(0, 150, 0.7, True)
    assert runs.filter(like="unreached").max().max() < 0.05
    coverage = runs.drop(columns=runs.filter(like="unreached").columns).mean()
    assert coverage.min() > 0.75
    assert 0.9 < coverage.mean() < 0.995


def test_joint_intervals_follow_skewed_differences():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"arm": np.repeat(list("ABCDEF"), 8)})
    data["y"] = np.exp(rng.normal(3.0 * (data["arm"] == "A"), 1.2))
    table = tg.TobitGAM("y ~ arm", data, lower=1e-3, transform="log").fit().compare_levels("arm")
    is_clear = table["p_positive"] < 0.001
    assert is_clear.any()
    assert (table.loc[is_clear, "upper"] < 0).all()


def test_a_limit_and_a_comparison_warn_of_an_excessive_mean():
    values = [0.01] * 20 + [0.02, 0.05, 0.5, 3, 8, 20, 30, 35, 40, 42]
    data = pd.DataFrame({"y": values * 2, "site": np.repeat(["A", "B"], 30)})
    fit = tg.TobitGAM("y ~ site", data, lower=0.01, transform="log").fit()
    for call in (
        lambda: fit.compute_limit(data[:1], kind="mean"),
        lambda: fit.compare_levels("site"),
    ):
        with pytest.warns(tg.TobitGAMWarning) as caught:
            call()
        assert any("at most" in str(warning.message) for warning in caught)
