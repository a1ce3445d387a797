import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import add_bounds, simulate_data

import bayes_tobitgam as tg
from simulations.averages import fit_river, simulate_river

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
MARKUP_NAME = r"<b>Flow_$\bad{$ & a_very_long_name_" + "x" * 60


def read_report_text(path):
    return html.unescape(re.sub("<[^>]*>", " ", path.read_text("utf-8").split("</style>")[1]))


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    data = (
        simulate_data()
        .rename(columns={"x": MARKUP_NAME, "y": "<i>$y$"})
        .replace("Weir", "<script>$_")
    )
    fit = tg.TobitGAM(f"`<i>$y$` ~ s(`{MARKUP_NAME}`) + z * site", data, lower=0).fit()
    return fit.report(tmp_path_factory.mktemp("report") / "report.html")


def test_findings_come_first_and_reproduction_details_last(result, tmp_path):
    path = result.report(tmp_path / "report.html")
    headings = re.findall("<h2>(.*?)</h2>", path.read_text("utf-8"))
    assert headings[0] == "Findings"
    assert headings[1].startswith("Verdict")
    assert headings[-1] == "To repeat this analysis"
    assert any("LOO" in heading for heading in headings) == isinstance(result, tg.Posterior)
    for expected_text in (
        result.formula,
        "below 0.006",
        "seed=0",
        f"bayes_tobitgam {tg.__version__}",
    ):
        assert expected_text in read_report_text(path)


def test_the_verdict_reports_a_failed_check_and_its_remedy(tmp_path):
    path = (
        tg.TobitGAM("y ~ x + z", simulate_data(600), lower=0).fit().report(tmp_path / "report.html")
    )
    verdict = read_report_text(path).split("Findings")[0]
    assert "do not rely" in verdict
    assert "with s(x)" in verdict


def test_the_verdict_reports_too_few_rows(tmp_path):
    path = tg.TobitGAM("y ~ z", simulate_data(12), lower=0).fit().report(tmp_path / "report.html")
    assert "too few data" in read_report_text(path)


def test_user_text_is_escaped(markup_report):
    assert not re.search("<(b|i|script)>", markup_report.read_text("utf-8"))
    assert MARKUP_NAME in read_report_text(markup_report)


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the path")
def test_the_report_is_self_contained_and_fits_a_mobile_viewport(
    markup_report, ammonium_posterior, tmp_path
):
    from playwright.sync_api import sync_playwright

    paths = [markup_report, ammonium_posterior.report(tmp_path / "posterior.html")]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        for path in paths:
            page = browser.new_page(viewport={"width": 390, "height": 800})
            requests = []
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            page.goto(path.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
            images = page.evaluate("[...document.images].map(i => [i.naturalWidth, i.alt.length])")
            assert len(images) > 8
            assert np.min(images) > 10
            assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_data_plot_marks_non_detects_at_their_limits(ammonium_fit):
    data = tg.load_dataset("ammonium")
    (axis,) = ammonium_fit.plot_data("week").axes
    points_by_label = {line.get_label(): line.get_xydata() for line in axis.lines}
    np.testing.assert_allclose(
        points_by_label["below this limit"], data[data["nondetect"]][["week", "nh4"]]
    )
    assert len(points_by_label["detected"]) == 56
    assert len(ammonium_fit.plot_checks().axes) == 6


def test_findings_give_direction_and_size_in_the_responses_units(tmp_path):
    _, rows = simulate_river(0, 0.2, samples=400)
    rows["date"] = pd.Timestamp("2001-01-01") + pd.to_timedelta(rows["t"] * 365.25, "D")
    rows = rows.assign(
        y=rows["y"] * np.exp(-rows["t"] / 4), limit=rows["limit"] * np.exp(-rows["t"] / 4)
    )
    rows.loc[outlier_index := rows["y"].idxmax(), "y"] *= 100
    rows["arm"] = rows.index % 2
    fit = fit_river(rows, 'date + s(date, period="year") + log(flow) + arm')
    text = read_report_text(fit.report(tmp_path / "report.html"))
    years = (rows["date"].max() - rows["date"].min()).days / 365.2425
    percent = 100 * np.expm1(years * fit.coefficients().loc["date", "estimate"])
    assert re.search(rf"The trend \(date\).*the median falls.*?, or −{-percent:.3g}%", text)
    assert re.search(
        r"The season.*low around \d+ (June|July) to its peak around \d+ (Dec|Jan)", text
    )
    assert re.search("flow.*the median rises", text)
    assert re.search("arm: not significant", text)
    assert f"row {outlier_index}" in text.split("Outliers")[1]


def test_a_finding_averages_an_interaction_over_every_row_and_names_a_step(tmp_path):
    data = simulate_data(3_000)
    data["y"] = (data["latent"] + (data["site"] == "B") * 2 * data["z"] + (data["x"] > 0.97)).clip(
        0
    )
    data = data[data["site"] != "Weir"]
    fit = tg.TobitGAM("y ~ site * z + s(x) + I(x > 0.97)", data, lower=0, kappa=6).fit()
    text = read_report_text(fit.report(tmp_path / "report.html"))
    change = fit.contrast({"site": "A"}, {"site": "B"}).iloc[0]
    assert f"+{change['estimate']:.3g} (+{change['lower']:.3g} to" in text
    assert re.search(r"I\(x > 0.97\).\s+From False to True, the median rises", text)
    assert re.search("to its peak around 0.2.*rises.*to its low around 0.[78].*falls", text)


def test_labels_and_extra_sections_are_escaped(tmp_path):
    data = add_bounds(simulate_data())
    labels = {"hi": "<i>Lead $\\bad$", "x": MARKUP_NAME, "site": "<script>"}
    fit = tg.TobitGAM("interval(lo, hi) ~ s(x) + site", data, labels=labels).fit()
    fit.save(tmp_path / "fit.nc")
    fit = tg.load(tmp_path / "fit.nc")
    table = pd.DataFrame({"<b>": ["<script>"], "p": [7]}, ["<i>"])
    extra = {"<b>Own": [table, fit.plot_average(by="site"), "<script>alert(1)"]}
    path = fit.report(tmp_path / "report.html", extra=extra)
    assert not re.search("<(b|i|script)>", path.read_text("utf-8"))
    for text in (f"model of {labels['hi']}", "<b>Own", "<script>alert(1)"):
        assert text in html.unescape(path.read_text("utf-8"))
    assert labels["hi"] in str(fit.summary())
    assert fit.plot().axes[0].get_xlabel().startswith("<b>Flow")
    with pytest.raises(tg.TobitGAMError, match="must be a pandas table"):
        fit.report(tmp_path / "report.html", extra={"Own": 3})
    with pytest.raises(tg.DataError, match="labels= has unknown keys 'lead'"):
        tg.TobitGAM("interval(lo, hi) ~ x", data, labels={"lead": "Lead"})
