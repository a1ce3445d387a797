import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam import migrations, serialization
from bayes_tobitgam.design.terms.smooth import SmoothTerm

DAILY_CYCLE_FORMULA = 'y ~ s(time, period="day") + time'


def fit_model(data, formula="y ~ s(date)", **options):
    return tg.TobitGAM(formula, data, lower=0, kappa=8, **options).fit()


def save_and_load(fit, directory):
    fit.save(directory / "fit.nc")
    return tg.load(directory / "fit.nc")


@pytest.fixture
def date_data(data):
    return data.assign(
        date=pd.Timestamp("1995-01-01") + pd.to_timedelta(data["x"] * 3000 // 1, "D")
    )


@pytest.mark.parametrize(
    "date_format",
    [
        *["%d %b %Y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d.%m.%y", "%m-%d-%y", "%d-%b-%y"],
        *["%d%b%Y", "%B %d, %Y", "%a, %d %b %Y", "%Y.%m.%d", "%Y-%b-%d", "%d. %m. %Y"],
        *["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d%b%Y:%H:%M:%S", "%Y-%m-%d %I:%M %p"],
    ],
)
def test_date_strings_give_the_same_fit_as_datetimes(date_data, date_format):
    if "%M" in date_format:
        date_data["date"] += pd.to_timedelta(np.arange(len(date_data)) * 37 % 1440, "min")
    actual = fit_model(date_data.assign(date=date_data["date"].dt.strftime(date_format)))
    pd.testing.assert_frame_equal(actual.curves(), fit_model(date_data).curves())


def test_mixed_date_formats_and_missing_cells_are_accepted(date_data):
    date_formats = ["%d/%m/%Y", "%Y-%m-%d", "%d %B %Y", "%d.%m.%y 00:00"]
    texts = [date.strftime(date_formats[row % 4]) for row, date in enumerate(date_data["date"])]
    with pytest.warns(tg.TobitGAMWarning, match="Dropped 1 row"):
        fit = fit_model(date_data.assign(date=[None, *texts[1:]]))
    pd.testing.assert_frame_equal(fit.predict(), fit_model(date_data[1:]).predict())


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2015", "03/02/2015", "01/12/2016"], "whether the day or the month comes first"),
        (["14/01/2015", "01/15/2015"], "day first in '14/01/2015', but the month first"),
        (["14/01/2015", "31/02/2015"], "'31/02/2015' in row 1 cannot be read"),
        (["14/01/2015", "15/01/2015", "soon"], "'soon' in row 2 cannot be read"),
        (["14/01/45", "14/01/55"], "century is ambiguous"),
        (["15-01-02", "16-03-14", "17-05-30"], "may come first or last"),
        (["14/01/2015 08:00Z", "15/01/2015 08:00"], "with and without a time zone"),
    ],
)
def test_ambiguous_or_invalid_dates_are_rejected(data, cells, message):
    with pytest.raises(tg.DataError, match=message):
        fit_model(data.assign(date=np.resize(cells, len(data))))


@pytest.mark.parametrize(
    ("date_format", "text"), [("%d/%m/%Y", "02/03/2000"), ("%m/%d/%Y", "3/2/2000")]
)
def test_new_rows_and_contrasts_use_the_fitted_date_order(date_data, date_format, text, tmp_path):
    fit = fit_model(date_data.assign(date=date_data["date"].dt.strftime(date_format)))
    expected = fit_model(date_data)
    day = pd.Timestamp("2000-03-02")
    baseline = {"date": "1999-01-01"}
    for result in (fit, save_and_load(fit, tmp_path)):
        for value in (text, "2000-03-02", day):
            for compute_table in (
                lambda result, value: result.predict({"date": [value]}),
                lambda result, value: result.marginal_effects({"date": [value]}),
                lambda result, value: result.contrast(baseline, {"date": value}),
            ):
                np.testing.assert_allclose(
                    compute_table(result, value), compute_table(expected, day), rtol=1e-6
                )
    with pytest.raises(tg.DataError, match=r"with the \w+ first"):
        fit.predict({"date": ["03/14/2000" if date_format.startswith("%d") else "14/03/2000"]})


def test_group_uses_the_date_order_of_the_whole_table(date_data):
    date_data["date"] = date_data["date"].mask(
        date_data["site"] == "A", date_data["date"].dt.to_period("M").dt.start_time
    )
    text_data = date_data.assign(date=date_data["date"].dt.strftime("%d/%m/%Y"))
    actual, expected = (
        tg.fit_many("y ~ date", table, by="site", lower=0, progress=False)
        for table in (text_data, date_data)
    )
    pd.testing.assert_frame_equal(actual.table(), expected.table())
    pd.testing.assert_frame_equal(actual.coefficients(), expected.coefficients())


def test_dates_used_as_group_labels_round_trip(date_data, tmp_path):
    date_data["date"] = (
        pd.Timestamp("2001-01-20") + pd.to_timedelta(date_data["x"] * 20 // 1, "D")
    ).dt.strftime("%d/%m/%Y")
    fit = fit_model(date_data, "y ~ z + s(date, kappa=3) + re(date)")
    settings = {"z": 0}, {"z": 1}
    actual = save_and_load(fit, tmp_path).contrast(*settings, kind="observed")
    np.testing.assert_allclose(actual, fit.contrast(*settings, kind="observed"))


@pytest.mark.parametrize("dtype", [float, "Int64", "string", object])
@pytest.mark.parametrize("missing_count", [0, 2])
def test_numeric_dates_are_rejected(date_data, dtype, missing_count):
    numeric_dates = date_data["date"].dt.strftime("%Y%m%d").astype(int).astype(dtype)
    with pytest.raises(tg.DataError, match="looks like dates"):
        fit_model(date_data.assign(date=numeric_dates.mask(date_data.index < missing_count)))


@pytest.fixture(scope="module")
def berlin_data():
    """Return a daily cycle with mean 4, amplitude 3 and a peak at 08:00 local time."""
    rng = np.random.default_rng(0)
    steps = pd.to_timedelta(rng.integers(365 * 24 * 60, size=1500), "min")
    time = pd.Series(pd.Timestamp("2021-01-01", tz="Europe/Berlin") + steps)
    hour = time.dt.hour + time.dt.minute / 60
    return pd.DataFrame(
        {"time": time, "y": rng.normal(4 + 3 * np.cos((hour - 8) * np.pi / 12), 0.1)}
    )


@pytest.mark.parametrize("period", ['"day"', '"week"', "1", "0.5", "14"])
@pytest.mark.parametrize("as_text", [False, True])
def test_daily_and_weekly_cycles_use_local_time(berlin_data, period, as_text):
    formula = f"y ~ s(time, period={period})"
    expected = fit_model(berlin_data.assign(time=berlin_data["time"].dt.tz_localize(None)), formula)
    fit = fit_model(berlin_data.astype({"time": str}) if as_text else berlin_data, formula)
    # An auxiliary ar() term follows elapsed time, so intervals may differ slightly.
    np.testing.assert_allclose(fit.predict()["estimate"], expected.predict()["estimate"])
    columns = ["term", "time", "estimate"]
    curves = fit.curves()[columns]
    pd.testing.assert_frame_equal(
        curves.assign(time=curves["time"].dt.tz_localize(None)), expected.curves()[columns]
    )


@pytest.mark.parametrize("term", ["s(time)", "s(time, period=0.5175)", 's(time, period="year")'])
def test_trends_and_other_periods_use_elapsed_time(berlin_data, term):
    formula = f"y ~ {term}"
    utc = berlin_data.assign(time=berlin_data["time"].dt.tz_convert("UTC"))
    np.testing.assert_allclose(
        fit_model(berlin_data, formula).predict(), fit_model(utc, formula).predict()
    )


@pytest.mark.parametrize("as_text", [False, True])
def test_peak_is_at_local_hour_8_for_any_season_and_time_zone(berlin_data, as_text, tmp_path):
    fit = fit_model(
        berlin_data.astype({"time": str}) if as_text else berlin_data, DAILY_CYCLE_FORMULA
    )
    naive = pd.to_datetime(["2021-01-15 08:00", "2021-07-15 08:00"])
    zoned = naive.tz_localize("Europe/Berlin")
    for result in (fit, save_and_load(fit, tmp_path)):
        for time in (naive, zoned, zoned.tz_convert("Asia/Tokyo"), zoned.astype(str)):
            np.testing.assert_allclose(result.predict({"time": time})["estimate"], 7, atol=0.03)
            slopes = result.curves(at={"time": time}, derivative=1)["estimate"] / 365.2425 / 24
            np.testing.assert_allclose(slopes, 0, atol=0.03)


def test_cycles_saved_in_format_1_stay_in_utc(berlin_data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SmoothTerm, "uses_local_time", lambda *_: False)
        spec, arrays = serialization.serialize_fit_state(
            fit_model(berlin_data, DAILY_CYCLE_FORMULA)._state
        )
    for variable_spec in spec["variables"]:
        del variable_spec["order"], variable_spec["clock"]
    arrays["independent"] = 0 * arrays["mode"]
    migrations.migrate_format_1_to_2(spec, arrays)
    loaded = tg.Fit(serialization.deserialize_fit_state(spec, arrays)[0])
    utc_fit = fit_model(
        berlin_data.assign(time=berlin_data["time"].dt.tz_convert("UTC")), DAILY_CYCLE_FORMULA
    )
    np.testing.assert_allclose(loaded.predict(berlin_data), utc_fit.predict())


@pytest.mark.filterwarnings("ignore:Extrapolating")
def test_new_rows_with_two_digit_years_may_span_decades(date_data):
    fit = fit_model(date_data.assign(date=date_data["date"].dt.strftime("%d/%m/%y")), "y ~ date")
    actual = fit.predict({"date": ["01/02/03", "01/02/30"]})
    pd.testing.assert_frame_equal(actual, fit.predict({"date": ["2003-02-01", "2030-02-01"]}))


def test_daylight_saving_transition_does_not_affect_the_trend(berlin_data):
    fit = fit_model(berlin_data, DAILY_CYCLE_FORMULA)
    day_before_transition = {"time": [pd.Timestamp("2021-03-27 14:00", tz="Europe/Berlin")]}
    effect = fit.marginal_effects(day_before_transition)["mean", "estimate"].iloc[0]
    assert effect == pytest.approx(fit.coefficients().loc["time", "estimate"], rel=0.05)


def test_daily_cycle_plot_uses_local_time(berlin_data):
    line = max(
        fit_model(berlin_data, DAILY_CYCLE_FORMULA).plot().axes[0].lines,
        key=lambda line: len(line.get_xdata()),
    )
    peak = pd.Timestamp(np.asarray(line.get_xdata())[np.argmax(line.get_ydata())])
    assert abs(peak - pd.Timestamp("1970-01-01 08:00", tz="Europe/Berlin")) < pd.Timedelta("15min")


def test_unsampled_hours_are_flagged_as_extrapolated(berlin_data):
    daytime_data = berlin_data[berlin_data["time"].dt.hour.between(8, 15)].assign(site="A")
    fits = tg.fit_many(
        DAILY_CYCLE_FORMULA, daytime_data, by="site", lower=0, prior="smooth", progress=False
    )
    times = ["2021-07-15 07:30", "2021-07-15 08:30", "2021-01-15 07:30", "2021-01-15 08:30"]
    assert fits.predict({"time": times})["extrapolated"].tolist() == [True, False, True, False]


def test_offsets_from_multiple_time_zones_are_rejected(berlin_data):
    text = berlin_data["time"].astype(str)
    text[::2] = berlin_data["time"].dt.tz_convert("Asia/Tokyo").astype(str)[::2]
    with pytest.raises(tg.DataError, match="more than one time zone"):
        fit_model(berlin_data.assign(time=text), DAILY_CYCLE_FORMULA)


@pytest.mark.parametrize("date_format", ["%Y%m", "%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("sentinel", [np.nan, 0, 99999999])
def test_numeric_dates_with_sentinels_are_rejected(date_data, date_format, sentinel):
    numeric_dates = (
        date_data["date"].dt.strftime(date_format).astype(float).mask(date_data.index < 2, sentinel)
    )
    with pytest.raises(tg.DataError, match=f'looks like dates.*"{date_format}"'):
        fit_model(date_data.assign(date=numeric_dates))


def test_amounts_in_the_range_of_numeric_dates_are_accepted(data):
    for amounts in (200_001 + data["x"] * 3000 // 1, 200_001 + data.index % 3):
        tg.TobitGAM("y ~ price", data.assign(price=amounts), lower=0)


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y"])
def test_dates_partially_converted_by_a_spreadsheet_are_rejected(date_data, date_format):
    cells = [
        date.replace(month=date.day, day=date.month)
        if date.day <= 12
        else date.strftime(date_format)
        for date in date_data["date"]
    ]
    with pytest.raises(tg.DataError, match="swapped day and month"):
        fit_model(date_data.assign(date=cells))
