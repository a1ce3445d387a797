"""Each average, change and quantile, against a direct calculation from `predict` or the draws."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_tobitgam as tg
from simulations import averages
from simulations.averages import (
    compute_pooled_quantile,
    expand_normalization_grid,
    fit_river,
    simulate_river,
)
from simulations.common import compute_mean_rates

pytestmark = pytest.mark.filterwarnings("ignore:Extrapolating")
DAILY, ROWS = simulate_river(0, 0.3)
NORMALIZE_OPTIONS = {"by": "year", "normalize": "flow", "within": "day"}


@pytest.fixture(scope="module")
def fit():
    return fit_river(ROWS)


@pytest.fixture(scope="module")
def posterior(fit):
    return fit.sample(progress=False)


def average_by_year(values, rows):
    """Return the mean of `values` in each year of `rows`, along the last axis."""
    return (
        pd.DataFrame(np.atleast_2d(values).T).groupby(rows["year"].to_numpy()).mean().to_numpy().T
    )


def stack_chains(draws):
    return draws.to_numpy().reshape(-1, draws.sizes["row"])


def assert_summarizes_draws(table, draws):
    expected = np.quantile(draws, [0.5, 0.025, 0.975], axis=0).T
    np.testing.assert_allclose(
        table[["estimate", "lower", "upper"]], expected, rtol=1e-6, atol=1e-9
    )


def test_average_applies_weights_and_multiply_by(fit):
    predictions = fit.predict(DAILY)["estimate"]
    flow = DAILY["flow"]
    actual = fit.average(DAILY, weights=DAILY["day"] + 1, multiply_by="flow")["estimate"].item()
    assert actual == pytest.approx(np.average(predictions * flow, weights=DAILY["day"] + 1))


@pytest.mark.parametrize("factor", [None, "flow"])
def test_normalize_equals_an_explicit_join(fit, posterior, factor):
    daily = DAILY[DAILY["day"] < 10].round({"flow": 1})
    pairs = expand_normalization_grid(daily)
    expected = fit.average(pairs, by="year", multiply_by=factor)
    pd.testing.assert_frame_equal(
        fit.average(daily, multiply_by=factor, **NORMALIZE_OPTIONS), expected
    )
    expected = fit.average(pairs, by="year", weights=factor)
    pd.testing.assert_frame_equal(fit.average(daily, weights=factor, **NORMALIZE_OPTIONS), expected)
    draws = stack_chains(posterior.predict(pairs, draws=True)) * np.asarray(pairs.get(factor, 1))
    assert_summarizes_draws(
        posterior.average(daily, multiply_by=factor, **NORMALIZE_OPTIONS),
        average_by_year(draws, pairs),
    )


@pytest.mark.parametrize("scale", ["difference", "ratio", "percent"])
def test_a_change_is_computed_within_each_draw(fit, posterior, scale):
    def compute_changes(means):
        base = means[:, :2].mean(axis=1, keepdims=True)
        return {
            "difference": means - base,
            "ratio": means / base,
            "percent": 100 * (means / base - 1),
        }

    options = {"by": "year", "baseline": [0, 1], "scale": scale}
    draws = compute_changes(
        average_by_year(stack_chains(posterior.predict(DAILY, draws=True)), DAILY)
    )
    assert_summarizes_draws(table := posterior.average(DAILY, **options), draws[scale])
    np.testing.assert_allclose(
        stack_chains(posterior.average(DAILY, draws=True, **options)), draws[scale]
    )
    np.testing.assert_allclose(table["p_positive"], (draws["difference"] > 0).mean(axis=0))
    fit_table = fit.average(DAILY, **options)
    expected = compute_changes(average_by_year(fit.predict(DAILY)["estimate"], DAILY))[scale][0]
    np.testing.assert_allclose(fit_table["estimate"], expected)
    np.testing.assert_allclose(fit_table["p_positive"], table["p_positive"], atol=0.1)


def test_a_baseline_within_other_groups(fit):
    daily = DAILY.assign(half=DAILY["day"] // 30)
    means = fit.average(daily, by=["half", "year"])["estimate"].unstack()
    actual = fit.average(daily, by=["half", "year"], baseline={"year": 2})["estimate"].unstack()
    np.testing.assert_allclose(actual, means.sub(means[2], axis=0), atol=1e-12)


def test_a_grouped_contrast_equals_separate_contrasts(fit, posterior):
    for result in (fit, posterior):
        curve = result.contrast({"flow": 1}, {"flow": 2}, over=DAILY, by="year")
        yearly_contrasts = [
            result.contrast({"flow": 1}, {"flow": 2}, over=x) for _, x in DAILY.groupby("year")
        ]
        np.testing.assert_allclose(curve, pd.concat(yearly_contrasts))
    options = {"over": DAILY, "by": "year", "simultaneous": True}
    band = posterior.contrast({"flow": 1}, {"flow": 2}, **options)
    draws = stack_chains(posterior.contrast({"flow": 1}, {"flow": 2}, draws=True, **options))
    is_covered = ((draws >= band["lower"].to_numpy()) & (draws <= band["upper"].to_numpy())).all(
        axis=1
    )
    assert 0.95 <= is_covered.mean() < 0.97


def test_quantiles(fit, posterior):
    eta = fit.predict(DAILY, kind="latent")["estimate"]
    actual = fit.predict(DAILY, kind="quantile", q=0.9)["estimate"]
    np.testing.assert_allclose(actual, np.exp(stats.norm.ppf(0.9, eta, fit.sigma)))
    for factor in (None, "flow"):
        actual = fit.average(DAILY, kind="quantile", q=0.9, by="year", multiply_by=factor)
        locations = (eta + np.log(DAILY.get(factor, 1))).groupby(DAILY["year"])
        np.testing.assert_allclose(
            actual["estimate"], locations.apply(compute_pooled_quantile, 0.9, fit.sigma)
        )
    etas, sigmas = (
        posterior.predict(DAILY, kind=kind, draws=True)[0, 7] for kind in ("latent", "sigma")
    )
    quantile_draw = posterior.average(DAILY, kind="quantile", q=0.2, draws=True)[0, 7].item()
    assert quantile_draw == pytest.approx(compute_pooled_quantile(etas, 0.2, sigmas))


def test_draws_have_the_labels_of_the_table(fit, posterior):
    new = DAILY.iloc[[3, 50, 90]].assign(flow=[1, np.nan, 2])
    draws = posterior.predict(new, draws=True)
    assert draws.sizes == {"chain": 4, "draw": 1000, "row": 3}
    assert draws["row"].to_numpy().tolist() == [3, 50, 90]
    assert np.isnan(draws[..., 1]).all()
    curve = fit.curves("s(t)", draws=True)
    assert curve.sizes["chain"] == 1
    np.testing.assert_allclose(curve["t"], fit.curves("s(t)")["t"])
    np.testing.assert_allclose(curve.std("draw")[0], fit.curves("s(t)")["se"], rtol=0.06)
    assert_summarizes_draws(
        posterior.curves(scale="ratio"), stack_chains(posterior.curves(scale="ratio", draws=True))
    )


def test_standard_error_is_robust_to_an_outlying_draw(posterior):
    from bayes_tobitgam.model.draws import Draws

    draws = np.random.default_rng(0).normal(size=(2, 4_000))
    draws[1, 0] = 1e6
    errors = Draws(draws[None]).summarize_estimates(draws, 0.5)[:, 1]
    np.testing.assert_allclose(errors, [draws[0].std(ddof=1), 1], rtol=0.05)


def test_fit_many_returns_group_tables_and_independent_draws():
    two_sites = pd.concat([ROWS.assign(site="a"), ROWS.assign(site="b")])
    options = {"lower": "limit", "transform": "log", "prior": "smooth", "progress": False}
    fits = tg.fit_many(f"y ~ {averages.TERMS}", two_sites, by="site", **options)
    table = fits.average(DAILY, baseline=0, **NORMALIZE_OPTIONS).set_index(["site", "year"])
    expected = fits["b"].average(DAILY, baseline=0, **NORMALIZE_OPTIONS)
    np.testing.assert_allclose(table.loc["b", list(expected)], expected)
    assert list(fits.contrast({"flow": 1}, {"flow": 2}, by="year"))[:2] == ["site", "year"]
    for results in (fits, fits.sample(progress=False)):
        draws = results.average(DAILY, draws=True)
        assert draws["site"].to_numpy().tolist() == ["a", "b"]
        assert abs(np.corrcoef(stack_chains(draws).T)[0, 1]) < 0.1
    assert fits.predict(two_sites.head(3), draws=True).sizes["row"] == 3
    assert fits.curves("s(t)", draws=True).sizes["row"] == 400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"within": "day"}, "requires normalize"),
        ({"baseline": 0}, "one of the groups of by"),
        ({"by": "year", "baseline": 1999}, "not among the groups"),
        ({"by": ["year", "day"], "baseline": 0}, "baseline= must name its column"),
        ({"scale": "percent"}, "Pass by= and baseline="),
        ({"normalize": "day"}, "does not use 'day'"),
        ({"normalize": "flow", "multiply_by": 86.4 * DAILY["flow"]}, "must be replaced with it"),
        ({"normalize": "flow", "given": ROWS}, "cannot be combined"),
        ({"weights": DAILY["day"] - 1}, "negative"),
        ({"kind": "quantile"}, "require each other"),
        ({"kind": "quantile", "q": 95}, "between 0 and 1"),
        ({"draws": 100}, "True or False"),
    ],
)
def test_invalid_options_are_rejected(fit, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        fit.average(DAILY, **options)


def test_plots_match_the_tables(fit):
    options = {"baseline": 0, "scale": "percent", **NORMALIZE_OPTIONS}
    (axis,) = fit.plot_average(DAILY, **options).axes
    np.testing.assert_allclose(axis.lines[0].get_ydata(), fit.average(DAILY, **options)["estimate"])
    assert axis.get_ylabel() == "% change in mean y"
    figure = fit.plot_contrast(
        {"flow": 1}, {"flow": 2}, by=ROWS["day"].lt(30).map({True: "$a_$", False: "b"})
    )
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == ["$a_$", "b"]
    assert figure._repr_png_()


def test_intervals_cover_and_conditioning_reduces_load_error():
    assert compute_mean_rates(averages.evaluate_averages, 30, censored=0.7).min() > 0.85
    rates = compute_mean_rates(averages.evaluate_conditional_averages, 15, censored=0.3)
    assert rates["load: error given"] < 0.7 * rates["load: error without"]
