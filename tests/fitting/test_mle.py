"""The estimate, against R's survreg, least squares and a general-purpose optimizer."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from helpers import (
    AMMONIUM_FORMULA,
    add_bounds,
    compute_pointwise_log_likelihood,
    fit_reference_tobit,
    simulate_data,
)
from scipy import stats

import bayes_tobitgam as tg

KINDS = ("exact", "left", "right", "interval")
SUBSETS = [kinds for size in range(1, 5) for kinds in itertools.combinations(KINDS, size)]


def test_linear_terms_match_survreg():
    formula = "hours ~ nwifeinc + educ + exper + I(exper**2) + age + kidslt6 + kidsge6"
    fit = tg.TobitGAM(formula, tg.load_dataset("labour"), lower=0).fit()
    expected = [
        (965.3052836615, 446.436143731646),
        (-8.8142428522, 4.459099795952),
        (80.6456057427, 21.583236624440),
        (131.5642991112, 17.279391868293),
        (-1.8641576034, 0.537661961906),
        (-54.4050114008, 7.418501822948),
        (-894.0217392323, 111.878035246834),
        (-16.2179959383, 38.641390941173),
    ]
    np.testing.assert_allclose(fit.coefficients()[["estimate", "se"]], expected, rtol=1e-6)
    np.testing.assert_allclose(np.diag(fit.covariance()), fit.coefficients()["se"] ** 2)
    assert fit.log_likelihood == pytest.approx(-3819.0945588, abs=1e-6)
    assert fit.sigma == pytest.approx(1122.0216681)
    assert fit.aic == pytest.approx(2 * 3819.0945588 + 2 * 9)
    assert fit.cv is None


def test_smooths_match_survreg_with_bs():
    data = tg.load_dataset("ammonium")
    fit = tg.TobitGAM(AMMONIUM_FORMULA, data, censored="nondetect", transform="log", kappa=5).fit()
    latent = fit.predict(data.iloc[[0, 49, 99]], kind="latent")
    assert fit.log_likelihood == pytest.approx(106.2707685776, abs=1e-7)
    assert fit.sigma == pytest.approx(1.0674356379)
    np.testing.assert_allclose(latent["estimate"], [-6.4916752148, -3.8465041146, -4.4561296827])
    np.testing.assert_allclose(latent["se"], [0.88290123567, 0.32264646346, 0.38113161274], 1e-6)


@pytest.mark.parametrize("kinds", SUBSETS, ids="+".join)
def test_kappa_two_matches_linear_tobit_for_all_censoring_types(kinds):
    data = add_bounds(simulate_data(), kinds)
    model = tg.TobitGAM("interval(lo, hi) ~ s(x) + z", data, kappa=2)
    assert [kind for kind in KINDS if model.counts[kind]] == list(kinds)
    if kinds in [("left",), ("right",)]:
        with pytest.raises(tg.FitError, match=r"all \d+ rows are (below|above) their limit"):
            model.fit()
        return
    x = np.column_stack([np.ones(len(data)), data["x"], data["z"]])
    beta, sigma, log_likelihood = fit_reference_tobit(
        x, data["lo"].to_numpy(), data["hi"].to_numpy()
    )
    fit = model.fit()
    np.testing.assert_allclose(fit.predict()["estimate"], x @ beta, atol=1e-5)
    assert fit.sigma == pytest.approx(sigma, rel=1e-5)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-7)


def test_uncensored_fit_matches_least_squares():
    data = simulate_data(15)
    fit = tg.TobitGAM("latent ~ z", data, lower=-math.inf).fit()
    line = stats.linregress(data["z"], data["latent"])
    row = fit.coefficients().loc["z"]
    assert row["estimate"] == pytest.approx(line.slope)
    assert row["p"] == pytest.approx(line.pvalue)
    assert row["upper"] == pytest.approx(line.slope + stats.t.ppf(0.975, 13) * line.stderr)
    predictive_sd = line.stderr * data["z"].std(ddof=0) * np.sqrt(15) * np.sqrt(1 + 1 / 15)
    new = fit.predict(data[["z"]].mean().to_frame().T, kind="new").iloc[0]
    assert new["upper"] - new["estimate"] == pytest.approx(stats.t.ppf(0.975, 13) * predictive_sd)


def test_standard_errors_of_interval_rows_match_a_numerical_hessian():
    data = add_bounds(simulate_data())
    fit = tg.TobitGAM("interval(lo, hi) ~ z", data).fit()
    mode = np.append(fit.coefficients()["estimate"], np.log(fit.sigma))

    def compute_log_likelihood(parameters):
        mean = parameters[0] + parameters[1] * data["z"].to_numpy()
        return compute_pointwise_log_likelihood(
            data["lo"].to_numpy(), data["hi"].to_numpy(), mean, np.exp(parameters[2])
        ).sum()

    def differentiate_twice(u, v):
        return (
            sum(
                a * b * compute_log_likelihood(mode + a * u + b * v)
                for a in (-1, 1)
                for b in (-1, 1)
            )
            / 4e-8
        )

    hessian = [[differentiate_twice(u, v) for v in 1e-4 * np.eye(3)] for u in 1e-4 * np.eye(3)]
    np.testing.assert_allclose(fit.covariance(), -np.linalg.inv(hessian)[:2, :2], atol=1e-7)


@pytest.mark.parametrize("width", [1e-4, 1e-7, 1e-10])
def test_narrow_intervals_match_exact_values(data, width):
    narrow = data.assign(lo=data["latent"] - width, hi=data["latent"] + width)
    exact = tg.TobitGAM("latent ~ s(x)", data, lower=-math.inf, kappa=5).fit()
    fit = tg.TobitGAM("interval(lo, hi) ~ s(x)", narrow, kappa=5).fit()
    np.testing.assert_allclose(fit.predict(), exact.predict(), atol=1e-4)


def test_large_finite_bound_matches_infinite_bound(data):
    data = add_bounds(data)
    open_ended = tg.TobitGAM("interval(lo, hi) ~ s(x)", data, kappa=5).fit()
    closed = tg.TobitGAM("interval(lo, hi) ~ s(x)", data.fillna({"hi": 1e12}), kappa=5).fit()
    np.testing.assert_allclose(closed.predict(), open_ended.predict(), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
class TestInvariances:
    FORMULA = "interval(lo, hi) ~ s(x) + s(year) + C(site)"

    @pytest.fixture
    def table(self, seed):
        data = add_bounds(simulate_data(150, seed), seed=seed)
        # Rounding creates ties, which the canonical row order must break consistently.
        return data.assign(x=data["x"].round(1), year=2008 + data["z"].rank().astype(int) % 7)

    def assert_equivalent_fits(self, table, transformed, factor=1.0):
        first, second = (tg.TobitGAM(self.FORMULA, data).fit() for data in (table, transformed))
        assert first.kappa == second.kappa
        assert second.sigma == pytest.approx(abs(factor) * first.sigma)
        jacobian = first.counts["exact"] * np.log(abs(factor))
        np.testing.assert_allclose(second.cv["score"] + jacobian, first.cv["score"], rtol=1e-6)
        actual = second.predict().loc[table.index]
        expected = first.predict()
        np.testing.assert_allclose(actual["estimate"] / factor, expected["estimate"], atol=1e-6)
        np.testing.assert_allclose(actual["se"] / abs(factor), expected["se"], rtol=1e-5)

    def test_row_order(self, table, seed):
        self.assert_equivalent_fits(table, table.sample(frac=1, random_state=seed))

    def test_sign_reversal(self, table):
        self.assert_equivalent_fits(table, table.assign(lo=-table["hi"], hi=-table["lo"]), -1.0)

    @pytest.mark.parametrize("factor", [1e6, 1e-6])
    def test_units_of_the_response(self, table, factor):
        scaled = table.assign(lo=table["lo"] * factor, hi=table["hi"] * factor)
        self.assert_equivalent_fits(table, scaled, factor)

    def test_units_of_covariates(self, table):
        self.assert_equivalent_fits(
            table, table.assign(year=table["year"] - 2011, x=table["x"] * 1e9)
        )


def test_raw_years_match_centered_years(data):
    data["year"] = 2008 + np.arange(len(data)) % 7
    formula = "y ~ year + I(year**2) + I(year**3)"
    raw = tg.TobitGAM(formula, data, lower=0).fit()
    centered = tg.TobitGAM(formula, data.assign(year=data["year"] - 2011), lower=0).fit()
    np.testing.assert_allclose(raw.predict(), centered.predict(), rtol=1e-5)


class TestNoEstimate:
    def test_a_level_with_no_detected_value_is_named(self, data):
        data.loc[data["site"] == "Weir", "y"] = 0.0
        with pytest.raises(tg.FitError, match=r"all \d+ rows with site == 'Weir' are below"):
            tg.TobitGAM("y ~ s(x) + C(site)", data, lower=0).fit()

    def test_fully_censored_base_level_is_named(self, data):
        data.loc[data["site"] == "A", "y"] = 9.0
        with pytest.raises(tg.FitError, match="site == 'A' are above"):
            tg.TobitGAM("y ~ s(x) + site", data, lower=0, upper=9).fit()

    def test_a_region_with_no_detected_value_names_its_smooth(self, data):
        data.loc[data["x"] > 0.6, "y"] = 0.0
        with pytest.raises(tg.FitError, match=r"s\(x\) diverges, .* between 0\.[6-9]"):
            tg.TobitGAM("y ~ s(x) + s(z, kappa=3)", data, lower=0, kappa=12).fit()

    @pytest.mark.parametrize(
        ("terms", "message"),
        [
            ("z + copy", "copy duplicates.* z"),
            ("s(z) + s(copy)", r"s\(copy\) duplicates.* s\(z\)"),
            ("s(x) + x", r"s\(x\) duplicates.* x"),
            ("s(x) + one", "one is constant"),
            ("s(one)", "one is constant"),
        ],
    )
    def test_a_redundant_column_is_named(self, data, terms, message):
        data = data.assign(copy=2 * data["z"], one=0.1)
        with pytest.raises(tg.TobitGAMError, match=message):
            tg.TobitGAM(f"y ~ {terms}", data, lower=0).fit()

    @pytest.mark.parametrize("response", ["2 * z + 9", "0 * z + 0.1"])
    def test_perfect_fit_is_rejected(self, data, response):
        with pytest.raises(tg.FitError, match="perfectly"):
            tg.TobitGAM("y ~ z", data.assign(y=data.eval(response)), lower=0).fit()

    @pytest.mark.parametrize(("gap", "message"), [(0, "do not identify sigma"), (1, "infinite")])
    def test_binary_censored_data_are_rejected(self, data, gap, message):
        is_above = data["latent"] > 0
        data = data.assign(lo=np.where(is_above, gap, np.nan), hi=np.where(is_above, np.nan, 0))
        with pytest.raises(tg.FitError, match=message):
            tg.TobitGAM("interval(lo, hi) ~ z", data).fit()

    def test_weakly_identified_curve_warns(self, data):
        data.loc[data["x"] > 0.4, "y"] = 0.0
        with pytest.warns(
            tg.TobitGAMWarning, match=r"x between 0\.[5-9]\d* and 0.99.* to identify s\(x\)"
        ):
            tg.TobitGAM("y ~ s(x)", data, lower=0, kappa=4).fit()

    def test_more_coefficients_than_rows(self):
        with pytest.raises(tg.FitError, match="11 coefficients but only 8 rows"):
            tg.TobitGAM("y ~ s(x) + s(z)", simulate_data(8), lower=0, kappa=6).fit()


def test_improper_posterior_is_rejected():
    x = np.arange(13.0)
    data = pd.DataFrame({"x": x, "y": np.where(x % 2 == 0, 1 + x / 10, 0.0)})
    fit = tg.TobitGAM("y ~ s(x)", data, lower=0, kappa=7).fit()
    with pytest.raises(tg.FitError, match=r"7 uncensored rows and 7 coefficients.*smaller kappa"):
        fit.sample()
