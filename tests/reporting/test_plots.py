import io

import numpy as np
import pytest

import bayes_tobitgam as tg


def test_the_summary_states_the_data_and_the_estimates(result):
    text = str(result.summary())
    assert "46 left-censored" in text
    assert "s(day_of_year)" in text
    assert f"{result.sigma:.3f}" in text
    assert ("r_hat" in text) == isinstance(result, tg.Posterior)


def test_each_panel_draws_its_curve_and_both_kinds_of_row(result):
    figure = result.plot()
    assert [axis.get_title() for axis in figure.axes] == ["s(week)", "s(day_of_year)"]
    data = tg.load_dataset("ammonium")
    axis = figure.axes[0]
    np.testing.assert_allclose(axis.lines[0].get_ydata(), result.curves("s(week)")["estimate"])
    for rug, flag in zip(axis.collections[1:], (False, True), strict=True):
        ticks = [segment[0, 0] for segment in rug.get_segments()]
        np.testing.assert_allclose(ticks, data.loc[data["nondetect"] == flag, "week"], atol=0.3)


def test_the_cv_plot_marks_the_chosen_kappa(ammonium_fit, data):
    (axis,) = ammonium_fit.plot_cv().axes
    (marker,) = [line for line in axis.lines if line.get_label() == "chosen"]
    assert list(marker.get_xdata()) == [ammonium_fit.kappa["s(week)"]]
    with pytest.raises(tg.TobitGAMError, match="not cross-validated"):
        tg.TobitGAM("y ~ s(x)", data, lower=0, kappa=4).fit().plot_cv()


def test_user_text_is_escaped(data):
    name = r"<b>$\bad{$_"
    data = data.rename(columns={"x": name}).replace("Weir", "<i>")
    fit = tg.TobitGAM(f"y ~ s(`{name}`) + site", data, lower=0).fit()
    page = fit.summary()._repr_html_()
    figure = fit.plot()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_xlabel() == name
