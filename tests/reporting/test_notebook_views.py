"""The HTML views that a notebook shows, and the random effects in tables for papers."""

import pytest
from helpers import simulate_data

import bayes_tobitgam as tg
from simulations.dependent_rows import simulate_visits

MARKUP = "<b>&$"
ESCAPED = "&lt;b&gt;&amp;$"


@pytest.fixture(scope="module")
def model():
    data = simulate_data().replace({"site": {"B": f"B{MARKUP}"}})
    return tg.TobitGAM("y ~ s(x) + z + site", data, lower=0, labels={"y": f"Lead{MARKUP}"})


def test_a_model_and_its_fit_show_escaped_text_and_run_no_refit(model):
    fit = model.fit()
    cache_keys = set(fit._state.cache)
    view = fit._repr_html_()
    assert set(fit._state.cache) == cache_keys
    for page in (model._repr_html_(), view):
        assert "y ~ s(x) + z + site" in page
        assert f"Lead{ESCAPED}" in page
        assert MARKUP not in page
    assert f"site[T.B{ESCAPED}]" in view
    for value in (fit.coefficients()["estimate"]["z"], fit.sigma):
        assert f">{value:#.4g}<" in view


def test_a_posterior_shows_its_medians_and_verdict(ammonium_posterior):
    view = ammonium_posterior._repr_html_()
    assert ammonium_posterior.diagnostics().verdict in view
    assert f">{ammonium_posterior.coefficients()['estimate']['Intercept']:#.4g}<" in view


def test_many_groups_show_a_few_rows_with_failures_first():
    data = simulate_data(600)
    data["well"] = [f"W{index % 15:02}" for index in data.index]
    data = data.replace({"well": {"W14": f"W14{MARKUP}"}})
    data.loc[data["well"] == f"W14{MARKUP}", "y"] = 0.0
    with pytest.warns(tg.TobitGAMWarning):
        fits = tg.fit_many("y ~ z", data, by="well", lower=0, progress=False)
    view = fits._repr_html_()
    assert "15: 1 failed, 14 ok" in view
    assert view.index(f"W14{ESCAPED}") < view.index("W00")
    assert "and 3 more" in view
    assert MARKUP not in view


def test_a_table_for_a_paper_has_the_random_effects_of_any_model():
    from maketables import ETable

    data, latent = simulate_visits(3, length=0.7)
    data = data.assign(y=latent.clip(0.3))
    fits = [tg.TobitGAM(f"y ~ {terms}", data, lower=0.3).fit() for terms in ("t", "t + (t | g)")]
    cells = ETable(fits).df.loc["stats"]
    assert cells.loc["Groups (g)"].tolist() == ["-", str(data["g"].nunique())]
    scales = fits[1].scales()["estimate"]
    for label, name in {"sd(1|g)": "1|g", "sd(t|g)": "t|g", "cor(1, t|g)": "cor(1, t|g)"}.items():
        assert float(cells.loc[label].iloc[1]) == pytest.approx(scales[name], abs=1e-3)
