"""A posterior's plots, and its sections of the report."""

import html
import re
from dataclasses import replace

import arviz_stats
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import simulate_data

import bayes_tobitgam as tg
from bayes_tobitgam.model.draws import Draws

MARKUP_NAME = r"<b>$\bad{$"


@pytest.fixture(scope="module")
def posterior():
    data = simulate_data().rename(columns={"z": MARKUP_NAME})
    data["y"] = (data[MARKUP_NAME] + np.random.default_rng(1).normal(size=200)).clip(0)
    model = tg.TobitGAM(f"y ~ `{MARKUP_NAME}` + x", data, lower=0, prior="smooth")
    return model.fit().sample(progress=False)


@pytest.fixture(scope="module")
def failed_posterior(posterior):
    """Return `posterior` with a slope shifted in one chain, and 30 divergences at small sigmas."""
    draws = posterior._state.draws.values.copy()
    draws[0, :, 1] += 1.0
    is_divergent = draws[..., -1] <= np.sort(draws[..., -1], axis=None)[29]
    state = replace(posterior._state, draws=Draws(draws))
    return tg.Posterior(state, posterior._stats | {"diverging": is_divergent})


def list_expanded_sections(page):
    return [html.unescape(title) for title in re.findall("<details open><summary><h2>(.*?)<", page)]


def test_densities_show_the_estimates_and_intervals_of_the_tables(posterior):
    figure = posterior.plot_posterior(prob=0.8)
    table = posterior.coefficients(prob=0.8)
    assert [axis.get_title() for axis in figure.axes] == [*table.index, "sigma"]
    for axis, (_, row) in zip(figure.axes, table.iterrows(), strict=False):
        (interval,) = (line.get_xdata() for line in axis.lines if len(line.get_xdata()) == 2)
        np.testing.assert_allclose(interval, row[["lower", "upper"]], atol=1e-3)
        assert axis.collections[0].get_offsets()[0, 0] == pytest.approx(row["estimate"], abs=1e-3)
    assert figure._repr_png_()
    assert not plt.get_fignums()


def test_a_fit_plots_its_normal_approximation(data):
    figure = tg.TobitGAM("y ~ z", data, lower=0, errors="student_t", df=5).fit().plot_posterior()
    assert [axis.get_title() for axis in figure.axes] == ["Intercept", "z", "sigma"]
    assert figure.get_suptitle() == "Normal approximation"


def test_pairs_mark_each_divergence(failed_posterior):
    figure = failed_posterior.plot_posterior(["x", "sigma"], kind="pairs")
    axis = figure.axes[1]
    assert (axis.get_xlabel(), axis.get_ylabel()) == ("x", "sigma")
    points = np.vstack([collection.get_offsets() for collection in axis.collections])
    sigma = np.sort(failed_posterior.to_arviz()["posterior"]["sigma"].to_numpy(), axis=None)
    np.testing.assert_allclose(np.sort(points[4_000:, 1]), sigma[:30])


def test_diagnostic_plots_begin_with_the_worst_parameter(failed_posterior):
    axes = failed_posterior.plot_diagnostics().axes
    titles = [axis.get_title() for axis in axes]
    assert titles[0] == failed_posterior.coefficients().index[1]
    assert titles[-4:] == ["Energy", "Tree depth", "LOO-PIT", "Pareto k"]
    # The shifted chain has the top quarter of the ranks.
    assert np.concatenate([line.get_ydata() for line in axes[0].lines[:5]]).min() < -0.6


def test_a_single_chain_with_no_statistics_is_plotted(posterior):
    state = replace(posterior._state, draws=Draws(posterior._state.draws.values[:1, :301]))
    figure = tg.Posterior(state).plot_diagnostics("sigma")
    assert [axis.get_title() for axis in figure.axes] == ["sigma", "LOO-PIT", "Pareto k"]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("plot_posterior", {"parameters": "X"}, "'X', which is not an estimated parameter"),
        ("plot_posterior", {"parameters": 3}, "a name or a list of names"),
        ("plot_posterior", {"parameters": "x", "kind": "pairs"}, "at least 2"),
        ("plot_posterior", {"parameters": list("abcdefg"), "kind": "pairs"}, "limit .* is 6"),
        ("plot_posterior", {"kind": "pair"}, "kind must be one of"),
        ("plot_diagnostics", {"parameters": ["X"]}, "unknown name 'X'"),
    ],
)
def test_invalid_arguments_are_rejected(posterior, method, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        getattr(posterior, method)(**options)


def test_a_fit_has_no_diagnostic_plots(ammonium_fit):
    with pytest.raises(tg.TobitGAMError, match=r"Call it on sample\(\)"):
        ammonium_fit.plot_diagnostics()


def test_a_clean_report_is_collapsed_and_displays_in_a_notebook(posterior):
    report = posterior.report()
    assert "Verdict: no " in report.html
    assert list_expanded_sections(report.html) == []
    assert "<h3>Divergences" not in report.html
    assert "<b>" not in report.html
    (source,) = re.findall(r'^<iframe [^<>]*srcdoc="([^"<>]*)"></iframe>$', report._repr_html_())
    assert html.unescape(source) == report.html


def test_a_failed_sampler_leads_the_report(failed_posterior):
    page = failed_posterior.report().html
    headings = re.findall("<h2>(.*?)</h2>", html.unescape(page))
    assert headings[0] == "Verdict: do not rely on this model yet"
    assert headings[1:3] == ["The sampler's diagnostics", "Findings"]
    assert list_expanded_sections(page)[0] == "The sampler's diagnostics"
    assert "<h3>Divergences" in page
    assert "<b>" not in page
    assert page.count("Sample again with more draws") == 1


def test_diagnostics_display_in_a_notebook(failed_posterior):
    view = failed_posterior.diagnostics()._repr_html_()
    assert "30 transitions diverged" in view
    assert "target_accept=0.99" in view


def test_power_scaling_names_the_prior_that_conflicts_with_the_data(data):
    priors = tg.Priors(coefficients={"z": (0.1, 0.04), "x": (0, 50)})
    posterior = tg.TobitGAM("y ~ z + x", data, lower=0, prior=priors).sample(progress=False)
    page = html.unescape(posterior.report().html)
    assert "Priors" in list_expanded_sections(page)
    assert "mostly to the prior on beta[z]" in page
    assert "Normal(mu=0.1, sigma=0.04)" in page
    assert "The prior and posterior densities of z." in page
    tree = posterior.to_arviz(log_prior=True)
    for name, is_sensitive in (("z", True), ("x", False)):
        sensitivities = arviz_stats.psense(
            tree, var_names=["beta", "sigma"], group_var_names=[f"beta_{name}"]
        )
        expected = max(float(values.max()) for values in sensitivities.data_vars.values())
        assert (expected > 0.05) == is_sensitive
        (row,) = re.findall(rf"<th>beta\[{name}\]</th>(.*?)</tr>", page, re.DOTALL)
        assert float(re.findall(r"([\d.]+)</td>", row)[-1]) == pytest.approx(expected, abs=1e-3)
