"""`plot_data` by level, in panels, for a factor, and for the groups of `fit_many`."""

import io

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from simulations.networks import simulate_network

OPTIONS = {"censored": "nondetect", "transform": "log"}
MARKUP_NAME = r"_$\bad{$"


@pytest.fixture(scope="module")
def wells():
    return simulate_network(0, [0.5, 0.0, -0.5, 0.2]).replace({"well": {"W003": MARKUP_NAME}})


@pytest.fixture(scope="module")
def pooled_fit(wells):
    return tg.TobitGAM("y ~ date + (1 + date | well)", wells, prior="smooth", **OPTIONS).fit()


def get_lines(axis):
    return {line.get_label().strip(): line for line in axis.lines}


def test_each_levels_curve_is_its_prediction(pooled_fit, wells):
    figure = pooled_fit.plot_data("date", by="well")
    figure.savefig(io.BytesIO())
    (axis,) = figure.axes
    for well in ("W000", "W002"):
        x, y = get_lines(axis)[f"well {well}"].get_data()
        expected = pooled_fit.predict(pd.DataFrame({"date": x, "well": well}), kind="median")
        np.testing.assert_allclose(y, expected["estimate"])


def test_panels_show_each_levels_rows_on_shared_axes(pooled_fit, wells):
    axes = pooled_fit.plot_data(by="well", panels=True).axes
    assert len({(axis.get_xlim(), axis.get_ylim()) for axis in axes}) == 1
    for axis, (well, rows) in zip(axes, wells.groupby("well"), strict=True):
        assert axis.get_title() == f"well {well}"
        detected = rows.loc[~rows["nondetect"], "y"]
        np.testing.assert_allclose(get_lines(axis)["detected"].get_ydata(), detected)


def test_a_box_is_cut_off_at_the_highest_limit():
    results = {
        "A": "1 2 3 4 5 6 7 8 9",
        "B": "<1 <1 <4 2 5 6 7 8 9",
        "C": "<3 <3 <3 <3 <3 <3 <3 4 5",
    }
    data = pd.concat(pd.DataFrame({"g": g, "y": text.split()}) for g, text in results.items())
    fit = tg.TobitGAM("y ~ g", data).fit()
    (axis,) = fit.plot_data().axes
    assert [label.get_text() for label in axis.get_xticklabels()] == ["A", "B", "C"]
    boxes = [area.get_paths()[0].vertices[:, 1] for area in axis.collections[:-1]]
    assert [(box.min(), box.max()) for box in boxes] == [(3, 7), (4, 7)]
    limits = [line for line in axis.lines if line.get_label() == "highest lower limit"]
    assert [line.get_ydata()[0] for line in limits] == [4, 3]
    medians = [line.get_ydata()[0] for line in axis.lines if line.get_linewidth() == 2]
    assert medians == [5, 5]
    fitted = get_lines(axis)["fitted median, with its 95% confidence interval"].get_ydata()
    np.testing.assert_allclose(fitted, fit.predict({"g": list("ABC")}, kind="median")["estimate"])


def test_groups_without_a_trend_are_drawn_without_a_curve(wells):
    data = wells.copy()
    data.loc[20:59, ["y", "nondetect"]] = [0.5, True]
    data.loc[[25, 30], ["y", "nondetect"]] = [[0.9, False], [1.2, False]]
    with pytest.warns(tg.TobitGAMWarning):
        fits = tg.fit_many("y ~ date", data, by="well", progress=False, **OPTIONS)
    figure = fits.plot_data()
    figure.savefig(io.BytesIO())
    assert {axis.get_title(): "fitted median" in get_lines(axis) for axis in figure.axes} == {
        "W000": True,
        "W001 (too few detections)": False,
        "W002 (no fit)": False,
        MARKUP_NAME: True,
    }
    assert len(get_lines(figure.axes[2])["below this limit"].get_ydata()) == 20
    (axis,) = fits.plot_data(groups=["W000", "W002"], panels=False).axes
    assert {"W000", "W002 (no fit)"} <= set(get_lines(axis))
    with pytest.raises(tg.TobitGAMError, match=r"groups= must list keys .* got 'W9'"):
        fits.plot_data(groups=["W9"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"panels": True}, "Pass by= too"),
        ({"by": "well", "panels": "yes"}, "panels"),
        ({"covariate": "depth"}, "It has 'date', 'well'"),
        ({"covariate": "well", "by": "well"}, "are both well"),
        ({"by": "wel"}, "no column 'wel'"),
        ({"by": np.arange(80), "panels": True}, "80 panels; the limit is 60"),
    ],
)
def test_invalid_arguments_are_rejected(pooled_fit, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        pooled_fit.plot_data(**options)
