"""The report on a network: each site's trend and status, from separate fits or a pooled model."""

import html
import re
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_data
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.reporting.network_data import build_pooled_network
from simulations.networks import simulate_network

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
OPTIONS = {"censored": "nondetect", "transform": "log"}
MARKUP_NAME = '<b>"$\\bad{$&'
SLOPES = [0.5, 0.0, -0.5, 0.0, 0.17, 0.0]


def fit_wells(data, formula="y ~ date", **options):
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        return tg.fit_many(formula, data, by="well", progress=False, **OPTIONS | options)


def read_site_table(page):
    """Return the text of the sites' table, by the first column."""
    table = re.search('<table class="sites">.*?</table>', page, re.DOTALL)[0]
    header, *rows = (
        [
            html.unescape(re.sub("<[^>]*>", "", cell))
            for cell in re.findall("<t[hd] .*?</t[hd]>", row)
        ]
        for row in table.split("</tr>")[:-1]
    )
    return pd.DataFrame(rows, columns=header).set_index(header[0])


def fit_least_squares(data):
    """Return each well's regression of log(y) on the date in years."""
    years = (data["date"] - data["date"].min()).dt.days / 365.2425
    groups = data.assign(years=years).groupby("well")
    return {well: stats.linregress(rows["years"], np.log(rows["y"])) for well, rows in groups}


@pytest.fixture(scope="module")
def uncensored_wells():
    data = simulate_network(0, SLOPES, censored=0).assign(nondetect=False)
    return data.sample(frac=0.85, random_state=0)  # The sampling times are then irregular.


@pytest.fixture(scope="module")
def mixed_fits():
    """Return fits of wells that rise, fall, are sparse, are never detected, or cannot be read."""
    data = simulate_network(1, [0.6, -0.6, 0, 0, 0, 0]).astype({"y": object})
    data.loc[data["well"].isin(["W003", "W004"]), ["y", "nondetect"]] = [0.5, True]
    data.loc[[70, 79], ["y", "nondetect"]] = [[0.9, False], [1.25, False]]
    data.loc[110, "y"] = "broken vial"
    return fit_wells(data.replace({"well": {"W000": MARKUP_NAME}}))


def test_trends_and_statuses_match_least_squares_with_benjamini_hochberg(uncensored_wells):
    fits = fit_wells(uncensored_wells, lower=1e-9, time=False)
    sites = {site.name: site for site in fits._network.build_network_data(None).sites}
    expected = fit_least_squares(uncensored_wells)
    p_values = pd.Series({well: line.pvalue for well, line in expected.items()}).sort_values()
    adjusted = (p_values * len(p_values) / p_values.rank())[::-1].cummin()
    for well, line in expected.items():
        site = sites[well]
        half_width = stats.t.ppf(0.975, site.row_count - 2) * line.stderr
        interval = [line.slope, line.slope - half_width, line.slope + half_width]
        np.testing.assert_allclose(site.slope[["estimate", "lower", "upper"]], interval, atol=2e-3)
        assert site.adjusted_p == pytest.approx(adjusted[well], rel=0.05, abs=1e-4)
        assert (site.status.value in ("rising", "falling")) == (adjusted[well] < 0.05)
    table = read_site_table(fits.report().html)
    assert table.index[0] == "W000"
    assert table.loc["W000", "Trend per year"] == f"+{100 * np.expm1(expected['W000'].slope):.0f}%"


def test_a_trend_that_is_significant_only_alone_is_possible():
    years = np.arange(12.0)
    noise = np.resize([1.0, -1.0, -1.0, 1.0], 12)  # It is orthogonal to the years.
    slopes = {"A": 0.22} | dict.fromkeys("BCDE", 0.0)
    data = pd.concat(
        pd.DataFrame({"well": well, "year": years, "y": 10 + slope * years + noise})
        for well, slope in slopes.items()
    )
    assert 0.01 < stats.linregress(years, data["y"][:12]).pvalue < 0.05
    options = {"by": "well", "lower": 0, "time": False, "progress": False}
    table = read_site_table(tg.fit_many("y ~ year", data, **options).report().html)
    assert table.loc["A", ["Status", "Trend per year"]].tolist() == ["△ possibly rising", "+0.22"]
    alone = read_site_table(tg.fit_many("y ~ year", data[:12], **options).report().html)
    assert alone.loc["A", "Status"] == "▲ rising"


def test_every_site_has_a_row_and_a_panel(mixed_fits):
    page = mixed_fits.report(extra={"Permit": "Number 7"}).html
    table = read_site_table(page)
    assert table["Status"].to_dict() == {
        MARKUP_NAME: "▲ rising",
        "W002": "no clear trend",
        "W001": "▼ falling",
        "W005": "failed",
        "W003": "too few detections",
        "W004": "never detected",
    }
    columns = ["Trend per year", "Detected", "Latest result", "Latest sample"]
    assert table.loc["W003", columns].tolist() == ["–", "2 of 20", "1.25", "2019-10-01"]
    assert table.loc["W004", "Latest result"] == "<0.5"
    assert page.count("<figure") == 6
    assert page.count('class="curve"') == 3
    assert "Rising: 1 of 6 series" in page
    assert "detected in the latest sample: <strong>W003</strong>" in page
    assert "broken vial" in page
    assert "Number 7" in page
    assert "<b>" not in page


def test_a_network_in_which_every_site_failed_is_still_listed():
    data = simulate_network(0, [0, 0]).assign(nondetect=True)
    fits = fit_wells(data)
    assert read_site_table(fits.report().html)["Status"].tolist() == ["never detected"] * 2
    with pytest.raises(tg.TobitGAMError, match="Every group failed"):
        fits.plot_data()


def test_invalid_report_arguments_are_rejected(mixed_fits, tmp_path):
    with pytest.raises(tg.TobitGAMError, match=r"has a trend; got 'depth'\. It has 'date'"):
        mixed_fits.report(tmp_path / "wells.html", covariate="depth")
    with pytest.raises(tg.TobitGAMError, match="The report is HTML"):
        mixed_fits.report(tmp_path / "wells.pdf")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the path")
def test_the_table_sorts_and_the_page_needs_no_script_or_network(mixed_fits, tmp_path):
    from playwright.sync_api import sync_playwright

    uri = mixed_fits.report(tmp_path / "wells.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(uri)
        names = page.locator(".sites tbody th")
        initial_order = names.all_text_contents()
        page.get_by_role("button", name="Trend per year").click()
        assert names.all_text_contents()[:3] == ["W001", "W002", MARKUP_NAME]
        page.get_by_role("button", name="Trend per year").click()
        assert names.all_text_contents()[:3] == [MARKUP_NAME, "W002", "W001"]
        assert [url for url in requests if not url.startswith("data:")] == [uri]
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        static_page = browser.new_page(java_script_enabled=False)
        static_page.goto(uri)
        assert static_page.locator(".sites tbody th").all_text_contents() == initial_order
        assert static_page.locator("figure > svg").count() == 5


def test_a_posteriors_trend_is_that_of_its_coefficient():
    data = pd.concat(simulate_data(120, seed).assign(well=f"W{seed}") for seed in range(2))
    fits = tg.fit_many("y ~ s(x) + z", data, by="well", lower=0, progress=False)
    posteriors = fits.sample(progress=False)
    for site in posteriors._network.build_network_data("z").sites:
        expected = posteriors[site.name].coefficients().loc["z", ["estimate", "lower", "upper"]]
        np.testing.assert_allclose(site.slope[expected.index], expected, rtol=0.01)
        assert 0 < site.adjusted_p < 1e-4
    assert "posterior tail probability" in posteriors.report(covariate="z").html


@pytest.mark.parametrize("options", [{"transform": "sqrt"}, {"transform": "log", "hurdle": "year"}])
def test_a_nonlinear_trend_is_the_slope_of_the_predictions(options):
    rng = np.random.default_rng(0)
    years = np.repeat(np.arange(10.0), 6)
    values = rng.lognormal(0.1 * years, 0.4) * (rng.uniform(size=60) < 0.5 + 0.04 * years)
    data = pd.DataFrame({"well": "A", "year": years, "y": values})
    fits = tg.fit_many("y ~ year", data, by="well", lower=0, progress=False, **options)
    if "hurdle" in options:
        predictions = np.log(fits["A"].predict(kind="mean")["estimate"])
    else:
        predictions = fits["A"].predict(kind="median")["estimate"]
    (site,) = fits._network.build_network_data(None).sites
    assert site.slope["estimate"] == pytest.approx(stats.linregress(years, predictions).slope)


def test_a_pooled_report_has_each_sites_least_squares_trend(uncensored_wells):
    fit = tg.TobitGAM("y ~ well * date", uncensored_wells, lower=1e-9, transform="log").fit()
    page = fit.report().html
    table = read_site_table(page)
    for well, line in fit_least_squares(uncensored_wells).items():
        percent = float(table.loc[well, "Trend per year"].replace("−", "-").removesuffix("%"))
        assert percent == pytest.approx(100 * np.expm1(line.slope), rel=0.05)
    assert (
        page.index("<h2>Findings") < page.index("Rising: ") < page.index("The trend of each well")
    )
    assert page.count("<figure") == len(SLOPES)


@pytest.mark.parametrize(
    "terms",
    [
        "date + (1 + date | well)",
        "s(date) + s(date, by=well, pool=True)",
        "well + s(date, by=well)",
    ],
)
def test_a_pooled_trend_is_the_slope_of_the_sites_predictions(terms):
    data = simulate_network(2, SLOPES, censored=0.1)
    fit = tg.TobitGAM(f"y ~ {terms}", data, prior="smooth", kappa=5, **OPTIONS).fit()
    expected = fit_least_squares(data.assign(y=fit.predict(kind="median")["estimate"]))
    sites = build_pooled_network(fit._state, None).sites
    actual = {site.name: site.slope["estimate"] for site in sites}
    assert actual == pytest.approx({well: line.slope for well, line in expected.items()}, abs=1e-6)
    assert (sites[0].name, sites[0].status.value) == ("W000", "rising")


def test_a_model_with_one_common_trend_has_no_network():
    fit = tg.TobitGAM("y ~ well + date", simulate_network(0, SLOPES), **OPTIONS).fit()
    assert build_pooled_network(fit._state, None) is None


def test_a_report_with_no_covariate_gives_limits_in_real_units():
    # Chrysene (ppb), from the US EPA's Unified Guidance (2009).
    values = np.array([19.7, 39.2, 7.8, 12.8, 10.2, 7.2, 16.1, 5.7])
    data = pd.DataFrame({"y": values, "well": "A", "unit": "ppb"})
    options = {"lower": 1, "transform": "log", "units": "unit"}
    page = tg.TobitGAM("y ~ 1", data, **options).fit().report().html
    facts = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page))
    assert facts["Median"].startswith(f"{stats.gmean(values):.3g} (")
    assert facts["Mean"].endswith(") ppb")
    tolerance_limit, unit = facts["95/95 upper tolerance limit"].split()
    assert (float(tolerance_limit), unit) == (pytest.approx(90.92, rel=0.01), "ppb")
    fits = tg.fit_many("y ~ 1", data, by="well", progress=False, **options)
    table = read_site_table(fits.report().html)
    assert table.loc["A", "95/95 upper tolerance limit"] == tolerance_limit
