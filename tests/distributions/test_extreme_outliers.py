"""Student-t errors downweight an outlier of any magnitude."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


def simulate_data(first_bounds=None):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(0, 2, 201), "g": np.arange(201) % 10})
    data["lo"] = data["hi"] = 1 + data["x"] + 0.5 * rng.standard_t(4, 201)
    if first_bounds is not None:
        data.loc[0, ["lo", "hi"]] = first_bounds
    return data


def fit_student_t(data, terms="x", **options):
    return tg.TobitGAM(f"interval(lo, hi) ~ {terms}", data, errors="student_t", **options).fit()


@pytest.mark.parametrize("prior", ["flat", "smooth"])
@pytest.mark.parametrize("df", [4, None])
@pytest.mark.parametrize(("terms", "sigma"), [("x", "1"), ("x", "x"), ("x + re(g)", "1")])
@pytest.mark.parametrize("side", [(np.nan, -1), (1, np.nan), (1, 1)], ids=str)
def test_extreme_outlier_is_downweighted(side, terms, sigma, df, prior):
    moderate, extreme = (
        fit_student_t(
            simulate_data(np.multiply(side, magnitude)), terms, sigma=sigma, df=df, prior=prior
        )
        for magnitude in (5e5, 5e8)
    )
    np.testing.assert_allclose(extreme.coefficients()["estimate"][:2], 1, atol=0.15)
    np.testing.assert_allclose(extreme.sigma, moderate.sigma, rtol=1e-3 if df else 0.1)


@pytest.mark.parametrize(
    ("first_bounds", "df", "prior"), [((np.nan, -5e8), 50, "flat"), ((5e8, np.nan), None, "smooth")]
)
@pytest.mark.slow
def test_posterior_downweights_extreme_outlier(first_bounds, df, prior):
    fit = fit_student_t(simulate_data(first_bounds), df=df, prior=prior)
    posterior_coefficients = fit.sample(progress=False).coefficients()
    np.testing.assert_allclose(
        posterior_coefficients["estimate"], fit.coefficients()["estimate"], atol=0.02
    )


@pytest.mark.parametrize(
    ("term", "prior"), [("C(g)", "flat"), ("C(g)", "smooth"), ("re(g)", "flat")]
)
def test_shifted_level_is_not_treated_as_outliers(term, prior):
    data = simulate_data()
    data.loc[data["g"] == 3, ["lo", "hi"]] += 1e5
    fit = fit_student_t(data, f"x + {term}", df=4, prior=prior)
    assert (fit.predict()["estimate"] - data["lo"]).abs().median() < 0.5
    assert fit.predict()["estimate"].max() > 1e5


def test_outlier_that_prevents_convergence_is_named():
    with pytest.raises(tg.FitError, match=r"1 row far from the rest, as at -5e\+08.*smaller df"):
        fit_student_t(simulate_data((np.nan, -5e8)), df=300, sigma="x")
